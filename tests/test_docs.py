"""The manual's code and the docstrings' examples run. `tests/peers` runs those that need a peer."""

import doctest
import inspect
import re
import tomllib
from functools import cache, partial
from itertools import takewhile
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from support import assert_close, noise, quick, scan, slow, steps, versioned

import optax_rms
from benchmarks.helpers import network_problems

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PUBLIC = {
    name: getattr(module, name)
    for module in (optax_rms, optax_rms.presets, optax_rms.interop)
    for name in module.__all__
    if callable(getattr(module, name))
}


def needs_peer(code):
    return bool(re.search(r"import .*\b(torch|keras|nnx|numpyro|jinns|deepxde)\b", code))


def code_in(page, with_peers=True):
    """A page's code blocks. Without peers, it stops at the first that needs one."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
    return "\n".join(takewhile(lambda block: with_peers or not needs_peer(block), blocks))


def pages(*, with_peers):
    found = [p for p in PAGES if (needs_peer(code_in(p)) if with_peers else code_in(p, False))]
    cases = [pytest.param(page, marks=[slow] * (page.name == "fitting.md")) for page in found]
    return pytest.mark.parametrize("page", cases, ids=lambda page: page.name)


def docstrings(*, with_peers):
    found = [name for name in PUBLIC if needs_peer(PUBLIC[name].__doc__) == with_peers]
    return pytest.mark.parametrize("name", found)


@cache
def run_page(page, with_peers=False):
    names = {}
    exec(compile(code_in(page, with_peers), page.name, "exec"), names)
    return names


def run_docstring(name):
    (test,) = doctest.DocTestFinder().find(PUBLIC[name], globs={})
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


@pages(with_peers=False)
@versioned
def test_page(page):
    run_page(page)


@pytest.mark.parametrize("name", PUBLIC)
def test_the_api_page_describes_and_shows(name):
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert re.search(rf"^\| `{name}` \| \w+", page, re.M)
    assert re.search(rf"^::: optax_rms[.\w]*\.{name}$", page, re.M)


@versioned
def test_the_contributors_rule_is_short_and_runs():
    assert len(code_in(ROOT / "CONTRIBUTING.md").splitlines()) < 30
    tx = run_page(ROOT / "CONTRIBUTING.md")["adagrad"](0.5)
    assert steps(tx, [3, 4, np.nan, 12]) == pytest.approx([0.5, 0.4, np.nan, 6 / 13], nan_ok=True)


def test_the_oldest_group_pins_the_lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    pins = [bound.replace(">=", "==") for bound in project["project"]["dependencies"]]
    assert project["dependency-groups"]["oldest"][1:] == pins


def test_the_readme_s_loop_finds_the_minimum():
    assert run_page(ROOT / "README.md")["params"].tolist() == pytest.approx([2, 3], abs=1e-4)


@docstrings(with_peers=False)
@quick("matrix_rprop", "read_state", "rprop", "smorms3", "sb3_rmsprop", "torch_rprop")
@versioned
def test_docstring_example(name):
    run_docstring(name)


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_described(name):
    described = re.findall(r"^  \**(\w+): ", inspect.getdoc(PUBLIC[name]), re.M)
    assert described == list(inspect.signature(PUBLIC[name]).parameters)


@pytest.fixture
def recipes():
    return run_page(ROOT / "docs/recipes.md")


@versioned
def test_an_equinox_layer_grows(recipes):
    tx, key = optax_rms.rmsprop(0.1), jax.random.key(0)
    narrow, wide = eqx.nn.Linear(2, 3, key=key), eqx.nn.Linear(2, 5, key=key)
    _, state = tx.update(optax.tree.ones_like(narrow), tx.init(narrow))
    _, state = tx.update(
        optax.tree.ones_like(wide), recipes["grown"](state, tx.init(wide), narrow, wide)
    )
    assert optax_rms.read_state(state)["mean_square"].bias == pytest.approx(3 * [0.19] + 2 * [0.1])


@pytest.mark.parametrize("make", [optax_rms.matrix_rprop, optax_rms.kronecker_rprop])
@slow
def test_a_matrix_rule_starts_afresh_in_a_grown_layer(recipes, make):
    tx, narrow, wide = make(0.1), [noise(2, 3), noise(3)], [noise(2, 4), noise(4)]
    _, state = tx.update(narrow, tx.update(narrow, tx.init(narrow))[1])
    sizes = optax_rms.step_sizes(recipes["grown"](state, tx.init(wide), narrow, wide))
    assert_close(sizes[0][:, 3], 0.1, rtol=0.3)
    assert_close(sizes[1], 0.1)


@slow
def test_kronecker_rprop_goes_on_through_new_points(recipes):
    problem = network_problems.regression(network_problems.layers(3, 24, 24, 1), 300)
    start, key = problem.init(np.random.default_rng(0)), jax.random.key(0)
    draw = partial(jax.random.uniform, shape=(300, 3), minval=-1)
    renewed, fixed = (
        problem.error(recipes["train"](problem.loss, start, draw, key, *length))
        for length in [(8, 250), (1, 2000)]
    )
    assert renewed < fixed


def test_the_manual_is_short():
    assert sum(len(page.read_text("utf-8").split()) for page in PAGES) <= 10_000


@pytest.mark.parametrize("name", ["dqn", "a2c_like_tensorflow", "laprop", "rprop"])
@slow
def test_the_recipes_hold_with_each_optimizer(recipes, name):
    tx, params, wider = (
        recipes.get(name) or optax_rms.rprop(0.01),
        recipes["params"],
        recipes["wider"],
    )

    def noise_like(tree, *leading):
        leaves, structure = jax.tree.flatten(tree)
        rows = [noise(*leading, *x.shape, seed=seed) for seed, x in enumerate(leaves)]
        return jax.tree.unflatten(structure, rows)

    def size(tx, params, state, part=slice(None)):
        """The largest of the next steps of some hidden biases."""
        updates, _ = scan(tx, params, noise_like(params, 10), state)
        return np.abs(updates["hidden"]["bias"][:, part]).max()

    _, state = scan(tx, params, noise_like(params, 12 if name == "rprop" else 2000))
    usual = size(tx, params, state)
    reset = optax_rms.reset_state(state, tx.init(params), recipes["is_new"])
    grown = recipes["grown"](state, tx.init(wider), params, wider)
    # The state of a new weight is no worse than at the start of a run.
    least, most = np.sort([usual, size(tx, wider, None)]) * [1 / 8, 2]
    assert least < size(tx, params, reset, [2, 6]) < most
    for part in (slice(8), slice(8, None)):
        assert least < size(tx, wider, grown, part) < most

    longer = params | {"head": np.ones(3, "f")}
    both, after = recipes["with_head"](tx, tx, state, longer)
    grads = noise_like(longer)
    updates = both.update(grads, after, longer)[0]
    assert_close(updates["head"], tx.update(grads["head"], tx.init(longer["head"]))[0])
    grads = {key: grads[key] for key in params}
    own = tx.update(grads, state)[0]
    assert_close(updates["hidden"], own["hidden"])

    grads["output"]["bias"][1] = 0
    own = tx.update(grads, state)[0]
    logged = jax.jit(recipes["measurements"])(grads, own)
    step, grad = (abs(tree["output"]["bias"][0]) for tree in (own, grads))
    assert logged["rates"]["output"]["bias"] * grad == pytest.approx(step)
    assert logged["norm"] == pytest.approx(np.linalg.norm(ravel_pytree(grads)[0]))
