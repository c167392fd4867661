"""The maximum relative error in float32 against mpmath, for ratioflax and three other libraries."""

import jax
import jax.numpy as jnp
import keras
import numpy as np

import ratioflax as rf
from benchmarks.losses import HUBER_DELTA, LOSS_NAMES, make_baselines
from benchmarks.timing import print_table
from support.reference_losses import compute_exact_loss


def make_keras_loss(name):
    function = keras.losses.log_cosh if "cosh" in name else keras.losses.huber
    options = {"delta": HUBER_DELTA} if name == "huber_log" else {}
    transform = jnp.log if name.endswith("_log") else jnp.asarray
    return lambda p, y: function(transform(y)[:, None], transform(p)[:, None], **options)


def measure_max_errors(name):
    """Yields each library's maximum relative errors for the loss `name`, as "value / gradient"."""
    loss, rng = rf.get_loss(name), np.random.default_rng(0)
    exponent_range = (-9, 9) if name.endswith("_log") else (0, 0)
    y = (10 ** rng.uniform(*exponent_range, 2000)).astype("float32")
    p = (y * np.exp(np.geomspace(1e-6, 10, 2000) * rng.choice([-1, 1], 2000))).astype("float32")
    expected = np.array([compute_exact_loss(loss, p, y, order) for order in (0, 1)])
    for f in [loss, *make_baselines(name).values(), make_keras_loss(name)]:
        actual = jax.jit(f)(p, y), jax.jit(jax.grad(lambda p, y, f=f: f(p, y).sum()))(p, y)
        errors = np.abs(np.array(actual) / expected - 1).max(axis=1)
        yield " / ".join(f"{error:.0e}" for error in errors)


def main():
    print_table(
        "Maximum relative error of value / gradient",
        ["loss", "ratioflax", "Optax", "braintools", "Keras"],
        ((name, *measure_max_errors(name)) for name in LOSS_NAMES),
    )
