"""A run that moves to JAX goes on as it would have at home."""

import io
from functools import partial

import chex
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import torch
from frameworks import torch_class
from support import assert_close, noise, scan

from optax_rms.interop import from_keras, from_torch

SHAPES = {"square": (3, 3), "conv": (2, 3, 2), "bias": (3,)}
BEFORE, AFTER = 6, 8
GRADS = {
    name: np.float64(noise(BEFORE + AFTER, *shape, seed=seed))
    for seed, (name, shape) in enumerate(SHAPES.items())
}
HEAVY = {"momentum": 0.9, "centered": True, "weight_decay": 0.1}


def to_params(w):
    return {"dense": (w["square"].T, w["bias"]), "conv": w["conv"].transpose(2, 0, 1).reshape(4, 3)}


def schedule(count):
    return 0.125 / 2.0 ** (count // 4)


def continued(tx, state, weights, dtype=float):
    """The parameters after the remaining gradients."""
    params, grads = optax.tree.cast((to_params(weights), jax.vmap(to_params)(GRADS)), dtype)
    updates, _ = scan(tx, params, jax.tree.map(lambda g: g[BEFORE:], grads), state)
    return jax.tree.map(lambda p, u: np.float64(p) + np.float64(u).sum(0), params, updates)


class TorchRun:
    def __init__(self, make, dtype=torch.float64, frozen=(), scheduled=False):
        self.weights = {
            name: torch.tensor(noise(*shape), dtype=dtype, requires_grad=name not in frozen)
            for name, shape in SHAPES.items()
        }
        self.optimizer = make(list(self.weights.items()))
        factor = (lambda count: schedule(count) / schedule(0)) if scheduled else (lambda _: 1)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, factor)

    def train(self, steps):
        for _ in range(steps):
            for name, weight in self.weights.items():
                grad = torch.tensor(GRADS[name][self.scheduler.last_epoch], dtype=weight.dtype)
                weight.grad = grad if weight.requires_grad else None
            self.optimizer.step()
            self.scheduler.step()
        return {name: w.detach().double().numpy().copy() for name, w in self.weights.items()}

    def assert_resumes(self, through=lambda state_dict: state_dict, **options):
        weights = self.train(BEFORE)
        tx, state = from_torch(through(self.optimizer.state_dict()), to_params, **options)
        expected = to_params(self.train(AFTER))  # first, which would spoil a shared buffer
        assert_close(continued(tx, state, weights), expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("RMSprop", {}),
        ("RMSprop", HEAVY | {"maximize": True, "alpha": 0.8, "eps": 0.01}),
        ("RMSpropTF", HEAVY),
        ("RMSpropTF", HEAVY | {"decoupled_decay": True, "lr_in_momentum": False}),
    ],
    ids=str,
)
@pytest.mark.parametrize("scheduled", [False, True])
def test_rmsprop(name, settings, scheduled, x64):
    run = TorchRun(partial(torch_class(name), lr=schedule(0), **settings), scheduled=scheduled)
    run.assert_resumes(learning_rate=schedule if scheduled else None)


@pytest.mark.parametrize("maximize", [False, True])
def test_rprop(maximize, x64):
    options = {"etas": (0.4, 1.5), "step_sizes": (5e-3, 0.02), "maximize": maximize}
    TorchRun(partial(torch.optim.Rprop, **options)).assert_resumes()


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("frozen", [(), ("conv",), ("bias",)], ids=str)
def test_groups_and_frozen_weights_through_a_file(frozen, x64):
    def make(named):
        groups = [{"params": named[:2], **HEAVY}, {"params": named[2:], "lr": 0.5, "alpha": 0.5}]
        return torch.optim.RMSprop(groups, lr=schedule(0))

    run = TorchRun(make, frozen=frozen, scheduled=True)
    run.assert_resumes(through_a_file, learning_rate=schedule)


def test_an_optimizer_without_names(x64):
    def make(named):
        return torch.optim.RMSprop([weight for _, weight in named], lr=torch.tensor(0.125))

    TorchRun(make).assert_resumes(names=list(SHAPES))
    with pytest.raises(ValueError, match="Pass names"):
        TorchRun(make).assert_resumes()


