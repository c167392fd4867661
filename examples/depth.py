"""Depth estimation with the SILog loss, from sparse ground truth."""

import numpy as np
import optax
from flax import nnx

import ratioflax as rf

rng = np.random.default_rng(0)
depth = rng.uniform(2, 80, (64, 12, 12, 1))  # in metres
images = np.log(depth) - 3 + rng.normal(0, 0.02, depth.shape)  # haze increases with depth
measured = np.where(rng.random(depth.shape) < 0.3, depth, 0)  # the sensor misses most pixels
measured[0] = 0  # a fully masked image has zero weight
mask = measured > 0

loss = rf.get_loss("silog", lam=0.85, root=True, link="exp").centered(measured, where=mask)
model = nnx.Conv(1, 1, kernel_size=(3, 3), rngs=nnx.Rngs(0))
state = rf.create_state(model, optax.adam(optax.cosine_decay_schedule(0.05, 300)))
data = {"inputs": images, "targets": measured, "where": mask}
state, _ = rf.fit(state, loss, data, steps=300, batch_size=16)

metrics = rf.evaluate(state, loss, {"inputs": images, "targets": depth, "where": ~mask})
print(f"MAPE {metrics['mape']:.1%} on the pixels without ground truth")
assert metrics["mape"] < 0.03
