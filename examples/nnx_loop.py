"""A ratio loss in a custom NNX training loop."""

import numpy as np
import optax
from flax import nnx

import ratioflax as rf

rng = np.random.default_rng(0)
x = rng.normal(size=(512, 4))
seconds = 300 * np.exp(x @ [1.0, -0.5, 0.3, 0] + rng.normal(0, 0.05, 512))

loss = rf.get_loss("huber_log", alpha=3, link="exp").centered(seconds)
model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param)


@nnx.jit
def train_step(model, optimizer, x, y):
    grads = nnx.grad(lambda model: loss(model(x)[:, 0], y, reduction="mean"))(model)
    optimizer.update(model, grads)


for _ in range(200):
    train_step(model, optimizer, x, seconds)

mape = rf.get_loss("mape")(loss.predict(model(x)[:, 0]), seconds, reduction="mean")
print(f"MAPE {mape:.1%}")
assert mape < 0.05
