"""Moves a state into the layout of another optimizer, matching its buffers by parameter."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath, SequenceKey, keystr

from optax_rms._base.arguments import POSITIVE, check_choice, check_prefix, whole_number
from optax_rms._base.numerics import abs_sq
from optax_rms._base.trees import PlainKeyPath, plain_key_path, some
from optax_rms._base.types import Tree
from optax_rms._engine.checks import describe
from optax_rms._engine.creation import placed_like
from optax_rms._optimizers.factors.tree import name_for
from optax_rms._state import buffers
from optax_rms._state.buffers import Slot, holds_rate
from optax_rms._state.walk import Stage, our_stages
from optax_rms.interop import _formats, _optax
from optax_rms.interop._carry import Carried, Keep, carry
from optax_rms.interop._extras import RATE_IN_LATER_STAGE, Extra, extras, may_scale, own_part

Missing = Literal["error", "init"]
OnExtra = Literal["error", "drop"]
_OPTIONAL = ("origin", "sign")  # another kind of Rprop may have no use for these


def convert_state(
    state: Tree,
    like: Tree,
    *,
    missing: Missing = "error",
    extra: OnExtra = "error",
    settings: Keep | None = None,
    learning_rate: Tree = None,
    step: int | None = None,
) -> Tree:
    """Puts what a state has learned into the layout, storage, dtypes and sharding of another.

    Buffers are matched by parameter path, so the two may differ in their storage, chains,
    partitions and wrappers. Step counts and other stages' state come along, and a stage that only
    `like` has starts afresh. It never drops anything or chooses a setting unless you say so.
    Between the kinds of Rprop, the step sizes come along. In a Kronecker rule, each leaf keeps its
    factors.

    `state` may be ours in any format version, or from `optax.rmsprop` or `optax.rprop`. Three
    things are not determined by what is saved:

    - optax's variance is taken as v − m², but no less than the rounding error in v. Below that the
      difference is noise, and too small a variance would make the steps explode.
    - `optax.rprop` emits each move one step late. The move that it still owes is dropped, and its
      sign becomes the stored sign. For iRprop+, the last step is assumed not to raise the loss.
    - An Rprop that gains `retreat`, or `bounds` in a variant that undoes, cannot take back the one
      move before the change.

    Args:
      state: The state to continue from. It is copied.
      like: `tx.init(params)`, for the optimizer that is to continue.
      missing: What to do about parameters or buffers that only `like` has: `"error"`, or `"init"`
        to keep them as `like` has them.
      extra: What to do about whatever has no place in `like`, such as momentum, a schedule's count
        or a layer that is now frozen: `"error"`, or `"drop"`. A rule that is no longer centered
        gets the mean square that the mean and the variance amount to.
      settings: Which to keep where settings from `optax.inject_hyperparams` differ: `"saved"` or
        `"like"`. Without it, a difference is an error. One rule's never go to another rule.
      learning_rate: The rate of the last step, if only one of the two has `lr_in_momentum`. The
        momentum is rescaled by it. It is a number, or a tree prefix of them.
      step: Where the schedules of `like` stand. By default that is the count of the same steps in
        `state`, or 0 if it counts nothing. If it only counts other steps, this is needed.

    Returns:
      A state for `tx`.

    Examples:
      >>> import optax, optax_rms
      >>> old, new = optax.rprop(0.1), optax_rms.rprop(0.1)
      >>> _, state = old.update(1.0, old.init(0.0))
      >>> state = optax_rms.interop.convert_state(state, like=new.init(0.0))
      >>> print(f"{new.update(1.0, state)[0]:.2f}")
      -0.12
    """
    check_choice("missing", missing, get_args(Missing))
    check_choice("extra", extra, get_args(OnExtra))
    if settings is not None:
        check_choice("settings", settings, get_args(Keep))
    check_prefix("learning_rate", learning_rate, POSITIVE, True)
    state = _optax.as_ours(_formats.upgraded(state))
    sources, targets = extras(state), extras(like)
    for name, tree, found in (("state", state, sources), ("like", like, targets)):
        if not found and not our_stages(tree):
            raise ValueError(
                f"{name} is {describe(tree)}, which holds nothing to convert. "
                "Build like as tx.init(params), for an optax_rms optimizer."
            )
    step = None if step is None else whole_number("step", step)
    carried = carry(sources, targets, settings, step, extra == "drop")
    rates = {plain_key_path(path): rate for path, rate in jax.tree.leaves_with_path(learning_rate)}
    unused: dict[Hashable, list[tuple[Slot, Array]]] = defaultdict(list)
    for slot, value in buffers.read_slots(state):
        unused[_meaning(slot)].append((slot, value))
    filled: list[tuple[Slot, Slot]] = []
    lacking: list[Slot] = []

    def fetch(slot: Slot) -> Array | None:
        found = unused[_meaning(slot)]
        variances, means = (unused[_meaning(slot._replace(name=n))] for n in ("variance", "mean"))
        if slot.name == "mean_square" and variances and means and not found:
            source, variance = variances.pop(0)
            found.append((source, variance + abs_sq(means[0][1])))
        if not found:
            lacking.append(slot)
            return None
        source, value = found.pop(0)
        filled.append((source, slot))
        return _in_units_of(slot, source, _shaped(_label(slot), value, slot.shape), rates)

    converted = buffers.write(like, fetch)
    _check_units(filled, bool(rates))
    if extra == "error":
        _check_blocks(filled)
    dropped = [slot for left in unused.values() for slot, _ in left]
    _check_all_placed(dropped, lacking, carried, missing, extra)
    _check_ages(targets, carried, [slot for _, slot in filled], lacking)

    def other(path: KeyPath, template: Array) -> Array:
        if path not in carried.values:
            return template
        value, kind = carried.values[path], jax.typeof(template)
        array = jnp.full(kind.shape, value) if isinstance(value, int) else value
        array = _shaped(f"state{keystr(path)}", array, kind.shape)
        return placed_like(template, jnp.array(array, kind.dtype))

    return jax.tree.map_with_path(other, converted)


def _meaning(slot: Slot) -> Hashable:
    """What two slots share if one can fill the other.

    Kronecker RMSprop's momentum has been multiplied by its factors, and means nothing without them.
    """
    return slot.name, slot.key_path, _blocks(slot) if slot.name == "momentum" else None


def _blocks(slot: Slot) -> Hashable:
    return buffers.factor_shapes(slot.stage, name_for(slot.key_path))


def _check_blocks(filled: list[tuple[Slot, Slot]]) -> None:
    """Kronecker Rprop's factors fit only blocks of the same shapes."""
    for source, target in filled:
        if (old := _blocks(source)) and (new := _blocks(target)) and old != new:
            raise ValueError(
                f"The factors for {_label(source)} have the shapes {old} in state, but {new} in "
                'like. Build like with the same block_size and batch_axes, or pass extra="drop" to '
                "keep only the step sizes."
            )


