"""Rejecting a function term that reads the examples or the target elements that a batch masks."""

from collections.abc import Callable

import jax
from jax import Array

from ratioflax.data.batches import PADDING_MASK_KEY, Batch, split_microbatches
from ratioflax.data.masks import get_shared_array
from ratioflax.errors import ConfigError
from ratioflax.metrics.example_contexts import perturb_masked_examples
from ratioflax.objective.context import Context, ContextFunction
from ratioflax.objective.core import Objective, get_output_heads
from ratioflax.objective.function_context import (
    complete_context,
    make_masked_targets_message,
    perturb_masked_targets,
)
from ratioflax.objective.term import reduce_function_value
from ratioflax.parallel.batch_layout import merge_batch, partition_batch
from ratioflax.parallel.sharding_strategy import ShardingStrategy, jit_partitioned
from ratioflax.training.state import FlaxState
from ratioflax.training.step.forward import run_forward_pass
from ratioflax.utils.pytrees import is_traced

_TOLERANCE = 1e-3


def reject_terms_that_read_masked_values(
    state: FlaxState,
    objective: Objective,
    batch: Batch,
    strategy: ShardingStrategy,
    microbatch_count: int,
) -> None:
    """Raises `ConfigError` if a term changes with the values that `batch` masks.

    Masked examples are copies of one real example, which a plain mean would overweight.
    """
    has_mask = any(get_shared_array(batch, key) is not None for key in ("where", "weights"))
    if not has_mask or len(objective.losses) == len(objective.terms):
        return
    options = {"strategy": strategy, "microbatch_count": microbatch_count}
    changes = _compare_terms(state, objective, batch, **options)
    if is_traced(changes):
        return
    for name, (counts_examples, reads_elements) in jax.device_get(changes).items():
        if counts_examples:
            raise ConfigError(
                f"The function {name!r} returns a scalar that counts the examples that `where` or "
                "`weights` mask. Return a value per example, which is averaged over the unmasked "
                "ones, or reduce with where=context.rows."
            )
        if reads_elements:
            raise ConfigError(make_masked_targets_message(name))


@jit_partitioned
def _compare_terms(
    state: FlaxState,
    objective: Objective,
    batch: Batch,
    *,
    strategy: ShardingStrategy,
    microbatch_count: int,
) -> dict[str, tuple[Array, Array]]:
    """Returns whether each term changes with the masked examples, and with masked elements.

    It uses only the first microbatch, to save memory.
    """
    examples, broadcast = partition_batch(batch)
    examples = jax.tree.map(lambda x: x[0], split_microbatches(examples, microbatch_count))
    batch, heads = merge_batch(examples, broadcast), get_output_heads(objective)
    context = run_forward_pass(state, batch, training=True)[0]
    # Padding alone is a few examples of one batch, so it isn't held against a function.
    has_masked = (batch.get(PADDING_MASK_KEY, True) & ~context.rows).any() & context.rows.any()

    def compare_term(name: str, function: ContextFunction) -> tuple[Array, Array]:
        def compute_total(perturb: Callable[[Context], Context | None]) -> Array:
            completed = complete_context(context, heads, name)
            completed = perturb(completed) or completed
            return reduce_function_value(name, function(completed), completed).total

        total = compute_total(lambda context: context)
        by_examples, by_elements = (
            abs(compute_total(perturb) - total) > _TOLERANCE * abs(total)
            for perturb in (perturb_masked_examples, perturb_masked_targets)
        )
        value = jax.eval_shape(lambda: function(complete_context(context, heads, name)))
        is_scalar = not jax.tree.leaves(value)[0].ndim
        return has_masked & by_examples & is_scalar, by_elements

    terms = objective.terms.items()
    return {name: compare_term(name, term.function) for name, term in terms if term.function}
