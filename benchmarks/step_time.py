"""Times a jitted, donated update plus `apply_updates`, beside optax and PyTorch.

The optimizers take turns, so that each sees the same machine. Read the ratios, not the times.
"""

import argparse
import platform
import statistics
import time
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_rms
from optax_rms import presets

RATE = 1e-3
HEAVY = {"centered": True, "momentum": 0.9}


def transformer(width, layers, vocabulary=0, context=0):
    """The shapes of a GPT-2's leaves."""
    block = [(width,)] * 4
    for inputs, outputs in [(1, 3), (1, 1), (1, 4), (4, 1)]:
        block += [(inputs * width, outputs * width), (outputs * width,)]
    ends = [(vocabulary, width), (context, width), (width,), (width,)] if vocabulary else []
    return ends + block * layers


TREES = {
    "124M": transformer(768, 12, 50257, 1024),
    "17M": transformer(384, 6, 16384, 256),
    "1.7M": transformer(128, 6, 4096, 128),
    "600-leaves": transformer(32, 50),
}


def jax_rows():
    """Each row's name, its optimizer, and the optax and PyTorch rows that it is compared with."""
    rms, rp = ("optax.rmsprop", "torch RMSprop"), ("optax.rprop", "torch Rprop")
    heavy = "optax.rmsprop centered, momentum"
    decayed = optax.chain(
        optax.add_decayed_weights(0.01),
        optax.scale_by_rms(0.99, eps_in_sqrt=False),
        optax.trace(0.9),
        optax.scale(-RATE),
    )
    yield "optax.sgd", optax.sgd(RATE), ()
    yield rp[0], optax.rprop(RATE), ()
    yield "rprop", optax_rms.rprop(RATE), rp
    for variant in ("rprop-", "rprop+", "irprop+"):
        yield f"rprop {variant}", optax_rms.rprop(RATE, variant=variant), rp
    yield "rprop 16bit", optax_rms.rprop(RATE, storage="16bit"), rp
    yield rms[0], optax.rmsprop(RATE), ()
    yield "rmsprop", optax_rms.rmsprop(RATE), rms
    for storage in ("16bit", "8bit"):
        yield f"rmsprop {storage}", optax_rms.rmsprop(RATE, storage=storage), rms
    yield heavy, optax.rmsprop(RATE, **HEAVY), ()
    yield "rmsprop centered, momentum", optax_rms.rmsprop(RATE, **HEAVY), (heavy,)
    yield "optax chain: decay, momentum", decayed, ()
    preset = presets.torch_rmsprop(RATE, weight_decay=0.01, momentum=0.9)
    yield "torch_rmsprop decay, momentum", preset, ("optax chain: decay, momentum",)
    yield "optax.adam", optax.adam(RATE), ()
    yield "smorms3", optax_rms.smorms3(RATE), ("optax.adam",)


@dataclass
class Entry:
    step: object  # takes the number of the step, and returns when it is done
    state_bytes: int
    temporary_bytes: float = np.nan
    compile_seconds: float = np.nan
    peers: tuple = ()
    seconds: list = field(default_factory=list)


def compile_step(tx, params, state, grads):
    def step(params, state, grads, value):
        updates, state = tx.update(grads, state, params, value=value)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1)).lower(params, state, grads, 0.0).compile()


def jax_entry(tx, peers, grads, compilations):
    params = [jnp.ones_like(grad) for grad in grads[0]]
    carry, durations = (params, tx.init(params)), []
    for _ in range(compilations):
        jax.clear_caches()
        start = time.perf_counter()
        compiled = compile_step(tx, *carry, grads[0])
        durations.append(time.perf_counter() - start)

    def step(number):
        nonlocal carry
        carry = jax.block_until_ready(compiled(*carry, grads[number % len(grads)], number % 3.0))

    state_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(carry[1]))
    temporary_bytes = compiled.memory_analysis().temp_size_in_bytes
    return Entry(step, state_bytes, temporary_bytes, min(durations), peers)


def torch_entry(name, grads, is_compiled):
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    grads = [[torch.tensor(np.asarray(grad), device=device) for grad in row] for row in grads]
    params = [torch.ones_like(grad, requires_grad=True) for grad in grads[0]]
    optimizer = getattr(torch.optim, name)(params, lr=RATE)
    update = torch.compile(optimizer.step) if is_compiled else optimizer.step

    def step(number):
        for param, grad in zip(params, grads[number % len(grads)], strict=True):
            param.grad = grad
        update()
        if device == "cuda":
            torch.cuda.synchronize()

    step(0)
    return Entry(step, sum(t.nbytes for state in optimizer.state.values() for t in state.values()))


def measure(shapes, options):
    rng = np.random.default_rng(0)
    grads = [[jnp.asarray(rng.standard_normal(s, np.float32)) for s in shapes] for _ in range(3)]
    entries = {
        name: jax_entry(tx, peers, grads, options.compilations) for name, tx, peers in jax_rows()
    }
    for name in ("Rprop", "RMSprop") if options.torch else ():
        entries[f"torch {name}"] = torch_entry(name, grads, is_compiled=False)
        if options.compiled_torch:
            entries[f"torch {name} compiled"] = torch_entry(name, grads, is_compiled=True)
    for _ in range(options.rounds):
        for name in rng.permutation(list(entries)):
            entries[name].step(0)  # lets the last optimizer's threads go quiet
            start = time.perf_counter()
            for number in (1, 2):
                entries[name].step(number)
            entries[name].seconds.append((time.perf_counter() - start) / 2)
    return entries


def report(entries, size):
    def speedup(entry, peer):
        return statistics.median(np.divide(entries[peer].seconds, entry.seconds))

    print("| Step | ms | × optax | × PyTorch | State B | Temporary B | Compile s |")
    print("|---|" + "--:|" * 6)
    for name, entry in entries.items():
        ratios = [speedup(entry, peer) for peer in entry.peers if peer in entries] + [np.nan] * 2
        per_parameter = entry.state_bytes / size, entry.temporary_bytes / size
        figures = 1e3 * statistics.median(entry.seconds), *ratios[:2], *per_parameter
        cells = ["" if np.isnan(x) else f"{x:.2f}" for x in (*figures, entry.compile_seconds)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main():
    on_gpu = jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__)
    switch = partial(parser.add_argument, action=argparse.BooleanOptionalAction)
    trees = ["124M", "17M"] if on_gpu else ["17M", "1.7M"]
    parser.add_argument("--trees", nargs="+", choices=TREES, default=[*trees, "600-leaves"])
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--compilations", type=int, default=2, help="the fastest is reported")
    switch("--torch", default=True)
    switch("--compiled-torch", default=on_gpu)
    options = parser.parse_args()

    device = jax.devices()[0].device_kind
    print(f"JAX {jax.__version__}, optax {optax.__version__}, Python {platform.python_version()}")
    for name in options.trees:
        size = sum(int(np.prod(shape)) for shape in TREES[name])
        print(f"\n{size:,} parameters in {len(TREES[name])} leaves on {device}\n")
        report(measure(TREES[name], options), size)


if __name__ == "__main__":
    main()
