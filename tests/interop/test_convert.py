import re
from functools import partial
from itertools import permutations

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from support import (
    STORAGES,
    VARIANTS,
    assert_close,
    noise,
    quick,
    scan,
    tree,
    versioned,
)

import optax_rms
from optax_rms import read_state, rmsprop, rprop, write_state
from optax_rms.interop import convert_state

PARAMS, BEFORE, AFTER = tree(), tree(12, seed=2), tree(5, seed=4)
SCHEDULE = optax.linear_schedule(0.1, 0.01, 20)


def continuations(old, new, params=PARAMS, before=BEFORE):
    _, state = scan(old, params, before)
    converted = convert_state(state, like=new.init(params))
    chex.assert_trees_all_equal_shapes_and_dtypes(converted, new.init(params))
    return scan(new, params, AFTER, converted)[0], scan(old, params, AFTER, state)[0]


@pytest.mark.parametrize(
    "options", [{}, {"bias_correction": True}, {"centered": True, "momentum": 0.9}], ids=str
)
@pytest.mark.parametrize(
    "wrap",
    [
        lambda make: make(SCHEDULE),
        lambda make: optax.inject_hyperparams(make)(SCHEDULE),
        lambda make: optax.MultiSteps(optax.chain(optax.ema(0.5), make(0.1)), 5),
        lambda make: optax.masked(make(0.1), {"bias": False, "kernel": True}),
    ],
    ids=["schedule", "injected", "chain", "masked"],
)
@quick(
    "schedule-{'centered': True, 'momentum': 0.9}",
    "injected-{}",
    "masked-{'bias_correction': True}",
)
def test_from_optax_rmsprop(options, wrap):
    txs = [wrap(partial(module.rmsprop, **options)) for module in (optax, optax_rms)]
    assert_close(*continuations(*txs), rtol=1e-4)


def test_from_optax_in_bfloat16():
    params, before = optax.tree.cast((PARAMS, BEFORE), jnp.bfloat16)
    _, state = scan(optax.rmsprop(0.1, centered=True), params, before)
    tx = rmsprop(0.1, centered=True)
    with pytest.raises(AssertionError, match=r"bfloat16.*convert_state"):
        rmsprop(0.1).update(params, optax.rmsprop(0.1).init(params))
    updates, _ = scan(tx, params, AFTER, convert_state(state, tx.init(params)))
    expected = reference.rmsprop([*BEFORE["bias"], *AFTER["bias"]], 0.1, centered=True)[12:]
    assert_close(-updates["bias"], expected, rtol=0.02)


def test_a_variance_lost_to_cancellation_does_not_explode():
    cancelled = optax.ScaleByRStdDevState(mu=jnp.float32(5.3), nu=jnp.float32(5.3) ** 2)
    state = cancelled, optax.EmptyState(), optax.EmptyState()
    tx = rmsprop(1.0, eps=0, centered=True)
    assert abs(tx.update(5.3, convert_state(state, tx.init(0.0)))[0]) < 5000


def test_a_mean_square_that_overflowed_recovers():
    _, state = scan(optax.rmsprop(1.0), 0.0, jnp.array([1e30]))
    tx = rmsprop(1.0)
    updates, _ = scan(tx, 0.0, jnp.ones(1000), convert_state(state, tx.init(0.0)))
    assert updates[-1] == pytest.approx(-1)


@pytest.mark.parametrize(("storage", "rtol"), [("full", 1e-5), ("16bit", 0.006)])
def test_from_optax_rprop(storage, rtol):
    actual, _ = continuations(optax.rprop(0.1), rprop(0.1, storage=storage))
    expected, _ = reference.rprop([*BEFORE["bias"], *AFTER["bias"]], 0.1)
    assert_close(-actual["bias"], expected[12:], rtol=rtol)


