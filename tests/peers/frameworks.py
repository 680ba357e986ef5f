"""Runs the real optimizers. Each framework is imported only when it is asked for.

A runner takes the optimizer's keyword arguments, the rate at each step, the first weights and the
gradients, and yields the weights after each step.
"""

import importlib
import sys
import warnings
from contextlib import contextmanager
from functools import cache, partial
from unittest.mock import MagicMock

import numpy as np


def torch_class(name):
    import torch

    if name == "RMSpropTFLike":
        from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike

        return RMSpropTFLike
    return timm().optim.RMSpropTF if name == "RMSpropTF" else getattr(torch.optim, name)


@cache
def timm():
    """timm imports torchvision, which its optimizers, schedulers and transformers never call."""
    parts = ["ops", "ops.misc", "transforms", "transforms.functional", "datasets", "models"]
    names = [
        "torchvision",
        *(f"torchvision.{part}" for part in [*parts, "models.feature_extraction"]),
    ]
    sys.modules.update(dict.fromkeys(names, MagicMock()))
    try:
        for module in ("timm.optim", "timm.scheduler"):
            importlib.import_module(module)
    finally:
        for name in names:
            del sys.modules[name]
    return sys.modules["timm"]


def _torch(name, settings, rates, start, grads):
    import torch

    weights = torch.tensor(start, requires_grad=True)
    optimizer = torch_class(name)([weights], lr=rates[0], **settings)
    for rate, grad in zip(rates, grads, strict=True):
        optimizer.param_groups[0]["lr"], weights.grad = rate, torch.tensor(grad)
        optimizer.step()
        yield weights.detach().numpy()


@contextmanager
def keras_in_float64():
    """Keras, which otherwise rounds the result of every operation to 32 bits."""
    import keras

    def configure(floatx, mode):
        keras.config.set_floatx(floatx)
        with warnings.catch_warnings(action="ignore"):  # that JAX is in 64-bit mode as well
            keras.config.set_x64_mode(mode)

    before = keras.config.floatx(), keras.config.x64_mode()
    configure("float64", "explicit_x64")
    try:
        yield keras
    finally:
        configure(*before)


def _keras(settings, rates, start, grads):
    with keras_in_float64() as keras:
        weights, optimizer = keras.Variable(start), keras.optimizers.RMSprop(**settings)
        for rate, grad in zip(rates, grads, strict=True):
            optimizer.learning_rate = rate
            optimizer.apply([keras.ops.convert_to_tensor(grad)], [weights])
            yield weights.numpy()


def _tensorflow(name, settings, rates, start, grads):
    import tensorflow as tf

    weights, rate = tf.Variable(start), tf.Variable(rates[0], dtype=start.dtype)
    if name == "sonnet":
        optimizer = importlib.import_module("sonnet").optimizers.RMSProp(rate, **settings)
    elif name == "tf1":
        optimizer = tf.compat.v1.train.RMSPropOptimizer(lambda: rate, **settings)
    else:
        module = importlib.import_module("tf_keras").optimizers
        optimizer = (module.legacy if name == "legacy" else module).RMSprop(**settings)
    for value, grad in zip(rates, map(tf.constant, grads), strict=True):
        rate.assign(value)
        if name == "sonnet":
            optimizer.apply([grad], [weights])
        else:
            optimizer.learning_rate = value
            optimizer.apply_gradients([(grad, weights)])
        yield weights.numpy()


def _mxnet(settings, rates, start, grads):
    import mxnet

    weights, optimizer = mxnet.nd.array(start), mxnet.optimizer.RMSProp(**settings)
    state = optimizer.create_state(0, weights)
    for rate, grad in zip(rates, grads, strict=True):
        optimizer.set_learning_rate(rate)
        optimizer.update(0, weights, mxnet.nd.array(grad), state)
        yield weights.asnumpy()


def _mlx(settings, rates, start, grads):
    import mlx.core as mx
    import mlx.optimizers

    mx.set_default_device(mx.cpu)  # the only one with float64
    array = partial(mx.array, dtype=getattr(mx, start.dtype.name))
    params, optimizer = {"w": array(start)}, mlx.optimizers.RMSprop(rates[0], **settings)
    for rate, grad in zip(rates, grads, strict=True):
        optimizer.learning_rate = rate
        params = optimizer.apply_gradients({"w": array(grad)}, params)
        yield params["w"]


def _jax_example(name, settings, rates, start, grads):
    from jax.example_libraries import optimizers

    init, update, weights_in = getattr(optimizers, name)(rates.__getitem__, **settings)
    state = init(start)
    for count, grad in enumerate(grads):
        state = update(count, grad, state)
        yield weights_in(state)


# Each optimizer's package and runner.
FRAMEWORKS = {
    "torch.RMSprop": ("torch", partial(_torch, "RMSprop")),
    "torch.Rprop": ("torch", partial(_torch, "Rprop")),
    "timm.RMSpropTF": ("timm", partial(_torch, "RMSpropTF")),
    "sb3.RMSpropTFLike": ("stable-baselines3", partial(_torch, "RMSpropTFLike")),
    "keras3.RMSprop": ("keras", _keras),
    "tf1.RMSPropOptimizer": ("tensorflow", partial(_tensorflow, "tf1")),
    "tf_keras.RMSprop": ("tf_keras", partial(_tensorflow, "tf_keras")),
    "tf_keras.legacy.RMSprop": ("tf_keras", partial(_tensorflow, "legacy")),
    "sonnet.RMSProp": ("dm-sonnet", partial(_tensorflow, "sonnet")),
    "mxnet.RMSProp": ("mxnet", _mxnet),
    "mlx.RMSprop": ("mlx", _mlx),
    "jax.example_libraries.rmsprop": ("jax", partial(_jax_example, "rmsprop")),
    "jax.example_libraries.rmsprop_momentum": ("jax", partial(_jax_example, "rmsprop_momentum")),
}


def run(framework, settings, rates, start, grads):
    """The weights after each step, as one array."""
    path = FRAMEWORKS[framework][1](settings, rates, start, grads)
    return np.array([np.array(weights) for weights in path])


def sample(seed, dtype="float64", steps=12):
    """Rates, first weights and gradients, all exact in float32, which some frameworks cast to.

    The gradients span six decades, and some are zero.
    """
    rng = np.random.default_rng(seed)
    rates = (2.0 ** rng.integers(-10, -5, steps)).tolist()
    scales = np.array([1, 0.1, 10, 1e-3, 1, 1e-5])
    grads = scales * (rng.standard_normal((steps, 6)) + np.array([0, 2, -1, 0, 0, 0]))
    grads[rng.random(steps) < 0.3, 4] = 0
    return rates, *(np.float32(x).astype(dtype) for x in (rng.standard_normal(6), grads))
