"""`evaluate` with an RMSE table by lead time and channel, against what a user would write."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import ratioflax as rf
from benchmarks.timing import measure_interleaved, print_table

LOSS, MODEL, BATCH_SIZE = rf.get_loss("huber_log", link="exp"), nn.Dense(4), 64
METRICS = {"table": rf.MetricSpec("rmse", keep_axes=(1, 4))}


@jax.jit
def predict_batch(params, x):
    return jnp.exp(MODEL.apply({"params": params}, x))


@jax.jit
def sum_squared_errors(params, x, y, weights):
    return (weights * (predict_batch(params, x) - y) ** 2).sum((0, 2, 3))


def measure_table(shape):
    """Returns a table row with each method's ms, and the seconds of `evaluate`'s first call."""
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    y, weights = np.exp(x / 2), np.cos(np.linspace(-1, 1, shape[2], dtype="f"))[:, None, None]
    data = {"inputs": x, "targets": y, "weights": weights[None, None]}
    state = rf.create_state(MODEL, optax.sgd(0.1), x[:1])
    slices = [slice(start, start + BATCH_SIZE) for start in range(0, len(x), BATCH_SIZE)]
    total_weight = weights.sum() * shape[0] * shape[3]

    def evaluate_in_numpy():
        predictions = np.concatenate([predict_batch(state.params, x[i]) for i in slices])
        return np.sqrt((weights * (predictions - y) ** 2).sum((0, 2, 3), float) / total_weight)

    def evaluate_in_jax():
        sums = sum(
            sum_squared_errors(state.params, x[i], y[i], weights[None, None]) for i in slices
        )
        return np.sqrt(np.asarray(sums) / total_weight)

    methods = {
        "table": lambda: rf.evaluate(state, LOSS, data, metrics=METRICS)["table"],
        "built-in": lambda: rf.evaluate(state, LOSS, data),
        "numpy": evaluate_in_numpy,
        "jax": evaluate_in_jax,
    }
    first_seconds, times = measure_interleaved(methods, round_count=5)
    for name in ("numpy", "jax"):
        np.testing.assert_allclose(methods["table"](), methods[name](), rtol=1e-4)
    label = " × ".join(map(str, shape))
    return label, *(seconds * 1e3 for seconds in times.values()), first_seconds["table"]


def main():
    header = ["`evaluate`", "without the table", "the table in NumPy", "in `jax.jit`"]
    print_table(
        "RMSE by lead time and channel, in ms",
        ["shape", *header, "first `evaluate`, s"],
        map(measure_table, [(50, 6, 8, 8, 4), (700, 10, 32, 48, 4)]),
    )
