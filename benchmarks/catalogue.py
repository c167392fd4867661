"""The speed of every element-wise loss against its textbook formula.

The formulas have no domain checks, and suffer catastrophic cancellation near r = 1.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import ratioflax as rf
from benchmarks.timing import compute_geometric_mean, measure_interleaved, print_table
from support.reference_losses import get_formulas

CASES = list(itertools.product((5_003, 300_000), ("identity", "exp"), (False, True)))


def measure_time_ratio(name, element_count, link, is_masked):
    """Returns the time of the loss's jitted value and gradient, divided by its formula's."""
    rng = np.random.default_rng(element_count)
    p, y = jnp.asarray(rng.lognormal(0, 0.3, (2, element_count)), "float32")
    mask = jnp.asarray(rng.random(element_count) < 0.8) if is_masked else None
    arguments = jnp.log(p) if link == "exp" else p, y, mask
    loss = rf.get_loss(name, link=link)

    def compute_loss(outputs, y, where):
        return loss(outputs, y, reduction="mean", where=where)

    def compute_formula(outputs, y, where):
        p = jnp.exp(outputs) if link == "exp" else outputs
        return get_formulas(jnp)[name](p, y, **loss.hyperparameters).mean(where=where)

    jitted = {f: jax.jit(jax.value_and_grad(f)) for f in (compute_loss, compute_formula)}
    calls = {key: lambda f=f: f(*arguments) for key, f in jitted.items()}
    _, times = measure_interleaved(calls, round_count=9, seconds_per_round=0.005)
    np.testing.assert_allclose(*(call()[0] for call in calls.values()), rtol=1e-3)
    return times[compute_loss] / times[compute_formula]


def main():
    ratios_by_loss = {}

    def measure_loss(name):
        ratios_by_loss[name] = [measure_time_ratio(name, *case) for case in CASES]
        jax.clear_caches()
        return name, *(f"{ratio:.2f}" for ratio in ratios_by_loss[name])

    header = [f"{count:,} {link}{' masked' * is_masked}" for count, link, is_masked in CASES]
    rows = map(measure_loss, rf.list_losses(per_sample=False))
    print_table("Time relative to the textbook formula", ["loss", *header], rows)
    ratios = np.ravel(list(ratios_by_loss.values()))
    print(
        f"\nGeometric mean {compute_geometric_mean(ratios):.2f}, maximum {ratios.max():.2f}; "
        f"{np.sum(ratios > 1.5)} of {ratios.size} cases are above 1.5"
    )
