"""The rules in float64 NumPy, written from their formulas. Each returns one step for each row."""

from functools import reduce

import numpy as np


def rmsprop(
    grads,
    learning_rate,
    decay=0.9,
    eps=1e-8,
    initial_scale=0.0,
    eps_in_sqrt=True,
    centered=False,
    momentum=None,
    nesterov=False,
    bias_correction=False,
    lr_in_momentum=True,
):
    v, m, b, steps = initial_scale, 0.0, 0.0, []
    for t, g in enumerate(np.asarray(grads) * np.float64(1)):
        lr = float(learning_rate(t)) if callable(learning_rate) else learning_rate
        v = decay * v + (1 - decay) * np.abs(g) ** 2
        m = decay * m + (1 - decay) * g if centered else 0.0
        s = (v - np.abs(m) ** 2) / (1 - decay ** (t + 1) if bias_correction else 1)
        u = g / np.sqrt(s + eps) if eps_in_sqrt else g / (np.sqrt(s) + eps)
        inside, outside = (lr, 1) if lr_in_momentum else (1, lr)
        b = (momentum or 0) * b + inside * u
        steps.append(outside * (inside * u + momentum * b if nesterov else b))
    return np.array(steps)


def rprop(
    grads,
    learning_rate,
    eta_minus=0.5,
    eta_plus=1.2,
    min_step_size=1e-6,
    max_step_size=50.0,
    variant="irprop-",
    values=None,
):
    """Returns the steps, and the step sizes after each."""
    grads = np.asarray(grads, np.float64)
    steps, sizes = np.zeros_like(grads), np.zeros_like(grads)
    for i in range(grads.shape[1]):
        size, stored = learning_rate, 0
        for t, sign in enumerate(np.sign(grads[:, i])):
            if sign * stored > 0:
                size = min(eta_plus * size, max_step_size)
            elif sign * stored < 0:
                size = max(eta_minus * size, min_step_size)
            if sign * stored >= 0 or variant == "rprop-":
                steps[t, i], stored = sign * size, sign
            else:
                undo = variant == "rprop+" or (variant == "irprop+" and values[t] > values[t - 1])
                steps[t, i], stored = -steps[t - 1, i] if undo else 0, 0
            sizes[t, i] = size
    return steps, sizes


def smorms3(grads, learning_rate, eps=1e-16):
    n, m, v, steps = 1.0, 0.0, 0.0, []
    for t, g in enumerate(np.asarray(grads) * np.float64(1)):
        lr = float(learning_rate(t)) if callable(learning_rate) else learning_rate
        r = 1 / (n + 1)
        m, v = (1 - r) * m + r * g, (1 - r) * v + r * np.abs(g) ** 2
        x = np.abs(m) ** 2 / (v + eps)
        steps.append(g * np.minimum(lr, x) / (np.sqrt(v) + eps))
        n = 1 + n * (1 - x)
    return np.array(steps)


def _unit(arrays):
    size = np.sqrt(sum((x**2).sum() for x in arrays))
    return [x / size if size else x for x in arrays]


def _gamma(c, eta_minus, eta_plus):
    shrink = max(eta_minus, 0.5)
    return (eta_plus + shrink - eta_minus if c > 0 else shrink) ** (abs(c) / 2)


def matrix_rprop(gradient, start, length, first=None, eta_minus=0.2, eta_plus=1.2, bounds=None):
    """The weights and each one's reach after each step. It retreats from a gradient of NaN."""
    w = origin = np.array(start, np.float64)
    b = np.diag(np.where(w == 0, 0.01, 0.01 * abs(w)) if first is None else first * np.ones_like(w))
    (low, high), last, rows = bounds or (-np.inf, np.inf), 0 * w, []
    for t in range(length):
        g = np.array(gradient(w, t), np.float64)
        if np.isnan(g).any():
            w, b = origin + eta_minus * (w - origin), eta_minus * b
        else:
            is_active = ((w <= low) & (g > 0)) | ((w >= high) & (g < 0))
            g[is_active] = last[is_active] = 0
            if g.any() and last.any():
                (u,), (v,) = _unit([b.T @ g]), _unit([b.T @ last])
                h, f = (u + v) / 2, (u - v) / 2
                change = (eta_plus - 1) * np.outer(h, h) + (eta_minus - 1) * np.outer(f, f)
                b = np.where(
                    g[:, None] == 0, b, _gamma(u @ v, eta_minus, eta_plus) * (b + b @ change)
                )
            origin, last = w, g
            w = np.clip(w - np.where(is_active, 0, b @ _unit([b.T @ g])[0]), low, high)
        rows.append((w, np.linalg.norm(b, axis=1)))
    return tuple(np.array(column) for column in zip(*rows, strict=True))


