"""The exact value, over any batches, of a function that reduces a batch to a scalar.

Its value on a batch would count the padding and the masked examples. So it is evaluated on each
example alone, and checked to be the reduction of those values: on the batch, and on a probe.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ratioflax.data.masks import compute_example_weights, get_shared_array
from ratioflax.errors import ConfigError
from ratioflax.metrics.example_contexts import (
    fill_masked_examples,
    make_probe_context,
    map_over_examples,
)
from ratioflax.metrics.reductions import MetricReduction, MetricTotals, MetricValue
from ratioflax.objective.context import Context

_TOLERANCE = 1e-3

type ScalarFunction = Callable[[Context], Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CheckedTotals:
    """The totals for each of `K` hypotheses on a metric, and how many checks each has failed.

    Attributes:
        totals: Totals whose result has the leading axis `[K]`, or none if `failure_counts` hasn't.
        failure_counts: The counts, of shape `[K]` or `[]`.
        message: The error if every hypothesis has failed.
    """

    totals: MetricTotals
    failure_counts: Array
    message: str = field(metadata={"static": True})

    def compute(self) -> MetricValue:
        """Returns the result under the first hypothesis that holds."""
        if np.all(np.asarray(self.failure_counts) > 0):
            raise ConfigError(self.message)
        result = self.totals.compute()
        if not np.ndim(self.failure_counts):
            return result
        return float(np.asarray(result)[np.argmin(np.asarray(self.failure_counts) > 0)])


class ExampleValues(NamedTuple):
    """A scalar function's value on each example, and the ways in which it may weight them.

    Attributes:
        values: The values, repeated to the shape `[B, K]`.
        weights: The weights of each hypothesis, of shape `[B, K]`. They are 0 for masked examples.
        has_failed: Whether the function differs from the reduction under each, of shape `[K]`.
    """

    values: Array
    weights: Array
    has_failed: Array


def evaluate_examples(
    function: ScalarFunction, context: Context, reduction: MetricReduction
) -> ExampleValues:
    """Evaluates a function on each example, and checks that `reduction` gives its batch's value."""

    filled, probe = fill_masked_examples(context), make_probe_context(context)
    values, probe_values = (map_over_examples(function, x) for x in (filled, probe))

    def check_values(context: Context, values: Array) -> tuple[Array, Array]:
        if reduction == "mean":
            weights = _list_weights(context)
            reduced = (weights * values[:, None]).sum(0) / weights.sum(0)
        else:
            weights, reduced = jnp.ones((len(values), 1)), getattr(values, reduction)(keepdims=True)
        tolerance = compute_tolerance(values, probe_values, context)
        tolerance *= len(values) if reduction == "sum" else 1
        return weights, abs(function(context) - reduced) > tolerance  # a NaN is no evidence

    weights, has_failed = check_values(filled, values)
    has_failed = (has_failed | check_values(probe, probe_values)[1]) & context.rows.any()
    values = jnp.broadcast_to(values[:, None], weights.shape)
    return ExampleValues(values, jnp.where(context.rows[:, None], weights, 0), has_failed)


def compute_tolerance(values: Array, probe_values: Array, context: Context) -> Array:
    """Returns the largest error that rounding explains, in a mean of the examples' `values`.

    The values of a conserved quantity's error are all rounding, so the probe's set a minimum.
    """
    dtypes = [x.dtype for x in jax.tree.leaves(context.outputs) if isinstance(x, Array)]
    errors = [4 * float(jnp.finfo(x).eps) for x in dtypes if jnp.issubdtype(x, jnp.floating)]
    minimum = _TOLERANCE * jnp.nan_to_num(abs(probe_values).mean(0).max(initial=0), posinf=0)
    return max([_TOLERANCE, *errors]) * jnp.maximum(abs(values).mean(0).max(initial=0), minimum)


def _list_weights(context: Context) -> Array:
    """Returns the weights `[B, K]` of a mean that may apply `weights`, `where`, both or neither."""
    ones, weights = jnp.ones(len(context.rows)), compute_example_weights(context.batch)
    where = get_shared_array(context.batch, "where")
    counts = ones if where is None else ones * (where != 0).sum(range(1, where.ndim))
    return jnp.stack([ones, weights, counts, counts * weights], 1)
