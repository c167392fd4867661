"""The metrics of one head's predictions: the built-in ones and losses, with any kept axes."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ratioflax.errors import ConfigError, ShapeError
from ratioflax.loss import Loss, get_loss
from ratioflax.loss.evaluation.arguments import LossArguments, prepare_operands
from ratioflax.loss.evaluation.per_sample import SampleOperands
from ratioflax.metrics.reductions import (
    MetricTotals,
    MetricValue,
    ReductionOptions,
    WeightedSum,
    reduce_values,
)
from ratioflax.metrics.regression import (
    Q_ERROR_LEVELS,
    QUANTILE_METRIC_NAMES,
    QuantilePredictions,
    RegressionMetrics,
    compute_metric_on_device,
)
from ratioflax.objective.head_kinds import Point, Quantiles
from ratioflax.objective.output_heads import OutputHead
from ratioflax.objective.scored_head import ScoredHead
from ratioflax.objective.selectors import TargetArrays
from ratioflax.utils.arrays import get_working_dtype
from ratioflax.utils.shapes import broadcast_to_rank
from ratioflax.utils.units import convert_to_unit

_MAX_HISTOGRAM_COUNT = 1024  # each takes 100 kB


def compute_default_metrics(
    scored: ScoredHead, output: Array, scale: Array | None, factor: float
) -> RegressionMetrics:
    """Returns the sums of all the built-in metrics that apply to a head."""
    if isinstance(scored.head.kind, Point):  # from the output, the ratios are exact under a link
        arrays = scored.arrays | {"scale": scale}
        return RegressionMetrics.from_batch(scored.head.link_loss, output, **arrays, factor=factor)
    point, arrays = scored.select_point()
    quantiles, loss = _get_quantiles(scored, point), get_loss("mape")
    return RegressionMetrics.from_batch(loss, point, **arrays, factor=factor, quantiles=quantiles)


def compute_direct_metrics(
    head: OutputHead, data: LossArguments, factor: float
) -> RegressionMetrics:
    """Calls `compute_default_metrics` for the arguments of a direct call of a loss."""

    def align_array(x: Array) -> Array:
        x = jnp.array(x, ndmin=np.ndim(data.outputs) if np.ndim(x) == 0 else 0)
        return broadcast_to_rank(x, np.shape(data.outputs), "An argument")

    aligned = {"targets": data.targets, "where": data.where, "weights": data.weights}
    arrays = cast(TargetArrays, jax.tree.map(align_array, aligned))
    arrays |= {"scale": data.scale, "reference": None}
    scored = ScoredHead.from_output(head, data.outputs, arrays, arrays)
    return compute_default_metrics(scored, data.outputs, data.scale, factor)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BuiltInMetric:
    """A built-in metric, with the options of a `MetricSpec`."""

    name: str = field(metadata={"static": True})
    options: ReductionOptions = field(metadata={"static": True})
    factor: float = field(metadata={"static": True})

    def is_applicable(self, scored: ScoredHead) -> bool:
        """Returns whether a head has the axes and the quantiles that the metric needs."""
        if self.name in QUANTILE_METRIC_NAMES and not isinstance(scored.head.kind, Quantiles):
            return False
        is_sampled = self.name != "relative_l2" or _has_sample_axes(scored)
        return is_sampled and self.options.fits_rank(scored.target_rank)

    def require_applicable(self, name: str, scored: ScoredHead) -> None:
        """Raises an error with the cause, unless the metric `name` applies to a head."""
        self.options.resolve_axes(scored.target_rank, "the targets")
        if not self.is_applicable(scored):
            is_quantile_metric = self.name in QUANTILE_METRIC_NAMES
            needs = (
                "a loss with several quantiles"
                if is_quantile_metric
                else "several values per example"
            )
            raise ConfigError(f"The metric {name!r} is applicable to no head. It needs {needs}.")

    def compute_totals(self, scored: ScoredHead) -> MetricTotals:
        """Returns the totals for one batch."""
        point, arrays = scored.select_point()
        kept_axes = self.options.resolve_axes(scored.target_rank, "the targets")
        kept_shape = tuple(point.shape[axis] for axis in kept_axes)

        def group_array(x: Array) -> Array:
            """Reshapes `[B, ...]` to `[kept, B, others]`, followed by any axis of levels."""
            levels_shape = x.shape[point.ndim :]
            x = jnp.broadcast_to(x, point.shape + levels_shape)
            x = jnp.moveaxis(x, kept_axes, range(len(kept_axes)))
            return x.reshape(math.prod(kept_shape), point.shape[0], -1, *levels_shape)

        quantiles = _get_quantiles(scored, point)
        data = LossArguments(point, arrays["targets"], arrays["where"], arrays["weights"])
        grouped = jax.tree.map(group_array, (data, quantiles and quantiles.values))
        levels = None if quantiles is None else quantiles.levels
        is_pooled = self.options.reduction == "mean" and not self.options.per_sample
        reduce = self._sum_pooled if is_pooled else self._reduce_samples
        totals = jax.vmap(lambda data, values: reduce(data, _pair_levels(values, levels)))(*grouped)
        if is_pooled and self.name in Q_ERROR_LEVELS:
            _check_histogram_count(self.name, kept_shape)
        totals = jax.tree.map(lambda x: x.reshape(kept_shape + x.shape[1:]), totals)
        return cast(MetricTotals, totals)

    def _sum_pooled(self, data: LossArguments, quantiles: QuantilePredictions | None) -> Any:
        options: dict[str, Any] = {"where": data.where, "weights": data.weights}
        options |= {"factor": self.factor, "quantiles": quantiles, "metric_name": self.name}
        sums = RegressionMetrics.from_batch(get_loss("mape"), data.outputs, data.targets, **options)
        return _SelectedMetric(sums, self.name)

    def _reduce_samples(self, data: LossArguments, quantiles: QuantilePredictions | None) -> Any:
        """Reduces the metric of each example of `[B, others]`, or else of each element."""
        shape, has_samples = data.outputs.shape, self.options.per_sample
        if not (has_samples or self.name == "relative_l2"):
            shape = math.prod(shape), 1

        def split_samples(x: Array) -> Array:
            return x.reshape(shape[0], 1, shape[1], *x.shape[2:])

        def score_sample(data: LossArguments, values: Array | None) -> tuple[Array, Array]:
            pair = _pair_levels(values, None if quantiles is None else quantiles.levels)
            mask = jnp.ones(data.outputs.shape, bool) if data.where is None else data.where != 0
            weights = (
                1.0 if data.weights is None else convert_to_unit(data.weights, None, "weights")
            )
            weights = jnp.where(mask, jnp.asarray(weights, get_working_dtype(weights)), 0)
            weight = weights.sum() / jnp.maximum(mask.sum(), 1)
            return compute_metric_on_device(self.name, data, self.factor, pair), weight

        samples = jax.tree.map(split_samples, (data, quantiles and quantiles.values))
        values, weights = jax.vmap(score_sample)(*samples)
        return reduce_values(values, weights, (), self.options._replace(per_sample=False))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _SelectedMetric:
    """The totals of the built-in metric `name`."""

    sums: RegressionMetrics
    name: str = field(metadata={"static": True})

    def compute(self) -> MetricValue:
        return self.sums.compute()[self.name]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LossMetric:
    """A loss on a head's predictions, with the options of a `MetricSpec`."""

    loss: Loss
    options: ReductionOptions = field(metadata={"static": True})

    def is_applicable(self, scored: ScoredHead) -> bool:
        """Returns whether a head has the reference and the axes that the metric needs."""
        if self.loss.needs_reference and scored.arrays["reference"] is None:
            return False
        is_sampled = self.loss.needs_reference or not self.loss.per_sample
        has_axes = self.options.fits_rank(scored.predictions.ndim)
        return has_axes and (is_sampled or _has_sample_axes(scored))

    def compute_totals(self, scored: ScoredHead) -> MetricTotals:
        """Returns the totals for one batch."""
        loss, predictions, arrays = scored.get_loss_arguments(self.loss)
        is_whole = predictions is scored.predictions and not isinstance(scored.head.kind, Point)
        rank = predictions.ndim if is_whole else scored.target_rank
        kept_axes = self.options.resolve_axes(rank, "the targets")
        if loss.per_sample and loss.axes is None and kept_axes:
            loss = replace(loss, axes=tuple(set(range(1, predictions.ndim)) - set(kept_axes)))
        totals = loss.totals(predictions, **arrays)  # which also validates the loss for batches
        if self.options == ReductionOptions():
            return WeightedSum(*totals)
        data = LossArguments(predictions, **arrays)
        operands = prepare_operands(loss, data, is_batched=True)
        sample_axes = operands.axes if isinstance(operands, SampleOperands) else ()
        if set(kept_axes) & set(sample_axes):
            raise ShapeError(
                f"keep_axes={self.options.keep_axes} includes an axis that {loss.name} reduces "
                f"within each sample: its axes are {sample_axes}."
            )
        values, weights = operands.compute_terms()
        if weights is not None:
            values = values / jnp.where(weights == 0, 1, weights)
        result_axes = [axis - sum(x < axis for x in sample_axes) for axis in kept_axes]
        weights = jnp.ones((), values.dtype) if weights is None else weights
        mask = weights != 0 if loss.per_sample else operands.where
        return reduce_values(values, weights, result_axes, self.options, mask)


def _has_sample_axes(scored: ScoredHead) -> bool:
    """Returns whether the targets have several values per example."""
    return math.prod(scored.arrays["targets"].shape[1:]) > 1


def _get_quantiles(scored: ScoredHead, point: Array) -> QuantilePredictions | None:
    if not isinstance(kind := scored.head.kind, Quantiles):
        return None
    values = kind.select_quantiles(scored.predictions)
    return QuantilePredictions(values.reshape((*point.shape, -1)), kind.levels)


def _pair_levels(values: Array | None, levels: Array | None) -> QuantilePredictions | None:
    return None if values is None or levels is None else QuantilePredictions(values, levels)


def _check_histogram_count(name: str, kept_shape: tuple[int, ...]) -> None:
    if math.prod(kept_shape) > _MAX_HISTOGRAM_COUNT:
        raise ConfigError(
            f"{name} needs a histogram for each kept element, so keep_axes may have at most "
            f"{_MAX_HISTOGRAM_COUNT:,} elements, but they have the shape {kept_shape}."
        )
