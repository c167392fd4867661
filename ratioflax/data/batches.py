"""Batches: mappings of arrays that share a leading batch axis."""

import functools
import math
import mmap
import sys
from collections.abc import Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ratioflax.data import masked_arrays
from ratioflax.errors import ConfigError, DomainError, make_unknown_name_error
from ratioflax.parallel.batch_layout import (
    CONSTANTS_KEY,
    SHARED_WHERE_KEY,
    map_batch,
    partition_batch,
)
from ratioflax.utils.arrays import convert_to_native_byte_order, convert_to_real_array
from ratioflax.utils.shapes import Shape, convert_chex_errors
from ratioflax.utils.units import attach_unit, is_quantity

Batch = Mapping[str, Any]
"""`inputs`, and any other of `BATCH_KEYS`. `partition_batch` finds those without a batch axis."""

HostArray = NDArray[np.generic]
Indices = NDArray[np.int64]
"""Indices along the batch axis."""

PER_TARGET_KEYS = ("targets", "where", "weights", "scale", "reference")
"""The keys whose value is one array for all terms, or a mapping of arrays by target."""

PADDING_MASK_KEY = "present"
"""The key that `pad_batch` adds. Its value is false for the padding examples."""

BATCH_KEYS = ("inputs", *PER_TARGET_KEYS, "extras", CONSTANTS_KEY)
"""The keys that a user's batch may have."""

_TREE_KEYS = ("inputs", "extras", CONSTANTS_KEY)


def normalize_batch(batch: Batch, *, is_lazy: bool = True) -> Batch:
    """Returns a user's batch as a dict of numeric arrays that `jit` accepts without loss.

    The masks of targets that are NumPy masked arrays are merged into `where`.

    Args:
        batch: The user's mapping.
        is_lazy: Whether memory-mapped arrays are returned unchanged, to be converted when their
            examples are loaded. It must be false for a batch that is passed to `jit`.
    """
    if type(batch) is not dict and not isinstance(batch, Mapping):
        raise ConfigError(
            f"A batch is a mapping, {{'inputs': x, 'targets': y}}, not a {type(batch).__name__}."
        )
    normalized: dict[str, object] = {}
    target_masks = None
    for key, value in batch.items():
        if key not in BATCH_KEYS and key != SHARED_WHERE_KEY:
            raise make_unknown_name_error("batch key", key, BATCH_KEYS)
        if _is_normalized(value):  # fast path, since a training loop calls this at every step
            normalized[key] = value
        elif value is not None:
            if key == "targets":
                value, target_masks = masked_arrays.split_target_masks(value)
            normalize = _normalize_tree if key in _TREE_KEYS else _normalize_per_target_value
            normalized[key] = normalize(value, key, is_lazy)
    if "inputs" not in normalized:
        raise ConfigError(f"A batch needs 'inputs', but has only {list(normalized)}.")
    if target_masks is not None:
        normalized |= masked_arrays.merge_target_masks(normalized, target_masks)
    for key in ("scale", "reference"):
        if key in normalized:
            normalized[key] = _repeat_scalars(normalized[key], count_examples(normalized["inputs"]))
    return normalized


def load_batch(batch: Batch) -> Batch:
    """Returns a user's batch as normalised NumPy arrays in memory, which may alias the user's."""
    batch = normalize_batch(batch, is_lazy=False)
    if all(type(x) is np.ndarray and not is_memory_mapped(x) for x in jax.tree.leaves(batch)):
        return batch
    loaded = jax.tree.map(lambda x: np.array(x) if is_memory_mapped(x) else np.asarray(x), batch)
    return normalize_batch(loaded)


def is_memory_mapped(array: object) -> bool:
    """Returns whether `array` is a view of a memory-mapped file."""
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def _is_normalized(value: object) -> bool:
    if type(value) is np.ndarray:
        return (dtype := value.dtype).kind in "fb" and dtype.isnative
    return isinstance(value, Array)


