"""A case for each rule of the check that no ordinary fit would miss."""

import jax.numpy as jnp
import numpy as np
import pytest
from problems import CLASSICS
from support import noise, slow

from optax_rms import minimize

T = np.linspace(0, 1.15, 24)


def status_at(fun, start, **options):
    """The verdict on the start itself."""
    return str(minimize(fun, np.array(start, float), max_steps=1, **options).status)


def test_a_minimum_like_that_of_a_fourth_power():
    assert status_at(lambda w: 1 + (w[0] - 1) ** 4 + (w[1] - w[0]) ** 2, [1, 1]) == "converged"
    assert status_at(lambda w: 1 + (w - 1) ** 4, 1) == "converged"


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


@slow
def test_a_minimum_just_inside_a_bound_keeps_its_standard_error():
    result = minimize(lambda w: 1 + (w - 1e-4) ** 2 / 2, 1.0, bounds=(0, None), tolerance=0.0)
    assert result.converged and result.standard_errors("nll") == pytest.approx(1, rel=1e-3)


def test_a_fall_within_the_first_rung_is_seen():
    assert status_at(lambda w: 1 + jnp.abs(1e6 * w - 1) ** 3 - 3e12 * w**2, 0) == "out of steps"


def test_a_loss_that_cancels_to_zero_still_has_its_curvature():
    result = minimize(lambda w: 1 - jnp.cos(w - 0.3), 1.0)
    assert result.converged and result.standard_errors("nll") == pytest.approx(1, rel=0.01)


def test_a_loose_tolerance_does_not_blur_the_curvature():
    for start in np.linspace(-1, 2, 12):
        result = minimize(lambda w: 9 + jnp.exp(5 * w) / 25 - w / 2.5, start, tolerance=0.01)
        error, curvature = result.standard_errors("nll"), np.exp(5 * float(result.params))
        assert result.converged and not abs(error * curvature**0.5 - 1) > 0.01


def test_a_rough_model_gets_a_second_try():
    result = minimize(lambda w: 9 + jnp.exp(5 * w) / 25 - w / 2.5, 0.15, tolerance=1e-3)
    assert result.standard_errors("nll") == pytest.approx(0.5**0.5, rel=0.01)


def test_a_curvature_that_holds_only_very_near():
    result = minimize(lambda w: 1 + w**2 / 2 + 1000 * w**4, 0.0)
    assert result.standard_errors("nll") == pytest.approx(1, rel=0.01)


def test_a_tail_that_is_just_above_the_noise():
    for start in np.linspace(12.5, 14, 16):
        assert status_at(lambda w: 1 + jnp.exp(-w), start) != "converged"


def three_decays_converge(seed, scatter=0, **options):
    def fun(w, y):
        return jnp.sum((jnp.exp(-T[:, None] * w[1::2]) @ w[::2] - y) ** 2)

    truth = np.array([0.1, 1, 0.86, 3, 1.56, 5]) * (1 + 0.02 * noise(6, seed=seed))
    y = np.exp(-T[:, None] * truth[1::2]) @ truth[::2] + scatter * noise(24, seed=seed)
    return bool(minimize(fun, truth, y, **options).converged)


@slow
def test_three_decays_whose_valley_is_bent_in_several_directions():
    assert sum(three_decays_converge(seed, max_steps=1) for seed in range(20)) >= 15


@slow
def test_three_noisy_decays_need_a_second_newton_step_to_reach_the_valley_s_floor():
    assert sum(three_decays_converge(seed, 3e-5) for seed in range(40)) >= 15


def test_a_slope_that_shows_only_far_beyond_the_weights():
    assert status_at(CLASSICS["brown"][0], [1, 1]) == "out of steps"


def test_weights_that_cancel_are_not_walked_until_they_overflow():
    def fun(w):
        return jnp.sum(
            jnp.exp(0.3 * w[0] + 0.7 * w[1] + w[2] * T) - 2 * (0.3 * w[0] + 0.7 * w[1] + w[2] * T)
        )

    assert minimize(fun, np.ones(3)).converged


def test_the_end_of_the_domain_counts_as_a_bound():
    assert status_at(lambda w: 1 + (w - 1) ** 4 + 0 * jnp.sqrt(1.01 - w), 1) == "converged"


def test_a_kink_in_a_curved_loss():
    assert status_at(lambda w: 1 + w**2 + 0.1 * jnp.abs(w), 0) == "stalled at a kink"


def test_a_maximum_that_is_far_wider_than_the_start():
    assert minimize(lambda w: 1 + ((w / 1e5) ** 2 - 1) ** 2, 1.0).value == pytest.approx(1)


def test_a_plateau_that_ends_just_before_the_domain_does():
    assert status_at(lambda w: 1 + jnp.exp(-jnp.sqrt(w)), 700) == "stalled where flat"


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


@pytest.mark.parametrize("variant", ["matrix", "irprop+"])
@slow
def test_many_correlated_features_get_their_standard_errors(variant):
    x = np.cumsum(noise(600, 150), 1) / 12
    labels = x @ noise(150, seed=1) > 0

    def loss(w):
        return w @ w / 2 + jnp.sum(jnp.logaddexp(0, x @ w) - labels * (x @ w))

    result = minimize(loss, np.zeros(150), variant=variant)
    chances = 1 / (1 + np.exp(-np.float64(x) @ np.float64(result.params)))
    covariance = np.linalg.inv(np.eye(150) + x.T @ ((chances * (1 - chances))[:, None] * x))
    assert result.standard_errors("nll") == pytest.approx(np.diag(covariance) ** 0.5, rel=0.01)


def test_a_weight_that_a_bound_held_moves_again_after_a_restart():
    def fun(w):  # it starts on a saddle, where the second weight is held
        return (w[0] ** 2 - 1) ** 2 + (w[1] + 0.5 - 2 * w[0] ** 2) ** 2

    result = minimize(fun, [0.0, 0.0], bounds=([None, 0], None))
    assert result.converged and result.params[1] == pytest.approx(1.5, rel=1e-3)


@pytest.mark.parametrize("others", [0, 50], ids=["alone", "among weak weights"])
@slow
def test_a_tail_among_many_weights_is_no_minimum_though_weak_weights_are(others):
    stiffness = np.where(np.arange(599) < others, 1e-6, 1)

    def fun(w, has_tail):
        last = jnp.where(has_tail, jnp.exp(-w[-1]), 1e-6 * (w[-1] - 1) ** 2)
        return 1 + jnp.sum(stiffness * (w[:-1] - 1) ** 2) + last

    for end in (16, 20, 30, 60):
        start = np.r_[np.ones(599), end]
        assert not minimize(fun, start, jnp.bool_(True), max_steps=1).converged
    result = minimize(fun, np.zeros(600), jnp.bool_(False))
    assert result.converged and result.value == pytest.approx(1, abs=2e-6)
