"""The benchmark compares like with like, and each of its interfaces runs."""

from types import SimpleNamespace

import numpy as np
import optax
import pytest
import scipy.optimize
from helpers import spectral
from problems import rosenbrock
from support import assert_close, scan, tree

from benchmarks import cutest, mini_batches, networks, nist, step_time
from benchmarks.helpers.minimisers import MINIMISERS
from benchmarks.helpers.network_problems import FULL_BATCH
from benchmarks.helpers.recipes import RECIPES, perceptron

SAME_STEPS = [name for name in RECIPES if not any(w in name for w in ("Rprop", "bits", "SMORMS3"))]


@pytest.mark.parametrize("name", SAME_STEPS)
def test_both_sides_of_a_recipe_take_the_same_steps(name):
    recipe = RECIPES[name]
    params, grads = optax.tree.cast((tree(), tree(9, seed=2)), recipe.dtype)
    ours, theirs = (np.float32(scan(tx, params, grads)[0]["kernel"]).sum(0) for tx in recipe[:2])
    assert_close(ours, theirs, rtol=1e-4, atol=1e-7 if recipe.dtype == "float32" else 2**-7)


@pytest.mark.parametrize("section", ["17M", "eager-1", "scan", "vmap", "dqn"])
def test_a_section_prints_a_ratio(section, monkeypatch, capsys):
    interface = step_time.SECTIONS[section][0]
    monkeypatch.setitem(step_time.SECTIONS, section, (interface, perceptron(2, 3, 2), ["Rprop"]))
    monkeypatch.setattr(step_time, "LEAST_SECONDS", 0)
    step_time.measure(section, SimpleNamespace(torch=False, rounds=1, only=""), bandwidth=1e9)
    _, name, _, ratio, *_ = capsys.readouterr().out.splitlines()[-1].split("|")
    assert name.strip() == "Rprop" and float(ratio) > 0


def test_a_claim_is_judged_by_what_polishing_gains(x64):
    problem = SimpleNamespace(y0=[-1.2, 1], args=None, objective=lambda w, _: 1 + rosenbrock(w))
    rows = cutest.run([problem], cutest.MINIMISERS | {"idle": lambda _, start: (start, True, 1)})
    assert [found[0][:2] for found in rows.values()] == 3 * [(True, True)] + [(False, True)]


MADE_UP = """Model:         Exponential Class

               log[y] = b1 * exp[-b2*x1] +
                        (b3)**2  +  e

  b1 =    1           3          2.0  0.1
  b2 =    0.1         1          0.5  0.1
  b3 =    1           2          1.0  0.1

Residual Sum of Squares:                    {least}

Data:   y              x1
"""


def test_a_file_in_nist_s_format_is_read_and_scored(tmp_path):
    x = np.linspace(0, 8, 20)
    y = 2 * np.exp(-x / 2) + 1 + 0.01 * np.sin(9 * x)
    found = scipy.optimize.least_squares(lambda b: b[0] * np.exp(-b[1] * x) + b[2] - y, [2, 0.5, 1])
    rows = "\n".join(f"{np.exp(b):.15E} {a:.15E}" for a, b in zip(x, y, strict=True))
    (path := tmp_path / "made_up.dat").write_text(MADE_UP.format(least=2 * found.cost) + rows)
    problem = nist.read(path)
    assert problem.starts.tolist() == [[1, 0.1, 1], [3, 1, 2]]
    for name in MINIMISERS:
        if "tight" in name or name == "`minimize`":
            assert nist.score(MINIMISERS[name], [problem], "float64")[0] == "2 (2)", name
    assert nist.score(lambda _, start: (start, True, 1), [problem], "float64")[:3] == (
        "0 (0)",
        0,
        2,
    )


def test_kronecker_rprop_reaches_soap_s_loss_in_half_of_its_gradients():
    soap, ours = (
        networks.least_losses(
            FULL_BATCH["Poisson"], networks.TRAINERS[name][0], [0.003], [1], 2000
        )[0]
        for name in ("SOAP", networks.OURS)
    )
    assert soap[-1] < 1e-6 and networks.gradients_to(soap[-1], ours) < 1000


def test_kronecker_rmsprop_beats_the_best_peers_in_half_of_their_steps():
    errors = mini_batches.Errors()
    ours = errors.median("Poisson", mini_batches.OURS, 1000, (1e-3,), [1, 2, 3])
    for peer in ("SOAP", "PSGD"):
        assert ours < errors.of("Poisson", peer, 2000, mini_batches.PEERS[peer][1], 1) < 1e-3


def test_tuning_finds_the_best_settings_on_either_side():
    def error(settings):
        return abs(np.log(settings[0] / 0.03)) + abs(settings[1] - 0.8)

    assert mini_batches.tuned(error, (1e-3, 0.95)) == (0.03, 0.8)


def test_the_spectral_solution_of_burgers_equation_is_that_of_cole_and_hopf():
    grid, found = spectral.burgers()
    (nodes, weights), (t, x) = np.polynomial.hermite.hermgauss(100), np.float64(grid.T)[..., None]
    angles = np.pi * (x - np.sqrt(4 * spectral.VISCOSITY * t) * nodes)
    terms = weights * np.exp(-np.cos(angles) / (2 * np.pi * spectral.VISCOSITY))
    assert_close(found.T, -(np.sin(angles) * terms).sum(-1) / terms.sum(-1), atol=1e-3)
