"""Trains a transformer on a mesh with 8-bit state, stops, and resumes from a checkpoint."""

import statistics
import tempfile
from functools import partial

import jax
import optax
import orbax.checkpoint as ocp
from helpers import transformer
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_rms

STEPS = 200
tx = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax_rms.rmsprop(optax.cosine_decay_schedule(3e-3, STEPS), decay=0.99, storage="8bit"),
)


@partial(jax.jit, donate_argnums=(0, 1))
def step(params, state, batch):
    loss, grads = jax.value_and_grad(transformer.loss)(params, batch)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss


def train(directory, until):
    """Trains up to step `until`, from the last checkpoint in `directory` if there is one."""
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (AxisType.Auto,))
    by_rows = NamedSharding(mesh, P("rows"))
    with jax.set_mesh(mesh), ocp.CheckpointManager(directory) as checkpoints:
        params = jax.device_put(transformer.init(seed=0), by_rows)
        state = jax.jit(tx.init)(params)  # sharded as the parameters are
        start, losses = checkpoints.latest_step() or 0, []
        if start:
            like = ocp.args.StandardRestore((params, state))
            params, state = checkpoints.restore(start, args=like)
            print(f"Resumed at step {start}")
        for count in range(start + 1, until + 1):
            batch = transformer.batches(seed=count, steps=1, size=4 * mesh.size)[0]
            params, state, loss = step(params, state, jax.device_put(batch, by_rows))
            losses.append(float(loss))
            if count % 25 == 0:
                print(f"Step {count:3}: loss {statistics.mean(losses[-25:]):.3f}")
        checkpoints.save(until, args=ocp.args.StandardSave((params, state)))
    return params, state


def main():
    jax.config.update("jax_num_cpu_devices", 4)  # to stand in for accelerators, if there are none
    with tempfile.TemporaryDirectory() as directory:
        train(directory, STEPS // 2)
        params, state = train(directory, STEPS)
    weights, held = (sum(x.nbytes for x in jax.tree.leaves(tree)) for tree in (params, state))
    print(f"On {jax.device_count()} devices: {weights:,} bytes of weights, {held:,} of state")


if __name__ == "__main__":
    main()
