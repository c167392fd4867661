"""The weighted sums that all reductions use, over axes, microbatches and devices."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from ratioflax_registry.primitives import get_binary_exponent, make_power_of_two

type Axis = int | Sequence[int] | None
Reduction = Literal["none", "mean", "sum"]  # not a `type` alias, since `get_args` reads it

type Terms = tuple[Array, Array | None]
"""w ℓ and w for each element or sample. The weights are `None` if all are 1."""


class Totals(NamedTuple):
    """The numerator and denominator of a weighted mean.

    Microbatches and devices sum these and divide once, since a mean of means would be wrong.

    Attributes:
        total: Σ w ℓ, a scalar.
        weight: Σ w, a scalar.

    Examples:
        >>> rf.Totals(total=jnp.array(3.0), weight=jnp.array(2.0)).mean
        Array(1.5, dtype=float32, weak_type=True)
    """

    total: Array
    weight: Array

    @property
    def mean(self) -> Array:
        """Σ w ℓ / Σ w, or 0 if Σ w is 0."""
        return self.total / jnp.where(self.weight > 0, self.weight, 1)


def sum_terms(terms: Terms, axis: Axis = None) -> Totals:
    """Returns the sums of `terms` along `axis`."""
    weighted_losses, weights = terms
    total = weighted_losses.sum(axis)
    if weights is None:
        return Totals(total, jnp.full_like(total, weighted_losses.size // max(total.size, 1)))
    return Totals(total, jnp.broadcast_to(weights, weighted_losses.shape).sum(axis))


def reduce_totals(totals: Totals, is_mean: bool) -> Array:
    """Returns the weighted mean if `is_mean`, and otherwise the weighted sum."""
    return totals.mean if is_mean else totals.total


def compute_normalizing_factor(x: Array, axis: Axis) -> Array:
    """Returns the power of two that scales `x.max(axis, keepdims=True)` to about 1."""
    return make_power_of_two(-get_binary_exponent(x.max(axis, keepdims=True, initial=0)), x.dtype)
