"""Four distance losses with the signatures and defaults of `braintools.metric`.

They accept Quantities, and return the predictions' unit raised to the loss's degree. The error e
is prediction − target.
"""

import functools

import jax.numpy as jnp
from jax import Array

from ratioflax.loss import Loss, get_loss
from ratioflax.loss.reduction import Axis, Reduction
from ratioflax.utils.arrays import Values
from ratioflax.utils.units import attach_unit, split_unit

__all__ = ["absolute_error", "huber_loss", "log_cosh", "squared_error"]

type Targets = Values | None
"""The targets, or `None` for zeros."""

_get_cached_loss = functools.lru_cache(maxsize=64, typed=True)(get_loss)


def _apply_loss(
    loss: Loss, predictions: Values, targets: Targets, axis: Axis, reduction: Reduction
) -> Array:
    mantissa, unit = split_unit(predictions)
    if hasattr(mantissa, "dtype") and not jnp.issubdtype(mantissa.dtype, jnp.floating):
        import chex

        chex.assert_type(mantissa, float, custom_message="predictions must be floating-point.")
    targets = attach_unit(0.0, unit) if targets is None else targets
    return loss(predictions, targets, reduction=reduction, axis=axis)


def huber_loss(
    predictions: Values,
    targets: Targets = None,
    delta: Values = 1.0,
    axis: Axis = None,
    reduction: Reduction = "none",
) -> Array:
    """Computes e²/2 for |e| ≤ δ, and δ(|e| − δ/2) beyond, which bounds an outlier's gradient.

    Args:
        predictions: A floating-point array or Quantity, of any shape `[...]`.
        targets: The targets, broadcastable to `[...]`. Zeros by default.
        delta: The error δ at which the loss turns linear, in the errors' dimension.
        axis: The axes to reduce, or `None` for all.
        reduction: `"none"`, `"mean"` or `"sum"`.

    Returns:
        The loss, of shape `[...]` before the reduction.

    Raises:
        AssertionError: If `predictions` has a dtype that isn't floating-point.
        ShapeError: If `targets` doesn't broadcast to `[...]`.

    Examples:
        >>> rf.losses.huber_loss(jnp.array([0.5, 2.0]))
        Array([0.125, 1.5  ], dtype=float32)
    """
    make_loss = _get_cached_loss if isinstance(delta, float) else get_loss
    return _apply_loss(make_loss("huber", delta=delta), predictions, targets, axis, reduction)


def absolute_error(
    predictions: Values, targets: Targets = None, axis: Axis = None, reduction: Reduction = "mean"
) -> Array:
    """Computes |e|, which estimates the median. Unlike the other three, it averages by default.

    Args:
        predictions: A floating-point array or Quantity, of any shape `[...]`.
        targets: The targets, broadcastable to `[...]`. Zeros by default.
        axis: The axes to reduce, or `None` for all.
        reduction: `"none"`, `"mean"` or `"sum"`.

    Returns:
        The loss, of shape `[...]` before the reduction.

    Raises:
        AssertionError: If `predictions` has a dtype that isn't floating-point.
        ShapeError: If `targets` doesn't broadcast to `[...]`.

    Examples:
        >>> rf.losses.absolute_error(jnp.array([0.5, -2.0]))
        Array(1.25, dtype=float32)
    """
    return _apply_loss(_get_cached_loss("absolute_error"), predictions, targets, axis, reduction)


def squared_error(
    predictions: Values, targets: Targets = None, axis: Axis = None, reduction: Reduction = "none"
) -> Array:
    """Computes e², with no factor of 1/2, which estimates the mean.

    Args:
        predictions: A floating-point array or Quantity, of any shape `[...]`.
        targets: The targets, broadcastable to `[...]`. Zeros by default.
        axis: The axes to reduce, or `None` for all.
        reduction: `"none"`, `"mean"` or `"sum"`.

    Returns:
        The loss, of shape `[...]` before the reduction.

    Raises:
        AssertionError: If `predictions` has a dtype that isn't floating-point.
        ShapeError: If `targets` doesn't broadcast to `[...]`.

    Examples:
        >>> rf.losses.squared_error(jnp.array([0.5, -2.0]))
        Array([0.25, 4.  ], dtype=float32)
    """
    return _apply_loss(_get_cached_loss("squared_error"), predictions, targets, axis, reduction)


def log_cosh(
    predictions: Values, targets: Targets = None, axis: Axis = None, reduction: Reduction = "none"
) -> Array:
    """Computes log cosh e, a smooth Huber loss for dimensionless e, numerically stable near 0.

    Args:
        predictions: A floating-point array or Quantity, of any shape `[...]`.
        targets: The targets, broadcastable to `[...]`. Zeros by default.
        axis: The axes to reduce, or `None` for all.
        reduction: `"none"`, `"mean"` or `"sum"`.

    Returns:
        The loss, of shape `[...]` before the reduction.

    Raises:
        AssertionError: If `predictions` has a dtype that isn't floating-point.
        ShapeError: If `targets` doesn't broadcast to `[...]`.

    Examples:
        >>> print(f"{rf.losses.log_cosh(1.0):.4f}")
        0.4338
    """
    return _apply_loss(_get_cached_loss("log_cosh"), predictions, targets, axis, reduction)
