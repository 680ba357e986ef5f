"""Moves a run from PyTorch to Flax NNX, restarts it there from a checkpoint, and moves it back.

It needs the environment of `make test-peers`.
"""

import json
import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import torch
from flax import nnx
from helpers import digits, report

from optax_rms import interop

IMAGES, LABELS = np.float64(digits.X).reshape(-1, 8, 8), np.int64(digits.Y)
BATCHES = digits.batches(seed=0, epochs=5, size=64)[:90]
MOVE, RESTART, RETURN = 30, 45, 70  # the steps at which the run leaves, is killed, and comes home
RATE, ALPHA, MOMENTUM, PERIOD = 1e-3, 0.99, 0.9, 25
IN_TORCH_ORDER = 0, 3, 1, 2  # PyTorch puts channels first, and Flax puts them last


def schedule(count):
    """PyTorch's `StepLR(optimizer, PERIOD, gamma=0.5)`, stepped once for each update."""
    return RATE * np.float64(0.5) ** (count // PERIOD)


def torch_run():
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(6 * 6 * 8, 10)).double()
    return model, torch.optim.RMSprop(model.parameters(), RATE, ALPHA, momentum=MOMENTUM)


def train_in_torch(model, optimizer, start, stop):
    for group in optimizer.param_groups:  # a scheduler that starts late goes on from these
        group["initial_lr"], group["lr"] = RATE, float(schedule(max(start - 1, 0)))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, PERIOD, 0.5, last_epoch=start - 1)
    losses = []
    for rows in BATCHES[start:stop]:
        optimizer.zero_grad()
        logits = model(torch.tensor(IMAGES[rows])[:, None])
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(LABELS[rows]))
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses


class Cnn(nnx.Module):
    def __init__(self):
        options = {"param_dtype": float, "rngs": nnx.Rngs(0)}
        self.conv = nnx.Conv(1, 8, (3, 3), padding="VALID", use_bias=False, **options)
        self.norm = nnx.BatchNorm(8, momentum=0.9, **options)
        self.norm.mean, self.norm.var = (nnx.BatchStat(jax.numpy.full(8, x, float)) for x in (0, 1))
        self.dense = nnx.Linear(6 * 6 * 8, 10, **options)

    def __call__(self, images):
        features = jax.nn.tanh(self.norm(self.conv(images[..., None])))
        return self.dense(features.transpose(IN_TORCH_ORDER).reshape(len(images), -1))


def to_params(w):
    """Only what is trained. BatchNorm's statistics have no gradients, so they go separately."""
    return {
        "conv": {"kernel": w["0.weight"].transpose(2, 3, 1, 0)},
        "norm": {"scale": w["1.weight"], "bias": w["1.bias"]},
        "dense": {"kernel": w["4.weight"].T, "bias": w["4.bias"]},
    }


def to_flax(theirs):
    model, w = Cnn(), {name: x.numpy().copy() for name, x in theirs.state_dict().items()}
    nnx.update(model, to_params(w))
    nnx.update(model, {"norm": {"mean": w["1.running_mean"], "var": w["1.running_var"]}})
    return model


def load_into_torch(theirs, model):
    p = nnx.to_pure_dict(nnx.state(model))
    w = {"0.weight": p["conv"]["kernel"].transpose(3, 2, 0, 1)}
    w |= {"1.weight": p["norm"]["scale"], "1.bias": p["norm"]["bias"]}
    w |= {"1.running_mean": p["norm"]["mean"], "1.running_var": p["norm"]["var"]}
    w |= {"4.weight": p["dense"]["kernel"].T, "4.bias": p["dense"]["bias"]}
    theirs.load_state_dict(theirs.state_dict() | {n: torch.tensor(np.array(w[n])) for n in w})


@nnx.jit
def flax_step(model, optimizer, images, labels):
    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    value, grads = nnx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value


def train_in_flax(model, optimizer, start, stop):
    return [float(flax_step(model, optimizer, IMAGES[r], LABELS[r])) for r in BATCHES[start:stop]]


