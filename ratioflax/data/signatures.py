"""Signatures, by which the processes agree on the layout of a global batch."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from ratioflax.data.batches import (
    PADDING_MASK_KEY,
    Batch,
    count_examples,
    expand_masks,
    get_device_dtype,
)
from ratioflax.data.frames import ColumnNames
from ratioflax.errors import ConfigError, ShapeError
from ratioflax.parallel.batch_layout import (
    CONSTANTS_KEY,
    find_unit_masks,
    merge_batch,
    partition_batch,
)
from ratioflax.parallel.global_arrays import convert_leaf_to_numpy
from ratioflax.parallel.multiprocess import exchange_values
from ratioflax.utils.checksums import compute_checksum
from ratioflax.utils.pytrees import flatten_tree


class BatchSignature(NamedTuple):
    """What a process sends the others about its part of a batch.

    Attributes:
        example_count: The number of its examples.
        structure: A checksum of the keys, the dtypes and the other axes.
        columns: A checksum of the column names of its data frames.
        constants: A checksum of `constants`.
        unit_masks: A checksum of each array of `find_unit_masks`.
    """

    example_count: int
    structure: int
    columns: int
    constants: int
    unit_masks: dict[str, int]


def compute_signature(batch: Batch, column_names: ColumnNames | None = None) -> BatchSignature:
    """Returns the signature of a normalised, process-local batch."""

    def compute_value_checksum(tree: object) -> int:
        return compute_checksum(jax.tree.map(convert_leaf_to_numpy, tree))

    return BatchSignature(
        count_examples(batch),
        zlib.crc32(_describe_structure(batch).encode()),
        zlib.crc32(repr(column_names).encode()),
        compute_value_checksum(batch.get(CONSTANTS_KEY)),
        {path: compute_value_checksum(x) for path, x in find_unit_masks(batch).items()},
    )


def exchange_signatures(signature: BatchSignature) -> list[BatchSignature]:
    """Returns every process's signature."""
    return [BatchSignature(*fields) for fields in exchange_values(signature)]


def make_empty_batch(batch: Batch) -> Batch:
    """Returns `batch` without examples, but with every entry that may be a broadcast one."""
    examples, broadcast = partition_batch(batch, mask_paths=find_unit_masks(batch))
    return merge_batch(jax.tree.map(lambda x: x[:0], examples), broadcast)


def partition_local_batch(
    batch: Batch, signatures: Sequence[BatchSignature]
) -> tuple[Batch, Batch]:
    """Returns `partition_batch(batch)` in a layout on which all processes agree. All must call it.

    A mask or weights array is broadcast only if all processes have the same one. Otherwise it
    applies to this process's examples, and is returned as a view for each of them.

    Raises:
        ShapeError: If the batches differ in structure.
        ConfigError: If they differ in `constants` or in their column names.
    """
    if len({signature.structure for signature in signatures}) > 1:
        raise ShapeError(
            "The processes' batches may differ only in their number of examples, and not in keys, "
            f"dtypes or other axes. Process {jax.process_index()} has {_describe_structure(batch)}."
        )
    if len({signature.columns for signature in signatures}) > 1:
        raise ConfigError("Every process's data frames must have the same columns in one order.")
    mask_paths = [
        path
        for path, checksum in signatures[0].unit_masks.items()
        if all(signature.unit_masks.get(path) == checksum for signature in signatures)
        and any(signature.example_count > 1 for signature in signatures)
    ]
    examples, broadcast = partition_batch(batch, mask_paths=mask_paths)
    if len({signature.constants for signature in signatures}) > 1:
        # Only a process that has run out of batches may lack the current constants.
        sources = [i for i, signature in enumerate(signatures) if signature.example_count] or [0]
        if len({signatures[i].constants for i in sources}) > 1:
            raise make_replication_error([CONSTANTS_KEY])
        broadcast = share_constants(broadcast, sources[0])
    return expand_masks(examples, count_examples(batch)), broadcast


def make_replication_error(keys: Sequence[str]) -> ConfigError:
    """Returns the error for broadcast entries that differ among the processes."""
    return ConfigError(
        f"The batch's entries {list(keys)} apply to the examples of all processes, but differ "
        "among them. Pass the same values in every process, or a value for each example in "
        "`extras`, `where` or `weights`."
    )


def share_constants(batch: Batch, source_index: int) -> Batch:
    """Returns `batch` with the `constants` of one process, if it has any. All must call this."""
    if CONSTANTS_KEY not in batch:
        return batch
    local = jax.tree.map(convert_leaf_to_numpy, batch[CONSTANTS_KEY])
    received = multihost_utils.broadcast_one_to_all(local, jax.process_index() == source_index)
    constants = jax.tree.map(lambda x, template: np.asarray(x, template.dtype), received, local)
    return {**batch, CONSTANTS_KEY: constants}


def _describe_structure(batch: Batch) -> str:
    arrays = {k: v for k, v in batch.items() if k not in (PADDING_MASK_KEY, CONSTANTS_KEY)}
    leaves, structure = flatten_tree(arrays)
    examples = [f"{get_device_dtype(x)}{list(x.shape[1:])}" for x in leaves]
    description = f"{structure} with examples of {', '.join(examples)}"
    if CONSTANTS_KEY not in batch:
        return description
    constants = jax.tree.map(
        lambda x: f"{get_device_dtype(x)}{list(x.shape)}", batch[CONSTANTS_KEY]
    )
    leaves, structure = flatten_tree(constants)
    return f"{description}, and the constants {structure} of {', '.join(leaves)}"
