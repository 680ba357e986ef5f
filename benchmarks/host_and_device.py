"""Splits a GPU's step between the host and the device, for each way to lay out the parameters.

The model is a transformer of 17M parameters in 76 leaves. The device's time is that of its kernels
in the profiler's trace. Where the step takes longer than that, the host is what holds it up.
"""

import gzip
import json
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jax_steps import gradients
from recipes import RATE, transformer

import optax_rms

SHAPES, TOKENS, STEPS = transformer(384, 6, 16384, 256), (2, 256), 20


def loss(params, tokens):
    def norm(x, scale, bias):
        return jax.nn.standardize(x) * scale + bias

    words, places, *last = params[:4]
    x = words[tokens] + places
    for start in range(4, len(params), 12):
        s1, b1, s2, b2, w_qkv, b_qkv, w_out, b_out, w_up, b_up, w_down, b_down = params[start:][:12]
        q, k, v = jnp.split((norm(x, s1, b1) @ w_qkv + b_qkv).reshape(*tokens.shape, 18, -1), 3, 2)
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ w_out + b_out
        x += jax.nn.gelu(norm(x, s2, b2) @ w_up + b_up) @ w_down + b_down
    logits = norm(x, *last) @ words.T
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()


def gathered(params):
    """The vectors as one array beside the matrices, and the way back."""
    small, unravel = ravel_pytree([leaf if leaf.ndim < 2 else None for leaf in params])

    def restore(parts):
        return [a if b is None else b for a, b in zip(unravel(parts[0]), parts[1], strict=True)]

    return (small, [None if leaf.ndim < 2 else leaf for leaf in params]), restore


LAYOUTS = {
    "76 leaves": lambda params: (params, lambda params: params),
    "The 50 vectors gathered": gathered,
    "One flat array": ravel_pytree,
}


def kernel_seconds(folder):
    """The time for which the device was busy, in a trace."""
    (path,) = Path(folder).rglob("*.trace.json.gz")
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    spans = sorted(
        (e["ts"], e["ts"] + e["dur"]) for e in events if "kernel_details" in e.get("args", {})
    )
    busy = end = 0
    for start, stop in spans:
        busy, end = busy + max(stop - max(start, end), 0), max(stop, end)
    return busy / 1e6


def measure(layout, is_whole, repeats=1):
    """The milliseconds of a step, of its kernels, and of the call that queues it."""
    tx, tokens = optax_rms.rmsprop(RATE), np.random.default_rng(0).integers(16384, size=TOKENS)
    params, restore = LAYOUTS[layout]([0.02 * leaf for leaf in gradients(SHAPES)])
    inputs = jnp.asarray(tokens) if is_whole else jax.tree.map(jnp.copy, params)

    def step(carry, inputs):
        grads = jax.grad(lambda p: loss(restore(p), inputs))(carry[0]) if is_whole else inputs
        updates, state = tx.update(grads, carry[1])
        return optax.apply_updates(carry[0], updates), state

    def several(carry, inputs):
        return jax.lax.fori_loop(0, repeats, lambda _, carry: step(carry, inputs), carry)

    compiled, carry = (
        jax.jit(several if repeats > 1 else step, donate_argnums=0),
        (params, tx.init(params)),
    )

    def burst():
        nonlocal carry
        start, calls = time.perf_counter(), []
        for _ in range(STEPS // repeats):
            before = time.perf_counter()
            carry = compiled(carry, inputs)
            calls.append(time.perf_counter() - before)
        jax.block_until_ready(carry)
        return (time.perf_counter() - start) / STEPS, calls[0] / repeats

    wall, host = np.median([burst() for _ in range(11)], axis=0)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            burst()
        return 1e3 * wall, 1e3 * kernel_seconds(folder) / STEPS, 1e3 * host


if __name__ == "__main__":
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for is_whole, title in enumerate(["The update alone", "A whole training step"]):
        print(f"\n| {title} | ms | Kernels, ms | One call, ms |\n|---|--:|--:|--:|")
        rows = [(name, name, 1) for name in LAYOUTS] + [("Ten steps in each call", "76 leaves", 10)]
        for name, layout, repeats in rows:
            cells = " | ".join(f"{ms:.2f}" for ms in measure(layout, is_whole, repeats))
            print(f"| {name} | {cells} |", flush=True)
