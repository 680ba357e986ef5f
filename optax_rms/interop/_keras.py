"""Reads a Keras 3 optimizer.

Keras has no public way to tell which buffer belongs to which variable, so this reads private
attributes. `make test-peers` checks them against the real thing.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_rms import presets
from optax_rms._settings import Rate
from optax_rms.interop._convert import variance_from_moments
from optax_rms.interop._layout import Group, Layout, Resumed, Tensors, ToParams, rmsprop_state

_BUFFERS = {"_velocities": "mean_square", "_momentums": "momentum", "_average_gradients": "mean"}


def from_keras(
    optimizer: Any, to_params: ToParams, *, learning_rate: Rate | None = None
) -> Resumed:
    """Continues a run of Keras 3's `keras.optimizers.RMSprop`.

    Its settings, step count and exclusions from weight decay come along. Variables that it does not
    train stay frozen. The state is copied, so Keras may go on stepping.

    Args:
      optimizer: The built optimizer, such as `model.optimizer`.
      to_params: The function that turns the weights, as `{variable.path: NumPy array}`, into your
        parameters. It is applied to every buffer, so it may move elements but not compute.
      learning_rate: A rate or schedule in place of the optimizer's; a schedule resumes at the saved
        step count. A Keras schedule comes along by itself on the JAX back end only.

    Returns:
      The optimizer and its state.

    Examples:
      >>> import keras, numpy as np, optax_rms
      >>> w = keras.Variable(np.zeros(1), name="w")
      >>> optimizer = keras.optimizers.RMSprop(0.1)
      >>> optimizer.apply([np.ones(1)], [w])
      >>> tx, state = optax_rms.interop.from_keras(optimizer, lambda weights: weights["w"])
      >>> print(f"{tx.update(np.ones(1), state)[0][0]:.4f}")
      -0.2294
    """
    variables = _variables(optimizer)
    saved = {variable.path: _buffers(optimizer, i) for i, variable in enumerate(variables)}
    layout = Layout(to_params, {name: saved[name]["mean_square"] for name in saved}, {})
    leaves = [names for names in jax.tree.leaves(layout.sources) if names - {None}]
    if optimizer.clipnorm and (len(leaves) != len(saved) or any(len(n) > 1 for n in leaves)):
        raise ValueError(
            f"clipnorm={optimizer.clipnorm} clips each variable by its own norm, but to_params "
            "splits or joins variables. Give each its own leaf."
        )

    decays = {variable.path: optimizer._use_weight_decay(variable) for variable in variables}
    mask = None
    if optimizer.weight_decay and not all(decays.values()):
        # By path, since inside a partition the tree lacks the frozen leaves.
        decays_at = dict(jax.tree.leaves_with_path(layout.label(decays, False)))
        mask = partial(jax.tree.map_with_path, lambda path, _: decays_at[path])

    rate = _rate(optimizer) if learning_rate is None else learning_rate
    settings = optimizer.get_config() | {"learning_rate": rate}
    state = partial(
        rmsprop_state,
        centered=optimizer.centered,
        count=int(optimizer.iterations.numpy()) if callable(rate) else None,
        with_momentum=optax.TraceState if optimizer.momentum > 0 else None,
    )
    tx = presets.keras_rmsprop(**settings, weight_decay_mask=mask)
    return layout.resume([Group(list(saved), tx, state)], saved)


def _variables(optimizer: Any) -> list[Any]:
    if type(optimizer).__name__ != "RMSprop" or not hasattr(optimizer, "built"):
        raise TypeError(
            f"optimizer is a {type(optimizer).__module__}.{type(optimizer).__name__}, but "
            "from_keras reads Keras 3's RMSprop. For a LossScaleOptimizer, pass .inner_optimizer."
        )
    if not optimizer.built:
        raise ValueError(
            "optimizer has no state, because it is not built. "
            "Start afresh with optax_rms.presets.keras_rmsprop."
        )
    variables = optimizer._trainable_variables
    paths = [variable.path for variable in variables]
    for variable in variables:
        if paths.count(variable.path) > 1:
            raise ValueError(f"Two variables have the path {variable.path!r}. Rename one.")
        if variable.constraint is not None or variable.overwrite_with_gradient:
            raise ValueError(
                f"Keras changes {variable.path!r} after each step, by a constraint or from its "
                "gradient. Remove that, and do the same after optax.apply_updates, "
                "for example with optax.projections."
            )
    return variables


def _buffers(optimizer: Any, index: int) -> Tensors:
    lists = {name: getattr(optimizer, attribute) for attribute, name in _BUFFERS.items()}
    buffers = {name: np.array(held[index].numpy()) for name, held in lists.items() if held}
    if "mean" in buffers:
        variance = variance_from_moments(buffers["mean_square"], buffers["mean"])
        buffers["variance"] = np.asarray(variance)
    return buffers


def _rate(optimizer: Any) -> Rate:
    rate = optimizer._learning_rate
    if not callable(rate):
        return float(rate.numpy())
    try:
        jax.eval_shape(lambda count: rate(count), jnp.int32(0))
    except Exception as error:
        raise ValueError(
            f"JAX cannot trace the optimizer's schedule, {rate!r}. "
            "Pass an equivalent optax schedule as learning_rate=."
        ) from error
    return rate
