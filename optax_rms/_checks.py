"""chex assertions on gradients and state.

They read structures, shapes and dtypes only, so they run while tracing and compile to nothing.
"""

from collections.abc import Collection, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath, keystr

_WAY_OUT = (
    "Use the state from this optimizer's init, or move another run's state over with "
    "optax_rms.interop.convert_state(state, like=tx.init(params))"
)


def _require(condition: bool, message: str) -> None:
    chex.assert_equal(condition, True, custom_message=message, include_default_message=False)


def describe(state: Any) -> str:
    """Names a state's classes and fields, without its arrays."""
    if hasattr(state, "_fields"):
        return f"{type(state).__name__}({', '.join(state._fields)})"
    if isinstance(state, tuple | list):
        return f"({', '.join(map(describe, state))})"
    return type(state).__name__


def assert_state(fits: bool, name: str, found: Any, expected: str) -> None:
    """Fails with directions for converting the state, unless it `fits`."""
    if not fits:
        _require(fits, f"{name} is {describe(found)}, but should be {expected}. {_WAY_OUT}")


def assert_stages(state: Any, kinds: Sequence[Any]) -> None:
    """Asserts that `state` is a chain of the NamedTuples `kinds`, or the only one of them."""
    stages = (state,) if len(kinds) == 1 else state
    fits = isinstance(stages, tuple | list) and [type(stage) for stage in stages] == list(kinds)
    expected = ", ".join(f"{kind.__name__}({', '.join(kind._fields)})" for kind in kinds)
    assert_state(fits, "The state", state, expected)


def assert_array(name: str, array: Any, shape: tuple[int, ...], dtypes: Collection[Any]) -> None:
    """Asserts the shape and dtype of one array of the state."""
    found = jax.typeof(array)
    expected = " or ".join(jnp.dtype(dtype).name for dtype in dtypes)
    message = (
        f"State {name} has dtype {found.dtype} and shape {found.shape}, "
        f"but should have dtype {expected} and shape {shape}. {_WAY_OUT}"
    )
    chex.assert_shape(found, shape, custom_message=message, include_default_message=False)
    _require(found.dtype in dtypes, message)


def assert_same_leaves(name: str, tree: Any, params: Any, *, may_skip: bool = False) -> None:
    """Asserts that `tree` has the structure of `params`. If `may_skip`, None fits any part."""
    structure: Any = jax.tree.structure(params)
    if structure == jax.tree.structure(tree):
        return
    found = dict(jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is None))
    expected = dict(jax.tree.leaves_with_path(params))

    def is_skipped(path: KeyPath) -> bool:
        return may_skip and any(found.get(path[:n], 0) is None for n in range(len(path) + 1))

    extra = [keystr(p) for p, leaf in found.items() if leaf is not None and p not in expected]
    missing = [keystr(p) for p in expected if found.get(p) is None and not is_skipped(p)]
    message = f"{name} must have the structure of the parameters that init was given"
    _require(not extra and not missing, f"{message}. Missing: {missing}. Extra: {extra}")
    if not any(map(is_skipped, expected)):
        chex.assert_trees_all_equal_structs(tree, params, custom_message=message)


def missing_params(needed_by: str) -> ValueError:
    """The error for an `update` that needs the weights and was given none."""
    return ValueError(
        f"{needed_by} needs the weights, but params is None. Call update(grads, state, params)."
    )


def params_for(grads: Any, params: Any) -> Any:
    """The parameter of each gradient, asserted to have its shape and its kind of number."""
    param_at = dict(jax.tree.leaves_with_path(params))

    def find(path: KeyPath, leaf: Any) -> Any:
        name = f"The gradient of params{keystr(path)}"
        _require(path in param_at, f"{name} was given, but params has no such leaf")
        grad, param = jax.typeof(leaf), jax.typeof(param_at[path])
        message = f"{name} has shape {grad.shape}, but the parameter has {param.shape}. Reshape it"
        chex.assert_shape(grad, param.shape, custom_message=message, include_default_message=False)
        kind = jnp.complexfloating if param.dtype.kind == "c" else jnp.floating
        message = f"{name} has dtype {grad.dtype}, which is not {kind.__name__}. Cast it"
        _require(jnp.issubdtype(grad.dtype, kind), message)
        return param_at[path]

    return jax.tree.map_with_path(find, grads)
