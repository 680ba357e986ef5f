"""Finds the name of each of an optimizer's parameters, and whether it is being trained."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_rms.interop._param_map import Names, ParamMap, ToParams
from optax_rms.interop._torch.saved import Parameter, Saved, to_numpy

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
_STATISTICS = re.compile(r"(^|\.)(running_mean|running_var|num_batches_tracked)$")
_IN_ORDER = (
    "Pass the live optimizer with names=model, or names=[...] "
    "in the optimizer's own order, group after group."
)


def _bare(name: str) -> str:
    """A name without what DistributedDataParallel and torch.compile add to it."""
    return _WRAPPERS.sub("", name)


class Model(NamedTuple):
    """What the user's `names` say about the model."""

    tensors: dict[str, Any]  # each under its first name, or None if only the name was given
    tied: dict[str, str]  # their other names
    is_ordered: bool  # whether their order is a list's, or one that PyTorch made


def model_of(names: Any) -> Model:
    """`names` is a module, a mapping or pairs from names to tensors, or the names alone."""
    # Only a state dict has `_metadata`. Any other mapping may have been sorted, as JAX sorts a
    # dict.
    is_ordered = not isinstance(names, Mapping | Set) or hasattr(names, "_metadata")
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
    model, first = Model({}, {}, is_ordered), dict[Hashable, str]()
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


def parameter_names(saved: Saved, model: Model) -> list[str]:
    """Each one's name: by identity, its saved name, its value, or an order that is known."""
    parameters = saved.parameters
    found = _by_identity(parameters, model) or _by_saved_name(parameters, model)
    if not found:
        equals = _by_value(parameters, model)
        found = list(filter(None, equals)) if all(equals) else _by_order(parameters, model)
        for equal, name in zip(equals, found, strict=True):
            if equal not in (None, name):
                raise ValueError(
                    f"By its order in names a parameter is {name!r}, but it has the values of "
                    f"{equal!r}. Pass the model that the optimizer trains, as names=model."
                )
    for parameter, name in zip(parameters, found, strict=True):
        shape = _shape(model.tensors.get(name))
        if None not in (shape, parameter.shape) and shape != parameter.shape:
            raise ValueError(
                f"{name!r} has shape {shape} in names, but its state has {parameter.shape}. "
                + _IN_ORDER
            )
    if repeated := [name for name, times in Counter(found).items() if times > 1]:
        raise ValueError(
            f"The optimizer holds {repeated} more than once, and so steps them twice. "
            "Tie them in JAX too, and give the optimizer each tensor once."
        )
    return found


def _by_identity(parameters: Sequence[Parameter], model: Model) -> list[str]:
    name_of = {_identity(x): name for name, x in model.tensors.items() if x is not None}
    found = [None if p.tensor is None else name_of.get(_identity(p.tensor)) for p in parameters]
    names = [name or parameter.name for name, parameter in zip(found, parameters, strict=True)]
    if any(found) and not all(names):
        raise ValueError(
            f"The optimizer has a parameter of shape {parameters[names.index(None)].shape} "
            "that is not "
            "in names. Pass a dict that names every tensor which it trains."
        )
    return list(filter(None, names)) if any(found) else []


def _by_saved_name(parameters: Sequence[Parameter], model: Model) -> list[str]:
    saved = [parameter.name for parameter in parameters if parameter.name]
    if len(saved) != len(parameters):
        return []
    given = {name: name for name in model.tensors} | model.tied
    given = {_bare(name): same for name, same in given.items()} | given
    found = [given.get(name) or given.get(_bare(name)) for name in saved]
    is_renaming = len(model.tensors) == len(parameters) and not all(found)
    if is_renaming and all(f in (None, n) for f, n in zip(found, model.tensors, strict=True)):
        return []  # names gives other names, in the same order as far as can be seen
    return [name or own for name, own in zip(found, saved, strict=True)]


