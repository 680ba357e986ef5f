import gc
import os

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
def pytest_collection_modifyitems(config, items):
    """In a test that is marked `quick`, every case that the mark does not name is slow."""
    named, found = set(), set()
    for item in items:
        if quick := item.get_closest_marker("quick"):
            test = item.nodeid.partition("[")[0]
            named |= {f"{test}[{case}]" for case in quick.args}
            found.add(item.nodeid)
            if item.callspec.id not in quick.args:
                item.add_marker("slow")
    if named - found and not any("[" in argument for argument in config.args):
        raise pytest.UsageError(f"These quick cases do not exist: {sorted(named - found)}")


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


@pytest.fixture(scope="module", autouse=True)
def free_compiled_programs():
    """Each of their kernels is mapped into memory, and Linux allows a process only 65,530 maps."""
    yield
    jax.clear_caches()
