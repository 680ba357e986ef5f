"""A whole fit: from trees to vectors, through its rounds with their derivative, and back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.tree_util import KeyPath

from optax_rms._base.numerics import nan_where
from optax_rms._base.types import Scalar, Tree
from optax_rms._base.vectors import flatten, unflatten
from optax_rms._engine.creation import placed_like
from optax_rms._minimize import derivatives, descent, rounds
from optax_rms._minimize.control import cond, is_traced
from optax_rms._minimize.loss import Loss
from optax_rms._minimize.parameters import Others
from optax_rms._minimize.problem import Box, Point, Problem, Task
from optax_rms._minimize.result import Result
from optax_rms._minimize.rounds import Outcome
from optax_rms._minimize.rules import SearchRule
from optax_rms._minimize.status import Status
from optax_rms._minimize.verdict import TOLERANCE
from optax_rms._optimizers import bounds
from optax_rms._optimizers.matrix_rprop.transform import first_step_sizes

DENSE_SIZE = 512  # up to this many parameters, the check takes the whole Hessian


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Watcher:
    """Who is told of the fit's progress, and how often."""

    every: int
    callback: Callable[[int, float, Tree], object]
    others: Others

    def __hash__(self) -> int:
        return self.every  # the callback may have no hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Watcher) and self._key == other._key

    @property
    def _key(self) -> object:
        return self.every, id(self.callback), self.others


class Inputs(NamedTuple):
    """What the user passed, besides the loss and its data."""

    params: Tree
    rule: SearchRule
    state: Tree
    max_steps: int | Array
    tolerance: Scalar | None


class _Given(NamedTuple):
    """The same in vectors, and the data."""

    data: list[Array]
    task: Task
    rule: SearchRule
    first: descent.Round


def fit(loss: Loss, data: list[Array], inputs: Inputs, watcher: Watcher | None) -> Result:
    # A fit looks where the loss may not be finite, and expects that.
    with jax.debug_nans(False), jax.debug_infs(False):
        given = _Given(list(map(jnp.asarray, data)), *loss.compiled(_prepare)(inputs))
        outcome = (_solve_with_derivative if is_traced(given) else _solve)(loss, watcher, given)
        return loss.compiled(_result)(given.data, inputs.params, given.rule, outcome)


def _prepare(loss: Loss, inputs: Inputs) -> tuple[Task, SearchRule, descent.Round]:
    params, rule, state, max_steps, tolerance = inputs
    start = flatten(params, loss.dtype)
    typical, true_box = jnp.where(start == 0, 1, jnp.abs(start)), _box(loss, rule, params)
    tolerance = jnp.maximum(TOLERANCE if tolerance is None else tolerance, 8 * loss.eps)
    box = true_box if rule.options.bounds is None else true_box.just_inside(typical, loss.eps)
    task = Task(start, typical, true_box, box, tolerance.astype(loss.dtype), jnp.asarray(max_steps))
    weights, sizes = box.clip(start), first_step_sizes(rule.options.sizes.learning_rate, params)
    fresh = rule.state_for(task, params, weights, sizes)
    state = fresh if state is None else rule.resumed(fresh, state, loss.eps * typical, params)
    nowhere = Point(start, jnp.full((), jnp.inf, loss.dtype), jnp.zeros_like(start))
    first = descent.begun(loss, weights, state, jnp.int32(0), nowhere)
    is_inside = (true_box.clip(start) == start).all() | ~jnp.isfinite(start).all()
    return task, rule, first._replace(goes_on=is_inside)


def _box(loss: Loss, rule: SearchRule, params: Tree) -> Box:
    found = bounds.of_each(rule.options.bounds, params)

    def side(index: int) -> Array:
        def bound(path: KeyPath, w: Array) -> Array:
            box = bounds.inward(*found.get(path, (-np.inf, np.inf)), w.dtype)
            return jnp.broadcast_to(box[index], w.shape)

        return flatten(jax.tree.map_with_path(bound, params), loss.dtype)

    return Box(side(0), side(1))