def kronecker_rprop(
    grads, first=0.01, eta_minus=0.2, eta_plus=1.2, ceiling=1.0, block_size=512, start=None
):
    """The steps for a stream of lists of arrays. It multiplies out each block of B.

    With a `start`, of each leaf's factors and its last gradient, it is the rule of release 0.4.
    """
    shapes = [[n for n in g.shape if n > 1] or [1] for g in grads[0]]
    blocks = [[min(first, ceiling) ** (1 / len(s)) * np.eye(n) for n in s] for s in shapes]
    blocks, last = start or (blocks, [0 * g for g in grads[0]])
    floor, steps = 0 if start else 0.1, []

    def direction(gs):
        return _unit([reduce(np.kron, b).T @ g.ravel() for b, g in zip(blocks, gs, strict=True)])

    for gs in grads:
        us, vs = direction(gs), direction(last)
        gamma = _gamma(np.hstack(us) @ np.hstack(vs), eta_minus, eta_plus)
        for block, shape, g, u, v in zip(blocks, shapes, gs, us, vs, strict=True):
            for axis, n in enumerate(shape if np.hstack(vs).any() and g.any() else []):
                h, f, rows = (
                    np.moveaxis(x.reshape(shape), axis, 0).reshape(n, -1)
                    for x in ((u + v) / 2, (u - v) / 2, g)
                )
                e = (h**2 + f**2).sum() + floor * g.size / sum(x.size for x in gs)
                change = ((eta_plus - 1) * h @ h.T + (eta_minus - 1) * f @ f.T) / e
                change = change * in_one_block(n, g.size, block_size)
                new = gamma ** (1 / len(shape)) * block[axis] @ (np.eye(n) + change)
                block[axis] = np.where(rows.any(1)[:, None], new, block[axis])
        moves = zip(blocks, direction(gs), gs, strict=True)
        steps.append([(g != 0) * (reduce(np.kron, b) @ u).reshape(g.shape) for b, u, g in moves])
        for block in blocks:
            each = min(np.prod([abs(x).max() for x in block]), ceiling) ** (1 / len(block))
            block[:] = [x * each / abs(x).max() for x in block]
        last = gs
    return [np.array(column) for column in zip(*steps, strict=True)]


def in_one_block(n, size, block_size):
    """For each pair of indices along an axis of n, whether they are in one block."""
    count = -(-n // min(block_size, max(size, 2**18) // n))
    labels = np.arange(n) // -(-n // count)
    return labels[:, None] == labels


def _along_each(factors, x):
    for axis, factor in enumerate(factors):
        x = np.moveaxis(np.tensordot(factor, x, (1, axis)), 0, axis)
    return x


def kronecker_rmsprop(grads, rate, decay=0.98, momentum=0.98, damping=1e-5, block_size=512):
    """The steps for a stream of lists of arrays, none of which is all 0."""

    def ms(*arrays):
        return np.mean(np.hstack([x.ravel() for x in arrays]) ** 2)

    factors = [[np.eye(n) for n in g.shape] for g in grads[0]]
    bs, v, r, steps = [0.0] * len(factors), np.ones(len(factors)), None, []
    for gs in grads:
        ws = [_along_each([x.T for x in own], g) for own, g in zip(factors, gs, strict=True)]
        mean = ms(*(w / np.sqrt(x) for w, x in zip(ws, v, strict=True)))
        r = mean if r is None else 0.9 * r + 0.1 * mean
        v = decay * v + (1 - decay) * np.array(list(map(ms, ws))) / r
        v, r, es, ds = v / np.median(v), r * np.median(v), [], []
        for i, (g, own) in enumerate(zip(gs, factors, strict=True)):
            u = ws[i] / np.sqrt(v[i] * r)
            for axis, n in enumerate(g.shape):
                f, left = np.moveaxis(u - (1 - momentum) * bs[i], axis, 0).reshape(n, -1), own[axis]
                c = (f @ f.T / f.shape[1] + damping * ms(g) / (v[i] * r) * left.T @ left) / ms(u)
                is_kept = in_one_block(n, g.size, block_size)
                c = is_kept * c - np.trace(c) / n * np.eye(n)
                norms = np.sqrt(is_kept @ (c**2).sum(1)) + 1e-300  # of each row's block
                left = left - np.minimum((1 - decay) / 2, 0.25 / norms)[:, None] * left @ c
                own[axis] = left / np.sqrt((left**2).sum() / n)
            bs[i] = momentum * bs[i] + u
            es.append(0.95 * bs[i] + 0.05 * u / (1 - momentum))
            ds.append((g != 0) * _along_each(own, es[i]) * np.clip(v[i] ** -0.5, 1 / 3, 3))
        steps.append([rate * d * np.sqrt(ms(*es) / max(ms(*ds), ms(d) / 9)) for d in ds])
    return [np.array(column) for column in zip(*steps, strict=True)]
