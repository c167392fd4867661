"""Control of the statistics of Flax's BatchNorm layers: masks, freezing and momentum."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax import Array, lax

from ratioflax.loss.reduction import Totals, sum_terms
from ratioflax.models.interface import LayerCall
from ratioflax.models.modes import get_current_mode
from ratioflax.utils.shapes import append_unit_axes, convert_chex_errors

type BatchNorm = linen.BatchNorm | nnx.BatchNorm

_momentum_context = jax.make_user_context(None)  # part of the cache key of an inner `jit`


@dataclass(frozen=True, eq=False)
class _Momentum:
    """A scalar. It is traced, so `==` is `is`."""

    array: Array


def override_momentum(momentum: Array) -> AbstractContextManager[None]:
    """Makes every BatchNorm layer use `momentum` in place of its own, within a `with` block."""
    return _momentum_context(_Momentum(momentum))  # type: ignore[no-any-return]


def call_batch_norm(
    layer: BatchNorm,
    call: LayerCall,
    is_frozen: bool,
    x: Array,
    use_running_average: bool | None = None,
    *,
    mask: Array | None = None,
) -> Array:
    """Calls a BatchNorm layer with statistics over the examples unmasked in the current mode.

    Args:
        layer: The layer.
        call: Flax's `BatchNorm.__call__`, bound to `layer`.
        is_frozen: Whether to use the running statistics regardless of `use_running_average`.
        x: The input that the model passed to the layer.
        use_running_average: The argument that the model passed to the layer.
        mask: The argument that the model passed to the layer.

    Raises:
        ShapeError: If examples may be masked, axis 0 of `x` isn't the batch axis and `mask` is
            `None`.
    """
    if is_frozen:
        # Linen rejects a value that is passed both to the constructor and to the call.
        object.__setattr__(layer, "use_running_average", True)
        return call(x, None, mask=mask)
    if (override := _momentum_context.value) is None:
        return _call_with_example_mask(layer, call, x, use_running_average, mask)
    layer_momentum = layer.momentum
    object.__setattr__(layer, "momentum", override.array)
    try:
        return _call_with_example_mask(layer, call, x, use_running_average, mask)
    finally:  # an enclosing transformation hashes or compares the layer's attributes
        object.__setattr__(layer, "momentum", layer_momentum)


def _call_with_example_mask(
    layer: BatchNorm,
    call: LayerCall,
    x: Array,
    use_running_average: bool | None,
    mask: Array | None,
) -> Array:
    mode = get_current_mode()
    is_eval = layer.use_running_average if use_running_average is None else use_running_average
    if mode is None or mode.example_mask is None or is_eval:
        return call(x, use_running_average, mask=mask)
    example_mask = mode.example_mask.array
    if mask is not None and x.shape[:1] != example_mask.shape:
        return call(x, use_running_average, mask=mask)
    message = (
        f"Some of the batch's {example_mask.size} examples may be masked, padding or of weight 0, "
        f"but a BatchNorm input has the shape {x.shape}, so they can't be excluded. Keep the "
        "examples on its axis 0 (it reduces over the other axes too), or pass it a mask."
    )
    with convert_chex_errors(lambda: message):
        chex.assert_shape(x, (example_mask.size, ...))
    layer_mask = True if mask is None else jnp.asarray(mask, bool)
    mask = append_unit_axes(example_mask, x.ndim) & layer_mask
    if layer.axis_name is None:
        return call(x, use_running_average, mask=mask | ~mask.any())  # an empty mean is NaN
    # Flax weights all devices equally, whatever their masks. So each device computes its
    # statistics from just two appended examples, which have the global moments.
    pair_mask = append_unit_axes(jnp.arange(len(x) + 2) >= len(x), x.ndim)
    extended = jnp.concatenate([x, _make_moment_pair(x, mask, layer)])
    normalized = call(extended, use_running_average, mask=pair_mask)
    # Appending the pair may have promoted `x`, so restore the dtype of `layer(x)`.
    param_dtype = layer.param_dtype if layer.use_scale or layer.use_bias else float
    dtype = jnp.result_type(x, param_dtype) if layer.dtype is None else layer.dtype
    return normalized[: len(x)].astype(dtype)


def _make_moment_pair(x: Array, mask: Array, layer: BatchNorm) -> Array:
    """Returns two examples with the mean and variance of unmasked `x` over `layer.axis_name`."""
    feature_axes = np.atleast_1d(layer.axis) % x.ndim
    axes = tuple(axis for axis in range(x.ndim) if axis not in feature_axes)

    def compute_global_mean(values: Array) -> Array:
        totals: Totals = sum_terms((jnp.where(mask, values, 0), mask.astype(values.dtype)), axes)
        totals = lax.psum(totals, layer.axis_name, axis_index_groups=layer.axis_index_groups)
        return jnp.expand_dims(totals.mean, axes)

    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    mean = compute_global_mean(x)
    std = jnp.sqrt(jnp.maximum(compute_global_mean((x - mean) ** 2), 1e-30))
    return jnp.broadcast_to(jnp.concatenate([mean - std, mean + std]), (2, *x.shape[1:]))
