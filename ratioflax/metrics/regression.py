"""The built-in metrics, as sums that merge by addition across batches and devices."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ratioflax.errors import ConfigError
from ratioflax.loss import Loss, get_loss
from ratioflax.loss.curve import Curve, make_curve
from ratioflax.loss.evaluation.arguments import LossArguments, get_prediction_unit, prepare_operands
from ratioflax.loss.evaluation.elementwise import Operands
from ratioflax.loss.evaluation.per_sample import SampleOperands
from ratioflax.loss.reduction import Totals, sum_terms
from ratioflax.metrics.reductions import MetricValue, convert_result, divide_or_nan
from ratioflax.utils.arrays import Values
from ratioflax.utils.sharding import call_with_auto_axes, find_explicit_mesh
from ratioflax.utils.units import Unit, convert_to_unit
from ratioflax_registry.lookup import make_entry
from ratioflax_registry.primitives import get_binary_exponent, log1p, make_power_of_two

# Each is the quotient of two sums of `_compute_scaled_sums`.
_QUOTIENTS = {
    "mape": ("mape", "weight"),
    "smape": ("smape", "weight"),
    "mean_abs_log_ratio": ("mean_abs_log_ratio", "weight"),
    "rms_log_ratio": ("squared_log_ratio", "weight"),
    "log_bias": ("log_bias", "weight"),
    "within_factor": ("within_factor", "weight"),
    "total_ratio": ("predictions", "targets"),
    "mae": ("mae", "weight"),
    "rmse": ("squared_error", "weight"),
    "wape": ("mae", "absolute_targets"),
    "relative_l2": ("relative_l2", "sample_weight"),
    "coverage": ("covered", "weight"),
    "weighted_quantile_loss": ("pinball", "absolute_targets"),
}
_ROOT_METRIC_NAMES = ("rms_log_ratio", "rmse")  # the square roots of their quotients

Q_ERROR_LEVELS = {"median_q_error": 0.5, "p95_q_error": 0.95}

QUANTILE_METRIC_NAMES = ("coverage", "weighted_quantile_loss")
"""The built-in metrics that only a head with several quantiles has."""

BUILT_IN_METRIC_NAMES = (
    *("mape", "smape", "mean_abs_log_ratio", "rms_log_ratio", "log_bias", "within_factor"),
    *("total_ratio", *Q_ERROR_LEVELS, "mae", "rmse", "wape", "relative_l2", *QUANTILE_METRIC_NAMES),
)
"""Every built-in metric. `relative_l2` needs targets with several values per example."""

BEST_VALUES = {"within_factor": math.inf, "total_ratio": 1.0, "log_bias": 0.0, "coverage": None}
"""The best value of each built-in metric that isn't minimised, or `None` if it has none."""

_SIGNED_LOG_RATIO = make_curve(make_entry("log", lambda r: r.log), {})

# Q-errors are counted in buckets of equal width in log(1 + |log r|/_LOG_RATIO_SCALE).
_BUCKET_COUNT, _LOG_RATIO_SCALE, _BUCKET_WIDTH = 8192, 0.01, 1.2e-3

# Elements are assigned round-robin to replicas of the histogram. A single float32 bucket would
# stop counting at 2²⁴, and a GPU's threads would contend for it.
_ELEMENTS_PER_REPLICA, _MAX_REPLICA_COUNT = 4096, 256

# A sum may exceed float32's range, so it is stored in exponent bands, each 2⁹⁶ times the last.
_BAND_BITS, _SUM_BAND_COUNT, _HISTOGRAM_BAND_COUNT = 96, 11, 3

type _ScaledArray = tuple[Array, Array]
"""A mantissa and a binary exponent, which represent mantissa · 2^exponent."""


