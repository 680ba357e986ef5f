"""A whole fit as one compiled, differentiable program, which is kept for the next like call."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.tree_util import KeyPath

from optax_rms._base.numerics import nan_where
from optax_rms._base.types import Scalar, Tree
from optax_rms._base.vectors import common_dtype, flatten, unflatten
from optax_rms._engine.leaf import compiled
from optax_rms._minimize import curvature, derivatives, loop, rules
from optax_rms._minimize.parameters import Others
from optax_rms._minimize.problem import Point, Problem
from optax_rms._minimize.program import Program
from optax_rms._minimize.result import Result
from optax_rms._optimizers import bounds
from optax_rms._optimizers.matrix_rprop.transform import first_step_sizes
from optax_rms._optimizers.rprop.options import Options

# Up to this many parameters, matrix Rprop is the default and the check takes the whole Hessian.
MATRIX_SIZE = 512
_TOLERANCE = 2.0**-39  # or 8 roundings of the loss, where that is more


class Progress(NamedTuple):
    """Who is told of the fit's progress, and how often."""

    every: int
    callback: Callable[[int, float, Tree], object]
    others: Others


class Inputs(NamedTuple):
    """What may change between calls of one compiled fit."""

    data: list[Array]
    params: Tree
    options: Options
    state: Tree
    max_steps: int | Array
    tolerance: Scalar | None


class _Vectors(NamedTuple):
    """The inputs, with the start and the bounds as vectors."""

    inputs: Inputs
    start: Array
    box: tuple[Array, Array] | None


@lru_cache(maxsize=32)
def compiled_fit(
    program: Program, is_matrix: bool, progress: Progress | None
) -> Callable[[Inputs], Result]:
    """The fit of `program`."""
    return compiled()(partial(_result, program, is_matrix, progress))


def _result(program: Program, is_matrix: bool, progress: Progress | None, inputs: Inputs) -> Result:
    like, has_hessian = inputs.params, program.has_hessian()
    dtype = common_dtype(like)
    value, aux = jax.eval_shape(program, inputs.data, like)
    eps = max(float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves((value, like)))
    is_dense = is_matrix or optax.tree.size(like) <= MATRIX_SIZE

    def problem_of(given: _Vectors) -> tuple[Problem, Array]:
        (data, params, options, _, _, tolerance), start, box = given
        sizes = first_step_sizes(options.sizes.learning_rate, params)
        share = _TOLERANCE if tolerance is None else tolerance
        problem = Problem(
            loss=lambda w: program(data, unflatten(w, params))[0].astype(dtype),
            start=start,
            units=jnp.where(start == 0, 100 * sizes, jnp.abs(start)),
            box=box,
            eps=eps,
            tolerance=jnp.maximum(share, 8 * eps).astype(dtype),
            has_hessian=has_hessian,
        )
        return problem, sizes

    @jax.custom_jvp
    def solve(given: _Vectors) -> loop.Outcome:
        _, params, options, state, max_steps, _ = given.inputs
        problem, steps = problem_of(given)
        if state is not None:
            steps = rules.resumed_steps(state, is_matrix, problem)
        return loop.fit(
            problem,
            rules.stepper_for(options, is_matrix, problem.just_inside(), params),
            steps,
            curvature.by_eigenvectors if is_dense else curvature.by_conjugate_gradients,
            jnp.asarray(max_steps),
            None if progress is None else partial(_report, progress, params),
        )

    @partial(solve.defjvp, symbolic_zeros=True)
    def solve_jvp(primals: tuple[_Vectors], dots: tuple[Tree]) -> tuple[loop.Outcome, Tree]:
        (given,), (dot,) = primals, dots
        outcome, data = solve(given), given.inputs.data
        changed = [i for i, x in enumerate(dot.inputs.data) if not isinstance(x, SymbolicZero)]

        def loss(weights: Array, arrays: list[Array]) -> Array:
            new = dict(zip(changed, arrays, strict=True))
            merged = [new.get(index, array) for index, array in enumerate(data)]
            return program(merged, unflatten(weights, given.inputs.params))[0].astype(dtype)

        box_dots = None
        if _nonzero(dot.box):
            box_dots = [0 * given.start if isinstance(x, SymbolicZero) else x for x in dot.box]
        arrays, array_dots = ([x[index] for index in changed] for x in (data, dot.inputs.data))
        weights_dot, value_dot = derivatives.tangents(
            problem_of(given)[0], loss, outcome, arrays, array_dots, box_dots
        )
        # A minimum does not depend on the start or the options, but any other end does. Adding 0
        # times their changes lets the NaN for such an end reach them in reverse mode too.
        nothing = sum((0 * x).sum().real.astype(dtype) for x in _nonzero(dot))
        is_known, one = outcome.is_regular & (has_hessian or is_dense), jnp.ones((), dtype)
        zeros = jax.tree.map(partial(zero_from_primal, symbolic_zeros=True), outcome)
        return outcome, zeros._replace(
            weights=(weights_dot + nothing) * nan_where(~is_known, one),
            value=(value_dot + nothing) * nan_where(outcome.status != "converged", one),
        )

    outcome = solve(_Vectors(inputs, flatten(like, dtype), _box(inputs.options, like)))
    params = unflatten(outcome.weights, like)
    return Result(
        params,
        outcome.value.astype(value.dtype),
        outcome.steps,
        outcome.status == "converged",
        outcome.status,
        rules.as_tree(outcome.state, *lax.stop_gradient((inputs.options, like))),
        program(inputs.data, params)[1] if jax.tree.leaves(aux) else aux,
    )


def _nonzero(dots: Tree) -> list[Array]:
    return [dot for dot in jax.tree.leaves(dots) if not isinstance(dot, SymbolicZero)]


def _box(options: Options, params: Tree) -> tuple[Array, Array] | None:
    """The bounds as two vectors."""
    found = bounds.of_each(options.bounds, params)

    def side(index: int) -> Array:
        def bound(path: KeyPath, w: Array) -> Array:
            box = bounds.inward(*found.get(path, (-np.inf, np.inf)), w.dtype)
            return jnp.broadcast_to(box[index], w.shape)

        return flatten(jax.tree.map_with_path(bound, params), common_dtype(params))

    return (side(0), side(1)) if found else None


def _report(progress: Progress, like: Tree, is_running: Array, steps: Array, best: Point) -> None:
    def tell(is_due: bool, steps: int, value: float, params: Tree) -> None:
        if is_due:  # under vmap, both branches of a cond run
            progress.callback(int(steps), float(value), progress.others.around(params))

    is_due = is_running & (steps % progress.every == 0)
    arguments = is_due, steps, best.value, unflatten(best.weights, like)
    lax.cond(is_due, partial(jax.debug.callback, tell), lambda *_: None, *arguments)
