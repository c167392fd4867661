"""The jitted functions that `fit` dispatches. Each donates the buffers of its state."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ratioflax.data.batches import Batch
from ratioflax.data.masks import count_unmasked_examples
from ratioflax.data.sources.chunking import get_capacity, select_batch
from ratioflax.objective.core import Objective
from ratioflax.objective.term_sums import get_term_names, stack_term_sums
from ratioflax.parallel.sharding_strategy import PartitionSpecs, ShardingStrategy
from ratioflax.training.state import FlaxState, Params, adapt_state, get_trainable_params
from ratioflax.training.step.finite_guard import detect_nonfinite_step, select_in_place_if_finite
from ratioflax.training.step.gradient import GradientResult, compute_gradient
from ratioflax.utils.pytrees import cast_tree_like
from ratioflax.utils.sharding import is_on_single_cpu

_MAX_CACHED_SIZE = 1 << 20  # the number of elements that stay in a CPU's cache

type _Carry = tuple[FlaxState, Array, Params]


class StepConfig(NamedTuple):
    """The static arguments of a compiled step."""

    strategy: ShardingStrategy
    specs: PartitionSpecs
    microbatch_count: int


class DispatchResult(NamedTuple):
    """The result of one dispatch.

    Attributes:
        is_finite: Whether all its steps were finite.
        step_sums: For each step, its flattened `stack_term_sums` and then its example count.
        grad_norm: The global norm of its last gradient.
    """

    is_finite: Array
    step_sums: Array
    grad_norm: Array


@functools.partial(jax.jit, static_argnames=("config", "length"), donate_argnames="state")
def run_steps(
    state: FlaxState,
    objective: Objective,
    batches: Batch,
    bounds: Array,
    *,
    config: StepConfig,
    length: int | None,
) -> tuple[FlaxState, FlaxState, DispatchResult]:
    """Runs many unguarded steps of a small state, with one finiteness check at the end.

    Args:
        state: The state before them.
        objective: What to minimise.
        batches: A chunk's stacked batches.
        bounds: The index of the first batch to use, and the number of batches.
        config: The sharding, and the number of microbatches.
        length: That number of batches again, if the loop needs a static trip count.

    Returns:
        The new state, a copy of the old one to roll back to, and the result.
    """

    def run_loop(
        state: FlaxState, objective: Objective, batches: Batch, bounds: Array
    ) -> tuple[FlaxState, DispatchResult]:
        def run_step(i: Array, carry: _Carry) -> _Carry:
            state, step_sums, grads = carry
            gradient, sums = _compute_gradient_at(state, objective, batches, bounds[0] + i, config)
            step_sums = lax.dynamic_update_index_in_dim(step_sums, sums, i, 0)
            return gradient.update_state(), step_sums, cast_tree_like(gradient.grads, grads)

        width = 3 * len(get_term_names(objective)) + 1
        # The loop carries the last gradient, so that only one norm is computed for all the steps.
        grads = jax.tree.map(jnp.zeros_like, get_trainable_params(adapt_state(state)))
        carry = state, jnp.zeros((length or get_capacity(batches), width)), grads
        new_state, sums, grads = lax.fori_loop(0, length or bounds[1], run_step, carry)
        is_finite = _is_step_finite(state, new_state, sums, config)
        return new_state, DispatchResult(is_finite, sums, _compute_global_norm(grads))

    arguments = state, objective, batches, bounds
    new_state, result = config.strategy.call_partitioned(run_loop, config.specs, *arguments)
    return new_state, jax.tree.map(jnp.copy, state), result


@functools.partial(jax.jit, static_argnames="config", donate_argnames="state")
def run_guarded_step(
    state: FlaxState,
    objective: Objective,
    batches: Batch,
    index: Array,
    was_finite: Array,
    *,
    config: StepConfig,
) -> tuple[FlaxState, DispatchResult]:
    """Runs one step of a large state in place, and changes nothing unless it is finite.

    `was_finite` is whether the previous step was finite. The steps that are queued behind a
    non-finite one do nothing, so the host finds the state as it was at the failure.
    """

    def run_step(
        state: FlaxState, objective: Objective, batches: Batch, index: Array, was_finite: Array
    ) -> tuple[FlaxState, DispatchResult]:
        gradient, sums = _compute_gradient_at(state, objective, batches, index, config)
        new_state = gradient.update_state()
        is_finite = was_finite & _is_step_finite(state, new_state, sums, config)
        state = select_in_place_if_finite(is_finite, new_state, state, gradient.update_state)
        return state, DispatchResult(is_finite, sums[None], _compute_global_norm(gradient.grads))

    arguments = state, objective, batches, index, was_finite
    return config.strategy.call_partitioned(run_step, config.specs, *arguments)


def _is_step_finite(old: FlaxState, new: FlaxState, sums: Array, config: StepConfig) -> Array:
    return detect_nonfinite_step(old, new, sums, is_sharded=config.strategy.mesh is not None) == 0


def _compute_gradient_at(
    state: FlaxState, objective: Objective, batches: Batch, index: Array, config: StepConfig
) -> tuple[GradientResult[FlaxState], Array]:
    """Returns the gradient for one batch of a chunk, and its entry of `step_sums`."""
    batch = select_batch(batches, index)
    batch, objective = config.strategy.constrain_batch(batch), objective.at_step(state.step)
    gradient = compute_gradient(state, objective, batch, config.microbatch_count)
    sums = stack_term_sums(objective, gradient.totals)
    return gradient, jnp.append(sums, count_unmasked_examples(batch))


def _compute_global_norm(grads: Params) -> Array:
    def sum_squares(x: Array) -> Array:
        return jnp.sum(jnp.abs(x).astype(jnp.float32) ** 2)

    total = jnp.zeros((), jnp.float32)
    for leaf in jax.tree.leaves(grads):
        if leaf.ndim > 1 and leaf.size > _MAX_CACHED_SIZE and is_on_single_cpu(leaf):
            total += lax.map(sum_squares, leaf).sum()  # XLA would materialise all the squares
        else:
            total += sum_squares(leaf)
    return jnp.sqrt(total)


@jax.jit
def copy_state(state: FlaxState) -> FlaxState:
    """Returns a copy of the state in new buffers, which may then be donated."""
    copied: FlaxState = jax.tree.map(jnp.copy, state)
    return copied
