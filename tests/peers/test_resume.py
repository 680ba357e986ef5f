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

from optax_rms import presets, rmsprop, rprop
from optax_rms.interop import convert_state, from_keras, from_torch, to_keras, to_torch

SHAPES = {"square": (3, 3), "conv": (2, 3, 2), "bias": (3,)}
BEFORE, AFTER = 6, 8
GRADS = {
    name: np.float64(noise(BEFORE + AFTER, *shape, seed=seed))
    for seed, (name, shape) in enumerate(SHAPES.items())
}
HEAVY = {"momentum": 0.9, "centered": True, "weight_decay": 0.1}
tensor = partial(torch.tensor, device="cuda" if torch.cuda.is_available() else "cpu")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")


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
            name: tensor(noise(*shape), dtype=dtype, requires_grad=name not in frozen)
            for name, shape in SHAPES.items()
        }
        self.optimizer = make(list(self.weights.items()))
        factor = (lambda count: schedule(count) / schedule(0)) if scheduled else (lambda _: 1)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, factor)

    def train(self, steps):
        for _ in range(steps):
            for name, weight in self.weights.items():
                grad = tensor(GRADS[name][self.scheduler.last_epoch], dtype=weight.dtype)
                weight.grad = grad if weight.requires_grad else None
            self.optimizer.step()
            self.scheduler.step()
        return {name: w.double().numpy(force=True).copy() for name, w in self.weights.items()}

    def assert_resumes(self, through=lambda optimizer: optimizer.state_dict(), **options):
        weights = self.train(BEFORE)
        tx, state = from_torch(through(self.optimizer), to_params, **options)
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


def through_a_file(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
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
        (partial(keras.optimizers.RMSprop, use_ema=True), ValueError, "use_ema = False"),
        (type("RMSprop", (keras.optimizers.RMSprop,), {}), TypeError, "Keras 3's own"),
        (partial(keras.optimizers.RMSprop, 0.0), ValueError, "rate is 0.*learning_rate="),
    ],
)
def test_keras_refusals(optimizer, error, message, keras64):
    with pytest.raises(error, match=message):
        keras_run(optimizer())


def test_keras_needs_a_built_optimizer_and_no_constraints():
    optimizer = keras.optimizers.RMSprop()
    with pytest.raises(ValueError, match=r"not built\. Build it first"):
        from_keras(optimizer, to_params)
    weight = keras.Variable(np.ones(2), name="w")
    weight.constraint = keras.constraints.NonNeg()
    optimizer.build([weight])
    with pytest.raises(ValueError, match="'w' after each step"):
        from_keras(optimizer, to_params)
    optimizer = keras.optimizers.RMSprop()
    optimizer.build([])
    with pytest.raises(ValueError, match="has no trainable variables"):
        from_keras(optimizer, to_params)


def test_a_keras_rate_that_is_a_function_of_no_arguments(keras64):
    keras_run(keras.optimizers.RMSprop(lambda: 0.125, **HEAVY))


def keras_weights(values):
    return [keras.Variable(values[name], dtype="float64", name=name) for name in SHAPES]


def keras_steps(optimizer, weights, counts):
    for count in counts:
        optimizer.apply([jnp.asarray(GRADS[w.name][count]) for w in weights], weights)
    return {weight.name: np.array(weight.numpy()) for weight in weights}


START = {name: np.float64(noise(*shape)) for name, shape in SHAPES.items()}


def test_a_keras_variable_that_was_frozen_later(keras64):
    optimizer, weights = keras.optimizers.RMSprop(**HEAVY), keras_weights(START)
    start = keras_steps(optimizer, weights, range(BEFORE))
    weights[1].trainable = False
    actual = continued(*from_keras(optimizer, to_params), start)
    expected = start | keras_steps(optimizer, weights[::2], range(BEFORE, BEFORE + AFTER))
    assert_close(actual, to_params(expected), rtol=0, atol=1e-10)


def from_params(params):
    conv = np.reshape(params["conv"], (2, 2, 3)).transpose(1, 2, 0)
    return {"square": params["dense"][0].T, "conv": conv, "bias": params["dense"][1]}


