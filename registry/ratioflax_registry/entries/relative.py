"""Losses of the relative error r − 1, and of the inverse relative error 1/r − 1."""

import math

import jax.numpy as jnp
from jax import Array, lax

from ratioflax_registry import primitives as p
from ratioflax_registry.entries import MEAN_ESTIMATOR, register_built_in, register_loss_from_paper
from ratioflax_registry.hyperparameters import AboveOne
from ratioflax_registry.lookup import Declarations, register_alias
from ratioflax_registry.properties import Domain, Sign
from ratioflax_registry.ratio import Ratio

_CONVEX = Declarations(domain=Domain(prediction=Sign.ANY), convex_in_ratio=True)
_HUBER_LIKE = _CONVEX | Declarations(differentiable=True, lipschitz_in_ratio=True)
_BOUNDED = Declarations(bounded=True, lipschitz_in_ratio=True, lipschitz_in_log=True)


@register_loss_from_paper(
    _CONVEX,
    formula="|r − 1|",
    estimates="the median weighted by 1/y, which is low",
    lipschitz_in_ratio=True,
)
def absolute_relative(r: Ratio) -> Array:
    """The error as a fraction of the target. It is at most 1 for an underestimate."""
    return p.absolute(r.minus_one)


register_alias("mape", "absolute_relative", "`absolute_relative`: a fraction, not a percentage.")


@register_loss_from_paper(
    _CONVEX, formula="(r − 1)²", estimates="E[1/y]/E[1/y²], which is low", differentiable=True
)
def squared_relative(r: Ratio) -> Array:
    """Least squares, with each example weighted by 1/y²."""
    return r.minus_one**2


@register_loss_from_paper(
    _HUBER_LIKE,
    formula="k (r − 1 − k/2), with k = clip(r, 1/α, α) − 1",
    defaults={"alpha": 3},
    estimates="a low centre",
)
def huber_relative(r: Ratio, alpha: AboveOne) -> Array:
    """Quadratic in r within a factor of `alpha`, and linear beyond."""
    return p.huber(r.minus_one, r.by_side(over=alpha - 1, under=(alpha - 1) / alpha))


@register_loss_from_paper(_HUBER_LIKE, formula="log cosh(r − 1)", estimates="a low centre")
def log_cosh_relative(r: Ratio) -> Array:
    """A smooth MAPE."""
    return p.log_cosh(r.minus_one)


@register_loss_from_paper(
    formula="|1/r − 1|", provenance="stated", estimates="the median weighted by y, which is high"
)
def inverse_absolute_relative(r: Ratio) -> Array:
    """The error as a fraction of the prediction. It is at most 1 for an overestimate."""
    return absolute_relative(r.inverse)


@register_loss_from_paper(
    formula="(1/r − 1)²", estimates="E[y²]/E[y], which is high", differentiable=True
)
def inverse_squared_relative(r: Ratio) -> Array:
    """The squared error as a fraction of the prediction."""
    return squared_relative(r.inverse)


@register_loss_from_paper(
    formula="k (1/r − 1 − k/2), with k = clip(1/r, 1/α, α) − 1",
    defaults={"alpha": 3},
    estimates="a high centre",
    differentiable=True,
)
def huber_inverse_relative(r: Ratio, alpha: AboveOne) -> Array:
    """`huber_relative` at 1/r, which penalises underestimates."""
    return huber_relative(r.inverse, alpha)


@register_built_in(
    MEAN_ESTIMATOR,
    formula="e²/(stop_gradient(p) + offset)²",
    source="Noise2Noise (Lehtinen et al. 2018) and RawNeRF (Mildenhall et al. 2022)",
    domain=Domain(target=Sign.ANY),
    detached=True,
)
def detached_squared_relative(r: Ratio) -> Array:
    """For noisy targets of any sign. The denominator has no gradient, so training converges to the
    mean, which is not the minimiser of the loss."""
    return (r.error / lax.stop_gradient(r.prediction)) ** 2


def _handle_zero_targets(r: Ratio, limit: float, values: Array) -> Array:
    """Returns `values`, but for a zero target `limit`, or 0 if the prediction is zero too."""
    return jnp.where(r.target == 0, jnp.where(r.prediction == 0, 0, limit), values)


@register_built_in(
    _BOUNDED,
    formula="2 |r − 1|/(r + 1)",
    source="The symmetric MAPE of forecasting competitions",
    domain=Domain(Sign.NON_NEGATIVE, Sign.NON_NEGATIVE),
    estimates="a robust centre of log y",
    symmetric=True,
)
def smape(r: Ratio) -> Array:
    """A fraction from 0 to 2. It is 2 if either prediction or target is zero, and 0 if both are."""
    return _handle_zero_targets(r, 2, 2 * p.absolute(p.saturate_at_one(r.minus_one / 2)))


@register_built_in(
    _BOUNDED,
    formula="arctan |r − 1|",
    source="Kim and Kim (2016)",
    domain=Domain(Sign.ANY, Sign.NON_NEGATIVE),
    estimates="a low, robust centre",
)
def maape(r: Ratio) -> Array:
    """A bounded MAPE. For a zero target it is π/2, or 0 if the prediction is zero too."""
    return _handle_zero_targets(r, math.pi / 2, jnp.arctan(absolute_relative(r)))
