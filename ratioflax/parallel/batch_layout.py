"""Which entries of a batch have a batch axis, and which are broadcast to all its examples.

The broadcast entries are `constants`, and each mask or weights array whose batch axis has length 1.
They are replicated on a mesh, and never indexed or padded. In a batch of exactly one example, a
mask or weights array belongs to that example, which gives the same result.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ratioflax.parallel.global_arrays import is_multiprocess_tree
from ratioflax.utils.pytrees import Leaf

type _Batch = Mapping[str, Any]

CONSTANTS_KEY = "constants"
"""The key of a pytree that has no batch axis."""

SHARED_WHERE_KEY = "shared_where"
"""The key of the mask for all terms, where masked targets need `where` to be a mapping."""

_MASK_KEYS = ("where", "weights", SHARED_WHERE_KEY)
_BROADCASTABLE_KEYS = frozenset((*_MASK_KEYS, CONSTANTS_KEY))


def find_unit_masks(batch: _Batch, axis: int = 0) -> dict[str, Leaf]:
    """Returns the masks and weights of length 1 along `axis`, by a path such as `where.price`."""
    return {path: x for path, x in _iterate_masks(batch) if np.shape(x)[axis : axis + 1] == (1,)}


def partition_batch(
    batch: _Batch, axis: int = 0, mask_paths: Collection[str] | None = None
) -> tuple[_Batch, _Batch]:
    """Returns the entries that have a value for each example, and the broadcast entries.

    Args:
        batch: A normalised batch, or stacked batches.
        axis: The batch axis.
        mask_paths: The keys of `find_unit_masks` that are broadcast. By default all of them are,
            unless the batch has one example.
    """
    if _BROADCASTABLE_KEYS.isdisjoint(batch):
        return batch, {}
    if mask_paths is None:
        mask_paths = find_unit_masks(batch, axis)
        if mask_paths and all(np.shape(x)[axis : axis + 1] == (1,) for x in _list_arrays(batch)):
            mask_paths = ()
    examples: dict[str, Any] = {}
    broadcast: dict[str, Any] = {}
    for key, value in batch.items():
        if key in _MASK_KEYS and isinstance(value, Mapping) and value:
            for name, array in value.items():
                destination = broadcast if f"{key}.{name}" in mask_paths else examples
                destination.setdefault(key, {})[name] = array
        else:
            (broadcast if key == CONSTANTS_KEY or key in mask_paths else examples)[key] = value
    return examples, broadcast


def merge_batch(examples: _Batch, broadcast: _Batch) -> dict[str, Any]:
    """Inverts `partition_batch`."""
    mappings = {key: {**examples[key], **broadcast[key]} for key in broadcast if key in examples}
    return {**examples, **broadcast, **mappings}


def map_batch(
    map_examples: Callable[[Any], object],
    batch: Any,
    map_broadcast: Callable[[Any], object] | None = None,
    axis: int = 0,
) -> Any:
    """Maps each array that has a batch axis, and with `map_broadcast` each of the others."""
    examples, broadcast = (
        partition_batch(batch, axis) if isinstance(batch, Mapping) else (batch, {})
    )
    examples = jax.tree.map(map_examples, examples)
    if broadcast and map_broadcast is not None:
        broadcast = jax.tree.map(map_broadcast, broadcast)
    return merge_batch(examples, broadcast) if broadcast else examples


def is_global_batch(batch: object) -> bool:
    """Returns whether the examples span several processes, whatever the broadcast entries do."""
    return is_multiprocess_tree(_list_arrays(batch) if isinstance(batch, Mapping) else batch)


def _list_arrays(batch: _Batch) -> list[Leaf]:
    """Returns the arrays that always have a value for each example."""
    return jax.tree.leaves([v for key, v in batch.items() if key not in _BROADCASTABLE_KEYS])


def _iterate_masks(batch: _Batch) -> Iterator[tuple[str, Leaf]]:
    for key in _MASK_KEYS:
        if isinstance(value := batch.get(key), Mapping):
            yield from ((f"{key}.{name}", array) for name, array in value.items())
        elif value is not None:
            yield key, value
