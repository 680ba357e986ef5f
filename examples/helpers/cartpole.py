"""A pole balanced on a cart, with the constants of Gymnasium's CartPole-v1."""

import jax
import jax.numpy as jnp

GRAVITY, CART, POLE, HALF_LENGTH, FORCE, SECONDS = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
MOST_STEPS = 500


def reset(key):
    """The cart's position and speed, and the pole's angle and its rate."""
    return jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)


def step(state, pushes_right):
    """The next state, and whether the pole has fallen or the cart has left the track."""
    _, speed, angle, spin = state
    sin, cos, mass = jnp.sin(angle), jnp.cos(angle), CART + POLE
    drive = (jnp.where(pushes_right, FORCE, -FORCE) + POLE * HALF_LENGTH * spin**2 * sin) / mass
    turning = (GRAVITY * sin - cos * drive) / (HALF_LENGTH * (4 / 3 - POLE * cos**2 / mass))
    speeding = drive - POLE * HALF_LENGTH * turning * cos / mass
    state += SECONDS * jnp.array([speed, speeding, spin, turning])
    return state, (jnp.abs(state[0]) > 2.4) | (jnp.abs(state[2]) > jnp.radians(12))
