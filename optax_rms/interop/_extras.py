"""Carries over what a state holds besides our rules' buffers: counts, and other stages' state."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax import Array
from jax.tree_util import GetAttrKey, KeyPath, keystr

from optax_rms._base.trees import Place, place_of
from optax_rms._base.types import Tree
from optax_rms._optimizers.matrix_rprop.state import MatrixState
from optax_rms._state import buffers
from optax_rms._state.walk import Stage, nesting_fields, stages
from optax_rms._storage import codec_of

# Stages whose count is the number of steps that the run has taken, for a schedule to read.
_CLOCKS = (
    "ScaleByScheduleState",
    "WrappedScheduleState",
    "WeightDecaySchedule",
    "InjectHyperparamsState",
    "InjectStatefulHyperparamsState",
)
_BIAS_CORRECTION = "ScaleByRmsWithCountState"


class Extra(NamedTuple):
    """One such leaf."""

    stage: str
    field: str
    place: Place  # within the field; a parameter's, if the field is shaped like the parameters
    path: KeyPath  # within the whole state
    scope: frozenset[Place]  # the parameters of its part of a partition, or none for all
    value: Array

    @property
    def is_clock(self) -> bool:
        return self.field == "count" and self.stage in _CLOCKS

    @property
    def is_optional(self) -> bool:
        """Whether it may be left behind: another storage or variant has no use for it."""
        return self.field in (
            "dither",
            "last_value",
            "step_matrix",
            "last_gradients",
        ) or self.place == ("dither",)

    def __str__(self) -> str:
        return f"{self.field} of {self.stage or 'the tree'} at state{keystr(self.path)}"


def extras(state: Tree) -> list[Extra]:
    """Every leaf of `state` that is not in a buffer of our rules."""
    found, scopes = [], defaultdict[KeyPath, set[Place]](set)
    for stage in stages(state):
        own = list(_of_stage(stage))
        places = {extra.place for extra in own if extra.place and extra.stage not in _CLOCKS}
        if stage.is_ours:
            places = {place_of(p) for p, _ in jax.tree.leaves_with_path(buffers.shapes(stage))}
        masks = [
            outer.path for outer in stage.wrappers if isinstance(outer.node, optax.MaskedState)
        ]
        for mask in masks:
            scopes[mask] |= places
        found += [(extra, masks) for extra in own]
    return [e._replace(scope=frozenset(scopes[masks[-1]])) if masks else e for e, masks in found]


def _of_stage(stage: Stage) -> Iterator[Extra]:
    node, nesting = stage.node, nesting_fields(stage)
    if not hasattr(node, "_fields"):
        yield Extra("", "leaf", place_of(stage.path), stage.path, frozenset(), node)
        return
    if isinstance(node, MatrixState):
        places = tuple(
            "/".join(place_of(p)) for p, _ in jax.tree.leaves_with_path(node.last_gradients)
        )
        for field in ("step_matrix", "last_gradients"):
            for path, leaf in jax.tree.leaves_with_path(getattr(node, field)):
                at = (*stage.path, GetAttrKey(field), *path)
                yield Extra(f"the matrix of {places}", field, place_of(path), at, frozenset(), leaf)
    for field, value in node._asdict().items():
        owner, at = type(node).__name__, (*stage.path, GetAttrKey(field))
        if stage.is_ours and codec_of(value).layout.dither:
            owner, at = f"{field} in {type(value).__name__}", (*at, GetAttrKey("dither"))
            field, value = "dither", value.dither
        elif field in nesting or (stage.is_ours and field not in ("count", "last_value")):
            continue
        for path, leaf in jax.tree.leaves_with_path(value):
            owner = "Rprop" if buffers.is_rprop(stage) else owner
            yield Extra(owner, field, place_of(path), (*at, *path), frozenset(), leaf)


class Carried(NamedTuple):
    """The outcome of matching two states' extras."""

    values: dict[KeyPath, Array]  # by path in the new state
    missing: list[Extra]  # of the new state, which needs them
    dropped: list[Extra]  # of the old state


def carry(state: Tree, like: Tree) -> Carried:
    """Finds the extra of `state` that has the meaning of each extra of `like`."""
    sources, targets = list(extras(state)), list(extras(like))
    old, new = (defaultdict[tuple[str, str, Place], list[Extra]](list) for _ in range(2))
    for by_meaning, found in ((old, sources), (new, targets)):
        for extra in found:
            by_meaning[extra[:3]].append(extra)
    counts = [extra for extra in sources if extra.is_clock or extra.stage == _BIAS_CORRECTION]
    fields = {extra[:2] for extra in sources if extra.stage not in _CLOCKS}

    values, missing, used = {}, [], set()
    for target in targets:
        same = old[target[:3]]
        found = _near(target, same)
        peers = [peer.path for peer in new[target[:3]] if peer.scope == target.scope]
        if len(found) == len(peers) and len({extra.scope for extra in found}) == 1:
            found = [found[peers.index(target.path)]]  # as many on each side, so in order
        elif target.is_clock and not found:
            found = _near(target, counts) or counts
        if found:
            values[target.path] = _agreed(target, found)
            used |= {extra.path for extra in found if extra.is_clock or extra.stage == target.stage}
        elif target.stage == _BIAS_CORRECTION or (target.place and target[:2] in fields):
            missing.append(target)

    times = [values[target.path] for target in targets if target.is_clock and target.path in values]
    dropped = [
        extra
        for extra in sources
        if extra.path not in used and not extra.is_optional
        if not (extra.is_clock and any(np.array_equal(extra.value, t) for t in times))
    ]
    return Carried(values, missing, dropped)


def _near(target: Extra, extras: list[Extra]) -> list[Extra]:
    """Those that concern some of the same parameters."""
    return [e for e in extras if not e.scope or not target.scope or e.scope & target.scope]


def _agreed(target: Extra, found: list[Extra]) -> Array:
    first, *others = (extra.value for extra in found)
    if not target.is_optional and not all(np.array_equal(first, other) for other in others):
        raise ValueError(
            f"like has one {target}, but state has several that differ: "
            f"{[f'{extra} is {extra.value}' for extra in found]}. Keep those parts separate, or "
            f"make them agree first with optax.tree.set(state, {target.field}=...)."
        )
    return first
