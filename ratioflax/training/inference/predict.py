"""Prediction, a batch at a time."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from ratioflax.data.batches import PADDING_MASK_KEY, Batch, Indices, count_examples, pad_batch
from ratioflax.data.frames import align_columns
from ratioflax.data.sources.arrays import ArraySource, ArraySubset, convert_to_subset
from ratioflax.errors import ConfigError, DomainError
from ratioflax.objective.conversion import ObjectiveLike, convert_to_objective
from ratioflax.objective.core import Objective, get_output_heads
from ratioflax.objective.output_heads import OutputHeads
from ratioflax.objective.selectors import has_batch_axis, require_batch_axis
from ratioflax.parallel.sharding_strategy import Mesh, ShardingStrategy, jit_partitioned
from ratioflax.training.hardware import start_host_transfer
from ratioflax.training.head_recording import resolve_objective, split_heads
from ratioflax.training.inference.batch_keys import (
    KeyIndex,
    get_batch_key,
    make_key_index,
    require_seed,
)
from ratioflax.training.inference.batch_size import choose_batch_size
from ratioflax.training.state import FlaxState
from ratioflax.training.state_transfer import shard_state
from ratioflax.training.step.diagnostics import require_replicated_objective
from ratioflax.training.step.forward import run_forward_pass
from ratioflax.utils.arrays import Values
from ratioflax.utils.validation import require_positive_integers

Predictions = Any
"""An array or a Quantity, or a mapping of them with the structure of the model's outputs."""


def compute_batch_predictions(
    state: FlaxState, heads: OutputHeads, batch: Batch, key: Array | None = None
) -> Predictions:
    """Returns the predictions for one batch, with the model in evaluation mode."""
    context, _ = run_forward_pass(state, batch, key, training=False)
    predictions: Predictions = heads.predict(context.outputs, batch.get("scale"))
    if isinstance(predictions, Mapping):
        # An entry without a batch axis, such as a penalty, is no prediction.
        names = {head.selector.output for head in heads.heads}
        predictions = {
            k: v for k, v in predictions.items() if k in names or has_batch_axis(v, batch)
        }
    require_batch_axis(predictions, batch)
    return predictions


@jit_partitioned
def _predict_batch(
    state: FlaxState,
    heads: OutputHeads,
    key_index: KeyIndex,
    batch: Batch,
    *,
    strategy: ShardingStrategy,
) -> Predictions:
    key = get_batch_key(state, key_index)
    return compute_batch_predictions(state, heads, strategy.constrain_batch(batch), key)


def prepare_prediction[State: FlaxState](
    state: State, loss: ObjectiveLike | None, inputs: object, scale: Values | None
) -> tuple[State, Objective, ArraySubset]:
    """Returns the state without its recorded heads, the objective with them, and the host data."""
    state, recorded = split_heads(state)
    objective = resolve_objective(recorded, convert_to_objective(loss))
    get_output_heads(objective).check_scale(scale)
    if recorded is not None:
        recorded.require_same_scale({"scale": scale})
        inputs = align_columns(inputs, recorded.column_names)
    return state, objective, _validate_inputs(inputs, scale)


def _validate_inputs(inputs: object, scale: Values | None) -> ArraySubset:
    """Returns `inputs` and `scale` as validated host arrays."""
    if isinstance(inputs, Mapping) and {"inputs", "targets"} <= inputs.keys():
        raise ConfigError('This takes the inputs alone, and not a batch. Pass batch["inputs"].')
    is_leaf = not jax.tree_util.is_tree_node(type(inputs))
    if is_leaf and isinstance(inputs, Iterable) and not hasattr(inputs, "shape"):
        raise TypeError(
            f"The inputs must be arrays, not a {type(inputs).__name__}. For an iterable, predict a "
            "batch at a time."
        )
    data = convert_to_subset({"inputs": inputs, "scale": scale})
    for values in jax.tree.leaves(data.arrays.get("scale")):
        if values.size and not 0 < values.min() <= values.max() < np.inf:
            raise DomainError("Every example's scale must be finite and positive.")
    return data


