"""Conversion of user input to arrays, and the dtype that a loss is computed in."""

from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from ratioflax.errors import DomainError
from ratioflax.utils.pytrees import is_traced
from ratioflax.utils.units import Quantity, attach_unit, is_quantity, split_unit

type Values = ArrayLike | Quantity
"""An array, a number, a sequence of numbers, or a brainunit Quantity of one."""


def has_masked_values(values: object) -> TypeGuard[np.ma.MaskedArray]:
    """Returns whether `values` is an `np.ma` array in which some element is masked."""
    return isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values)


def require_unmasked(values: object, name: str) -> None:
    """Raises `DomainError` about `name` if `np.asarray(values)` would drop a mask."""
    is_list = isinstance(values, list | tuple)
    if any(map(has_masked_values, jax.tree.leaves(values) if is_list else [values])):
        raise DomainError(
            f"{name} contains masked values of an np.ma array, whose mask can't be used here. "
            "Replace them with its `filled` method, and exclude them with `where`."
        )


def convert_to_array(values: object, name: str) -> Any:
    """Returns a list or a table as one array, which `jit` takes as one leaf. Copies no array.

    Raises:
        DomainError: If `values` has masked elements. The message calls it `name`.
    """
    if values is None or isinstance(values, Array | float):
        return values
    require_unmasked(split_unit(values)[0], name)
    if is_quantity(values):
        return values
    if isinstance(values, list | tuple) and is_traced(values):
        return jnp.asarray(values)
    return np.asarray(values)


def convert_to_real_array(values: object, name: str) -> Any:
    """Returns `convert_to_array(values)` in native byte order, and with host integers as floats.

    `jit` would reject another byte order, and wrap an int64.

    Raises:
        TypeError: If `values` aren't real numbers. The message calls them `name`.
        DomainError: If they have masked elements.
    """
    if values is None or isinstance(values, Array):
        return values
    if is_quantity(values):
        return attach_unit(convert_to_real_array(values.mantissa, name), values.unit)
    array = convert_to_array(values, name)
    if not isinstance(array, np.ndarray):
        return array
    if array.dtype.kind not in "biufV":
        raise TypeError(f"{name} must be real numbers, but got dtype {array.dtype}.")
    if array.dtype.kind in "iu" and not jax.config.read("jax_enable_x64"):
        return array.astype(np.float32)
    return convert_to_native_byte_order(array)


def convert_to_native_byte_order(array: np.ndarray) -> np.ndarray:
    """Returns `array` in the machine's byte order, which JAX requires."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def get_working_dtype(*trees: object) -> np.dtype[np.generic]:
    """Returns the promoted dtype of the floating-point leaves of `trees`, at least float32."""
    leaves = jax.tree.leaves(trees)
    if any(jnp.iscomplexobj(leaf) for leaf in leaves):
        raise TypeError("predictions and targets must be real numbers, but got a complex dtype.")
    floats = [leaf for leaf in leaves if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)]
    return jnp.promote_types(jnp.result_type(*floats or [float]), jnp.float32)
