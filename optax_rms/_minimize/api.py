"""`minimize`: it traces the loss, prepares the problem, searches, and builds the result."""

import math
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax

from optax_rms._base.arguments import FRACTION, check_number
from optax_rms._base.types import Scalar, Tree
from optax_rms._minimize.derivatives import differentiable_search
from optax_rms._minimize.loss import parameters, program
from optax_rms._minimize.loss.control import is_traced
from optax_rms._minimize.loss.tracing import traced
from optax_rms._minimize.result import Result, result_of
from optax_rms._minimize.search.options import check_options, check_state, rule_for
from optax_rms._minimize.search.progress import Progress, print_progress
from optax_rms._minimize.search.rounds import search
from optax_rms._minimize.search.rules import (
    NEVER,
)
from optax_rms._minimize.search.start import prepare
from optax_rms._optimizers.rprop.options import Options, StepSizes, Variant
from optax_rms._storage import RpropStorage


def minimize(
    fun: Callable[..., Any],
    params: Tree,
    *args: Any,
    bounds: tuple[Tree, Tree] | None = None,
    max_steps: int = 10_000,
    tolerance: Scalar | None = None,
    has_aux: bool = False,
    state: Tree = None,
    progress_every: int | None = None,
    callback: Callable[[int, float, Tree], object] | None = None,
    learning_rate: Tree = None,
    eta_minus: Scalar | None = None,
    eta_plus: Scalar = 1.2,
    min_step_size: Tree = None,
    max_step_size: Tree = None,
    variant: Variant | Literal["matrix", "kronecker"] | None = None,
    storage: RpropStorage | None = None,
) -> Result:
    """Minimizes `fun(params, *args)` with Rprop, and checks that it has found a minimum.

    It works under `jit` and `vmap`, in float32 and float64. The result's `params`, `value` and
    `aux` can be differentiated in the data and the bounds, and their derivatives are NaN unless the
    fit converged. The manual's page on fitting has the table of the ways in which a fit can end.

    Args:
      fun: A function to one real number, the loss, that JAX can differentiate at least once.
      params: The start: any tree. Its floats are fitted, and so are integers in lists, tuples and
        dicts. Other leaves, and Flax NNX variables other than `Param`, stay as they are.
      *args: Further arguments of `fun`, such as the data. A pandas table or column that `fun`
        cannot use as it is counts as its NumPy array.
      bounds: `(low, high)`, as for `rprop`.
      max_steps: How many steps the rule may take, at one gradient each.
      tolerance: A fit has converged if it could gain no more than this share of its loss. The
        default is 1e-6 in float32, which is also the least, and 2e-12 in float64.
      has_aux: Whether `fun` returns a pair of the loss and some arrays to keep.
      state: The `state` of an earlier result, to go on with its steps.
      progress_every: After every so many steps, it calls `callback` or else prints the best loss.
      callback: A function of the step, the best loss and the parameters that have it. By default it
        is called at every step.
      learning_rate: The first step size, as for `matrix_rprop`: by default 1% of each parameter.
      eta_minus: As for the rule, whose own default it has.
      eta_plus: As for the rule.
      min_step_size: As for `rprop`, but with no floor by default.
      max_step_size: As for `rprop`, but with no ceiling by default.
      variant: `"matrix"`, `"kronecker"`, or a variant of `rprop`. The default is `"matrix"` up to
        512 parameters and `"kronecker"` above, but `"irprop+"` if you name a storage or a limit.
      storage: As for `rprop`.

    Returns:
      A named tuple. `params` is the minimum, or else the best point. `value` is its loss and `aux`
      what else `fun` returned there. `steps` counts the rule's steps, `converged` is a boolean,
      `status` says why the fit ended, and `state` is the rule's. Its `message` says why in
      words, and its methods `standard_errors` and `covariance` give the parameters' uncertainty.

    Examples:
      >>> import jax.numpy as jnp, optax_rms
      >>> loss = lambda w: jnp.sum((w - jnp.array([2.0, -3.0])) ** 2)
      >>> result = optax_rms.minimize(loss, jnp.ones(2), bounds=(0.0, None))
      >>> print(result.status, jnp.round(result.params, 3))
      converged [2. 0.]
    """
    for name, count in {"max_steps": max_steps, "progress_every": progress_every}.items():
        if isinstance(count, int | float) and not count >= 1:
            raise ValueError(f"{name} must be at least 1, got {count}.")
    if tolerance is not None:
        check_number("tolerance", tolerance, FRACTION)
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be a function of (step, loss, params), got {callback!r}.")
    start, others = parameters.split(params)
    limits = {"min_step_size": min_step_size, "max_step_size": max_step_size, "storage": storage}
    kind = rule_for(variant, limits, start)
    sizes = StepSizes(
        learning_rate,
        kind.eta_minus if eta_minus is None else eta_minus,
        eta_plus,
        0.0 if min_step_size is None else min_step_size,
        math.inf if max_step_size is None else max_step_size,
    )
    diagonal: Any = variant if variant in get_args(Variant) else "irprop+"
    options = Options(sizes, diagonal, storage or "full", bounds, retreat=True)
    check_options(options, start)
    if state is not None:
        check_state(state, start)

    progress = None
    if progress_every is not None or callback is not None:
        tell = print_progress if callback is None else callback
        progress = Progress(progress_every or 1, tell, others)
    steps = min(max_steps, NEVER) if isinstance(max_steps, int | float) else max_steps
    # A GPU or a TPU rounds matrix products far more coarsely by default, and that is noise.
    with jax.default_matmul_precision(program.chosen_precision() or "highest"):
        loss, data = traced(lambda w, *rest: fun(others.around(w), *rest), start, args, has_aux)
        start, *rest = jax.tree.map(
            program.snapshot, (start, kind(options), state, steps, tolerance)
        )
        # A fit looks where the loss may not be finite, and expects that.
        with jax.debug_nans(False), jax.debug_infs(False):
            arrays, rule, first = loss.compiled(prepare)(start, *rest)
            problem = arrays._replace(loss=loss, data=data)
            if is_traced((problem, rule, first)):
                outcome = differentiable_search(loss, progress, problem.arrays, rule, first)
            else:
                outcome = search(problem, progress, rule, first)
            result = problem.run(result_of, start, rule, outcome)
    return result._replace(params=others.around(result.params))
