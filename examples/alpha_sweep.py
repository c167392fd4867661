"""One jitted, vmapped function trains a model for each `alpha`, on data with outliers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import ratioflax as rf

rng = np.random.default_rng(0)
x = rng.normal(size=(512, 2))
clean_targets = np.exp(x @ [1.0, -1.0])
batch = {"inputs": x, "targets": clean_targets * rng.choice([1, 100], 512, p=[0.9, 0.1])}
initial_state = rf.create_state(nn.Dense(1), optax.adam(0.05), x[:1])


def compute_final_mape(alpha):
    loss = rf.get_loss("huber_log", alpha=alpha, link="exp")
    train_step = rf.make_train_step(loss)
    state, _ = jax.lax.scan(lambda state, _: train_step(state, batch), initial_state, length=300)
    return rf.get_loss("mape")(loss.predict(state.model(x)[:, 0]), clean_targets, reduction="mean")


alphas = jnp.array([1.1, 2, 10, 100])
errors = jax.jit(jax.vmap(compute_final_mape))(alphas)
for alpha, error in zip(alphas, errors, strict=True):
    print(f"alpha {alpha:5g}: MAPE {error:.1%} on the clean targets")
assert (jnp.diff(errors) > 0).all()
