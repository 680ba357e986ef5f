"""Works out each group's rate and momentum, and checks schedules against what was saved."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from optax_rms._base.arguments import whole_number
from optax_rms._base.trees import some
from optax_rms._base.types import Rate
from optax_rms.interop._config import ZERO_RATE, Config, PerGroup, per_group
from optax_rms.interop._torch.saved import Parameter
from optax_rms.presets._arguments import plain, rate


def step_count(parameters: Sequence[Parameter], step: int | None, *settings: PerGroup) -> int:
    """The number of steps taken. It must be beyond doubt only if there is a schedule."""
    if step is not None:
        return whole_number("step", plain(step))
    counts = {int(parameter.state["step"]) for parameter in parameters if "step" in parameter.state}
    values = [value for s in settings for value in (s if isinstance(s, Sequence) else [s])]
    if len(counts) != 1 and any(map(callable, values)):
        raise ValueError(
            f"The parameters have taken {sorted(counts)} steps, which does not say where the "
            "schedule stands. Pass step=, the number of times that the scheduler has stepped."
        )
    return max(counts, default=0)


def momenta(configs: Sequence[Config], momentum: PerGroup) -> list[Rate]:
    """Each group's momentum."""
    saved = [config["momentum"] for config in configs]
    if momentum is None and any("max_momentum" in config for config in configs):
        raise ValueError(
            f"A scheduler such as OneCycleLR or CyclicLR is cycling the momentum, now {saved[0]}. "
            "Pass momentum=, a schedule that goes on with the cycle or a number that ends it."
        )
    shares = [1.0] * len(saved) if len(set(saved)) == 1 else None
    return per_group("momentum", momentum, shares, len(saved)) or saved


def rates(configs: Sequence[Config], learning_rate: PerGroup) -> list[Rate]:
    """Each group's rate."""
    saved = [config["lr"] for config in configs]
    has_run_out = any(
        c["lr"] == 0 and c.get("initial_lr") and c.get("lr_scale", 1) for c in configs
    )
    if learning_rate is None and (has_run_out or not any(saved)):
        raise ValueError(ZERO_RATE)
    name = f"For groups that are at {some(map(str, saved))}, learning_rate"
    return per_group(name, learning_rate, shares(configs), len(saved)) or saved


def shares(configs: Sequence[Config]) -> list[float] | None:
    """Each group's share of one rate, or None unless the saved rates show fixed shares."""

    def column(key: str, default: float) -> np.ndarray:
        return np.array([config.get(key, default) for config in configs], float)

    saved, scales = column("lr", 0), column("lr_scale", 1)
    first = saved if (scales == 1).all() else np.ones(len(saved))
    if any("initial_lr" in config for config in configs):
        first = np.array([config.get("initial_lr", config["lr"]) for config in configs], float)
        # Rates that are at their first values, as after a restart, may still be on their way to one
        # shared floor.
        if len(set(first)) > 1 and np.allclose(saved, first, rtol=1e-6, atol=0):
            return None
    if not first[0]:
        return [1.0] if scales.tolist() == [1] else None
    # timm's schedulers apply lr_scale, and PyTorch's do not. The saved rates must show which.
    known = saved, *(column(key, 0) for key in ("max_lr", "min_lr", "swa_lr"))
    fitting = {
        tuple(ratios.tolist())
        for ratios in (first / first[0], first / first[0] * scales)
        if all(np.allclose(x * ratios.max(), ratios * x.max(), rtol=1e-6, atol=0) for x in known)
    }
    return list(fitting.pop()) if len(fitting) == 1 else None


def check(configs: Sequence[Config], options: Sequence[Config], count: int) -> None:
    """Raises unless each schedule that follows a scheduler gives what that scheduler left."""
    for index, (config, own) in enumerate(zip(configs, options, strict=True)):
        for key, mark in (("lr", "initial_lr"), ("momentum", "max_momentum")):
            if mark not in config or not callable(own.get(key)):
                continue
            schedule = rate(key, own[key])
            assert callable(schedule)
            # A checkpoint may have been saved before the scheduler's step, or after it.
            values = (float(schedule(jnp.int32(t))) for t in (count, max(count - 1, 0)))
            if not any(
                np.isclose(x, config[key], rtol=1e-5, atol=1e-6 * config[mark]) for x in values
            ):
                raise ValueError(
                    f"Group {index} was saved with {key}={config[key]:.7g}, but its schedule gives "
                    f"{float(schedule(jnp.int32(count))):.7g} at step {count}, the number of "
                    "updates. Pass a schedule that counts updates and not epochs, or a list with "
                    "one for each group. If steps were skipped, or the schedule is meant to "
                    "differ, pass step= to say where it stands."
                )
