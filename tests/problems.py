"""Things to minimize: classic test functions from their formulas, and fits to real data."""

import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_breast_cancer, load_diabetes, load_iris


def of_two(formula):
    return lambda w: formula(w[0], w[1])


def rosenbrock(w):
    return jnp.sum(100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2)


def beale(x, y):
    return sum((c - x + x * y**n) ** 2 for n, c in enumerate([1.5, 2.25, 2.625], start=1))


def branin(x, y):
    valley = y - 5.1 * x**2 / (4 * np.pi**2) + 5 * x / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * jnp.cos(x) + 10


def goldstein_price(x, y):
    first = 1 + (x + y + 1) ** 2 * (19 - 14 * x + 3 * x**2 - 14 * y + 6 * x * y + 3 * y**2)
    rest = 18 - 32 * x + 12 * x**2 + 48 * y - 36 * x * y + 27 * y**2
    return first * (30 + (2 * x - 3 * y) ** 2 * rest)


def powell(w):
    a, b, c, d = w
    return (a + 10 * b) ** 2 + 5 * (c - d) ** 2 + (b - 2 * c) ** 4 + 10 * (a - d) ** 4


def wood(w):
    a, b, c, d = w
    valleys = 100 * (b - a**2) ** 2 + (1 - a) ** 2 + 90 * (d - c**2) ** 2 + (1 - c) ** 2
    return valleys + 10 * (b + d - 2) ** 2 + (b - d) ** 2 / 10


def zakharov(w):
    tilt = jnp.sum(jnp.arange(1, len(w) + 1) * w) / 2
    return jnp.sum(w**2) + tilt**2 + tilt**4


def powell_badly_scaled(x, y):
    return (1e4 * x * y - 1) ** 2 + (jnp.exp(-x) + jnp.exp(-y) - 1.0001) ** 2


def easom(x, y):
    return -jnp.cos(x) * jnp.cos(y) * jnp.exp(-((x - np.pi) ** 2) - (y - np.pi) ** 2)


# The function, a start in the basin of its least value, and that value.
CLASSICS = {
    "sphere": (lambda w: jnp.sum(w**2), [3, -4, 5], 0),
    "booth": (of_two(lambda x, y: (x + 2 * y - 7) ** 2 + (2 * x + y - 5) ** 2), [0, 0], 0),
    "matyas": (of_two(lambda x, y: 0.26 * (x**2 + y**2) - 0.48 * x * y), [5, 2], 0),
    "himmelblau": (of_two(lambda x, y: (x**2 + y - 11) ** 2 + (x + y**2 - 7) ** 2), [0, 0], 0),
    "beale": (of_two(beale), [1, 0], 0),
    "branin": (of_two(branin), [2, 4], 5 / (4 * np.pi)),
    "goldstein-price": (of_two(goldstein_price), [0.1, -0.9], 3),
    "zakharov": (zakharov, [1, 2, 3, 4], 0),
    "trid": (lambda w: jnp.sum((w - 1) ** 2) - jnp.sum(w[1:] * w[:-1]), [0] * 6, -50),
    "brown": (of_two(lambda x, y: (x - 1e6) ** 2 + (y - 2e-6) ** 2 + (x * y - 2) ** 2), [1, 1], 0),
    "rosenbrock": (rosenbrock, [-1.2, 1], 0),
    "rosenbrock-far": (rosenbrock, [100, 100], 0),
    "wood": (wood, [-3, -1, -3, -1], 0),
    "powell": (powell, [3, -1, 0, 1], 0),
    "powell-badly-scaled": (of_two(powell_badly_scaled), [0, 1], 0),
    "bukin": (
        of_two(lambda x, y: 100 * abs(y - x**2 / 100) ** 0.5 + abs(x + 10) / 100),
        [-8, 2],
        0,
    ),
    "easom-far": (of_two(easom), [60, 60], -1),
}

_X, _Y = load_diabetes(return_X_y=True)
X, Y = (_X - _X.mean(0)) / _X.std(0), (_Y - _Y.mean()) / _Y.std()


def least_squares(w):
    return jnp.mean((X @ w - Y) ** 2)


def absolute_deviations(w):
    return jnp.mean(jnp.abs(X @ w - Y))


def gaussian_process(log_settings):
    length, signal, noise = jnp.exp(log_settings)
    distances = ((X[:60, None] - X[:60]) ** 2).sum(-1)
    kernel = signal**2 * jnp.exp(-distances / (2 * length**2)) + noise**2 * jnp.eye(60)
    return (Y[:60] @ jnp.linalg.solve(kernel, Y[:60]) + jnp.linalg.slogdet(kernel)[1]) / 120


def normal_likelihood(w, data=load_breast_cancer().data[:, 19]):  # noqa: B008
    """The variance is 7e-6, so the first steps make it negative."""
    return jnp.mean((data - w[0]) ** 2 / w[1] + jnp.log(w[1])) / 2


def logistic_regression(features, labels):
    def loss(w):
        logits = features @ w[1:] + w[0]
        return jnp.mean(jnp.logaddexp(0, logits) - labels * logits) + 1e-3 * w[1:] @ w[1:]

    return loss


_CANCER, _IRIS = load_breast_cancer(), load_iris()
# The loss, the start, and the bounds for us and for SciPy.
FITS = {
    "non-negative least squares": (least_squares, np.zeros(10), (0.0, None), [(0, None)] * 10),
    "Gaussian process": (gaussian_process, np.zeros(3), None, None),
    "likelihood": (normal_likelihood, np.array([0, 0.005]), None, [(None, None), (1e-9, None)]),
    "unscaled iris": (logistic_regression(_IRIS.data, _IRIS.target == 2), np.zeros(5), None, None),
    "unscaled diabetes": (
        logistic_regression(load_diabetes(scaled=False).data[:, :4], _Y > 140),
        np.zeros(5),
        None,
        None,
    ),
}
# Its 30 features span six decades and are strongly correlated.
unscaled_cancer = logistic_regression(_CANCER.data, _CANCER.target)
