"""Trains on a mesh that spans two processes, joined by `jax.distributed` on loopback.

`make test-processes` runs this file, which starts itself twice.
"""

import socket
import subprocess
import sys
from functools import partial

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding


def work(address, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    from test_sharding import SPECS, TXS, assert_sharded_alike, mesh_of, sample, step, train

    mesh = mesh_of(AxisType.Auto)

    def place(tree):
        return {
            k: jax.make_array_from_callback(x.shape, NamedSharding(mesh, SPECS[k]), x.__getitem__)
            for k, x in tree.items()
        }

    for name, tx in TXS.items():
        jitted = jax.jit(partial(step, tx))
        alone, _ = train(jitted, tx.init(sample(0)), lambda tree: tree)
        params, state = train(jitted, jax.jit(tx.init)(place(sample(0))), place)
        assert_sharded_alike(tx, state, params)
        assert not params["matrix"].is_fully_addressable
        for key, param in params.items():
            for piece in param.addressable_shards:
                np.testing.assert_array_equal(piece.data, np.asarray(alone[key])[piece.index])
        print(f"Process {rank}: {name} agrees with one device", flush=True)


def start_both():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [subprocess.Popen([sys.executable, __file__, address, rank]) for rank in "01"]
    try:
        return any(worker.wait(timeout=1800) for worker in workers)
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    sys.exit(work(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else start_both())
