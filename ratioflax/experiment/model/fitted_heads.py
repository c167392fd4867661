"""What a run fits to its targets besides the model: output scales, baselines and corrections."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from pydantic import Field

from ratioflax import transforms
from ratioflax.data.batches import PER_TARGET_KEYS, Batch
from ratioflax.errors import DomainError
from ratioflax.experiment.config.base import JsonObject, StoredModel
from ratioflax.experiment.config.terms import get_hyperparameter_length
from ratioflax.loss import Loss, get_loss
from ratioflax.objective.head_kinds import Quantiles
from ratioflax.objective.output_heads import OutputHead
from ratioflax.parallel.batch_layout import SHARED_WHERE_KEY
from ratioflax.utils.shapes import Shape, append_unit_axes, convert_chex_errors
from ratioflax_registry.properties import Sign

FloatArray = NDArray[Any]
Labels = dict[str, FloatArray]
"""One target's `targets`, and any of `where`, `weights`, `scale` and `reference`."""

MAX_CHANNEL_COUNT = 8
"""A last axis of up to this length is a channel axis. A longer one is a grid's, and may vary."""

_QUANTILE_WEIGHT = 0.1  # reduces a pinball loss's gradient to that of the default loss
_MAX_FIT_ELEMENTS = 200_000
_FLAT_KEYS = ("targets", "weights", "scale")


def select_labels(batch: Batch, target: str | None) -> Labels:
    """Returns a batch's arrays for one target. `None` stands for targets that are one array."""
    values = {key: batch.get(key) for key in PER_TARGET_KEYS}
    labels = {k: v.get(target) if isinstance(v, Mapping) else v for k, v in values.items()}
    if labels["where"] is None:
        labels["where"] = batch.get(SHARED_WHERE_KEY)
    return {key: value for key, value in labels.items() if value is not None}


def flatten_labels(labels: Labels, channel_count: int = 1) -> Labels:
    """Returns `targets`, `weights` and `scale`, each of shape `[elements, channel_count]`.

    A masked element has the weight 0, and a target and a scale of 1.
    """
    import chex

    shape = labels["targets"].shape

    def flatten_label(key: str) -> FloatArray:
        value = append_unit_axes(np.asarray(labels.get(key, 1), np.float32), len(shape))
        with convert_chex_errors(
            lambda: f"{key} of shape {labels[key].shape} doesn't fit targets of shape {shape}."
        ):
            chex.assert_is_broadcastable(value.shape, shape)
        return np.broadcast_to(value, shape).reshape(-1, channel_count)

    weights = np.where(flatten_label("where") != 0, flatten_label("weights"), np.float32(0))
    targets, scale = (np.where(weights > 0, flatten_label(key), 1) for key in ("targets", "scale"))
    return {"weights": weights, "targets": targets, "scale": scale}


