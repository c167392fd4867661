"""Reducing a metric's weighted values to totals that merge across batches and devices."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ratioflax.errors import ConfigError, ShapeError

MetricReduction = Literal["mean", "sum", "max", "min"]  # `get_args` can't read a `type` alias

type MetricValue = float | NDArray[np.float64]
"""A scalar, or an array with the metric's kept axes."""


class MetricTotals(Protocol):
    """A pytree of one metric's totals. Its leaves merge by addition, except in an `Extremum`."""

    def compute(self) -> MetricValue:
        """Returns the metric, on the host."""


class ReductionOptions(NamedTuple):
    """The options of a `MetricSpec`, which are static under `jit`."""

    keep_axes: tuple[int, ...] = ()
    per_sample: bool = False
    reduction: MetricReduction = "mean"

    def fits_rank(self, rank: int) -> bool:
        """Returns whether `keep_axes` are distinct axes, other than 0, of an array of `rank`."""
        axes = {axis % rank for axis in self.keep_axes if -rank < axis < rank}
        return len(axes) == len(self.keep_axes)

    def resolve_axes(self, rank: int, subject: str) -> tuple[int, ...]:
        """Returns `keep_axes`, sorted and positive, for `subject`, which has `rank` axes."""
        if not self.fits_rank(rank):
            raise ShapeError(
                f"keep_axes={self.keep_axes} must be distinct axes, other than the batch axis, of "
                f"{subject}, which have the rank {rank}."
            )
        return tuple(sorted(axis % rank for axis in self.keep_axes))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WeightedSum:
    """Σ w v and Σ w, each of the kept axes' shape, for a mean or else a sum."""

    total: Array
    weight: Array
    is_mean: bool = field(default=True, metadata={"static": True})

    def compute(self) -> MetricValue:
        """Returns the sum, or the mean, which is NaN where there is no weight."""
        total = np.asarray(self.total, float)
        return convert_result(divide_or_nan(total, self.weight) if self.is_mean else total)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Extremum:
    """A maximum or a minimum.

    Attributes:
        maximum: The maximum of `sign` times the values, or −∞ where there is none.
        marker: 1, unless the leaves of several instances have been added, as `psum` would.
        sign: 1 for a maximum, and −1 for a minimum.
    """

    maximum: Array
    marker: Array
    sign: int = field(metadata={"static": True})

    def compute(self) -> MetricValue:
        """Returns the extremum, which is NaN where there is no value."""
        if np.any(self.marker != 1):
            raise ConfigError(
                'The totals of a metric with reduction="max" or "min" were added. Combine them '
                "with Metrics.merge, and across devices with make_eval_step(axis_name=...)."
            )
        maximum = np.asarray(self.maximum, float)
        return convert_result(np.where(maximum == -np.inf, np.nan, self.sign * maximum))


def is_extremum(node: object) -> bool:
    """Returns whether a node of a pytree is an `Extremum`."""
    return isinstance(node, Extremum)


def reduce_values(
    values: Array,
    weights: Array,
    kept_axes: Sequence[int],
    options: ReductionOptions,
    mask: Array | None = None,
) -> WeightedSum | Extremum:
    """Reduces `values` of shape `[B, ...]` over all but `kept_axes`.

    `weights` broadcasts to `values`. Where it is 0, a value may be NaN. So does `mask`, over whose
    true elements `per_sample` averages the weights.
    """
    weights = jnp.broadcast_to(weights, values.shape)
    axes = tuple(axis for axis in range(values.ndim) if axis not in kept_axes)
    if options.per_sample:
        totals = _sum_weighted(values, weights, axes[1:])
        values = totals.total / totals.weight
        count = jnp.broadcast_to(True if mask is None else mask, weights.shape).sum(axes[1:])
        weights = totals.weight / jnp.maximum(count, 1)
        axes = (0,)
    if options.reduction in ("mean", "sum"):
        return _sum_weighted(values, weights, axes, is_mean=options.reduction == "mean")
    sign = 1 if options.reduction == "max" else -1
    maximum = jnp.where(weights == 0, -jnp.inf, sign * values).max(axes, initial=-jnp.inf)
    # The maximum over a mesh may drop a NaN.
    has_nan = ((weights != 0) & jnp.isnan(values)).any(axes)
    return Extremum(jnp.where(has_nan, jnp.nan, maximum), jnp.ones(()), sign)


def _sum_weighted(
    values: Array, weights: Array, axes: tuple[int, ...], is_mean: bool = True
) -> WeightedSum:
    total = jnp.where(weights == 0, 0, weights * values).sum(axes)
    return WeightedSum(total, weights.sum(axes), is_mean)


def divide_or_nan(numerator: object, denominator: object) -> NDArray[np.float64]:
    """Returns the quotient in float64, which is NaN where `denominator` is 0."""
    divisor = np.asarray(denominator, float)
    with np.errstate(invalid="ignore"):
        return np.asarray(np.asarray(numerator, float) / np.where(divisor == 0, np.nan, divisor))


def convert_result(value: object) -> MetricValue:
    """Returns a scalar as a Python float, and an array in float64."""
    array = np.array(value, float)
    return array if array.ndim else float(array)
