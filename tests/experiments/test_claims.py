"""Each claim that the manual draws from an example, on the numbers that the example computes."""

import importlib

import chex
import jax
import numpy as np
import optax
import pytest
from problems import rosenbrock
from support import VARIANTS, steps


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs an example as its user would, and returns its results."""
    monkeypatch.chdir(tmp_path)

    def run(name):
        example = importlib.import_module(name)
        results = example.run()
        example.show(results)
        assert (tmp_path / f"out/{name}.png").exists()
        return results

    return run


def test_the_demo_reaches_97_percent(run):
    rprop, rmsprop = run("train_digits").values()
    assert rprop[1, -1] >= 0.97 and rmsprop[1, -1] >= 0.97


def test_saddle_and_plateau(run):
    results = run("saddle_and_plateau")
    for runs in results.values():
        descent, momentum, rmsprop, rprop = (run["steps"] for run in runs.values())
        assert 15 * rprop < descent < np.inf
        assert 3 * rprop < momentum and 3 * rmsprop < descent
        sizes = runs["Rprop"]["sizes"]
        assert sizes.min() == pytest.approx(1e-6) and 0.05 < sizes.max() <= 0.5
    saddle, plateau = results.values()
    assert plateau["Rprop"]["sizes"].max() == 0.5
    assert saddle["With momentum 0.9"]["steps"] < saddle["RMSprop"]["steps"]


def test_minibatch_drift(run):
    results = run("minibatch_drift")
    drift = {name: abs(weights[-1]) for name, (weights, _) in results.items()}
    assert drift["Rprop"] > 1e4 and 0.5 < drift["RMSprop"] < 1 and drift["SMORMS3"] < 0.1
    assert drift["optax.sgd"] < 1e-4 and drift["Rprop in MultiSteps"] < 0.02
    final = {name: curves[:, -1] for name, (_, curves) in results.items()}
    assert final.pop("Rprop").max() < 0.945
    assert all(accuracies.max() > 0.96 for accuracies in final.values())
    assert final["SMORMS3"][3] > final["RMSprop"][3] + 0.01  # a rate that is too large
    assert final["SMORMS3"][4] > 0.9 and final["RMSprop"][4] < 0.7
    assert final["SMORMS3"][0] == pytest.approx(final["RMSprop"][0], abs=0.01)  # one too small


def test_adagrad_to_rmsprop(run):
    adagrad, rmsprop = run("adagrad_to_rmsprop").values()
    assert rmsprop[0.1]["iterations"] == 59 and adagrad[0.1]["iterations"] > 2000
    assert rmsprop[0.1]["points"][-1] == pytest.approx([2, 2.999983], abs=5e-7)
    falling, recovering = adagrad[0.1]["rates"], rmsprop[0.1]["rates"]
    assert (np.diff(falling, axis=0) <= 0).all() and (falling[-1] < falling[0] / 5).all()
    assert (recovering[-1] > recovering[0]).all()
    assert adagrad[3.0]["iterations"] < min(run["iterations"] for run in rmsprop.values())
    assert rmsprop[1.0]["iterations"] == np.inf


def test_no_tuning(run):
    results = run("no_tuning")
    for counts in results.values():
        assert all(
            counts[name].max() < 5 * counts[name].min() for name in [*VARIANTS, "optax.rprop"]
        )
        for name in ("RMSprop", "optax.adam"):
            assert counts[name].max() == np.inf and counts["irprop-"].min() < counts[name].min()
        assert counts["optax.lbfgs"].max() < np.median(counts["irprop-"])
    for counts in (results["Digits"], results["Breast cancer"]):
        assert counts["irprop-"].max() < 50
    assert results["Diabetes"]["RMSprop, momentum"].min() < np.median(
        results["Diabetes"]["irprop-"]
    )


def test_encoder(run):
    epochs = {name: epochs for name, (_, epochs) in run("encoder").items()}
    solved = {name: np.isfinite(counts).sum() for name, counts in epochs.items()}
    for variant in VARIANTS:
        assert 16 <= np.median(epochs[variant]) <= 21 and solved[variant] >= 85
    assert solved["irprop-"] < solved["irprop-, tuned"]
    is_late = not steps(optax.rprop(0.1), [1]).any()  # as in optax 0.2.9
    assert not is_late or np.median(epochs["optax.rprop"]) > 1.4 * np.median(
        epochs["irprop-, tuned"]
    )
    for name in ("optax.adam", "optax.sgd"):
        assert np.median(epochs[name]) > 100 and solved[name] > solved["irprop-"]


def test_compact_state_trains_as_well(run):
    for runs in run("compare_storage").values():
        curves, full = runs.pop("full")
        assert full.mean() < 0.5 * curves[:, 0].mean()
        assert full.min() <= runs["16bit"][1].mean()
        for _, final in runs.values():  # on digits 8 bits end lower, as the manual says
            assert 0.9 * full.mean() <= final.mean() <= full.max()


def test_compensated_bfloat16_matches_float32(run):
    full, plain, compensated = (losses[:, -1] for losses, _ in run("bfloat16_weights").values())
    assert compensated == pytest.approx(full, rel=0.01)
    assert (plain > 2 * full).all()


def test_a_sharded_run_resumes_bit_for_bit(tmp_path, capsys):
    train = importlib.import_module("train_sharded").train
    straight = train(tmp_path / "straight", 50)
    train(tmp_path / "stopped", 20)
    resumed = train(tmp_path / "stopped", 50)
    assert "Resumed at step 20" in capsys.readouterr().out
    chex.assert_trees_all_equal(resumed, straight)
    codes = [leaf for leaf in jax.tree.leaves(resumed[1]) if leaf.dtype == np.uint8]
    assert codes and not any(leaf.is_fully_replicated for leaf in codes)


def test_the_gaussian_process_has_two_local_optima(run):
    short, long = run("gaussian_process").values()
    assert short.converged and long.converged and short.value < long.value - 0.3
    assert short.params["noise"] == pytest.approx(0.2, abs=0.03)


def test_nearly_all_of_many_fits_converge_and_none_falsely():
    example = importlib.import_module("many_fits")
    results = example.run(fits=500, repeats=0, arrangements=["Batches of 50"])
    example.show(results)
    for runs in results.values():
        _, says, right = runs["`minimize`"]
        assert says.mean() >= 0.99 and right[says].all()


def test_a2c_learns(run, monkeypatch):
    example = importlib.import_module("a2c_cartpole")
    monkeypatch.setattr(example, "PARTS", 4)  # a fifth of the run, for one of its rules
    monkeypatch.setattr(example, "RULES", {"sb3_rmsprop": example.RULES["sb3_rmsprop"]})
    (lengths,) = run("a2c_cartpole").values()
    assert lengths[-1].mean() > 70  # a game of random moves lasts about 22 steps


def test_only_the_matrix_follows_the_valley(run):
    paths, losses = run("valley")
    assert rosenbrock(paths["Matrix Rprop"][0][-1]) < 1e-4 < 1 < rosenbrock(paths["Rprop"][0][-1])
    plain, matrix, lbfgs = (curve[-1] for curve in losses.values())
    assert 100 * matrix < plain and matrix < lbfgs
