"""Continues a run of PyTorch, timm or Stable-Baselines3."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from optax_rms._state.api import read_state
from optax_rms.interop._config import Config, PerGroup, check_no_rate
from optax_rms.interop._import import Resumed, resume
from optax_rms.interop._param_map import Tensors, ToParams
from optax_rms.interop._torch import names as naming
from optax_rms.interop._torch import rules, schedules
from optax_rms.interop._torch.saved import Parameter, dtype_of, opened, to_numpy


def from_torch(
    state_dict: Any,
    to_params: ToParams,
    *,
    names: Any = None,
    learning_rate: PerGroup = None,
    rule: str | rules.Preset | None = None,
    step: int | None = None,
    momentum: PerGroup = None,
) -> Resumed:
    """Continues a run of PyTorch's `RMSprop` or `Rprop`, `RMSpropTF` or `RMSpropTFLike`.

    It takes the original's next step, or refuses and says what to pass. Each parameter group
    becomes a preset with its settings. The state is copied, so PyTorch may go on stepping.

    Args:
      state_dict: The live optimizer, its `state_dict()` in any saved form, or a Lightning
        checkpoint. A live optimizer leaves the least in doubt.
      to_params: The function that turns the weights, as `{name: NumPy array}`, into your
        parameters. It is applied to every buffer, so it may move elements but not compute.
      names: The model, its `named_parameters()` or its `state_dict()`; or a list of names in the
        optimizer's order. The model also shows which tensors are tied or frozen; without it, a
        parameter that has no state stays frozen. The order of any other dict counts for nothing.
      learning_rate: A rate or schedule in place of RMSprop's saved rate. It is the first group's,
        before any `lr_scale` that timm has applied, and other groups keep their ratio to it. A list
        gives each group its own. If a scheduler set the saved rates, schedules must give them.
      rule: The preset that takes the optimizer's steps, by name, such as `"sb3_rmsprop"`. It is
        needed where the saved settings do not tell.
      step: Where schedules resume. By default it is the parameters' step count, if they agree.
        With it, schedules need not give the saved rates.
      momentum: A number, a schedule or a list of them, in place of the saved momentum. It is
        needed if a scheduler was cycling the momentum.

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
    saved = opened(state_dict)
    found = rules.rule_of(saved, rule)
    arguments = [rules.arguments(found, config) for config in saved.configs]
    if not any(parameter.state for parameter in saved.parameters):
        raise ValueError(
            "The optimizer has no state, because it has not taken a step. "
            f"Start afresh with optax_rms.presets.{found.preset.__name__}."
        )
    count = schedules.step_count(saved.parameters, step, learning_rate, momentum)
    if found.is_rprop:
        check_no_rate(learning_rate, momentum)
    else:
        rates, momenta = (
            schedules.rates(saved.configs, learning_rate),
            schedules.momenta(saved.configs, momentum),
        )
        for options, *values in zip(arguments, rates, momenta, strict=True):
            options["lr"], options["momentum"] = values
    if step is None:
        schedules.check(saved.configs, arguments, count)
    if rule is None:
        rules.check_no_hooks(saved.optimizer)

    model = naming.model_of(saved.weights if names is None else names)
    parameters = dict(zip(naming.parameter_names(saved, model), saved.parameters, strict=True))
    tensors = [
        model.tensors.get(name) if s.tensor is None else s.tensor for name, s in parameters.items()
    ]
    buffers, members = {}, defaultdict(list)
    for (name, parameter), tensor, is_trained in zip(
        parameters.items(), tensors, naming.trainable(parameters, tensors), strict=True
    ):
        if is_trained:
            buffers[name] = _buffers(name, parameter, tensor, found, saved.configs[parameter.group])
            members[parameter.group].append(name)

    firsts = {name: next(iter(own.values())) for name, own in buffers.items()}
    shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in firsts.items()}
    param_map = naming.param_map_of(to_params, shapes, parameters, model)
    groups = [
        {"preset": found.preset.__name__, "options": options, "names": members[index]}
        for index, options in enumerate(arguments)
    ]
    shares = None if isinstance(learning_rate, Sequence) else schedules.shares(saved.configs)
    return resume(param_map, groups, buffers, count, shares)


def _buffers(
    name: str, parameter: Parameter, tensor: Any, rule: rules.TorchRule, config: Config
) -> Tensors:
    """A parameter's buffers by our names. Any that are left out start at 0."""
    if not parameter.state:
        key, firsts = next(iter(rule.keys(config))), read_state(rule.first_state(config))
        value = float(firsts["variance" if "mean" in firsts else key])  # the first mean is 0
        dtype = dtype_of(tensor)
        first = np.array(complex(value, value) if dtype.kind == "c" else value, dtype)
        return {key: np.broadcast_to(first, tuple(tensor.shape))}
    keys = rule.keys(config)
    if not {*keys.values()} <= parameter.state.keys() <= {"step", *rules.STATE_KEYS}:
        raise ValueError(
            f"The state of {name!r} has {list(parameter.state)}, but its settings call for "
            f"{list(keys.values())}. Pass the state of an unmodified {rule.class_name}."
        )
    return {ours: to_numpy(parameter.state[theirs]) for ours, theirs in keys.items()}
