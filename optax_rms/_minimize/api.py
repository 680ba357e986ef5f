"""A whole fit: iRprop+ in one loop, and an honest account of how it ended."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.tree_util import KeyPath, keystr

from optax_rms._base.numerics import widen
from optax_rms._base.trees import all_of
from optax_rms._base.types import Scalar, Tree
from optax_rms._minimize import convergence
from optax_rms._minimize.convergence import Point, Watch
from optax_rms._minimize.result import Result, Status
from optax_rms._optimizers.bounds import of_each, projected_gradient
from optax_rms._optimizers.rprop.options import Options, StepSizes, Variant
from optax_rms._optimizers.rprop.transform import build
from optax_rms._state.api import read_state, write_state
from optax_rms._storage import RpropStorage


class _Loop(NamedTuple):
    params: Tree
    state: Tree
    steps: Array
    best: Point
    watch: Watch


def minimize(
    fun: Callable[..., Any],
    params: Tree,
    *args: Any,
    bounds: tuple[Tree, Tree] | None = None,
    max_steps: int = 10_000,
    has_aux: bool = False,
    state: Tree = None,
    progress_every: int | None = None,
    learning_rate: Tree = 0.01,
    eta_minus: Scalar = 0.5,
    eta_plus: Scalar = 1.2,
    min_step_size: Tree = 0.0,
    max_step_size: Tree = math.inf,
    variant: Variant = "irprop+",
    storage: RpropStorage = "full",
) -> Result:
    """Minimizes `fun(params, *args)` with Rprop, retreating wherever it is not finite.

    It works under `jit` and `vmap`, in float32 and float64. A fit ends with one of these statuses:

    | Status | Meaning |
    |---|---|
    | `"converged"` | The loss has levelled out, and the gradient within the bounds has vanished |
    | `"stalled"` | The loss has stopped falling, but that is no smooth minimum: a kink, say |
    | `"out of steps"` | The fit was still going after `max_steps` |
    | `"unbounded"` | The loss reached minus infinity, or a parameter ran off toward infinity |
    | `"non-finite start"` | The loss or its gradient was not finite at `params` |
    | `"start outside bounds"` | A traced start was outside `bounds`; a known one is an error |

    Args:
      fun: A function to one real number, the loss, that JAX can differentiate.
      params: The start: any tree of numbers and arrays. Integers become floats.
      *args: Further arguments of `fun`, such as the data.
      bounds: `(low, high)`, as for `rprop`.
      max_steps: How often `fun` may be evaluated in the loop.
      has_aux: Whether `fun` returns a pair of the loss and some arrays to keep.
      state: The `state` of an earlier result, to go on with its step sizes.
      progress_every: If set, prints the best loss after every so many steps.
      learning_rate: The first step size, as for `rprop`. It also stands for each parameter's unit.
      eta_minus: As for `rprop`.
      eta_plus: As for `rprop`.
      min_step_size: As for `rprop`, but with no floor by default.
      max_step_size: As for `rprop`, but with no ceiling by default.
      variant: As for `rprop`.
      storage: As for `rprop`.

    Returns:
      A named tuple. `params` is the best point, `value` its loss and `aux` what else `fun` returned
      there. `steps` counts the evaluations, `converged` is a boolean, `status` says why the fit
      ended, and `state` is Rprop's.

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
    sizes = StepSizes(learning_rate, eta_minus, eta_plus, min_step_size, max_step_size)
    options = Options(sizes, variant, storage, bounds, retreat=True)
    options.check()
    with jax.ensure_compile_time_eval():  # so that a known start is checked under jit too
        params = jax.tree.map_with_path(_as_float, params)
        _check_start(options, params)

    def loss(params: Tree) -> tuple[Array, Tree]:
        return _checked(fun(params, *args), has_aux)

    return _as_one_program(partial(_fit, loss, options, max_steps, progress_every), params, state)