def first_job(theirs, their_optimizer, folder):
    """Imports the run, trains, and saves all that the next job needs."""
    tx, state = interop.from_torch(their_optimizer, to_params, names=theirs, learning_rate=schedule)
    model = to_flax(theirs)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.opt_state = interop.convert_state(state, like=optimizer.opt_state)
    losses = train_in_flax(model, optimizer, MOVE, RESTART)
    (folder / "config.json").write_text(json.dumps(interop.config_of(tx)))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", nnx.state((model, optimizer)))
    return losses


def second_job(folder):
    """Goes on from the folder alone, with no need of PyTorch."""
    config = json.loads((folder / "config.json").read_text())
    model, tx = Cnn(), interop.from_config(config, learning_rate=schedule)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    with ocp.StandardCheckpointer() as checkpointer:
        saved = checkpointer.restore(folder / "state", nnx.state((model, optimizer)))
    nnx.update((model, optimizer), saved)
    return model, optimizer, train_in_flax(model, optimizer, RESTART, RETURN)


def naive_port(theirs, their_optimizer, momentum_factor):
    """`optax.rmsprop` with PyTorch's settings and buffers."""
    tx = optax.rmsprop(schedule, ALPHA, eps_in_sqrt=False, momentum=MOMENTUM)
    nu, buffer = (
        to_params(
            {n: their_optimizer.state[w][key].numpy().copy() for n, w in theirs.named_parameters()}
        )
        for key in ("square_avg", "momentum_buffer")
    )
    trace = optax.tree.scale(momentum_factor, buffer)
    state = optax.tree.set(tx.init(nu), nu=nu, trace=trace, count=np.int32(MOVE))
    model = to_flax(theirs)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.opt_state = interop.convert_state(state, like=optimizer.opt_state)
    return train_in_flax(model, optimizer, MOVE, len(BATCHES))


def run():
    """The loss at each step, for a run that stays in PyTorch and for each that moves."""
    theirs, their_optimizer = torch_run()
    before = train_in_torch(theirs, their_optimizer, 0, MOVE)
    with jax.enable_x64(True), tempfile.TemporaryDirectory() as folder:
        naive = {
            "optax, momentum copied": naive_port(theirs, their_optimizer, 1.0),
            "optax, momentum rescaled": naive_port(theirs, their_optimizer, -schedule(MOVE - 1)),
        }
        journey = first_job(theirs, their_optimizer, Path(folder))
        model, optimizer, losses = second_job(Path(folder))
        home, home_optimizer = torch_run()
        load_into_torch(home, model)
        interop.to_torch(optimizer.opt_state, to_params, home_optimizer, names=home)
    step = int(home_optimizer.state[home[0].weight]["step"])
    journey += losses + train_in_torch(home, home_optimizer, step, len(BATCHES))
    runs = {
        "PyTorch": train_in_torch(*torch_run(), 0, len(BATCHES))[MOVE:],
        "There and back": journey,
    }
    return {name: np.array(before + losses) for name, losses in (runs | naive).items()}


def show(results):
    figure, (left, right) = report.panels(2)
    steps, home, rows = np.arange(MOVE, len(BATCHES)), results["PyTorch"], []
    left.semilogy(home, color="0.75", lw=5, label="PyTorch")
    for name, losses in list(results.items())[1:]:
        gaps = np.abs(losses - home)[MOVE:]
        rows.append([name, f"{gaps.max():.1e}"])
        left.semilogy(steps, losses[MOVE:], lw=1.2, label=name)
        right.semilogy(steps, np.maximum(gaps, 1e-17))
    for step, event in {MOVE: "to Flax", RESTART: "restarted", RETURN: "back"}.items():
        right.axvline(step, color="0.7", lw=0.8)
        right.text(step + 1, 1, event, fontsize=9)
    report.print_table(["Run", "Largest difference from PyTorch's loss"], rows)
    left.set(title="Loss", xlabel="Step")
    right.set(title="Distance from PyTorch's loss", xlabel="Step")
    left.legend(fontsize=8, loc="center right")
    report.save(figure, __file__)


if __name__ == "__main__":
    show(run())
