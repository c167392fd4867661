"""A physics-informed network: u' = -k u, from three measurements and 253 collocation points."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import ratioflax as rf

DECAY_RATE = 2.0
t = np.linspace(0, 4, 256)[:, None]
exact_u = 5 * np.exp(-DECAY_RATE * t)
is_measured = np.isin(np.arange(256), [0, 10, 20])
data = {
    "inputs": t,
    "targets": {"u": np.where(is_measured[:, None], exact_u, np.nan)},
    "where": {"u": is_measured},  # masks only this target, so the residual uses every point
}


def compute_residual(context):
    """Returns the squared ODE residual. The model outputs log u, whose derivative must be -k."""
    t = context.batch["inputs"]
    _, derivative = jax.jvp(context.model, [t], [jnp.ones_like(t)])
    return (derivative[:, 0] + DECAY_RATE) ** 2


objective = rf.Objective(u=rf.get_loss("squared_log", link="exp"), physics=compute_residual)
model = nn.Sequential([nn.Dense(32), nn.tanh, nn.Dense(1)])
state = rf.create_state(model, optax.adam(optax.cosine_decay_schedule(0.03, 2000)), t[:1])
state, history = rf.fit(state, objective, data, steps=2000, report_every=500)

# The solution decays by a factor of 3,000, nearly all of it after the last measurement.
error = np.abs(rf.predict(state, None, t) / exact_u - 1).max()
print(f"residual {history['loss/physics'][-1]:.1e}, maximum relative error {error:.1%}")
assert error < 0.05
