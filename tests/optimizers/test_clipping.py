import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    assert_close,
    noise,
    quick,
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
        ("float32", 1e27, 1e-3),
        ("float32", 1e38, 1e9),
        ("float32", 1e30, 1e25),
        ("float32", 1e25, 1e30),
        ("float32", 1e-25, 1e-30),
        ("float32", 1e-25, 1.0),
        ("float16", 300.0, 1.0),
        ("bfloat16", 1e30, 1.0),
        ("float64", 1e200, 1.0),
    ],
)
@pytest.mark.parametrize(("batched", "size"), [(False, 50), (True, 50), (False, 2**16 + 20)])
@quick(
    "False-50-float32-1e+30-1e+25",
    "False-50-bfloat16-1e+30-1.0",
    "True-50-float32-1e+38-1000000000.0",
    "True-50-float32-1e-25-1e-30",
    "True-50-float32-1e-25-1.0",
    "True-50-float16-300.0-1.0",
)
def test_squares_that_leave_the_range(dtype, scale, max_norm, batched, size):
    with jax.enable_x64(dtype == "float64"):
        grads = jnp.asarray(scale * np.float64(noise(size)) * (50 / size) ** 0.5, dtype)
        clip = lambda g: jnp.concatenate(clipped([g[:20], g[20:]], max_norm))  # noqa: E731
        actual = jax.vmap(clip)(grads[None])[0] if batched else jax.jit(clip)(grads)
    unit = np.float64(grads) / scale
    assert actual.dtype == dtype
    expected = unit * min(scale, max_norm / np.linalg.norm(unit))
    assert_close(
        np.float64(actual),
        expected,
        rtol=4 * float(jnp.finfo(dtype).eps),
        atol=1e-5 * abs(expected).max() * (size > 50),
    )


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


@pytest.mark.parametrize("size", [2, 2**16])
def test_beyond_its_range_it_gives_nan_and_with_no_limit_it_changes_nothing(size):
    grads = jnp.full(size, 3e38)
    assert np.isnan(clipped(grads, 1e-3)).all()
    np.testing.assert_array_equal(clipped(grads, np.inf), grads)
    assert not clipped(grads, 0).any() and not clipped(1e-30 * jnp.ones(size), 0).any()


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize(("scale", "max_norm"), [(1e30, 1.0), (1e30, 1e25), (1e-25, 1e-30)])
def test_derivatives_at_the_ends_of_the_range(derivative, scale, max_norm):
    unit = np.float32([0.6, 0.8])
    slopes = derivative(clipped, (0, 1))(np.float32(scale) * unit, max_norm)
    assert_close(slopes, (max_norm / scale * (np.eye(2) - np.outer(unit, unit)), unit), atol=0)


@pytest.mark.parametrize("shape", [(), (1,), (3,), (4, 40), (2**16,)])
@pytest.mark.parametrize(("size", "max_norm"), [(1e20, 1.0), (1e30, 1e25), (1e-25, 1e-30)])
def test_a_limit_that_the_compiler_can_see(shape, size, max_norm):
    grads = np.full((2, *shape), size, np.float32)
    actual = jax.jit(lambda rows: jax.lax.map(lambda g: clipped(g, max_norm), rows))(grads)
    assert np.linalg.norm(np.float64(actual[0])) == pytest.approx(max_norm, rel=1e-4, abs=0)


def test_the_derivative_of_a_complex_gradient_is_optax_s():
    grads, dots = (np.complex64(noise(3, seed=s) + 1j * noise(3, seed=s + 1)) for s in (0, 2))
    ours, theirs = (
        jax.jvp(lambda g, make=make: make(0.5).update(g, optax.EmptyState())[0], (grads,), (dots,))
        for make in (clip_by_global_norm, optax.clip_by_global_norm)
    )
    assert_close(ours, theirs)
