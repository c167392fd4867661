"""The sums from which the metrics `loss` and `loss/K` are computed, over any number of batches."""

import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import Array

from ratioflax.loss.reduction import Totals
from ratioflax.objective.core import AUXILIARY_TERM, UNNAMED_TERM, Objective, get_term_weights


def get_term_names(objective: Objective) -> tuple[str, ...]:
    """Returns the term names along axis 0 of `stack_term_sums`, which include `auxiliary`."""
    return tuple(dict.fromkeys([*objective.terms, AUXILIARY_TERM]))


def stack_term_sums(objective: Objective, totals: Mapping[str, Totals]) -> Array:
    """Returns each term's sum, normaliser and weighted sum, with the shape `[term_count, 3]`.

    The weighted sum is accumulated separately because a term's weight may change between steps.
    """
    zero_totals = Totals(jnp.zeros(()), jnp.zeros(()))
    sums = []
    for name, weight in get_term_weights(objective).items():
        total, normalizer = totals.get(name, zero_totals)
        sums.append(jnp.stack([total, normalizer, weight * total]))
    return jnp.stack(sums).astype(float)


def compute_loss_metrics(names: Sequence[str], sums: Sequence[Sequence[float]]) -> dict[str, float]:
    """Returns `loss` and each unweighted `loss/K`. A term without examples is NaN, and adds 0."""
    weighted_means, metrics = [], {}
    for name, (total, normalizer, weighted_total) in zip(names, sums, strict=True):
        if normalizer:
            weighted_means.append(weighted_total / normalizer)
        if name != UNNAMED_TERM and (normalizer or name != AUXILIARY_TERM):
            metrics[f"loss/{name}"] = total / normalizer if normalizer else math.nan
    return {"loss": sum(weighted_means) if weighted_means else math.nan, **metrics}
