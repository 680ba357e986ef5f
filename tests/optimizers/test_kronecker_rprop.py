"""Kronecker Rprop. `test_every_optimizer.py` runs it through JAX's and optax's wrappers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from support import assert_close, compilations, following, noise, quick, scan, stream, tree, walk

from optax_rms import kronecker_rprop, rprop, step_sizes, write_state
from optax_rms.interop import convert_state

SHAPES = [(), (3,), (4, 3), (1, 5, 1), (4, 3), (2, 2, 3, 2)]


def assert_follows_the_formula(grads, settings, tolerance, **blocks):
    actual, _ = scan(kronecker_rprop(*settings, **blocks), [g[0] for g in grads], grads)
    rows = list(zip(*map(np.float64, grads), strict=True))
    expected = reference.kronecker_rprop(rows, *settings, **blocks)
    assert_close([-x for x in actual], expected, rtol=tolerance, atol=tolerance / 10)


@pytest.mark.parametrize("settings", [(), (0.3, 0.7, 1.5, 0.2)], ids=str)
@quick("float32-()")
def test_follows_the_formula(float32_first, settings):
    grads = stream(SHAPES, 25, float32_first)
    grads[2][5:9, 1], grads[5][9:12, :, :, 0], grads[4][14] = 0, 0, 0
    for leaf in grads:
        leaf[18] = 0
    assert_follows_the_formula(grads, settings, 1e-10 if float32_first == "float64" else 1e-3)


@pytest.mark.parametrize(("shapes", "size"), [([(7, 2), (5,)], 3), ([(3, 2)], 1), ([(700,)], 512)])
def test_a_long_axis_keeps_the_blocks_of_the_same_update(x64, shapes, size):
    assert_follows_the_formula(stream(shapes, 9, "float64"), (), 1e-10, block_size=size)


def test_bounds_hold_and_a_retreat_goes_back_along_the_last_move():
    grads, bounds = noise(40, 4, 2) + np.float32([1, -1]), (-0.5, 0.25)
    grads[19, 2] = np.nan
    tx = kronecker_rprop(0.05, bounds=bounds, retreat=True)
    path, _ = walk(tx, jnp.zeros((4, 2)), following(grads), 40)
    assert (path.min(), path.max()) == bounds
    assert_close(path[19], path[17] + 0.2 * (path[18] - path[17]), atol=1e-6)


@pytest.mark.parametrize(("units", "loss"), [(1e-25, 1.0), (1e25, 1e-25), (1.0, 1e35)])
def test_units_do_not_matter(units, loss):
    def steps(units, loss):
        tx = kronecker_rprop(0.01 * units, max_step_size=units)
        updates, _ = scan(tx, tree(), optax.tree.scale(np.float32(loss), tree(20, seed=2)))
        return jax.tree.map(lambda u: np.float64(u) / units, updates)

    assert_close(steps(units, loss), steps(1.0, 1.0), rtol=1e-3, atol=1e-6)


def test_the_steps_of_a_matrix_return_from_the_bottom_of_their_range():
    signs = np.float32([1, -1] * 300 + [1] * 600)
    updates, _ = scan(
        kronecker_rprop(), jnp.zeros((2, 2)), signs[:, None, None] * np.eye(2, dtype="f")
    )
    assert abs(updates[599]).max() < 1e-25 and abs(updates[-1]).max() > 0.1


def test_pruned_weights_stay():
    x, y, is_kept = noise(50, 9), noise(50, 4, seed=1), noise(9, 4, seed=2) > 0

    def gradient(w, _):
        value, grad = jax.value_and_grad(lambda w: jnp.sum((x @ w - y) ** 2))(w)
        return value, is_kept * grad

    path, _ = walk(kronecker_rprop(), jnp.zeros((9, 4)), gradient, 20_000)
    least = sum(np.linalg.lstsq(x[:, is_kept[:, n]], y[:, n])[1][0] for n in range(4))
    assert not path[:, ~is_kept].any() and gradient(path[-1], 0)[0] < 1.001 * least


def test_no_leaf_s_steps_collapse():
    x = np.tanh(noise(200, 2))

    def loss(p):
        hidden = jnp.tanh(jnp.tanh(x @ p[0] + p[1]) @ p[2] + p[3])
        return jnp.mean((p[6] * (hidden @ p[4] + p[5]) - np.sin(3 * x[:, :1] * x[:, 1:])) ** 2)

    shapes = [(2, 16), (16,), (16, 16), (16,), (16, 1), (1,), ()]
    start = [jnp.asarray(0.3 * noise(*shape, seed=n)) for n, shape in enumerate(shapes)]
    _, sizes = walk(kronecker_rprop(), start, lambda w, _: jax.value_and_grad(loss)(w), 3000)
    largest = [leaf[-1].max() for leaf in sizes]
    assert max(largest) < 1e10 * min(largest)  # without the floor in e, they spread far wider


def test_a_retreat_shrinks_every_step_by_eta_minus_and_a_bad_gradient_changes_nothing():
    bad = tree() | {"bias": np.float32([0, np.inf, 0])}
    for retreat in (True, False):
        tx = kronecker_rprop(0.1, 0.3, retreat=retreat)
        moves, state = scan(tx, tree(), tree(3, seed=2))
        params = jax.tree.map(lambda w, u: w + u.sum(0), tree(), moves)
        updates, after = tx.update(bad, state, params)
        back = {name: (-0.7 if retreat else np.nan) * u[-1] for name, u in moves.items()}
        assert_close(updates, back, atol=1e-6)
        assert_close(step_sizes(after), optax.tree.scale(0.3**retreat, step_sizes(state)))
        chex.assert_trees_all_equal(after.last_gradients, state.last_gradients)


def test_a_none_gradient_leaves_its_steps_alone_and_compiles_nothing():
    tx = kronecker_rprop()
    _, state = scan(tx, tree(), tree(5, seed=2))
    tx.update(tree() | {"bias": None}, state)
    jnp.zeros_like(state.last_gradients["kernel"])
    with compilations() as events:
        updates, after = tx.update(tree() | {"kernel": None}, state)
    assert updates["kernel"] is None and len(events) <= 1  # its zeros
    assert_close(step_sizes(after)["kernel"], step_sizes(state)["kernel"])


def test_each_leaf_may_have_its_own_first_step_and_ceiling():
    tx = kronecker_rprop({"bias": 0.5, "kernel": 2.0}, max_step_size={"bias": 9.0, "kernel": 0.25})
    assert_close(step_sizes(tx.init(tree())), {"bias": 0.5, "kernel": 0.25})
    with pytest.raises(TypeError, match=r"params\['bias'\], but .* one number for each leaf"):
        kronecker_rprop(np.ones(3)).init(tree())


def test_steps_return_after_a_ceiling_of_zero():
    tx = optax.inject_hyperparams(kronecker_rprop)(max_step_size=lambda t: 1.0 * (t != 3))
    updates, _ = scan(tx, jnp.zeros((2, 2)), np.ones((300, 2, 2), "f"))
    assert abs(updates[4]).max() < 1e-25 and abs(updates[-1]).min() > 0.1


def test_step_sizes_can_be_written_and_converted():
    tx = kronecker_rprop()
    _, state = scan(tx, tree(), tree(9, seed=2))
    chex.assert_trees_all_equal(convert_state(state, tx.init(tree())), state)
    sizes = step_sizes(state)
    sizes["kernel"] *= np.float32([[1], [3]]) * np.float32([2, 1, 0.5])
    written = write_state(state, step_size=sizes)
    assert_close(step_sizes(written), sizes)
    batched = jax.tree.map(lambda *x: jnp.stack(x), state, written)
    assert_close(step_sizes(batched)["kernel"][1], sizes["kernel"])
    there = convert_state(written, rprop(0.1).init(tree()))
    assert_close(step_sizes(convert_state(there, tx.init(tree()))), sizes)


def test_other_blocks_keep_only_the_step_sizes_and_only_if_asked():
    _, state = scan(kronecker_rprop(), tree(), tree(9, seed=2))
    like = kronecker_rprop(block_size=2).init(tree())
    with pytest.raises(ValueError, match=r'same block_size.*extra="drop"'):
        convert_state(state, like)
    assert_close(step_sizes(convert_state(state, like, extra="drop")), step_sizes(state))