@pytest.mark.parametrize(("old", "new"), list(permutations(STORAGES, 2)))
@quick("full-16bit", "16bit-full")
def test_between_rmsprop_storages(old, new):
    txs = [rmsprop(SCHEDULE, centered=True, momentum=0.5, storage=s) for s in (old, new)]
    assert_close(*continuations(*txs), rtol=0, atol=0.02 if "8bit" in (old, new) else 0.002)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("old", "new"), [("full", "16bit"), ("16bit", "full")])
@quick("full-16bit-irprop+", "16bit-full-irprop+")
def test_between_rprop_storages(variant, old, new):
    txs = [rprop(0.1, variant=variant, storage=storage) for storage in (old, new)]
    assert_close(*continuations(*txs), rtol=0.006)


def test_a_small_variance_survives_beside_a_large_mean():
    old, new = (rmsprop(1.0, centered=True, storage=storage) for storage in ("full", "8bit"))
    before = jax.tree.map(lambda p: 1000 + noise(200, *p.shape), PARAMS)
    assert_close(*continuations(old, new, before=before), rtol=0.2)


@pytest.mark.parametrize("storage", STORAGES)
@versioned
def test_the_same_layout_is_copied_exactly(storage):
    tx = rmsprop(0.1, momentum=0.9, storage=storage)
    _, state = scan(tx, PARAMS, BEFORE)
    copy = convert_state(jax.tree.map(np.asarray, state), tx.init(PARAMS))
    chex.assert_trees_all_equal(copy, state)
    jax.tree.map(lambda leaf: leaf.delete(), convert_state(state, copy))
    chex.assert_trees_all_equal(copy, state)


@pytest.mark.parametrize(
    "new",
    [
        rmsprop(0.1),
        rmsprop(0.1, momentum=0.9, storage="16bit", centered=True),
        rmsprop(0.1, momentum=0.9, centered=True),
        rmsprop(0.1, momentum=0.9, lr_in_momentum=False),
        rmsprop(0.1, momentum=0.9, bias_correction=True),
        rprop(0.1),
    ],
)
def test_nothing_is_dropped_or_invented(new):
    with pytest.raises(ValueError, match=r"Build like|Pass learning_rate="):
        convert_state(optax.rmsprop(0.1, momentum=0.9).init(PARAMS), new.init(PARAMS))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"b": np.ones(2)}, "no place for .*step_size of a.*step_size of b"),
        ({"a": np.ones(3)}, r"of a has shape \(2,\), but in like it has \(3,\)"),
        ({"a": np.ones(2), "head": np.ones(2)}, 'nothing for .* of head.*missing="init"'),
    ],
)
def test_other_parameters_are_refused(other, message):
    with pytest.raises(ValueError, match=message):
        convert_state(optax.rprop(0.1).init({"a": np.ones(2)}), rprop(0.1).init(other))


def moved(old, new, **options):
    return convert_state(scan(old, PARAMS, BEFORE)[1], new.init(PARAMS), **options)


def partition(first, second):
    return optax.partition({"x": first, "y": second}, {"bias": "x", "kernel": "y"})


heavy = partial(rmsprop, centered=True, momentum=0.9)
plain = partial(heavy, lr_in_momentum=False)  # its state does not depend on the rate
inject = optax.inject_hyperparams
SAME_STEPS = {
    "a rate becomes a schedule": (heavy(0.1), heavy(optax.constant_schedule(0.1))),
    "a rate is injected": (heavy(0.1), inject(heavy)(0.1)),
    "a schedule is injected": (heavy(SCHEDULE), inject(heavy)(SCHEDULE)),
    "clipping is added": (heavy(SCHEDULE), optax.chain(optax.clip(99.0), heavy(SCHEDULE))),
    "a guard is added": (rprop(0.1), optax.apply_if_finite(rprop(0.1), 3)),
    "groups are joined": (partition(heavy(SCHEDULE), heavy(SCHEDULE)), heavy(SCHEDULE)),
    "groups are made": (heavy(SCHEDULE), partition(heavy(SCHEDULE), heavy(SCHEDULE))),
    "bounds are added": (rprop(0.1), rprop(0.1, bounds=(-99, 99), retreat=True)),
    "groups are renamed": (
        partition(inject(heavy)(0.1), optax.adam(0.3)),
        optax.partition(
            {"z": inject(heavy)(0.1), "a": optax.adam(0.3)}, {"bias": "z", "kernel": "a"}
        ),
    ),
    "two like stages move along": (
        optax.chain(optax.ema(0.5), rprop(0.1), optax.ema(0.9)),
        optax.chain(optax.clip(99.0), optax.ema(0.5), rprop(0.1), optax.ema(0.9)),
    ),
    "another optimizer's momentum": (
        partition(optax.sgd(0.1, 0.9), heavy(0.1)),
        optax.chain(optax.identity(), partition(optax.sgd(0.1, 0.9), heavy(0.1))),
    ),
    "noise keeps its key": 2 * (optax.chain(optax.add_noise(0.1, 0.5, key=0), rmsprop(0.1)),),
    "iRprop+ keeps its loss": 2 * (rprop(0.1, variant="irprop+"),),
}


