"""`Ratio`, the first argument of every loss function."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ratioflax_registry import primitives as p


class Ratio(NamedTuple):
    """The element-wise ratio r = (prediction + offset)/(target + offset), in stable forms.

    Each field has the predictions' shape `[...]`. Its value and derivatives are free of
    catastrophic cancellation, and XLA eliminates the fields that a loss doesn't use. Where a target
    isn't positive, `log`, `minus_one` and `inverse_minus_one` use the denominator 1.

    Attributes:
        log: log r.
        minus_one: r − 1.
        inverse_minus_one: 1/r − 1.
        over: Whether prediction ≥ target.
        error: prediction − target, for distance losses.
        prediction: prediction + offset, for losses that accept zeros.
        target: target + offset, for losses that accept zeros.

    Examples:
        >>> r = rf.Ratio.of(jnp.array(4.0), jnp.array(2.0))
        >>> float(r.minus_one), float(r.inverse_minus_one), float(r.error)
        (1.0, -0.5, 2.0)
    """

    log: Array
    minus_one: Array
    inverse_minus_one: Array
    over: Array
    error: Array
    prediction: Array
    target: Array

    @classmethod
    def of(cls, prediction: Array, target: Array, offset: Array | None = None) -> "Ratio":
        """Creates the ratio of predictions to targets.

        Args:
            prediction: The predictions, with shape `[...]`.
            target: The targets, with the same shape and dtype.
            offset: Broadcastable to `[...]`, or `None` for 0. The error is computed before the
                offset is added, so the offset can't round it.

        Returns:
            A `Ratio` with shape `[...]`.

        Examples:
            >>> float(rf.Ratio.of(jnp.array(3.0), jnp.array(1.0), jnp.array(1.0)).minus_one)
            1.0
        """
        error = prediction - target
        if offset is not None:
            prediction, target = prediction + offset, target + offset
        denominator = jnp.where(target > 0, target, 1)
        if offset is None:
            difference = prediction - denominator
        else:
            difference = jnp.where(target > 0, error, prediction - 1)
        return cls(
            p.compute_log_ratio(prediction, denominator, None if offset is None else difference),
            p.compute_ratio_minus_one(prediction, denominator, difference),
            p.compute_ratio_minus_one(denominator, prediction, -difference),
            error >= 0,
            error,
            prediction,
            target,
        )

    @classmethod
    def of_log(cls, log: Array, scale: Array, target: Array, offset: Array | None) -> "Ratio":
        """Creates the ratio for the predictions `scale · exp(log)`, even if those overflow.

        Args:
            log: The logarithm of the unscaled predictions, with shape `[...]`.
            scale: A positive factor, broadcastable to `[...]`.
            target: The targets, with shape `[...]`.
            offset: Broadcastable to `[...]`, or `None` for 0.

        Returns:
            A `Ratio` with shape `[...]`.

        Examples:
            >>> one = jnp.array(1.0)
            >>> float(rf.Ratio.of_log(jnp.array(200.0), one, one, None).log)
            200.0
        """
        linear = cls.of(scale * p.exp(log), target, offset)
        is_positive = linear.target > 0
        denominator = jnp.where(is_positive, linear.target, 1)
        z = log - p.log(denominator / scale)
        if offset is not None:
            # z becomes logaddexp(z, z_offset), where z_offset is log r for a prediction of 0.
            safe_offset = jnp.where(offset > 0, offset, denominator)
            difference = jnp.where(is_positive, -target, safe_offset - 1)
            z_offset = p.compute_log_ratio(safe_offset, denominator, difference)
            z_max = jnp.where(z > z_offset, z, z_offset)
            z_min = jnp.where(z > z_offset, z_offset, z)
            z = jnp.where(offset > 0, z_max + p.softplus(z_min - z_max), z)
        return cls(z, p.expm1(z), p.expm1(-z), (z >= 0) | ~is_positive, *linear[4:])

    @property
    def inverse(self) -> "Ratio":
        """1/r."""
        ratio_forms = -self.log, self.inverse_minus_one, self.minus_one
        return Ratio(*ratio_forms, ~self.over, -self.error, self.target, self.prediction)

    def by_side(self, over: Array, under: Array) -> Array:
        """Selects one value for overestimates and another for underestimates.

        Args:
            over: The value where prediction ≥ target, broadcastable to `[...]`.
            under: The value elsewhere, broadcastable to `[...]`.

        Returns:
            An array with shape `[...]`.

        Examples:
            >>> rf.Ratio.of(jnp.array([2.0, 0.5]), jnp.ones(2)).by_side(over=1, under=9).tolist()
            [1, 9]
        """
        return jnp.where(self.over, over, under)

    def replace_where(self, condition: Array, other: "Ratio") -> "Ratio":
        """Replaces some elements with those of another ratio.

        Args:
            condition: True for the elements to replace, broadcastable to `[...]`.
            other: The replacement, broadcastable to `[...]`.

        Returns:
            A `Ratio` with shape `[...]`.

        Examples:
            >>> r = rf.Ratio.of(jnp.array([2.0, 0.5]), jnp.ones(2))
            >>> r.replace_where(~r.over, r.inverse).minus_one.tolist()
            [1.0, 1.0]
        """
        return Ratio(*(jnp.where(condition, b, a) for a, b in zip(self, other, strict=True)))

    def clip(self, alpha: Array) -> "Ratio":
        """Clips r to the interval [1/α, α].

        Args:
            alpha: The upper bound, which is greater than 1 and broadcastable to `[...]`.

        Returns:
            A `Ratio` with shape `[...]`.

        Examples:
            >>> r = rf.Ratio.of(jnp.array([9.0, 0.1]), jnp.ones(2))
            >>> r.clip(jnp.array(2.0)).minus_one.tolist()
            [1.0, -0.5]
        """
        bound = Ratio.of(alpha, jnp.ones_like(alpha))
        is_above = self.minus_one > bound.minus_one
        is_below = (jnp.abs(self.inverse_minus_one) > bound.minus_one) | (self.minus_one < -1)
        clipped = self.replace_where(is_above, bound)
        return clipped.replace_where(is_below & ~self.over, bound.inverse)