def _normalize_per_target_value(value: object, key: str, is_lazy: bool) -> object:
    if _is_normalized(value):
        return value
    if type(value) is not np.ndarray:
        if isinstance(value, Mapping):
            entries = ((name, x) for name, x in value.items() if x is not None)
            return {name: _normalize_per_target_value(x, key, is_lazy) for name, x in entries}
        masked_arrays.reject_masked_elements(value, key)
        if is_quantity(value):
            return attach_unit(
                _normalize_per_target_value(value.mantissa, key, is_lazy), value.unit
            )
        if hasattr(value, "to_numpy") or hasattr(value, "columns"):
            value = _convert_to_numeric(np.asarray(value), key)
    if is_lazy and is_memory_mapped(value):
        return np.asarray(value)
    array = convert_to_real_array(value, key)
    return convert_to_native_byte_order(array) if isinstance(array, np.ndarray) else array


def _normalize_tree(tree: object, key: str, is_lazy: bool) -> object:
    def is_list_of_numbers(node: object) -> bool:
        return isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node)))

    def normalize_leaf(leaf: object) -> object:
        if _is_normalized(leaf):
            return leaf
        if isinstance(leaf, np.ma.MaskedArray):
            masked_arrays.reject_masked_elements(leaf, key)
        array = np.asarray(leaf)
        if is_lazy and is_memory_mapped(array):
            return array
        return _canonicalize_integers(
            convert_to_native_byte_order(_convert_to_numeric(array, key)), key
        )

    is_leaf = None if key == CONSTANTS_KEY else is_list_of_numbers  # constants keep their structure
    return jax.tree.map(normalize_leaf, tree, is_leaf=is_leaf)


def _convert_to_numeric(array: HostArray, key: str) -> HostArray:
    """Converts the object array of a data frame with mixed dtypes or `pd.NA` to floats."""
    if array.dtype.kind in "biufcV":
        return array
    if array.dtype.kind in "mM":  # nanoseconds would convert to floats, and no other unit would
        raise TypeError(
            f"The {key} must be numbers, but have the dtype {array.dtype}. Subtract a start time "
            "from dates, and divide by a unit such as np.timedelta64(1, 'D')."
        )
    if pandas := sys.modules.get("pandas"):
        array = np.where(pandas.isna(array), np.nan, array.astype(object))
    try:
        return np.array(array.tolist(), float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"The {key} must be numbers: {error}") from None


def _canonicalize_integers(array: HostArray, key: str) -> HostArray:
    """Casts integers to JAX's canonical dtype, and raises `DomainError` if one would overflow."""
    if array.dtype.kind not in "iu":
        return array
    canonical = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if canonical is not array and (overflowing := array[canonical != array]).size:
        raise DomainError(
            f"The {key} contain {overflowing[0]}, which JAX would wrap around to fit "
            f"{canonical.dtype}. Scale them or convert them to floats, or set jax_enable_x64."
        )
    return canonical


def _repeat_scalars(tree: object, example_count: int) -> object:
    def repeat_scalar(x: Array | HostArray) -> Array | HostArray:
        return x if np.ndim(x) else (jnp if isinstance(x, Array) else np).full(example_count, x)

    return jax.tree.map(repeat_scalar, tree)


def count_examples(tree: object) -> int:
    """Returns the length of the batch axis, which is symbolic in an exported function.

    Args:
        tree: A batch, whose broadcast entries are ignored, or any pytree of arrays.

    Raises:
        ShapeError: If an array is a scalar, or the arrays differ in the length of axis 0.
    """
    shapes = tuple(map(np.shape, _list_example_arrays(tree)))
    with convert_chex_errors(
        lambda: (
            "All arrays must have the same number of examples on axis 0, but their shapes are "
            f"{jax.tree.map(np.shape, tree)}. Only `where` and `weights` may have the length 1 "
            "there, and arrays without a batch axis belong in `constants`."
        )
    ):
        return _get_batch_length(shapes)


def _list_example_arrays(tree: object) -> list[Any]:
    examples = partition_batch(tree)[0] if isinstance(tree, dict) else tree
    return jax.tree.leaves(examples) or jax.tree.leaves(tree)  # inputs may have any keys


