"""What an error advises leads to the original's steps."""

import json
import re
from functools import partial

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import torch
from frameworks import torch_class
from support import assert_close, noise, refused, scan

import optax_rms
from optax_rms import kronecker_rprop, matrix_rprop, presets, rmsprop, rprop, step_sizes
from optax_rms.interop import (
    config_of,
    convert_state,
    from_config,
    from_keras,
    from_torch,
    to_keras,
    to_torch,
)

START, GRADS = noise(3), noise(24, 3, seed=1)
HALVING = keras.optimizers.schedules.ExponentialDecay(0.1, 4, 0.5)


def only(weights):
    return weights["w"]


def keras_steps(optimizer, start, grads):
    weight = keras.Variable(np.array(start), name="w")
    if optimizer.built:
        (weight,) = optimizer._trainable_variables
        weight.assign(start)
    for grad in grads:
        optimizer.apply([jnp.asarray(grad)], [weight])
    return np.array(weight.numpy())


def built(optimizer):
    optimizer.build([keras.Variable(START, name="w")])
    return optimizer


def our_steps(tx, start, grads, state=None):
    updates, state = scan(tx, start, grads, state)
    return start + updates.sum(0), state


def test_accumulation_from_keras_and_back():
    make, k = (
        partial(keras.optimizers.RMSprop, HALVING, momentum=0.9, gradient_accumulation_steps=4),
        4,
    )
    with pytest.raises(ValueError, match=r"s\(k \* t \+ k - 1\)"):
        presets.keras_rmsprop(**make().get_config())
    weights = keras_steps(first := make(), START, GRADS[:8])
    with pytest.raises(ValueError, match="step=n"):
        from_keras(first, only)
    n, first.gradient_accumulation_steps = int(first.iterations), None
    tx = optax.MultiSteps(presets.keras_rmsprop(lambda t: HALVING(k * t + k - 1), momentum=0.9), k)
    state = convert_state(from_keras(first, only)[1], tx.init(START), step=n)
    with pytest.raises(ValueError, match="of 3 micro-batches pending"):
        to_keras(our_steps(tx, weights, GRADS[8:11], state)[1], only, built(make()))
    weights, state = our_steps(tx, weights, GRADS[8:16], state)
    to_keras(state, only, last := built(make()))
    assert_close(keras_steps(last, weights, GRADS[16:]), keras_steps(make(), START, GRADS))


def test_averaging_and_loss_scaling_from_keras():
    make = partial(keras.optimizers.RMSprop, 0.1, epsilon=0.1, use_ema=True, loss_scale_factor=8.0)
    weights = keras_steps(first := make(), START, GRADS[:8])
    for name, off in {"use_ema": False, "loss_scale_factor": None}.items():
        with pytest.raises(ValueError, match=f"Set optimizer.{name} = {off}"):
            from_keras(first, only)
        setattr(first, name, off)
    tx, state = from_keras(first, only)
    actual, _ = our_steps(optax.chain(optax.scale(1 / 8), tx), weights, GRADS[8:], ((), state))
    assert_close(actual, keras_steps(make(), START, GRADS))


def test_keras_s_average_never_wipes_the_weights():
    _, state = our_steps(presets.keras_rmsprop(lambda _: 0.1), START, GRADS)
    with pytest.raises(ValueError, match="without use_ema"):
        to_keras(state, only, built(keras.optimizers.RMSprop(0.1, use_ema=True)))


def test_a_keras_schedule_needs_a_step():
    weights, state = our_steps(presets.keras_rmsprop(0.1), START, GRADS[:8])
    with pytest.raises(ValueError, match="as step="):
        to_keras(state, only, optimizer := built(keras.optimizers.RMSprop(HALVING)))
    tx = presets.keras_rmsprop(HALVING)
    to_keras(state := convert_state(state, tx.init(START), step=8), only, optimizer)
    assert_close(
        keras_steps(optimizer, weights, GRADS[8:]), our_steps(tx, weights, GRADS[8:], state)[0]
    )


class Bare(keras.optimizers.schedules.LearningRateSchedule):
    """It has no `get_config`."""

    def __call__(self, step):
        return 0.1 / (1 + keras.ops.cast(step, "float32"))


@pytest.mark.parametrize(("rate", "again"), [(Bare(), {"learning_rate": Bare()}), (HALVING, {})])
def test_a_keras_run_restarts_from_its_config(rate, again):
    optimizer = keras.optimizers.RMSprop(rate, weight_decay=0.1, clipnorm=1.0)
    weights = keras_steps(optimizer, START, GRADS[:8])
    tx, state = from_keras(optimizer, only)
    tx = from_config(json.loads(json.dumps(config_of(tx))), **again)
    assert_close(
        our_steps(tx, weights, GRADS[8:], state)[0], keras_steps(optimizer, weights, GRADS[8:])
    )


