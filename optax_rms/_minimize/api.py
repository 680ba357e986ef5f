"""`minimize`, and the checks on its arguments."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import keystr

from optax_rms._base.arguments import FRACTION, check_choice, check_number, concrete_or_none
from optax_rms._base.numerics import widen
from optax_rms._base.trees import has_none, leaves_by_path
from optax_rms._base.types import Scalar, Tree
from optax_rms._engine import checks
from optax_rms._minimize import parameters, program
from optax_rms._minimize.fit import DENSE_SIZE, Inputs, Watcher, fit
from optax_rms._minimize.loss import loss_of
from optax_rms._minimize.result import Result
from optax_rms._minimize.rules import NEVER, KroneckerRprop, MatrixRprop, PlainRprop, SearchRule
from optax_rms._optimizers.bounds import of_each
from optax_rms._optimizers.matrix_rprop import transform as matrix_rprop
from optax_rms._optimizers.rprop.options import Options, StepSizes, Variant
from optax_rms._state.api import step_sizes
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
        512 parameters and `"kronecker"` above, but `"irprop+"` if most of them are in one-axis
        arrays of over 512, or if you name a storage or a limit.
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
    rule = _rule_for(variant, limits, start)
    sizes = StepSizes(
        learning_rate,
        rule.eta_minus if eta_minus is None else eta_minus,
        eta_plus,
        0.0 if min_step_size is None else min_step_size,
        math.inf if max_step_size is None else max_step_size,
    )
    diagonal: Any = variant if variant in get_args(Variant) else "irprop+"
    options = Options(sizes, diagonal, storage or "full", bounds, retreat=True)
    _check_options(options, start)
    if state is not None:
        _check_state(state, start)

    def loss(args: Tree, start: Tree) -> tuple[Array, Tree]:
        return _checked(fun(others.around(start), *args), has_aux)

    watcher = None
    if progress_every is not None or callback is not None:
        watcher = Watcher(
            progress_every or 1, _print_progress if callback is None else callback, others
        )
    steps = min(max_steps, NEVER) if isinstance(max_steps, int | float) else max_steps
    inputs = Inputs(start, rule(options), state, steps, tolerance)
    # A GPU or a TPU rounds matrix products far more coarsely by default, and that is noise.
    with jax.default_matmul_precision(program.chosen_precision() or "highest"):
        traced, data = _trace_with_tables(loss, args, start)
        result = fit(loss_of(traced), data, jax.tree.map(program.snapshot, inputs), watcher)
    return result._replace(params=others.around(result.params))


def _trace_with_tables(
    loss: Callable[[Tree, Tree], tuple[Array, Tree]], args: Tree, start: Tree
) -> tuple[program.Program, list[Array]]:
    """Traces the loss. pandas cannot do arithmetic with tracers, so its objects may become arrays.

    They go in unchanged first, because a loss may take what it needs from them by name.
    """
    try:
        return program.trace(partial(loss, args), start)
    except Exception:
        if not any(hasattr(leaf, "to_numpy") for leaf in jax.tree.leaves(args)):
            raise
    arrays = jax.tree.map(lambda x: x.to_numpy() if hasattr(x, "to_numpy") else x, args)
    try:
        return program.trace(partial(loss, arrays), start)
    except Exception as error:
        error.add_note(
            "fun failed on the pandas objects in args, so it was given their NumPy arrays. To take "
            "the columns of a DataFrame by name, pass dict(frame)."
        )
        raise


def _rule_for(variant: str | None, limits: dict[str, object], start: Tree) -> type[SearchRule]:
    named = {name: value for name, value in limits.items() if value is not None}
    if variant is not None:
        check_choice("variant", variant, ("matrix", "kronecker", *get_args(Variant)))
    if variant in get_args(Variant) or (named and variant is None):
        return PlainRprop
    if named:
        raise ValueError(f'variant="{variant}" has no use for {named}. Leave out one or the other.')
    if variant == "kronecker" or (variant is None and optax.tree.size(start) > DENSE_SIZE):
        return KroneckerRprop
    matrix_rprop.check_size(start)
    return MatrixRprop


def _check_options(options: Options, start: Tree) -> None:
    options.check()
    if has_none(options.sizes.learning_rate):
        options.check_sizes(start, ("min_step_size", "max_step_size"))
    else:
        options.check_sizes(start)
    start_at = leaves_by_path(start)
    for path, box in of_each(options.bounds, start).items():
        w, low, high = map(concrete_or_none, (start_at[path], *box))
        if w is not None and low is not None and high is not None:
            dtype = start_at[path].dtype
            with np.errstate(over="ignore"):
                is_outside = (w < low.astype(dtype)) | (w > high.astype(dtype))
            if is_outside.any():
                raise ValueError(
                    f"params{keystr(path)} starts at {start_at[path]}, outside its bounds of "
                    f"{box[0]} and {box[1]}. Start within them, for example with jnp.clip."
                )


def _check_state(state: Tree, start: Tree) -> None:
    sizes = jax.eval_shape(step_sizes, state)
    checks.assert_same_leaves("The step sizes in state", sizes, start)
    for (path, size), w in zip(
        jax.tree.leaves_with_path(sizes), jax.tree.leaves(start), strict=True
    ):
        checks.assert_array(f"step_size{keystr(path)}", size, w.shape, size.dtype)


def _checked(output: Any, has_aux: bool) -> tuple[Array, Tree]:
    if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
        raise TypeError(f"With has_aux=True, fun must return (loss, aux). It returned {output!r}.")
    value, aux = output if has_aux else (output, None)
    if not jax.tree_util.all_leaves([value]):
        raise TypeError(
            f"fun must return one scalar loss, but returned a {type(value).__name__}. "
            "If that is the loss and something more, pass has_aux=True."
        )
    if np.ndim(value) or not jnp.issubdtype(jnp.result_type(value), jnp.floating):
        raise ValueError(
            f"fun must return a real scalar loss, but returned {jax.typeof(value)}. "
            "Reduce it to one float, for example with jnp.sum."
        )
    return widen(value), aux


def _print_progress(step: int, loss: float, params: Tree) -> None:
    print(f"Step {step}: loss {loss:.9g}", flush=True)