@pytest.mark.parametrize(("old", "new"), SAME_STEPS.values(), ids=SAME_STEPS)
@quick(
    "a rate becomes a schedule",
    "a schedule is injected",
    "clipping is added",
    "a guard is added",
    "bounds are added",
)
def test_a_run_goes_on_after(old, new):
    assert_close(*continuations(old, new), rtol=1e-5, atol=1e-6)


def test_a_retreat_goes_on():
    tx = rprop(0.5, retreat=True)
    _, state = tx.update(-1.0, tx.init(0.0), 0.0)
    assert tx.update(np.nan, convert_state(state, tx.init(0.0)), 0.5)[0] == -0.25


@pytest.mark.parametrize("tx", [heavy(0.1, storage="16bit"), rprop(0.1), optax_rms.smorms3(0.1)])
@quick("tx0")
def test_an_added_parameter_starts_afresh(tx):
    tx = optax.chain(optax.trace(0.5), tx)
    grown, after = (t | {"head": t["bias"]} for t in (PARAMS, AFTER))
    _, state = scan(tx, PARAMS, BEFORE)
    updates, _ = scan(tx, grown, after, convert_state(state, tx.init(grown), missing="init"))
    head = updates.pop("head")
    assert_close(updates, scan(tx, PARAMS, AFTER, state)[0])
    assert_close(head, scan(tx, PARAMS, AFTER)[0]["bias"], rtol=0, atol=0.01)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (rmsprop(SCHEDULE), rmsprop(0.1), 'count of ScaleByScheduleState.*extra="drop"'),
        (rmsprop(0.1, bias_correction=True), rmsprop(SCHEDULE), "no place for count"),
        (rmsprop(0.1), rmsprop(0.1, bias_correction=True), "Build like without bias_correction"),
        (
            inject(heavy)(SCHEDULE),
            inject(heavy)(1e-4),
            'is 0.05.* but .*"saved" or settings="like"',
        ),
        (inject(heavy)(0.1), inject(heavy)(SCHEDULE), 'a schedule in like. Pass settings="like"'),
        (optax.chain(heavy(None), optax.scale(-1e-3)), heavy(1e-3), "may apply the rate"),
        (heavy(1e-3), optax.chain(heavy(None), optax.scale(-1e-3)), "may apply the rate"),
        (optax.adam(0.1), optax.adam(SCHEDULE), "ScaleByAdamState.* = 12. Pass step="),
        (
            optax.chain(optax.MultiSteps(rmsprop(0.1), 3), optax.scale_by_schedule(SCHEDULE)),
            optax.MultiSteps(rmsprop(SCHEDULE), 3),
            "no place for count of ScaleByScheduleState",
        ),
        (optax.chain(optax.ema(0.5), rprop(0.1)), rprop(0.1), "no place for .*EmaState"),
        (
            inject(rmsprop)(0.1),
            rmsprop(SCHEDULE),
            r"learning_rate=0.1.*no place.*settings=\"like\"",
        ),
        (rmsprop(0.1), partition(rmsprop(0.1), optax.sgd(0.1)), "mean_square of kernel"),
        (
            partition(inject(rmsprop)(0.1), inject(rmsprop)(0.2)),
            inject(rmsprop)(0.1),
            "several that differ",
        ),
    ],
)
def test_what_cannot_be_carried_is_an_error(old, new, message):
    with pytest.raises(ValueError, match=message):
        moved(old, new, missing="init")


