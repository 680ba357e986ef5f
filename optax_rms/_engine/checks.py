"""chex assertions on gradients and state.

They read structures, shapes and dtypes only, so they run while tracing and compile to nothing.
"""

from collections.abc import Collection, Mapping, Sequence
from textwrap import shorten

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath, keystr
from jax.typing import DTypeLike

from optax_rms._base.numerics import working_dtype
from optax_rms._base.trees import missing_and_extra, some
from optax_rms._base.types import Tree
from optax_rms._storage import WRAPPERS
from optax_rms._storage.codec import Layout, unwrap

_WAY_OUT = (
    "Use the state from this optimizer's init, or move another run's state over with "
    "optax_rms.interop.convert_state(state, like=tx.init(params))"
)
_WORKING_DTYPES = ("float32", "float64", "complex64", "complex128")


def _require(condition: bool, message: str) -> None:
    chex.assert_equal(condition, True, custom_message=message, include_default_message=False)


def describe(state: object) -> str:
    """Names a state's classes and fields, without its arrays."""
    if hasattr(state, "_fields"):
        return f"{type(state).__name__}({', '.join(state._fields)})"
    if isinstance(state, tuple | list):
        return f"({', '.join(map(describe, state))})"
    return type(state).__name__


def assert_state(fits: bool, name: str, found: object, expected: str) -> None:
    """Fails with directions for converting the state, unless it `fits`."""
    if not fits:
        _require(fits, f"{name} is {describe(found)}, but should be {expected}. {_WAY_OUT}")


def assert_stages(state: Tree, kinds: Sequence[type[tuple]]) -> None:
    """Asserts that `state` is a chain of the NamedTuples `kinds`, or the only one of them."""
    stages = (state,) if len(kinds) == 1 else state
    if not (isinstance(stages, tuple | list) and list(map(type, stages)) == list(kinds)):
        names = (f"{kind.__name__}({', '.join(vars(kind)['_fields'])})" for kind in kinds)
        assert_state(False, "The state", state, ", ".join(names))


def assert_array(
    name: str, array: Array, shape: tuple[int, ...], dtypes: Collection[DTypeLike]
) -> None:
    """Asserts the shape and dtype of one array of the state."""
    found = jax.typeof(array)
    if found.shape != shape or found.dtype not in dtypes:
        expected = " or ".join(jnp.dtype(dtype).name for dtype in dtypes)
        _require(
            False,
            f"State {name} has dtype {found.dtype} and shape {found.shape}, "
            f"but should have dtype {expected} and shape {shape}. {_WAY_OUT}",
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
            assert_array(f"{name}.dither", jnp.asarray(phase), (), [layout.dither])

    first = min(layouts, key=lambda name: layouts[name].codes is not None)  # floats, if any
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), working_dtype(x)), trees[first])
    for name, tree in trees.items():
        assert_same_leaves(f"State {name}", tree, like)
        codes = layouts[name].codes
        for (path, leaf), peer in zip(
            jax.tree.leaves_with_path(tree), jax.tree.leaves(like), strict=True
        ):
            floats = _WORKING_DTYPES if name == first else [peer.dtype]
            assert_array(f"{name}{keystr(path)}", leaf, peer.shape, [codes] if codes else floats)
    return like


def assert_same_leaves(name: str, tree: Tree, params: Tree, *, may_skip: bool = False) -> None:
    """Asserts that `tree` has the structure of `params`. If `may_skip`, None fits any part."""
    structure: object = jax.tree.structure(params)
    if structure == jax.tree.structure(tree):
        return
    given = dict(jax.tree.leaves_with_path(tree, is_leaf=lambda x: may_skip and x is None))
    wanted = dict(jax.tree.leaves_with_path(params))
    missing, extra = (some(map(keystr, paths)) for paths in missing_and_extra(given, wanted))
    message = f"{name} must have the structure of the parameters that init was given"
    _require(missing == extra == some([]), f"{message}. Missing: {missing}. Extra: {extra}")
    _require(
        len(jax.tree.leaves(tree)) < len(wanted),
        f"{message}. The leaves are the same, but their containers are not: "
        f"{shorten(str(jax.tree.structure(tree)), 300)} against {shorten(str(structure), 300)}",
    )


def assert_gradients(grads: Tree, like: Tree, weights: Tree) -> None:
    """Asserts that each gradient has the shape and kind of number of its state and its weight."""
    assert_same_leaves("The gradients", grads, like, may_skip=True)
    grad_at = dict(jax.tree.leaves_with_path(grads))
    for path, param in [*jax.tree.leaves_with_path(like), *jax.tree.leaves_with_path(weights)]:
        grad = grad_at.get(path, param)
        kind = jnp.complexfloating if param.dtype.kind == "c" else jnp.floating
        if grad.shape != param.shape:
            fault = f"shape {grad.shape}, but the parameter has {param.shape}. Reshape it"
        elif not jnp.issubdtype(grad.dtype, kind):
            fault = f"dtype {grad.dtype}, which is not {kind.__name__}. Cast it"
        else:
            continue
        _require(False, f"The gradient of params{keystr(path)} has {fault}")


def weights_for(grads: Tree, params: Tree, needed_by: str) -> Tree:
    """The parameter of each gradient, without whatever else `params` holds."""
    if params is None:
        raise ValueError(
            f"{needed_by} needs the weights, but params is None. Call update(grads, state, params)."
        )
    param_at = dict(jax.tree.leaves_with_path(params))

    def find(path: KeyPath, _: Array) -> Array:
        if path not in param_at:
            _require(False, f"params has no leaf {keystr(path)}, but the gradients have one")
        return param_at[path]

    return jax.tree.map_with_path(find, grads)