def _label(slot: Slot) -> str:
    return f"the {slot.name} of {'/'.join(slot.key_path) or 'params'}"


def _in_units_of(
    target: Slot, source: Slot, value: Array, rates: dict[PlainKeyPath, Array]
) -> Array:
    if holds_rate(target.stage) == holds_rate(source.stage):
        return value
    prefixes = (target.key_path[:n] for n in range(len(target.key_path) + 1))
    if (rate := next((rates[prefix] for prefix in prefixes if prefix in rates), None)) is None:
        raise ValueError(
            f"In state {_label(source)} is that of lr_in_momentum={holds_rate(source.stage)}, and "
            "in like it is not. Pass learning_rate=, its rate at the last step, to rescale it."
        )
    return value * rate if holds_rate(target.stage) else value / rate


def _check_units(filled: list[tuple[Slot, Slot]], has_rates: bool) -> None:
    """Momentum that holds the rate means the same only if the same stages follow it."""
    pairs = {(a.stage.path, b.stage.path): (a.stage, b.stage) for a, b in filled}.values()
    for pair in pairs:
        before, after = (may_scale(stage) if holds_rate(stage) else [] for stage in pair)
        if before != after:
            raise ValueError(
                f"The momentum at state{keystr(pair[0].path)} is followed by other stages than it "
                f"is in like. If the rule has a rate of its own in both, {_part_by_part(*pair)} "
                f"The other stages then start afresh. {RATE_IN_LATER_STAGE} For like, divide."
            )
    if has_rates and all(holds_rate(before) == holds_rate(after) for before, after in pairs):
        raise ValueError(
            "learning_rate= rescales momentum where lr_in_momentum differs, and here it does not. "
            "Leave it out. To change the rate, build like with the new one."
        )


def _part_by_part(source: Stage, target: Stage) -> str:
    """How to convert the rule's part of one chain into its part of another."""
    into = own_part(target)
    call = f"convert_state(state{keystr(own_part(source))}, like{keystr(into)})"
    if not into:
        return f"the new state is `{call}`."
    if len(into) == 1 and isinstance(into[0], SequenceKey):
        return f"the new state is `(*like[:{into[0].idx}], {call}, *like[{into[0].idx + 1}:])`."
    return f"put `{call}` in the place of like{keystr(into)}."


def _check_all_placed(
    dropped: list[Slot], lacking: list[Slot], carried: Carried, missing: Missing, extra: OnExtra
) -> None:
    lost, absent = (
        [*(_label(slot) for slot in slots if slot.name not in _OPTIONAL), *map(str, others)]
        for slots, others in ((dropped, carried.dropped), (lacking, carried.missing))
    )
    if lost and extra == "error":
        raise ValueError(
            f"like has no place for {some(lost)}"
            + (f", and has {some(absent)} instead. " if absent else ". ")
            + "Build like from the same parameters, with the same rule, centered, momentum, "
            "bias_correction, block_size and batch_axes and the same other stages, or pass "
            'extra="drop" to leave these behind.'
        )
    if absent and missing == "error":
        raise ValueError(
            f"state has nothing for {some(absent)}. Build like from the parameters and options "
            'that were being trained with, or pass missing="init" to start these afresh.'
        )


def _check_ages(
    targets: list[Extra], carried: Carried, filled: list[Slot], lacking: list[Slot]
) -> None:
    """A stage that corrects its averages by one count needs them all to be that old."""
    has_old = {slot.stage.path for slot in filled}
    has_new = {slot.stage.path for slot in lacking} | {e.stage.path for e in carried.missing}
    for count in (
        target for target in targets if target.field == "count" and not target.is_step_counter
    ):
        if count.path not in carried.values and count.stage.path in has_old:
            raise ValueError(
                f"state has no {count}, so its averages were not corrected for their bias. "
                "Build like without bias_correction."
            )
        if count.stage.path in has_new and np.any(carried.values.get(count.path, 0)):
            raise ValueError(
                f"The {count} is {carried.values[count.path]}, which would correct the bias of new "
                "parameters as if they were that old. Give them a rule of their own in like, with "
                "optax.partition, so that they have their own count."
            )


def _shaped(label: str, value: Array, shape: tuple[int, ...]) -> Array:
    if jnp.shape(value) != shape:
        raise ValueError(
            f"In state {label} has shape {jnp.shape(value)}, but in like it has {shape}. Build "
            "like from the parameters that were being trained. To resize one, pad or replace its "
            "leaves in read_state(state), and pass them to write_state(like, ...)."
        )
    return value