def test_a_wrapper_s_error_names_an_attribute_that_it_has():
    inner = keras.optimizers.RMSprop()
    several = keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(inner))
    for wrapper in (keras.optimizers.LossScaleOptimizer(inner), built(several)):
        with pytest.raises(TypeError, match="Pass the RMSprop in") as error:
            from_keras(wrapper, only)
        assert hasattr(wrapper, str(error.value).split(".")[-2])


def torch_steps(optimizer, start, grads):
    (weight,) = optimizer.param_groups[0]["params"]
    weight.data = torch.tensor(np.array(start))
    for grad in grads:
        weight.grad = torch.tensor(grad)
        optimizer.step()
    return weight.detach().numpy().copy()


def torch_optimizer(name="RMSprop", **options):
    return torch_class(name)([("w", torch.zeros(3, requires_grad=True))], **options)


def test_timm_s_corrected_decay():
    options = {"weight_decay": 0.5, "decoupled_decay": True, "corrected_weight_decay": True}
    theirs = torch_optimizer("RMSpropTF", lr=0.2, **options)
    theirs.param_groups[0]["lr"] = 0.1
    ours = optax.chain(
        presets.timm_rmsprop(0.1), optax.add_decayed_weights(lambda t: -0.5 * 0.1**2 / 0.2)
    )
    assert_close(our_steps(ours, START, GRADS)[0], torch_steps(theirs, START, GRADS), atol=1e-6)


@pytest.mark.parametrize("decoupled", [False, True])
def test_timm_s_caution(decoupled):
    options = {"lr": 0.1, "momentum": 0.9}
    tx, w = presets.timm_rmsprop(weight_decay=0.0 if decoupled else 0.5, **options), START
    state = tx.init(w)
    for g in GRADS:
        u, state = tx.update(g, state, w)
        m = u * (g if decoupled else g + 0.5 * w) < 0
        w = w + u * m / max(m.mean(), 1e-3) - decoupled * 0.1 * 0.5 * w
    options |= {"caution": True, "weight_decay": 0.5, "decoupled_decay": decoupled}
    assert_close(w, torch_steps(torch_optimizer("RMSpropTF", **options), START, GRADS), atol=1e-5)


@pytest.mark.parametrize("hook", ["register_step_pre_hook", "register_step_post_hook"])
def test_a_hook_is_refused_until_the_rule_is_named(hook):
    optimizer = torch_optimizer()
    getattr(optimizer, hook)(lambda *_: None)
    weights = torch_steps(optimizer, START, GRADS[:8])
    with pytest.raises(ValueError, match="pass rule="):
        from_torch(optimizer, only)
    tx, state = from_torch(optimizer, only, rule="torch_rmsprop")
    assert_close(
        our_steps(tx, weights, GRADS[8:], state)[0], torch_steps(optimizer, weights, GRADS[8:])
    )


def export_at_random(seed):
    """Whether the export was right or refused, and whether it had every reason to be accepted."""
    rng = np.random.default_rng(seed)
    target = rng.choice(["RMSprop", "RMSpropTF", "Keras"])
    is_inside, their_rate = rng.random() < 0.6, rng.choice([0.125, 0.125, 12.5])
    spelling = rng.choice(["number", "schedule", "injected", "lowered", "later stage"])
    k, micro_batches = rng.choice([1, 1, 2]), rng.choice([8, 8, 7])
    options = {"decay": 0.9, "eps": 1e-3, "momentum": 0.9, "eps_in_sqrt": target != "RMSprop"}
    make = partial(rmsprop, lr_in_momentum=is_inside, **options)
    rule = {
        "number": lambda: make(0.125),
        "schedule": lambda: make(optax.constant_schedule(0.125)),
        "later stage": lambda: optax.chain(make(None), optax.scale(-0.125)),
    }.get(
        spelling, lambda: optax.inject_hyperparams(make)(12.5 if spelling == "lowered" else 0.125)
    )()
    tx = optax.chain(optax.clip(99.0), rule) if rng.random() < 0.5 else rule
    tx = optax.MultiSteps(tx, int(k)) if k > 1 else tx
    state = tx.init(START)
    if spelling == "lowered":
        state = optax.tree.set(state, learning_rate=jnp.float32(0.125))
    weights, state = our_steps(tx, START, GRADS[:micro_batches], state)
    their_rate = (
        float(their_rate) if spelling in ("injected", "lowered") else 0.125
    )  # or none can tell
    is_ordinary = (
        is_inside == (target != "RMSprop")
        and their_rate == 0.125
        and not micro_batches % k
        and not (spelling == "later stage" and is_inside)
    )
    try:
        if target == "Keras":
            theirs = built(keras.optimizers.RMSprop(their_rate, 0.9, 0.9, 1e-3))
            to_keras(state, only, theirs)
        else:
            theirs = torch_optimizer(target, lr=their_rate, alpha=0.9, eps=1e-3, momentum=0.9)
            to_torch(state, only, theirs)
    except ValueError:
        return "refused", is_ordinary
    actual = (keras_steps if target == "Keras" else torch_steps)(theirs, weights, GRADS[20:])
    expected, _ = our_steps(tx, weights, np.repeat(GRADS[20:], k, axis=0), state)
    return "right" if np.allclose(actual, expected, atol=1e-4) else "wrong", is_ordinary