def _by_value(parameters: Sequence[Parameter], model: Model) -> list[str | None]:
    """For each live parameter, the name of the only tensor that equals it, as a copy of it does."""

    def digest(tensor: Any) -> Hashable:
        values = to_numpy(tensor)
        return values.shape, hash(values.astype(np.result_type(np.float32, values.dtype)).tobytes())

    if parameters[0].tensor is None:
        return [None] * len(parameters)
    names = defaultdict(list)
    for name, tensor in model.tensors.items():
        if hasattr(tensor, "shape"):
            names[digest(tensor)].append(name)
    found = [names[digest(parameter.tensor)] for parameter in parameters]
    uses = Counter(name for equal in found for name in equal)
    return [equal[0] if len(equal) == 1 and uses[equal[0]] == 1 else None for equal in found]


def _by_order(parameters: Sequence[Parameter], model: Model) -> list[str]:
    tensors = model.tensors
    choices = (
        list(tensors),
        [name for name, x in tensors.items() if type(x).__name__ == "Parameter"],
        [name for name, x in tensors.items() if getattr(x, "requires_grad", False)],
        [name for name in tensors if not _STATISTICS.search(name)],
    )
    names = next((names for names in choices if len(names) == len(parameters)), None)
    if names and model.is_ordered and all(tensors[name] is None for name in names):
        return names  # a list is in the optimizer's order, by its contract
    # A model lists its tensors in its own order, which one group keeps and several need not.
    if names and model.is_ordered and len({parameter.group for parameter in parameters}) == 1:
        pairs = zip(parameters, names, strict=True)
        if all(parameter.shape in (None, _shape(tensors[name])) for parameter, name in pairs):
            return names
    if found := _by_shape(
        parameters, {name: _shape(tensors[name]) for name in names or choices[-1]}
    ):
        return found
    if names:
        raise ValueError(
            "The optimizer did not save its parameters' names, and neither their shapes nor the "
            f"order of names shows which is which. {_IN_ORDER}"
        )
    raise ValueError(
        f"The optimizer has {len(parameters)} parameters with no names, and names has "
        f"{len(tensors)}. "
        f"Pass names=model. If that will not do: {_IN_ORDER}"
    )


def _by_shape(
    parameters: Sequence[Parameter], shapes: Mapping[str, tuple[int, ...] | None]
) -> list[str]:
    """The names, if the shapes leave no choice that matters."""
    with_shape = defaultdict(list)
    for name, shape in shapes.items():
        with_shape[shape].append(name)
    known = [parameter.shape for parameter in parameters if parameter.shape is not None]
    if len(set(known)) != len(known) or any(len(with_shape[shape]) != 1 for shape in known):
        return []
    taken = {with_shape[shape][0] for shape in known}
    rest = [name for name in shapes if name not in taken]
    blank = [parameter.group for parameter in parameters if parameter.shape is None]
    if blank and (len(rest) != len(blank) or len(set(blank)) > 1):
        return []
    return [
        rest.pop() if parameter.shape is None else with_shape[parameter.shape][0]
        for parameter in parameters
    ]


def trainable(parameters: Mapping[str, Parameter], tensors: Sequence[Any]) -> list[bool]:
    """Whether each will be stepped. Where no tensor shows it, those with state will be."""
    is_shown = any(getattr(tensor, "requires_grad", False) for tensor in tensors)
    flags = []
    for (name, parameter), tensor in zip(parameters.items(), tensors, strict=True):
        is_known = is_shown and hasattr(tensor, "requires_grad")
        if is_known and not tensor.requires_grad and tensor.grad is not None:
            raise ValueError(
                f"{name!r} does not require a gradient but still has one, so PyTorch steps it "
                "until that is cleared. To freeze it, call optimizer.zero_grad() first. To train "
                "it, call its requires_grad_(True)."
            )
        flags.append(tensor.requires_grad if is_known else bool(parameter.state))
    return flags


def param_map_of(
    to_params: ToParams,
    trained: Mapping[str, jax.ShapeDtypeStruct],
    parameters: Mapping[str, Parameter],
    model: Model,
) -> ParamMap:
    """Where each tensor goes, unless `to_params` reads what may be a trained one's other name."""
    shapes = {name: _shape(x) for name, x in model.tensors.items() if _bare(name) not in parameters}
    shapes |= {
        name: parameter.shape or _shape(model.tensors.get(name))
        for name, parameter in parameters.items()
    }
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