def _as_one_program(fit: Callable[[Tree, Tree], Result], *trees: Tree) -> Result:
    """Runs `fit` with one compilation, and not one for each operation around its loop.

    Unlike a plain `jit`, this passes in the data that the loss closes over. Compiling that in is
    slow, and caching by the loss would fit old data once a variable that it reads has changed.
    """
    traced, shapes = jax.make_jaxpr(fit, return_shape=True)(*trees)
    run = jax.jit(partial(jax.core.eval_jaxpr, traced.jaxpr))
    leaves = run(traced.consts, *jax.tree.leaves(trees))
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def _fit(
    loss: Callable[[Tree], tuple[Array, Tree]],
    options: Options,
    max_steps: int,
    progress_every: int | None,
    params: Tree,
    state: Tree,
) -> Result:
    tx, (lows, highs) = build(options), _bounds(options, params)
    is_inside = all_of(jax.tree.map(lambda *leaves: ~_is_outside(*leaves), params, lows, highs))
    fresh = tx.init(params)
    first_at = options.size_for("learning_rate", params)
    units = jax.tree.map_with_path(lambda at, w: jnp.asarray(first_at[at], w.dtype), params)
    if state is not None:  # its signs and origins belong to the last point, and not to the best

        def usable(size: Array, w: Array, unit: Array) -> Array:
            return jnp.maximum(size, jnp.finfo(w.dtype).eps * (jnp.abs(w) + unit))

        resumed = jax.tree.map(usable, read_state(state)["step_size"], params, units)
        fresh = write_state(fresh, step_size=resumed)

    def evaluate(params: Tree) -> Point:
        (value, aux), grads = jax.value_and_grad(loss, has_aux=True)(params)
        is_good = all_of(jax.tree.map(jnp.isfinite, grads)) & jnp.isfinite(value)
        return Point(params, value, grads, aux, is_good)

    def goes_on(loop: _Loop) -> Array:
        has_ended = ~loop.best.is_good | convergence.has_run_off(loop.best) | loop.watch.is_level
        return is_inside & (loop.steps < max_steps) & ((loop.steps == 0) | ~has_ended)

    def step(loop: _Loop) -> _Loop:
        point = evaluate(loop.params)
        updates, state = tx.update(point.gradient, loop.state, loop.params, value=point.value)
        is_better = (point.is_good | (point.value == -jnp.inf)) & (point.value <= loop.best.value)
        best = optax.tree.where(is_better | (loop.steps == 0), point, loop.best)
        signs = read_state(state)["sign"]
        watch = convergence.watch(loop.watch, loop.steps, point, best, signs, units)
        if progress_every is not None:
            is_due = goes_on(loop) & ((loop.steps + 1) % progress_every == 0)
            lax.cond(is_due, _report, lambda *_: None, is_due, loop.steps + 1, best.value)
        return _Loop(optax.apply_updates(loop.params, updates), state, loop.steps + 1, best, watch)

    shapes = jax.eval_shape(evaluate, params)
    start = optax.tree.zeros_like(shapes)
    start = start._replace(params=params, value=start.value + jnp.inf)
    end = lax.while_loop(
        goes_on, step, _Loop(params, fresh, jnp.int32(0), start, convergence.first_watch(start))
    )

    best = end.best
    nearby = jax.tree.map(jnp.clip, convergence.probe(best, units), lows, highs)
    projected = jax.tree.map(projected_gradient, best.gradient, best.params, lows, highs)
    is_minimum = convergence.is_minimum(best, projected, evaluate(nearby), end.watch.first_value)
    status = Status.first_of(
        {
            "start outside bounds": ~is_inside,
            "non-finite start": ~best.is_good & (end.steps == 1),
            "unbounded": convergence.has_run_off(best),
            "out of steps": ~end.watch.is_level,
            "stalled": ~is_minimum,
        }
    )
    converged = status == "converged"
    return Result(best.params, best.value, end.steps, converged, status, end.state, best.aux)


def _as_float(path: KeyPath, leaf: Array) -> Array:
    dtype = jnp.result_type(leaf)
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        raise TypeError(
            f"params{keystr(path)} has dtype {dtype}, which is too coarse to tell whether a fit "
            "has converged. Cast it to float32."
        )
    return jnp.asarray(leaf, dtype if jnp.issubdtype(dtype, jnp.inexact) else float)


def _bounds(options: Options, params: Tree) -> tuple[Tree, Tree]:
    found = of_each(options.bounds, params)

    def side(index: int) -> Tree:
        def bound(path: KeyPath, w: Array) -> Array:
            return jnp.asarray(found.get(path, (-np.inf, np.inf))[index], w.dtype)

        return jax.tree.map_with_path(bound, params)

    return side(0), side(1)


def _is_outside(w: Array, low: Array, high: Array) -> Array:
    return (w < low) | (w > high)


def _check_start(options: Options, params: Tree) -> None:
    def check(path: KeyPath, *leaves: Array) -> None:
        w, low, high = leaves
        is_known = not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
        if is_known and _is_outside(*jax.device_get(leaves)).any():
            raise ValueError(
                f"params{keystr(path)} starts at {w}, outside its bounds of {low} and {high}. "
                "Start within them, for example with jnp.clip."
            )

    jax.tree.map_with_path(check, params, *_bounds(options, params))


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


def _report(is_due: Array, steps: Array, value: Array) -> None:
    def show(is_due: bool, steps: int, value: float) -> None:
        if is_due:  # under vmap, both branches of a cond run
            print(f"Step {steps}: loss {value:.9g}", flush=True)

    jax.debug.callback(show, is_due, steps, value)
