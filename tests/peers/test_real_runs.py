"""Runs of Stable-Baselines3, timm, Lightning and Keras, saved as their users save them."""

import io
import warnings
import zipfile

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import torch
from frameworks import timm, torch_class
from support import assert_close, noise

from optax_rms.interop import from_keras, from_torch


def arrays(model):
    return {name: w.detach().numpy().copy() for name, w in model.named_parameters()}


def next_step(model, optimizer, tx, state, scale=1.0):
    """Our updates and the original's, for the same random gradients."""
    before = arrays(model)
    grads = {k: scale * noise(*w.shape).astype(w.dtype) for k, w in before.items()}
    for name, weight in model.named_parameters():
        weight.grad = torch.tensor(grads[name]) if weight.requires_grad else None
    optimizer.step()
    return tx.update(grads, state, before)[0], {k: w - before[k] for k, w in arrays(model).items()}


def parameters_of(model):
    return lambda weights: {name: weights[name] for name, _ in model.named_parameters()}


SETTINGS = ("lr", "alpha", "eps", "weight_decay", "momentum", "centered")


@pytest.mark.parametrize("rule", ["torch_rmsprop", "sb3_rmsprop"])
def test_a2c_after_10000_steps(rule, tmp_path):
    from stable_baselines3 import A2C

    like_tf = {"optimizer_class": torch_class("RMSpropTFLike"), "optimizer_kwargs": {"eps": 1e-5}}
    options = like_tf if "sb3" in rule else {}
    agent = A2C("MlpPolicy", "CartPole-v1", policy_kwargs=options, seed=0, device="cpu")
    agent.learn(10_000).save(tmp_path / "agent.zip")
    with zipfile.ZipFile(tmp_path / "agent.zip") as archive:
        saved, weights = (
            torch.load(io.BytesIO(archive.read(name)))
            for name in ("policy.optimizer.pth", "policy.pth")
        )
    policy = agent.policy
    if "sb3" in rule:
        with pytest.raises(ValueError, match='rule="sb3_rmsprop"'):
            from_torch(saved, dict, names=weights)
        wrong = from_torch(saved, dict, names=weights, rule="torch_rmsprop")
    else:
        group = {k: v for k, v in saved["param_groups"][0].items() if k in ("params", *SETTINGS)}
        wrong = from_torch(
            saved | {"param_groups": [group]}, dict, names=weights, rule="sb3_rmsprop"
        )
    moved = [
        from_torch(saved, dict, names=weights, rule=rule if "sb3" in rule else None),
        from_torch(policy.optimizer, dict, names=policy),
    ]
    policy.double().optimizer.load_state_dict(saved)  # so that small steps can be measured
    grads = {k: 1e-4 * noise(*w.shape) for k, w in arrays(policy).items()}
    _, expected = next_step(policy, policy.optimizer, *wrong, scale=1e-4)
    for tx, state in moved:
        assert_close(tx.update(grads, state)[0], expected, rtol=1e-5, atol=1e-12)
    ratios = jax.tree.map(
        lambda a, b: np.abs(np.log(a / b)).max(), wrong[0].update(grads, wrong[1])[0], expected
    )
    assert max(ratios.values()) > np.log(3)


def test_a_timm_recipe_with_layer_decay_and_warm_up(tmp_path, x64):
    model = timm().models.VisionTransformer(8, 4, num_classes=3, embed_dim=8, depth=2, num_heads=2)
    optimizer = timm().optim.create_optimizer_v2(
        model.double(), "rmsproptf", lr=0.01, weight_decay=0.05, momentum=0.9, layer_decay=0.5
    )
    scheduler = timm().scheduler.StepLRScheduler(optimizer, 99, warmup_t=10, warmup_lr_init=1e-3)
    for count in range(1, 5):
        model(torch.tensor(noise(2, 3, 8, 8, seed=count)).double()).square().sum().backward()
        optimizer.step()
        scheduler.step(count)
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    saved, options = torch.load(tmp_path / "optimizer.pt"), {}
    options["learning_rate"] = lambda count: 1e-3 + 9e-4 * jnp.asarray(count, float)
    with pytest.raises(ValueError, match="optimizer's own order"):
        from_torch(saved, dict, names=model, **options)

    name_of = {weight: name for name, weight in model.named_parameters()}
    in_order = [name_of[weight] for group in optimizer.param_groups for weight in group["params"]]
    tx, state = from_torch(saved, dict, names=in_order, **options)
    _, live = from_torch(optimizer, parameters_of(model), names=model, **options)
    assert_close(live, state, rtol=0, atol=0)
    assert len({group["lr"] for group in optimizer.param_groups}) == 4
    for count in range(5, 8):
        before = arrays(model)
        actual, expected = next_step(model, optimizer, tx, state)
        assert_close(actual, expected, rtol=0, atol=1e-12)
        state = tx.update(
            {k: np.float64(noise(*w.shape)) for k, w in before.items()}, state, before
        )[1]
        scheduler.step(count)


def test_a_lightning_checkpoint_with_batch_norm(tmp_path, x64):
    with warnings.catch_warnings(action="ignore"):  # Lightning's advice on workers and loggers
        import lightning

        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                nn = torch.nn
                self.net = nn.Sequential(
                    nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)
                ).double()

            def training_step(self, batch):
                return (self.net(batch) - batch).square().mean()

            def configure_optimizers(self):
                return torch.optim.RMSprop(self.parameters(), momentum=0.9)

        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer, model = lightning.Trainer(max_epochs=1, accelerator="cpu", **options), Net()
        trainer.fit(model, torch.utils.data.DataLoader(np.float64(noise(16, 3)), batch_size=4))
        trainer.save_checkpoint(tmp_path / "last.ckpt")
    tx, state = from_torch(torch.load(tmp_path / "last.ckpt"), parameters_of(model))
    assert_close(*next_step(model, trainer.optimizers[0], tx, state), rtol=0, atol=1e-12)


def keras_model():
    layers = [keras.layers.Dense(3, name="a"), keras.layers.BatchNormalization(name="b")]
    model = keras.Sequential([keras.Input((3,)), *layers], name="net")
    rate = keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
    model.compile(keras.optimizers.RMSprop(rate, momentum=0.9, centered=True), "mse")
    return model


@pytest.mark.parametrize("name", ["net.keras", "net.weights.h5"])
def test_keras_files(name, tmp_path):
    model = keras_model()
    model.fit(noise(16, 3), noise(16, 3, seed=1), batch_size=4, verbose=0)
    if name.endswith("keras"):
        model.save(tmp_path / name)
        loaded = keras.saving.load_model(tmp_path / name)
    else:
        model.save_weights(tmp_path / name)
        loaded = keras_model()
        with pytest.warns(UserWarning, match="Skipping variable loading"):
            loaded.load_weights(tmp_path / name)
        with pytest.raises(ValueError, match="Build it first"):
            from_keras(loaded.optimizer, dict)
        loaded.optimizer.build(loaded.trainable_variables)
        loaded.load_weights(tmp_path / name)

    tx, state = from_keras(loaded.optimizer, lambda w: [w[v.path] for v in loaded.variables[:6]])
    before = [np.array(variable.numpy()) for variable in model.variables[:6]]
    grads = [noise(*weight.shape) for weight in before]
    model.optimizer.apply(grads[:4], model.trainable_variables)
    actual = optax.apply_updates(before, tx.update(grads, state, before)[0])
    assert_close(actual, [variable.numpy() for variable in model.variables[:6]], atol=1e-6)
