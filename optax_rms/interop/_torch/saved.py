"""One view of an optimizer, whether it is live or in any of the forms in which it is saved."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from optax_rms.interop._config import Config
from optax_rms.presets._arguments import plain


class Parameter(NamedTuple):
    """One of an optimizer's parameters."""

    group: int
    name: str | None  # if the optimizer was told it
    tensor: Any  # None unless the optimizer is live
    state: Mapping[str, Any]  # empty until it has had a gradient

    @property
    def shape(self) -> tuple[int, ...] | None:
        known = (self.tensor, self.state.get("square_avg"), self.state.get("step_size"))
        return next((tuple(np.shape(x)) for x in known if x is not None), None)


class Saved(NamedTuple):
    """An optimizer's groups and parameters."""

    configs: list[Config]
    parameters: list[Parameter]
    optimizer: Any = None  # if it is live
    weights: Mapping[str, Any] | None = None  # if its checkpoint has the model's too


def opened(source: Any) -> Saved:
    """`source` is an optimizer, its state dict, or a Lightning checkpoint."""
    if hasattr(source, "param_groups") and hasattr(source, "state"):
        parameters = [
            Parameter(index, name, tensor, source.state.get(tensor, {}))
            for index, group in enumerate(source.param_groups)
            for name, tensor in _named(group)
        ]
        return Saved(list(map(_config, source.param_groups)), parameters, source)
    if isinstance(source, Mapping) and "optimizer_states" in source:
        if len(source["optimizer_states"]) != 1:
            raise ValueError(
                f"The checkpoint has {len(source['optimizer_states'])} optimizers. Pass the one "
                'that you mean, such as checkpoint["optimizer_states"][0], with its names=.'
            )
        return opened(source["optimizer_states"][0])._replace(weights=source.get("state_dict"))
    if not isinstance(source, Mapping) or not {"state", "param_groups"} <= source.keys():
        found = list(source)[:8] if isinstance(source, Mapping) else type(source)
        raise ValueError(
            "Pass an optimizer, an optimizer's state_dict() or a Lightning checkpoint. "
            f"This has {found}."
        )
    states = {str(key): state for key, state in source["state"].items()}
    parameters = [
        Parameter(
            index, name or (None if str(key).isdigit() else key), None, states.pop(str(key), {})
        )
        for index, group in enumerate(source["param_groups"])
        for name, key in _named(group)
    ]
    if any(states.values()):
        raise ValueError(
            f"The state dict has state for {list(states)}, which no group lists among its params. "
            "Pass it as it was saved."
        )
    return Saved(list(map(_config, source["param_groups"])), parameters)


def _named(group: Mapping[str, Any]) -> list[tuple[str | None, Any]]:
    params = group.get("params", [])
    return list(zip(group.get("param_names") or [None] * len(params), params, strict=True))


def _config(group: Mapping[str, Any]) -> Config:
    return {
        key: value.tolist() if isinstance(value, np.ndarray | np.generic) else plain(value)
        for key, value in group.items()
        if key not in ("params", "param_names")
    }


def to_numpy(tensor: Any) -> np.ndarray:
    """A tensor or nested lists as an array, which may share its memory."""
    if not hasattr(tensor, "detach"):
        return np.asarray(tensor, float if isinstance(tensor, list | int) else None)
    if str(tensor.dtype) == "torch.bfloat16":  # NumPy has no such type of its own
        return tensor.float().numpy(force=True).astype(jnp.bfloat16)
    return tensor.numpy(force=True)


def dtype_of(tensor: Any) -> np.dtype:
    """A tensor's dtype, without reading it."""
    return jnp.dtype(str(tensor.dtype).removeprefix("torch."))
