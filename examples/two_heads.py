"""A mixture of experts with two heads, missing labels, and an auxiliary load-balancing loss."""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import ratioflax as rf


class MixtureOfExperts(nnx.Module):
    def __init__(self, expert_count, rngs):
        self.router = nnx.Linear(4, expert_count, rngs=rngs)
        self.experts = nnx.LinearGeneral(4, (expert_count, 2), rngs=rngs)

    def __call__(self, x):
        gates = nnx.softmax(self.router(x))
        imbalance = gates.shape[1] * jnp.sum(gates.mean(0) ** 2) - 1
        self.sow(rf.AuxiliaryLoss, "balance", 0.1 * imbalance)
        outputs = jnp.einsum("ne,neo->no", gates, self.experts(x))
        return {"cost": outputs[:, 0], "margin": outputs[:, 1]}


rng = np.random.default_rng(0)
x = rng.normal(size=(2048, 4))
has_cost = rng.random(2048) < 0.3
cost = np.where(has_cost, 900 * np.exp(abs(x[:, 0])), np.nan)
targets = {"cost": cost, "margin": x[:, 1] - x[:, 2]}
data = {"inputs": x, "targets": targets, "where": {"cost": has_cost}}

objective = rf.Objective(cost=rf.get_loss("lpre", link="exp"), margin=rf.Term("huber", weight=0.5))
objective = objective.centered(targets, where=data["where"])
state = rf.create_state(MixtureOfExperts(4, nnx.Rngs(0)), optax.adam(0.02))
state, history = rf.fit(state, objective, data, epochs=60)

metrics = rf.evaluate(state, objective, data)
print({key: round(metrics[key], 4) for key in ("cost/mape", "margin/mae", "loss/auxiliary")})
assert metrics["cost/mape"] < 0.05
assert metrics["margin/mae"] < 0.05
