import jax
import pytest
from hypothesis import HealthCheck, settings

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

# These test what XLA, optax and the checkpoint libraries do with us, so they run on each version.
VERSIONED = {"clipping", "compiled", "docs", "ecosystem", "hard_inputs", "saved_states", "sharding"}
VERSIONED_ELSEWHERE = ("lowers", "strict_promotion", "derivative", "each_way_to_end", "exactly")


def pytest_collection_modifyitems(items):
    for item in items:
        is_named = any(word in item.originalname for word in VERSIONED_ELSEWHERE)
        if is_named or item.path.stem.removeprefix("test_") in VERSIONED:
            item.add_marker(pytest.mark.versioned)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["float32", "float64"])
def each_precision(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture(scope="session", autouse=True)
def compile_each_program_once(tmp_path_factory):
    """Compiling is most of the tests' time, and many of them lower to the same program."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
