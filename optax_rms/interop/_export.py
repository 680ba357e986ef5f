"""Our state as another framework's tensors, checked against the optimizer that is to take them."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.tree_util import keystr

from optax_rms._base.trees import plain_key_path
from optax_rms._base.types import Tree
from optax_rms._optimizers.rmsprop.state import ScaleByRmsWithCountState
from optax_rms._optimizers.rprop.state import ForwardState
from optax_rms._state.buffers import Slot, holds_rate, is_rprop, read_slots
from optax_rms._state.walk import stages
from optax_rms.interop._extras import RATE_IN_LATER_STAGE, Extra, extras, may_scale, own_part
from optax_rms.interop._import import PARTS
from optax_rms.interop._param_map import ParamMap, Tensors

# The presets' names for the settings that `rmsprop` calls otherwise.
_SYNONYMS = {"lr": "learning_rate", "alpha": "decay", "rho": "decay", "epsilon": "eps"}


class Exported(NamedTuple):
    """Our state, by tensor."""

    buffers: dict[str, Tensors]  # under our names, with `mean_square` if centered
    slots: dict[str, list[Slot]]  # where in the state they came from
    settings: list[Extra]  # those that the state holds and that no schedule moves
    steps: int | None  # the number of updates, if the state counts them

    def check(
        self, name: str, needed: Collection[str], has_rate: bool, settings: Mapping[str, Any]
    ) -> None:
        """Raises unless a tensor's buffers and settings are those of the optimizer."""
        found = self.buffers.get(name, {})
        if found.keys() != set(needed):
            raise ValueError(
                f"For {name!r} the optimizer keeps {sorted(needed)}, but state has "
                f"{sorted(found)}. Build the optimizer with the rule, centered and momentum that "
                "state was trained with, and freeze in it whatever was frozen."
            )
        theirs = {_SYNONYMS.get(key, key): value for key, value in settings.items()}
        for slot in self.slots[name]:
            if slot.name == "momentum" and holds_rate(slot.stage) != has_rate:
                raise ValueError(
                    f"For {name!r} the optimizer's momentum is that of lr_in_momentum={has_rate}, "
                    "and that of state is not. Call convert_state first, with the optimizer's "
                    "preset for like, and the rate of the last step as learning_rate=."
                )
            for setting in self.settings:
                if setting.concerns(frozenset([slot.key_path])):
                    _check_setting(name, slot, setting, theirs)


def _check_setting(name: str, slot: Slot, setting: Extra, theirs: Mapping[str, Any]) -> None:
    own = setting.key_path[0]
    key = _SYNONYMS.get(own, own)
    is_the_rule_s = any(outer.path == setting.stage.path for outer in slot.stage.wrappers)
    # Legacy Keras's decay is of the rate, and a mask may have left a tensor out of weight decay.
    is_another = own == "decay" and "rho" in setting.stage.node.hyperparams
    is_masked = key == "weight_decay" and not theirs.get(key)
    if (
        key not in theirs
        or is_another
        or is_masked
        or not (is_the_rule_s or key == "learning_rate")
    ):
        return
    if not np.allclose(setting.value, theirs[key] or 0, rtol=1e-5, atol=0):
        raise ValueError(
            f"For {name!r} state has {own}={float(setting.value):.7g}, but the optimizer has "
            f"{theirs[key]}. Give the optimizer that of state, and change it afterwards if need be."
        )


def export(state: Tree, param_map: ParamMap) -> Exported:
    """The buffers of each tensor that `state` has any for."""
    _check_stages(state)
    index_of = {
        plain_key_path(leaf.path): i for i, leaf in enumerate(param_map.leaves) if leaf.is_trained
    }
    leaves: dict[str, dict[int, np.ndarray]] = {}
    slots: dict[str, list[Slot]] = {}
    for slot, value in read_slots(state):
        name, key_path = slot.name, slot.key_path
        part = (
            key_path[-1]
            if key_path not in index_of and key_path[-1:] and key_path[-1] in PARTS
            else None
        )
        index = index_of.get(key_path[:-1] if part else key_path)
        if index is None or param_map.leaves[index].shape != value.shape:
            raise ValueError(
                f"state has a {name} of shape {value.shape} for {'/'.join(key_path)}, but "
                "to_params makes no such leaf from the optimizer's parameters. Pass the to_params "
                "and the optimizer of the model that was trained."
            )
        for source in filter(None, param_map.leaves[index].sources):
            slots.setdefault(source, []).append(slot)
        found = leaves.setdefault(name, {})
        if index in found and part != "imaginary":
            raise ValueError(
                f"state holds two of {name} for {'/'.join(key_path)}. Pass one part of it."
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
    others = extras(state)
    settings = [extra for extra in others if extra.is_setting and not extra.is_scheduled]
    return Exported(buffers, slots, settings, _updates(others))


def _check_stages(state: Tree) -> None:
    for stage in stages(state):
        node = stage.node
        if isinstance(node, ScaleByRmsWithCountState):
            raise ValueError("state has bias_correction, which the other framework's rule lacks.")
        if is_rprop(stage) and not isinstance(node, ForwardState):
            raise ValueError(
                "state is of an Rprop that takes moves back or has a matrix, unlike PyTorch's. To "
                "go on without that, call convert_state(state, optax_rms.rprop(...).init(params)) "
                "first."
            )
        if isinstance(node, optax.MultiStepsState) and np.any(
            pending := jax.tree.leaves(node.mini_step)
        ):
            raise ValueError(
                f"state has the gradients of {pending[0]} micro-batches pending in "
                "optax.MultiSteps, which would be lost. Go on to its next update, when mini_step "
                "is 0, and export then."
            )
        if stage.is_ours and holds_rate(stage) and may_scale(stage):
            raise ValueError(
                "Other stages follow the momentum in state. If the rule has a rate of its own, "
                f"pass only `state{keystr(own_part(stage))}`. {RATE_IN_LATER_STAGE}"
            )


def _updates(others: list[Extra]) -> int | None:
    """The count of updates, as against micro-batches. A schedule's is the one that matters."""
    counts = [
        e
        for e in others
        if (e.is_step_counter or e.field == "gradient_step") and not e.accumulators
    ]
    values = {int(count.value) for count in [c for c in counts if c.is_schedule] or counts}
    if len(values) > 1:
        raise ValueError(
            f"state has the step counts {sorted(values)}, and the optimizer takes one. "
            "Make them agree first with convert_state(state, state, step=...)."
        )
    return values.pop() if values else None
