"""Diagnosing why a step isn't finite."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ratioflax.data.batches import Batch, count_examples, split_microbatches
from ratioflax.data.masks import compute_example_weights, replace_masked_examples
from ratioflax.errors import ConfigError, DomainError
from ratioflax.objective.core import (
    AUXILIARY_TERM,
    UNNAMED_TERM,
    Objective,
    annotate_term_errors,
    get_loss_arguments,
)
from ratioflax.objective.selectors import TargetArrays
from ratioflax.parallel.batch_layout import merge_batch, partition_batch
from ratioflax.parallel.multiprocess import is_replicated_across_processes
from ratioflax.parallel.sharding_strategy import ShardingStrategy, jit_partitioned
from ratioflax.training.state import FlaxState
from ratioflax.training.step.forward import run_forward_pass
from ratioflax.utils.pytrees import is_traced

type LossInputs = dict[str, tuple[Array, TargetArrays]]
"""The output and the target arrays of each loss, by the name of its term."""

_OVERFLOW_HINT = (
    "overflows. Start at the targets' scale with loss.centered(targets), lower the learning "
    "rate, or use a more robust loss such as huber_log"
)
_CAUSES = {
    "inputs": "the inputs contain NaN or infinity. Impute those, or mask the examples with `where`",
    "targets": "the targets contain NaN. Mask those with `where`",
    "outputs": "the model's outputs aren't finite. Try a lower learning rate",
}


def require_replicated_objective(objective: Objective, strategy: ShardingStrategy) -> None:
    """Raises `ConfigError` if the processes' losses differ, which no executable would detect."""
    if not strategy.is_multiprocess:
        return
    if not is_replicated_across_processes(jax.tree.map(np.float32, objective)):
        raise ConfigError(
            f"The processes have different losses; this one has {objective.losses}. Call "
            "`centered` on targets that all processes have, and not on each one's shard, or set "
            "the same output_scale in each."
        )


def compute_loss_inputs(
    state: FlaxState, objective: Objective, batch: Batch, microbatch_count: int, training: bool
) -> tuple[LossInputs, dict[str, Array]]:
    """Returns each loss's inputs and each term's sum, in no more memory than a step needs."""
    objective = objective.at_step(state.step)

    def run_microbatch(batch: Batch) -> tuple[LossInputs, dict[str, Array]]:
        context, _ = run_forward_pass(state, batch, training=training)
        sums = {name: totals.total for name, totals in objective.totals(context).items()}
        return {x: get_loss_arguments(objective, x, context)[1:] for x in objective.losses}, sums

    if microbatch_count == 1:
        return run_microbatch(batch)
    example_count, (examples, broadcast) = count_examples(batch), partition_batch(batch)

    def merge_microbatches(x: Array) -> Array:
        if x.shape[1] == 1 and example_count > microbatch_count:
            return x[0]  # a broadcast mask
        return lax.collapse(x.swapaxes(0, 1), 0, 2)[:example_count]

    microbatches = split_microbatches(examples, microbatch_count)
    inputs, sums = lax.map(lambda x: run_microbatch(merge_batch(x, broadcast)), microbatches)
    return jax.tree.map(merge_microbatches, inputs), jax.tree.map(jnp.sum, sums)


def _is_finite(tree: object, where: Array | None = None) -> Array:
    is_masked = False if where is None else where == 0
    checks = [(jnp.isfinite(x) | is_masked).all() for x in jax.tree.leaves(tree)]
    return jnp.all(jnp.array(checks, bool))


@jit_partitioned
def _inspect_batch(
    state: FlaxState,
    objective: Objective,
    batch: Batch,
    *,
    strategy: ShardingStrategy,
    microbatch_count: int,
    training: bool,
) -> tuple[LossInputs, dict[str, Array], dict[str, Array]]:
    inputs, sums = compute_loss_inputs(state, objective, batch, microbatch_count, training)
    is_finite = dict.fromkeys(("targets", "outputs"), jnp.array(True))
    is_finite["inputs"] = _is_finite(replace_masked_examples(batch)["inputs"])
    is_finite["weights"] = _is_finite(compute_example_weights(batch))
    for name, (output, arrays) in inputs.items():
        is_finite["targets"] &= _is_finite(arrays["targets"], arrays["where"])
        is_finite["outputs"] &= _is_finite(output, arrays["where"])
        # An infinite output is a step to skip, and not a domain error.
        inputs[name] = jax.tree.map(lambda x: jnp.where(jnp.isinf(x), jnp.nan, x), output), arrays
    return inputs, is_finite, sums


def diagnose_batch(
    state: FlaxState,
    objective: Objective,
    batch: Batch,
    strategy: ShardingStrategy,
    microbatch_count: int = 1,
    training: bool = True,
) -> str | None:
    """Returns the likeliest cause if the batch's step isn't finite, or `None` under a trace.

    Raises:
        DomainError: If the batch or its predictions are outside a loss's domain.
    """
    options = {"strategy": strategy, "microbatch_count": microbatch_count, "training": training}
    inputs, is_finite, sums = _inspect_batch(state, objective, batch, **options)
    if is_traced(inputs, is_finite):
        return None
    objective = objective.at_step(int(state.step))  # raises if a schedule has left its range
    for name, loss in objective.losses.items():
        output, arrays = inputs[name]
        with annotate_term_errors(name):
            loss.check(output, **arrays)
    if not is_finite["weights"]:
        raise DomainError("Every weight must be finite and not negative.")
    for key, cause in _CAUSES.items():
        if not is_finite[key]:
            return cause
    for name, total in sums.items():
        if not np.isfinite(total):
            return _describe_nonfinite_term(name, objective)
    return "the gradient or the update isn't finite. Try a lower learning rate"


def _describe_nonfinite_term(name: str, objective: Objective) -> str:
    if name == UNNAMED_TERM:
        return f"the loss {_OVERFLOW_HINT}"
    if name in objective.losses:
        return f"the term {name!r} {_OVERFLOW_HINT}"
    if name == AUXILIARY_TERM:
        return "a loss that the model sows isn't finite"
    return f"the function {name!r} returns NaN or infinity"
