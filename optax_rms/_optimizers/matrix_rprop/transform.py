"""Matrix Rprop's options, and the transformation that joins them to its formulas."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath

from optax_rms._base.arguments import POSITIVE, STATIC, check_prefix
from optax_rms._base.numerics import at_least_tiny, clamp_setting, nan_where, narrow, working_dtype
from optax_rms._base.trees import all_of, broadcast_prefix
from optax_rms._base.types import Scalar, Transformation, Tree
from optax_rms._base.vectors import common_dtype, flatten, unflatten
from optax_rms._engine import checks, creation
from optax_rms._engine.leaf import compiled
from optax_rms._optimizers import bounds
from optax_rms._optimizers.bounds import Bounds
from optax_rms._optimizers.matrix_rprop import formulas
from optax_rms._optimizers.matrix_rprop.state import MatrixState
from optax_rms._optimizers.rprop import options as rprop
from optax_rms._storage import WHOLE

MOST_PARAMETERS = 4096


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Options:
    """The arguments of `matrix_rprop`."""

    learning_rate: Tree
    eta_minus: Scalar
    eta_plus: Scalar
    bounds: Bounds | None = None
    retreat: bool = field(default=False, metadata=STATIC)

    def check(self) -> None:
        """Raises for what is wrong whatever the parameters are."""
        rprop.check_adaptation(self.learning_rate, self.eta_minus, self.eta_plus)
        check_prefix("learning_rate", self.learning_rate, POSITIVE, True)
        bounds.check(self.bounds)


def _size(tree: Tree) -> int:
    """Unlike `optax.tree.size`, this takes leaves that are mere shapes."""
    return sum(map(np.size, jax.tree.leaves(tree)))


def check_size(params: Tree) -> int:
    """The number of parameters, unless their matrix would be too large."""
    size = _size(params)
    if size > MOST_PARAMETERS:
        raise ValueError(
            f"params has {size:,} numbers, but matrix Rprop keeps a matrix of that size squared, "
            f"and takes at most {MOST_PARAMETERS:,}. Use optax_rms.rprop, whose state is linear."
        )
    return size


def first_step_sizes(learning_rate: Tree, params: Tree) -> Array:
    """The diagonal of the first B. Where `learning_rate` is None, it follows the weight's size."""
    dtype = common_dtype(params)
    given = (
        {} if learning_rate is None else broadcast_prefix("learning_rate", learning_rate, params)
    )

    def first(path: KeyPath, weight: Array) -> Array:
        if (size := given.get(path)) is None:
            return formulas.first_step_sizes(jnp.asarray(weight, dtype))
        return jnp.broadcast_to(jnp.asarray(size, dtype), np.shape(weight))

    return flatten(jax.tree.map_with_path(first, params), dtype)


def _init(options: Options, params: Tree) -> Tree:
    size = check_size(params)
    rprop.check_real(params)
    bounds.of_each(options.bounds, params)
    gradients = creation.constant(WHOLE, "last_gradients", params, 0)
    weights = jax.tree.map(
        lambda w, zeros: zeros if isinstance(w, jax.ShapeDtypeStruct) else w, params, gradients
    )
    sizes = first_step_sizes(options.learning_rate, weights)
    # Orbax saves no empty array.
    matrix = jnp.diag(sizes) if size else jnp.zeros((1, 1), sizes.dtype)
    if not options.retreat:
        return MatrixState(None, None, matrix, gradients)
    origins = creation.constant(WHOLE, "origins", params, 0)
    return MatrixState(jnp.bool_(False), origins, matrix, gradients)


def _assert_state(options: Options, state: MatrixState) -> Tree:
    """Gives each leaf's shape and working dtype."""
    expected = "a tree, for retreat=True" if options.retreat else "None, for retreat=False"
    fits = (state.has_origins is not None) == options.retreat
    checks.assert_state(fits, "State origins", state.origins, expected)
    names = ["last_gradients", *["origins"] * options.retreat]
    like = checks.assert_buffers(dict.fromkeys(names, WHOLE.layout), state._asdict())
    size = max(_size(like), 1)
    checks.assert_array("step_matrix", state.step_matrix, (size, size), [common_dtype(like)])
    if state.has_origins is not None:
        checks.assert_array("has_origins", state.has_origins, (), [bool])
    return like


