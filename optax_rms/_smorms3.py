"""SMORMS3's state and factory."""

from functools import cache
from typing import NamedTuple

import jax
from jax.tree_util import KeyPath
from jax.typing import ArrayLike

from optax_rms._engine import checks, creation, schedule, trees
from optax_rms._engine.leaf import compiled
from optax_rms._engine.rule import Rule, kept
from optax_rms._numerics import off_zero, within
from optax_rms._paths import check_broadcasts
from optax_rms._rules import smorms3 as formulas
from optax_rms._settings import NON_NEGATIVE, check_number, check_rate
from optax_rms._storage import WHOLE
from optax_rms._types import Rate, Scalar, Transformation, Tree


class Smorms3State(NamedTuple):
    """The length n of each weight's memory, and its gradient's mean m and mean square v."""

    memory: Tree
    mean: Tree
    mean_square: Tree


_RULE = Rule(
    formulas.Values,
    (
        kept("mean", formulas.mean, WHOLE),
        kept("mean_square", formulas.mean_square, WHOLE),
        kept("memory", formulas.memory, WHOLE),
    ),
    formulas.update,
)


@compiled()
def _step(grads: Tree, state: Tree, rate: ArrayLike, eps: Scalar) -> tuple[Tree, Tree]:
    in_dtype = cache(lambda dtype: formulas.Settings(within(rate, dtype, 0), off_zero(eps, dtype)))

    def settings_for(path: KeyPath, leaf: jax.ShapeDtypeStruct) -> formulas.Settings:
        check_broadcasts("learning_rate", rate, path, leaf.shape)
        return in_dtype(leaf.dtype)

    updates, held = trees.run(_RULE, grads, state[0]._asdict(), settings_for)
    return updates, (Smorms3State(**held), schedule.advance(state[1]))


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
    """
    check_rate("learning_rate", learning_rate, NON_NEGATIVE)
    check_number("eps", eps, NON_NEGATIVE)

    def init(params: Tree) -> Tree:
        first = Smorms3State(memory=1.0, mean=0.0, mean_square=0.0)._asdict()
        held = {name: creation.constant(WHOLE, name, params, first[name]) for name in first}
        return Smorms3State(**held), schedule.init(learning_rate)

    def update(
        updates: Tree, state: Tree, params: Tree = None, **extra_args: object
    ) -> tuple[Tree, Tree]:
        checks.assert_stages(state, [Smorms3State, schedule.state_kind(learning_rate)])
        return _step(updates, state, schedule.current(learning_rate, state[1]), eps)

    return Transformation(init, update)