class QuantilePredictions(NamedTuple):
    """Quantiles of shape `[..., L]` for point predictions of shape `[...]`, and their levels."""

    values: Array
    levels: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RegressionMetrics:
    """Weighted sums over the elements seen so far. Two instances merge by adding their leaves.

    Attributes:
        names: The name of each sum.
        sums: The sums, of shape `[..., _SUM_BAND_COUNT, len(names)]` with any kept axes first.
        histogram: The weight of the Q-errors, `[..., _HISTOGRAM_BAND_COUNT, _BUCKET_COUNT]`.
    """

    names: tuple[str, ...] = field(metadata={"static": True})
    sums: Array
    histogram: Array | None

    @classmethod
    def from_batch(
        cls,
        loss: Loss,
        outputs: Values,
        targets: Values,
        *,
        where: Values | None = None,
        weights: Values | None = None,
        scale: Values | None = None,
        reference: Values | None = None,
        factor: float = 1.25,
        quantiles: QuantilePredictions | None = None,
        metric_name: str | None = None,
    ) -> "RegressionMetrics":
        """Computes the sums for one batch.

        Args:
            loss: Provides the link and `output_scale`. Its formula and offset are ignored.
            outputs: The model's outputs before the link, of shape `[batch, ...]`.
            targets: The targets, broadcastable to `outputs`.
            where: A mask, broadcastable to `outputs`.
            weights: Finite, non-negative weights, broadcastable to `outputs`.
            scale: A factor on each example's prediction, of shape `[batch]`.
            reference: Ignored. It is accepted so that a call can share the arrays of `Loss.totals`.
            factor: The largest Q-error that `within_factor` counts.
            quantiles: The final quantiles, if `outputs` are the point of a head that has some.
            metric_name: The only metric to compute. By default, all that apply.
        """
        validate_factor(factor)
        data = LossArguments.from_values(outputs, targets, where, weights, scale)
        metrics: RegressionMetrics = _compute_batch_sums(
            _strip_formula(loss), data, factor, quantiles, metric_name
        )
        return metrics

    def compute(self) -> dict[str, MetricValue]:
        """Returns the metrics by name. An undefined one, such as MAPE at a target of 0, is NaN.

        A Q-error is max(r, 1/r). Its quantiles Q are within 0.0006 · (0.01 + log Q) of the exact
        ones, in relative terms: 0.05% at Q = 2, and 0.5% at Q = 1000.
        """
        banded_sums, histogram = jax.device_get((self.sums, self.histogram))
        sums = dict(zip(self.names, np.moveaxis(_decode_bands(banded_sums), -1, 0), strict=True))
        metrics = {}
        for name, (numerator, denominator) in _QUOTIENTS.items():
            if numerator in sums and denominator in sums:
                quotient = divide_or_nan(sums[numerator], sums[denominator])
                metrics[name] = np.sqrt(quotient) if name in _ROOT_METRIC_NAMES else quotient
        if histogram is not None:
            cumulative = np.cumsum(_decode_bands(histogram), -1)
            for name, level in Q_ERROR_LEVELS.items():
                bucket = (cumulative < level * cumulative[..., -1:]).sum(-1)
                q_error = np.exp(_LOG_RATIO_SCALE * np.expm1(bucket * _BUCKET_WIDTH))
                metrics[name] = np.where(np.isnan(metrics["log_bias"]), np.nan, q_error)
        return {k: convert_result(metrics[k]) for k in BUILT_IN_METRIC_NAMES if k in metrics}


def validate_factor(factor: float) -> None:
    """Raises `ConfigError` unless `factor` is a valid factor of `within_factor`."""
    if not factor > 1:
        raise ConfigError(f"factor must be a number > 1, but got {factor!r}.")