@functools.lru_cache(maxsize=256)  # chex takes longer than a small training step
def _get_batch_length(shapes: tuple[Shape, ...]) -> int:
    length = shapes[0][0] if shapes and shapes[0] else -1
    for shape in shapes or [()]:
        chex.assert_equal(shape[:1], (length,))
    return length


def get_example_bytes(tree: object) -> int:
    """Returns the device memory of one example, in bytes, and at least 1."""
    arrays = _list_example_arrays(tree)
    return max(1, sum(math.prod(x.shape[1:]) * get_device_dtype(x).itemsize for x in arrays))


def get_device_dtype(array: Array | HostArray) -> np.dtype[np.generic]:
    """Returns JAX's canonical dtype for `array`, which may be a big-endian memory map."""
    dtype = array.dtype.newbyteorder("=") if isinstance(array, np.ndarray) else array.dtype
    return jax.dtypes.canonicalize_dtype(dtype)


def take_examples(batch: Batch, index: slice | Indices | Array) -> Batch:
    """Indexes every array along axis 0, except for the broadcast entries."""
    return dict(map_batch(lambda x: x[index], batch))


def expand_masks(batch: Batch, example_count: int) -> Batch:
    """Returns a host batch without `constants`, and with a view of each mask for every example."""

    def expand_array(x: HostArray) -> HostArray:
        return x if len(x) == example_count else np.broadcast_to(x, (example_count, *x.shape[1:]))

    return dict(jax.tree.map(expand_array, {k: v for k, v in batch.items() if k != CONSTANTS_KEY}))


def pad_batch(batch: Batch, example_count: int) -> Batch:
    """Pads a batch to `example_count` examples, and marks the padding in `PADDING_MASK_KEY`.

    The padding repeats the first example, since zeros might not be valid input for the model.
    Broadcast entries are unchanged.
    """
    padding_count = example_count - count_examples(batch)

    def pad_array(x: Array | HostArray, filler: Array | HostArray) -> Array | HostArray:
        if not padding_count:
            return x
        xp = jnp if isinstance(x, Array) else np
        padded: Array = xp.concatenate([x, xp.broadcast_to(filler, (padding_count, *x.shape[1:]))])
        return padded

    mask = batch.get(PADDING_MASK_KEY, np.ones(example_count - padding_count, bool))
    arrays = {key: value for key, value in batch.items() if key != PADDING_MASK_KEY}
    arrays = map_batch(lambda x: pad_array(x, x[:1] if len(x) else np.ones((), x.dtype)), arrays)
    return {**arrays, PADDING_MASK_KEY: pad_array(mask, np.zeros((), bool))}


def pad_to_multiple(batch: Batch, multiple: int) -> Batch:
    """Pads a batch, unless its number of examples is already divisible by `multiple`."""
    count = count_examples(batch)
    return pad_batch(batch, round_up_to_multiple(count, multiple)) if count % multiple else batch


def round_up_to_multiple(count: int, multiple: int) -> int:
    """Returns the smallest multiple of `multiple` that is at least `count`."""
    return -(-count // multiple) * multiple


def split_microbatches(batch: Batch, microbatch_count: int) -> Batch:
    """Reshapes each array from `[B, ...]` to `[microbatch_count, B / microbatch_count, ...]`.

    Example `i` goes to microbatch `i % microbatch_count`, which preserves the batch sharding.
    Broadcast entries are repeated for each microbatch. To avoid those copies, split only the first
    result of `partition_batch`, and close over the second.
    """

    def split_array(x: Array) -> Array:
        return x.reshape(len(x) // microbatch_count, microbatch_count, *x.shape[1:]).swapaxes(0, 1)

    def repeat_array(x: Array) -> Array:
        return jnp.broadcast_to(x, (microbatch_count, *jnp.shape(x)))

    return dict(map_batch(split_array, pad_to_multiple(batch, microbatch_count), repeat_array))