def test_an_export_takes_the_next_steps_or_is_refused():
    outcomes = [export_at_random(seed) for seed in range(80)]
    print(f"{outcomes.count(('refused', False))} of {len(outcomes)} exports were refused")
    assert set(outcomes) == {("right", True), ("refused", False)}


def test_momentum_in_other_units_is_converted_first():
    ours = rmsprop(0.1, 0.99, eps_in_sqrt=False, momentum=0.9)
    weights, state = our_steps(ours, START, GRADS[:8])
    with pytest.raises(ValueError, match="as learning_rate="):
        to_torch(state, only, theirs := torch_optimizer(lr=0.1, momentum=0.9))
    like = presets.torch_rmsprop(0.1, momentum=0.9).init(START)
    to_torch(convert_state(state, like, learning_rate=0.1), only, theirs)
    assert_close(
        torch_steps(theirs, weights, GRADS[8:]), our_steps(ours, START, GRADS)[0], atol=1e-4
    )


@pytest.mark.parametrize("make", [partial(rprop, variant="rprop+"), matrix_rprop, kronecker_rprop])
def test_another_rprop_is_converted_first(make):
    weights, state = our_steps(make(0.1), START, GRADS[:8])
    with refused("first") as error:
        to_torch(state, only, theirs := torch_optimizer("Rprop"))
    call = re.search(r"call (.*) first", str(error.value))[1].replace("...", "0.1")
    names = {"convert_state": convert_state, "optax_rms": optax_rms, "params": START}
    to_torch(plain := eval(call, names | {"state": state}), only, theirs)
    assert_close(step_sizes(plain), step_sizes(state))
    assert_close(
        torch_steps(theirs, weights, GRADS[8:]), our_steps(rprop(0.1), weights, GRADS[8:], plain)[0]
    )


def test_an_export_is_mended_one_error_at_a_time():
    rule = optax.inject_hyperparams(presets.timm_rmsprop)(0.1, momentum=0.9)
    weights, state = our_steps(optax.chain(rule, optax.ema(0.0)), START, GRADS[:8])
    theirs = torch_optimizer("RMSpropTF", lr=0.1, momentum=0.9)
    for words, arguments in [
        ("the live optimizer", (state, only, theirs.state_dict())),
        (r"pass only `state\[0\]`", (state, only, theirs)),
        ("Pass the to_params and the optimizer", (state[0], dict, theirs)),
        ("with the rule, centered and momentum", (state[0], only, torch_optimizer("RMSpropTF"))),
        ("that of state", (state[0], only, torch_optimizer("RMSpropTF", momentum=0.9))),
    ]:
        with refused(words):
            to_torch(*arguments)
    to_torch(state[0], only, theirs)
    assert_close(
        torch_steps(theirs, weights, GRADS[8:]), our_steps(rule, START, GRADS)[0], atol=1e-5
    )


def test_step_counts_are_made_to_agree():
    tx = optax.chain(optax.scale_by_schedule(lambda _: 1.0), presets.keras_rmsprop(HALVING))
    weights, state = our_steps(tx, START, GRADS[:8])
    state = state[0]._replace(count=jnp.int32(3)), state[1]
    with refused(r"convert_state\(state, state, step="):
        to_keras(state, only, theirs := built(keras.optimizers.RMSprop(HALVING)))
    to_keras(convert_state(state, state, step=8), only, theirs)
    assert_close(keras_steps(theirs, weights, GRADS[8:]), our_steps(tx, START, GRADS)[0])


