"""Gathering stacked batches from arrays by index, on the host or on the devices."""

import functools

import jax
import numpy as np
from jax import Array, NamedSharding

from ratioflax.data.batches import (
    Batch,
    HostArray,
    Indices,
    is_memory_mapped,
    load_batch,
    take_examples,
)


def gather_on_host(arrays: Batch, indices: Indices, batch_count: int) -> Batch:
    """Gathers the first `batch_count` batches of `indices`, `[capacity, B]`. The rest are zeros."""
    if any(map(is_memory_mapped, jax.tree.leaves(arrays))):
        arrays = load_batch(take_examples(arrays, indices[:batch_count].ravel()))
        indices = np.arange(indices.size).reshape(indices.shape)

    def gather_array(array: HostArray) -> HostArray:
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        stacked = np.zeros((*indices.shape, *array.shape[1:]), dtype)
        if array.flags.c_contiguous and array.dtype == dtype:
            array.take(indices[:batch_count], axis=0, out=stacked[:batch_count], mode="clip")
        else:  # `take` would first copy the whole array
            stacked[:batch_count] = array[indices[:batch_count]]
        return stacked

    return dict(jax.tree.map(gather_array, arrays))


@functools.partial(jax.jit, static_argnames="sharding")
def gather_on_device(arrays: Batch, indices: Array, sharding: NamedSharding | None) -> Batch:
    """Gathers the batches of `indices`, `[capacity, B]`, from arrays that each device has."""
    explicit = sharding if sharding is not None and sharding.mesh.explicit_axes else None
    gathered = jax.tree.map(
        lambda x: x.at[indices].get(mode="promise_in_bounds", out_sharding=explicit), arrays
    )
    if sharding is None or explicit is not None:
        return dict(gathered)
    return dict(jax.lax.with_sharding_constraint(gathered, sharding))
