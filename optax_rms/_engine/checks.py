"""chex assertions on gradients and state.

They read structures, shapes and dtypes only, so they run while tracing and compile to nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from textwrap import shorten

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath, keystr
from jax.typing import DTypeLike

from optax_rms._base.numerics import working_dtype
from optax_rms._base.trees import by_path, leaves_by_path, missing_and_extra, some
from optax_rms._base.types import Tree
from optax_rms._storage import WRAPPERS
from optax_rms._storage.codec import Layout, unwrap

_WAY_OUT = (
    "Use the state from this optimizer's init, or move another run's state over with "
    "optax_rms.interop.convert_state(state, like=tx.init(params))"
)
_IN_SHARD_MAP = (
    "Inside shard_map a rule sees only one shard, so give each buffer its parameter's spec. The "
    "matrix and Kronecker rules need whole arrays, so call their update outside shard_map"
)


def _passes(assertion: Callable[..., None], *arguments: object) -> bool:
    """Runs one of chex's assertions. Its own words name no leaf, and can run to pages."""
    try:
        assertion(*arguments)
    except AssertionError:
        return False
    return True


def describe(state: object) -> str:
    """Names a state's classes and fields, without its arrays."""
    if hasattr(state, "_fields"):
        return f"{type(state).__name__}({', '.join(state._fields)})"
    if isinstance(state, tuple | list):
        return f"({', '.join(map(describe, state))})"
    return type(state).__name__


def _misfit(name: str, found: object, expected: str) -> AssertionError:
    return AssertionError(f"{name} is {describe(found)}, but should be {expected}. {_WAY_OUT}")


def assert_state(fits: bool, name: str, found: object, expected: str) -> None:
    """Fails with directions for converting the state, unless it `fits`."""
    if not _passes(chex.assert_equal, fits, True):
        raise _misfit(name, found, expected)


def assert_stages(state: Tree, kinds: Sequence[type[tuple]]) -> None:
    """Asserts that `state` is a chain of the NamedTuples `kinds`, or the only one of them."""
    stages = state if len(kinds) > 1 and isinstance(state, tuple | list) else (state,)
    if not _passes(chex.assert_equal, list(map(type, stages)), list(kinds)):
        names = (f"{kind.__name__}({', '.join(vars(kind)['_fields'])})" for kind in kinds)
        raise _misfit("The state", state, ", ".join(names))


def assert_array(name: str, array: Array, shape: tuple[int, ...], dtype: DTypeLike) -> None:
    """Asserts the shape and dtype of one array of the state."""
    found, dtype = jax.typeof(array), jnp.dtype(dtype)
    if not (_passes(chex.assert_shape, found, shape) and _passes(chex.assert_type, found, dtype)):
        sees_shards = found.shape != shape and jax.sharding.get_abstract_mesh().manual_axes
        raise AssertionError(
            f"State {name} has dtype {found.dtype} and shape {found.shape}, but should have dtype "
            f"{dtype} and shape {shape}. {_IN_SHARD_MAP if sees_shards else _WAY_OUT}"
        )


def assert_buffers(layouts: Mapping[str, Layout], buffers: Mapping[str, Tree]) -> Tree:
    """Asserts that buffers are in their layouts and agree. Gives each leaf's working type."""
    trees = {}
    for name, layout in layouts.items():
        wrapper = type(buffers[name]) if isinstance(buffers[name], WRAPPERS) else None
        expected = layout.wrapper.__name__ if layout.wrapper else "in full storage"
        assert_state(wrapper is layout.wrapper, f"State {name}", buffers[name], expected)
        trees[name], phase = unwrap(layout, buffers[name])
        if layout.dither:
            assert_array(f"{name}.dither", jnp.asarray(phase), (), layout.dither)

    first = min(layouts, key=lambda name: layouts[name].codes is not None)  # floats, if any
    like = jax.tree.map(_working_type, trees[first])
    for name, tree in trees.items():
        assert_same_leaves(f"State {name}", tree, like)
        for (path, leaf), peer in zip(
            jax.tree.leaves_with_path(tree), jax.tree.leaves(like), strict=True
        ):
            assert_array(name + keystr(path), leaf, peer.shape, layouts[name].codes or peer.dtype)
    return like


def _working_type(leaf: Array) -> jax.ShapeDtypeStruct:
    dtype = working_dtype(leaf)
    return jax.ShapeDtypeStruct(np.shape(leaf), dtype if dtype.kind in "fc" else jnp.float32)


def assert_same_leaves(name: str, tree: Tree, params: Tree, *, may_skip: bool = False) -> None:
    """Asserts that `tree` has the structure of `params`. If `may_skip`, None fits any part."""
    if _passes(chex.assert_trees_all_equal_structs, tree, params):
        return
    given, wanted = (by_path if may_skip else leaves_by_path)(tree), leaves_by_path(params)
    missing, extra = missing_and_extra(given, wanted)
    message = f"{name} must have the structure of the parameters that init was given"
    if missing or extra:
        labels = some(map(keystr, missing)), some(map(keystr, extra))
        raise AssertionError(f"{message}. Missing: {labels[0]}. Extra: {labels[1]}")
    if len(jax.tree.leaves(tree)) == len(wanted):
        structures = (shorten(str(jax.tree.structure(x)), 300) for x in (tree, params))
        raise AssertionError(
            f"{message}. The leaves are the same, but their containers are not: "
            + " against ".join(structures)
        )


def assert_gradients(grads: Tree, like: Tree, weights: Tree) -> None:
    """Asserts that each gradient has the shape and kind of number of its state and its weight."""
    assert_same_leaves("The gradients", grads, like, may_skip=True)
    grad_at = leaves_by_path(grads)
    for path, param in [*jax.tree.leaves_with_path(like), *jax.tree.leaves_with_path(weights)]:
        grad, is_complex = grad_at.get(path, param), param.dtype.kind == "c"
        kind = jnp.promote_types(grad.dtype, jnp.complex64) if is_complex else float
        if not _passes(chex.assert_shape, grad, param.shape):
            fault = f"shape {grad.shape}, but the parameter has {param.shape}. Reshape it"
        elif not _passes(chex.assert_type, grad, kind):
            fault = f"dtype {grad.dtype}, which is not {'complex' * is_complex}floating. Cast it"
        else:
            continue
        raise AssertionError(f"The gradient of params{keystr(path)} has {fault}")


def weights_for(grads: Tree, params: Tree, needed_by: str) -> Tree:
    """The parameter of each gradient, without whatever else `params` holds."""
    if params is None:
        raise ValueError(
            f"{needed_by} needs the weights, but params is None. Call update(grads, state, params)."
        )
    param_at = leaves_by_path(params)

    def find(path: KeyPath, _: Array) -> Array:
        if path not in param_at:
            raise AssertionError(f"params has no leaf {keystr(path)}, but the gradients have one")
        return param_at[path]

    return jax.tree.map_with_path(find, grads)
