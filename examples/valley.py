"""Both Rprops in Rosenbrock's valley, and on a small network beside L-BFGS."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from helpers import loop, mlp, report
from jax.flatten_util import ravel_pytree

import optax_rms

START, STEPS, NETWORK_STEPS = np.array([-1.2, 1.0]), 100, 300
X = np.linspace(-3, 3, 100)[:, None]
RULES = {
    "Rprop": optax_rms.rprop(0.01, min_step_size=0.0, variant="irprop+"),
    "Matrix Rprop": optax_rms.matrix_rprop(),
}
COLOURS = {"Rprop": "C1", "Matrix Rprop": "C0", "SciPy's L-BFGS-B": "0.4"}


def rosenbrock(w, _=None):
    return 100 * (w[1] - w[0] ** 2) ** 2 + (1 - w[0]) ** 2


def network_loss(params, _=None):
    return jnp.mean((mlp.apply(params, X) - np.sin(2 * X)) ** 2)


def lbfgs_losses(params):
    """The loss at each evaluation, including those of its line searches."""
    start, unravel = ravel_pytree(params)
    both, losses = jax.jit(jax.value_and_grad(lambda w: network_loss(unravel(w)))), []

    def noting(w):
        value, gradient = jax.device_get(both(w))
        losses.append(value)
        return value, gradient

    options = {"maxfun": NETWORK_STEPS, "ftol": 0, "gtol": 0}
    scipy.optimize.minimize(noting, start, jac=True, method="L-BFGS-B", options=options)
    return np.array(losses[:NETWORK_STEPS])


def run():
    """Each rule's weights and states in the valley, and the network's least loss so far."""
    with jax.enable_x64(True):
        paths = {
            name: loop.train(tx, rosenbrock, START, np.arange(STEPS), lambda *both: both)[2]
            for name, tx in RULES.items()
        }
        params = mlp.init(0, 1, 20, 1)
        losses = {
            name: loop.train(tx, network_loss, params, np.arange(NETWORK_STEPS))[1]
            for name, tx in RULES.items()
        }
        losses["SciPy's L-BFGS-B"] = lbfgs_losses(params)
        return jax.device_get(paths), {n: np.minimum.accumulate(x) for n, x in losses.items()}


def show(results):
    paths, losses = results
    figure, (left, right) = report.panels(2)
    grid = np.meshgrid(np.linspace(-1.5, 1.4, 300), np.linspace(-0.3, 1.5, 300))
    left.contour(*grid, rosenbrock(grid), np.logspace(0, 2.5, 6), colors="0.85", linewidths=0.8)
    for name, (path, _) in reversed(paths.items()):
        left.plot(*np.vstack([START, path]).T, ".-", ms=3, lw=0.8, color=COLOURS[name], label=name)
    path, states = paths["Matrix Rprop"]
    angles = np.linspace(0, 2 * np.pi, 60)
    for step in range(15, 75, 7):  # B takes a circle to all the moves that it could make
        moves = states.step_matrix[step] @ [np.cos(angles), np.sin(angles)]
        left.plot(*(path[step - 1][:, None] + 2 * moves), color="black", lw=0.8)
    left.plot(1, 1, "*", color="black", ms=9)
    left.set(title=f"{STEPS} steps in Rosenbrock's valley", xlim=(-1.5, 1.4), ylim=(-0.3, 1.5))
    left.legend(loc="upper center")
    for name, curve in losses.items():
        right.semilogy(curve, color=COLOURS[name], label=name)
    right.set(title="A network of 61 weights fits a sine", xlabel="Gradients", ylabel="Least loss")
    right.legend()
    rows = [[name, f"{curve[-1]:.1e}"] for name, curve in losses.items()]
    report.print_table(["Rule", f"The network's loss after {NETWORK_STEPS} gradients"], rows)
    report.save(figure, __file__)


if __name__ == "__main__":
    show(run())
