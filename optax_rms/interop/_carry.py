"""Finds, for each extra of a new state, the one of an old state that belongs in its place."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from jax import Array
from jax.tree_util import KeyPath

from optax_rms._base.trees import some
from optax_rms.interop._extras import Extra

Keep: TypeAlias = Literal["saved", "like"]
_COUNTS = ("count", "gradient_step", "step")


class Carried(NamedTuple):
    """The outcome of matching two states' extras."""

    values: dict[KeyPath, Array | int]  # by path in the new state
    missing: list[Extra]  # of the new state, which needs them
    dropped: list[Extra]  # of the old state


def carry(
    sources: list[Extra], targets: list[Extra], keep: Keep | None, step: int | None, may_drop: bool
) -> Carried:
    """Matches extras by their meaning, and then by their parameters and their order."""
    old, new = (defaultdict[Hashable, list[Extra]](list) for _ in range(2))
    for by_meaning, extras in ((old, sources), (new, targets)):
        for extra in extras:
            by_meaning[extra.meaning].append(extra)
    fields = {(type(extra.stage.node), extra.field) for extra in sources}
    counts = [extra for extra in sources if extra.field in _COUNTS]

    values: dict[KeyPath, Array | int] = {}
    missing, used = [], set()
    for target in targets:
        found = [extra for extra in old[target.meaning] if extra.concerns(target.scope)]
        peers = [peer.path for peer in new[target.meaning] if peer.scope == target.scope]
        if len(found) == len(peers) and len({extra.scope for extra in found}) == 1:
            found = [found[peers.index(target.path)]]  # as many on each side, so in order
        used |= {extra.path for extra in found}
        if target.is_step_counter and step is not None:
            values[target.path] = step
        elif target.is_setting and (keep == "like" or not found):
            continue
        elif found or (target.is_step_counter and (found := _step_counters_for(target, counts))):
            values[target.path] = _agreed(target, found)
            if target.is_setting:
                _check_setting(target, found[0], keep)
        elif target.key_path and not target.is_optional:
            missing += [target] * ((type(target.stage.node), target.field) in fields)

    times = [
        values[target.path]
        for target in targets
        if target.is_step_counter and target.path in values
    ]

    def is_dropped(extra: Extra) -> bool:
        if extra.is_step_counter:
            is_kept = any(step is not None or np.array_equal(extra.value, time) for time in times)
            return extra.is_schedule and not is_kept
        return not (extra.is_optional or (extra.is_setting and keep == "like"))

    dropped = [extra for extra in sources if extra.path not in used and is_dropped(extra)]
    lost = [f"{extra.key_path[0]}={extra.value}" for extra in dropped if extra.is_setting]
    if lost and not may_drop:
        raise ValueError(
            f"state has the injected settings {some(lost)}, and like has no place for them in the "
            'same rule. Pass settings="like" to go on with those that like was built with.'
        )
    if step is not None and not times:
        raise ValueError(f"step={step} places a schedule, but like has none. Leave it out.")
    return Carried(values, missing, dropped)


def _step_counters_for(target: Extra, counts: list[Extra]) -> list[Extra]:
    """The counts that tell a new schedule where the run stands. With none at all, it is at 0."""
    alike = [
        count
        for count in counts
        if count.accumulators == target.accumulators
        and (count.is_step_counter or count.stage.is_ours or count.field == "gradient_step")
    ]
    if target.is_schedule and not alike and any(np.any(count.value) for count in counts):
        raise ValueError(
            f"like has a new schedule, the {target}, and nothing in state counts the same steps. "
            f"It has {some(f'{count} = {count.value}' for count in counts)}. Pass step=, the "
            "number of times that the schedule should already have been read."
        )
    schedules = [count for count in alike if count.is_schedule] or alike
    return [count for count in schedules if count.concerns(target.scope)] or schedules


def _check_setting(target: Extra, source: Extra, keep: Keep | None) -> None:
    if target.is_scheduled and source.is_scheduled:
        return
    is_same = np.allclose(source.value, target.value, rtol=1e-6, atol=0) and not target.is_scheduled
    if not is_same and (keep is None or target.is_scheduled):
        there = "a schedule" if target.is_scheduled else target.value
        choices = '"like"' if target.is_scheduled else '"saved" or settings="like"'
        raise ValueError(
            f"{target.key_path[0]} is {source.value} in state, but {there} in like. "
            f"Pass settings={choices} to say which to go on with."
        )


def _agreed(target: Extra, found: list[Extra]) -> Array:
    first, *others = (extra.value for extra in found)
    if not target.is_optional and not all(np.array_equal(first, other) for other in others):
        way_out = (
            ', or pass settings="like"' * target.is_setting
            + ", or pass step=" * target.is_step_counter
        )
        raise ValueError(
            f"like has one {target}, but state has several that differ: "
            f"{some(f'{extra} is {extra.value}' for extra in found)}. "
            f"Keep those parts separate in like{way_out}."
        )
    return first
