"""Loads our state into a live optimizer of PyTorch, timm or Stable-Baselines3."""

from typing import Any

import jax
import numpy as np

from optax_rms._base.types import Tree
from optax_rms._state.buffers import holds_rate
from optax_rms._state.walk import our_stages
from optax_rms.interop._export import export
from optax_rms.interop._param_map import ToParams
from optax_rms.interop._torch import names as naming
from optax_rms.interop._torch import rules
from optax_rms.interop._torch.saved import dtype_of, opened


def to_torch(state: Tree, to_params: ToParams, optimizer: Any, *, names: Any = None) -> None:
    """Loads our state into PyTorch's `RMSprop` or `Rprop`, `RMSpropTF` or `RMSpropTFLike`.

    It sets the buffers, and the count of updates if `state` has one. The weights, the settings and
    any scheduler are yours to set, but settings that `state` holds must be the optimizer's. If
    anything does not fit, the optimizer is unchanged.

    Args:
      state: Our state, in any storage and under any wrappers.
      to_params: The same function as for `from_torch`. It is inverted here.
      optimizer: The live optimizer, whether or not it has taken a step.
      names: As for `from_torch`.

    Examples:
      >>> import numpy as np, optax_rms, torch
      >>> tx = optax_rms.presets.torch_rmsprop(alpha=0.75)
      >>> _, state = tx.update(np.ones(1), tx.init(np.zeros(1)))
      >>> w = torch.zeros(1, requires_grad=True)
      >>> optimizer = torch.optim.RMSprop([("w", w)], alpha=0.75)
      >>> optax_rms.interop.to_torch(state, lambda weights: weights["w"], optimizer)
      >>> print(optimizer.state[w]["square_avg"])
      tensor([0.2500])
    """
    saved = opened(optimizer)
    if saved.optimizer is None:
        raise TypeError("optimizer must be the live optimizer, and not its state_dict().")
    rule, model = rules.rule_of(saved), naming.model_of(names)
    parameters = dict(zip(naming.parameter_names(saved, model), saved.parameters, strict=True))
    tensors = [parameter.tensor for parameter in saved.parameters]
    is_trained = naming.trainable(
        {n: s._replace(state={"step": 0}) for n, s in parameters.items()}, tensors
    )
    shapes = {
        name: jax.ShapeDtypeStruct(tuple(parameter.tensor.shape), dtype_of(parameter.tensor))
        for (name, parameter), is_needed in zip(parameters.items(), is_trained, strict=True)
        if is_needed
    }
    exported = export(state, naming.param_map_of(to_params, shapes, parameters, model))

    import torch  # the caller has, to make the optimizer

    with_rate = [any(map(holds_rate, our_stages(rule.first_state(c)))) for c in saved.configs]
    states = {}
    for name in shapes:
        parameter, config = parameters[name], saved.configs[parameters[name].group]
        keys = rule.keys(config)
        exported.check(name, keys, with_rate[parameter.group], rule.settings(config))
        step = int(parameter.state.get("step", 0)) if exported.steps is None else exported.steps
        device = parameter.tensor.device if config.get("capturable") else None
        is_counted_in_python = rule.package == "stable_baselines3"
        states[parameter.tensor] = {
            "step": step if is_counted_in_python else torch.tensor(float(step), device=device)
        }
        for ours, theirs in keys.items():
            values = exported.buffers[name][ours]
            values = values if parameter.tensor.is_complex() else np.real(values)
            states[parameter.tensor][theirs] = torch.empty_like(parameter.tensor).copy_(
                torch.tensor(values)
            )
    optimizer.state.update(states)