@pytest.mark.parametrize("make", [torch.optim.Rprop, partial(torch.optim.RMSprop, **HEAVY)])
def test_bfloat16(make):
    run = TorchRun(make, torch.bfloat16)
    weights = run.train(BEFORE)
    tx, state = from_torch(run.optimizer.state_dict(), to_params)
    for weight in run.weights.values():  # PyTorch goes on in float64, from the same numbers
        weight.data = weight.data.double()
    run.optimizer.load_state_dict(run.optimizer.state_dict())
    assert_close(continued(tx, state, weights), to_params(run.train(AFTER)), atol=1e-5)


@pytest.mark.parametrize("make", [torch.optim.Rprop, partial(torch.optim.RMSprop, **HEAVY)])
def test_complex_weights(make, x64):
    weight, grads = torch.ones(3, dtype=torch.complex128), GRADS["square"].view()[..., :2].copy()
    optimizer, grads = make([("w", weight)]), grads.view(complex)[..., 0]
    for count, grad in enumerate(grads):
        if count == BEFORE:
            start = weight.numpy().copy()
            tx, state = from_torch(optimizer.state_dict(), lambda weights: weights["w"])
        weight.grad = torch.tensor(grad)
        optimizer.step()
    assert_close(start + scan(tx, start, grads[BEFORE:], state)[0].sum(0), weight.numpy(), 1e-10, 0)


@pytest.mark.parametrize("name", ["Adam", "SGD", "Adadelta", "ASGD"])
def test_other_torch_optimizers_are_refused(name):
    with pytest.raises(ValueError, match="another optimizer's"):
        TorchRun(torch_class(name)).assert_resumes()


def keras_run(optimizer, excluded=(), frozen=(), **options):
    weights = {
        name: keras.Variable(noise(*SHAPES[name]), dtype="float64", name=name) for name in SHAPES
    }
    trained = [name for name in SHAPES if name not in frozen]
    optimizer.exclude_from_weight_decay(var_names=list(excluded))
    for count in range(BEFORE + AFTER):
        if count == BEFORE:
            start = {name: np.array(weight.numpy()) for name, weight in weights.items()}
            tx, state = from_keras(optimizer, to_params, **options)
        grads = [jnp.asarray(GRADS[name][count]) for name in trained]
        optimizer.apply(grads, [weights[name] for name in trained])
    expected = to_params({name: weight.numpy() for name, weight in weights.items()})
    assert_close(continued(tx, state, start), expected, rtol=0, atol=1e-10)
    return state


@pytest.mark.parametrize(
    "settings", [{}, HEAVY | {"clipnorm": 2.0}, HEAVY | {"global_clipnorm": 2.0}], ids=str
)
@pytest.mark.parametrize("special", [{}, {"excluded": ["bias"], "frozen": ["conv"]}], ids=str)
def test_keras(settings, special, keras64):
    keras_run(keras.optimizers.RMSprop(0.125, **settings), **special)


def test_a_keras_schedule_comes_along_or_is_replaced(keras64):
    rates = keras.optimizers.schedules.PiecewiseConstantDecay(
        [3, 7, 11], schedule(np.arange(0, 16, 4)).tolist()
    )
    states = [
        keras_run(keras.optimizers.RMSprop(rates, **HEAVY), learning_rate=rate)
        for rate in (None, schedule)
    ]
    chex.assert_trees_all_equal(*states)


@pytest.mark.parametrize(
    ("optimizer", "error", "message"),
    [
        (keras.optimizers.Adam, TypeError, "Adam"),
        (partial(keras.optimizers.RMSprop, use_ema=True), ValueError, "use_ema"),
    ],
)
def test_keras_refusals(optimizer, error, message, keras64):
    with pytest.raises(error, match=message):
        keras_run(optimizer())


def test_keras_needs_a_built_optimizer_and_no_constraints():
    optimizer = keras.optimizers.RMSprop()
    with pytest.raises(ValueError, match="not built"):
        from_keras(optimizer, to_params)
    weight = keras.Variable(np.ones(2), name="w")
    weight.constraint = keras.constraints.NonNeg()
    optimizer.build([weight])
    with pytest.raises(ValueError, match="'w' after each step"):
        from_keras(optimizer, to_params)
