"""A Linen model under `jax.pmap`, with one shard of each batch on each device."""

import jax
import numpy as np
import optax
from flax import jax_utils
from flax import linen as nn

import ratioflax as rf

x = np.random.default_rng(0).normal(size=(jax.local_device_count(), 64, 4))
shards = {"inputs": x, "targets": 50 * np.exp(x[..., 0] - x[..., 1])}

loss = rf.get_loss("lpre", link="exp").centered(shards["targets"].ravel())
state = jax_utils.replicate(rf.create_state(nn.Dense(1), optax.adam(0.05), x[0]))
train_step = jax.pmap(rf.make_train_step(loss, axis_name="batch"), axis_name="batch")
eval_step = jax.pmap(rf.make_eval_step(loss, axis_name="batch"), axis_name="batch")

for _ in range(200):
    state, metrics = jax.block_until_ready(train_step(state, shards))

mape = jax_utils.unreplicate(eval_step(state, shards)).compute()["mape"]
print(f"MAPE {mape:.2%} on {jax.local_device_count()} device(s)")
assert mape < 0.01
