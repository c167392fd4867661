"""The error of a seasonal naive forecast, which scaled forecasting losses divide by."""

from numbers import Integral

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ratioflax.errors import ConfigError, ShapeError
from ratioflax.loss.hyperparameters import validate_hyperparameter
from ratioflax.loss.reduction import compute_normalizing_factor
from ratioflax.utils.arrays import (
    Values,
    convert_to_real_array,
    get_working_dtype,
    has_masked_values,
)
from ratioflax.utils.units import attach_unit, split_unit
from ratioflax_registry import primitives
from ratioflax_registry.hyperparameters import Range


def seasonal_error(
    history: Values, period: int, power: float = 1, *, axis: int | None = None
) -> Array:
    """Computes the error of a seasonal naive forecast: the `reference` of `mase` and its variants.

    It is (mean of |yₜ − yₜ₋ₘ|^power)^(1/power), over the pairs in which neither value is NaN.

    Args:
        history: Series of shape `[..., time]`, with NaN or an `np.ma` mask for padding and gaps.
        period: The season's length m in steps, such as 24 for hourly data, or 1 for no season.
        power: 1 for `mase` and `scaled_quantile`, and 2 for `rmsse`.
        axis: The time axis. The default is the last, but only if every axis between the first and
            the last has length 1.

    Returns:
        One value per series, of shape `[...]`, in the series' unit. It is NaN for a series without
        a pair, and 0 for one that repeats exactly. A loss rejects both, unless they are masked or
        an offset makes the 0 positive.

    Raises:
        ConfigError: If `period` isn't a positive integer, or `power` isn't positive.
        ShapeError: If `time` isn't greater than `period`, or `axis` is missing or out of range.

    Examples:
        >>> rf.seasonal_error([[jnp.nan, 1, 2, 4], [1, 5, 1, 5]], period=1)
        Array([1.5, 4. ], dtype=float32)
    """
    if isinstance(period, bool) or not isinstance(period, Integral) or period < 1:
        raise ConfigError(f"period must be an integer ≥ 1, but got {period!r}.")
    validate_hyperparameter(power, Range(gt=0), "power")
    if has_masked_values(history):
        history = np.where(history.mask, np.nan, history.data)
    series, unit = split_unit(convert_to_real_array(history, "history"))
    shape = np.shape(series)
    if axis is None and any(length > 1 for length in shape[1:-1]):
        raise ShapeError(
            f"The time axis of history of shape {shape} is ambiguous. Pass axis=1 for (series, "
            "time, channels), or axis=-1 if time is last."
        )
    axis = -1 if axis is None else axis
    if not -len(shape) <= axis < len(shape) or shape[axis] <= period:
        raise ShapeError(
            f"history of shape {shape} must have more than period={period} steps on {axis=}."
        )
    return attach_unit(_compute_seasonal_error(series, int(period), power, axis), unit)


@jax.jit(static_argnums=(1, 3))
def _compute_seasonal_error(history: Array, period: int, power: float, axis: int) -> Array:
    history = jnp.moveaxis(jnp.asarray(history, get_working_dtype(history)), axis, -1)
    current, lagged = history[..., period:], history[..., :-period]
    is_paired = ~jnp.isnan(current) & ~jnp.isnan(lagged)
    differences = jnp.where(is_paired, jnp.abs(current - lagged), 0)
    # The factor keeps the powers from overflowing or underflowing.
    factor = compute_normalizing_factor(differences, -1)
    mean = _compute_power(differences * factor, power).sum(-1) / is_paired.sum(-1)
    return _compute_power(mean, 1 / power) / factor[..., 0]


def _compute_power(x: Array, exponent: float) -> Array:
    """Returns `x ** exponent`, and passes 0, infinity and NaN through unchanged."""
    is_regular = (x > 0) & (x < jnp.inf)
    return jnp.where(is_regular, primitives.power(jnp.where(is_regular, x, 1), exponent), x)
