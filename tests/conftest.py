import gc
import os
import random
from collections import defaultdict

import jax
import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share any GPU
jax.config.update("jax_num_cpu_devices", 4)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

gc.set_threshold(50_000)  # tracing makes many objects, and the default spends a while on them


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    """Each test draws its quick cases by its name, so that tests on one table differ in them."""
    cases = defaultdict(list)
    for item in items:
        if (quick := item.get_closest_marker("quick")) and not item.get_closest_marker("slow"):
            cases[item.nodeid.partition("[")[0], *quick.args].append(item)
    for (name, count), group in cases.items():
        random.Random(name).shuffle(group)
        for item in group[count:]:
            item.add_marker("slow")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["float32", "float64"])
def each_precision(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture(params=["float32", pytest.param("float64", marks=pytest.mark.slow)])
def float32_first(request):
    """Each precision, but `make test` runs only the harder one, since every fit compiles."""
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture(scope="session", autouse=True)
def compile_each_program_once(pytestconfig):
    """Compiling is most of the tests' time, so the programs are kept for other tests and runs."""
    jax.config.update("jax_compilation_cache_dir", str(pytestconfig.rootpath / ".cache/compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
