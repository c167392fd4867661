"""`Mean`, the second argument of a per-sample loss: masked and weighted reductions."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from ratioflax_registry.errors import ConfigError
from ratioflax_registry.primitives import Arrays, divide, sqrt

type Axes = tuple[int, ...]

MEAN_CHECKPOINT_NAME = "sample means"
"""The `checkpoint_name` of the means, which `jax.checkpoint` saves so that no sum is recomputed."""


@dataclass(frozen=True)
class Mean:
    """⟨·⟩, the weighted mean over each sample's unmasked elements.

    Below, `[...]` is the predictions' shape. Reductions keep `axes` at length 1, as with
    `keepdims=True`, so `x - mean(x)` centres each sample.

    Attributes:
        axes: The axes of one sample.
        predictions: The predictions without the offset, with shape `[...]`.
        targets: The targets without the offset, with shape `[...]`.
        offset: The loss's offset, or `None` for 0.
        reference: Each sample's reference. It is NaN unless the loss has `divisor="reference"`.
        where: False for masked elements, or `None` without a mask.
        weights: Each element's weight, which is 0 if it is masked, or `None` without weights.
        total: The sum of each sample's weights.

    Examples:
        >>> @rf.register_loss(per_sample=True)
        ... def error_variance(r, mean):
        ...     return mean((r.error - mean(r.error)) ** 2)
        >>> rf.get_loss("error_variance")([[2.0, 6.0]], 1.0).tolist()
        [4.0]
    """

    axes: Axes
    predictions: Array
    targets: Array
    offset: Array | None
    reference: Array
    where: Array | None
    weights: Array | None
    total: Array

    def __call__(self, x: Array) -> Array:
        """Computes each sample's weighted mean ⟨x⟩.

        Args:
            x: An array that is broadcastable to `[...]`.

        Returns:
            The means, with length 1 along `axes`. A sample without weight has the mean 0.
        """
        x = self._apply_mask(x)
        if self.weights is not None:
            x = x * self.weights
        return _tag_mean(x.sum(self.axes, keepdims=True) / self._safe_total)

    def rms(self, *components: Array) -> Array:
        """Computes each sample's root mean square √⟨x² + …⟩, without overflow or underflow.

        Args:
            *components: Arrays that are broadcastable to `[...]`, whose squares are added.

        Returns:
            An array with length 1 along `axes`. Its gradient is 0 where its value is 0.

        Examples:
            >>> _ = rf.register_loss("rms_error", per_sample=True)(lambda r, m: m.rms(r.error))
            >>> rf.get_loss("rms_error")([[2.0, 8.0]], 1.0).tolist()
            [5.0]
        """
        masked = [self._apply_mask(x) for x in components]
        if self.weights is not None:
            masked = [x * sqrt(self.weights) for x in masked]
        return _tag_mean(_compute_rms(self.axes, masked, self._safe_total))

    def max(self, x: Array) -> Array:
        """Computes each sample's maximum over the elements that have a nonzero weight.

        Args:
            x: An array that is broadcastable to `[...]`.

        Returns:
            The maxima, with length 1 along `axes`. A sample without weight has the maximum 0.

        Examples:
            >>> _ = rf.register_loss("max_error", per_sample=True)(lambda r, m: m.max(abs(r.error)))
            >>> rf.get_loss("max_error")([[2.0, 8.0]], 1.0).tolist()
            [7.0]
        """
        mask = self.where if self.weights is None else self.weights != 0
        maximum = self._apply_mask(x).max(self.axes, keepdims=True, where=mask, initial=-jnp.inf)
        return jnp.where(self.total == 0, 0, maximum)

    def relative(self, x: Array, size: Array) -> Array:
        """Computes x/(size + offset).

        Args:
            x: The numerator, for each element or for each sample.
            size: Each sample's magnitude, with length 1 along `axes`.

        Returns:
            An array with the shape of `x`. It is NaN unless the denominator is positive and finite.

        Examples:
            >>> @rf.register_loss(per_sample=True)
            ... def error_over_peak(r, mean):
            ...     return mean.relative(mean(abs(r.error)), mean.max(mean.targets))
            >>> rf.get_loss("error_over_peak")([[3.0, 6.0]], [[1.0, 4.0]]).tolist()
            [0.5]
        """
        if self.offset is not None:
            size = size + self.offset
        is_valid = (size >= jnp.finfo(size.dtype).tiny) & (size < jnp.inf)
        return divide(x, jnp.where(is_valid, size, jnp.where(self.total == 0, 1, jnp.nan)))

    def slopes(
        self, x: Array, length: Array | Sequence[Array], periodic: bool | Sequence[bool]
    ) -> list[Array]:
        """Computes the central finite differences of `x` along each of `axes` longer than 1.

        Args:
            x: A field with shape `[...]`.
            length: The extent of all axes, or a list with that of each. An axis of n points has the
                step `length / n`. A list may omit a last axis of length 1.
            periodic: Whether the boundaries wrap around, or such a list. Otherwise their
                differences are one-sided.

        Returns:
            One array with shape `[...]` for each such axis. A difference that would read a masked
            element is 0.

        Examples:
            >>> @rf.register_loss(per_sample=True)
            ... def derivative_error(r, mean):
            ...     return mean.rms(*mean.slopes(r.error, length=4.0, periodic=False))
            >>> rf.get_loss("derivative_error")([[1.0, 3.0, 5.0, 7.0]], 1.0).tolist()
            [2.0]
        """
        derivatives = []
        for index, axis in enumerate(self.axes):
            point_count = x.shape[axis]
            if point_count == 1:
                continue
            axis_length = self._select_for_axis(length, index, "length")
            is_periodic = self._select_for_axis(periodic, index, "periodic")
            left, right = _get_neighbors(x, axis, is_periodic)
            derivative = (right - left) * (point_count / (2 * axis_length))
            if not is_periodic:
                is_boundary = jnp.logical_or(*_make_boundary_masks(x, axis))
                derivative = jnp.where(is_boundary, 2 * derivative, derivative)
            if self.where is not None and self.where.shape[axis] > 1:
                has_neighbors = jnp.logical_and(*_get_neighbors(self.where, axis, is_periodic))
                derivative = jnp.where(has_neighbors, derivative, 0)
            derivatives.append(derivative)
        return derivatives

    def _select_for_axis[T](self, value: T | Sequence[T], index: int, name: str) -> T:
        """Returns a scalar unchanged, and else the item of `value` for `axes[index]`."""
        if not isinstance(value, Sequence):
            return value
        shape = tuple(self.targets.shape[axis] for axis in self.axes)
        if len(value) not in (len(shape), len(shape) - (shape[-1] == 1)):
            raise ConfigError(
                f"{name} has {len(value)} values, but must have one for each of axes={self.axes}, "
                f"whose lengths are {shape}."
            )
        return value[index]

    @property
    def _safe_total(self) -> Array:
        return jnp.where(self.total == 0, 1, self.total)

    def _apply_mask(self, x: Array) -> Array:
        """Broadcasts `x` to the predictions' shape, and sets masked elements to 0."""
        x = jnp.asarray(x, self.targets.dtype)
        if x.shape != self.targets.shape:
            x = x + jnp.zeros_like(self.targets)
        return x if self.where is None else jnp.where(self.where, x, 0)


