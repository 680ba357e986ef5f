"""Trains a CNN in PyTorch, moves it to Flax NNX halfway, and goes on in both.

It needs the environment of `make test-peers`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx
from helpers import digits, report

from optax_rms import interop

IMAGES, LABELS = np.float64(digits.X).reshape(-1, 8, 8), np.int64(digits.Y)
BATCHES, MOVE, RATE_DROP = digits.batches(seed=0, epochs=4, size=64)[:80], 40, 55
RATE, ALPHA, MOMENTUM = 1e-3, 0.99, 0.9


def schedule(count):
    return jnp.where(count < RATE_DROP, RATE, RATE / 10)


class Cnn(nnx.Module):
    def __init__(self, params):
        options = {"param_dtype": float, "rngs": nnx.Rngs(0)}
        self.conv = nnx.Conv(1, 8, (3, 3), padding="VALID", **options)
        self.dense = nnx.Linear(6 * 6 * 8, 10, **options)
        nnx.update(self, params)

    def __call__(self, images):
        return self.dense(jnp.tanh(self.conv(images[..., None])).reshape(len(images), -1))


def to_params(w):
    """PyTorch puts channels first and Flax puts them last, also in what is flattened."""
    dense = w["3.weight"].reshape(10, 8, 6, 6).transpose(2, 3, 1, 0).reshape(-1, 10)
    return {
        "conv": {"kernel": w["0.weight"].transpose(2, 3, 1, 0), "bias": w["0.bias"]},
        "dense": {"kernel": dense, "bias": w["3.bias"]},
    }


def train_in_torch(model, optimizer, counts):
    losses = []
    for count in counts:
        optimizer.param_groups[0]["lr"] = float(schedule(count))
        optimizer.zero_grad()
        images, labels = (torch.tensor(array[BATCHES[count]]) for array in (IMAGES, LABELS))
        loss = torch.nn.functional.cross_entropy(model(images[:, None]), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses), arrays(model.state_dict())


def arrays(tensors):
    return to_params({name: tensor.numpy().copy() for name, tensor in tensors.items()})


def train_in_flax(params, tx, state):
    @nnx.jit
    def step(model, state, images, labels):
        def loss(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

        value, grads = nnx.value_and_grad(loss)(model)
        params = nnx.to_pure_dict(nnx.state(model))
        updates, state = tx.update(nnx.to_pure_dict(grads), state, params)
        nnx.update(model, optax.apply_updates(params, updates))
        return state, value

    model, losses = Cnn(params), []
    for rows in BATCHES[MOVE:]:
        state, loss = step(model, state, IMAGES[rows], LABELS[rows])
        losses.append(loss)
    return np.array(losses), nnx.to_pure_dict(nnx.state(model))


def naive_port(optimizer, model, momentum_factor):
    """`optax.rmsprop` with PyTorch's settings and buffers."""
    tx = optax.rmsprop(schedule, ALPHA, eps_in_sqrt=False, momentum=MOMENTUM)
    nu, buffer = (
        arrays({name: optimizer.state[w][key] for name, w in model.named_parameters()})
        for key in ("square_avg", "momentum_buffer")
    )
    trace = optax.tree.scale(momentum_factor, buffer)
    return tx, optax.tree.set(tx.init(nu), nu=nu, trace=trace, count=jnp.int32(MOVE))


def run():
    """PyTorch's losses before the move, and each continuation's losses and last weights."""
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(288, 10)).double()
    optimizer = torch.optim.RMSprop(model.named_parameters(), RATE, ALPHA, momentum=MOMENTUM)
    with jax.enable_x64(True):
        before, params = train_in_torch(model, optimizer, range(MOVE))
        ports = {
            "from_torch": interop.from_torch(
                optimizer.state_dict(), to_params, learning_rate=schedule
            ),
            "optax, momentum copied": naive_port(optimizer, model, 1.0),
            "optax, momentum rescaled": naive_port(optimizer, model, -RATE),
        }
        after = {"PyTorch": train_in_torch(model, optimizer, range(MOVE, len(BATCHES)))}
        after |= {name: train_in_flax(params, *port) for name, port in ports.items()}
        return before, jax.device_get(after)


def gap(run, other):
    """The largest difference between two continuations' losses, and between their weights."""
    weights = jax.tree.map(lambda a, b: np.abs(a - b).max(), run[1], other[1])
    return np.abs(run[0] - other[0]).max(), max(jax.tree.leaves(weights))


def show(results):
    before, after = results
    figure, (left, right) = report.panels(2)
    steps, home, rows = np.arange(MOVE, len(BATCHES)), after["PyTorch"], []
    left.semilogy(np.concatenate([before, home[0]]), color="0.75", lw=5, label="PyTorch")
    for name, run in list(after.items())[1:]:
        rows.append([name, *(f"{x:.1e}" for x in gap(run, home))])
        left.semilogy(steps, run[0], lw=1.2, label=name)
        right.semilogy(steps, np.maximum(np.abs(run[0] - home[0]), 1e-17))
    report.print_table(["Largest difference from PyTorch", "In the loss", "In a weight"], rows)
    left.set(title=f"Loss: the run moves at step {MOVE}", xlabel="Step")
    right.set(title=f"Distance from PyTorch: the rate falls at {RATE_DROP}", xlabel="Step")
    left.legend(fontsize=8, loc="upper left")
    report.save(figure, __file__)


if __name__ == "__main__":
    show(run())
