"""The metrics that read a `Context`: functions, and objects that compute their own totals."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ratioflax.data.masks import compute_example_weights, get_example_mask
from ratioflax.errors import ConfigError, ShapeError
from ratioflax.loss.reduction import Totals
from ratioflax.metrics.example_contexts import (
    ContextMap,
    depends_on_examples,
    depends_on_key,
    fill_masked_examples,
    make_probe_context,
    map_over_examples,
)
from ratioflax.metrics.reductions import (
    MetricTotals,
    MetricValue,
    ReductionOptions,
    convert_result,
    reduce_values,
)
from ratioflax.metrics.scalar_functions import (
    CheckedTotals,
    ScalarFunction,
    compute_tolerance,
    evaluate_examples,
)
from ratioflax.metrics.spec import CustomMetric
from ratioflax.objective.context import Context, ContextFunction
from ratioflax.objective.function_context import (
    align_weights,
    complete_context,
    make_masked_targets_message,
    perturb_masked_targets,
)
from ratioflax.objective.output_heads import OutputHeads
from ratioflax.objective.term import convert_function_value
from ratioflax.utils.shapes import append_unit_axes
from ratioflax.utils.snapshots import StaticObject
from ratioflax.utils.units import is_quantity


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FunctionMetric:
    """A function of the context, with the options of a `MetricSpec`."""

    function: StaticObject[ContextFunction] = field(metadata={"static": True})
    options: ReductionOptions = field(metadata={"static": True})

    def compute_totals(self, name: str, context: Context, heads: OutputHeads) -> MetricTotals:
        """Returns the totals for one forward pass."""
        compute_values = _bind_function(name, self.function.value, heads)
        probe = make_probe_context(context)  # whose size tells the batch axis from others
        shape = jax.eval_shape(lambda: compute_values(probe)).shape
        if not shape:
            scalar_totals = self._reduce_scalar(name, compute_values, context)
            filled = fill_masked_examples(context)
            return _check_masked_targets(name, scalar_totals, compute_values, filled)
        values, batch_size = compute_values(context), len(context.rows)
        if batch_size == 1 and values.size * shape[0] == np.prod(shape):  # it may be squeezed
            values = values.reshape(1, *shape[1:])
        if shape[0] != len(probe.rows) or values.shape[:1] != (batch_size,):
            raise ShapeError(
                f"The function {name!r} returned the shape {values.shape} for {batch_size} "
                "examples. It must return a scalar, or values with the batch on axis 0, which "
                "MetricSpec(function, keep_axes=...) reduces over examples."
            )
        kept_axes = self.options.resolve_axes(values.ndim, f"the values of {name!r}")
        weights, mask = align_weights(name, context, values.shape)
        totals: MetricTotals = reduce_values(values, weights, kept_axes, self.options, mask)
        totals = _check_independence(name, totals, compute_values, probe)

        def compute_weighted_values(context: Context) -> Array:
            return jnp.where(weights == 0, 0, compute_values(context).reshape(values.shape))

        return _check_masked_targets(name, totals, compute_weighted_values, context)

    def _reduce_scalar(self, name: str, function: ScalarFunction, context: Context) -> MetricTotals:
        options, reduction = self.options, self.options.reduction
        options.resolve_axes(1, f"the values of {name!r}")
        if options.per_sample:
            weights = compute_example_weights(context.batch)
            return reduce_values(map_over_examples(function, context), weights, (), options)
        message = (
            f"The function {name!r} returns a scalar that isn't the {reduction} of its values on "
            "parts of a batch, so it would depend on the batch size. Return a value for each "
            'example or element, with rf.MetricSpec(function, reduction="max") or another '
            "reduction, or pass an object with compute_totals and compute_result."
        )
        if reduction == "mean" and not depends_on_examples(function, context):
            return reduce_values(
                function(context)[None], context.rows.sum(dtype=float), (), options
            )
        if depends_on_key(function, context):
            raise ConfigError(f"{message} It draws noise, so it can't be checked.")
        values, weights, has_failed = evaluate_examples(function, context, reduction)
        totals = reduce_values(values, weights, (1,), options)
        return CheckedTotals(totals, has_failed.astype(float), message)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ObjectMetric:
    """A user's `CustomMetric`."""

    metric: StaticObject[CustomMetric] = field(metadata={"static": True})

    def compute_totals(self, name: str, context: Context, heads: OutputHeads) -> MetricTotals:
        """Returns the sum of the totals of each unmasked example, so that padding can't count."""

        def compute_totals(context: Context) -> Any:
            totals = self.metric.value.compute_totals(complete_context(context, heads, name))
            return jax.tree.map(
                lambda x: convert_function_value(name, x), totals, is_leaf=is_quantity
            )

        def check_leaf(batch_values: Array, example_values: Array, probe_values: Array) -> Array:
            if batch_values.shape != example_values.shape[1:]:
                raise ConfigError(message)
            tolerance = len(example_values) * compute_tolerance(
                example_values, probe_values, context
            )
            return (abs(batch_values - example_values.sum(0)) > tolerance).any()

        def sum_unmasked(x: Array) -> Array:
            return jnp.where(append_unit_axes(context.rows, x.ndim), x, 0).sum(0)

        message = (
            f"The totals of the metric {name!r} don't add up over parts of a batch, so it would "
            "depend on the batch size. compute_totals must return sums over examples, such as "
            "x.sum(0), and compute_result must take any mean, root or quotient."
        )
        filled, probe = fill_masked_examples(context), make_probe_context(context)
        example_values, probe_values = (
            map_over_examples(compute_totals, x) for x in (filled, probe)
        )
        batch_totals = compute_totals(filled), compute_totals(probe)
        failures = jax.tree.map(
            check_leaf, batch_totals, (example_values, probe_values), (probe_values,) * 2
        )
        has_failed = jnp.array(jax.tree.leaves(failures), bool).any() & context.rows.any()
        has_failed &= not depends_on_key(compute_totals, probe)  # noise can't be checked
        totals = _CustomTotals(jax.tree.map(sum_unmasked, example_values), self.metric)
        checked = CheckedTotals(totals, has_failed.astype(float), message)
        return _check_masked_targets(name, checked, compute_totals, filled)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _CustomTotals:
    totals: Any
    metric: StaticObject[CustomMetric] = field(metadata={"static": True})

    def compute(self) -> MetricValue:
        totals = jax.tree.map(lambda x: np.asarray(x, float)[()], self.totals)
        with np.errstate(divide="ignore", invalid="ignore"):  # an undefined metric is NaN
            result = self.metric.value.compute_result(totals)
        try:
            return convert_result(result)
        except (TypeError, ValueError):
            raise ConfigError(
                f"{type(self.metric.value).__name__}.compute_result must return a number or an "
                f"array, but returned {result!r:.80}."
            ) from None


