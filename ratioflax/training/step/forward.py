"""The forward pass, which produces the `Context` that terms and metrics are computed from."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from ratioflax.data.batches import Batch, count_examples
from ratioflax.data.masks import get_example_mask, replace_masked_examples
from ratioflax.models.auxiliary_losses import sum_auxiliary_losses
from ratioflax.models.interface import CallMode, ExampleMask, ModelResult, Variables
from ratioflax.models.parameter_paths import merge_frozen
from ratioflax.objective.context import Context
from ratioflax.parallel.partitioning import activate_axis_rules
from ratioflax.training.state import (
    FlaxState,
    adapt_state,
    collect_variables,
    get_evaluation_params,
    get_model_adapter,
    get_step_key,
)


def run_forward_pass(
    flax_state: FlaxState, batch: Batch, key: Array | None = None, *, training: bool
) -> tuple[Context, Variables]:
    """Applies the model to a batch. Masked examples affect neither gradients nor statistics.

    Args:
        flax_state: The model.
        batch: Arrays of shape `[B, ...]`.
        key: The PRNG key. By default, that of the state's step.
        training: Whether to run in training mode, and not with the evaluation parameters.

    Returns:
        The context, and the model's updated variables.
    """
    state = adapt_state(flax_state)
    key = get_step_key(state) if key is None else key
    example_count, mask = count_examples(batch), get_example_mask(batch)
    params = state.params if training else get_evaluation_params(state)
    variables = collect_variables(state, training=training)
    mode = CallMode(training, frozen=state.frozen, call=state.call, key=key)

    def apply_model(inputs: object, mode: CallMode = mode) -> ModelResult:
        with activate_axis_rules(state.partitioning, params):
            return get_model_adapter(state).apply_model(variables, inputs, mode)

    inputs = replace_masked_examples(batch)["inputs"]
    example_mask = ExampleMask.from_variables(mask, variables)
    result = apply_model(inputs, replace(mode, example_mask=example_mask))

    def call_model(inputs: object, *, key: Array, train: bool) -> object:
        # Other inputs than the batch's, such as boundary points, have no masked examples.
        leaves = jax.tree.leaves(inputs)
        is_masked = train and all(jnp.shape(x)[:1] == (example_count,) for x in leaves)
        call_mask = example_mask if is_masked else None
        call_mode = replace(mode, training=train, key=key, example_mask=call_mask)
        return apply_model(inputs, call_mode).outputs

    context = Context(
        outputs=result.outputs,
        predictions=None,  # `complete_context` adds what only the user's functions need
        batch=batch,
        rows=jnp.ones(example_count, bool) if mask is None else mask,
        params=params,
        step=jnp.asarray(state.step),
        key=key,
        sown=result.sown,
        auxiliary=sum_auxiliary_losses(result, apply_model, inputs),
        model=call_model,
    )
    updated = {k: merge_frozen(v, variables[k], state.frozen) for k, v in result.variables.items()}
    return context, updated