def predict(
    state: FlaxState,
    loss: ObjectiveLike | None,
    inputs: object,
    *,
    scale: Values | None = None,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    seed: int = 0,
) -> Predictions:
    """Predicts for each example of `inputs`, in the targets' scale and unit.

    On several hosts, every process calls this and gets the predictions for the inputs it passed.

    Args:
        state: The model.
        loss: `None` for the heads that the state has recorded. For a state without any, the loss
            that it was trained on, which defines each head's link and `output_scale`.
        inputs: An array of shape `[N, ...]`, or any pytree of such arrays. A data frame's columns
            are matched by name with those of training.
        scale: Each example's scale, of shape `[N]`, if the model was trained with one.
        batch_size: The number of examples at a time. By default it is chosen from the model's
            activations and the device's memory.
        mesh: By default, the one that the state is on.
        seed: Seeds a model that is random in evaluation. Each batch gets its own key.

    Returns:
        NumPy arrays of shape `[N, ...]`, or Quantities of them, in the structure and shapes of the
        model's outputs. Quantiles are in the order of their levels, and never cross.

    Raises:
        ConfigError: If `inputs` is a whole batch, or if `loss`, `scale` or the columns differ from
            what the state has recorded.
        DomainError: If `scale` isn't finite and positive.
        ShapeError: If the outputs have no batch axis.

    Examples:
        >>> import optax
        >>> from flax import linen
        >>> state = rf.create_state(linen.Dense(1), optax.sgd(0.1), jnp.zeros((1, 4)))
        >>> loss = rf.get_loss("huber_log", link="exp", output_scale=250)
        >>> rf.predict(state, loss, jnp.zeros((2, 4))).tolist()
        [[250.0], [250.0]]
    """
    require_positive_integers(batch_size=batch_size)
    require_seed(seed)
    state, objective, data = prepare_prediction(state, loss, inputs, scale)
    strategy = ShardingStrategy.from_state(state, mesh)
    require_replicated_objective(objective, strategy)
    state, heads = shard_state(state, strategy), get_output_heads(objective)
    source = ArraySource(data, strategy, is_replicated=False)
    arguments = state, heads, make_key_index(seed, 0)
    chooser = functools.partial(choose_batch_size, _predict_batch, arguments, strategy, batch_size)
    batches: Iterable[Batch] = source.iterate_batches(chooser)
    if source.steps_per_epoch == 0:  # a batch of padding determines the outputs' shapes
        batches = [pad_batch(data.read_examples(slice(0)), strategy.local_shard_count)]
    results, pending = [], None
    for index, batch in enumerate(batches):
        # Examples are independent in evaluation mode, so the model needs no padding mask.
        unmasked = {key: value for key, value in batch.items() if key != PADDING_MASK_KEY}
        arguments = state, heads, make_key_index(seed, index)
        predictions = _predict_batch(*arguments, strategy.shard_batch(unmasked), strategy=strategy)
        start_host_transfer(predictions)
        if pending is not None:
            results.append(_fetch_local_predictions(*pending, strategy))
        pending = predictions, batch
    assert pending is not None
    results.append(_fetch_local_predictions(*pending, strategy))
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *results)


def _fetch_local_predictions(
    predictions: Predictions, batch: Batch, strategy: ShardingStrategy
) -> Predictions:
    """Returns the predictions for this process's examples on the host, without the padding."""
    padded_count = count_examples(batch)
    count = int(batch[PADDING_MASK_KEY].sum()) if PADDING_MASK_KEY in batch else padded_count
    index: slice | Indices = slice(count)
    if strategy.is_multiprocess:
        global_count = padded_count // strategy.local_shard_count * strategy.global_shard_count
        index = strategy.get_local_indices(global_count)[:count]
    return jax.tree.map(lambda x: np.asarray(x)[index], predictions)