def _tag_mean(mean: Array) -> Array:
    return cast(Array, checkpoint_name(mean, MEAN_CHECKPOINT_NAME))


def _get_neighbors(x: Array, axis: int, periodic: bool) -> tuple[Array, Array]:
    """Returns `x[i - 1]` and `x[i + 1]` along `axis`. Indices wrap if `periodic`, else clamp."""
    last_index = x.shape[axis] - 1

    def shift_by(count: int) -> Array:
        padding = [(count, -count, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
        return lax.pad(x, jnp.zeros((), x.dtype), padding)

    # XLA fuses a pad into its consumer more readily than a roll.
    if periodic:
        return shift_by(1) + shift_by(-last_index), shift_by(-1) + shift_by(last_index)
    is_first, is_last = _make_boundary_masks(x, axis)
    return jnp.where(is_first, x, shift_by(1)), jnp.where(is_last, x, shift_by(-1))


def _make_boundary_masks(x: Array, axis: int) -> tuple[Array, Array]:
    """Returns masks of the first and of the last index along `axis`."""
    index = jnp.expand_dims(jnp.arange(x.shape[axis]), [i for i in range(x.ndim) if i != axis])
    return index == 0, index == x.shape[axis] - 1


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _compute_rms(axes: Axes, components: Arrays, count: Array) -> Array:
    """Returns √(Σ x²/count) in one pass, by Blue's algorithm: it sums squares at three scales."""
    dtype = components[0].dtype
    max_exponent = int(jnp.finfo(dtype).maxexp)
    scale, min_sum = 2.0 ** round(0.7 * max_exponent), 2.0 ** -round(0.55 * max_exponent)

    def add_squares(factor: Array | None = None) -> Array:
        scaled = components if factor is None else [x * factor for x in components]
        return functools.reduce(jnp.add, [x * x for x in scaled])

    def is_in_range(total: Array) -> Array:
        return (total >= min_sum) & (total < jnp.inf)

    def compute_rescaled(sum_arrays: Callable[[Arrays, Axes], Arrays]) -> Array:
        # The barrier prevents XLA from moving a constant factor out of the square.
        factors = lax.optimization_barrier([jnp.asarray(x, dtype) for x in (scale, 1 / scale)])
        total, upscaled, downscaled = sum_arrays([add_squares(), *map(add_squares, factors)], axes)
        is_small, small_rms = total < min_sum, jnp.sqrt(upscaled / count) / scale
        rescaled = jnp.where(is_small, small_rms, jnp.sqrt(downscaled / count) * scale)
        return jnp.where(is_in_range(total), jnp.sqrt(total / count), rescaled)

    def compute_on_cpu() -> Array:
        total = add_squares().sum(axes, keepdims=True)
        fallback = functools.partial(compute_rescaled, _sum_separately)
        rms: Array = lax.cond(is_in_range(total).all(), lambda: jnp.sqrt(total / count), fallback)
        return rms

    # An accelerator computes the three sums in one kernel. A CPU needs a pass for each, so it
    # rescales only if the unscaled sum is out of range.
    compute_on_accelerator = functools.partial(compute_rescaled, _sum_variadic)
    return cast(Array, lax.platform_dependent(cpu=compute_on_cpu, default=compute_on_accelerator))


def _sum_separately(arrays: Arrays, axes: Axes) -> list[Array]:
    return [x.sum(axes, keepdims=True) for x in arrays]


def _sum_variadic(arrays: Arrays, axes: Axes) -> list[Array]:
    """Sums `arrays` in one reduction. A CPU would run that sequentially, and lose precision."""
    zeros = [np.zeros((), x.dtype) for x in arrays]
    sums = lax.reduce(arrays, zeros, lambda a, b: list(map(lax.add, a, b)), axes)
    return [jnp.expand_dims(total, axes) for total in sums]


@_compute_rms.defjvp
def _differentiate_rms(
    axes: Axes, primals: tuple[Arrays, Array], tangents: tuple[Arrays, Array]
) -> tuple[Array, Array]:
    (components, count), (component_tangents, count_tangent) = primals, tangents
    rms = _tag_mean(_compute_rms(axes, components, count))
    safe_rms = jnp.where(rms == 0, jnp.inf, rms)
    terms = [divide(x, safe_rms) * dx for x, dx in zip(components, component_tangents, strict=True)]
    tangent_sum = functools.reduce(jnp.add, terms).sum(axes, keepdims=True)
    return rms, (tangent_sum - rms * count_tangent / 2) / count
