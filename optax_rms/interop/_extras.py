"""Carries over what a state holds besides our rules' buffers: counts, and other stages' state."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax import Array
from jax.tree_util import GetAttrKey, KeyPath, SequenceKey, keystr

from optax_rms import _stages
from optax_rms._paths import Place, place_of
from optax_rms._storage import codec_of
from optax_rms._types import Tree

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
        return self.field in ("dither", "last_value") or self.place == ("dither",)

    def __str__(self) -> str:
        return f"{self.field} of {self.stage or 'the tree'} at state{keystr(self.path)}"


def _is_optax_state(node: Tree) -> bool:
    name = type(node).__name__
    is_in_a_buffer = name in ("MaskedNode", "SplitRealAndImaginaryArrays", "Signed16")
    is_optax = type(node).__module__.startswith("optax") and hasattr(node, "_fields")
    return is_optax and not is_in_a_buffer


def extras(state: Tree, at: KeyPath = ()) -> Iterator[Extra]:
    """Every leaf of `state` that is not in a buffer of our rules."""

    def is_unit(node: Tree) -> bool:
        return hasattr(node, "_fields") or _stages.has_our_trace(node)

    for path, node in jax.tree.leaves_with_path(state, is_leaf=is_unit):
        here = at + path
        if _stages.has_our_trace(node):
            yield from extras(list(node[:2]), here)
            yield from _of_our_stage(node[2], (*here, SequenceKey(2)))
        elif _stages.is_stage(node):
            yield from _of_our_stage(node, here)
        elif isinstance(node, optax.MaskedState):
            inner = list(extras(node.inner_state, (*here, GetAttrKey("inner_state"))))
            scope = _parameters(node.inner_state, inner)
            yield from (extra._replace(scope=extra.scope or scope) for extra in inner)
        elif not is_unit(node):
            yield Extra("", "leaf", place_of(here), here, frozenset(), node)
        else:
            for field, held in node._asdict().items():
                if any(map(_is_optax_state, jax.tree.leaves(held, is_leaf=_is_optax_state))):
                    yield from extras(held, (*here, GetAttrKey(field)))
                else:
                    yield from _leaves(type(node).__name__, field, held, here)


def _leaves(stage: str, field: str, held: Tree, at: KeyPath) -> Iterator[Extra]:
    for path, leaf in jax.tree.leaves_with_path(held):
        yield Extra(
            stage, field, place_of(path), (*at, GetAttrKey(field), *path), frozenset(), leaf
        )


def _of_our_stage(stage: Tree, at: KeyPath) -> Iterator[Extra]:
    for field, held in stage._asdict().items():
        if field == "count":
            yield from _leaves(_BIAS_CORRECTION, field, held, at)
        elif field == "last_value":
            yield from _leaves("Rprop", field, held, at)
        elif codec_of(held).layout.dither:
            owner = f"{field} in {type(held).__name__}"
            yield from _leaves(owner, "dither", held.dither, (*at, GetAttrKey(field)))


def _parameters(state: Tree, inner: list[Extra]) -> frozenset[Place]:
    places = {extra.place for extra in inner if extra.place and extra.stage not in _CLOCKS}
    for stage in _stages.find(state):
        places |= {place_of(path) for path, _ in jax.tree.leaves_with_path(_stages.shapes(stage))}
    return frozenset(places)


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
