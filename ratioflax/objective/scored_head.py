"""`ScoredHead`: a head's predictions for one batch, together with its targets."""

from dataclasses import replace
from typing import Any, NamedTuple, Self, cast

import jax
from jax import Array

from ratioflax.loss import Loss
from ratioflax.objective.output_heads import OutputHead
from ratioflax.objective.selectors import TargetArrays


class ScoredHead(NamedTuple):
    """What a loss or a metric needs to score a head through its predictions.

    Attributes:
        head: The head, matched to the targets.
        predictions: Its final predictions.
        arrays: Its target arrays at the rank of `predictions`, without `scale`, which is applied.
        target_rank: The rank of the targets in the batch.
    """

    head: OutputHead
    predictions: Array
    arrays: TargetArrays
    target_rank: int

    @classmethod
    def from_output(
        cls, head: OutputHead, output: Array, arrays: TargetArrays, batch_arrays: TargetArrays
    ) -> Self:
        """Predicts for `output`, given the arrays aligned with it and those of the batch."""
        head = head.match_targets(arrays["targets"])
        predictions = head.predict(output, arrays["scale"])
        return cls(head, predictions, arrays | {"scale": None}, batch_arrays["targets"].ndim)

    def select_point(self, loss: Loss | None = None) -> tuple[Array, TargetArrays]:
        """Returns the point predictions and their arrays, without an axis that the targets lack."""
        aligned: Any = {key: self.arrays[key] for key in ("targets", "where", "weights")}
        point, aligned = self.head.kind.select_point(cast(Array, (self.predictions, aligned)), loss)
        if point.shape != self.predictions.shape and point.shape[self.target_rank :] == (1,):
            point, aligned = jax.tree.map(lambda x: x[..., 0], (point, aligned))
        return point, cast(TargetArrays, self.arrays | aligned)

    def get_loss_arguments(self, loss: Loss) -> tuple[Loss, Array, TargetArrays]:
        """Returns `loss` without its link, and the predictions and arrays that it scores."""
        loss = replace(loss, link="identity", output_scale=1.0)
        if self.head.kind.is_scored_by(loss):
            return loss, self.predictions, self.arrays
        return loss, *self.select_point(loss)
