"""Reads and writes a Keras 3 optimizer.

Keras has no public way to tell which buffer belongs to which variable, so this reads private
attributes. `make test-peers` checks them against the real thing.
"""

from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_rms._base.types import Rate, Tree
from optax_rms.interop._config import ZERO_RATE
from optax_rms.interop._export import export
from optax_rms.interop._import import Resumed, resume
from optax_rms.interop._param_map import Names, ParamMap, ToParams
from optax_rms.presets._arguments import plain
from optax_rms.presets._keras import ACCUMULATION, AVERAGING, LOSS_SCALING
from optax_rms.presets._keras_schedules import SCHEDULES, KerasRate

_LISTS = {"mean_square": "_velocities", "momentum": "_momentums", "mean": "_average_gradients"}
_SETTINGS = ("rho", "momentum", "epsilon", "centered", "weight_decay")
_CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")
_NOT_MOVED = {
    "use_ema": f"Set optimizer.use_ema = False, import, and {AVERAGING}.",
    "loss_scale_factor": f"Set optimizer.loss_scale_factor = None, import, and {LOSS_SCALING}.",
    "gradient_accumulation_steps": (
        "Just after an update, note n = int(optimizer.iterations), set the attribute to None, and "
        f"import. Then build keras_rmsprop yourself, {ACCUMULATION}. Convert the state into its "
        "inner_opt_state with convert_state, and pass step=n if it has a schedule."
    ),
}


def from_keras(
    optimizer: Any, to_params: ToParams, *, learning_rate: Rate | None = None
) -> Resumed:
    """Continues a run of Keras 3's `keras.optimizers.RMSprop`.

    Its settings, step count and exclusions from weight decay come along. Variables that it does not
    train, or that are no longer trainable, stay frozen. The state is copied, so Keras may go on.

    Args:
      optimizer: The built optimizer, such as `model.optimizer`.
      to_params: The function that turns the weights, as `{variable.path: NumPy array}`, into your
        parameters. It is applied to every buffer, so it may move elements but not compute. If
        variables share a path, the later ones in `model.trainable_variables` get `#2`, `#3` and so
        on after it.
      learning_rate: A rate or schedule in place of the optimizer's; a schedule resumes at the saved
        step count. Keras's own schedules come along by themselves, and so does any other that JAX
        can trace.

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
    trained = _trained(optimizer)
    for name, way_out in _NOT_MOVED.items():
        if value := getattr(optimizer, name):
            raise ValueError(f"The optimizer has {name}={value}, which cannot be moved. {way_out}")
    for variable in (optimizer._trainable_variables[index] for index in trained.values()):
        if variable.constraint is not None or variable.overwrite_with_gradient:
            raise ValueError(
                f"Keras changes {variable.path!r} after each step, by a constraint or from its "
                "gradient. Remove that, and do the same after optax.apply_updates, "
                "for example with optax.projections."
            )
    param_map = _param_map(optimizer, to_params)
    sources = [leaf.sources for leaf in param_map.leaves if leaf.is_trained]
    if optimizer.clipnorm and (len(sources) != len(trained) or any(len(s) > 1 for s in sources)):
        raise ValueError(
            f"clipnorm={optimizer.clipnorm} clips each variable by its own norm, but to_params "
            "splits or joins variables. Give each its own leaf."
        )
    undecayed = [
        path
        for path, index in trained.items()
        if optimizer.weight_decay
        and not optimizer._use_weight_decay(optimizer._trainable_variables[index])
    ]
    options = _settings(optimizer)
    options["learning_rate"] = _rate(optimizer) if learning_rate is None else plain(learning_rate)
    saved = {
        path: {
            name: np.asarray(variables[index].numpy())
            for name, variables in _lists(optimizer).items()
        }
        for path, index in trained.items()
    }
    group = {"preset": "keras_rmsprop", "options": options, "names": list(saved)}
    return resume(param_map, [group], saved, int(optimizer.iterations.numpy()), [1.0], undecayed)


def to_keras(state: Tree, to_params: ToParams, optimizer: Any) -> None:
    """Loads our state into Keras 3's `keras.optimizers.RMSprop`.

    It sets the buffers, and the count of updates if `state` has one. The weights and the settings
    are yours to set, but settings that `state` holds must be the optimizer's. If anything does not
    fit, the optimizer is unchanged.

    Args:
      state: Our state, in any storage and under any wrappers.
      to_params: The same function as for `from_keras`. It is inverted here.
      optimizer: A built optimizer, as after `optimizer.build(model.trainable_variables)`.

    Examples:
      >>> import keras, numpy as np, optax_rms
      >>> tx = optax_rms.presets.keras_rmsprop(0.1)
      >>> _, state = tx.update(np.ones(1), tx.init(np.zeros(1)))
      >>> optimizer = keras.optimizers.RMSprop(0.1)
      >>> optimizer.build([keras.Variable(np.zeros(1), name="w")])
      >>> optax_rms.interop.to_keras(state, lambda weights: weights["w"], optimizer)
      >>> print(f"{optimizer.variables[-1].numpy()[0]:.2f}")
      0.10
    """
    trained = _trained(optimizer)
    exported = export(state, _param_map(optimizer, to_params))
    lists, count = _lists(optimizer), exported.steps
    settings, steps = _settings(optimizer), optimizer.gradient_accumulation_steps or 1
    if not _is_schedule(optimizer._learning_rate):
        settings["learning_rate"] = plain(optimizer.learning_rate)
    for path in trained:
        exported.check(path, lists, True, settings)
    if count is None and _is_schedule(optimizer._learning_rate):
        raise ValueError(
            "The optimizer has a schedule, but state has no step count to resume it at. First call "
            "convert_state with a like that has a schedule, and the number of updates as step=."
        )
    own = int(optimizer._iterations.numpy())
    if own % steps:
        raise ValueError("The optimizer is accumulating gradients of its own. Build a new one.")
    if optimizer.use_ema and (count or own):
        raise ValueError(
            "The optimizer has use_ema=True, but state has no average of the weights, and fit "
            "would overwrite them with the one that it has. Build the optimizer without use_ema."
        )
    for path, index in trained.items():
        for name, variables in lists.items():
            variables[index].assign(exported.buffers[path][name].astype(variables[index].dtype))
    if count is not None:
        optimizer._iterations.assign(count * steps)  # Keras counts micro-batches


def _trained(optimizer: Any) -> dict[str, int]:
    """Where each trainable variable is in the optimizer's lists."""
    kind = type(optimizer)
    is_keras_s = kind.__module__.startswith("keras.") and kind.__name__ == "RMSprop"
    if not is_keras_s or not hasattr(optimizer, "built") or "update_step" in vars(optimizer):
        way_out = "If it takes the same steps, copy its variables into one with set_weights."
        for name in ("inner_optimizer", "optimizers"):
            way_out = f"Pass the RMSprop in its .{name}." if hasattr(optimizer, name) else way_out
        raise TypeError(
            f"optimizer is a {kind.__module__}.{kind.__name__}, but must be Keras 3's own RMSprop, "
            f"with its own step. {way_out}"
        )
    variables = optimizer._trainable_variables if optimizer.built else []
    if not any(variable.trainable for variable in variables):
        fault = "has no trainable variables" if optimizer.built else "is not built"
        raise ValueError(
            f"optimizer has no state, because it {fault}. Build it first, with "
            "optimizer.build(model.trainable_variables) on a new one, and only then call "
            "model.load_weights: Keras skips the saved state of an optimizer that is not built. "
            "If there is no state to load, start with optax_rms.presets.keras_rmsprop."
        )
    return {key: index for index, (key, v) in enumerate(_named(optimizer).items()) if v.trainable}


