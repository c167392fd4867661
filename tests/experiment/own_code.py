"""A user's module, which the tests' configs import as `nets`. The `workdir` fixture copies it.

Stored runs name `Normed` and `batches`, so their names, arguments and results must not change.
"""

import brainunit as u
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

INTERRUPT_CONDITIONS = []


def interrupt_training(state, log_record):
    """A hook that raises once, at the first log record that meets the pending condition."""
    if INTERRUPT_CONDITIONS and INTERRUPT_CONDITIONS[0](log_record):
        INTERRUPT_CONDITIONS.clear()
        raise KeyboardInterrupt


class Linear(nnx.Module):
    def __init__(self, in_features, out_features, *, rngs):
        self.layer = nnx.Linear(in_features, out_features, rngs=rngs)

    def __call__(self, x):
        return self.layer(x)


def make_linear(in_features, out_features, rngs):
    return Linear(in_features, out_features, rngs=rngs)


class Normed(linen.Module):
    width: int

    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(not train, momentum=0.9)(linen.Dense(self.width)(x))
        return linen.Dense(1)(x)[:, 0]


class TwoHeads(linen.Module):
    @linen.compact
    def __call__(self, x):
        return {"field": linen.Dense(1)(x), "cost": linen.Dense(1)(x[:, 0, 0])}


def compute_roughness(context):
    return (jnp.diff(context.outputs["field"], axis=1) ** 2).mean((1, 2, 3))


def compute_peak(context):
    return context.predictions["field"].max((1, 2, 3))


def make_adam(steps, rate):
    return optax.adam(optax.cosine_decay_schedule(rate, steps))


def batches(split, count):
    rng = np.random.default_rng(len(split))
    for _ in range(count):
        x = rng.normal(size=(32, 2))
        yield {"inputs": x, "targets": 50 * np.exp(x[:, :1])}


class VoltageModel(nnx.Module):
    def __init__(self):
        self.gain = nnx.Param(jnp.ones(()))

    def __call__(self, x):
        return (0.01 * self.gain * x - 0.065) * u.volt


def make_voltage_batches(split):
    x = np.random.default_rng(len(split)).normal(size=(16, 12))
    return [{"inputs": x, "targets": (20 * x - 65) * u.mV}]


def make_demand_batches(split):
    demand = np.random.default_rng(len(split)).normal(10, 1, (2, 200, 4))
    return [{"inputs": np.zeros((200, 4, 1)), "targets": y, "reference": 1.0} for y in demand]


def compute_slope_residual(context, unit):
    """Returns the squared residual of u' = 6 · unit, relative to `unit`."""
    x = context.batch["inputs"]
    _, derivative = jax.jvp(context.model, [x], [jnp.ones_like(x)])
    return (derivative / unit - 6) ** 2


def compute_predicted_slope_residual(context, unit):
    x = context.batch["inputs"]
    _, derivative = jax.jvp(context.compute_predictions, [x], [jnp.ones_like(x)])
    return (derivative / unit - 6) ** 2


def get_outputs(context):
    return context.outputs


class Stencil(linen.Module):
    """One step of a periodic three-point scheme, which starts as the identity."""

    @linen.compact
    def __call__(self, u):
        weights = self.param("weights", lambda _: jnp.array([0.0, 1.0, 0.0]))
        return sum(weights[i] * jnp.roll(u, 1 - i, 1) for i in range(3))


def roll_out(model, u, train):
    for _ in range(4):
        u = model(u)
    return u


class MeanError:
    def __init__(self, factor=1):
        self.factor = factor

    def compute_totals(self, context):
        errors = context.predictions - context.batch["targets"]
        return errors.sum(0), len(errors)

    def compute_result(self, totals):
        return self.factor * totals[0][..., 0] / totals[1]


def make_frame_batches(split):
    import pandas as pd

    x = np.random.default_rng(len(split)).normal(size=(32, 2))
    return [{"inputs": pd.DataFrame(x, columns=["a", "b"]), "targets": np.exp(x[:, :1])}]
