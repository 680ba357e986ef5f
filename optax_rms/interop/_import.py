"""Our optimizer and its state, from another framework's settings and buffers."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from itertools import compress
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath, keystr

from optax_rms._base.trees import plain_key_path
from optax_rms._base.types import Transformation, Tree
from optax_rms._state import buffers as state_buffers
from optax_rms._state.buffers import Fetch, Slot
from optax_rms.interop._config import Config, build
from optax_rms.interop._optax import variance_from_moments
from optax_rms.interop._param_map import ParamMap, Tensors

Resumed: TypeAlias = tuple[Transformation, Tree]
PARTS = {"real": np.real, "imaginary": np.imag}  # as the PyTorch presets split a complex leaf


class _Share(NamedTuple):
    """A group's leaves by their indices. Working on these alone keeps the cost linear."""

    leaves: dict[int, Tree]


def resume(
    param_map: ParamMap,
    groups: Sequence[Config],
    saved: Mapping[str, Tensors],
    count: int,
    rate_shares: Sequence[float] | None,
    undecayed: Collection[str] = (),
) -> Resumed:
    """The optimizer and its state.

    Args:
      param_map: Where each tensor goes.
      groups: As in a config, but with the `names` of their tensors in place of their `leaves`.
      saved: Each trained tensor's buffers, under our names. A centered run gives `mean_square` and
        `mean`, and `sign` may be anything that has the sign.
      count: Where schedules resume.
      rate_shares: As in a config.
      undecayed: The tensors that are left out of the weight decay.
    """
    key_paths = [plain_key_path(leaf.path) for leaf in param_map.leaves]
    owners = param_map.label({name: i for i, g in enumerate(groups) for name in g["names"]}, None)
    members: dict[int | None, list[int]] = defaultdict(list)
    for index, owner in enumerate(owners):
        members[owner].append(index)
    skips = param_map.label({name: name in undecayed for name in saved}, False)
    tx, parts = build(
        [
            {
                "preset": g["preset"],
                "options": g["options"],
                "leaves": [key_paths[i] for i in members[n]],
            }
            for n, g in enumerate(groups)
        ],
        [key_paths[index] for index in members[None]],
        list(compress(key_paths, skips)),
        rate_shares,
    )

    @cache
    def moved(name: str, part: str) -> dict[int, np.ndarray]:
        return param_map.move({key: _tensor(saved[key], name, part) for key in saved})

    def fetch(slot: Slot) -> np.ndarray:
        index, part = int(slot.key_path[1]), slot.key_path[2] if slot.key_path[2:] else "real"
        return moved(slot.name, part).pop(index)  # so that only one copy of the state is ever held

    shares = [*filter(None, (members[n] for n in range(len(groups)))), []]  # the last is frozen
    states = {
        label: _state(param_map, part, indices, fetch, count)
        for (label, part), indices in zip(parts.items(), shares, strict=False)
    }
    if len(states) == 1:
        return tx, states["group0"]
    inner: Tree = {label: optax.MaskedState(state) for label, state in states.items()}
    return tx, optax.PartitionState(inner)


def _tensor(buffers: Tensors, name: str, part: str) -> np.ndarray:
    def get(name: str) -> np.ndarray:
        tensor = buffers.get(name)
        if tensor is None or (part == "imaginary" and tensor.dtype.kind != "c"):
            return np.broadcast_to(np.float32(0), next(iter(buffers.values())).shape)
        return PARTS[part](tensor)

    if name == "variance":
        return np.asarray(variance_from_moments(get("mean_square"), get("mean")))
    return get(name)


def _state(
    param_map: ParamMap, tx: Transformation, indices: list[int], fetch: Fetch, count: int
) -> Tree:
    """A group's state. `init` sees only scalars, so that no buffer is filled twice."""

    def each_share(function: Callable[[dict[int, Tree]], Tree], state: Tree) -> Tree:
        def visit(path: KeyPath, node: Tree) -> Tree:
            is_count = keystr(path[-1:]) == ".count"
            return (
                function(node.leaves) if is_share(node) else jnp.int32(count) if is_count else node
            )

        return jax.tree.map_with_path(visit, state, is_leaf=is_share)

    def is_share(node: Tree) -> bool:
        return isinstance(node, _Share)

    def full_size(leaves: dict[int, Tree]) -> _Share:
        def struct(path: KeyPath, leaf: jax.Array) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(
                param_map.leaves[int(plain_key_path(path)[0])].shape, leaf.dtype
            )

        return _Share(jax.tree.map_with_path(struct, leaves))

    def among_all(leaves: dict[int, Tree]) -> Tree:
        row = [optax.MaskedNode()] * len(param_map.leaves)
        for index, leaf in leaves.items():
            row[index] = leaf
        return jax.tree.unflatten(param_map.structure, row)

    dtypes = {i: jax.dtypes.canonicalize_dtype(param_map.leaves[i].dtype) for i in indices}
    scalars: Tree = _Share({i: np.zeros((), dtype) for i, dtype in dtypes.items()})
    state = state_buffers.write(each_share(full_size, tx.init(scalars)), fetch)
    return each_share(among_all, jax.block_until_ready(state))  # before the original steps on
