"""Per-example masks and weights, derived from a batch's padding mask, `where` and `weights`."""

import functools
import math
import operator
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from ratioflax.data.batches import PADDING_MASK_KEY, Batch, count_examples
from ratioflax.loss.reduction import sum_terms
from ratioflax.parallel.batch_layout import SHARED_WHERE_KEY, merge_batch, partition_batch
from ratioflax.utils.arrays import get_working_dtype
from ratioflax.utils.shapes import append_unit_axes
from ratioflax.utils.units import convert_to_unit

_MASK_KEYS = (PADDING_MASK_KEY, "where", "weights")


def get_shared_array(batch: Batch, key: str) -> Array | None:
    """Returns `batch[key]` if it is one array for all terms, and not a mapping by target."""
    value = batch.get(SHARED_WHERE_KEY, batch.get(key)) if key == "where" else batch.get(key)
    if value is None or isinstance(value, Mapping):
        return None
    return jnp.asarray(convert_to_unit(value, None, key))


def _combine_masks(masks: list[Array]) -> Array:
    rank = max(mask.ndim for mask in masks)
    return functools.reduce(operator.and_, [append_unit_axes(mask, rank) for mask in masks])


def _has_element_axes(array: Array) -> bool:
    return math.prod(array.shape[1:]) != 1


def get_compact_example_mask(batch: Batch) -> Array | None:
    """Returns `get_example_mask(batch)`, but of shape `[1]` if all the masks are broadcast."""
    arrays = (get_shared_array(batch, key) for key in _MASK_KEYS)
    masks = [x != 0 for x in arrays if x is not None]
    # Masks of whole examples are applied after the reduction, so that they expand no other mask.
    example_masks = [mask.ravel() for mask in masks if not _has_element_axes(mask)]
    if element_masks := list(filter(_has_element_axes, masks)):
        mask = _combine_masks(element_masks)
        example_masks.append(mask.any(range(1, mask.ndim)))
    return _combine_masks(example_masks) if masks else None


def get_example_mask(batch: Batch) -> Array | None:
    """Returns a mask `[B]` of the examples that have an unmasked element of nonzero weight.

    Padding is masked. The result is `None` if the batch has no shared mask or weights.
    """
    mask = get_compact_example_mask(batch)
    return None if mask is None else jnp.broadcast_to(mask, (count_examples(batch),))


def count_unmasked_examples(batch: Batch) -> Array:
    """Returns the number of unmasked examples, as a float32 scalar."""
    mask = get_example_mask(batch)
    return jnp.asarray(count_examples(batch) if mask is None else mask.sum(), jnp.float32)


def compute_example_weights(batch: Batch) -> Array:
    """Returns the mean of each example's unmasked weights, or 0 for a masked example.

    The result has the shape `[B]`, and is at least float32, so that it can be summed.
    """
    example_mask = get_example_mask(batch)
    where, weights = get_shared_array(batch, "where"), get_shared_array(batch, "weights")
    if example_mask is None:
        return jnp.ones(count_examples(batch), jnp.float32)
    if weights is None:
        return example_mask.astype(jnp.float32)
    masks = [jnp.ones(weights.shape, bool)]
    if where is not None and _has_element_axes(where):
        masks.append(where != 0)
    mask = _combine_masks(masks)
    weights = weights.astype(get_working_dtype(weights))
    weights = jnp.where(weights < 0, jnp.nan, weights)  # a loss treats negative weights alike
    unmasked = jnp.where(mask, append_unit_axes(weights, mask.ndim), 0.0)
    means = sum_terms((unmasked, mask.astype(unmasked.dtype)), tuple(range(1, mask.ndim))).mean
    return jnp.where(example_mask, means, 0.0)


def replace_masked_examples(batch: Batch) -> Batch:
    """Replaces each masked example by a copy of the first unmasked one.

    A NaN in a masked example would reach the gradient as 0 · NaN, and zeros might not be valid
    input for the model. Shared masks and weights, and broadcast entries, are unchanged. A boolean
    input of shape `[B]` is taken to be the model's example mask, and is only cleared for padding.
    """
    if PADDING_MASK_KEY in batch:
        batch = {**batch, "inputs": _clear_padding_flags(batch["inputs"], batch[PADDING_MASK_KEY])}
    if all(get_shared_array(batch, key) is None for key in ("where", "weights")):
        return batch  # padding already repeats a real example
    mask = get_example_mask(batch)
    assert mask is not None
    index = jnp.arange(mask.size)
    is_first = index == jnp.where(mask, index, mask.size).min()

    def replace_masked(x: Array) -> Array:
        # A sum selects the example, because indexing would gather a sharded batch.
        zero, one = jnp.zeros((), x.dtype), jnp.ones((), x.dtype)
        first = jnp.where(append_unit_axes(is_first, x.ndim), x, zero)
        first = first.sum(0, keepdims=True, dtype=x.dtype)
        return jnp.where(append_unit_axes(mask, x.ndim), x, jnp.where(mask.any(), first, one))

    def replace_masked_input(x: Array) -> Array:
        return x if _is_example_flag(x) else replace_masked(x)

    examples, broadcast = partition_batch(batch)
    replaced = {
        key: value
        if key in (*_MASK_KEYS, SHARED_WHERE_KEY) and not isinstance(value, Mapping)
        else jax.tree.map(replace_masked_input if key == "inputs" else replace_masked, value)
        for key, value in examples.items()
    }
    return merge_batch(replaced, broadcast)


def _is_example_flag(array: Array) -> bool:
    return array.dtype == bool and array.ndim == 1


def _clear_padding_flags(inputs: object, is_real: Array) -> object:
    """Sets boolean inputs `[B]` to false for padding, unless a mean over them would be 0/0."""

    def clear_flags(x: Array) -> Array:
        return jnp.where((x & is_real).any(), x & is_real, x) if _is_example_flag(x) else x

    return jax.tree.map(clear_flags, inputs)
