"""A multiplicative linear model, y = exp(x·w + b) × noise, fitted by LPRE with L-BFGS."""

import numpy as np
import optax
from flax import linen as nn

import ratioflax as rf

rng = np.random.default_rng(0)
x, weights = rng.normal(size=(5000, 3)), [0.5, -1.0, 0.2]
data = {"inputs": x, "targets": 1000 * np.exp(x @ weights) * rng.lognormal(0, 0.2, 5000)}

loss = rf.get_loss("lpre", link="exp").centered(data["targets"])
assert loss.properties.convex_in_log  # so the optimum is unique

state = rf.create_state(nn.Dense(1), optax.lbfgs(), x[:1])
state, _ = rf.fit(state, loss, data, batch_size=len(x), epochs=12)

print(fitted_weights := state.params["kernel"][:, 0])
np.testing.assert_allclose(fitted_weights, weights, atol=0.01)
