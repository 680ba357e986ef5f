import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    assert_close,
    noise,
    tree,
    versioned,
)

from optax_rms import clip_by_global_norm

pytestmark = versioned


def clipped(grads, max_norm=1.0):
    return clip_by_global_norm(max_norm).update(grads, optax.EmptyState())[0]


@pytest.mark.parametrize("max_norm", [0.0, 0.5, 100.0, np.inf])
def test_results_and_state_are_optax_s(max_norm):
    grads = tree() | {"complex": noise(2) + 1j * noise(2, seed=5), "none": None}
    ours, theirs = clip_by_global_norm(max_norm), optax.clip_by_global_norm(max_norm)
    assert ours.init(grads) == theirs.init(grads)
    assert_close(ours.update(grads, ours.init(grads)), theirs.update(grads, theirs.init(grads)))


def test_a_gradient_under_the_limit_is_unchanged():
    assert_close(clipped(tree(), 100.0), tree(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "scale", "max_norm"),
    [
        ("float32", 1e20, 1.0),
        ("float32", 1e38, 1e-3),
        ("float32", 1e30, 1e25),
        ("float32", 1e25, 1e30),
        ("float32", 1e-25, 1e-30),
        ("float32", 1e-25, 1.0),
        ("float16", 300.0, 1.0),
        ("bfloat16", 1e30, 1.0),
        ("float64", 1e300, 1.0),
    ],
)
@pytest.mark.parametrize("batched", [False, True])
def test_squares_that_leave_the_range(dtype, scale, max_norm, batched):
    with jax.enable_x64(dtype == "float64"):
        grads = jnp.asarray(scale * np.float64(noise(50)), dtype)
        clip = lambda g: jnp.concatenate(clipped([g[:20], g[20:]], max_norm))  # noqa: E731
        actual = jax.vmap(clip)(grads[None])[0] if batched else jax.jit(clip)(grads)
    unit = np.float64(grads) / scale
    assert actual.dtype == dtype
    expected = unit * min(scale, max_norm / np.linalg.norm(unit))
    assert_close(np.float64(actual), expected, rtol=4 * float(jnp.finfo(dtype).eps), atol=0)


def test_derivatives():
    np.testing.assert_array_equal(jax.jacrev(clipped)(jnp.zeros(3)), np.eye(3))
    theirs = lambda g: optax.clip_by_global_norm(1.0).update(g, None)[0]  # noqa: E731
    grads = 3 * noise(4)
    assert_close(jax.jacrev(clipped)(grads), jax.jacrev(theirs)(grads), atol=1e-6)
    assert_close(jax.jacrev(clipped)(1e20 * grads) * 1e20, jax.jacrev(theirs)(grads), atol=1e-6)
    assert jax.grad(lambda limit: clipped(jnp.array([3.0, 4.0]), limit).sum())(
        1.0
    ) == pytest.approx(1.4)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_gradient_stays_visible(bad):
    assert np.isnan(clipped(jnp.array([bad, 1.0]))[0])


def test_bad_input():
    with pytest.raises(ValueError, match="max_norm must be at least 0, got -1"):
        clip_by_global_norm(-1)
    with pytest.raises(TypeError, match=r"\['n'\] has dtype int32"):
        clipped({"n": jnp.arange(3)})
