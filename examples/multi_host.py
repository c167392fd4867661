"""Sharded training, in a single process or with one process per host.

python multi_host.py CHECKPOINT_DIRECTORY [HOST:PORT PROCESS_COUNT PROCESS_ID]
"""

import sys

import jax
import numpy as np
import optax
from flax import linen as nn

import ratioflax as rf

directory, *cluster_arguments = sys.argv[1:]
if cluster_arguments:
    # On a TPU pod or under Slurm, jax.distributed.initialize() needs no arguments.
    address, process_count, process_id = cluster_arguments
    jax.distributed.initialize(
        address,
        int(process_count),
        int(process_id),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )

# Each process loads its local shard. The loss must be identical in all, so output_scale is fixed.
x = np.random.default_rng(jax.process_index()).normal(size=(2048, 8))
shard = {"inputs": x, "targets": 1e4 * np.exp(np.tanh(x[:, 0]) + x[:, 1] / 2)}
loss = rf.get_loss("huber_log", link="exp", output_scale=1e4)

mesh = rf.make_mesh({"data": -1})
model = nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(1)])
state = rf.create_state(model, optax.adam(0.01), x[:1], mesh=mesh, shard_parameters=True)
state, _ = rf.fit(
    state, loss, shard, batch_size=256, steps=160, report_every=80, checkpoint_dir=directory
)

mape = rf.evaluate(state, loss, shard)["mape"]  # over the examples of all processes
if jax.process_index() == 0:
    print(f"MAPE {mape:.1%} on {jax.device_count()} device(s)")
assert mape < 0.1
