"""Tells which rule an optimizer follows, and what its settings and buffers are."""

import inspect
import sys
from collections.abc import Callable
from typing import NamedTuple

from optax_rms import presets
from optax_rms._base.arguments import check_choice
from optax_rms._base.types import Transformation, Tree
from optax_rms.interop._config import Config
from optax_rms.interop._torch.saved import Saved

Preset = Callable[..., Transformation]


class TorchRule(NamedTuple):
    """An optimizer that we can continue."""

    preset: Preset
    package: str
    class_name: str

    @property
    def is_rprop(self) -> bool:
        return self.preset is presets.torch_rprop

    def keys(self, config: Config) -> dict[str, str]:
        """The keys of a parameter's state, under the names that `read_state` has for them."""
        if self.is_rprop:
            return {"step_size": "step_size", "sign": "prev"}
        keys = {"mean_square": "square_avg"} | ({"mean": "grad_avg"} if config["centered"] else {})
        return keys | ({"momentum": "momentum_buffer"} if config["momentum"] > 0 else {})

    def settings(self, config: Config) -> Config:
        """The settings that bear on the next step, with Rprop's under the names of `rprop`."""
        if not self.is_rprop:
            return config
        names = "eta_minus", "eta_plus", "min_step_size", "max_step_size"
        return dict(zip(names, (*config["etas"], *config["step_sizes"]), strict=True))

    def first_state(self, config: Config) -> Tree:
        """The preset's state for one number, which shows where buffers start and what they mean."""
        options = {key: config[key] for key in config.keys() & _ARGUMENTS[self]}
        return self.preset(**options).init(0.0)


RULES = {
    "torch_rmsprop": TorchRule(presets.torch_rmsprop, "torch", "RMSprop"),
    "torch_rprop": TorchRule(presets.torch_rprop, "torch", "Rprop"),
    "timm_rmsprop": TorchRule(presets.timm_rmsprop, "timm", "RMSpropTF"),
    "sb3_rmsprop": TorchRule(presets.sb3_rmsprop, "stable_baselines3", "RMSpropTFLike"),
}
STATE_KEYS = ("square_avg", "grad_avg", "momentum_buffer", "step_size", "prev")
# What schedulers and loggers leave in a group. None of it is read by a step.
_NOTES = {"initial_lr", "lr_scale", "max_lr", "min_lr", "swa_lr", "max_momentum", "base_momentum"}
_ARGUMENTS = {
    rule: inspect.signature(rule.preset).parameters.keys() - {"storage", "weight_decay_mask"}
    for rule in RULES.values()
}


def rule_of(saved: Saved, asked: str | Preset | None = None) -> TorchRule:
    """The rule, from what the user asked for, the live optimizer's class, or the saved keys."""
    keys = saved.configs[0].keys()
    if not ({"etas", "step_sizes"} <= keys or {"alpha", "eps", "momentum", "centered"} <= keys):
        raise ValueError(
            f"This is another optimizer's state: its settings are {list(keys)}. Those that can be "
            f"moved are {', '.join(f'{r.package} {r.class_name}' for r in RULES.values())}."
        )
    live = _live_rule(saved.optimizer) if saved.optimizer is not None else None
    if asked is not None:
        name = getattr(asked, "__name__", asked)
        check_choice("rule", name, RULES)
        rule = RULES[str(name)]
        if live not in (None, rule) or rule.is_rprop != ("etas" in keys):
            kind = type(saved.optimizer).__name__ if live else f"one with the settings {list(keys)}"
            raise ValueError(f"rule={name!r} does not fit the optimizer, {kind}. Leave it out.")
        return rule
    if live is not None:
        return live
    if saved.optimizer is not None:
        raise ValueError(
            f"The optimizer is a {type(saved.optimizer).__name__}, whose step is not one that we "
            "know. If it wraps another optimizer, pass that. If it takes the steps of one of "
            f"{list(RULES)}, say which with rule= on import."
        )
    for key, name in {"etas": "torch_rprop", "lr_in_momentum": "timm_rmsprop"}.items():
        if key in keys:
            return RULES[name]
    if "foreach" not in keys:
        raise ValueError(
            "These settings could be from Stable-Baselines3's RMSpropTFLike or from an old "
            'PyTorch\'s RMSprop, whose steps differ many times over. Pass rule="sb3_rmsprop" or '
            'rule="torch_rmsprop", or the live optimizer.'
        )
    return RULES["torch_rmsprop"]


def _live_rule(optimizer: object) -> TorchRule | None:
    """The rule of the class that wrote `step`, so that a subclass counts only if it did not."""
    step = getattr(type(optimizer), "step", None)
    origin = getattr(step, "__module__", "").split(".")[0], getattr(step, "__qualname__", "")
    return next((r for r in RULES.values() if origin == (r.package, f"{r.class_name}.step")), None)


def check_no_hooks(optimizer: object) -> None:
    """Raises if code that we cannot follow runs with a live optimizer's step."""
    if optimizer is None:
        return
    everyone, step = sys.modules.get("torch.optim.optimizer"), vars(optimizer).get("step")
    hooks = [
        hook
        for when in ("pre", "post")
        for owner, name in ((optimizer, "_optimizer_step"), (everyone, "_global_optimizer"))
        for hook in getattr(owner, f"{name}_{when}_hooks", {}).values()
    ]
    if step is not None and not hasattr(step, "_wrapped_by_lr_sched"):  # a scheduler only counts
        hooks.append(step)
    if hooks:
        raise ValueError(
            f"The optimizer's step also runs {hooks}, which cannot be moved. If that changes no "
            f"step, or you will do the same in JAX, pass rule= with one of {list(RULES)}."
        )


def arguments(rule: TorchRule, config: Config) -> Config:
    """A group's settings as the preset takes them."""
    if unknown := config.keys() - _ARGUMENTS[rule] - _NOTES - {"name"}:
        raise ValueError(
            f"A parameter group has the keys {sorted(unknown)}, which {rule.preset.__name__} does "
            "not know. They may be a wrapper's or a subclass's. If they do not change the step, "
            "delete them from each of param_groups."
        )
    return {key: config[key] for key in config if key in _ARGUMENTS[rule]}
