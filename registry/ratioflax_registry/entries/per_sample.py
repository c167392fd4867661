"""Losses that reduce each sample to one value: for fields, depth maps and forecasts."""

from typing import Annotated

import jax.numpy as jnp
from jax import Array, lax

from ratioflax_registry import primitives as p
from ratioflax_registry.entries import QUANTILE_ESTIMATOR, EntryDecorator, register_built_in
from ratioflax_registry.entries.distance import DISTANCE, quantile
from ratioflax_registry.hyperparameters import PER_AXIS, Fraction, Positive, Range
from ratioflax_registry.lookup import Declarations, register_alias
from ratioflax_registry.ratio import Ratio
from ratioflax_registry.sample import Mean

_GEOMETRIC_MEDIAN = "the geometric median of the samples, with more weight on {} ones"

# A normalised error norm is unitless, and accepts any sign.
_NORM = DISTANCE | Declarations(per_sample=True, degree=0, even=True, lipschitz_in_ratio=True)
_register_relative_norm = EntryDecorator(**_NORM)


@_register_relative_norm(
    formula="√⟨e²⟩/(√⟨y²⟩ + offset)",
    source="The standard loss of neural operators",
    divisor="magnitude",
    estimates=_GEOMETRIC_MEDIAN.format("small"),
)
def relative_l2(r: Ratio, mean: Mean) -> Array:
    """The norm of a field's error divided by the norm of the field. On magnitude spectra, it is the
    spectral convergence of audio."""
    return mean.relative(mean.rms(r.error), mean.rms(mean.targets))


@_register_relative_norm(
    formula="⟨e²⟩/(√⟨y²⟩ + offset)²",
    source="The square of the relative L2 error",
    divisor="magnitude",
    estimates="the mean of the samples, with more weight on small ones",
    differentiable=True,
    lipschitz_in_ratio=False,
)
def relative_l2_squared(r: Ratio, mean: Mean) -> Array:
    """The square of `relative_l2`, which is smooth at a perfect prediction."""
    return mean(mean.relative(r.error, mean.rms(mean.targets)) ** 2)


@_register_relative_norm(
    formula="⟨|e|⟩/(⟨|y|⟩ + offset)",
    source="The normalised deviation of forecasting",
    divisor="magnitude",
    estimates="the median, with more weight on small samples",
)
def relative_l1(r: Ratio, mean: Mean) -> Array:
    """The sum of absolute errors divided by the sum of absolute targets, for series with zeros."""
    return mean.relative(mean(p.absolute(r.error)), mean(p.absolute(mean.targets)))


register_alias("wape", "relative_l1", "`relative_l1`: each series' weighted absolute error.")


@_register_relative_norm(
    formula="√⟨e² + Σⱼ(∂ⱼe)²⟩/(√⟨y² + Σⱼ(∂ⱼy)²⟩ + offset)",
    source="The relative error in the Sobolev norm H¹",
    defaults={"length": 1, "periodic": False},
    divisor="magnitude",
    uses_slopes=True,
    estimates=_GEOMETRIC_MEDIAN.format("small and smooth"),
)
def relative_h1(
    r: Ratio, mean: Mean, length: Annotated[Positive, PER_AXIS], periodic: Annotated[bool, PER_AXIS]
) -> Array:
    """`relative_l2` of a field together with its finite differences, on an evenly spaced grid. It
    requires `axes`, unless a sample has one axis or ends in a channel axis of length 1."""
    # On a fine grid, differences amplify the rounding error of e, so that is differenced too.
    residual = lax.stop_gradient(p.compute_subtraction_error(mean.predictions, mean.targets))
    derivatives = map(jnp.add, *(mean.slopes(x, length, periodic) for x in (r.error, residual)))
    target_norm = mean.rms(mean.targets, *mean.slopes(mean.targets, length, periodic))
    return mean.relative(mean.rms(r.error, *derivatives), target_norm)


@_register_relative_norm(
    formula="√⟨e²⟩/(√⟨(y − ⟨y⟩)²⟩ + offset)",
    source="The variance-scaled RMSE of The Well (2024), which divides its variance by n − 1",
    divisor="spread",
    estimates=_GEOMETRIC_MEDIAN.format("flat"),
)
def vrmse(r: Ratio, mean: Mean) -> Array:
    """The RMSE divided by the field's standard deviation, for fields with a large mean."""
    # Subtracting one of the targets first is stable, and makes a constant field exactly 0.
    shifted = mean.targets - lax.stop_gradient(mean.max(mean.targets))
    return mean.relative(mean.rms(r.error), mean.rms(shifted - mean(shifted)))


@register_built_in(
    formula="⟨z²⟩ − λ⟨z⟩², or with root its square root",
    source="The scale-invariant error of Eigen, Puhrsch and Fergus (2014)",
    defaults={"lam": 0.5, "root": False},
    estimates="the geometric mean, with less regard for each sample's scale as λ rises",
    per_sample=True,
    differentiable=lambda root: not root,
    symmetric=True,
    convex_in_log=True,
    lipschitz_in_log=lambda root: root,
)
def silog(r: Ratio, mean: Mean, lam: Annotated[Array, Range(ge=0, le=1)], root: bool) -> Array:
    """For depth maps. With `lam=1`, it is invariant to the scale of each predicted image."""
    center = lax.stop_gradient(mean(r.log))
    deviation = r.log - center
    correction = mean(deviation)
    variance = mean(deviation**2) - correction**2
    # A variance below the rounding error of z is set to 0, and keeps its derivatives.
    is_noise = variance <= (jnp.finfo(center.dtype).eps * center) ** 2
    variance -= lax.stop_gradient(jnp.where(is_noise, variance, 0))
    value = variance + (1 - lam) * (center + correction) ** 2
    return p.sqrt(value) if root else value


@_register_relative_norm(
    formula="⟨|e|⟩/(reference + offset)",
    source="Hyndman and Koehler (2006)",
    divisor="reference",
    estimates="the median",
)
def mase(r: Ratio, mean: Mean) -> Array:
    """A forecast's mean absolute error, divided by `seasonal_error(history, period)`."""
    return mean.relative(mean(p.absolute(r.error)), mean.reference)


@_register_relative_norm(
    formula="√⟨e²⟩/(reference + offset)",
    source="The M5 forecasting competition",
    divisor="reference",
    estimates="the geometric median of the forecasts, which is near the mean for a long horizon",
)
def rmsse(r: Ratio, mean: Mean) -> Array:
    """A forecast's RMSE, divided by `seasonal_error(history, period, power=2)`."""
    return mean.relative(mean.rms(r.error), mean.reference)


@_register_relative_norm(
    QUANTILE_ESTIMATOR,
    formula="⟨max(−q e, (1 − q) e)⟩/(reference + offset)",
    source="The scaled pinball loss of the M5 forecasting competition",
    divisor="reference",
    even=lambda q: q == 0.5,
)
def scaled_quantile(r: Ratio, mean: Mean, q: Fraction) -> Array:
    """The pinball loss divided by each series' `reference`, for prediction intervals."""
    return mean.relative(mean(quantile(r, q)), mean.reference)
