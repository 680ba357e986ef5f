"""Trains an MLP on digits, with full-batch Rprop and with mini-batch RMSprop."""

from functools import partial

import jax
import numpy as np
import optax
from helpers import digits, report

import optax_rms

EPOCHS = 100


def train(name, tx, batches_for):
    """The training loss and the held-out accuracy after each epoch."""

    @partial(jax.jit, donate_argnums=(0, 1))  # donation lets the step work in place
    def step(params, state, rows):
        updates, state = tx.update(jax.grad(digits.loss)(params, rows), state, params)
        return optax.apply_updates(params, updates), state

    params, history = digits.init(seed=0), []
    state, evaluate = tx.init(params), jax.jit(lambda p: (digits.loss(p), digits.accuracy(p)))
    for epoch in range(1, EPOCHS + 1):
        for rows in batches_for(epoch):
            params, state = step(params, state, rows)
        loss, accuracy = jax.device_get(evaluate(params))
        history.append((loss, accuracy))
        if epoch % 20 == 0:
            print(f"{name}, epoch {epoch:3}: loss {loss:.4f}, held-out accuracy {accuracy:.1%}")
    return np.array(history).T


def run():
    # The digits are separable, so larger weights always lower the loss. Rprop sees only that
    # gradient's sign, however small it gets, and would grow them without bound. Decay stops it.
    rprop = optax.chain(optax.add_decayed_weights(1e-4), optax_rms.rprop(0.01))
    rate = optax.cosine_decay_schedule(3e-3, len(digits.batches(0, EPOCHS)))
    rmsprop = optax.chain(optax.add_decayed_weights(1e-3), optax_rms.rmsprop(rate))
    runs = {
        "Rprop, full batch": (rprop, lambda _: [None]),
        "RMSprop, batches of 32": (rmsprop, partial(digits.batches, epochs=1)),
    }
    return {name: train(name, *settings) for name, settings in runs.items()}


def show(results):
    figure, (left, right) = report.panels(2)
    print()
    for name, (losses, accuracies) in results.items():
        print(f"{name}: {accuracies[-1]:.1%} of the held-out digits are right")
        left.semilogy(np.arange(1, EPOCHS + 1), losses, label=name)
        right.plot(np.arange(1, EPOCHS + 1), 100 * accuracies)
    left.set(xlabel="Epoch", title="Training loss")
    right.set(xlabel="Epoch", title="Held-out accuracy, %", ylim=(90, 100))
    left.legend()
    report.save(figure, __file__)


if __name__ == "__main__":
    show(run())
