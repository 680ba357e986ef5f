"""Finds the name of each of an optimizer's parameters, and whether it is being trained."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_rms.interop._param_map import Names, ParamMap, ToParams
from optax_rms.interop._torch.saved import Saved, Slot

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
_STATISTICS = re.compile(r"(^|\.)(running_mean|running_var|num_batches_tracked)$")
_IN_ORDER = (
    "Pass the live optimizer, or names=[...] in the optimizer's own order, group after group."
)


def _bare(name: str) -> str:
    """A name without what DistributedDataParallel and torch.compile add to it."""
    return _WRAPPERS.sub("", name)


class Model(NamedTuple):
    """What the user's `names` say about the model."""

    tensors: dict[str, Any]  # each under its first name, or None if only the name was given
    tied: dict[str, str]  # their other names


def model_of(names: Any) -> Model:
    """`names` is a module, a mapping or pairs from names to tensors, or the names alone."""
    if hasattr(names, "state_dict"):
        names = {**names.state_dict(keep_vars=True), **dict(names.named_buffers())}
    items = list(names.items() if isinstance(names, Mapping) else names or ())
    pairs = [(item, None) if isinstance(item, str) else item for item in items]
    if not all(isinstance(pair, tuple | list) and isinstance(pair[0], str) for pair in pairs):
        raise TypeError("names has no names in it. Pass the model, or model.named_parameters().")
    if (distinct := len(dict(pairs))) != len(pairs):
        raise ValueError(
            f"names has {len(pairs)} entries but {distinct} distinct ones. {_IN_ORDER}"
        )
    model, first = Model({}, {}), dict[Hashable, str]()
    for name, tensor in pairs:
        if tensor is not None and first.setdefault(_identity(tensor), name) != name:
            model.tied[name] = first[_identity(tensor)]
        else:
            model.tensors[name] = tensor
    return model


def _identity(tensor: Any) -> Hashable:
    """The same for a parameter, its detached views, and a tied weight that was saved twice."""
    address = tensor.data_ptr() if hasattr(tensor, "data_ptr") else 0
    return (address, tuple(tensor.shape), tensor.stride()) if address else id(tensor)


def _shape(tensor: Any) -> tuple[int, ...] | None:
    return None if tensor is None else tuple(np.shape(tensor))


def slot_names(saved: Saved, model: Model) -> list[str]:
    """The name of each slot: by identity, by its saved name, or by an order that can be checked."""
    slots = saved.slots
    found = _by_identity(slots, model) or _by_saved_name(slots, model) or _by_order(slots, model)
    for slot, name in zip(slots, found, strict=True):
        shape = _shape(model.tensors.get(name))
        if None not in (shape, slot.shape) and shape != slot.shape:
            raise ValueError(
                f"{name!r} has shape {shape} in names, but its state has {slot.shape}. {_IN_ORDER}"
            )
    if repeated := [name for name, times in Counter(found).items() if times > 1]:
        raise ValueError(
            f"The optimizer holds {repeated} more than once, and so steps them twice. "
            "Tie them in JAX too, and give the optimizer each tensor once."
        )
    return found


def _by_identity(slots: Sequence[Slot], model: Model) -> list[str]:
    name_of = {_identity(x): name for name, x in model.tensors.items() if x is not None}
    found = [None if s.tensor is None else name_of.get(_identity(s.tensor)) for s in slots]
    names = [name or slot.name for name, slot in zip(found, slots, strict=True)]
    if any(found) and not all(names):
        raise ValueError(
            f"The optimizer has a parameter of shape {slots[names.index(None)].shape} that is not "
            "in names. Pass a dict that names every tensor which it trains."
        )
    return list(filter(None, names)) if any(found) else []


def _by_saved_name(slots: Sequence[Slot], model: Model) -> list[str]:
    saved = [slot.name for slot in slots if slot.name]
    if len(saved) != len(slots):
        return []
    given = {name: name for name in model.tensors} | model.tied
    given = {_bare(name): same for name, same in given.items()} | given
    found = [given.get(name) or given.get(_bare(name)) for name in saved]
    is_renaming = len(model.tensors) == len(slots) and not all(found)
    if is_renaming and all(f in (None, n) for f, n in zip(found, model.tensors, strict=True)):
        return []  # names gives other names, in the same order as far as can be seen
    return [name or own for name, own in zip(found, saved, strict=True)]


