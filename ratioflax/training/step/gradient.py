"""The objective's gradient, with gradient accumulation over microbatches and mapped devices.

Every interface runs this one function: `make_train_step`, `fit` and the commands, under `jit`,
a mesh, `pmap` or `shard_map`.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ratioflax.data.batches import Batch, split_microbatches
from ratioflax.data.masks import count_unmasked_examples, get_example_mask
from ratioflax.loss.reduction import Totals
from ratioflax.models.batch_norm import override_momentum
from ratioflax.models.interface import Variables
from ratioflax.models.parameter_paths import drop_frozen
from ratioflax.objective.core import Objective, get_term_weights
from ratioflax.parallel.batch_layout import merge_batch, partition_batch
from ratioflax.training.averaging import compute_statistics_rate
from ratioflax.training.state import (
    FlaxState,
    Params,
    TrainState,
    adapt_state,
    get_ema_rates,
    get_evaluation_state,
    get_step_key,
    get_trainable_params,
    merge_trainable_params,
)
from ratioflax.training.step.forward import run_forward_pass
from ratioflax.training.step.update import reject_dynamic_scale, run_optimizer_step
from ratioflax.utils.pytrees import cast_tree_like

type AxisName = Hashable | None
type TermTotals = dict[str, Totals]
type _KeyedBatch = tuple[Batch, Array]  # a batch or microbatch, and its PRNG key


class GradientResult[State: FlaxState](NamedTuple):
    """The gradient of one step.

    Attributes:
        grads: The gradient with respect to the parameters that aren't frozen.
        totals: Each term's sum and normaliser over the global batch.
        value: The weighted sum of the terms' means.
        update_state: Returns the state after the optimiser's step, whether it is finite or not.
    """

    grads: Params
    totals: TermTotals
    value: Array
    update_state: Callable[[], State]


def compute_gradient[State: FlaxState](
    flax_state: State,
    objective: Objective,
    batch: Batch,
    microbatch_count: int = 1,
    axis_name: AxisName = None,
) -> GradientResult[State]:
    """Differentiates an objective whose schedules have been resolved by `at_step`.

    Each term's normaliser is computed once, over the global batch. The gradients of microbatches
    and devices then add up, however each term's mask is distributed over them.
    """
    reject_dynamic_scale(flax_state)
    state = adapt_state(flax_state)
    batch, broadcast = partition_batch(batch)
    function, key = _ObjectiveFunction(state, objective, axis_name, broadcast), get_step_key(state)
    if axis_name is not None:
        key = jax.random.fold_in(key, lax.axis_index(axis_name))
    params, microbatches = get_trainable_params(state), None
    if microbatch_count > 1:
        keys = jax.random.split(key, microbatch_count)
        microbatches = split_microbatches(batch, microbatch_count), keys

    def compute_global_totals(params: Params) -> TermTotals:
        if microbatches is None:
            return function.compute_totals(params, state.variables, (batch, key))[0]
        stacked = lax.map(
            lambda x: function.compute_totals(params, state.variables, x)[0], microbatches
        )
        return dict(jax.tree.map(jnp.sum, stacked))

    def compute_value(params: Params) -> Array:  # for an optimiser with a line search
        return function.combine_totals(compute_global_totals(function.average_over_axis(params)))

    if microbatches is None:
        grads, totals, variables = function.compute_grads(params, state.variables, (batch, key))
    else:
        # Only the normalisers are used. They don't depend on the model, so XLA removes this pass.
        batch_totals = compute_global_totals(params)
        grads, totals, variables = function.accumulate_grads(params, microbatches, batch_totals)
    # For a complex parameter, JAX returns the conjugate of the direction of steepest ascent.
    grads = jax.tree.map(lambda g: g.conj() if jnp.iscomplexobj(g) else g, grads)
    value = function.combine_totals(totals)
    extra_args = {"value": value, "grad": grads, "value_fn": compute_value}
    updated = dataclasses.replace(state, variables=variables)
    if state.average is not None and state.average_statistics is not None:
        # This pass is outside `update_state`, which a guarded step calls twice.
        stepped = adapt_state(run_optimizer_step(updated, flax_state, grads, **extra_args))
        statistics = function.measure_average_statistics(stepped, (batch, key), microbatches)
        updated = updated.replace(average_statistics=statistics)

    def update_state() -> State:
        return run_optimizer_step(updated, flax_state, grads, **extra_args)

    return GradientResult(grads, totals, value, update_state)


class _ObjectiveFunction(NamedTuple):
    """The objective as a function of the trainable parameters."""

    state: TrainState
    objective: Objective
    axis_name: AxisName
    broadcast: Batch  # the entries that all microbatches share

    def compute_totals(
        self, params: Params, variables: Variables, keyed_batch: _KeyedBatch
    ) -> tuple[TermTotals, Variables]:
        """Returns each term's totals over all devices, and the model's updated variables."""
        examples, key = keyed_batch
        batch = merge_batch(examples, self.broadcast)
        all_params = merge_trainable_params(self.state, params)
        state = dataclasses.replace(self.state, params=all_params, variables=variables)
        context, updated = run_forward_pass(state, batch, key, training=True)
        totals = self.objective.totals(context)
        if self.axis_name is not None:
            # Summing here and averaging the gradient afterwards is right under pmap and shard_map.
            totals = lax.psum(totals, self.axis_name)
        return totals, _sync_variables(variables, lax.stop_gradient(updated), batch, self.axis_name)

    def combine_totals(self, totals: TermTotals, batch_totals: TermTotals | None = None) -> Array:
        """Returns the weighted sum of the terms, each over its normaliser in `batch_totals`."""
        weights, batch_totals = get_term_weights(self.objective), batch_totals or totals
        means = {k: Totals(v.total, batch_totals[k].weight).mean for k, v in totals.items()}
        return jnp.stack([weights[name] * mean for name, mean in means.items()]).sum()

    def average_over_axis(self, tree: Params) -> Params:
        """Returns the mean over the mapped devices."""
        return tree if self.axis_name is None else lax.pmean(tree, self.axis_name)

    def compute_grads(
        self,
        params: Params,
        variables: Variables,
        keyed_batch: _KeyedBatch,
        batch_totals: TermTotals | None = None,
    ) -> tuple[Params, TermTotals, Variables]:
        """Differentiates one batch's or microbatch's contribution to the objective."""

        def compute_value(params: Params) -> tuple[Array, tuple[TermTotals, Variables]]:
            totals, updated = self.compute_totals(params, variables, keyed_batch)
            return self.combine_totals(totals, batch_totals), (totals, updated)

        grads, (totals, updated) = jax.grad(compute_value, has_aux=True)(params)
        return self.average_over_axis(grads), totals, updated

    def accumulate_grads(
        self, params: Params, microbatches: _KeyedBatch, batch_totals: TermTotals
    ) -> tuple[Params, TermTotals, Variables]:
        """Scans `compute_grads` over stacked microbatches, and sums in float32 or wider."""

        def add_microbatch(
            carry: tuple[Params, Variables], microbatch: _KeyedBatch
        ) -> tuple[tuple[Params, Variables], TermTotals]:
            summed, variables = carry
            grads, totals, updated = self.compute_grads(params, variables, microbatch, batch_totals)
            return (cast_tree_like(jax.tree.map(jnp.add, summed, grads), summed), updated), totals

        zeros = jax.tree.map(lambda p: jnp.zeros_like(p, jnp.result_type(p, "f")), params)
        carry = zeros, self.state.variables
        (summed, updated), stacked = lax.scan(add_microbatch, carry, microbatches)
        return cast_tree_like(summed, params), jax.tree.map(jnp.sum, stacked), updated

    def measure_average_statistics(
        self, new_state: TrainState, keyed_batch: _KeyedBatch, microbatches: _KeyedBatch | None
    ) -> Variables:
        """Returns the `average_statistics` of `new_state`, by one more forward pass.

        Running statistics that move at `rate` lag `1 / rate` steps behind the parameters. So the
        pass uses `old + (new - old) / rate`, whose running mean is exactly the new average. With
        `ema`, that lies between the old average and the parameters.
        """
        state, params = self.state, get_trainable_params(self.state)
        rate = compute_statistics_rate(new_state.step, get_ema_rates(state, new_state))

        def extrapolate_leaf(old: Array, new: Array, param: Array) -> Array:
            # The change of a schedule-free average in half precision is mostly rounding error.
            return old + (new - old) / rate if state.ema or param.dtype == new.dtype else new

        extrapolated = jax.tree.map(extrapolate_leaf, state.average, new_state.average, params)
        params = cast_tree_like(extrapolated, params)

        def update_variables(variables: Variables, batch: _KeyedBatch) -> tuple[Variables, None]:
            return self.compute_totals(params, variables, batch)[1], None

        variables = get_evaluation_state(state).variables
        if microbatches is None:
            with override_momentum(1 - rate):
                variables, _ = update_variables(variables, keyed_batch)
        else:
            with override_momentum((1 - rate) ** (1 / len(microbatches[1]))):
                variables, _ = lax.scan(update_variables, variables, microbatches)
        statistics = drop_frozen(variables["batch_stats"], state.frozen)
        return cast_tree_like(statistics, state.average_statistics)  # type: ignore[no-any-return]


def _sync_variables(old: Variables, new: Variables, batch: Batch, axis_name: AxisName) -> Variables:
    """Averages mutable variables over `axis_name`, weighted by each device's unmasked examples.

    Without `axis_name`, a fully masked batch leaves the variables unchanged.
    """
    if axis_name is None and get_example_mask(batch) is None:
        return new
    count = count_unmasked_examples(batch)

    def sync_variable(old: Array, new: Array) -> Array:
        if axis_name is None:
            return jnp.where(count > 0, new, old)
        if not jnp.issubdtype(new.dtype, jnp.floating):
            return jnp.asarray(lax.pmax(new, axis_name))
        change = jnp.where((count == 0) | (new == old), 0, count * (new - old))
        totals: Totals = lax.psum(Totals(change, count), axis_name)
        return (old + totals.mean).astype(old.dtype)

    return dict(jax.tree.map(sync_variable, old, new))
