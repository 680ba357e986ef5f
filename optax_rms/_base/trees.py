"""Work on trees: finding a parameter in a prefix or a state, and comparing two trees."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike

from optax_rms._base.types import Tree

PlainKeyPath: TypeAlias = tuple[str, ...]
K = TypeVar("K", bound=tuple)


def plain_key_path(path: KeyPath) -> PlainKeyPath:
    """A path without the kinds of its containers, or the `.value` of Flax's boxes."""
    keys = path[:-1] if keystr(path[-1:]) == ".value" else path
    return tuple(keystr((key,), simple=True) for key in keys)


def is_absent(node: object) -> bool:
    """Whether a node stands where a parameter has been left out."""
    return node is None or isinstance(node, optax.MaskedNode)


def flax_nnx_classes(node: object) -> set[str]:
    """The names of the classes of Flax NNX that a node belongs to, without importing Flax."""
    return {kind.__name__ for kind in type(node).__mro__ if kind.__module__.startswith("flax.nnx")}


def has_none(tree: Tree) -> bool:
    """Whether None stands anywhere in a tree."""
    return any(leaf is None for leaf in jax.tree.leaves(tree, is_leaf=lambda node: node is None))


def all_of(flags: Tree) -> Array:
    """Whether every element of a tree is true."""
    return reduce(jnp.logical_and, map(jnp.all, jax.tree.leaves(flags)), jnp.bool_(True))


def size_of(tree: Tree) -> int:
    """Unlike `optax.tree.size`, this takes leaves that are mere shapes."""
    return sum(map(np.size, jax.tree.leaves(tree)))


def leaves_by_path(tree: Tree) -> dict[KeyPath, Any]:
    return dict(jax.tree.leaves_with_path(tree))


def picked(tree: Tree, like: Tree) -> Tree:
    """The leaves of `tree` at the paths of `like`, whose containers may order them otherwise."""
    structure: object = jax.tree.structure(like)
    if structure == jax.tree.structure(tree):
        return tree
    leaf_at = leaves_by_path(tree)
    return jax.tree.map_with_path(lambda path, _: leaf_at.get(path), like)


def by_path(tree: Tree) -> dict[KeyPath, Tree]:
    """A tree's leaves, and the marks that stand for any that are left out."""
    return dict(jax.tree.leaves_with_path(tree, is_leaf=is_absent))


def some(labels: Iterable[str], most: int = 8, separator: str = ", ") -> str:
    """The first few labels and the number of the rest, so that a message stays short."""
    listed = list(labels)
    more = f" and {len(listed) - most} more" if len(listed) > most else ""
    return (separator.join(listed[:most]) or "none") + more


def missing_and_extra(given: Mapping[K, Tree], wanted: Mapping[K, Tree]) -> tuple[list[K], list[K]]:
    """Compares two trees' leaves by their key paths.

    None or `optax.MaskedNode` in either tree excuses all that the other has there.
    """

    def only_in(these: Mapping[K, Tree], those: Mapping[K, Tree]) -> list[K]:
        gaps = {key for key, leaf in those.items() if is_absent(leaf)}
        return [
            key
            for key, leaf in these.items()
            if not (is_absent(leaf) or key in those)
            and not any(key[:n] in gaps for n in range(len(key)))
        ]

    return only_in(wanted, given), only_in(given, wanted)


def broadcast_prefix(name: str, prefix: Tree, params: Tree) -> dict[KeyPath, ArrayLike | None]:
    """What a tree prefix holds for each parameter, checked to broadcast to its shape.

    The prefix may also cover parameters that are left out, as they are inside a partition. A list
    of numbers in the place of one array counts as an array.
    """
    leaves = jax.tree.leaves_with_path(params)
    if not leaves:
        return {}
    given = by_path(prefix)
    lists = dict(jax.tree.leaves_with_path(prefix, is_leaf=lambda node: isinstance(node, list)))
    found: dict[KeyPath, ArrayLike | None] = {}
    for path, leaf in leaves:
        value: ArrayLike | None
        if isinstance(lists.get(path), list):
            value = jnp.array(lists[path])
        elif starts := [path[:n] for n in range(len(path) + 1) if path[:n] in given]:
            value = None if is_absent(given[starts[0]]) else given[starts[0]]
        else:
            raise ValueError(
                f"{name} has nothing for params{keystr(path)}, but has "
                f"{some(map(keystr, given))}. Give it the structure of the parameters, or "
                "of a prefix of them, with a number or an array in each place."
            )
        if value is not None:
            check_broadcasts(name, value, path, np.shape(leaf))
        found[path] = value
    _check_all_used(name, list(given), params)
    return found


def _check_all_used(name: str, paths: list[KeyPath], params: Tree) -> None:
    ends: dict[KeyPath, bool] = defaultdict(bool)  # every node of params, and whether it is a leaf
    for path in by_path(params):
        for n in range(len(path) + 1):
            ends[path[:n]] |= n == len(path)
    for path in paths:
        if path not in ends and not any(ends.get(path[:n]) for n in range(len(path))):
            raise ValueError(f"{name}{keystr(path)} matches no parameter. Remove or rename it.")


def broadcasts(own: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether an array of the shape `own` broadcasts to `shape`."""
    pairs = zip(own[::-1], shape[::-1], strict=False)
    return len(own) <= len(shape) and all(n in (1, m) for n, m in pairs)


def check_broadcasts(name: str, value: ArrayLike, path: KeyPath, shape: tuple[int, ...]) -> None:
    """Raises unless a setting broadcasts to a parameter's shape."""
    if not broadcasts(own := np.shape(value), shape):
        raise ValueError(
            f"{name} has shape {own}, but params{keystr(path)} has shape {shape}. "
            "Pass a number, or an array that broadcasts to that shape."
        )
