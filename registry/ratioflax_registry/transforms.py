"""The effect of each transform on a loss function, its properties and its domain.

A function's name is the transform's name in a config. Entries that are a transform of another
entry call these functions too.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ratioflax_registry import hyperparameters
from ratioflax_registry.entry import Rule
from ratioflax_registry.errors import ConfigError
from ratioflax_registry.hyperparameters import AboveOne, Fraction, NonNegative, Positive, Range
from ratioflax_registry.primitives import saturate_at_one
from ratioflax_registry.properties import BOOLEAN_PROPERTY_NAMES, Domain, Properties, Sign
from ratioflax_registry.ratio import Ratio

type LossFunction = Callable[[Ratio], Array]

TRANSFORMS: dict[str, Rule] = {}
"""The transforms by name."""


def _register_transform[F: Callable[..., Array]](
    properties: Callable[..., Properties] = lambda base, **_: base,
    domain: Callable[..., Domain] = lambda base, **_: base,
    degree: float | None = 1,
    **defaults: float,
) -> Callable[[F], F]:
    """Returns a decorator that registers a function of `(ratio, loss_fn, **hyperparameters)`."""

    def register_function(function: F) -> F:
        name = function.__name__
        specs = hyperparameters.get_declared_hyperparameters(function, defaults, operand_count=2)
        TRANSFORMS[name] = Rule(name, function, specs, properties, domain, degree)
        return function

    return register_function


def _derive_properties(base: Properties, **overrides: bool) -> Properties:
    """Returns `base` with `overrides`, for a transform that may change the estimated statistic."""
    return replace(base, estimates=Properties.estimates, estimates_mean=False, **overrides)


def _derive_bounded_properties(base: Properties, **_: float) -> Properties:
    return _derive_properties(base, convex_in_ratio=False, convex_in_log=False, bounded=True)


def _require_elementwise(name: str, base: Properties) -> None:
    if base.per_sample:
        raise ConfigError(
            f"{name} requires an element-wise loss. A per-sample loss supports only scale, "
            "insensitive, flatten and combine."
        )


def _require_ratio_loss(name: str, base: Properties) -> None:
    _require_elementwise(name, base)
    if not base.ratio_based:
        raise ConfigError(
            f"{name} requires a ratio loss. Apply on_log_ratio to a distance loss first."
        )


@_register_transform()
def scale(r: Ratio, loss_fn: LossFunction, factor: Positive) -> Array:
    """Returns factor · ℓ."""
    return factor * loss_fn(r)


def _derive_clip_properties(base: Properties, **_: float) -> Properties:
    _require_ratio_loss("clip", base)
    # Each of these implies a bounded derivative on a closed interval.
    is_smooth_or_convex = base.differentiable or base.convex_in_ratio or base.convex_in_log
    is_lipschitz = is_smooth_or_convex or base.lipschitz_in_ratio or base.lipschitz_in_log
    bounded = _derive_bounded_properties(replace(base, differentiable=False))
    return replace(bounded, lipschitz_in_ratio=is_lipschitz, lipschitz_in_log=is_lipschitz)


@_register_transform(_derive_clip_properties, lambda base, **_: base._replace(target=Sign.POSITIVE))
def clip(r: Ratio, loss_fn: LossFunction, alpha: AboveOne) -> Array:
    """Returns ℓ(clip(r, 1/α, α))."""
    return loss_fn(r.clip(alpha))


def _derive_insensitive_properties(base: Properties, epsilon: float) -> Properties:
    return base if np.all(epsilon == 0) else _derive_properties(base, differentiable=False)


@_register_transform(_derive_insensitive_properties)
def insensitive(
    r: Ratio, loss_fn: LossFunction, epsilon: Annotated[Array, Range(ge=0, dimensional=True)]
) -> Array:
    """Returns max(0, ℓ − ε)."""
    value = loss_fn(r)
    return jnp.where(value < epsilon, 0, value - epsilon)


@_register_transform(_derive_bounded_properties, degree=None, lam=1, b=1)
def flatten(r: Ratio, loss_fn: LossFunction, lam: Positive, b: Positive) -> Array:
    """Returns (1 − 1/(1 + b ℓ))/λ."""
    is_infinite = jnp.isinf(lax.stop_gradient(loss_fn(r)))  # There the gradient would be 0 · ∞.
    one = jnp.ones((), r.log.dtype)
    value = loss_fn(r.replace_where(is_infinite, Ratio.of(one, one)))
    return jnp.where(is_infinite, 1, saturate_at_one(b * value)) / lam


def _derive_asymmetric_properties(base: Properties, tau: float) -> Properties:
    _require_elementwise("asymmetric", base)
    return base if np.all(tau == 0.5) else _derive_properties(base, symmetric=False, even=False)


@_register_transform(_derive_asymmetric_properties)
def asymmetric(r: Ratio, loss_fn: LossFunction, tau: Fraction) -> Array:
    """Returns τ ℓ for overestimates, and (1 − τ) ℓ otherwise."""
    return r.by_side(over=tau, under=1 - tau) * loss_fn(r)


def _derive_inverse_properties(name: str, base: Properties, symmetric: bool) -> Properties:
    """Returns the properties after the transform `name`, which evaluates the loss at 1/r."""
    _require_ratio_loss(name, base)
    derived = _derive_properties(base, convex_in_ratio=False, lipschitz_in_ratio=False)
    return base if base.symmetric else replace(derived, symmetric=symmetric)


@_register_transform(
    lambda base: _derive_inverse_properties("invert", base, symmetric=False), lambda base: Domain()
)
def invert(r: Ratio, loss_fn: LossFunction) -> Array:
    """Returns ℓ(1/r)."""
    return loss_fn(r.inverse)


@_register_transform(
    lambda base: _derive_inverse_properties("symmetrize", base, symmetric=True), lambda _: Domain()
)
def symmetrize(r: Ratio, loss_fn: LossFunction) -> Array:
    """Returns (ℓ(r) + ℓ(1/r))/2."""
    return (loss_fn(r) + loss_fn(r.inverse)) / 2


def _derive_log_ratio_properties(base: Properties) -> Properties:
    _require_elementwise("on_log_ratio", base)
    if base.ratio_based:
        raise ConfigError("on_log_ratio requires a distance loss, such as huber, not a ratio loss.")
    return Properties(
        differentiable=base.differentiable,
        symmetric=base.even,
        bounded=base.bounded,
        convex_in_log=base.convex_in_ratio,
        lipschitz_in_log=base.lipschitz_in_ratio,
    )


def _derive_log_ratio_domain(base: Domain) -> Domain:
    if not isinstance(base.prediction, int) or base.prediction != Sign.ANY:
        raise ConfigError("on_log_ratio requires a function of the error only, not a deviance.")
    return Domain()


@_register_transform(_derive_log_ratio_properties, _derive_log_ratio_domain, degree=0)
def on_log_ratio(r: Ratio, loss_fn: LossFunction) -> Array:
    """Returns a distance loss, with log r as the error."""
    return loss_fn(r._replace(error=r.log, prediction=r.log, target=jnp.zeros_like(r.log)))


def _apply_weight(r: Ratio, loss_fn: LossFunction, weight: NonNegative) -> Array:
    return weight * loss_fn(r)


_WEIGHT = hyperparameters.get_declared_hyperparameters(_apply_weight, {}, operand_count=2)
WEIGHTED_TERM = replace(
    TRANSFORMS["scale"], name="term", function=_apply_weight, hyperparameters=_WEIGHT
)
"""One term of a sum. Unlike the factor of `scale`, its weight may be 0."""


def _combine_properties(*terms: Properties) -> Properties:
    if len({term.per_sample for term in terms}) > 1:
        raise ConfigError(
            "combine can't add a per-sample loss to an element-wise one. Make each a term of an "
            "Objective."
        )
    flags = {name: all(getattr(term, name) for term in terms) for name in BOOLEAN_PROPERTY_NAMES}
    return _derive_properties(Properties(**flags, estimates=Properties.estimates))


def _select_stricter_sign(a: int | Array, b: int | Array) -> int | Array:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else jnp.maximum(a, b)


def _intersect_domains(*domains: Domain) -> Domain:
    signs_by_field = zip(*domains, strict=True)
    return Domain(*(functools.reduce(_select_stricter_sign, signs) for signs in signs_by_field))


COMBINE = Rule(
    name="combine",
    function=lambda r, *terms: functools.reduce(jnp.add, [term(r) for term in terms]),
    hyperparameters={},
    properties=_combine_properties,
    domain=_intersect_domains,
    degree=1,
)
"""The sum of `WEIGHTED_TERM` terms."""
