"""A perceptron with one hidden layer."""

import jax
import jax.numpy as jnp


def init(seed, inputs, hidden, outputs):
    keys, normal = jax.random.split(jax.random.key(seed)), jax.nn.initializers.lecun_normal()
    return {
        "hidden": {"kernel": normal(keys[0], (inputs, hidden)), "bias": jnp.zeros(hidden)},
        "output": {"kernel": normal(keys[1], (hidden, outputs)), "bias": jnp.zeros(outputs)},
    }


def apply(params, x):
    hidden, output = params["hidden"], params["output"]
    x = jnp.tanh(jnp.asarray(x, hidden["kernel"].dtype) @ hidden["kernel"] + hidden["bias"])
    return x @ output["kernel"] + output["bias"]
