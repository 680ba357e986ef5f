"""SMORMS3's state and factory."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_rms._base.arguments import NON_NEGATIVE, check_number, check_rate
from optax_rms._base.numerics import at_least_tiny, clamp_setting
from optax_rms._base.types import Rate, Scalar, Transformation, Tree
from optax_rms._engine import checks, creation, schedule
from optax_rms._engine.leaf import compiled
from optax_rms._engine.rule import Rule, stored
from optax_rms._engine.run import run
from optax_rms._engine.skipping import update_skipping_none
from optax_rms._optimizers.smorms3 import formulas
from optax_rms._storage import WHOLE


class Smorms3State(NamedTuple):
    """The length n of each weight's memory, and its gradient's mean m and mean square v."""

    memory: Tree
    mean: Tree
    mean_square: Tree


_RULE = Rule(
    formulas.Values,
    (
        stored("mean", formulas.mean, WHOLE),
        stored("mean_square", formulas.mean_square, WHOLE),
        stored("memory", formulas.memory, WHOLE),
    ),
    formulas.update,
)


@compiled()
def _update(grads: Tree, state: Tree, rate: ArrayLike, eps: Scalar) -> tuple[Tree, Tree]:
    def hyperparams_for(dtype: jnp.dtype) -> formulas.Hyperparams:
        return formulas.Hyperparams(clamp_setting(rate, dtype, 0), at_least_tiny(eps, dtype))

    schedule.check_shape(rate, grads)
    updates, buffers = run(_RULE, grads, state[0]._asdict(), hyperparams_for)
    return updates, (Smorms3State(**buffers), schedule.advance(state[1]))


def smorms3(learning_rate: Rate, eps: Scalar = 1e-16) -> Transformation:
    """SMORMS3: an RMSprop whose memory and rate adapt for each weight.

    ```text
    r = 1/(n+1)      m += r·(g − m)      v += r·(g² − v)      x = m²/(v + ε)
    w −= g·min(lr, x) / (√v + ε)         n = 1 + n·(1 − x)
    ```

    It starts from n = 1 and m = v = 0. x is the share of a gradient that is signal, so noisy
    weights slow down and remember longer. That forgives a rate that is too large, but does nothing
    for one that is too small. The state is three buffers.

    Args:
      learning_rate: lr, the cap on each weight's rate: a number or a schedule.
      eps: ε, at least 0.

    Returns:
      A gradient transformation.

    Examples:
      >>> import optax_rms
      >>> tx = optax_rms.smorms3(0.1)
      >>> print(f"{tx.update(3.0, tx.init(0.0))[0]:.4f}")
      -0.1414

    References:
      Funk (2015), "RMSprop loses to SMORMS3 - Beware the Epsilon!".
    """
    check_rate("learning_rate", learning_rate, NON_NEGATIVE)
    check_number("eps", eps, NON_NEGATIVE)

    def init(params: Tree) -> Tree:
        first = Smorms3State(memory=1.0, mean=0.0, mean_square=0.0)._asdict()
        buffers = {name: creation.constant(WHOLE, name, params, first[name]) for name in first}
        return Smorms3State(**buffers), schedule.init(learning_rate)

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra_args: object
    ) -> tuple[Tree, Tree]:
        checks.assert_stages(state, [Smorms3State, schedule.state_kind(learning_rate)])
        rate = schedule.current(learning_rate, state[1])
        return update_skipping_none(
            lambda grads, _: _update(grads, state, rate, eps), updates, state, state[0].mean, params
        )

    return Transformation(init, update)