@pytest.mark.parametrize(
    ("words", "old", "new", "advised"),
    [
        ('settings="like"', inject(plain)(SCHEDULE), inject(plain)(0.3), {"settings": "like"}),
        ('settings="like"', inject(plain)(0.1), inject(plain)(SCHEDULE), {"settings": "like"}),
        ('settings="like"', inject(plain)(0.1), plain(SCHEDULE), {"settings": "like"}),
        (
            'several that differ.*settings="like"',
            partition(inject(plain)(0.1), inject(plain)(0.2)),
            inject(plain)(0.3),
            {"settings": "like"},
        ),
        (
            "Pass step=",
            optax.chain(optax.ema(0.5), plain(0.1)),
            optax.chain(optax.ema(0.5), plain(SCHEDULE)),
            {"step": 12},
        ),
    ],
)
@quick('settings="like"-old2-new2-advised2', "Pass step=-old4-new4-advised4")
def test_after_the_advice_the_run_is_as_if_it_had_always_been_the_new_one(words, old, new, advised):
    with pytest.raises(ValueError, match=words):
        moved(old, new)
    expected, _ = scan(new, PARAMS, AFTER, scan(new, PARAMS, BEFORE)[1])
    assert_close(scan(new, PARAMS, AFTER, moved(old, new, **advised))[0], expected)


def frozen(tx):
    return partition(tx, optax.set_to_zero())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (heavy(0.1), frozen(heavy(0.1))),
        (rmsprop(0.1, momentum=0.9), rmsprop(0.1)),
        (rmsprop(0.1, centered=True), rmsprop(0.1)),
        (rmsprop(SCHEDULE), rmsprop(0.3)),
        (inject(rmsprop)(0.1), rmsprop(0.3)),
    ],
    ids=["a layer is frozen", "momentum", "centering", "a schedule", "injected settings"],
)
def test_what_has_no_place_is_dropped_on_request(old, new):
    with pytest.raises(ValueError, match="no place for"):
        moved(old, new)
    expected, _ = scan(new, PARAMS, AFTER, scan(new, PARAMS, BEFORE)[1])
    assert_close(scan(new, PARAMS, AFTER, moved(old, new, extra="drop"))[0], expected)


def test_dropping_is_no_leave_to_invent():
    with pytest.raises(ValueError, match=r'nothing for .*missing="init"'):
        moved(rmsprop(0.1), rprop(0.1), extra="drop")


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: optax.chain(optax.clip(99.0), tx)])
def test_the_call_that_an_error_gives_keeps_the_momentum(wrap):
    plateau = optax.contrib.reduce_on_plateau(patience=99)
    old, new = wrap(heavy(0.1)), optax.chain(optax.clip(99.0), inject(heavy)(0.1), plateau)
    state, like = scan(old, PARAMS, BEFORE)[1], new.init(PARAMS)
    with pytest.raises(ValueError) as error:
        convert_state(state, like)
    call = re.search("`(.*)`", str(error.value))[1]
    converted = eval(call, {"convert_state": convert_state, "state": state, "like": like})
    assert_close(scan(new, PARAMS, AFTER, converted)[0], scan(old, PARAMS, AFTER, state)[0])


def test_tiny_settings_that_differ_are_told_apart():
    with pytest.raises(ValueError, match=r"eps is .* in state, but .* in like"):
        moved(inject(rmsprop)(0.1, eps=1e-8), inject(rmsprop)(0.1, eps=1e-10))


def test_missing_takes_two_values():
    with pytest.raises(ValueError, match="missing must be one of 'error', 'init'"):
        moved(rprop(0.1), rprop(0.1), missing="zeros")


