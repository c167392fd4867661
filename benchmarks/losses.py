"""The speed of the losses that Optax and braintools also implement, with and without `jit`."""

import functools

import braintools.metric
import jax
import jax.numpy as jnp
import numpy as np
import optax

import ratioflax as rf
from benchmarks.timing import measure_interleaved, print_speedup_summary, print_table

LOSS_NAMES = ("huber", "log_cosh", "huber_log", "log_cosh_log")
# Includes odd counts, since XLA is slower when it can't divide an array evenly among its threads.
ELEMENT_COUNTS = (5_003, 300_000, 300_007, 5_000_000)
HUBER_DELTA = float(np.log(3))


def make_baselines(name):
    """Returns each library's version of the loss, as a function of predictions and targets."""
    libraries = {"Optax": optax, "braintools": braintools.metric}
    formulas = {
        "huber": lambda lib, p, y: lib.huber_loss(p, y),
        "log_cosh": lambda lib, p, y: lib.log_cosh(p, y),
        "huber_log": lambda lib, p, y: lib.huber_loss(jnp.log(p), jnp.log(y), delta=HUBER_DELTA),
        "log_cosh_log": lambda lib, p, y: lib.log_cosh(jnp.log(p), jnp.log(y)),
    }
    return {key: functools.partial(formulas[name], lib) for key, lib in libraries.items()}


def make_operands(element_count):
    values = np.random.default_rng(element_count).lognormal(size=(2, element_count))
    return map(jnp.asarray, values.astype("float32"))


def measure_jitted(name, element_count, speedups):
    """Returns a table row that compares with the faster baseline, and appends to `speedups`."""
    p, y = make_operands(element_count)
    loss = rf.get_loss(name)
    means = {"ratioflax": lambda p, y: loss(p, y, reduction="mean")}
    means |= {key: lambda p, y, f=f: f(p, y).mean() for key, f in make_baselines(name).items()}
    jitted = {key: jax.jit(jax.value_and_grad(mean)) for key, mean in means.items()}
    calls = {key: lambda f=f: f(p, y) for key, f in jitted.items()}
    first_times, times = measure_interleaved(calls)
    for actual, expected in zip(jitted["ratioflax"](p, y), jitted["Optax"](p, y), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3 / element_count)
    seconds, baseline = times.pop("ratioflax"), min(times, key=times.get)
    speedups.append(times[baseline] / seconds)
    keys = "ratioflax", baseline
    memory_stats = [jitted[key].lower(p, y).compile().memory_analysis() for key in keys]
    return (
        name, f"{element_count:,}", seconds * 1e6, times[baseline] * 1e6, speedups[-1],
        " / ".join(f"{stats.temp_size_in_bytes / 1e3:,.0f}" for stats in memory_stats),
        " / ".join(f"{first_times[key]:.2f}" for key in keys),
    )  # fmt: skip


def measure_eager(name, element_count):
    """Returns a table row that compares with Optax, without `jit`."""
    p, y = make_operands(element_count)
    loss, optax_loss = rf.get_loss(name), make_baselines(name)["Optax"]
    np.testing.assert_allclose(loss(p, y), optax_loss(p, y), rtol=1e-3, atol=1e-5)
    calls = {
        "element-wise": lambda: loss(p, y),
        "Optax element-wise": lambda: optax_loss(p, y),
        "mean": lambda: loss(p, y, reduction="mean"),
        "Optax mean": lambda: optax_loss(p, y).mean(),
    }
    _, times = measure_interleaved(calls)
    speedups = [times[f"Optax {key}"] / times[key] for key in ("element-wise", "mean")]
    return name, f"{element_count:,}", times["element-wise"] * 1e6, *speedups


def main():
    speedups, header = [], ["loss", "elements", "ratioflax, µs"]
    print_table(
        "Jitted value and gradient of the mean, against the faster of Optax and braintools",
        [*header, "baseline, µs", "speed-up", "temporary kB", "compilation, s"],
        (measure_jitted(name, count, speedups) for name in LOSS_NAMES for count in ELEMENT_COUNTS),
    )
    print_speedup_summary(speedups)
    print_table(
        "Without jit, against Optax",
        [*header, "speed-up, element-wise", "speed-up, mean"],
        (measure_eager(name, count) for name in LOSS_NAMES for count in (101, 5_003, 1_000_000)),
    )
