"""Conversion between process-local NumPy arrays and global arrays that span several processes."""

import functools
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array, NamedSharding, P
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh
from numpy.typing import NDArray

from ratioflax.errors import ConfigError
from ratioflax.utils.pytrees import Leaf, is_prng_key


def is_multiprocess_tree(tree: object) -> bool:
    """Returns whether any array in `tree` has a shard on another process."""
    return not all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(tree))


def convert_leaf_to_numpy(leaf: Leaf) -> NDArray[np.generic]:
    """Returns the values of `leaf`, or the data of a PRNG key, in JAX's canonical dtype."""
    array = np.asarray(jax.random.key_data(leaf) if is_prng_key(leaf) else leaf)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def gather_global_array(leaf: Leaf) -> NDArray[np.generic]:
    """Returns all values of `leaf` on the host. If it spans processes, all must call this."""
    is_sharded = is_multiprocess_tree(leaf) and not getattr(leaf, "is_fully_replicated", False)
    return np.asarray(process_allgather(leaf, tiled=True) if is_sharded else leaf)


def make_global_array(leaf: Leaf, sharding: NamedSharding) -> Array:
    """Shards an array that is replicated on every process, without communication.

    Each device receives only its shard. `jax.device_put` would first gather every process's copy
    on each device, to compare them.
    """
    values = convert_leaf_to_numpy(leaf)
    array: Array = jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])
    if is_prng_key(leaf):
        array = jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
    return array


@dataclass(frozen=True)
class BatchBlocks:
    """A partition of a global batch into equal blocks, each on the devices of one process.

    Attributes:
        mesh: A mesh that spans several processes.
        axes: The mesh axes over which the batch axis is sharded.
        local_indices: The indices of this process's blocks, in ascending order.
    """

    mesh: Mesh
    axes: tuple[str, ...]
    local_indices: tuple[int, ...]

    def make_global_batch(self, local_batch: NDArray[np.generic], axis: int) -> Array:
        """Returns the global array whose local blocks along `axis` are `local_batch`."""
        blocks = np.split(local_batch, len(self.local_indices), axis)
        size = blocks[0].shape[axis]
        shape = list(local_batch.shape)
        shape[axis] *= jax.process_count()

        def get_block(index: tuple[slice, ...] | None) -> NDArray[np.generic]:
            i = self.local_indices.index(index[axis].start // size) if index and size else 0
            return np.asarray(blocks[i])

        sharding = NamedSharding(self.mesh, P(*[None] * axis, self.axes))
        global_batch: Array = jax.make_array_from_callback(tuple(shape), sharding, get_block)
        return global_batch

    def get_local_batch(self, array: Leaf) -> NDArray[np.generic]:
        """Returns this process's blocks of `array` along axis 0.

        This inverts `make_global_batch` if `len(array)` is divisible by the number of blocks.
        """
        block_count = len(self.local_indices) * jax.process_count()
        if not is_multiprocess_tree(array) or len(array) % block_count:
            blocks = np.array_split(gather_global_array(array), block_count)
            return np.concatenate([blocks[i] for i in self.local_indices])
        sharded = jax.device_put(array, NamedSharding(self.mesh, P(self.axes)))
        shards = {shard.index[0].start: shard.data for shard in sharded.addressable_shards}
        return np.concatenate([shards[start] for start in sorted(shards)])


@functools.lru_cache(maxsize=16)
def get_batch_blocks(mesh: Mesh, batch_axes: tuple[str, ...]) -> BatchBlocks:
    """Returns the blocks of a global batch that this process supplies on a multi-process `mesh`.

    The batch is sharded over `batch_axes`, and then over every other axis that crosses processes.
    So no two processes supply the same examples, and the compiled step gathers along those axes.
    """
    owners = np.reshape([device.process_index for device in mesh.devices.flat], mesh.devices.shape)
    device_counts = np.bincount(owners.ravel(), minlength=jax.process_count())
    if device_counts.min() != device_counts.max():
        raise ConfigError(
            "A multi-process mesh needs the same number of devices from every process, but its "
            f"device counts are {device_counts.tolist()}."
        )
    host_axes = [name for i, name in enumerate(mesh.axis_names) if np.diff(owners, axis=i).any()]
    axes = tuple(dict.fromkeys([*batch_axes, *host_axes]))
    owners = np.moveaxis(owners, [mesh.axis_names.index(name) for name in axes], range(len(axes)))
    block_owners = owners.reshape(*owners.shape[: len(axes)], -1)[..., 0].ravel()
    local_indices = np.flatnonzero(block_owners == jax.process_index())
    return BatchBlocks(mesh, axes, tuple(local_indices.tolist()))
