"""Distance and deviance losses, as baselines for the ratio losses."""

from typing import Annotated

import jax.numpy as jnp
from jax import Array

from ratioflax_registry import primitives as p
from ratioflax_registry.entries import MEAN_ESTIMATOR, QUANTILE_ESTIMATOR, register_built_in
from ratioflax_registry.entries.logarithmic import linex_log
from ratioflax_registry.hyperparameters import Fraction, Range
from ratioflax_registry.lookup import Declarations
from ratioflax_registry.properties import Domain, Sign
from ratioflax_registry.ratio import Ratio

DISTANCE = Declarations(domain=Domain(Sign.ANY, Sign.ANY), ratio_based=False, convex_in_ratio=True)
_HUBER_LIKE = DISTANCE | Declarations(
    estimates="a value between the median and the mean",
    even=True,
    differentiable=True,
    lipschitz_in_ratio=True,
)


@register_built_in(
    _HUBER_LIKE, formula="H(e; δ)", source="Huber (1964)", defaults={"delta": 1}, degree=2
)
def huber(r: Ratio, delta: Annotated[Array, Range(gt=0, dimensional=True)]) -> Array:
    """Quadratic for errors up to `delta`, and linear beyond."""
    return p.huber(r.error, delta)


@register_built_in(
    DISTANCE, MEAN_ESTIMATOR, formula="e²", source="Least squares", degree=2, even=True
)
def squared_error(r: Ratio) -> Array:
    """The squared error, with no factor of 1/2."""
    return r.error**2


@register_built_in(
    DISTANCE,
    formula="|e|",
    source="Least absolute deviations",
    degree=1,
    estimates="the median",
    even=True,
    lipschitz_in_ratio=True,
)
def absolute_error(r: Ratio) -> Array:
    """The absolute error."""
    return p.absolute(r.error)


@register_built_in(
    _HUBER_LIKE,
    formula="log cosh e",
    source="The negative log-likelihood of hyperbolic secant noise",
)
def log_cosh(r: Ratio) -> Array:
    """A smooth Huber loss, for dimensionless data."""
    return p.log_cosh(r.error)


@register_built_in(
    DISTANCE,
    QUANTILE_ESTIMATOR,
    formula="max(−q e, (1 − q) e)",
    source="Koenker and Bassett (1978)",
    degree=1,
    even=lambda q: q == 0.5,
    lipschitz_in_ratio=True,
)
def quantile(r: Ratio, q: Fraction) -> Array:
    """The pinball loss."""
    return r.by_side(over=1 - q, under=q) * absolute_error(r)


@register_built_in(
    MEAN_ESTIMATOR,
    formula="2 (y log(y/p) − y + p)",
    source="The unit deviance of the Poisson distribution",
    domain=Domain(target=Sign.NON_NEGATIVE),
    degree=1,
    ratio_based=False,
    convex_in_ratio=True,
    convex_in_log=True,
)
def poisson_deviance(r: Ratio) -> Array:
    """For count data, including zeros."""
    return 2 * jnp.where(r.target > 0, r.target * linex_log(r, 1), r.prediction)


def _compute_tweedie_derivative(z: Array, power: Array) -> Array:
    """Returns exp((2 − power) z) − exp((1 − power) z), with the larger term factored out."""
    is_positive = z > 0
    factor = p.expm1(jnp.where(is_positive, -z, z))
    return p.exp((1 - power + is_positive) * z) * jnp.where(is_positive, -factor, factor)


@p.define_derivative(_compute_tweedie_derivative)
def _compute_tweedie(z: Array, power: Array) -> Array:
    """Returns half of the Tweedie deviance for the target 1 and the prediction exp(z)."""
    return z * (
        p.compute_exprel_minus_one((2 - power) * z) - p.compute_exprel_minus_one((1 - power) * z)
    )


@register_built_in(
    MEAN_ESTIMATOR,
    formula="2 (y²⁻ˢ/((1 − s)(2 − s)) − y p¹⁻ˢ/(1 − s) + p²⁻ˢ/(2 − s)), with s = power",
    source="The unit deviance of the Tweedie distributions",
    defaults={"power": 1.5},
    requires={"power ≤ 0 or power ≥ 1": lambda power: (power <= 0) | (power >= 1)},
    domain=lambda power: Domain(target=1 * (power >= 1) + 1 * (power >= 2)),
    degree=lambda power: 2 - power,
    ratio_based=False,
    even=lambda power: power == 0,
    symmetric=lambda power: power == 1.5,
    convex_in_ratio=lambda power: (power == 0) | (power == 1),
    convex_in_log=lambda power: (power >= 1) & (power <= 2),
)
def tweedie_deviance(r: Ratio, power: Array) -> Array:
    """Interpolates between Poisson (power 1) and gamma (2), as for insurance claims. Targets may be
    zero for power < 2, and negative for power ≤ 0."""
    is_positive = r.target > 0
    # At powers 0 and 1, formulas in r have a more stable second derivative than those in log r.
    squared = jnp.where(power == 0, r.minus_one, 0) ** 2 / 2
    unscaled = jnp.where(power == 0, squared, _compute_tweedie(r.log, power))
    unscaled = jnp.where((power == 1) & (r.log > 1), r.minus_one - r.log, unscaled)
    positive_case = p.power(jnp.where(is_positive, r.target, 1), 2 - power) * unscaled
    # Where the target isn't positive, r.log is the logarithm of the prediction.
    a = jnp.where(is_positive, 1, 2 - power)
    b = jnp.where(r.target < 0, 1 - power, 1)
    z = jnp.where(is_positive, 0, r.log)
    nonpositive_case = p.exp(a * z) / a - r.target * p.exp(jnp.where(r.target < 0, b * z, 0)) / b
    nonpositive_case += jnp.where(power == 0, r.target**2 / 2, 0)  # Completes the squared error.
    return 2 * jnp.where(is_positive, positive_case, nonpositive_case)
