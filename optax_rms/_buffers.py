"""Runs a rule for one array over whole trees, whatever formats its buffers are in.

A step needs no temporary memory if the rule keeps to these habits. Otherwise XLA's CPU compiler
repeats the state's arithmetic inside the parameter update, has to copy the old state for it, and
the step takes three times as long. `tests/test_compiled.py` watches for that.

1. The update is computed from the gradient and the *new* state alone.
2. The last operation on a new state has two full-size inputs, such as a `where`. XLA freely
   duplicates operations with one input, such as a cast or a clip, but not these.

By the same token, the state's arithmetic and the update's may share only one-input operations.
"""

import inspect
import zlib
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import keystr

from optax_rms import _checks
from optax_rms._numerics import working_dtype
from optax_rms._step_storage import Steps16
from optax_rms._storage import Full, Log8, Signed16, Unsigned16

# The compact formats and the dtypes of their codes. A state holds any other format as a bare tree.
COMPACT = {Signed16: "uint16", Unsigned16: "uint16", Steps16: "uint16", Log8: "uint8"}
_FULL_DTYPES = ("float32", "float64", "complex64", "complex128")


class _Global(NamedTuple):
    """How a format's global field starts, reaches each cell, and is put together after a step."""

    first: Callable[[str, int], np.ndarray]  # from the buffer's name and its number of leaves
    for_leaf: Callable[[Array, int], Array]
    after_step: Callable[[Array, list[Array]], Array]


_GLOBALS = {
    # Stochastic rounding compares with a threshold that moves by the golden ratio at each step.
    # That covers [0, 1) more evenly than random numbers do, so errors cancel sooner. It differs
    # between buffers and leaves but not along a leaf, so no sharding can change it.
    "dither": _Global(
        lambda name, _: np.array(zlib.crc32(name.encode()), np.uint32),
        lambda dither, index: dither + np.uint32(index * 0x6A09E667 % 2**32),
        lambda dither, _: dither + np.uint32(0x9E3779B9),
    ),
    # A partition may have no leaves, and Orbax cannot save an empty array.
    "peak": _Global(
        lambda _, size: np.zeros(max(size, 1), np.float32),
        lambda peak, index: lax.index_in_dim(peak, index, keepdims=False),
        lambda _, peaks: jnp.stack(peaks),
    ),
    "bounds": _Global(
        lambda *_: np.ones(2, np.float32),
        lambda bounds, _: bounds,
        lambda _, bounds: bounds[0],
    ),
}


def _globals(buffer: Any) -> list[tuple[str, Any]]:
    return list(buffer._asdict().items())[1:]


def _cell(buffer: Any, index: int, leaf: Array | None) -> Any:
    shares = (_GLOBALS[field].for_leaf(value, index) for field, value in _globals(buffer))
    # Kept apart from the rule, the index does not stop leaves of one shape from sharing a kernel.
    return type(buffer)(leaf, *map(lax.optimization_barrier, shares))


def _gather(buffer: Any, structure: Any, cells: list[Any]) -> Any:
    """Joins cells into what the state holds."""
    tree = jax.tree.unflatten(structure, [cell[0] for cell in cells])
    if type(buffer) not in COMPACT:
        return tree
    joined = (
        _GLOBALS[field].after_step(value, [getattr(c, field) for c in cells]) if cells else value
        for field, value in _globals(buffer)
    )
    return type(buffer)(tree, *joined)


def filled_like(param: Any, value: Any, dtype: Any = None) -> Array:
    """An array sharded as `param` is, by default in its working dtype."""
    filled = jnp.full_like(param, value, dtype or working_dtype(param))
    if isinstance(param, jax.core.Tracer):
        # Under jit, only what depends on a parameter's value inherits its sharding. The barrier
        # hides from XLA that this does not.
        return lax.select(jnp.isnan(param), filled, lax.optimization_barrier(filled))
    return filled


def create(kind: Any, name: str, params: Any, fill: Callable[..., Any], *columns: Any) -> Any:
    """A buffer in the format `kind`, where `fill(empty cell, leaf, *items)` gives each cell."""
    leaves, structure = jax.tree.flatten_with_path(params)
    for path, leaf in leaves:
        dtype = jnp.result_type(leaf)
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(
                f"params{keystr(path)} has dtype {dtype}, which cannot be trained. "
                "Cast it to a float, or leave it out with optax.masked or optax.partition."
            )
        if kind in COMPACT and working_dtype(leaf) != jnp.float32:
            raise TypeError(
                f"params{keystr(path)} has dtype {dtype}, but compact storage is for float32 and "
                'narrower types. Cast it, or use storage="full".'
            )
    empty = kind(None, *(jnp.array(_GLOBALS[f].first(name, len(leaves))) for f in kind._fields[1:]))
    rows = zip(jax.tree.leaves(params), *columns, strict=True)
    cells = [fill(_cell(empty, index, None), *row) for index, row in enumerate(rows)]
    return _gather(empty, structure, cells)


