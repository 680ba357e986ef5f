"""Reads the state dict of a PyTorch or timm optimizer."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from optax_rms import presets
from optax_rms._rmsprop import VelocityState
from optax_rms._settings import Rate
from optax_rms._stages import real_pairs
from optax_rms.interop._convert import variance_from_moments
from optax_rms.interop._layout import Group, Layout, Resumed, Tensors, ToParams, rmsprop_state

_BUFFERS = {
    "square_avg": "mean_square",
    "grad_avg": "mean",
    "momentum_buffer": "momentum",
    "step_size": "step_size",
    "prev": "prev",
}


def from_torch(
    state_dict: Mapping[str, Any],
    to_params: ToParams,
    *,
    names: Iterable[str] | None = None,
    learning_rate: Rate | Sequence[Rate] | None = None,
) -> Resumed:
    """Continues a run of `torch.optim.RMSprop`, `torch.optim.Rprop` or timm's `RMSpropTF`.

    Each parameter group becomes a preset with its settings. A parameter that has no state stays
    frozen. The state is copied, so PyTorch may go on stepping.

    Args:
      state_dict: `optimizer.state_dict()`, fresh or from `torch.load`.
      to_params: The function that turns the weights, as `{name: NumPy array}`, into your
        parameters. It is applied to every buffer, so it may move elements but not compute.
      names: The parameters' names in the optimizer's order, unless it was built from
        `named_parameters()`. A dict from names to tensors also gives frozen parameters' shapes.
      learning_rate: A rate or schedule in place of RMSprop's saved rate; a schedule resumes at the
        saved step count. It is the first group's, and other groups keep their ratio to it. A list
        gives each group its own.

    Returns:
      The optimizer and its state.

    Examples:
      >>> import numpy as np, optax_rms
      >>> saved = {  # as from torch.optim.Rprop(model.named_parameters()).state_dict()
      ...     "param_groups": [dict(params=[0], param_names=["w"], lr=0.01,
      ...                           etas=(0.5, 2.0), step_sizes=(1e-6, 50))],
      ...     "state": {0: dict(step=9, prev=np.ones(1), step_size=np.full(1, 0.25))},
      ... }
      >>> tx, state = optax_rms.interop.from_torch(saved, lambda weights: weights["w"])
      >>> print(tx.update(np.ones(1), state)[0])
      [-0.5]
    """
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
        found = list(state_dict)[:5] if isinstance(state_dict, Mapping) else type(state_dict)
        raise ValueError(f"state_dict must be an optimizer's state_dict(), but has {found}.")
    configs = state_dict["param_groups"]
    preset = _preset(configs[0])
    name_of = _names(configs, names)
    entries = {name_of[index]: entry for index, entry in state_dict["state"].items() if entry}
    if not entries:
        raise ValueError(
            "state_dict has no state, because the optimizer has not taken a step. "
            f"Start afresh with optax_rms.presets.{preset.__name__}."
        )
    count = max(int(entry["step"]) for entry in entries.values())

    groups = []
    saved: dict[str, Tensors] = {}
    for config, rate in zip(configs, _rates(configs, learning_rate, preset), strict=True):
        members = [name_of[index] for index in config["params"] if name_of[index] in entries]
        saved |= {name: _buffers(name, entries[name], config) for name in members}
        if members:
            groups.append(_group(members, preset, config, rate, count))

    tensors = names if isinstance(names, Mapping) else {}
    frozen = {
        name: tuple(tensors[name].shape) if name in tensors else None
        for name in name_of.values()
        if name not in entries
    }
    trained = {name: next(iter(buffers.values())) for name, buffers in saved.items()}
    return Layout(to_params, trained, frozen).resume(groups, saved, real_pairs)


def _preset(config: Mapping[str, Any]) -> Any:
    if "etas" in config:
        return presets.torch_rprop
    if {"alpha", "centered"} <= config.keys():
        return presets.timm_rmsprop if "lr_in_momentum" in config else presets.torch_rmsprop
    raise ValueError(
        f"state_dict is another optimizer's: its settings are {list(config)}. "
        "from_torch reads torch.optim.RMSprop, torch.optim.Rprop and timm's RMSpropTF."
    )


def _names(configs: Sequence[Any], names: Iterable[str] | None) -> dict[int, str]:
    indices = [index for config in configs for index in config["params"]]
    if names is None:
        names = [name for config in configs for name in config.get("param_names", [])]
    names = list(names)
    if len(set(names)) != len(names) or len(names) != len(indices):
        raise ValueError(
            f"The optimizer has {len(indices)} parameters, but names has {len(set(names))} "
            f"distinct ones: {names}. Pass names=[...] in the order the optimizer was given them."
        )
    return dict(zip(indices, names, strict=True))


def _rates(configs: Sequence[Any], learning_rate: Any, preset: Any) -> list[Rate]:
    if learning_rate is None:
        return [float(config["lr"]) for config in configs]
    if preset is presets.torch_rprop:
        raise ValueError(
            f"learning_rate={learning_rate!r} would do nothing: Rprop has no rate, and its step "
            "sizes are in the state. Leave it out."
        )
    if isinstance(learning_rate, Sequence) and len(learning_rate) == len(configs):
        return list(learning_rate)
    bases = [float(config.get("initial_lr", config["lr"])) for config in configs]
    if isinstance(learning_rate, Sequence) or (bases[0] == 0 and any(bases)):
        raise ValueError(
            f"learning_rate={learning_rate!r} does not settle the rates of groups that had "
            f"{bases}. Pass a list with one rate or schedule for each group."
        )

    def scaled(ratio: float) -> Rate:
        if callable(learning_rate):
            return lambda count: ratio * learning_rate(count)
        return ratio * learning_rate

    return [scaled(base / bases[0] if bases[0] else 1.0) for base in bases]


def _to_numpy(tensor: Any) -> np.ndarray:
    if not hasattr(tensor, "detach"):
        return np.array(tensor)
    if str(tensor.dtype) == "torch.bfloat16":  # NumPy has no such type of its own
        return tensor.float().numpy(force=True).astype(jnp.bfloat16)
    return tensor.numpy(force=True).copy()


def _buffers(name: str, entry: Mapping[str, Any], config: Mapping[str, Any]) -> Tensors:
    if "etas" in config:
        needed = ["step_size", "prev"]
    else:
        needed = ["square_avg"]
        needed += ["grad_avg"] if config["centered"] else []
        needed += ["momentum_buffer"] if config["momentum"] > 0 else []
    if not set(needed) <= entry.keys() <= {"step", *_BUFFERS}:
        raise ValueError(
            f"The state of {name!r} has {list(entry)}, but its settings call for {needed}. "
            "Pass the state_dict() of an unmodified RMSprop, Rprop or RMSpropTF."
        )
    buffers = {_BUFFERS[key]: _to_numpy(entry[key]) for key in needed}
    if "prev" in buffers:  # a gradient, which could underflow if to_params casts it
        buffers["prev"] = _by_parts(np.sign, buffers["prev"])
    if "mean" in buffers:
        moments = buffers["mean_square"], buffers["mean"]
        buffers["variance"] = _by_parts(variance_from_moments, *moments)
    return buffers


def _by_parts(function: Any, *arrays: np.ndarray) -> np.ndarray:
    """Applies a function to real and imaginary parts separately, as PyTorch does."""
    if not np.iscomplexobj(arrays[0]):
        return np.asarray(function(*arrays))
    real = _by_parts(function, *(array.real for array in arrays))
    imag = _by_parts(function, *(array.imag for array in arrays))
    return np.asarray(real + 1j * imag)


def _group(names: list[str], preset: Any, config: Any, rate: Rate, count: int) -> Group:
    arguments = inspect.signature(preset).parameters.keys() & config.keys() - {"storage"}
    settings = {key: np.asarray(config[key]).tolist() for key in arguments - {"lr"}}
    tx = preset(lr=rate, **settings)
    if preset is presets.torch_rprop:
        return Group(names, tx, lambda get: optax.ScaleByRpropState(get("step_size"), get("prev")))
    with_momentum = optax.TraceState if config.get("lr_in_momentum") else VelocityState
    state = partial(
        rmsprop_state,
        centered=config["centered"],
        count=count if callable(rate) else None,
        with_momentum=with_momentum if config["momentum"] > 0 else None,
    )
    return Group(names, tx, state)
