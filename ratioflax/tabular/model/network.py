"""The default model for tables."""

from collections.abc import Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ratioflax.tabular.model.ensemble import Gains, StackedEnsemble

Trend = tuple[int, float, float, float, float]
"""A numeric input's index, its lower bound and that bound's anchor, and the same for the upper."""


class TabularModel(nn.Module):
    """An ensemble of small MLPs over embeddings of numeric and categorical inputs.

    It takes a mapping of `numbers` and `categories`, each of shape `[B, columns]`. In training, the
    integers in `folds` select the member that holds each row out. Without `folds`, every member
    trains on every row, and the smooth and the sharp MLPs have equal weight.

    Attributes:
        category_counts: The number of codes of each categorical input.
        output_count: The number of outputs per row. They are all 0 at initialisation.
        members: The number of members, each of which has its own embeddings and three MLPs.
        width: The size of each hidden layer.
        depth: The number of hidden layers.
        trends: The numeric inputs that are extrapolated, from `Features.trends`.
        output_std: The factor on the outputs, from `compute_output_std`.
        gains: The fixed factors on the weights.
    """

    category_counts: tuple[int, ...]
    output_count: int = 1
    members: int = 5
    width: int = 32
    depth: int = 2
    trends: tuple[Trend, ...] = ()
    output_std: float = 1.0
    gains: Gains = Gains()

    @nn.compact
    def __call__(self, inputs: Mapping[str, ArrayLike], train: bool = False) -> jax.Array:
        """Returns `[B, output_count]`, or `[B, 3 * members, output_count]` in training."""
        numbers, codes = jnp.asarray(inputs["numbers"]), jnp.asarray(inputs["categories"])
        folds = jnp.asarray(inputs["folds"]) if "folds" in inputs else None
        sizes = self.category_counts, self.output_count, self.members, self.width, self.depth
        ensemble = StackedEnsemble(*sizes, self.gains, name="stack")
        # By default, accelerators round the operands of a matrix product to about three digits.
        with jax.default_matmul_precision("highest"):
            if train or not self.trends or self.is_initializing():
                return self.output_std * ensemble(numbers, codes, folds, train)
            return self.output_std * _extrapolate_trends(ensemble, numbers, codes, self.trends)


def _extrapolate_trends(
    ensemble: StackedEnsemble, numbers: jax.Array, codes: jax.Array, trends: tuple[Trend, ...]
) -> jax.Array:
    """Returns the outputs, extrapolated linearly for rows beyond the training range.

    A network's extrapolation is arbitrary, so it is evaluated only at two points in the range: the
    nearest one, and an interior one on the same line. Columns that leave the range together, such
    as a date and its year, move to the interior point together, so their trend counts once.
    """
    bounds = np.tile(np.array([[-np.inf], [0], [np.inf], [0]], np.float32), numbers.shape[1])
    for index, *column_bounds in trends:
        bounds[:, index] = column_bounds
    low, low_anchor, high, high_anchor = bounds[:, None]
    nearest = numbers.clip(low, high)
    excess = numbers - nearest
    # A row's distance from the range, in units of the distance from the bound to its anchor.
    anchor_distance = jnp.where(excess > 0, high - high_anchor, low - low_anchor)
    distance = (excess / anchor_distance).max(1)[:, None]
    interior = nearest - excess / jnp.where(distance > 0, distance, 1)
    zeros = jnp.zeros((codes.shape[0], ensemble.output_count), numbers.dtype)
    network, variables = ensemble.unbind()

    def evaluate_point(point: tuple[jax.Array, jax.Array]) -> jax.Array:
        inputs, is_needed = point
        outputs: jax.Array = jax.lax.cond(
            is_needed, lambda: network.apply(variables, inputs, codes, None, False), lambda: zeros
        )
        return outputs

    # A loop over the two points compiles the network only once.
    is_needed = jnp.array([True, jnp.any(distance > 0)])
    outputs: jax.Array = jax.lax.map(evaluate_point, (jnp.stack([nearest, interior]), is_needed))
    return outputs[0] + distance * (outputs[0] - outputs[1])


def compute_output_std(targets: ArrayLike) -> float:
    """Returns a robust standard deviation of the log targets, for a model under the exp link.

    It is the distance between their 10% and 90% quantiles, divided by that of a standard normal
    distribution, so a few outliers don't affect it.
    """
    values = np.asarray(targets, float)
    logs = np.log(values[values > 0])
    if not logs.size:
        return 1.0
    low, high = np.quantile(logs, [0.1, 0.9])
    return float(f"{(high - low) / 2.56:.2g}") or 1.0
