"""Finds a parameter's place in other trees: in a prefix that holds a setting, or in a state."""

from collections import defaultdict
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike

from optax_rms._types import Tree

Place: TypeAlias = tuple[str, ...]


def place_of(path: KeyPath) -> Place:
    """A path without the kinds of its containers, or the `.value` of Flax's boxes."""
    keys = path[:-1] if keystr(path[-1:]) == ".value" else path
    return tuple(keystr((key,), simple=True) for key in keys)


def is_absent(node: object) -> bool:
    """Whether a node stands where a parameter has been left out."""
    return node is None or isinstance(node, optax.MaskedNode)


def spread(name: str, prefix: Tree, params: Tree) -> dict[KeyPath, ArrayLike | None]:
    """What a tree prefix holds for each parameter, checked to broadcast to its shape.

    The prefix may also cover parameters that are left out, as they are inside a partition. A list
    of numbers in the place of one array counts as an array.
    """
    leaves = jax.tree.leaves_with_path(params)
    if not leaves:
        return {}
    given = dict(jax.tree.leaves_with_path(prefix, is_leaf=is_absent))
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
                f"{[keystr(key) for key in given]}. Give it the structure of the parameters, or "
                "of a prefix of them, with a number or an array in each place."
            )
        if value is not None:
            check_broadcasts(name, value, path, np.shape(leaf))
        found[path] = value
    _check_all_used(name, list(given), params)
    return found


def _check_all_used(name: str, paths: list[KeyPath], params: Tree) -> None:
    ends: dict[KeyPath, bool] = defaultdict(bool)  # every node of params, and whether it is a leaf
    for path, _ in jax.tree.leaves_with_path(params, is_leaf=is_absent):
        for n in range(len(path) + 1):
            ends[path[:n]] |= n == len(path)
    for path in paths:
        if path not in ends and not any(ends.get(path[:n]) for n in range(len(path))):
            raise ValueError(f"{name}{keystr(path)} matches no parameter. Remove or rename it.")


def check_broadcasts(name: str, value: ArrayLike, path: KeyPath, shape: tuple[int, ...]) -> None:
    """Raises unless a setting broadcasts to a parameter's shape."""
    own = np.shape(value)
    if len(own) > len(shape) or any(
        n not in (1, m) for n, m in zip(own[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(
            f"{name} has shape {own}, but params{keystr(path)} has shape {shape}. "
            "Pass a number, or an array that broadcasts to that shape."
        )
