"""Bounded losses, whose gradient is small or 0 for an extreme outlier."""

import jax.numpy as jnp
from jax import Array

from ratioflax_registry import primitives as p
from ratioflax_registry.entries import register_loss_from_paper, two_sided
from ratioflax_registry.entries.logarithmic import log_cosh_log
from ratioflax_registry.hyperparameters import AboveOne, NonNegative, Positive
from ratioflax_registry.lookup import Declarations
from ratioflax_registry.ratio import Ratio
from ratioflax_registry.transforms import insensitive

_ROBUST = Declarations(
    estimates="the centre of the bulk of the data",
    symmetric=True,
    bounded=True,
    lipschitz_in_log=True,
)


@register_loss_from_paper(
    _ROBUST,
    formula="max(0, max(c, 1/c) − 1 − ε), with c = clip(r, 1/α, α)",
    defaults={"alpha": 3, "epsilon": 0},
    requires={"epsilon < alpha − 1": lambda alpha, epsilon: epsilon < alpha - 1},
    lipschitz_in_ratio=True,
)
def robust_max(r: Ratio, alpha: AboveOne, epsilon: NonNegative) -> Array:
    """`insensitive_max`, constant beyond a factor of `alpha`."""
    return insensitive(r.clip(alpha), two_sided.max_relative, epsilon)


@register_loss_from_paper(
    _ROBUST,
    formula="max(0, c + 1/c − 2 − ε), with c = clip(r, 1/α, α)",
    provenance="stated",
    defaults={"alpha": 3, "epsilon": 0},
    requires={
        "epsilon < alpha + 1/alpha − 2": lambda alpha, epsilon: epsilon * alpha < (alpha - 1) ** 2
    },
    lipschitz_in_ratio=True,
)
def robust_lpre(r: Ratio, alpha: AboveOne, epsilon: NonNegative) -> Array:
    """`insensitive_lpre`, constant beyond a factor of `alpha`."""
    return insensitive(r.clip(alpha), two_sided.lpre, epsilon)


@register_loss_from_paper(
    _ROBUST,
    formula="(1 − 1/(1 + b log cosh z))/λ",
    defaults={"lam": 1, "b": 1},
    differentiable=True,
)
def flat_log_cosh_log(r: Ratio, lam: Positive, b: Positive) -> Array:
    """`log_cosh_log`, flattened smoothly towards 1/`lam` by the method of Fu et al. (2024)."""
    return p.saturate_at_one(b * log_cosh_log(r)) / lam


@register_loss_from_paper(
    _ROBUST,
    formula="ρ(|r − 1/r|), with knots k − 1/k for k = α, β, γ",
    defaults={"alpha": 2, "beta": 3, "gamma": 5},
    requires={"alpha < beta < gamma": lambda alpha, beta, gamma: (alpha < beta) & (beta < gamma)},
    differentiable=True,
    lipschitz_in_ratio=True,
)
def hampel_lare(r: Ratio, alpha: AboveOne, beta: AboveOne, gamma: AboveOne) -> Array:
    """Quadratic within a factor of `alpha`, linear up to `beta`, and constant from `gamma`."""
    x, last_knot = two_sided.subtract_inverse(r), two_sided.transform_knot(gamma)
    # Without this, forward mode computes 0 · ∞ where the ratio overflows.
    x = jnp.where(jnp.abs(x) > last_knot, last_knot, x)
    return p.hampel(x, two_sided.transform_knot(alpha), two_sided.transform_knot(beta), last_knot)


@register_loss_from_paper(
    _ROBUST,
    formula="ρ(|r − 1/r|), with knots k − 1/k for k = α, α, β",
    defaults={"alpha": 2, "beta": 5},
    requires={"alpha < beta": lambda alpha, beta: alpha < beta},
    differentiable=True,
    lipschitz_in_ratio=True,
)
def redescending_lare(r: Ratio, alpha: AboveOne, beta: AboveOne) -> Array:
    """`hampel_lare` with no linear segment."""
    return hampel_lare(r, alpha, alpha, beta)
