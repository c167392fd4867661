"""Comparing a model's predictions with the magnitude of its targets, and with the best constant."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ratioflax.loss import Loss, get_loss
from ratioflax.loss.reduction import sum_terms
from ratioflax.objective.core import UNNAMED_TERM
from ratioflax.objective.selectors import TargetArrays
from ratioflax.utils.arrays import Values
from ratioflax.utils.units import attach_unit, convert_to_unit, split_unit

MIN_EXAMPLE_COUNT = 16
"""A constant for each column fits fewer examples too well for the comparison to mean anything."""

_MAX_SCALE_RATIO = 20  # between the first predictions and the targets


class BaselineComparison(NamedTuple):
    """One loss on a sample of examples. A magnitude is a geometric mean of absolute values."""

    prediction_magnitude: Array
    target_magnitude: Array
    unit_output_magnitude: Array  # of the prediction for an output of 1
    model_loss: Array
    constant_loss: Array
    example_count: Array

    def describe_scale_mismatch(self, name: str, loss: Loss) -> str | None:
        """Returns a warning if the predictions of the term `name` are far from its targets."""
        predictions, targets = self.prediction_magnitude, self.target_magnitude
        is_linear = loss.link == "identity"
        # A linear output that starts near 0 soon reaches about 1.
        reachable = max(predictions, self.unit_output_magnitude) if is_linear else predictions
        if not (predictions > _MAX_SCALE_RATIO * targets or targets > _MAX_SCALE_RATIO * reachable):
            return None
        of_term = "" if name == UNNAMED_TERM else f" of {name!r}"
        hint = "loss.centered(targets)"
        if is_linear:
            hint = f'link="exp" and {hint}, or for signed targets an output_scale'
        return (
            f"The first predictions{of_term} are about {predictions:.3g}, but the targets "
            f"about {targets:.3g}, so training may be slow or fail. Use {hint}."
        )

    def describe_underfit(self, name: str) -> str | None:
        """Returns a warning if the model doesn't beat the best constant on the term `name`."""
        has_examples = self.example_count >= MIN_EXAMPLE_COUNT
        is_conclusive = has_examples and math.isfinite(self.constant_loss)
        if not (is_conclusive and self.model_loss >= 0.999 * self.constant_loss):
            return None
        on_term = "" if name == UNNAMED_TERM else f" on {name!r}"
        return (
            f"The model is no better than a constant{on_term}: on a sample of the training data "
            f"its loss is {self.model_loss:.4g}, and the best constant's {self.constant_loss:.4g}."
        )


def compare_with_baseline(loss: Loss, output: Array, arrays: TargetArrays) -> BaselineComparison:
    """Returns the comparison for one head's output on a sample of examples."""
    predictions, unit = split_unit(loss.predict(output, arrays["scale"]))
    shape = predictions.shape
    mask = jnp.broadcast_to(True if arrays["where"] is None else arrays["where"] != 0, shape)

    def compute_magnitude(values: Values) -> Array:
        numbers = convert_to_unit(values, unit, "targets")
        is_usable = mask & (numbers != 0)
        logs = jnp.where(is_usable, jnp.log(jnp.abs(numbers)), 0)
        return jnp.exp(sum_terms((logs, is_usable.astype(logs.dtype))).mean)

    identity_loss = get_loss(loss, link="identity", output_scale=1.0)
    targets = jax.tree.map(lambda x: jnp.broadcast_to(x, shape), arrays["targets"])
    constant = identity_loss.best_constant(**arrays | {"targets": targets})
    constant = jax.tree.map(lambda x: jnp.broadcast_to(x, shape), constant)
    unit_predictions = loss.predict(jax.tree.map(jnp.ones_like, output), arrays["scale"])
    return BaselineComparison(
        prediction_magnitude=compute_magnitude(attach_unit(predictions, unit)),
        target_magnitude=compute_magnitude(targets),
        unit_output_magnitude=compute_magnitude(unit_predictions),
        model_loss=loss.totals(output, **arrays).mean,
        constant_loss=identity_loss.totals(constant, **arrays).mean,
        example_count=mask.any(range(1, mask.ndim)).sum(),
    )
