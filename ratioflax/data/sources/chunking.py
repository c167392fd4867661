"""Chunks: batches stacked along a leading axis, so that one dispatch runs many steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
from jax import Array, lax

from ratioflax.data.batches import Batch
from ratioflax.data.sources.iterator_state import IteratorState
from ratioflax.parallel.sharding_strategy import ShardingStrategy


class DataPosition(NamedTuple):
    """A position in the training data.

    Attributes:
        step: The number of batches that this run has consumed.
        epoch: The number of epochs that it has finished.
        batch: The number of batches that it has consumed in the current epoch.
        initial_step: `state.step` when the run began, from which the shuffle order continues.
    """

    step: int = 0
    epoch: int = 0
    batch: int = 0
    initial_step: int = 0

    def advance_batches(self, count: int) -> Self:
        """Returns the position `count` batches later in the same epoch."""
        return self._replace(step=self.step + count, batch=self.batch + count)

    def advance_epoch(self) -> Self:
        """Returns the start of the next epoch."""
        return self._replace(epoch=self.epoch + 1, batch=0)


class RunLength(NamedTuple):
    """The number of epochs and of steps after which a run ends, whichever comes first."""

    epochs: int | None
    steps: int | None

    def is_reached(self, position: DataPosition) -> bool:
        """Returns whether no batch is left at `position`."""
        if self.epochs is not None and position.epoch >= self.epochs:
            return True
        return self.steps is not None and position.step >= self.steps

    def count_steps(self, steps_per_epoch: int | None) -> int | None:
        """Returns the run's step count without early stopping, if it is known."""
        if self.epochs is None or steps_per_epoch is None:
            return self.steps
        epoch_steps = self.epochs * steps_per_epoch
        return epoch_steps if self.steps is None else min(epoch_steps, self.steps)


class Chunk(NamedTuple):
    """Batches of one epoch and one shape, stacked on the devices.

    Attributes:
        batches: Arrays of shape `[capacity, B, ...]`. A fixed capacity avoids recompilation.
            An array whose leading axis has the length 1 applies to every batch.
        size: The number of leading entries that are real batches.
        start: The position before the first batch.
        ends_epoch: Whether the last batch is the last of its epoch.
        iterator_states: If the run is checkpointed, the state to resume from after each batch.
    """

    batches: Batch
    size: int
    start: DataPosition
    ends_epoch: bool
    iterator_states: Sequence[IteratorState] = ()

    @property
    def capacity(self) -> int:
        """The length of the leading axis."""
        return get_capacity(self.batches)


def get_capacity(batches: Batch) -> int:
    """Returns the number of stacked batches."""
    return max(map(len, jax.tree.leaves(batches)))


def select_batch(batches: Batch, index: int | Array) -> Batch:
    """Returns one of a chunk's stacked batches. `index` may be traced."""

    def select_entry(x: Array) -> Array:
        return x[0] if len(x) == 1 else lax.dynamic_index_in_dim(x, index, keepdims=False)

    return dict(jax.tree.map(select_entry, batches))


@dataclass(frozen=True)
class ChunkConfig:
    """How the training loop needs its chunks to be built.

    Attributes:
        strategy: The mesh.
        length: When the run ends.
        batch_multiple: Each process-local batch is padded to a multiple of this.
        max_steps: The largest capacity.
        max_bytes: The largest size of a chunk of several batches.
        needs_full_chunks: Whether only a full chunk can run in one dispatch. Chunks are then sized
            and cut so that nearly all are full.
        periods: Training pauses at each multiple of these step counts.
        get_spare_bytes: Maps stacked batches to the memory that a device has left while it trains
            on them. It is `None` if preloading the data would gain nothing.
        is_interrupted: Polled while a source waits for data. If it returns true, the source ends.
    """

    strategy: ShardingStrategy
    length: RunLength
    batch_multiple: int
    max_steps: int
    max_bytes: int
    needs_full_chunks: bool = False
    periods: tuple[int, ...] = ()
    get_spare_bytes: Callable[[Batch], int] | None = None
    is_interrupted: Callable[[], bool] = lambda: False

    def choose_capacity(self, batch_bytes: int, steps_per_epoch: int | None = None) -> int:
        """Returns the capacity of a chunk of batches of `batch_bytes` each."""
        limit = max(1, min(self.max_steps, self.max_bytes // batch_bytes))
        periods = [*self.periods, steps_per_epoch] if steps_per_epoch else self.periods
        if not self.needs_full_chunks and steps_per_epoch:
            return min(limit, 1 << (steps_per_epoch - 1).bit_length())  # rounded to compile less
        if not self.needs_full_chunks or not periods:
            return limit
        # Minimises the dispatches in a period: one for each full chunk and each remaining step.
        return min(range(limit, 0, -1), key=lambda capacity: sum(divmod(min(periods), capacity)))

    def choose_size(self, capacity: int, step: int) -> int:
        """Returns the number of batches to put in a chunk that starts at `step`."""
        if not self.needs_full_chunks:
            return capacity
        return min([capacity, *(period - step % period for period in self.periods)])

    def transfer_batches(self, batches: Batch) -> Batch:
        """Transfers this process's stacked batches to the devices."""
        if self.strategy.mesh is None:
            return dict(jax.device_put(batches))
        return dict(self.strategy.shard_batch(batches, axis=1))
