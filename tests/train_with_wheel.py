"""`make test-wheel` runs this outside the checkout, with nothing installed but the wheel."""

from importlib.resources import files

import jax
import jax.numpy as jnp
import optax

import optax_rms

assert "site-packages" in optax_rms.__file__
assert files(optax_rms).joinpath("py.typed").is_file()

for tx in (optax_rms.rprop(0.1), optax_rms.rmsprop(0.01), optax_rms.presets.torch_rmsprop()):
    params = jnp.zeros(3)
    state, update = tx.init(params), jax.jit(tx.update)
    for _ in range(300):
        updates, state = update(jax.grad(lambda w: optax.l2_loss(w - 1).sum())(params), state)
        params = optax.apply_updates(params, updates)
    assert jnp.allclose(params, 1, atol=0.02), params
print("The wheel trains.")
