"""A2C on CartPole with Stable-Baselines3's settings, for 16 seeds at once under `vmap`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import cartpole, report

import optax_rms
from optax_rms import presets

SEEDS, ROLLOUT, DISCOUNT, VALUE_WEIGHT = 16, 5, 0.99, 0.5
PARTS, UPDATES_IN_A_PART = 20, 1200
RULES = {
    "sb3_rmsprop": presets.sb3_rmsprop(7e-4, alpha=0.99, eps=1e-5),
    "optax.rmsprop, same numbers": optax.rmsprop(7e-4, decay=0.99, eps=1e-5),
    "torch_rmsprop, same numbers": presets.torch_rmsprop(7e-4, alpha=0.99, eps=1e-5),
}


def network(key, outputs, last_gain):
    layers = zip([(4, 64), (64, 64), (64, outputs)], [2**0.5, 2**0.5, last_gain], strict=True)
    return [
        (jax.nn.initializers.orthogonal(gain)(key, shape), jnp.zeros(shape[1]))
        for key, (shape, gain) in zip(jax.random.split(key, 3), layers, strict=True)
    ]


def apply(layers, x):
    for kernel, bias in layers[:-1]:
        x = jnp.tanh(x @ kernel + bias)
    return x @ layers[-1][0] + layers[-1][1]


def act(actor, game, key):
    """One move. A game is the cart's state, its age in steps, and how long the last one lasted."""
    (state, age, last_length), keys = game, jax.random.split(key)
    action = jax.random.categorical(keys[0], apply(actor, state))
    after, has_fallen = cartpole.step(state, action)
    is_over = has_fallen | (age + 1 == cartpole.MOST_STEPS)
    fresh = cartpole.reset(keys[1]), 0, age + 1
    game = optax.tree.where(is_over, fresh, (after, age + 1, last_length))
    return game, (state, action, after, has_fallen, is_over)


def loss(params, states, actions, afters, has_fallen, is_over):
    # A game that merely ran out of time is worth what the critic says of its last state.
    worth = jax.lax.stop_gradient(apply(params["critic"], afters)[:, 0]) * ~has_fallen
    returns, future = [], worth[-1]
    for t in reversed(range(ROLLOUT)):
        future = 1 + DISCOUNT * jnp.where(is_over[t], worth[t], future)
        returns.insert(0, future)
    advantages = jnp.array(returns) - apply(params["critic"], states)[:, 0]
    logits = apply(params["actor"], states)
    surprise = optax.softmax_cross_entropy_with_integer_labels(logits, actions)
    return jnp.mean(jax.lax.stop_gradient(advantages) * surprise + VALUE_WEIGHT * advantages**2)


def start(tx, key):
    keys = jax.random.split(key, 3)
    params = {"actor": network(keys[0], 2, 0.01), "critic": network(keys[1], 1, 1.0)}
    return params, tx.init(params), (cartpole.reset(keys[2]), jnp.int32(0), jnp.int32(0))


def train_a_part(tx, agent, key):
    def update(agent, key):
        params, state, game = agent
        keys = jax.random.split(key, ROLLOUT)
        game, rollout = jax.lax.scan(partial(act, params["actor"]), game, keys)
        updates, state = tx.update(jax.grad(loss)(params, *rollout), state, params)
        return (optax.apply_updates(params, updates), state, game), game[2]

    agent, lengths = jax.lax.scan(update, agent, jax.random.split(key, UPDATES_IN_A_PART))
    return agent, lengths.mean()


def run():
    """For each rule, part of the run and seed, the mean length of the latest game."""
    results = {}
    for name, rule in RULES.items():
        tx = optax.chain(optax_rms.clip_by_global_norm(0.5), rule)
        keys = jax.random.split(jax.random.key(0), (PARTS + 1, SEEDS))
        agents, train = (
            jax.vmap(partial(start, tx))(keys[0]),
            jax.jit(jax.vmap(partial(train_a_part, tx))),
        )
        results[name] = np.zeros((PARTS, SEEDS))
        for part in range(PARTS):
            agents, results[name][part] = train(agents, keys[part + 1])
            if part % 4 == 3:
                steps, length = (part + 1) * UPDATES_IN_A_PART * ROLLOUT, results[name][part].mean()
                print(f"{name}, step {steps:6,}: games last {length:.0f} steps", flush=True)
    return results


def show(results):
    figure, ax = report.panels(1, width=7)
    steps, rows = np.arange(1, PARTS + 1) * UPDATES_IN_A_PART * ROLLOUT, []
    for name, lengths in results.items():
        ax.plot(steps, np.median(lengths, 1), lw=2, label=name)
        ax.fill_between(steps, *np.percentile(lengths, [25, 75], axis=1), alpha=0.15)
        spans = lengths[: PARTS // 4].mean(0), lengths[-PARTS // 4 :].mean(0)
        rows.append([name, *(f"{x.mean():.0f} ± {x.std(ddof=1) / SEEDS**0.5:.0f}" for x in spans)])
    report.print_table(["Length of a game", "First quarter", "Last quarter"], rows)
    ax.set(title="Length of a game: median and quartiles of 16 seeds", xlabel="Step", ylim=(0, 650))
    ax.legend(loc="upper left")
    report.save(figure, __file__)


if __name__ == "__main__":
    show(run())
