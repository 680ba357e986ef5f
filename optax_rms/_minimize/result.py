"""What `minimize` returns."""

from collections import Counter
from operator import itemgetter
from textwrap import fill
from typing import Literal, NamedTuple, TypeAlias, get_args

import jax
import numpy as np
from jax import Array, lax
from jax.tree_util import keystr

from optax_rms._base.arguments import POSITIVE, check_choice, check_number, concrete_or_none
from optax_rms._base.trees import some
from optax_rms._base.types import Scalar, Tree
from optax_rms._base.vectors import unflatten
from optax_rms._engine.creation import placed_like
from optax_rms._minimize.check import uncertainty
from optax_rms._minimize.check.message import message_for
from optax_rms._minimize.check.status import STATUSES, Status
from optax_rms._minimize.loss.problem import Problem
from optax_rms._minimize.search.outcome import Outcome
from optax_rms._minimize.search.rules import SearchRule

LossKind: TypeAlias = Literal["nll", "chi2", "squares"]


class Result(NamedTuple):
    """The docstring of `minimize` describes the fields."""

    params: Tree
    value: Array
    steps: Array
    converged: Array
    status: Status
    state: Tree
    aux: Tree

    @property
    def message(self) -> str | np.ndarray:
        """Why the fit ended and what to do, naming the parameters. Many fits give an array."""
        if not self.status.is_known:
            raise TypeError("A traced result has no message yet. Return it from jit or vmap first.")
        status = jax.device_get(self.status)
        messages, is_float64 = np.empty(np.shape(status.code), object), self.value.itemsize == 8
        for index in np.ndindex(messages.shape):
            messages[index] = message_for(jax.tree.map(itemgetter(index), status), is_float64)
        return messages[()]

    def standard_errors(self, loss: LossKind, rows: Scalar | None = None) -> Tree:
        """The standard error of each fitted parameter, in a tree like the parameters.

        A parameter that the loss does not determine gets inf. One that a bound holds gets NaN, and
        counts as known in the errors of the rest. All get NaN if the fit did not converge.

        Args:
          loss: `"nll"` if the loss is minus a log-likelihood, summed over the data. `"chi2"` if
            it is a sum of squared residuals, each divided by its known sigma. `"squares"` if it is
            a sum or a mean of squared residuals, whose variance is then estimated.
          rows: For `"squares"`, the number of residuals.
        """
        return uncertainty.standard_errors(self.status, self._scale(loss, rows))

    def covariance(self, loss: LossKind, rows: Scalar | None = None) -> Array:
        """The covariance of the fitted parameters, as a matrix in the order of `ravel_pytree`.

        Its diagonal is the square of the standard errors. Where one of those is not finite, the
        rest of its row and its column are NaN.

        Args:
          loss: As for `standard_errors`.
          rows: As for `standard_errors`.
        """
        return uncertainty.covariance(self.status, self._scale(loss, rows))

    def _scale(self, loss: LossKind, rows: Scalar | None) -> uncertainty.Scale:
        """Checks that the fit has standard errors for this kind of loss."""
        check_choice("loss", loss, get_args(LossKind))
        if (rows is None) == (loss == "squares"):
            raise ValueError(
                f'loss="{loss}" cannot go with rows={rows}. Pass rows, the number of residuals, '
                'for "squares" and for nothing else.'
            )
        if not self.status.has_whole_hessian:
            raise ValueError(
                "This fit did not take the whole Hessian, so it has no standard errors. Above 512 "
                'parameters, and up to 4,096, pass variant="matrix" to minimize.'
            )
        if rows is not None:
            check_number("rows", rows, POSITIVE)
            count, root = map(concrete_or_none, (rows, self.status.inverse_root))
            if count is not None and root is not None and np.any(count <= uncertainty.rank(root)):
                raise ValueError(
                    f"rows={rows} leaves nothing to estimate the variance from. It must be the "
                    "number of residuals, and more than the number of parameters."
                )
        return uncertainty.Scale(self.value, 1 if loss == "nll" else 2, rows)

    def __repr__(self) -> str:
        if not (isinstance(self.status, Status) and self.status.is_known):
            return f"Result{tuple(self)!r}"
        if np.ndim(self.status.code):
            counts = Counter(np.ravel(self.status.code).tolist()).most_common()
            return f"{np.size(self.status.code):,} fits: " + ", ".join(
                f"{count:,} {STATUSES[code]}" for code, count in counts
            )
        leaves = jax.tree.leaves_with_path(self.params)
        with np.printoptions(precision=6, threshold=8, edgeitems=2, linewidth=10_000):
            lines = [f"params{keystr(path)} = {_brief(x)}" for path, x in leaves if not callable(x)]
        lines = [f"value = {self.value:.9g}, after {self.steps} steps", some(lines, separator="\n")]
        return "\n".join([fill(str(self.message), 88), *lines])


def result_of(problem: Problem, start: Tree, rule: SearchRule, outcome: Outcome) -> Result:
    """The outcome in the parameters' own tree."""
    program = problem.loss.program
    like, (value, aux) = program.params, program.outputs
    params = jax.tree.map(placed_like, start, unflatten(outcome.weights, like))
    marks = jax.tree.map(lambda x: x.astype(np.int8), unflatten(outcome.marks, like))
    status = Status(outcome.code, marks, outcome.inverse_root)
    return Result(
        params,
        outcome.value.astype(value.dtype),
        outcome.steps,
        status == "converged",
        status,
        lax.stop_gradient(rule).as_tree(outcome.state, lax.stop_gradient(params)),
        program(problem.data, params)[1] if jax.tree.leaves(aux) else aux,
    )


def _brief(leaf: Tree) -> str:
    return f"an array of shape {leaf.shape}" if np.ndim(leaf) > 1 else str(leaf)
