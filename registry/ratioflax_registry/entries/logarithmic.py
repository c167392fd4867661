"""Losses of z = log r."""

import jax.numpy as jnp
from jax import Array

from ratioflax_registry import entries
from ratioflax_registry import primitives as p
from ratioflax_registry.entries import register_built_in, register_loss_from_paper
from ratioflax_registry.hyperparameters import AboveOne, Fraction, Positive
from ratioflax_registry.lookup import Declarations, register_alias
from ratioflax_registry.ratio import Ratio

_LINEAR_TAILS = Declarations(convex_in_log=True, lipschitz_in_log=True)
_HUBER_LIKE = _LINEAR_TAILS | Declarations(differentiable=True, symmetric=True)


@register_loss_from_paper(
    formula="z²",
    estimates="the geometric mean",
    differentiable=True,
    symmetric=True,
    convex_in_log=True,
)
def squared_log(r: Ratio) -> Array:
    """Least squares on the log scale."""
    return r.log**2


register_alias("msle", "squared_log", "The squared log error: `squared_log` with offset 1.", 1.0)


@register_loss_from_paper(_LINEAR_TAILS, formula="|z|", estimates="the median", symmetric=True)
def absolute_log(r: Ratio) -> Array:
    """The logarithm of the multiplicative error."""
    return p.absolute(r.log)


@register_loss_from_paper(
    _HUBER_LIKE,
    formula="H(z; log α)",
    defaults={"alpha": 3},
    estimates="a value between the median and the geometric mean",
)
def huber_log(r: Ratio, alpha: AboveOne) -> Array:
    """Quadratic within a factor of `alpha` and linear beyond, to limit outliers' gradients."""
    return p.huber(r.log, p.log(alpha))


@register_loss_from_paper(_HUBER_LIKE, formula="log cosh z", estimates="a robust centre of log y")
def log_cosh_log(r: Ratio) -> Array:
    """A smooth Huber loss on the log scale, without hyperparameters."""
    return p.log_cosh(r.log)


@register_loss_from_paper(
    _LINEAR_TAILS,
    formula="max(τ z, (τ − 1) z)",
    provenance="stated",
    defaults={"tau": 0.5},
    estimates=lambda tau: entries.describe_quantile(1 - tau, "(1 − τ)"),
    symmetric=lambda tau: tau == 0.5,
)
def log_pinball(r: Ratio, tau: Fraction) -> Array:
    """Weights overestimates by `tau`, so it estimates the (1 − τ)-quantile, the reverse of the
    standard pinball loss. To specify the quantile directly, use `log_quantile`."""
    return r.by_side(over=tau, under=1 - tau) * absolute_log(r)


@register_built_in(
    entries.QUANTILE_ESTIMATOR,
    _LINEAR_TAILS,
    formula="max((1 − q) z, −q z)",
    source="The quantile loss of Koenker and Bassett (1978), on log r",
    symmetric=lambda q: q == 0.5,
)
def log_quantile(r: Ratio, q: Fraction) -> Array:
    """Estimates the q-quantile. It is `log_pinball` with τ = 1 − q."""
    return r.by_side(over=1 - q, under=q) * absolute_log(r)


@register_built_in(
    entries.MEAN_ESTIMATOR,
    formula="2 (z + 1/r − 1)",
    source="The unit deviance of the gamma distribution",
    convex_in_log=True,
)
def gamma_deviance(r: Ratio) -> Array:
    """The ratio loss whose optimal predictions sum to the targets' total."""
    return 2 * p.compute_expm1_minus_x(-r.log)


@register_built_in(
    _HUBER_LIKE,
    formula="log((1 + r)²/(4r))",
    source="The logistic distance loss, on log r",
    estimates="a robust centre of log y",
)
def logistic_log(r: Ratio) -> Array:
    """The negative log-likelihood of log-logistic noise."""
    return 2 * p.log_cosh(r.log / 2)


@register_built_in(
    formula="rᵃ − a z − 1",
    source="Varian's LINEX loss (1975), on log r",
    defaults={"a": 1},
    requires={"a ≠ 0": lambda a: a != 0},
    estimates="the power mean of order −a",
    differentiable=True,
    convex_in_ratio=lambda a: a >= 1,
    convex_in_log=True,
)
def linex_log(r: Ratio, a: Array | float) -> Array:
    """Exponential on one side and linear on the other. A positive `a` penalises overestimates."""
    # In terms of r, the linear term adds no rounding error to the second derivative.
    is_linear = (a == 1) & (r.log > 1)
    return jnp.where(is_linear, r.minus_one - r.log, p.compute_expm1_minus_x(a * r.log))


def _compute_barron_terms(x: Array, shape: Array) -> tuple[Array, Array]:
    """Returns m = |shape − 2|, or 1 at shape 2, and log(1 + x²/m)."""
    m = jnp.where(shape == 2, 1, jnp.abs(shape - 2))
    return m, p.log1p(x * x / m)


@p.define_derivative(
    lambda x, shape: x * p.exp((shape / 2 - 1) * _compute_barron_terms(x, shape)[1])
)
def _compute_barron(x: Array, shape: Array) -> Array:
    m, log_term = _compute_barron_terms(x, shape)
    general = m / jnp.where(shape == 0, 1, shape) * p.expm1(shape * log_term / 2)
    # The first-order term in `shape` is needed for the derivative with respect to it.
    cauchy = m / 2 * log_term * (1 + shape * log_term / 4)
    return jnp.where(shape == 2, x * x / 2, jnp.where(shape == 0, cauchy, general))


@register_built_in(
    formula="(m/s) ((x²/m + 1)^(s/2) − 1), with x = z/scale, s = shape and m = |s − 2|",
    source="Barron, A General and Adaptive Robust Loss Function (2019), on log r",
    defaults={"shape": 1, "scale": 1},
    estimates="a centre of log y, more robust as the shape falls",
    differentiable=True,
    symmetric=True,
    bounded=lambda shape: shape < 0,
    convex_in_log=lambda shape: shape >= 1,
    lipschitz_in_log=lambda shape: shape <= 1,
)
def barron_log(r: Ratio, shape: Array, scale: Positive) -> Array:
    """Ranges from least squares (`shape` 2) through Cauchy (0) to bounded losses (below 0)."""
    return _compute_barron(r.log / scale, shape)
