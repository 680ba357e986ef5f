"""The manual's code and the docstrings' examples run. `tests/peers` runs those that need a peer."""

import doctest
import inspect
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
from support import steps, versioned

import optax_rms

pytestmark = versioned

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PUBLIC = {
    name: getattr(module, name)
    for module in (optax_rms, optax_rms.presets, optax_rms.interop)
    for name in module.__all__
    if callable(getattr(module, name))
}


def code_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M))


def needs_peer(code):
    return bool(re.search(r"import .*\b(torch|keras|nnx|numpyro)\b", code))


def pages(*, with_peers):
    found = [page for page in PAGES if code_in(page) and needs_peer(code_in(page)) == with_peers]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


def docstrings(*, with_peers):
    found = [name for name in PUBLIC if needs_peer(PUBLIC[name].__doc__) == with_peers]
    return pytest.mark.parametrize("name", found)


def run_page(page):
    names = {}
    exec(compile(code_in(page), page.name, "exec"), names)
    return names


def run_docstring(name):
    (test,) = doctest.DocTestFinder().find(PUBLIC[name], globs={})
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


@pages(with_peers=False)
def test_page(page):
    run_page(page)


@pytest.mark.parametrize("name", PUBLIC)
def test_the_api_page_describes_and_shows(name):
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert re.search(rf"^\| `{name}` \| \w+", page, re.M)
    assert re.search(rf"^::: optax_rms[.\w]*\.{name}$", page, re.M)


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
def test_docstring_example(name):
    run_docstring(name)


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_described(name):
    described = re.findall(r"^  \**(\w+): ", inspect.getdoc(PUBLIC[name]), re.M)
    assert described == list(inspect.signature(PUBLIC[name]).parameters)