@pytest.mark.parametrize(("settings", "rate"), [("saved", 0.1), ("like", 1e-4)])
def test_the_user_says_which_settings_to_keep(settings, rate):
    state = moved(inject(heavy)(0.1), inject(heavy)(1e-4), settings=settings)
    assert state.hyperparams["learning_rate"] == np.float32(rate)


def test_a_new_head_gets_no_other_rule_s_settings_and_a_count_of_its_own():
    old = inject(rmsprop)(0.1, decay=0.999, eps=0.01, bias_correction=True)
    grown, after = (t | {"head": t["bias"]} for t in (PARAMS, AFTER))
    _, state = scan(old, PARAMS, BEFORE)
    with pytest.raises(ValueError, match=r"is 12, which would correct.*optax\.partition"):
        convert_state(state, old.init(grown), missing="init")
    for head in (inject(optax.adam)(1e-3), inject(rmsprop)(1e-3, bias_correction=True)):
        tx = optax.partition({0: old, 1: head}, {"bias": 0, "kernel": 0, "head": 1})
        like = tx.init(grown)
        updates, _ = scan(
            tx, grown, after, convert_state(state, like, missing="init", settings="saved")
        )
        assert_close(updates.pop("head"), scan(head, PARAMS["bias"], AFTER["bias"])[0])
        assert_close(updates, scan(old, PARAMS, AFTER, state)[0])


def test_a_new_schedule_counts_updates_or_is_placed():
    def accumulating(rate):
        return optax.MultiSteps(rmsprop(rate), 3)

    def count(state):
        return optax.tree.get(state, "ScaleByScheduleState").count

    assert count(moved(accumulating(0.1), accumulating(SCHEDULE))) == 4
    assert count(moved(inject(accumulating)(0.1), accumulating(SCHEDULE), settings="like")) == 4
    corrected = partial(rmsprop, bias_correction=True)
    placed = moved(corrected(SCHEDULE), corrected(SCHEDULE), step=0)
    assert (placed[0].count, count(placed)) == (12, 0)
    with pytest.raises(ValueError, match="like has none"):
        moved(rmsprop(0.1), rmsprop(0.1), step=3)


def test_momentum_changes_its_units_by_the_rate():
    inside, outside = (
        partition(heavy(0.1, lr_in_momentum=x), heavy(3.0, lr_in_momentum=x)) for x in (True, False)
    )
    for old, new in [(inside, outside), (outside, inside)]:
        state = moved(old, new, learning_rate={"bias": 0.1, "kernel": 3.0})
        expected, _ = scan(old, PARAMS, AFTER, scan(old, PARAMS, BEFORE)[1])
        assert_close(scan(new, PARAMS, AFTER, state)[0], expected, atol=1e-5)
    with pytest.raises(ValueError, match="here it does not"):
        moved(heavy(0.1), heavy(0.1), learning_rate=0.1)


def test_the_advice_for_a_rate_in_a_later_stage():
    old, new = optax.chain(heavy(None), optax.scale(-0.1)), heavy(0.1)
    _, state = scan(old, PARAMS, BEFORE)
    part = convert_state(state[0], new.init(PARAMS))
    part = write_state(part, momentum=optax.tree.scale(-0.1, read_state(part)["momentum"]))
    assert_close(scan(new, PARAMS, AFTER, part)[0], scan(old, PARAMS, AFTER, state)[0], atol=1e-6)


def test_an_optax_that_keeps_the_variance_under_the_old_name_is_refused(monkeypatch):
    def changed(decay):
        ours = optax_rms.scale_by_stddev(decay)

        def update(grads, state):
            updates, state = ours.update(grads, state)
            return updates, optax.ScaleByRStdDevState(*state)

        return optax.GradientTransformation(ours.init, update)

    state = optax.rmsprop(0.1, centered=True).init(PARAMS)
    monkeypatch.setattr(optax, "scale_by_stddev", changed)
    with pytest.raises(ValueError, match="has changed what its centered RMSprop"):
        convert_state(state, rmsprop(0.1, centered=True).init(PARAMS))
