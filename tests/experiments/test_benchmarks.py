"""The benchmark compares like with like, and each of its interfaces runs."""

from types import SimpleNamespace

import numpy as np
import optax
import pytest
import step_time
from recipes import RECIPES, perceptron
from support import assert_close, scan, tree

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