def in_jax(tx, state, weights, counts):
    params, grads = to_params(weights), jax.vmap(to_params)(GRADS)
    updates, state = scan(tx, params, jax.tree.map(lambda g: g[counts], grads), state)
    return from_params(
        jax.tree.map(lambda p, u: p + np.sum(np.asarray(u), 0), params, updates)
    ), state


@pytest.mark.parametrize("settings", [{}, HEAVY | {"global_clipnorm": 2.0}], ids=str)
def test_keras_to_jax_and_back(settings, keras64):
    def make():
        rates = keras.optimizers.schedules.PiecewiseConstantDecay([3, 7, 11], [0.25, 0.125, 1, 0.5])
        return keras.optimizers.RMSprop(rates, **settings)

    expected = keras_steps(make(), keras_weights(START), range(14))
    first, last = make(), make()
    weights = keras_steps(first, keras_weights(START), range(5))
    weights, state = in_jax(*from_keras(first, to_params), weights, slice(5, 10))
    last.build(variables := keras_weights(weights))
    to_keras(state, to_params, last)
    assert_close(keras_steps(last, variables, range(10, 14)), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("RMSprop", HEAVY),
        ("Rprop", {"maximize": True}),
        ("RMSpropTF", HEAVY),
        ("RMSpropTF", {"momentum": 0.9, "lr_in_momentum": False}),
        ("RMSpropTFLike", HEAVY),
        pytest.param("RMSprop", {"capturable": True}, marks=needs_gpu),
        pytest.param("Rprop", {"capturable": True}, marks=needs_gpu),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_fresh", [False, True])
def test_pytorch_to_jax_and_back(name, settings, is_fresh, x64):
    def make(named):
        return torch_class(name)(
            [{"params": named[2:]}, {"params": named[:2], "lr": 0.1}], **settings
        )

    def casting(weights):  # which must not reach the state in either direction
        return optax.tree.cast(to_params(weights), np.float16) if is_fresh else to_params(weights)

    expected, run = TorchRun(make).train(14), TorchRun(make)
    weights = run.train(5)
    weights, state = in_jax(*from_torch(run.optimizer, to_params), weights, slice(5, 10))
    run = TorchRun(make) if is_fresh else run
    for key, weight in run.weights.items():
        weight.data = tensor(weights[key])
    to_torch(state, casting, run.optimizer)
    run.optimizer.load_state_dict(through_a_file(run.optimizer))
    run.scheduler.last_epoch = 10
    assert_close(run.train(4), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("make", [torch.optim.Rprop, partial(torch.optim.RMSprop, **HEAVY)])
def test_complex_buffers_come_back(make, x64):
    weight = torch.ones(3, dtype=torch.complex128)
    first, last = make([("w", weight)]), make([("w", weight)])
    weight.grad = torch.tensor([1 - 2j, 3j, -4.0], dtype=weight.dtype)
    first.step()
    to_torch(from_torch(first, dict)[1], dict, last)
    for key in first.state[weight].keys() - {"step", "prev"}:
        assert_close(last.state[weight][key].numpy(), first.state[weight][key].numpy(), 1e-12, 0)


@pytest.mark.parametrize(
    ("tx", "settings", "message"),
    [
        (rmsprop(0.1, momentum=0.9), {"momentum": 0.9}, "lr_in_momentum=False"),
        (presets.torch_rmsprop(), {"centered": True}, r"keeps \['mean', 'mean_square'\]"),
        (presets.torch_rmsprop(momentum=0.9), {}, "state has .*momentum"),
        (rprop(0.1), {}, "state has .*step_size"),
        (rprop(0.1, variant="rprop+"), {}, "takes moves back"),
        (rmsprop(0.1, bias_correction=True), {}, "bias_correction"),
        (optax.masked(rmsprop(0.1), {"dense": True, "conv": False}), {}, "For 'conv'"),
    ],
)
def test_an_export_that_does_not_fit_changes_nothing(tx, settings, message):
    run = TorchRun(partial(torch.optim.RMSprop, **settings))
    run.train(2)
    before = through_a_file(run.optimizer)["state"]
    with pytest.raises(ValueError, match=message):
        to_torch(tx.init(to_params(START)), to_params, run.optimizer)
    torch.testing.assert_close(run.optimizer.state_dict()["state"], before, rtol=0, atol=0)


def test_keras_refuses_a_state_that_does_not_fit():
    optimizer = keras.optimizers.RMSprop(keras.optimizers.schedules.CosineDecay(0.1, 9))
    optimizer.build([keras.Variable(np.ones(2), name="w")])
    for tx, message in {rmsprop(0.1): "no step count", rprop(0.1): "state has .*sign"}.items():
        with pytest.raises(ValueError, match=message):
            to_keras(tx.update(np.ones(2), tx.init(np.ones(2)))[1], lambda w: w["w"], optimizer)
    assert not optimizer.variables[-1].numpy().any()


@pytest.mark.parametrize("kind", ["OneCycleLR", "CyclicLR"])
def test_a_cycling_momentum(kind, x64):
    def make():
        run = TorchRun(partial(torch.optim.RMSprop, momentum=0.9))
        options = (
            {"total_steps": 20} if kind == "OneCycleLR" else {"base_lr": 0.01, "step_size_up": 4}
        )
        run.scheduler = getattr(torch.optim.lr_scheduler, kind)(
            run.optimizer, max_lr=0.1, **options
        )
        return run

    rehearsal, values = make(), []
    for _ in range(BEFORE + AFTER):
        values.append([rehearsal.optimizer.param_groups[0][key] for key in ("lr", "momentum")])
        rehearsal.train(1)
    rates, momenta = jnp.array(values).T
    with pytest.raises(ValueError, match="Pass momentum="):
        make().assert_resumes(learning_rate=lambda t: rates[t])
    make().assert_resumes(learning_rate=lambda t: rates[t], momentum=lambda t: momenta[t])


def test_a_subclass_counts_only_if_it_keeps_the_step(x64):
    class Renamed(torch.optim.RMSprop):
        pass

    class Logging(torch.optim.RMSprop):
        def step(self, closure=None):
            return super().step(closure)

    TorchRun(Renamed).assert_resumes(lambda optimizer: optimizer)
    with pytest.raises(ValueError, match=r"Logging, whose step.*rule="):
        TorchRun(Logging).assert_resumes(lambda optimizer: optimizer)
    TorchRun(Logging).assert_resumes(lambda optimizer: optimizer, rule=presets.torch_rmsprop)


def test_imported_groups_become_the_user_s_own_optimizer(x64):
    def make(named):
        groups = [{"params": named[:2], "weight_decay": 0.1}, {"params": named[2:]}]
        return torch.optim.RMSprop(groups, lr=0.125, momentum=0.9)

    run = TorchRun(make)
    weights = run.train(BEFORE)
    tx = optax.inject_hyperparams(presets.torch_rmsprop)(
        0.125,
        momentum=0.9,
        weight_decay=0.1,
        weight_decay_mask={"dense": (True, False), "conv": True},
    )
    state = convert_state(from_torch(run.optimizer, to_params)[1], tx.init(to_params(weights)))
    assert_close(continued(tx, state, weights), to_params(run.train(AFTER)), rtol=0, atol=1e-10)


def test_groups_in_the_state_of_flax_nnx():
    from flax import nnx

    theirs, ours = torch.nn.Linear(3, 3), nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    optimizer = torch.optim.RMSprop(
        [{"params": [theirs.bias], "lr": 1}, {"params": [theirs.weight]}]
    )

    def to_state(weights):
        state = nnx.state(nnx.clone(ours))
        nnx.replace_by_pure_dict(state, {"kernel": weights["weight"].T, "bias": weights["bias"]})
        return state

    theirs(torch.ones(3)).sum().backward()
    optimizer.step()
    tx, state = from_torch(optimizer, to_state, names=theirs)
    grads = jax.tree.map(jnp.ones_like, nnx.state(ours))
    updates, _ = tx.update(grads, state, nnx.state(ours))
    assert_close(jax.tree.leaves(updates), [np.full(3, -7.0888), np.full((3, 3), -0.070888)], 1e-4)