def opened(kind: Any, name: str, held: Any) -> Any:
    """What a state holds under `name`, as the format `kind`, which it is asserted to be in."""
    if kind not in COMPACT:
        _checks.assert_state(type(held) not in COMPACT, f"State {name}", held, "in full storage")
        return kind(held)
    _checks.assert_state(type(held) is kind, f"State {name}", held, kind.__name__)
    for field, value in _globals(held):
        first = _GLOBALS[field].first(name, len(jax.tree.leaves(held[0])))
        _checks.assert_array(f"{name}.{field}", value, first.shape, [first.dtype])
    return held


def as_held(held: Any, full: Any = Full) -> Any:
    """What a state holds, in whichever format it is in; `full` is that of a bare tree."""
    return held if type(held) in COMPACT else full(held)


def load(buffer: Any) -> list[Any]:
    """The contents of each cell of an opened buffer."""
    leaves = jax.tree.leaves(buffer[0])
    return [_cell(buffer, index, jnp.asarray(leaf)).load() for index, leaf in enumerate(leaves)]


def _assert_fit(grads: Any, buffers: dict[str, Any]) -> None:
    first = next(iter(buffers.values()))[0]
    for name, buffer in buffers.items():
        _checks.assert_same_leaves(f"State {name}", buffer[0], first)
        leaves = jax.tree.leaves_with_path(buffer[0])
        for (path, leaf), peer in zip(leaves, jax.tree.leaves(first), strict=True):
            if type(buffer) in COMPACT:
                dtypes = [COMPACT[type(buffer)]]
            else:
                dtypes = list(_FULL_DTYPES) if leaf is peer else [jnp.result_type(peer).name]
            _checks.assert_array(f"{name}{keystr(path)}", leaf, np.shape(peer), dtypes)
    _checks.assert_same_leaves("The gradients", grads, first, may_skip=True)
    _checks.params_for(grads, first)


def leaf_rule(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles `rule(gradient, cells, ...)` once for each kind of leaf. Keywords are static."""

    def flat(*args: Any, **options: Any) -> Any:
        # XLA would inline each nested jnp call again for every leaf. And complex leaves meet real
        # scalars, whatever promotion the user has asked for.
        with jax.disable_jit(), jax.numpy_dtype_promotion("standard"):
            return rule(*args, **options)

    return jax.jit(wraps(rule)(flat), static_argnames=inspect.getfullargspec(rule).kwonlyargs)


def apply_rule(
    rule: Callable[..., tuple[Array, dict[str, Any]]],
    grads: Any,
    buffers: dict[str, Any],
    scalars_for: Callable[[Any], Any],
    *trees: Any,
) -> tuple[Any, dict[str, Any]]:
    """Maps `rule(gradient, cells, scalars, *leaves of trees) -> (update, cells)` over the leaves.

    Takes opened buffers by name, and returns the updates and what the state should hold. The
    scalars are worked out once for each working dtype. A leaf whose gradient is None is left alone.
    """
    scalars_for = cache(scalars_for)
    _assert_fit(grads, buffers)
    grad_at, *others = (dict(jax.tree.leaves_with_path(tree)) for tree in (grads, *trees))
    leaves, structure = jax.tree.flatten_with_path(next(iter(buffers.values()))[0])
    columns = {name: jax.tree.leaves(buffer[0]) for name, buffer in buffers.items()}
    updates, rows = [], []
    for index, (path, leaf) in enumerate(leaves):
        cells = {name: _cell(buffers[name], index, columns[name][index]) for name in buffers}
        if path in grad_at:
            scalars = scalars_for(working_dtype(leaf))
            update, cells = rule(grad_at[path], cells, scalars, *(tree[path] for tree in others))
            updates.append(update)
        rows.append(cells)
    held = {name: _gather(buffers[name], structure, [r[name] for r in rows]) for name in buffers}
    return jax.tree.unflatten(jax.tree.structure(grads), updates), held


def constant(kind: Any, name: str, params: Any, value: Any) -> Any:
    """A buffer of floats that all start at `value`."""

    def fill(cell: Any, param: Any) -> Any:
        return cell.store(filled_like(param, value), lambda _: jnp.float32(value))

    return create(kind, name, params, fill)