class FittedHead(StoredModel):
    """One loss term's output head, fitted so that an output of 0 predicts the best constant.

    Attributes:
        target: Its key among the targets, or `None` if they are one array.
        target_shape: The shape of one example's targets in training.
        loss: The config of the loss, with its fitted `output_scale` and any quantile losses.
        shift: What is added to the model's output, under the identity link.
        constant: The best constant prediction, which is the baseline in reports.
        loss_magnitude: The loss of that constant if it depends on the targets' unit, or else 1.
        quantiles: The levels of the output columns that follow the point prediction.
        corrections: A factor for each column, or an offset under the identity link.
        hides_link: Whether the user's functions get outputs with the link applied.
        hides_scale: Whether they get outputs with `output_scale` applied.
    """

    target: str | None = None
    target_shape: Annotated[Shape, Field(alias="shape")] = ()
    loss: JsonObject
    shift: list[float]
    constant: list[float]
    loss_magnitude: Annotated[float, Field(alias="size")] = 1.0
    quantiles: tuple[float, ...] = ()
    corrections: tuple[float, ...] = ()
    hides_link: bool = False
    hides_scale: bool = False

    @classmethod
    def from_labels(
        cls, term_loss: Loss, labels: Labels, quantiles: Sequence[float], *, fit_scale: bool
    ) -> Self:
        """Fits the head of a loss to some examples of one target.

        Args:
            term_loss: The term's loss.
            labels: The examples.
            quantiles: The levels of additional columns, for targets with one value per example.
            fit_scale: Whether to fit `output_scale` and `shift`. False if the user set a scale.
        """
        shape, link = labels["targets"].shape[1:], term_loss.link
        is_short_axis = bool(shape) and shape[-1] <= MAX_CHANNEL_COUNT
        has_channels = is_short_axis and not get_hyperparameter_length(term_loss)
        sample = _sample_elements(flatten_labels(labels, shape[-1] if has_channels else 1))
        if not has_channels or shape[-1] == 1:
            sample = {key: value[:, 0] for key, value in sample.items()}
        targets, weights, scale = sample["targets"], sample["weights"], sample["scale"]
        options = {"weights": weights, "scale": scale if "scale" in labels else None}

        loss = proxy_loss = _add_quantile_losses(term_loss, quantiles)
        if term_loss.per_sample:  # its best constant would depend on the length of a sample
            uses_logs = link != "identity" and bool((targets > 0).all())
            proxy_loss = get_loss("squared_log" if uses_logs else "squared_error", link=link)
            if "q" in term_loss.hyperparameters:
                levels = term_loss.at_step(0).hyperparameters["q"]
                proxy_loss = get_loss("quantile", q=levels, link=link)
        constant = np.asarray(proxy_loss.best_constant(targets, **options), float).reshape(-1)
        shift = np.zeros_like(constant)
        if fit_scale and link != "identity":
            loss = get_loss(loss, output_scale=proxy_loss.centered(targets, **options).output_scale)
        elif fit_scale:
            center = constant if targets.ndim > 1 else constant[0]
            deviation = np.average(np.abs(targets / scale - center), 0, weights)
            deviation = np.where(deviation > 0, deviation, np.where(center != 0, np.abs(center), 1))
            loss, shift = get_loss(loss, output_scale=deviation.tolist()), constant / deviation
        constant = constant[:1] if quantiles else constant
        return cls(
            target_shape=shape,
            loss=loss.to_config(),
            shift=shift.tolist(),
            constant=constant.tolist(),
            loss_magnitude=_compute_loss_magnitude(term_loss, constant, sample),
            quantiles=tuple(quantiles),
        )

    @property
    def column_count(self) -> int:
        """The number of outputs per example in a columnar run: the prediction and the quantiles."""
        return 1 + len(self.quantiles)

    @property
    def is_additive(self) -> bool:
        """Whether the link is the identity, so that corrections are offsets and not factors."""
        return bool(self.loss["link"] == "identity")

    def get_output_shape(self, target_shape: Shape | None = None) -> Shape:
        """Returns one example's output shape: its targets', with any list hyperparameter's axis."""
        shape = self.target_shape if target_shape is None else target_shape
        length = get_hyperparameter_length(get_loss(self.loss))
        if self.quantiles or not shape:
            return (max(1, length),)
        if length in (0, shape[-1]):
            return shape
        return (*shape[:-1], length) if shape[-1] == 1 else (*shape, length)

    def complete_head(self, head: OutputHead) -> OutputHead:
        """Returns the `head` of this one's loss, with the run's kind of output."""
        if self.quantiles:
            return replace(head, kind=Quantiles(np.array(self.quantiles), start=1))
        return replace(head, kind=head.kind.with_target_shape((1, *self.target_shape)))

    def with_scale_from(self, other: Self) -> Self:
        """Returns the head with the `output_scale` and `shift` of `other`."""
        loss = self.loss | {"output_scale": other.loss["output_scale"]}
        return self.replace(loss=loss, shift=other.shift)

    def calibrate_quantiles(
        self, outputs: FloatArray, labels: Labels, independent_count: float, symmetric_drift: bool
    ) -> Self:
        """Returns the head corrected so that each quantile has its coverage on held-out examples.

        Args:
            outputs: The columns for those examples at a scale of 1, of shape `[N, column_count]`.
            labels: Their labels.
            independent_count: The number of independent examples or groups among them. A new one
                falls outside the quantiles of a small sample more often, so the levels move
                outwards, as in conformal prediction.
            symmetric_drift: Whether to allow for the examples' drift from the prediction in the
                opposite direction too. A level's past drift says little about its next direction.
        """
        outputs, targets, weights, scale = _drop_masked_examples(outputs, labels)
        if not len(outputs):
            return self
        rates = (targets / scale)[:, None]
        residuals = rates - outputs if self.is_additive else rates / np.maximum(outputs, 1e-37)

        def compute_correction(column: int, level: float) -> float:
            values = residuals[:, column]
            level = float(np.clip(level + (level - 0.5) / independent_count, 0, 1))
            return float(np.quantile(values, level, method="inverted_cdf", weights=weights))

        corrections, drift = self._get_corrections(), compute_correction(0, 0.5)
        for column, level in enumerate(self.quantiles, 1):
            corrections[column] = observed = compute_correction(column, level)
            if symmetric_drift and level != 0.5 and (self.is_additive or drift > 0):
                mirrored = observed - 2 * drift if self.is_additive else observed / drift**2
                corrections[column] = (max if level > 0.5 else min)(observed, mirrored)
        return self.replace(corrections=tuple(corrections))

    def calibrate_total(self, outputs: FloatArray, labels: Labels) -> Self:
        """Returns the head corrected so that the predictions' weighted sum equals the targets'."""
        outputs, targets, weights, scale = _drop_masked_examples(outputs, labels)
        actual, predicted = weights @ targets, (weights * scale) @ outputs[:, 0]
        difference, total_scale = actual - predicted, weights @ scale
        correction = difference / total_scale if self.is_additive else actual / predicted
        return self.replace(corrections=(float(correction), *self._get_corrections()[1:]))

    def apply_corrections[A: (FloatArray, Array)](self, outputs: A, scale: A | None = None) -> A:
        """Returns the final columns, from predictions of shape `[B, column_count]` at a scale of 1.

        Quantiles never cross, and an interval around the median contains the point prediction.
        """
        xp = jnp if isinstance(outputs, Array) else np
        corrections = np.array([self._get_corrections()], np.float32)
        columns = outputs + corrections if self.is_additive else outputs * corrections
        point, bounds = columns[:, :1], xp.sort(columns[:, 1:], axis=1)
        if self.quantiles and self.quantiles[0] < 0.5 < self.quantiles[-1]:
            low, high = xp.minimum(bounds[:, :1], point), xp.maximum(bounds[:, -1:], point)
            bounds = xp.concatenate([low, bounds[:, 1:-1], high], axis=1)
        corrected: A = xp.concatenate([point, bounds], axis=1)
        if scale is not None:
            corrected = corrected * scale.reshape(-1, 1).astype(corrected.dtype)
        return corrected

    def _get_corrections(self) -> list[float]:
        return list(self.corrections) or [0.0 if self.is_additive else 1.0] * self.column_count


