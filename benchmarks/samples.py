"""The speed of the per-sample losses against hand-written formulas in `jax.numpy`."""

import jax
import jax.numpy as jnp
import numpy as np

import ratioflax as rf
from benchmarks.timing import measure_interleaved, print_speedup_summary, print_table

SHAPE_GROUPS = {
    "at least 4e6 elements": [(4, 1024, 1024), (16_384, 16, 16)],
    "fewer than 4e6 elements": [(8, 16, 16), (64, 32, 32), (16, 256, 256)],
}
AXES = (1, 2)


def compute_relative_l2(p, y):
    return jnp.sqrt(((p - y) ** 2).sum(AXES) / (y**2).sum(AXES)).mean()


def compute_relative_h1(p, y):
    def compute_squared_norm(x):
        dx, dy = [(jnp.roll(x, -1, i) - jnp.roll(x, 1, i)) * (x.shape[i] / 2) for i in AXES]
        return (x**2 + dx**2 + dy**2).sum(AXES)

    return jnp.sqrt(compute_squared_norm(p - y) / compute_squared_norm(y)).mean()


def compute_silog(p, y):
    z = jnp.log(p / y)
    return ((z**2).mean(AXES) - 0.5 * z.mean(AXES) ** 2).mean()


FORMULAS = {
    "relative_l2": compute_relative_l2,
    "relative_h1": compute_relative_h1,
    "silog": compute_silog,
}


def measure_loss(name, shape, speedups):
    """Returns a table row that compares the loss with its formula, and appends to `speedups`."""
    p, y = map(jnp.asarray, np.float32(np.random.default_rng(0).lognormal(size=(2, *shape))))
    options = {"periodic": True} if name == "relative_h1" else {}
    loss = rf.get_loss(name, axes=AXES, **options)
    jitted = {
        "ratioflax": jax.jit(jax.value_and_grad(lambda p, y: loss(p, y, reduction="mean"))),
        "formula": jax.jit(jax.value_and_grad(FORMULAS[name])),
        "lower bound": jax.jit(jnp.subtract),  # reads both arrays and writes one
    }
    _, times = measure_interleaved({key: lambda f=f: f(p, y) for key, f in jitted.items()})
    for actual, expected in zip(jitted["ratioflax"](p, y), jitted["formula"](p, y), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
    speedups.append(times["formula"] / times["ratioflax"])
    shape_text = " × ".join(f"{length:,}" for length in shape)
    return name, shape_text, *(seconds * 1e6 for seconds in times.values()), speedups[-1]


def main():
    for title, shapes in SHAPE_GROUPS.items():
        speedups = []
        print_table(
            f"Jitted value and gradient of a per-sample loss, {title}",
            ["loss", "shape", "ratioflax, µs", "formula, µs", "p − y alone, µs", "speed-up"],
            (measure_loss(name, shape, speedups) for name in FORMULAS for shape in shapes),
        )
        print_speedup_summary(speedups)