def _named(optimizer: Any) -> dict[str, Any]:
    """The variables by their paths, which two towers may share and which cannot be changed."""
    named, times = {}, Counter[str]()
    for variable in optimizer._trainable_variables:
        times[path := variable.path] += 1
        named[path if times[path] == 1 else f"{path}#{times[path]}"] = variable
    return named


def _param_map(optimizer: Any, to_params: ToParams) -> ParamMap:
    named = _named(optimizer).items()
    trained = {key: jax.ShapeDtypeStruct(v.shape, v.dtype) for key, v in named if v.trainable}
    frozen = {key: tuple(v.shape) for key, v in named if not v.trainable}
    return ParamMap(to_params, Names(trained, frozen, {}, lambda _: None))


def _lists(optimizer: Any) -> dict[str, Any]:
    return {
        name: variables for name, key in _LISTS.items() if (variables := getattr(optimizer, key))
    }


def _is_schedule(rate: object) -> bool:
    return any(kind.__name__ == "LearningRateSchedule" for kind in type(rate).__mro__)


def _settings(optimizer: Any) -> dict[str, Any]:
    """Not from `get_config`, which fails on a schedule that has none of its own."""
    return {name: plain(getattr(optimizer, name)) for name in (*_SETTINGS, *_CLIPPING)}


def _rate(optimizer: Any) -> KerasRate:
    rate = optimizer._learning_rate
    if not callable(rate):
        if not plain(rate):
            raise ValueError(ZERO_RATE)
        return plain(rate)
    if type(rate).__module__.startswith("keras.") and type(rate).__name__ in SCHEDULES:
        return {"class_name": type(rate).__name__, "config": rate.get_config()}

    def schedule(count: jax.Array) -> jax.Array:
        return rate(count) if _is_schedule(rate) else rate()

    try:
        jax.eval_shape(schedule, jnp.int32(0))
    except Exception as error:
        raise ValueError(
            f"JAX cannot trace the optimizer's schedule, {rate!r}. "
            "Pass an equivalent optax schedule as learning_rate=."
        ) from error
    return schedule
