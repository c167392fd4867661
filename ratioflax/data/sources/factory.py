"""Choosing the `DataSource` for a user's data."""

import os
from collections.abc import Callable, Mapping

from ratioflax.data.batches import Batch, normalize_batch
from ratioflax.data.frames import ColumnNames, align_batch_columns, get_batch_column_names
from ratioflax.data.sources.arrays import ArraySource, ArraySubset, DataLike, convert_to_subset
from ratioflax.data.sources.interface import DataSource
from ratioflax.data.sources.iterables import IterableSource
from ratioflax.errors import ConfigError
from ratioflax.parallel.multiprocess import propagate_errors
from ratioflax.parallel.sharding_strategy import ShardingStrategy


def make_source(
    data: DataLike,
    strategy: ShardingStrategy,
    validate_arrays: Callable[[Batch], None],
    *,
    batch_size: int | None = None,
    seed: int | None = None,
    is_checkpointed: bool = False,
    column_names: ColumnNames | None = None,
) -> DataSource:
    """Returns the source for arrays or for an iterable of batches.

    Args:
        data: This process's data. Arrays that all processes have are partitioned among them.
        strategy: The mesh.
        validate_arrays: Called on arrays as a whole, so that an error can name the example.
        batch_size: As for `ArraySource`.
        seed: As for `ArraySource`.
        is_checkpointed: Whether chunks must carry an iterator state for each batch.
        column_names: The order to put data frames' columns in. A frame that it doesn't list keeps
            its order, or in an iterable that of the first batch.
    """
    if not isinstance(data, Mapping | ArraySubset):
        _require_iterable_of_batches(data)
        return IterableSource(data, strategy, is_checkpointed, column_names)
    with propagate_errors(strategy.is_multiprocess):
        arrays, indices = (data, None) if isinstance(data, Mapping) else (data.arrays, data.indices)
        column_names = get_batch_column_names(arrays, column_names)
        arrays = normalize_batch(align_batch_columns(arrays, column_names))
        subset = convert_to_subset(ArraySubset(strategy.get_local_batch(arrays), indices))
        validate_arrays(subset.arrays)
    is_replicated = not strategy.is_multiprocess or subset.is_replicated()
    options = batch_size, seed, is_checkpointed, column_names
    return ArraySource(subset, strategy, is_replicated, *options)


def _require_iterable_of_batches(data: object) -> None:
    """Rejects `(x, y)`, a single array, a frame and a path, without reading from an iterator."""
    if isinstance(data, tuple | list):
        is_valid = not data or isinstance(data[0], Mapping)
        description = f"{type(data).__name__} of {type(data[0]).__name__}" if data else ""
    else:
        is_valid = not (isinstance(data, str | os.PathLike) or hasattr(data, "__array__"))
        description = type(data).__name__
    if not is_valid:
        raise ConfigError(
            "The data must be a mapping of arrays, as in {'inputs': x, 'targets': y}, or an "
            f"iterable of such mappings, but got a {description}."
        )
