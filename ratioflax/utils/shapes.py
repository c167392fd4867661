"""Shape assertions and rank alignment.

chex is imported on first use, so that `import ratioflax` loads only JAX and NumPy.
"""

import contextlib
from collections.abc import Callable, Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array

from ratioflax.errors import ShapeError

type Shape = tuple[int, ...]


@contextlib.contextmanager
def convert_chex_errors(describe_error: Callable[[], str]) -> Iterator[None]:
    """Raises `ShapeError(describe_error())` if a chex assertion in the block fails."""
    try:
        yield
    except AssertionError:
        raise ShapeError(describe_error()) from None


def append_unit_axes[A: (Array, np.ndarray)](array: A, rank: int) -> A:
    """Returns `array` with trailing axes of length 1 up to `rank`, so that axis 0 stays first."""
    return array.reshape(array.shape + (1,) * (rank - array.ndim))


def broadcast_to_rank(array: Array, shape: Shape, name: str, hint: str = "") -> Array:
    """Returns `array` with leading axes of length 1 up to the rank of `shape`, unless it is 0-D.

    Raises:
        ShapeError: If `array` doesn't broadcast to the predictions' `shape`. The message calls it
            `name`, and ends with `hint`.
    """
    import chex

    message = f"{name} of shape {array.shape} can't be broadcast to predictions of shape {shape}."
    with convert_chex_errors(lambda: f"{message} {hint}".rstrip()):
        chex.assert_is_broadcastable(array.shape, shape)
    return array if array.ndim == 0 else jnp.expand_dims(array, range(len(shape) - array.ndim))


def broadcast_unambiguously(array: Array, shape: Shape, name: str) -> Array:
    """Calls `broadcast_to_rank`, and raises `ShapeError` if `array` also fits the leading axes.

    A batch aligns `array` with those, so the same arrays would have two meanings.
    """
    padding = (1,) * (len(shape) - array.ndim)
    left, right = array.shape + padding, padding + array.shape
    fits_left = left != right and all(n in (1, m) for n, m in zip(left, shape, strict=True))
    hint = f"To align it with axis 0, reshape it to {left}." if fits_left else ""
    broadcast = broadcast_to_rank(array, shape, name, hint)
    if fits_left:
        raise ShapeError(
            f"{name} of shape {array.shape} is ambiguous for predictions of shape {shape}. Reshape "
            f"it to {left} for the leading axes, as in a batch, or to {right} for the last axes."
        )
    return broadcast


def align_with_batch_axis(
    array: Array, shape: Shape, name: str, shape_name: str = "predictions"
) -> Array:
    """Returns `array` with trailing axes of length 1 up to the rank of `shape`, unless it is 0-D.

    Raises:
        ShapeError: If `array` doesn't broadcast to the leading axes of `shape`. The message calls
            the two `name` and `shape_name`.
    """
    import chex

    if array.ndim == 0:
        return array
    message = f"{name} of shape {array.shape} must have one value per example"
    with convert_chex_errors(lambda: f"{message}, along axis 0 of {shape_name} of shape {shape}."):
        chex.assert_is_broadcastable(array.shape, shape[: array.ndim])
    return append_unit_axes(array, len(shape))