@compiled()
def _update(
    options: Options, grads: Tree, state: MatrixState, weights: Tree, value: Scalar | None
) -> tuple[Tree, MatrixState]:
    like = _assert_state(options, state)
    checks.assert_gradients(grads, like, weights)
    if not jax.tree.leaves(grads):
        return grads, state
    dtype, old = common_dtype(like), state.step_matrix
    eta_minus = clamp_setting(at_least_tiny(options.eta_minus, dtype), dtype, 0, 1)
    grad_at, weight_at = (dict(jax.tree.leaves_with_path(tree)) for tree in (grads, weights))
    box_at = {
        path: bounds.inward(*box, weight_at[path].dtype)
        for path, box in bounds.of_each(options.bounds, like).items()
        if path in grad_at
    }

    def is_free(path: KeyPath, last: Array) -> Array:
        if path not in box_at:
            return jnp.full(last.shape, path in grad_at)
        return ~bounds.is_pressed(grad_at[path], weight_at[path], *box_at[path])

    def or_else(found: dict[KeyPath, Array], others: Tree) -> Tree:
        return jax.tree.map_with_path(lambda path, other: found.get(path, other), others)

    free = flatten(jax.tree.map_with_path(is_free, state.last_gradients), bool)
    g, last_g = (
        jnp.where(free, flatten(tree, dtype), 0)
        for tree in (or_else(grad_at, state.last_gradients), state.last_gradients)
    )
    is_good = all_of(jax.tree.map(jnp.isfinite, (g, value)))
    g = jnp.where(is_good, g, 0)
    steps = formulas.adapted(old, g, last_g, eta_minus, clamp_setting(options.eta_plus, dtype, 1))
    move, is_lost = jnp.where(free, formulas.move(steps, g), 0), ~is_good

    if state.has_origins is not None:
        here, origin = (
            flatten(t, dtype) for t in (or_else(weight_at, state.origins), state.origins)
        )
        is_lost &= ~state.has_origins | (here == origin).all()
        steps = jnp.where(is_good | is_lost, steps, eta_minus * steps)
    move_at = dict(jax.tree.leaves_with_path(unflatten(move, state.last_gradients)))
    origin_at = dict(jax.tree.leaves_with_path(state.origins))

    def update(path: KeyPath, grad: Array) -> Array:
        move = move_at[path]
        if options.retreat:
            way = origin_at[path] - weight_at[path]
            back = bounds.retreat(way, weight_at[path], eta_minus.astype(move.dtype))
            move = jnp.where(is_good, move, back)
        if path in box_at:
            move = bounds.cut_short(move, weight_at[path], *box_at[path], grad.dtype)
        return narrow(nan_where(is_lost, move), grad.dtype)

    def if_good(new: Tree, old: Tree) -> Tree:
        return jax.tree.map(
            lambda a, b: jnp.where(is_good, a.astype(working_dtype(b)), b), new, old
        )

    state = state._replace(
        step_matrix=formulas.in_range(steps),
        last_gradients=if_good(unflatten(g, state.last_gradients), state.last_gradients),
    )
    if state.has_origins is not None:
        origins = if_good(or_else(weight_at, state.origins), state.origins)
        state = state._replace(has_origins=state.has_origins | is_good, origins=origins)
    return jax.tree.map_with_path(update, grads), state


def build(options: Options) -> Transformation:
    """Matrix Rprop with `options`."""
    options.check()

    def update(
        updates: Tree,
        state: Tree,
        params: Tree = None,
        *,
        value: Scalar | None = None,
        **extra_args: object,
    ) -> tuple[Tree, Tree]:
        checks.assert_stages(state, [MatrixState])
        weights = bounds.weights_for(updates, params, options.bounds, options.retreat)
        return _update(options, updates, state, weights, rprop.scalar(value, options.retreat))

    return Transformation(lambda params: _init(options, params), update)
