"""Warnings about a model that starts far from its targets, or ends no better than a constant."""

import math
import os
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array, lax

from ratioflax.data.batches import Batch, count_examples
from ratioflax.data.sources.chunking import Chunk, select_batch
from ratioflax.errors import TrainingWarning
from ratioflax.objective.core import Objective
from ratioflax.parallel.batch_layout import partition_batch
from ratioflax.parallel.sharding_strategy import ShardingStrategy, jit_partitioned
from ratioflax.training.loop.baseline_comparison import (
    MIN_EXAMPLE_COUNT,
    BaselineComparison,
    compare_with_baseline,
)
from ratioflax.training.state import FlaxState
from ratioflax.training.step.diagnostics import LossInputs, compute_loss_inputs
from ratioflax.training.step.mask_check import reject_terms_that_read_masked_values

_MAX_SAMPLE_EXAMPLES, _MAX_SAMPLE_ELEMENTS = 1024, 1 << 16
_PACKAGE_PREFIX = f"{Path(__file__).parents[2]}{os.sep}"


def emit_training_warning(message: str | None) -> None:
    """Issues a `TrainingWarning` at the user's call, in process 0 only, if there is a message."""
    if message and jax.process_index() == 0:
        warnings.warn(message, TrainingWarning, skip_file_prefixes=(_PACKAGE_PREFIX,))


class SanityChecker:
    """Checks states on the first batches of a run, one batch at a time as in training."""

    def __init__(
        self, objective: Objective, chunk: Chunk, strategy: ShardingStrategy, microbatch_count: int
    ) -> None:
        self._objective, self._batches = objective, chunk.batches
        leaves = jax.tree.leaves(chunk.batches.get("targets", partition_batch(chunk.batches, 1)[0]))
        sample_size = _choose_sample_size(max(math.prod(x.shape[2:]) for x in leaves))
        self._step_options = strategy, microbatch_count
        self._options = {"strategy": strategy, "microbatch_count": microbatch_count}
        self._options["batch_count"] = min(chunk.size, max(1, sample_size // leaves[0].shape[1]))

    def check_function_terms(self, state: FlaxState) -> None:
        """Raises `ConfigError` for a function that counts the first batch's masked examples."""
        if len(self._objective.losses) < len(self._objective.terms):
            batch, options = select_batch(self._batches, 0), self._step_options
            reject_terms_that_read_masked_values(state, self._objective, batch, *options)

    def warn_if_off_scale(self, state: FlaxState) -> None:
        """Warns for each loss whose predictions are far from its targets."""
        for name, comparison in self._compute_comparisons(state).items():
            loss = self._objective.losses[name]
            emit_training_warning(comparison.describe_scale_mismatch(name, loss))

    def warn_if_no_better_than_constant(self, state: FlaxState) -> None:
        """Warns for each loss on which the model doesn't beat the best constant."""
        for name, comparison in self._compute_comparisons(state).items():
            emit_training_warning(comparison.describe_underfit(name))

    def _compute_comparisons(self, state: FlaxState) -> dict[str, BaselineComparison]:
        if not self._objective.losses:
            return {}
        comparisons = _compare_on_sample(state, self._objective, self._batches, **self._options)
        return dict(jax.device_get(comparisons))


def _choose_sample_size(example_size: int) -> int:
    limit = min(_MAX_SAMPLE_EXAMPLES, _MAX_SAMPLE_ELEMENTS // max(1, example_size))
    return max(MIN_EXAMPLE_COUNT, limit)


@jit_partitioned
def _compare_on_sample(
    state: FlaxState,
    objective: Objective,
    batches: Batch,
    *,
    strategy: ShardingStrategy,
    microbatch_count: int,
    batch_count: int,
) -> dict[str, BaselineComparison]:
    def compute_batch_inputs(index: Array) -> LossInputs:
        batch = select_batch(batches, index)
        inputs, _ = compute_loss_inputs(state, objective, batch, microbatch_count, False)
        # The batches of an iterable may differ in a broadcast mask, so the sample can't share one.
        count = count_examples(batch)
        return dict(jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape[1:])), inputs))

    inputs = lax.map(compute_batch_inputs, jnp.arange(batch_count))
    comparisons = {}
    for name, loss in objective.at_step(state.step).losses.items():
        size = _choose_sample_size(math.prod(inputs[name][0].shape[2:]))
        sample = jax.tree.map(lambda x, size=size: lax.collapse(x, 0, 2)[:size], inputs[name])
        comparisons[name] = compare_with_baseline(loss, *sample)
    return comparisons
