"""Tells the leaves that are to be fitted from those that only come along."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import KeyPath, keystr

from optax_rms._base.trees import flax_nnx_classes
from optax_rms._base.types import Tree


class Others:
    """The leaves that are not fitted. Two are equal if they hold the very same objects."""

    def __init__(self, structure: jax.tree_util.PyTreeDef, leaves: dict[int, object]) -> None:
        self._structure, self._leaves = structure, leaves
        self._key = structure, tuple((index, id(leaf)) for index, leaf in leaves.items())

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Others) and self._key == other._key

    def around(self, fitted: Tree) -> Tree:
        """The whole tree, with these leaves back in their places."""
        floats, places = iter(jax.tree.leaves(fitted)), range(self._structure.num_leaves)
        leaves = [self._leaves[i] if i in self._leaves else next(floats) for i in places]
        return jax.tree.unflatten(self._structure, leaves)


def split(params: Tree) -> tuple[Tree, Others]:
    """The parameters as floats, with None for each other leaf, and those other leaves."""
    found, structure = jax.tree.flatten_with_path(params)
    floats = [
        _as_float(path, leaf) if is_fitted else None
        for (path, leaf), is_fitted in zip(found, _are_fitted(params, True), strict=True)
    ]
    if not optax.tree.size(floats):
        raise ValueError(f"params has no numbers to fit: it is {params!r}. Start with floats.")
    others = {index: found[index][1] for index, leaf in enumerate(floats) if leaf is None}
    return jax.tree.unflatten(structure, floats), Others(structure, others)


def _are_fitted(node: Tree, is_plain: bool) -> list[bool]:
    """An integer is a start in a list, a tuple or a dict, but a size or a count in a module."""
    if jax.tree_util.all_leaves([node]):
        if not isinstance(node, int | float | complex) and not hasattr(node, "dtype"):
            return [False]
        kinds = (jnp.inexact, jnp.integer) if is_plain else (jnp.inexact,)
        dtype = getattr(node, "dtype", type(node))
        return [any(jnp.issubdtype(dtype, kind) for kind in kinds)]
    flax_kinds = flax_nnx_classes(node)
    if "Variable" in flax_kinds and "Param" not in flax_kinds:  # such as BatchNorm's statistics
        return [False] * len(jax.tree.leaves(node))
    is_plain &= isinstance(node, list | tuple | Mapping)
    children = jax.tree.leaves(node, is_leaf=lambda child: child is not node)
    return [flag for child in children for flag in _are_fitted(child, is_plain)]


def _as_float(path: KeyPath, leaf: Array) -> Array | np.ndarray:
    dtype = jnp.result_type(leaf)
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        raise TypeError(
            f"params{keystr(path)} has dtype {dtype}, which is too coarse to tell whether a fit "
            "has converged. Cast it to float32."
        )
    if dtype.kind == "c":
        raise TypeError(
            f"params{keystr(path)} has dtype {dtype}, but must be real. "
            "Fit its real and imaginary parts as two leaves."
        )
    dtype = dtype if dtype.kind == "f" else jnp.result_type(float)
    return jnp.asarray(leaf, dtype) if isinstance(leaf, jax.core.Tracer) else _known(leaf, dtype)


def _known(leaf: Array, dtype: jnp.dtype) -> Array | np.ndarray:
    """A cast that leaves a known start known under `jit`, so that it can be checked."""
    if isinstance(leaf, Array) and leaf.dtype == dtype and not leaf.weak_type:
        return leaf
    return np.asarray(leaf, dtype)