def correct_scalar_term(
    name: str, function: ContextFunction, totals: Totals, context: Context, heads: OutputHeads
) -> Totals:
    """Returns a function term's `totals` without padding and masked examples, if it is a mean.

    Any other scalar, such as a maximum or a value that is independent of the examples, is kept.
    """
    compute_value = _bind_function(name, function, heads)
    if (
        get_example_mask(context.batch) is None
        or jax.eval_shape(lambda: compute_value(context)).ndim
    ):
        return totals
    try:
        if not depends_on_examples(compute_value, context) or depends_on_key(
            compute_value, context
        ):
            return totals
        values, weights, has_failed = evaluate_examples(compute_value, context, "mean")
    except Exception:  # a term that compares examples may need several, and so is no mean
        return totals
    means = jnp.where(weights == 0, 0, weights * values).sum(0) / weights.sum(0)
    mean = means[jnp.argmin(has_failed)]
    is_kept = has_failed.all() | context.rows.all() | jnp.isnan(mean)
    return Totals(jnp.where(is_kept, totals.total, mean * totals.weight), totals.weight)


def _check_independence(
    name: str, totals: MetricTotals, function: ScalarFunction, probe: Context
) -> MetricTotals:
    """Adds the check that an example's values don't depend on the other examples."""
    if depends_on_key(function, probe):
        return totals
    message = (
        f"The values of the function {name!r} for an example depend on the other examples, and so "
        "on the batch size. Pass any statistic of the data in the batch's `constants`, or use an "
        "object with compute_totals and compute_result."
    )
    batch_values, example_values = function(probe), map_over_examples(function, probe)
    if batch_values.size != example_values.size:
        raise ShapeError(
            f"{message} They have the shape {batch_values.shape} for {len(batch_values)} examples."
        )
    finite = jnp.nan_to_num(batch_values, posinf=0, neginf=0)
    tolerance = 10 * compute_tolerance(finite, finite, probe)
    difference = abs(batch_values - example_values.reshape(batch_values.shape))
    has_failed = (difference > tolerance).any() & probe.rows.any()
    return CheckedTotals(totals, has_failed.astype(float), message)


def _check_masked_targets(
    name: str, totals: MetricTotals, function: ContextMap, context: Context
) -> MetricTotals:
    """Adds the check that a function's results don't depend on masked target elements."""
    if (perturbed := perturb_masked_targets(context)) is None:
        return totals
    pairs = zip(*(jax.tree.leaves(function(x)) for x in (context, perturbed)), strict=True)
    changes = [(abs(b - a) > 1e-3 * abs(a).max(initial=0)).any() for a, b in pairs]
    has_failed = jnp.array(changes, bool).any() & context.rows.any()
    return CheckedTotals(totals, has_failed.astype(float), make_masked_targets_message(name))


def _bind_function(name: str, function: ContextFunction, heads: OutputHeads) -> ScalarFunction:
    """Returns a function from a forward pass's context to the values, as unitless floats."""
    return lambda x: convert_function_value(name, function(complete_context(x, heads, name)))
