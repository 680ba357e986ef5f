"""A fit, in rounds: the rule runs until it is still, and then its point is checked."""

from typing import NamedTuple

import numpy as np
from jax import Array

from optax_rms._base.vectors import namespace
from optax_rms._minimize.check.neighbourhood import Neighbourhood
from optax_rms._minimize.check.probes import MOST_NOISE
from optax_rms._minimize.check.verdict import (
    Verdict,
    judge,
    polish,
    restart_steps,
    unchecked,
)
from optax_rms._minimize.loss.control import on_host, select, when, while_loop
from optax_rms._minimize.loss.problem import Point, Problem
from optax_rms._minimize.search import descent
from optax_rms._minimize.search.descent import Round
from optax_rms._minimize.search.outcome import Outcome, outcome_of
from optax_rms._minimize.search.progress import Progress
from optax_rms._minimize.search.rules import SearchRule

DENSE_SIZE = 512  # up to this many parameters, the check takes the whole Hessian


class _Search(NamedTuple):
    """The rounds so far. `verdict` is on the point `checked`, from which `polished` is one step."""

    round: Round
    best: Point
    checked: Point
    verdict: Verdict
    polished: Point
    goes_on: Array


@np.errstate(all="ignore")  # a fit looks where the loss may not be finite, and expects that
def search(problem: Problem, progress: Progress | None, rule: SearchRule, first: Round) -> Outcome:
    """Minimizes from the first round on."""
    seen = problem.for_the_check()
    xp, is_dense = namespace(seen.start), rule.has_matrix or seen.start.size <= DENSE_SIZE

    def one_round(old: _Search) -> _Search:
        end = descent.descend(problem, rule, old.round, progress)
        steps, best, last = on_host((end.steps, end.best, end.last))
        # Noise can make one point's loss the lowest by luck, while the rule's last point usually
        # has a smaller gradient. So if the round gained, and the last is about as good, it is the
        # one to check.
        is_as_good = last.value <= best.value + MOST_NOISE * abs(best.value)
        is_as_good &= best.value < old.best.value - old.verdict.margin
        neighbourhood = Neighbourhood(seen, select(is_as_good, last, best))
        verdict, polished = when(
            descent.is_sound(seen, best),
            lambda _: (verdict := judge(neighbourhood, is_dense), polish(neighbourhood, verdict)),
            (old.verdict._replace(is_still=no, has_converged=no), best),
        )
        has_gained = xp.minimum(best.value, polished.value) < old.best.value - verdict.margin
        # At a minimum whose Hessian is too inexact for standard errors, the fit tries another
        # round. That starts from Newton's point, which is nearer to the minimum.
        goes_on = has_gained & ~(verdict.has_converged & verdict.validated.is_accurate)
        goes_on &= descent.is_sound(seen, best) & (steps < seen.max_steps)

        def restart(_: Round) -> Round:
            sizes = restart_steps(neighbourhood, verdict, rule.has_matrix)
            return problem.run(descent.restarted, rule, end, polished.weights, sizes)

        new = when(goes_on, restart, end)
        return _Search(new, best, neighbourhood.point, verdict, polished, goes_on)

    no, nowhere, is_inside = xp.asarray(False), *on_host((first.best, first.goes_on))
    verdict = unchecked(nowhere.weights, is_dense)
    start = _Search(first, nowhere, nowhere, verdict, nowhere, is_inside)
    end = while_loop(lambda now: now.goes_on, one_round, start)
    return outcome_of(seen, end.round, end.best, end.checked, end.verdict, end.polished)
