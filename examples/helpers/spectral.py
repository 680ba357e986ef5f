"""True solutions of equations that are periodic in x, for x in [−1, 1] and t in [0, 1]."""

import numpy as np
from scipy.integrate import solve_ivp

VISCOSITY, DISPERSION, DIFFUSION = 0.01 / np.pi, 0.022**2, 1e-4


def solve(start, rate, modes):
    """A grid of (t, x), and u on it. `rate(u, d)` gives uₜ, where d(n) is u's nth derivative."""
    x, t = np.linspace(-1, 1, modes, endpoint=False), np.linspace(0, 1, 51)
    waves = 1j * np.pi * np.arange(modes // 2 + 1)

    def slope(_, u):
        spectrum = np.fft.rfft(u)
        return rate(u, lambda order: np.fft.irfft(waves**order * spectrum))

    u = solve_ivp(slope, (0, 1), start(x), "DOP853", t, rtol=1e-8, atol=1e-10).y.T
    grid, kept = np.stack(np.meshgrid(t, x, indexing="ij"), -1), slice(None, None, modes // 256)
    return np.float32(grid[:, kept]), np.float32(u[:, kept])


def burgers(viscosity=VISCOSITY):
    modes = 2048 if viscosity < 0.02 else 256  # a wider shock needs fewer, and more would be stiff
    return solve(lambda x: -np.sin(np.pi * x), lambda u, d: viscosity * d(2) - u * d(1), modes)


def korteweg_de_vries():
    return solve(lambda x: np.cos(np.pi * x), lambda u, d: -u * d(1) - DISPERSION * d(3), 256)


def allen_cahn():
    return solve(
        lambda x: x**2 * np.cos(np.pi * x), lambda u, d: DIFFUSION * d(2) + 5 * u - 5 * u**3, 2048
    )