def test_a_frozen_tensor_s_gradient_is_cleared_or_it_is_trained():
    for is_trained in (False, True):
        weights = torch_steps(theirs := torch_optimizer(), START, GRADS[:8])
        (weight,) = theirs.param_groups[0]["params"]
        theirs.add_param_group({"params": [("other", torch.zeros(3, requires_grad=True))]})
        weight.requires_grad_(False)
        with refused(r"optimizer\.zero_grad\(\) first.*requires_grad_\(True\)"):
            from_torch(theirs, dict)
        weight.requires_grad_(True) if is_trained else theirs.zero_grad()
        tx, state = from_torch(theirs, dict)
        updates, _ = tx.update({"w": GRADS[8], "other": GRADS[9]}, state)
        expected = torch_steps(theirs, weights, GRADS[8:9]) if is_trained else weights
        assert_close(weights + updates["w"], expected)


def test_a_run_that_has_not_begun_starts_with_the_preset():
    with refused(r"optax_rms\.presets\.torch_rmsprop"):
        from_torch(theirs := torch_optimizer(), only)
    actual, _ = our_steps(presets.torch_rmsprop(), START, GRADS)
    assert_close(actual, torch_steps(theirs, START, GRADS))


def test_a_keras_subclass_is_copied_into_keras_s_own():
    class Mine(keras.optimizers.RMSprop):
        pass

    weights = keras_steps(mine := Mine(0.1, momentum=0.9), START, GRADS[:8])
    with refused("with set_weights"):
        from_keras(mine, only)
    own = built(keras.optimizers.RMSprop(momentum=0.9))
    own.set_weights([variable.numpy() for variable in mine.variables])
    tx, state = from_keras(own, only)
    assert_close(
        our_steps(tx, weights, GRADS[8:], state)[0], keras_steps(mine, weights, GRADS[8:]), 1e-4
    )


class Untraceable(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.1 if int(step) < 12 else 0.05


@pytest.mark.parametrize("rate", [0.0, Untraceable()])
def test_a_keras_rate_that_cannot_come_along_is_passed(rate):
    weights = keras_steps(theirs := keras.optimizers.RMSprop(rate), START, GRADS[:8])
    with refused("learning_rate="):
        from_keras(theirs, only)
    tx, state = from_keras(theirs, only, learning_rate=lambda t: jnp.where(t < 12, 0.1, 0.05))
    keras_steps(theirs := keras.optimizers.RMSprop(Untraceable()), START, GRADS[:8])
    assert_close(
        our_steps(tx, weights, GRADS[8:], state)[0], keras_steps(theirs, weights, GRADS[8:])
    )


def test_a_keras_constraint_becomes_a_projection():
    weight, theirs = keras.Variable(START, name="w"), keras.optimizers.RMSprop(0.1)
    weight.constraint = keras.constraints.NonNeg()
    theirs.apply([jnp.asarray(GRADS[0])], [weight])
    with refused("Remove that, and do the same after optax.apply_updates"):
        from_keras(theirs, only)
    constraint, weight.constraint, w = weight.constraint, None, np.array(weight.numpy())
    tx, state = from_keras(theirs, only)
    weight.constraint, start = constraint, w
    for grad in GRADS[1:]:
        update, state = tx.update(grad, state)
        w = optax.projections.projection_non_negative(optax.apply_updates(w, update))
    assert_close(w, keras_steps(theirs, start, GRADS[1:]), atol=1e-6)


def test_a_sorted_copy_of_a_live_model_is_matched_by_value():
    model = torch.nn.ParameterDict({"z": torch.ones(3), "a": torch.zeros(3)})
    optimizer = torch.optim.RMSprop([model["z"], model["a"]], alpha=0.0)
    (model["z"].sum() + 2 * model["a"].sum()).backward()
    optimizer.step()
    names = jax.tree.map(lambda w: w.numpy().copy(), dict(model.state_dict()))
    squares = from_torch(optimizer, dict, names=names)[1][0].nu
    assert (squares["z"][0], squares["a"][0]) == (1, 4)


def test_two_towers_that_share_a_layer_s_name():
    towers = [keras.Variable(noise(3, seed=seed), name="w") for seed in (4, 5)]
    optimizer = keras.optimizers.RMSprop(0.1)
    optimizer.apply(list(jnp.asarray(GRADS[:2])), towers)
    with pytest.raises(ValueError, match="w#2"):
        from_keras(optimizer, only)

    def to_params(weights):
        return [weights["w"], weights["w#2"]]

    tx, state = from_keras(optimizer, to_params)
    before, (updates, state) = (
        [np.array(w.numpy()) for w in towers],
        tx.update(list(GRADS[2:4]), state),
    )
    optimizer.apply(list(jnp.asarray(GRADS[2:4])), towers)
    assert_close(optax.apply_updates(before, updates), [w.numpy() for w in towers])
    (other := keras.optimizers.RMSprop(0.1)).build(towers)
    to_keras(state, to_params, other)
    assert_close(*([v.numpy() for v in x.variables[2:]] for x in (other, optimizer)))
