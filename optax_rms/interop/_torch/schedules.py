"""Works out each group's rate and momentum, and the step at which schedules resume."""

from collections.abc import Sequence
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np

from optax_rms._base.types import Rate
from optax_rms.interop._torch.saved import Config, Slot
from optax_rms.presets._arguments import plain

PerGroup: TypeAlias = Rate | Sequence[Rate] | None


def step_count(slots: Sequence[Slot], step: int | None, *settings: PerGroup) -> int:
    """The number of steps taken. It must be beyond doubt only if there is a schedule."""
    if step is not None:
        if isinstance(step, bool) or not 0 <= plain(step) < 2**31 or plain(step) % 1:
            raise ValueError(f"step must be a whole number of steps taken, got {step!r}.")
        return int(step)
    counts = {int(slot.state["step"]) for slot in slots if "step" in slot.state}
    values = [value for s in settings for value in (s if isinstance(s, Sequence) else [s])]
    if len(counts) != 1 and any(map(callable, values)):
        raise ValueError(
            f"The parameters have taken {sorted(counts)} steps, which does not say where the "
            "schedule stands. Pass step=, the number of times that the scheduler has stepped."
        )
    return max(counts, default=0)


def _listed(name: str, values: Sequence[Rate], configs: Sequence[Config]) -> list[Rate]:
    if len(values) != len(configs):
        raise ValueError(
            f"{name} has {len(values)} entries, but the optimizer has {len(configs)} groups. "
            "Pass one rate or schedule for each."
        )
    return list(values)


def momenta(configs: Sequence[Config], momentum: PerGroup) -> list[Rate]:
    """Each group's momentum."""
    if isinstance(momentum, Sequence):
        return _listed("momentum", momentum, configs)
    saved = [config["momentum"] for config in configs]
    if momentum is None and any("max_momentum" in config for config in configs):
        raise ValueError(
            f"A scheduler such as OneCycleLR or CyclicLR is cycling the momentum, now {saved[0]}. "
            "Pass momentum=, a schedule that goes on with the cycle or a number that ends it."
        )
    if momentum is not None and len(set(saved)) > 1:
        raise ValueError(
            f"momentum={momentum!r} does not settle the momenta of groups that had {saved}. "
            "Pass a list with one number or schedule for each group."
        )
    return saved if momentum is None else [momentum] * len(configs)


def rates(configs: Sequence[Config], learning_rate: PerGroup, count: int) -> list[Rate]:
    """Each group's rate."""
    saved = np.array([config["lr"] for config in configs], float)
    if isinstance(learning_rate, Sequence):
        return _listed("learning_rate", learning_rate, configs)
    if learning_rate is None:
        has_run_out = any(
            c["lr"] == 0 and c.get("initial_lr") and c.get("lr_scale", 1) for c in configs
        )
        if has_run_out or not saved.any():
            raise ValueError(
                "The saved rate is 0, as at either end of a schedule, so the run would never "
                "move. Pass learning_rate=, a number or a schedule."
            )
        return saved.tolist()
    rate, ratios = plain(learning_rate), _ratios(configs, saved)
    if ratios is None:
        raise ValueError(
            f"learning_rate={learning_rate!r} does not settle the rates of groups that are at "
            f"{saved.tolist()}. Pass a list with one rate or schedule for each group."
        )
    if callable(rate) and ratios[0] not in (0, 1) and saved[0]:
        # A schedule that is at the first group's rate already includes its lr_scale.
        now = float(np.asarray(rate(jnp.int32(count))))
        if np.isclose(now, saved[0], rtol=1e-5, atol=0):
            ratios = ratios / ratios[0]

    def scaled(ratio: float) -> Rate:
        return (lambda count: ratio * rate(count)) if callable(rate) else ratio * rate

    return [scaled(ratio) for ratio in ratios.tolist()]


def _ratios(configs: Sequence[Config], saved: np.ndarray) -> np.ndarray | None:
    """Each group's share of the rate, or None if the groups do not keep fixed shares."""
    scales = np.array([config.get("lr_scale", 1) for config in configs], float)
    if len(configs) == 1:
        return scales
    if not any("initial_lr" in config for config in configs):  # no scheduler has touched them
        if _in_proportion(saved, scales):
            return scales
        return saved / saved[0] * scales if saved[0] else None
    first = np.array([config.get("initial_lr", config["lr"]) for config in configs], float)
    ends = [np.array([c.get(key, 0) for c in configs], float) for key in ("max_lr", "min_lr")]
    # timm's schedulers apply lr_scale, and PyTorch's do not.
    for factors in (scales, 1) if first[0] else ():
        ratios = first / first[0] * factors
        if all(_in_proportion(rates, ratios) for rates in (saved, *ends)):
            return ratios
    return None


def _in_proportion(rates: np.ndarray, ratios: np.ndarray) -> bool:
    return np.allclose(rates * ratios.max(), ratios * rates.max(), rtol=1e-6, atol=0)
