"""Optax-style transforms from `Loss` to `Loss`, and builders of new losses.

A transform preserves the link, offset and `output_scale` of the loss that it wraps, and declares
only the properties that it is guaranteed to preserve. Its numeric arguments may be scalars, arrays
that broadcast to the predictions, traced values or schedules. It raises `ConfigError` for an
argument outside its range, and when it is applied to a loss that it doesn't support.

Examples:
    >>> T = rf.transforms
    >>> loss = T.chain(T.insensitive(0.1), T.flatten(lam=1, b=1))(rf.get_loss("lpre"))
    >>> loss.properties.bounded, loss.properties.convex_in_log
    (True, False)
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from jax import Array

from ratioflax.errors import ConfigError
from ratioflax.loss import Loss, LossLike, get_loss
from ratioflax.loss.config import UNREGISTERED_NAME
from ratioflax.loss.curve import combine_curves, make_curve, wrap_curve
from ratioflax.utils.arrays import Values
from ratioflax_registry.lookup import make_entry
from ratioflax_registry.primitives import absolute
from ratioflax_registry.ratio import Ratio
from ratioflax_registry.transforms import TRANSFORMS, WEIGHTED_TERM

__all__ = [
    "Transform",
    "asymmetric",
    "chain",
    "clip",
    "combine",
    "flatten",
    "general_relative",
    "insensitive",
    "invert",
    "on_log_ratio",
    "scale",
    "symmetrize",
]

type Transform = Callable[[LossLike], Loss]
"""A function from a loss, or anything that `get_loss` takes, to a `Loss`."""


def _make_transform(name: str, **hyperparameters: Values) -> Transform:
    rule = TRANSFORMS[name]
    values = make_curve(rule, hyperparameters).values

    def apply_transform(loss: LossLike) -> Loss:
        loss = get_loss(loss)
        return replace(loss, curve=wrap_curve(rule, values, loss.curve))

    return apply_transform


def chain(*transforms: Transform) -> Transform:
    """Composes transforms.

    Args:
        *transforms: Functions from a loss to a loss, such as `clip(3)`.

    Returns:
        A transform that applies `transforms` from left to right.

    Examples:
        >>> T = rf.transforms
        >>> T.chain(T.scale(4), T.insensitive(1))("mape")(2.0, 1.0)
        Array(3., dtype=float32)
    """
    return lambda loss: functools.reduce(lambda inner, f: f(inner), transforms, get_loss(loss))


def scale(factor: Values) -> Transform:
    """Scales a loss, which changes the gradient's magnitude but not what the loss estimates.

    Args:
        factor: A positive number.

    Returns:
        A transform from ℓ to factor · ℓ.

    Examples:
        >>> rf.transforms.scale(100)("mape")(3.0, 2.0)
        Array(50., dtype=float32)
    """
    return _make_transform("scale", factor=factor)


def clip(alpha: Values) -> Transform:
    """Clips the ratio of an element-wise ratio loss, so that a far outlier has no gradient.

    Args:
        alpha: The factor, above 1, beyond which the loss is constant.

    Returns:
        A transform from ℓ to ℓ(clip(r, 1/α, α)).

    Examples:
        >>> print(f"{rf.transforms.clip(3)('mape')(100.0, 1.0):.2f}")
        2.00
    """
    return _make_transform("clip", alpha=alpha)


def insensitive(epsilon: Values) -> Transform:
    """Ignores small losses, so that sufficiently accurate predictions have no gradient.

    Args:
        epsilon: The tolerance, in the unit of the loss. It is not a percentage.

    Returns:
        A transform from ℓ to max(0, ℓ − ε).

    Examples:
        >>> rf.transforms.insensitive(0.5)("mape")([1.25, 2.0], 1.0)
        Array([0. , 0.5], dtype=float32)
    """
    return _make_transform("insensitive", epsilon=epsilon)


def flatten(lam: Values = 1.0, b: Values = 1.0) -> Transform:
    """Bounds a loss smoothly by 1/λ (Fu et al., 2024), so that the gradient of outliers vanishes.

    Args:
        lam: The reciprocal of the upper bound.
        b: The reciprocal of the loss at which half of the upper bound is reached.

    Returns:
        A transform from ℓ to (1 − 1/(1 + b ℓ))/λ.

    Examples:
        >>> rf.transforms.flatten()("mape")(2.0, 1.0)
        Array(0.5, dtype=float32)
    """
    return _make_transform("flatten", lam=lam, b=b)


def asymmetric(tau: Values) -> Transform:
    """Weights the overestimates and underestimates of an element-wise loss differently.

    Args:
        tau: Between 0 and 1. Above 0.5, the predictions decrease.

    Returns:
        A transform from ℓ to τ ℓ for overestimates, and (1 − τ) ℓ otherwise.

    Examples:
        >>> rf.transforms.asymmetric(0.75)("absolute_error")([3.0, 1.0], 2.0)
        Array([0.75, 0.25], dtype=float32)
    """
    return _make_transform("asymmetric", tau=tau)


def invert() -> Transform:
    """Swaps the costs of overestimates and underestimates in an element-wise ratio loss.

    Returns:
        A transform from ℓ to ℓ(1/r).

    Examples:
        >>> rf.transforms.invert()("mape")(2.0, 1.0)
        Array(0.5, dtype=float32)
    """
    return _make_transform("invert")


def symmetrize() -> Transform:
    """Makes an element-wise ratio loss equal at r and 1/r.

    Returns:
        A transform from ℓ to (ℓ(r) + ℓ(1/r))/2.

    Examples:
        >>> rf.transforms.symmetrize()("mape")([2.0, 0.5], 1.0)
        Array([0.75, 0.75], dtype=float32)
    """
    return _make_transform("symmetrize")


def combine(terms: Iterable[tuple[Values, LossLike]]) -> Loss:
    """Builds a weighted sum of losses.

    Args:
        terms: Pairs of a weight and a loss. The losses are all element-wise, or all per-sample.

    Returns:
        The sum, as one loss.

    Raises:
        ConfigError: If `terms` is empty, mixes element-wise and per-sample losses, or its losses
            differ in `link`, `offset`, `output_scale` or `axes`.

    Examples:
        >>> rf.transforms.combine([(1, "lpre"), (0.5, "mape")])(2.0, 1.0)
        Array(1., dtype=float32)
    """
    pairs = [(weight, get_loss(loss)) for weight, loss in terms]
    if not pairs:
        raise ConfigError("combine needs at least one (weight, loss) pair.")
    first = pairs[0][1]
    for _, loss in pairs[1:]:
        if replace(loss, curve=first.curve) != first:
            raise ConfigError(
                "combine needs the same link, offset, output_scale and axes, but got "
                f"{first} and {loss}."
            )
    curves = [make_curve(WEIGHTED_TERM, {"weight": weight}, loss.curve) for weight, loss in pairs]
    return replace(first, curve=combine_curves(curves, {}))


def on_log_ratio(
    distance: str | Mapping[str, object] | Loss | Callable[[Array], Array], **options: object
) -> Loss:
    """Builds a ratio loss that applies a distance loss to log r instead of the error.

    Args:
        distance: A loss such as `"huber"`, or a function of the error such as `optax.log_cosh`.
        **options: As for `get_loss`.

    Returns:
        The loss distance(log r).

    Raises:
        ConfigError: If `distance` is a loss, but not an element-wise distance loss.

    Examples:
        >>> print(f"{rf.transforms.on_log_ratio('squared_error')(jnp.exp(2.0), 1.0):.2f}")
        4.00
    """
    if callable(distance) and not isinstance(distance, Loss):
        return _make_unregistered_loss(lambda r: distance(r.log), options)
    return _make_transform("on_log_ratio")(get_loss(distance, **options))


def general_relative(g: Callable[[Array, Array], Array], **options: object) -> Loss:
    """Builds a general relative error loss.

    Args:
        g: An element-wise function of the errors relative to the target and to the prediction,
            both of the predictions' shape.
        **options: As for `get_loss`.

    Returns:
        The loss g(|1 − r|, |1 − 1/r|).

    Examples:
        >>> rf.transforms.general_relative(jnp.maximum)(1.0, 4.0)
        Array(3., dtype=float32)
    """
    return _make_unregistered_loss(
        lambda r: g(absolute(r.minus_one), absolute(r.inverse_minus_one)), options
    )


def _make_unregistered_loss(function: Callable[[Ratio], Array], options: dict[str, object]) -> Loss:
    return get_loss({"name": make_entry(UNREGISTERED_NAME, function)}, **options)
