"""Our state from another framework's buffers, and its buffers from our state."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath, keystr

from optax_rms._base.trees import place_of
from optax_rms._base.types import Transformation, Tree
from optax_rms._optimizers.rmsprop.state import ScaleByRmsWithCountState
from optax_rms._optimizers.rprop import state as rprop_state
from optax_rms._state import buffers as state_buffers
from optax_rms._state.buffers import Fetch, Slot, holds_rate, read_slots
from optax_rms._state.walk import our_stages
from optax_rms.interop import _extras
from optax_rms.interop._optax import variance_from_moments
from optax_rms.interop._param_map import ParamMap, Tensors

Resumed: TypeAlias = tuple[Transformation, Tree]
_PARTS = {"real": np.real, "imaginary": np.imag}  # as the PyTorch presets split a complex leaf


class Group(NamedTuple):
    """Tensors that share an optimizer."""

    names: Sequence[str]
    tx: Transformation


class _Share(NamedTuple):
    """A group's leaves by their indices. Working on these alone keeps the cost linear."""

    leaves: dict[int, Tree]


def by_path(param_map: ParamMap, values: Sequence[object]) -> Callable[[Tree], Tree]:
    """A function from the parameters, or any part of them, to each leaf's value."""
    value_at = {place_of(leaf.path): v for leaf, v in zip(param_map.leaves, values, strict=True)}

    def find(path: KeyPath, _: object) -> object:
        if place_of(path) not in value_at:
            raise ValueError(
                f"params{keystr(path)} is not among the leaves that to_params returns. To train "
                "it, build your own optimizer and move the state over with convert_state."
            )
        return value_at[place_of(path)]

    return lambda params: jax.tree.map_with_path(find, params)


def resume(
    param_map: ParamMap, groups: Sequence[Group], saved: Mapping[str, Tensors], count: int
) -> Resumed:
    """The optimizer and its state, from each trained tensor's buffers under our names.

    A centered run gives `mean_square` and `mean`, and `sign` may be anything that has the sign.
    """
    label_of = {name: f"group{i}" for i, group in enumerate(groups) for name in group.names}
    labels = param_map.label(label_of, "frozen")
    txs: Tree = {f"group{i}": group.tx for i, group in enumerate(groups)}
    if "frozen" in labels:
        txs["frozen"] = optax.set_to_zero()
    members: dict[str, list[int]] = {label: [] for label in txs}
    for index, label in enumerate(labels):
        members[label].append(index)

    @cache
    def moved(name: str, part: str) -> dict[int, np.ndarray]:
        return param_map.move({key: _tensor(saved[key], name, part) for key in saved})

    def fetch(slot: Slot) -> np.ndarray:
        index, part = int(slot.place[1]), slot.place[2] if slot.place[2:] else "real"
        return moved(slot.name, part).pop(index)  # so that only one copy of the state is ever held

    states = {
        label: _state(param_map, tx, members[label] * (label != "frozen"), fetch, count)
        for label, tx in txs.items()
    }
    if len(txs) == 1:
        return groups[0].tx, states["group0"]
    inner: Tree = {label: optax.MaskedState(state) for label, state in states.items()}
    partition: Tree = optax.partition(txs, by_path(param_map, labels))
    return partition, optax.PartitionState(inner)


def _tensor(buffers: Tensors, name: str, part: str) -> np.ndarray:
    def get(name: str) -> np.ndarray:
        tensor = buffers.get(name)
        if tensor is None or (part == "imaginary" and tensor.dtype.kind != "c"):
            return np.broadcast_to(np.float32(0), next(iter(buffers.values())).shape)
        return _PARTS[part](tensor)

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
            return jax.ShapeDtypeStruct(param_map.leaves[int(place_of(path)[0])].shape, leaf.dtype)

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


class Exported(NamedTuple):
    """Our state as another framework's tensors."""

    buffers: dict[str, Tensors]  # for each tensor, by our names, with `mean_square` if centered
    with_rate: set[str | None]  # the tensors whose momentum holds the rate
    steps: int | None  # if the state counts them


def export(state: Tree, param_map: ParamMap) -> Exported:
    """The buffers of each tensor that `state` has any for."""
    for stage in our_stages(state):
        if isinstance(stage.node, ScaleByRmsWithCountState):
            raise ValueError("state has bias_correction, which the other framework's rule lacks.")
        if isinstance(stage.node, rprop_state.UndoingState | rprop_state.ReturningState):
            raise ValueError(
                "state is of an Rprop that takes moves back, which PyTorch's does not. To go on "
                "without that, call convert_state(state, optax_rms.rprop(...).init(params)) first."
            )
    index_of = {
        place_of(leaf.path): i for i, leaf in enumerate(param_map.leaves) if leaf.is_trained
    }
    leaves: dict[str, dict[int, np.ndarray]] = {}
    with_rate: set[str | None] = set()
    for (stage, name, place, _), value in read_slots(state):
        part = place[-1] if place not in index_of and place[-1:] and place[-1] in _PARTS else None
        index = index_of.get(place[:-1] if part else place)
        if index is None or param_map.leaves[index].shape != value.shape:
            raise ValueError(
                f"state has a {name} of shape {value.shape} for {'/'.join(place)}, but to_params "
                "makes no such leaf from the optimizer's parameters. Pass the to_params and the "
                "optimizer of the model that was trained."
            )
        with_rate |= param_map.leaves[index].sources if holds_rate(stage) else set()
        found = leaves.setdefault(name, {})
        if index in found and part != "imaginary":
            raise ValueError(
                f"state holds two of {name} for {'/'.join(place)}. Pass one part of it."
            )
        found[index] = (
            found[index] + 1j * np.asarray(value) if index in found else np.asarray(value)
        )
    for index, variance in leaves.pop("variance", {}).items():
        mean = leaves["mean"][index]
        square = mean.real**2 + 1j * mean.imag**2 if np.iscomplexobj(variance) else abs(mean) ** 2
        leaves.setdefault("mean_square", {})[index] = variance + square

    move_back, buffers = param_map.inverse(), dict[str, Tensors]()
    for name, found in leaves.items():
        tensors = move_back(found)
        covered, bare = (
            {
                s
                for i in index_of.values()
                if (i in found) == has
                for s in param_map.leaves[i].sources
            }
            for has in (True, False)
        )
        for key in filter(None, covered):
            if key in bare:
                raise ValueError(f"state has a {name} for only a part of {key!r}. It needs all.")
            buffers.setdefault(key, {})[name] = tensors[key]
    counts = {int(extra.value) for extra in _extras.extras(state) if extra.is_clock}
    if len(counts) > 1:
        raise ValueError(
            f"state has the step counts {sorted(counts)}, and the optimizer takes one. "
            "Make them agree first with optax.tree.set(state, count=...)."
        )
    return Exported(buffers, with_rate, counts.pop() if counts else None)


def check_buffers(name: str, exported: Exported, needed: Collection[str], holds_rate: bool) -> None:
    """Raises unless a tensor's exported buffers are those that the optimizer keeps."""
    found = exported.buffers.get(name, {})
    if found.keys() != set(needed):
        raise ValueError(
            f"For {name!r} the optimizer keeps {sorted(needed)}, but state has {sorted(found)}. "
            "Build the optimizer with the rule, centered and momentum that state was trained with, "
            "and freeze in it whatever was frozen."
        )
    if holds_rate != (name in exported.with_rate):
        raise ValueError(
            f"For {name!r} the optimizer's momentum is that of lr_in_momentum={holds_rate}, and "
            "that of state is not. Build the optimizer with the rule that state was trained with."
        )