def _solve(loss: Loss, watcher: Watcher | None, given: _Given) -> Outcome:
    data, task, rule, first = given
    is_dense, progress = rule.has_matrix or task.start.size <= DENSE_SIZE, None
    if watcher is not None:
        progress = descent.Progress(watcher.every, partial(_report, loss, watcher))
    with np.errstate(all="ignore"):
        return rounds.fit(Problem(loss, data, task), rule, first, is_dense, progress)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _solve_with_derivative(loss: Loss, watcher: Watcher | None, given: _Given) -> Outcome:
    if is_traced(given):
        return loss.compiled(_solve)(watcher, given)
    return jax.tree.map(jnp.asarray, _solve(loss, watcher, given))


@partial(_solve_with_derivative.defjvp, symbolic_zeros=True)
def _solve_jvp(
    loss: Loss, watcher: Watcher | None, primals: tuple[_Given], dots: tuple[Tree]
) -> tuple[Outcome, Tree]:
    (given,), (dot,) = primals, dots
    data_dots = {i: x for i, x in enumerate(dot.data) if not isinstance(x, SymbolicZero)}
    box_dots = None
    if _nonzero(dot.task.bounds):
        zeros = jnp.zeros_like(given.task.start)
        box_dots = Box(*(zeros if isinstance(x, SymbolicZero) else x for x in dot.task.bounds))
    # Under jit, JAX calls this after `minimize` has returned, so the precision must be set again.
    with jax.default_matmul_precision(loss.program.precision):
        outcome = _solve_with_derivative(loss, watcher, given)
        weights_dot, value_dot = loss.compiled(derivatives.tangents)(
            given.data, given.task, outcome, data_dots, box_dots
        )
    # A minimum does not depend on the start or the options, but any other end does. Adding 0 times
    # their changes lets the NaN for such an end reach them in reverse mode too.
    nothing = sum((0 * x).sum().real.astype(loss.dtype) for x in _nonzero(dot))
    one = jnp.ones((), loss.dtype)
    return outcome, jax.tree.map(partial(zero_from_primal, symbolic_zeros=True), outcome)._replace(
        weights=(weights_dot + nothing) * nan_where(~outcome.is_regular, one),
        value=(value_dot + nothing) * nan_where(Status(outcome.code) != "converged", one),
    )


def _nonzero(dots: Tree) -> list[Array]:
    return [dot for dot in jax.tree.leaves(dots) if not isinstance(dot, SymbolicZero)]


def _result(
    loss: Loss, data: list[Array], start: Tree, rule: SearchRule, outcome: Outcome
) -> Result:
    like, (value, aux) = loss.program.params, loss.program.outputs
    params = jax.tree.map(placed_like, start, unflatten(outcome.weights, like))
    marks = jax.tree.map(lambda x: x.astype(jnp.int8), unflatten(outcome.marks, like))
    status = Status(outcome.code, marks, outcome.inverse_root)
    return Result(
        params,
        outcome.value.astype(value.dtype),
        outcome.steps,
        status == "converged",
        status,
        lax.stop_gradient(rule).as_tree(outcome.state, lax.stop_gradient(params)),
        loss.program(data, params)[1] if jax.tree.leaves(aux) else aux,
    )


def _report(loss: Loss, watcher: Watcher, is_due: Array, steps: Array, best: Point) -> None:
    def tell(is_due: Array, steps: Array, value: Array, params: Tree) -> None:
        if is_due:  # under vmap, both branches of a cond run
            watcher.callback(int(steps), float(value), watcher.others.around(params))

    def report() -> None:
        arguments = is_due, steps, best.value, loss.compiled(_as_params)(best.weights)
        jax.debug.callback(tell, *arguments) if is_traced(steps) else tell(*arguments)

    cond(is_due, report, lambda: None)


def _as_params(loss: Loss, weights: Array) -> Tree:
    return unflatten(weights, loss.program.params)
