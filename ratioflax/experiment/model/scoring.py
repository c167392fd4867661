"""The metrics of final predictions, which are computed without a model."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ratioflax.data.batches import Batch, count_examples, load_batch
from ratioflax.data.masks import replace_masked_examples
from ratioflax.errors import DomainError
from ratioflax.experiment.datasets.interface import Split
from ratioflax.experiment.model.fitted_heads import FloatArray
from ratioflax.experiment.run_metadata import RunMetadata
from ratioflax.metrics.collection import MetricCollection
from ratioflax.metrics.totals import Metrics
from ratioflax.objective.context import Context
from ratioflax.objective.conversion import convert_to_objective
from ratioflax.objective.core import (
    Objective,
    annotate_term_errors,
    attach_heads,
    get_output_heads,
    get_selector,
)

TermArrays = dict[str, FloatArray]
"""An array for each loss term, by name."""


Scores = dict[str, Any]


def score_predictions(
    metadata: RunMetadata, batches: Iterable[tuple[TermArrays, Batch]], split: Split | None = None
) -> Scores:
    """Returns the loss terms and metrics, without the functions, which need the model.

    Args:
        metadata: The run.
        batches: Pairs of final predictions and their labels.
        split: The split of `batches`, if the totals of its other processes must be added.

    Raises:
        DomainError: If a term is NaN.
    """
    if not metadata.heads:
        return {}
    has_single_output = len(metadata.distinct_heads) == 1
    objective = _make_prediction_objective(metadata, has_single_output)
    metrics = MetricCollection.from_argument(metadata.config.make_metrics(trusted_modules=()))

    def score_batch(predictions: TermArrays, labels: Batch) -> Metrics:
        outputs = {metadata.get_output_key(name): value for name, value in predictions.items()}
        batch = {key: value for key, value in labels.items() if key not in ("scale", "extras")}
        batch["inputs"] = next(iter(outputs.values())) if has_single_output else outputs
        loaded_batch = load_batch(batch)
        totals: Metrics = _compute_totals(objective, metrics, loaded_batch, metadata.steps)
        if np.isnan(np.asarray(totals.terms)).any():
            _raise_domain_error(objective.at_step(metadata.steps), loaded_batch)
        return totals

    total = merge_in_float64(score_batch(*pair) for pair in batches if count_examples(pair[0]))
    scores: Scores = merge_in_float64(split.gather_shards(total) if split else [total]).compute()
    if metadata.config.function_paths:
        del scores["loss"]
    return scores


def merge_in_float64(totals: Iterable[Metrics]) -> Metrics:
    """Merges one or more totals on the host."""
    host_totals = (jax.tree.map(lambda x: np.asarray(x, float), tree) for tree in totals)
    merged: Metrics = functools.reduce(Metrics.merge, host_totals)
    return merged


def _make_prediction_objective(metadata: RunMetadata, has_single_output: bool) -> Objective:
    """Returns the loss terms on final predictions, which with `quantiles` score column 0."""
    losses = {name: metadata.make_prediction_loss(name) for name in metadata.heads}
    if metadata.config.objective:
        keys = {x: None if has_single_output else metadata.get_output_key(x) for x in losses}
        objective = Objective(**{k: metadata.make_term(k, v, keys[k]) for k, v in losses.items()})
    else:
        objective = convert_to_objective(*losses.values())
    heads = get_output_heads(metadata.attach_heads(objective))
    return attach_heads(
        objective, heads, tuple(objective.terms) if metadata.config.quantiles else ()
    )


@jax.jit
def _compute_totals(
    objective: Objective, metrics: MetricCollection, batch: Batch, step: jax.Array
) -> Metrics:
    """Returns the totals for a batch whose `inputs` are the predictions."""
    context = Context(
        outputs=replace_masked_examples(batch)["inputs"],
        batch=batch,
        step=step,
        auxiliary=None,
        # Only functions read the other fields.
        predictions=None,
        rows=jnp.ones(count_examples(batch), bool),
        params={},
        key=jax.random.key(0),
        sown={},
        model=lambda inputs: inputs,
    )
    return metrics.compute_totals(objective.at_step(step), context)


def _raise_domain_error(objective: Objective, batch: Batch) -> None:
    """Raises the most specific error for a batch on which a term is NaN."""
    for name, loss in objective.losses.items():
        predictions, labels = get_selector(objective, name).get_loss_arguments(
            batch["inputs"], batch
        )
        with annotate_term_errors(name):
            loss.check(predictions, **labels)
    raise DomainError(
        "The model can't be evaluated on these data, because the loss is NaN. Check that the "
        "inputs and weights are finite, and mask NaN targets with `where`."
    )
