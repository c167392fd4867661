"""Losses of both r − 1 and 1/r − 1, which penalise large errors in either direction."""

import jax.numpy as jnp
from jax import Array

from ratioflax_registry import primitives as p
from ratioflax_registry.entries import register_loss_from_paper
from ratioflax_registry.hyperparameters import AboveOne, Fraction, NonNegative
from ratioflax_registry.lookup import Declarations
from ratioflax_registry.ratio import Ratio
from ratioflax_registry.transforms import insensitive

_NONROBUST_CENTER = "a centre of log y that outliers move"

# Declarations that `lare` and `lpre` share with similar losses, and those of losses with a `tau`.
_LARE_LIKE = Declarations(estimates=_NONROBUST_CENTER, symmetric=True, convex_in_log=True)
_LPRE_LIKE = Declarations(
    differentiable=True, symmetric=True, convex_in_ratio=True, convex_in_log=True
)
_WEIGHTED = Declarations(
    defaults={"tau": 0.5},
    estimates="a centre that falls as τ rises",
    symmetric=lambda tau: tau == 0.5,
    convex_in_log=True,
)


def subtract_inverse(r: Ratio) -> Array:
    """Returns r − 1/r. The result is signed, so that functions of it are smooth at r = 1."""
    return r.minus_one - r.inverse_minus_one


def transform_knot(knot: Array) -> Array:
    """Returns knot − 1/knot, the value of `subtract_inverse` at r = `knot`."""
    return subtract_inverse(Ratio.of(knot, jnp.ones_like(knot)))


@register_loss_from_paper(_LARE_LIKE, formula="max(r, 1/r) − 1", convex_in_ratio=True)
def max_relative(r: Ratio) -> Array:
    """The Q-error minus 1."""
    return p.absolute(jnp.where(r.over, r.minus_one, r.inverse_minus_one))


@register_loss_from_paper(_LARE_LIKE, formula="|r − 1/r|", provenance="stated")
def lare(r: Ratio) -> Array:
    """The least absolute relative error: |1 − r| + |1 − 1/r|."""
    return p.absolute(subtract_inverse(r))


@register_loss_from_paper(_LPRE_LIKE, formula="(r − 1/r)²", estimates="(E[y²]/E[1/y²])^(1/4)")
def smooth_lare(r: Ratio) -> Array:
    """The square of `lare`."""
    return subtract_inverse(r) ** 2


@register_loss_from_paper(
    _LARE_LIKE, formula="H(r − 1/r; α − 1/α)", defaults={"alpha": 3}, differentiable=True
)
def huber_lare(r: Ratio, alpha: AboveOne) -> Array:
    """Like `smooth_lare` within a factor of `alpha`, and like `lare` beyond."""
    return p.huber(subtract_inverse(r), transform_knot(alpha))


@register_loss_from_paper(
    _LPRE_LIKE, formula="r + 1/r − 2", provenance="stated", estimates="√(E[y]/E[1/y])"
)
def lpre(r: Ratio) -> Array:
    """The least product relative error: |1 − r| · |1 − 1/r|."""
    # The sum is unstable near r = 1, and the product's second derivative is unstable far from it.
    is_far = (r.minus_one > 1) | (r.inverse_minus_one > 1)
    return jnp.where(is_far, r.minus_one + r.inverse_minus_one, -r.minus_one * r.inverse_minus_one)


@register_loss_from_paper(_LPRE_LIKE, formula="cosh z − 1", estimates="√(E[y]/E[1/y])")
def cosh_log(r: Ratio) -> Array:
    """Half of `lpre`."""
    return lpre(r) / 2


@register_loss_from_paper(_LPRE_LIKE, formula="(1 − r)² + (1 − 1/r)²", estimates=_NONROBUST_CENTER)
def gre_squared(r: Ratio) -> Array:
    """The general relative error with the sum of squares."""
    return r.minus_one**2 + r.inverse_minus_one**2


@register_loss_from_paper(_LARE_LIKE, formula="√((1 − r)² + (1 − 1/r)²)")
def gre_norm(r: Ratio) -> Array:
    """The general relative error with the Euclidean norm."""
    max_error = max_relative(r)
    return max_error * jnp.sqrt(1 + (1 / (1 + max_error)) ** 2)


@register_loss_from_paper(
    formula="|1 − r| + exp|1 − 1/r| − 1", estimates="a high centre", convex_in_log=True
)
def gre_exp(r: Ratio) -> Array:
    """Penalises underestimates exponentially. It overflows float32 below r = 1/89."""
    return p.absolute(r.minus_one) + p.expm1(p.absolute(r.inverse_minus_one))


@register_loss_from_paper(
    _LARE_LIKE,
    formula="max(0, max(r, 1/r) − 1 − ε)",
    defaults={"epsilon": 0.1},
    convex_in_ratio=True,
)
def insensitive_max(r: Ratio, epsilon: NonNegative) -> Array:
    """Ignores predictions within a factor of 1 + `epsilon`."""
    return insensitive(r, max_relative, epsilon)


@register_loss_from_paper(
    _LARE_LIKE,
    formula="max(0, r + 1/r − 2 − ε)",
    defaults={"epsilon": 0.1},
    differentiable=lambda epsilon: epsilon == 0,
    convex_in_ratio=True,
)
def insensitive_lpre(r: Ratio, epsilon: NonNegative) -> Array:
    """Ignores predictions whose `lpre` is below `epsilon`."""
    return insensitive(r, lpre, epsilon)


@register_loss_from_paper(_WEIGHTED, formula="w (max(r, 1/r) − 1)", convex_in_ratio=True)
def weighted_max(r: Ratio, tau: Fraction) -> Array:
    """`max_relative`, with the weight `tau` on overestimates."""
    return r.by_side(over=tau, under=1 - tau) * max_relative(r)


@register_loss_from_paper(_WEIGHTED, formula="w |r − 1/r|")
def weighted_lare(r: Ratio, tau: Fraction) -> Array:
    """`lare`, with the weight `tau` on overestimates."""
    return r.by_side(over=tau, under=1 - tau) * lare(r)


@register_loss_from_paper(
    _WEIGHTED, formula="w (r + 1/r − 2)", differentiable=True, convex_in_ratio=True
)
def weighted_lpre(r: Ratio, tau: Fraction) -> Array:
    """`lpre`, with the weight `tau` on overestimates."""
    return r.by_side(over=tau, under=1 - tau) * lpre(r)