def _by_order(slots: Sequence[Slot], model: Model) -> list[str]:
    tensors = model.tensors
    choices = (
        list(tensors),
        [name for name, x in tensors.items() if type(x).__name__ == "Parameter"],
        [name for name, x in tensors.items() if getattr(x, "requires_grad", False)],
        [name for name in tensors if not _STATISTICS.search(name)],
    )
    names = next((names for names in choices if len(names) == len(slots)), None)
    if names and all(tensors[name] is None for name in names):
        return names  # a list is in the optimizer's order, by its contract
    # A model lists its tensors in its own order, which one group keeps and several need not.
    if names and len({slot.group for slot in slots}) == 1:
        pairs = zip(slots, names, strict=True)
        if all(slot.shape in (None, _shape(tensors[name])) for slot, name in pairs):
            return names
    if found := _by_shape(slots, {name: _shape(tensors[name]) for name in names or choices[-1]}):
        return found
    if names:
        raise ValueError(
            "The optimizer did not save its parameters' names, and their shapes do not show which "
            f"of names is which. {_IN_ORDER}"
        )
    raise ValueError(
        f"The optimizer has {len(slots)} parameters with no names, and names has {len(tensors)}. "
        f"Pass names=model. If that will not do: {_IN_ORDER}"
    )


def _by_shape(slots: Sequence[Slot], shapes: Mapping[str, tuple[int, ...] | None]) -> list[str]:
    """The names, if the shapes leave no choice that matters."""
    with_shape = defaultdict(list)
    for name, shape in shapes.items():
        with_shape[shape].append(name)
    known = [slot.shape for slot in slots if slot.shape is not None]
    if len(set(known)) != len(known) or any(len(with_shape[shape]) != 1 for shape in known):
        return []
    taken = {with_shape[shape][0] for shape in known}
    rest = [name for name in shapes if name not in taken]
    blank = [slot.group for slot in slots if slot.shape is None]
    if blank and (len(rest) != len(blank) or len(set(blank)) > 1):
        return []
    return [rest.pop() if slot.shape is None else with_shape[slot.shape][0] for slot in slots]


def trainable(slots: Sequence[Slot], tensors: Sequence[Any]) -> list[bool]:
    """Whether each slot will be stepped. Where no tensor shows it, those with state will be."""
    is_shown = any(getattr(tensor, "requires_grad", False) for tensor in tensors)
    return [
        tensor.requires_grad or tensor.grad is not None
        if is_shown and hasattr(tensor, "requires_grad")
        else bool(slot.state)
        for slot, tensor in zip(slots, tensors, strict=True)
    ]


def param_map_of(
    to_params: ToParams,
    trained: Mapping[str, jax.ShapeDtypeStruct],
    slots: Mapping[str, Slot],
    model: Model,
) -> ParamMap:
    """The param_map, unless `to_params` reads a tensor that might be a trained one's other name."""
    shapes = {name: _shape(x) for name, x in model.tensors.items() if _bare(name) not in slots}
    shapes |= {name: slot.shape or _shape(model.tensors.get(name)) for name, slot in slots.items()}
    frozen = {name: shape for name, shape in shapes.items() if name not in trained}
    known = {_bare(name): name for name in (*frozen, *model.tied, *trained)}
    param_map = ParamMap(
        to_params, Names(trained, frozen, model.tied, lambda n: known.get(_bare(n)))
    )
    unknown = [name for name in param_map.unknown_names if not _STATISTICS.search(name)]
    if unknown and not all(leaf.is_trained for leaf in param_map.leaves):
        raise ValueError(
            f"to_params reads {unknown}, which neither the optimizer nor names has. If one is a "
            "tied weight's second name, tie them in JAX too, by reading only the first. If they "
            "are buffers or frozen, show that by passing names=model or names=model.state_dict()."
        )
    return param_map