def compute_metric_on_device(
    metric_name: str, data: LossArguments, factor: float, quantiles: QuantilePredictions | None
) -> Array:
    """Returns one metric of the predictions in `data`, as a traced scalar. A quantile is exact."""
    loss = get_loss("mape")
    sums, log_ratio, weights, _ = _compute_scaled_sums(loss, data, factor, quantiles, metric_name)
    if metric_name in Q_ERROR_LEVELS:
        errors, weights = jax.lax.sort((jnp.abs(log_ratio).ravel(), weights.ravel()))
        cumulative = weights.cumsum()
        index = jnp.argmax(cumulative >= Q_ERROR_LEVELS[metric_name] * cumulative[-1])
        return jnp.where(jnp.isnan(sums["log_bias"][0]), jnp.nan, jnp.exp(errors[index]))
    (numerator, exponent), (denominator, divisor_exponent) = (
        sums[name] for name in _QUOTIENTS[metric_name]
    )
    quotient = numerator / jnp.where(denominator == 0, jnp.nan, denominator)
    if metric_name in _ROOT_METRIC_NAMES:  # the difference of the exponents is even
        return jnp.ldexp(jnp.sqrt(quotient), (exponent - divisor_exponent) // 2)
    return jnp.ldexp(quotient, exponent - divisor_exponent)


def _strip_formula(loss: Loss) -> Loss:
    return replace(loss, curve=get_loss("mape").curve, nonzero_offset=None, axes=None)


@jax.jit(static_argnames="metric_name")
def _compute_batch_sums(
    loss: Loss,
    data: LossArguments,
    factor: float,
    quantiles: QuantilePredictions | None,
    metric_name: str | None,
) -> RegressionMetrics:
    sums, log_ratio, weights, weight_exponent = _compute_scaled_sums(
        loss, data, factor, quantiles, metric_name
    )
    if metric_name is not None:
        sums = {name: sums[name] for name in _QUOTIENTS.get(metric_name, _QUOTIENTS["log_bias"])}
    values, exponents = map(jnp.stack, zip(*sums.values(), strict=True))
    mantissas, value_exponents = jnp.frexp(values)
    banded_sums = _encode_bands(mantissas, exponents + value_exponents, _SUM_BAND_COUNT)
    if metric_name in _QUOTIENTS:
        return RegressionMetrics(tuple(sums), banded_sums, None)
    mesh = find_explicit_mesh((log_ratio, weights))
    histogram = call_with_auto_axes(_compute_histogram, mesh, jax.P(), log_ratio, weights)
    banded_histogram = _encode_bands(histogram, weight_exponent[None], _HISTOGRAM_BAND_COUNT)
    return RegressionMetrics(tuple(sums), banded_sums, banded_histogram)


def _compute_scaled_sums(
    loss: Loss,
    data: LossArguments,
    factor: float,
    quantiles: QuantilePredictions | None,
    metric_name: str | None,
) -> tuple[dict[str, _ScaledArray], Array, Array, Array]:
    """Returns the sums by name, each element's log r and weight, and the weights' exponent."""
    raw_operands = prepare_operands(loss, data)
    operands = raw_operands.replace_masked()
    ones = jnp.ones_like(operands.outputs)
    weights, weight_exponent = ones, jnp.zeros((), jnp.int32)
    if operands.weights is not None:
        weights, weight_exponent = _extract_exponent(operands.weights)
        weights = weights * ones

    def sum_weighted(values: Array, exponent: Array | int = 0) -> _ScaledArray:
        return jnp.where(weights == 0, 0, weights * values).sum(), weight_exponent + exponent

    def mask_and_normalize(values: Array) -> _ScaledArray:
        return _extract_exponent(jnp.where(weights == 0, 0, values))

    def evaluate_curve(curve: Curve) -> Array:
        return replace(operands, curve=curve, where=None, weights=None).compute_terms()[0]

    # NaN where a ratio is undefined, as is each sum of it.
    log_ratio = evaluate_curve(_SIGNED_LOG_RATIO)
    errors, error_exponent = mask_and_normalize(operands.compute_predictions() - operands.targets)
    targets, target_exponent = mask_and_normalize(operands.targets)
    is_within_factor = jnp.abs(log_ratio) <= log1p(jnp.asarray(factor - 1, log_ratio.dtype)) + 1e-7
    sums = {
        "weight": sum_weighted(ones),
        "mape": sum_weighted(evaluate_curve(get_loss("mape").curve)),
        "smape": sum_weighted(evaluate_curve(get_loss("smape").curve)),
        "mean_abs_log_ratio": sum_weighted(jnp.abs(log_ratio)),
        "squared_log_ratio": sum_weighted(log_ratio * log_ratio),
        "log_bias": sum_weighted(log_ratio),
        "within_factor": sum_weighted(jnp.where(jnp.isnan(log_ratio), log_ratio, is_within_factor)),
        "predictions": sum_weighted(*mask_and_normalize(operands.compute_predictions())),
        "targets": sum_weighted(targets, target_exponent),
        "absolute_targets": sum_weighted(jnp.abs(targets), target_exponent),
        "mae": sum_weighted(jnp.abs(errors), error_exponent),
        "squared_error": sum_weighted(errors * errors, 2 * error_exponent),
    }
    if math.prod(raw_operands.targets.shape[1:]) > 1 or metric_name == "relative_l2":
        totals = _sum_relative_l2(operands, None if raw_operands.weights is None else weights)
        sums["relative_l2"] = totals.total, weight_exponent
        sums["sample_weight"] = totals.weight, weight_exponent
    if quantiles is not None:
        unit = get_prediction_unit(loss, data.outputs, data.scale)
        is_covered, pinball = _score_quantiles(quantiles, unit, operands.targets)
        sums["covered"] = sum_weighted(is_covered)
        sums["pinball"] = sum_weighted(*mask_and_normalize(pinball))
    return sums, log_ratio, weights, weight_exponent


def _score_quantiles(
    quantiles: QuantilePredictions, unit: Unit, targets: Array
) -> tuple[Array, Array]:
    """Returns whether each target is covered, and twice its pinball loss averaged over levels.

    A target is covered if it is within the outer quantiles, or at most a sole quantile.
    """
    errors = convert_to_unit(quantiles.values, unit, "quantiles") - targets[..., None]
    levels = jnp.array(quantiles.levels, errors.dtype, ndmin=errors.ndim)
    pinball = 2 * jnp.maximum((1 - levels) * errors, -levels * errors).mean(-1)
    is_covered = (errors.max(-1) >= 0) & ((errors.min(-1) <= 0) | (errors.shape[-1] == 1))
    return jnp.where(jnp.isnan(pinball), pinball, is_covered), pinball


def _sum_relative_l2(operands: Operands, weights: Array | None) -> Totals:
    """Returns the totals of each example's relative L2 error."""
    operands = replace(operands, curve=get_loss("relative_l2").curve, weights=weights)
    axes = tuple(range(1, operands.outputs.ndim))
    return sum_terms(SampleOperands(**vars(operands), axes=axes, reference=None).compute_terms())


def _extract_exponent(values: Array) -> _ScaledArray:
    """Scales `values` to magnitudes of at most 4, so that their squares and sums can't overflow."""
    exponent = get_binary_exponent(jnp.abs(values).max(initial=0))
    return values * make_power_of_two(-exponent, values.dtype), exponent


def _compute_histogram(log_ratio: Array, weights: Array) -> Array:
    """Returns the sum of `weights` in each bucket of `log_ratio`."""
    buckets = log1p(jnp.abs(jnp.nan_to_num(log_ratio)) / _LOG_RATIO_SCALE) / _BUCKET_WIDTH
    buckets = jnp.minimum(buckets.round(), _BUCKET_COUNT - 1).astype(jnp.int32)
    replica_count = min(buckets.size // _ELEMENTS_PER_REPLICA + 1, _MAX_REPLICA_COUNT)
    replicas = jnp.arange(buckets.size, dtype=jnp.int32).reshape(buckets.shape) % replica_count
    counts = jnp.zeros(replica_count * _BUCKET_COUNT, log_ratio.dtype)
    counts = counts.at[replicas * _BUCKET_COUNT + buckets].add(weights)
    return counts.reshape(replica_count, _BUCKET_COUNT).sum(0)


def _encode_bands(values: Array, exponents: Array, band_count: int) -> Array:
    """Returns values · 2^exponents as `[band_count, len(values)]`, 0 outside the nearest band."""
    max_band = band_count // 2
    band = jnp.clip((exponents + _BAND_BITS // 2) // _BAND_BITS, -max_band, max_band)
    scaled = values * make_power_of_two(exponents - band * _BAND_BITS, values.dtype)
    return jnp.where(jnp.arange(-max_band, max_band + 1)[:, None] == band[None], scaled[None], 0)


def _decode_bands(banded: NDArray[np.floating]) -> NDArray[np.float64]:
    """Inverts `_encode_bands`, in float64."""
    bands = np.arange(banded.shape[-2]) - banded.shape[-2] // 2
    values: NDArray[np.float64] = np.ldexp(np.float64(banded), _BAND_BITS * bands[:, None]).sum(-2)
    return values
