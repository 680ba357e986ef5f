"""A case for each rule of the check that no ordinary fit would miss."""

import jax.numpy as jnp
import numpy as np
import pytest
from support import noise, slow

from optax_rms import minimize

T = np.linspace(0, 1.15, 24)


def status_at(fun, start, **options):
    """The verdict on the start itself."""
    return str(minimize(fun, np.array(start, float), max_steps=1, **options).status)


def test_a_minimum_like_that_of_a_fourth_power():
    assert status_at(lambda w: 1 + (w[0] - 1) ** 4 + (w[1] - w[0]) ** 2, [1, 1]) == "converged"


def test_a_rise_that_comes_only_far_away_is_a_plateau():
    assert status_at(lambda w: 1 + ((w - 1) / 1000) ** 4, 1) == "stalled where flat"


def test_a_rise_that_comes_much_later_on_one_side_is_a_plateau():
    def fun(w):
        return 1 + jnp.where(w > 1, 1e9, 1) * (w - 1) ** 4

    assert status_at(fun, 1) == "stalled where flat"


def test_a_plateau_that_ends_just_before_a_bound():
    fun, box = lambda w: 1 + jnp.exp(-40 * w), (0, 1000)
    assert status_at(fun, 3, bounds=box) == "stalled where flat"
    assert status_at(fun, 1, bounds=box) == "stalled where flat"


def test_a_minimum_just_inside_a_bound_keeps_its_standard_error():
    result = minimize(lambda w: 1 + (w - 1e-4) ** 2 / 2, 1.0, bounds=(0, None), tolerance=0.0)
    assert result.converged and result.standard_errors("nll") == pytest.approx(1, rel=1e-3)


def test_a_fall_within_the_first_rung_is_seen():
    assert status_at(lambda w: 1 + jnp.abs(1e6 * w - 1) ** 3 - 3e12 * w**2, 0) == "out of steps"


def test_a_loss_that_cancels_to_zero_still_has_its_curvature():
    result = minimize(lambda w: 1 - jnp.cos(w - 0.3), 1.0)
    assert result.converged and result.standard_errors("nll") == pytest.approx(1, rel=0.01)


def test_a_loose_tolerance_does_not_blur_the_curvature():
    result = minimize(lambda w: 1 + jnp.cosh(30 * w) / 900, 0.1, tolerance=0.1)
    assert result.converged and np.isfinite(result.standard_errors("nll"))


def test_a_pole_on_a_bound_is_no_minimum():
    assert minimize(jnp.log, 0.5, bounds=(0, 1)).status == "unbounded"
    assert not minimize(lambda w: jnp.where(w > 0, jnp.log(w), 0), 0.5, bounds=(0, 1)).converged


def test_a_plateau_beside_a_weight_that_it_has_nothing_to_do_with():
    def fun(w):
        return 1 + jnp.exp(-w[0]) + (w[1] - 1) ** 2 + (w[2] - w[1]) ** 2

    assert "flat, in params[0]." in minimize(fun, np.ones(3)).message


def test_a_bent_valley_with_a_true_minimum():
    def fun(w, y):
        return jnp.sum((w[0] * jnp.exp(w[1] / (100 * T + 50 + w[2])) - y) ** 2)

    truth = np.array([0.0056, 6181, 345])
    clean = truth[0] * np.exp(truth[1] / (100 * T + 50 + truth[2]))
    results = [minimize(fun, 1.01 * truth, clean + 3 * noise(24, seed=seed)) for seed in range(10)]
    assert sum(bool(result.converged) for result in results) >= 9


@slow
def test_a_weak_direction_among_many_does_not_hide_a_plateau():
    def fun(w):
        rest = jnp.sum((w[4:] - 1) ** 2) + (w[0] + w[1] - 2) ** 2 + (w[2] + w[3] - 2) ** 2
        return 1e-3 + rest + 1e-7 * (w[0] - w[1]) ** 2 + jnp.exp(w[3] - w[2] - 30)

    assert status_at(fun, np.ones(600)) != "converged"


def test_a_weight_that_a_bound_held_moves_again_after_a_restart():
    def fun(w):  # it starts on a saddle, where the second weight is held
        return (w[0] ** 2 - 1) ** 2 + (w[1] + 0.5 - 2 * w[0] ** 2) ** 2

    result = minimize(fun, [0.0, 0.0], bounds=([None, 0], None))
    assert result.converged and result.params[1] == pytest.approx(1.5, rel=1e-3)
