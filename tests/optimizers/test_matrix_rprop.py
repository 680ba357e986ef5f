"""Matrix Rprop. `test_every_optimizer.py` runs it through JAX's and optax's wrappers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from problems import rosenbrock
from scipy.optimize import rosen_der
from sklearn.datasets import load_digits
from support import assert_close, following, noise, quick, scan, slow, tree, walk

from optax_rms import kronecker_rprop, matrix_rprop, read_state, rprop, step_sizes, write_state
from optax_rms.interop import convert_state


def descending(fun):
    return lambda w, _: jax.value_and_grad(fun)(w)


@pytest.mark.parametrize("size", [1, 3, 40])
@pytest.mark.parametrize("settings", [(None, 0.2, 1.2), (0.3, 0.7, 1.5)], ids=str)
@quick(
    "float32-(None, 0.2, 1.2)-1",
    "float32-(None, 0.2, 1.2)-40",
    "float32-(0.3, 0.7, 1.5)-1",
    "float64-(None, 0.2, 1.2)-3",
    "float64-(0.3, 0.7, 1.5)-1",
    "float64-(0.3, 0.7, 1.5)-3",
)
def test_follows_the_formula(each_precision, size, settings):
    start, grads = (
        noise(size).astype(each_precision),
        (0.5 + noise(30, size)).astype(each_precision),
    )
    start[0], grads[[7, 20]], grads[10:14, -1] = 0, 0, 0
    actual = walk(matrix_rprop(*settings), start, following(grads), 30)
    expected = reference.matrix_rprop(lambda _, t: grads[t], start, 30, *settings)
    tolerance = 1e-11 if each_precision == "float64" else 2e-4
    assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def test_bounds_and_retreat_follow_the_formula(x64):
    grads, bounds = np.float64(noise(40, 4) + np.array([1, -1, 0, 0])), (-0.5, np.arange(4) + 0.25)
    grads[[5, 6, 19], 2] = np.nan
    tx = matrix_rprop(0.3, 0.3, bounds=bounds, retreat=True)
    actual = walk(tx, jnp.zeros(4), following(grads), 40)
    expected = reference.matrix_rprop(
        lambda _, t: grads[t], np.zeros(4), 40, 0.3, 0.3, bounds=bounds
    )
    assert_close(actual, expected, rtol=1e-10, atol=1e-12)
    assert (actual[0] == -0.5).any() and (actual[0] >= -0.5).all()


def test_a_tree_steps_as_its_vector_does():
    def flat(tree):
        return np.hstack([x.reshape(len(x), -1) for x in jax.tree.leaves(tree)])

    start = flat(jax.tree.map(lambda x: x[None], tree()))[0]
    expected, _ = scan(matrix_rprop(), start, flat(tree(9, seed=2)))
    assert_close(flat(scan(matrix_rprop(), tree(), tree(9, seed=2))[0]), expected)


def test_it_follows_rosenbrock_s_valley(x64):
    path, _ = walk(matrix_rprop(), jnp.array([-1.2, 1]), descending(rosenbrock), 120)
    assert_close(path[:40], reference.matrix_rprop(lambda w, _: rosen_der(w), [-1.2, 1], 40)[0])
    assert rosenbrock(path[-1]) < 1e-6


@pytest.mark.parametrize(("units", "loss"), [(1e-25, 1.0), (1e25, 1.0), (1.0, 1e35), (1e-9, 1e-35)])
def test_units_do_not_matter(units, loss):
    start, grads = 1 + abs(noise(3)), 0.5 + noise(20, 3)
    factors = np.float32([units, 1, 1])
    scaled, _ = scan(
        matrix_rprop(), factors * start, np.float32(loss * np.float64(grads) / factors)
    )
    assert_close(scaled / factors, scan(matrix_rprop(), start, grads)[0], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    "fun",
    [
        lambda w: jnp.sum(w**2),
        lambda w: jnp.sum((w - jnp.array([0.1, 0.7, 3.3])) ** 2) + (w.sum() - 1) ** 2,
        lambda w: (0.3 * w[0] + 0.7 * w[1] - 1) ** 2 + (0.3 * w[0] + 0.7 * w[1] - 2.1) ** 2,
        lambda w: jnp.abs(w[0] + w[1] - 0.3),
    ],
    ids=["zero", "minimum", "flat", "flat and kinked"],
)
@quick("float32-flat")
def test_the_steps_stay_finite_for_100_000_steps(fun, float32_first):
    path, sizes = walk(matrix_rprop(), jnp.array([1.0, 2.0, 3.0]), descending(fun), 100_000)
    assert np.isfinite(path).all() and np.isfinite(sizes).all() and (sizes > 0).all()
    assert fun(path[-1]) <= fun(path[300]) + 1e-5


@pytest.mark.parametrize("make", [matrix_rprop, kronecker_rprop])
def test_a_held_weight_s_step_does_not_grow(make):
    a = noise(20, 3)

    def gradient(w, t):  # the first weight is held at 0 until the data change
        truth = jnp.array([jnp.where(t < 5000, -1, 1), 2, 3])
        return jax.value_and_grad(lambda w: jnp.sum((a @ (w - truth)) ** 2))(w)

    path, _ = walk(make(bounds=(0, None)), jnp.ones(3), gradient, 5300)
    assert path[4999, 0] == 0 and path[5000:].max() < 5
    assert_close(path[-1], np.array([1, 2, 3]), rtol=1e-3)


@pytest.mark.parametrize(
    ("make", "decay", "furthest"),
    [(kronecker_rprop, 0, 1e5), (kronecker_rprop, 1e-4, 100), (matrix_rprop, 1e-4, 100)],
)
@slow
def test_a_softmax_s_intercepts_drift_within_the_ceiling_and_decay_holds_them(
    make, decay, furthest
):
    x, labels = np.float32(load_digits().data), load_digits().target

    def loss(p):
        logs = jax.nn.log_softmax(x @ p[0] + p[1])
        return jnp.sum(p[0] ** 2) / 2 - jnp.sum(logs * np.eye(10, dtype="f")[labels])

    tx, start = (
        optax.chain(optax.add_decayed_weights(decay), make()),
        (np.zeros((64, 10), "f"), np.zeros(10, "f")),
    )
    path, _ = jax.device_get(walk(tx, start, descending(loss), 5000 if decay else 20_000))
    with jax.enable_x64(True):
        assert loss([np.float64(p[-1]) for p in path]) < 17.1 and abs(path[1]).max() < furthest


def test_the_steps_return_from_either_end_of_their_range():
    for grads in ([1, -1] * 300 + [1] * 500, [1] * 600 + [1, -1] * 100):
        sizes = walk(matrix_rprop(), 0.0, following(np.float32(grads)), len(grads))[1]
        assert np.isfinite(sizes).all() and (sizes[-1] > 1) == (grads[-1] == 1)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_gradient_shows_and_leaves_the_state_alone(bad):
    tx = matrix_rprop()
    _, state = scan(tx, jnp.ones(2), noise(3, 2))
    updates, after = tx.update(jnp.array([bad, 1.0]), state)
    assert np.isnan(updates).all()
    chex.assert_trees_all_equal(after, state)


def test_a_none_gradient_counts_as_zero_and_has_no_update():
    tx = matrix_rprop()
    updates, _ = tx.update(tree() | {"bias": None}, tx.init(tree()))
    expected, _ = tx.update(tree() | {"bias": np.zeros(3, "f")}, tx.init(tree()))
    assert_close(updates, expected | {"bias": None})


def test_too_many_parameters_are_refused_at_once():
    with pytest.raises(
        ValueError, match=r"1,000,000 numbers.*4,096\. Use optax_rms\.kronecker_rprop"
    ):
        matrix_rprop().init(jax.ShapeDtypeStruct((1000, 1000), "f"))


def test_writing_a_reach_keeps_the_direction_of_its_row():
    _, state = scan(matrix_rprop(), tree(), tree(9, seed=2))
    doubled = write_state(state, step_size=optax.tree.scale(2, step_sizes(state)))
    assert_close(doubled.step_matrix, 2 * state.step_matrix)
    batched = jax.tree.map(lambda *x: jnp.stack(x), state, doubled)
    assert_close(step_sizes(batched)["kernel"][1], step_sizes(doubled)["kernel"])


def test_step_sizes_go_to_rprop_and_back():
    matrix, plain = matrix_rprop(retreat=True), rprop(0.1)
    _, state = scan(matrix, tree(), tree(9, seed=2))
    chex.assert_trees_all_equal(convert_state(state, matrix.init(tree(seed=7))), state)
    there = convert_state(state, plain.init(tree()))
    assert_close(step_sizes(there), step_sizes(state))
    assert not read_state(there)["sign"]["bias"].any()
    _, there = scan(plain, tree(), tree(3, seed=4), there)
    back = convert_state(there, matrix.init(tree()))
    sizes = np.hstack([x.ravel() for x in jax.tree.leaves(step_sizes(there))])
    assert_close(back.step_matrix, np.diag(sizes))


each_matrix_rule = pytest.mark.parametrize("make", [matrix_rprop, kronecker_rprop])


@each_matrix_rule
@pytest.mark.parametrize("shapes", [[(3,)], [(8, 8), (8,)]], ids=str)
def test_a_gradient_of_zero_gives_an_update_of_zero_whatever_the_rounding(make, shapes):
    grads = [0.7 + noise(1600, *shape, seed=seed) for seed, shape in enumerate(shapes)]
    for leaf in grads:
        leaf[3::4] = 0
    for updates in scan(make(), [leaf[0] for leaf in grads], grads)[0]:
        assert np.isfinite(updates).all() and not updates[3::4].any() and updates[::4].all()


UNIT = np.linspace(0, 1, 100)
DESIGNS = {
    "degree 7": np.vander(UNIT, 8),
    "degree 5": np.vander(UNIT, 6),
    "years": np.vander(1950 + 70 * UNIT, 2),
    "years and more": np.c_[np.vander(1950 + 70 * UNIT, 2), noise(100, 2)],
}


@each_matrix_rule
@pytest.mark.parametrize("name", DESIGNS)
@quick("degree 5-matrix_rprop", "years and more-matrix_rprop")
def test_badly_conditioned_least_squares_is_solved_and_then_solved_for_new_targets(make, name):
    x, ys = np.float32(DESIGNS[name]), np.float32([np.sin(6 * UNIT), 3 - UNIT**2])
    ys += 0.05 * noise(2, 100, seed=1)

    def gradient(w, t):
        return jax.value_and_grad(lambda w: jnp.sum((x @ w - jnp.array(ys)[t // 5000]) ** 2))(w)

    tx = make() if make is matrix_rprop else make(max_step_size=np.inf)
    path, _ = walk(tx, jnp.zeros(x.shape[1]), gradient, 10_000)
    least = np.linalg.lstsq(np.float64(x), np.float64(ys.T))[1]
    found = ((np.float64(path)[[4999, -1]] @ x.T - ys) ** 2).sum(1)
    assert (found < 1.01 * least).all()
