"""Moves a state into the layout of another optimizer, matching its buffers by parameter."""

from collections import defaultdict
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import KeyPath, keystr

from optax_rms._base.arguments import check_choice
from optax_rms._base.trees import some
from optax_rms._base.types import Tree
from optax_rms._engine.checks import describe
from optax_rms._engine.creation import placed_like
from optax_rms._state import buffers
from optax_rms._state.buffers import Slot
from optax_rms._state.walk import our_stages
from optax_rms.interop import _extras, _format1, _optax

Missing = Literal["error", "init"]


def convert_state(state: Tree, like: Tree, *, missing: Missing = "error") -> Tree:
    """Puts a state into the layout, storage, dtypes and sharding of another.

    Buffers are matched by parameter path, so the two may differ in their storage, chains,
    partitions and wrappers. Step counts, injected hyperparameters and other stages' state come
    along. A stage that only `like` has starts afresh, and a new schedule starts at the run's step
    count if `state` has one, or else at 0. Anything in `state` that has no place is an error.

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
    state = _optax.as_ours(_format1.upgraded(state))
    for name, tree in {"state": state, "like": like}.items():
        if not our_stages(tree) and not any(_extras.extras(tree)):
            raise ValueError(
                f"{name} is {describe(tree)}, which holds nothing to convert. "
                "Build like as tx.init(params), for an optax_rms optimizer."
            )
    unused: dict[tuple[str, str], list[Array]] = defaultdict(list)
    for slot, value in buffers.read_slots(state):
        unused[slot.name, _label(slot)].append(value)
    lacking = []

    def fetch(slot: Slot) -> Array | None:
        key = slot.name, _label(slot)
        if not unused[key]:
            lacking.append(key)
            return None
        return _shaped(key[1], unused[key].pop(0), slot.shape)

    converted, carried = buffers.write(like, fetch), _extras.carry(state, like)
    dropped, absent = (
        [*(key[1] for key in keys if key[0] not in ("origin", "sign")), *map(str, extras)]
        for keys, extras in (
            ([key for key in unused if unused[key]], carried.dropped),
            (lacking, carried.missing),
        )
    )
    if dropped:
        has_clock = any(extra.is_clock for extra in carried.dropped)
        raise ValueError(
            f"like has no place for {some(dropped)}"
            + (f", and has {some(absent)} instead. " if absent else ". ")
            + "Build like from the same parameters, with the same rule, centered, momentum, "
            "lr_in_momentum and bias_correction and the same other stages. To leave something "
            "behind on purpose, use write_state(like, ...) with what you keep of read_state(state)."
            + (" A constant rate keeps the count as optax.constant_schedule(rate)." * has_clock)
        )
    if absent and missing == "error":
        raise ValueError(
            f"state has nothing for {some(absent)}. Build like from the parameters and options "
            'that were being trained with, or pass missing="init" to start these afresh.'
        )

    def extra(path: KeyPath, template: Array) -> Array:
        if path not in carried.values:
            return template
        value = _shaped(f"state{keystr(path)}", carried.values[path], jnp.shape(template))
        return placed_like(template, jnp.array(value, jax.typeof(template).dtype))

    return jax.tree.map_with_path(extra, converted)


def _label(slot: Slot) -> str:
    kind = f" (lr_in_momentum={buffers.holds_rate(slot.stage)})" * (slot.name == "momentum")
    return f"the {slot.name}{kind} of {'/'.join(slot.place) or 'params'}"


def _shaped(label: str, value: Array, shape: tuple[int, ...]) -> Array:
    if jnp.shape(value) != shape:
        raise ValueError(
            f"In state {label} has shape {jnp.shape(value)}, but in like it has {shape}. Build "
            "like from the parameters that were being trained. To resize one, pad or replace its "
            "leaves in read_state(state), and pass them to write_state(like, ...)."
        )
    return value