def _drop_masked_examples(outputs: FloatArray, labels: Labels) -> list[FloatArray]:
    """Returns the outputs, targets, weights and scales of the unmasked examples, in float64."""
    flat = flatten_labels(labels)
    arrays = outputs, *(flat[key][:, 0] for key in _FLAT_KEYS)
    return [array[flat["weights"][:, 0] > 0].astype(float) for array in arrays]


def _sample_elements(labels: Labels) -> Labels:
    """Returns the unmasked elements of flattened labels, or `_MAX_FIT_ELEMENTS` random ones."""
    if not labels["weights"].any(axis=0).all():
        raise DomainError("A target has no value to train on: all are masked or have weight 0.")
    indices = np.flatnonzero(labels["weights"].any(axis=1))
    if len(indices) > _MAX_FIT_ELEMENTS:
        indices = np.random.default_rng(0).choice(indices, _MAX_FIT_ELEMENTS, replace=False)
    return {key: value[indices] for key, value in labels.items()}


def _compute_loss_magnitude(loss: Loss, constant: NDArray[np.float64], labels: Labels) -> float:
    loss = get_loss(loss.at_step(0), link="identity", output_scale=1)
    if loss.per_sample or loss.curve.degree == 0:
        return 1.0
    targets, weights, scale = (append_unit_axes(labels[key], 2) for key in _FLAT_KEYS)
    predictions = (scale * constant).astype(np.float32)
    try:
        magnitude = float(loss(predictions, targets, weights=weights, reduction="mean"))
    except DomainError:  # the constant is on the domain's boundary, as for counts that are all 0
        return 1.0
    return float(f"{magnitude:.2g}") if 1e-30 < magnitude < math.inf else 1.0


def _add_quantile_losses(loss: Loss, quantiles: Sequence[float]) -> Loss:
    """Returns `loss` on the first column plus a pinball loss on a column for each quantile."""
    if not quantiles:
        return loss
    is_positive = loss.at_step(0).curve.domain.target == Sign.POSITIVE
    pinball = get_loss("log_quantile" if is_positive else "quantile", q=[0.5, *quantiles])
    point_weights = np.eye(1 + len(quantiles))[0]
    quantile_weights = (1 - point_weights) * _QUANTILE_WEIGHT
    quantile_loss = replace(loss, curve=pinball.curve)
    return transforms.combine([(point_weights, loss), (quantile_weights, quantile_loss)])
