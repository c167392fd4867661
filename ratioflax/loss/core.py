"""`Loss`, the public interface of the losses. Pickles name this module."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self, cast

import jax
import numpy as np
from jax import Array

from ratioflax.loss import config
from ratioflax.loss.base import BaseLoss
from ratioflax.loss.best_constant import compute_best_constant, compute_centered_scale
from ratioflax.loss.config import OUTPUT_SCALE_RANGE, LossConfig
from ratioflax.loss.evaluation.arguments import LossArguments, compute_predictions
from ratioflax.loss.evaluation.evaluate import check_arguments, compute_loss, compute_totals
from ratioflax.loss.evaluation.target_checks import check_targets, check_weight_sum
from ratioflax.loss.hyperparameters import get_concrete_value, validate_hyperparameter
from ratioflax.loss.reduction import Axis, Reduction, Totals
from ratioflax.utils.arrays import Values, convert_to_real_array
from ratioflax.utils.pytrees import flatten_tree


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Loss(BaseLoss):
    """A loss function, created by `get_loss`.

    It compares the prediction `scale · output_scale · link(output)` with a target, most often by
    the ratio r = (prediction + offset)/(target + offset). It is an immutable pytree whose numeric
    hyperparameters are its leaves, so `jit` takes another `alpha` without recompiling, and `vmap`
    and `grad` apply to them.

    Attributes:
        name: The name of the registry entry inside any transforms.
        hyperparameters: The hyperparameters of that entry, by name.
        link: `"identity"`, `"exp"` or `"softplus"`.
        offset: The value added to prediction and target, or to a sample's divisor, in their unit.
        output_scale: The factor on the link, in the targets' unit.
        axes: The axes of one sample, for a per-sample loss. `None` means all but axis 0.
        properties: The `Properties` of the loss at these hyperparameters.
        per_sample: Whether the loss has one value per sample, instead of one per element.
        needs_reference: Whether the loss divides by a `reference`, as `mase` does.
        is_scheduled: Whether any hyperparameter is a schedule.

    Examples:
        >>> loss = rf.get_loss("huber_log", alpha=3, link="exp")
        >>> loss.name, loss.hyperparameters["alpha"], loss.link, loss.per_sample
        ('huber_log', 3.0, 'exp', False)
    """

    def __call__(
        self,
        predictions: Values,
        targets: Values,
        *,
        reduction: Reduction = "none",
        axis: Axis = None,
        where: Values | None = None,
        weights: Values | None = None,
        scale: Values | None = None,
        reference: Values | None = None,
    ) -> Array:
        """Computes the loss of the model's outputs, in float32 or wider.

        Args:
            predictions: The model's outputs before the link, of any shape `[...]`.
            targets: The targets, broadcastable to `[...]`.
            reduction: `"none"` for w ℓ, `"sum"` for Σ w ℓ, or `"mean"` for Σ w ℓ / Σ w, which is 0
                if Σ w is 0. For a per-sample loss, `"none"` returns ℓ.
            axis: The axes of the unreduced result to reduce, or `None` for all.
            where: A mask, broadcastable to `[...]`. Elements where it is false are excluded, and
                may contain any value. The masks of `np.ma` arrays are combined with it.
            weights: Finite, non-negative weights, broadcastable to `[...]`. A per-sample loss
                applies them inside each sample. Its sum or mean weights each sample by their
                unmasked mean.
            scale: A positive factor on each example's prediction, such as an exposure, of shape
                `[batch]`. It is aligned with axis 0.
            reference: The positive divisor of `mase` and related losses: a scalar, or an array of
                shape `[batch]` or of the unreduced result's shape.

        Returns:
            The loss, as an array, or as a Quantity for a distance loss on Quantities. Unreduced, it
            has the shape `[...]`, without `axes` for a per-sample loss.

        Raises:
            ShapeError: If an argument or hyperparameter doesn't broadcast to `[...]`, or if `where`
                or `weights` has a lower rank and also fits the leading axes, with another meaning.
            DomainError: For concrete input outside the domain. Traced input results in NaN there.
            ConfigError: If the loss has a schedule, or `reference` is missing or unexpected.

        Examples:
            >>> loss = rf.get_loss("mape")
            >>> loss(jnp.array([3.0, 1.0]), jnp.array([2.0, 0.0]), where=jnp.array([True, False]))
            Array([0.5, 0. ], dtype=float32)
            >>> rf.get_loss("relative_l2")([[6, -8], [0, 1]], [[3, -4], [0, 2]])
            Array([1. , 0.5], dtype=float32)
        """
        data = LossArguments.from_values(predictions, targets, where, weights, scale, reference)
        return compute_loss(self, data, reduction, axis)

    def totals(
        self,
        outputs: Values,
        targets: Values,
        *,
        where: Values | None = None,
        weights: Values | None = None,
        scale: Values | None = None,
        reference: Values | None = None,
    ) -> Totals:
        """Computes Σ w ℓ and Σ w, which training sums over microbatches and devices.

        Args:
            outputs: The model's outputs before the link, of shape `[batch, ...]`.
            targets: The targets, broadcastable to `outputs`.
            where: A mask, broadcastable to `outputs`.
            weights: Finite, non-negative weights, broadcastable to `outputs`.
            scale: A positive factor on each example's prediction, of shape `[batch]`.
            reference: As for a call, but ignored if the loss doesn't need it.

        Returns:
            The two sums, as unitless scalars.

        Raises:
            ConfigError: If `axes` includes axis 0, so that the value would depend on the batching.
            ShapeError: If a hyperparameter varies along axis 0, so that the value would depend on
                the order of the examples.

        Examples:
            >>> rf.get_loss("mape").totals([3.0, 4.0], [2.0, 2.0]).mean
            Array(0.75, dtype=float32)
        """
        data = LossArguments.from_values(outputs, targets, where, weights, scale, reference)
        return compute_totals(self, data)

    def check(
        self,
        predictions: Values,
        targets: Values,
        *,
        where: Values | None = None,
        weights: Values | None = None,
        scale: Values | None = None,
        reference: Values | None = None,
    ) -> None:
        """Checks a call's concrete arguments without computing the loss, to explain a jitted NaN.

        Args:
            predictions: The model's outputs before the link, of any shape `[...]`.
            targets: The targets, broadcastable to `[...]`.
            where: A mask, broadcastable to `[...]`.
            weights: Weights, broadcastable to `[...]`.
            scale: A factor on each example's prediction, of shape `[batch]`.
            reference: As for a call.

        Raises:
            DomainError: If an unmasked element is outside the domain.

        Examples:
            >>> rf.get_loss("mape").check([1.0, 1.0], [2.0, 0.0], where=[True, False])
        """
        data = LossArguments.from_values(predictions, targets, where, weights, scale, reference)
        check_arguments(self, data)

    def check_targets(
        self,
        targets: Values,
        *,
        where: Values | None = None,
        weights: Values | None = None,
        scale: Values | None = None,
        reference: Values | None = None,
    ) -> None:
        """Checks that a dataset's targets can be trained on.

        As in a batch, every argument is aligned with axis 0, and one whose axis 0 has length 1
        applies to every example. The arrays are read on the host in blocks, so a memory map is
        never fully loaded.

        Args:
            targets: The targets, of shape `[N, ...]`.
            where: A mask, of shape `[N]` or `[N, ...]`.
            weights: Weights, of shape `[N]` or `[N, ...]`.
            scale: A factor on each example's prediction, of shape `[N]`.
            reference: The divisor of `mase` and related losses, of shape `[N]` or one per sample.

        Raises:
            DomainError: If an unmasked element is outside the domain, or the sum of the unmasked
                weights is 0, or too small or too large for float32.

        Examples:
            >>> rf.get_loss("lpre").check_targets([2.0, 0.0], where=[True, False])
        """
        data = LossArguments.from_targets(targets, where, weights, scale, reference)
        check_weight_sum(check_targets(self.at_step(0), data))

    def predict(self, outputs: Values, scale: Values | None = None) -> Array:
        """Converts the model's outputs to predictions, in the targets' scale and unit.

        Args:
            outputs: The model's outputs before the link, of any shape `[...]`.
            scale: A factor on each example's prediction, of shape `[batch]`.

        Returns:
            `scale · output_scale · link(outputs)`, of shape `[...]`.

        Examples:
            >>> rf.get_loss("lpre", link="exp", output_scale=5).predict(jnp.zeros(2), scale=[1, 2])
            Array([ 5., 10.], dtype=float32)
        """
        arrays = convert_to_real_array(outputs, "outputs"), convert_to_real_array(scale, "scale")
        return cast(Array, compute_predictions(self, *arrays))

    def best_constant(
        self,
        targets: Values,
        *,
        where: Values | None = None,
        weights: Values | None = None,
        scale: Values | None = None,
        reference: Values | None = None,
    ) -> Array:
        """Finds the constant prediction that training would reach: what the loss estimates.

        A non-convex element-wise loss is searched over the targets' full range. Schedules are
        evaluated at step 0.

        Args:
            targets: The targets, of shape `[N, ...]`.
            where: A mask, of shape `[N]` or `[N, ...]`.
            weights: Weights, of shape `[N]` or `[N, ...]`.
            scale: A factor on each example's prediction, of shape `[N]`. The result is the
                prediction for a scale of 1.
            reference: As for `check_targets`, but 1 by default.

        Returns:
            One constant per column of the targets or of an array hyperparameter, or a scalar if
            there is only one. A per-sample loss has a single constant along its `axes`.

        Raises:
            DomainError: If an unmasked element is outside the domain, or none has weight.

        Examples:
            >>> rf.get_loss("absolute_log").best_constant([1.0, 2.0, 100.0])
            Array(2., dtype=float32)
        """
        data = LossArguments.from_targets(targets, where, weights, scale, reference)
        return compute_best_constant(self, data)

    def centered(
        self,
        targets: Values,
        *,
        where: Values | None = None,
        weights: Values | None = None,
        scale: Values | None = None,
        reference: Values | None = None,
    ) -> Self:
        """Sets `output_scale` so that an output of 0 predicts `best_constant`.

        A newly initialised model then starts at the targets' scale. Where the constant isn't
        positive, the mean is used instead. An element-wise loss gets one scale per column: for
        sequences, whose positions should have the same scale, pass `targets[mask]` or
        `targets.ravel()`. A column that is masked in every example gets the mean of the others.

        Args:
            targets: The targets, of shape `[N, ...]`.
            where: A mask, of shape `[N]` or `[N, ...]`.
            weights: Weights, of shape `[N]` or `[N, ...]`.
            scale: A factor on each example's prediction, of shape `[N]`.
            reference: As for `best_constant`.

        Returns:
            A copy of the loss with the new `output_scale`.

        Raises:
            ConfigError: If `link` is `"identity"`.
            DomainError: As for `best_constant`, or if neither it nor the mean is positive.

        Examples:
            >>> loss = rf.get_loss("absolute_log", link="exp").centered([1.0, 2.0, 100.0])
            >>> loss.predict(0.0)
            Array(2., dtype=float32)
        """
        data = LossArguments.from_targets(targets, where, weights, scale, reference)
        output_scale = compute_centered_scale(self, data)
        output_scale = validate_hyperparameter(output_scale, OUTPUT_SCALE_RANGE, "output_scale")
        return replace(self, output_scale=output_scale)

    def at_step(self, step: int | Array) -> Self:
        """Evaluates the loss's schedules, as training does at every step.

        Args:
            step: The training step, a scalar that may be traced.

        Returns:
            The loss with each schedule replaced by its value at `step`.

        Raises:
            ConfigError: If a concrete value is outside its hyperparameter's range.

        Examples:
            >>> rf.get_loss("huber_log", alpha=lambda step: 2 + step).at_step(1)
            Loss('huber_log', alpha=3.0, link='identity', offset=0.0, output_scale=1.0)
        """
        return config.resolve_schedules(self, step)

    def to_config(self) -> LossConfig:
        """Serialises the loss.

        Returns:
            A dict for JSON or YAML, from which `get_loss` creates an equal loss. A function of
            `wrap_loss` is stored by name, so that loss can only predict.

        Raises:
            ConfigError: If the loss contains a traced value, a schedule that has no name, or a
                function that was passed to `on_log_ratio` or `general_relative`.

        Examples:
            >>> rf.get_loss("lpre", link="exp").to_config()
            {'name': 'lpre', 'link': 'exp', 'offset': 0.0, 'output_scale': 1.0}
        """
        return config.build_loss_config(self, serialize=True)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Loss):
            return NotImplemented
        (leaves, treedef), (other_leaves, other_treedef) = flatten_tree(self), flatten_tree(other)
        return treedef == other_treedef and all(
            a is b or np.array_equal(get_concrete_value(a), get_concrete_value(b))
            for a, b in zip(leaves, other_leaves, strict=True)
        )

    def __reduce__(self) -> tuple[Callable[[LossConfig], "Loss"], tuple[LossConfig]]:
        return unpickle_loss, (config.build_loss_config(self, serialize=True, keep_functions=True),)

    def __deepcopy__(self, _: object = None) -> Self:
        return self

    __copy__ = __deepcopy__

    def __hash__(self) -> int:
        return hash((self.name, self.link))

    def __repr__(self) -> str:
        items = config.build_loss_config(self, serialize=False).items()
        options = ", ".join(f"{key}={value!r}" for key, value in items if key != "name")
        return f"Loss({self.name!r}, {options})"


def unpickle_loss(loss_config: LossConfig) -> Loss:
    """Returns the loss that `Loss.__reduce__` stored. Pickles name this function."""
    return config.parse_loss_config(Loss, config.normalize_config(loss_config, "A loss"))


def get_loss(loss_config: LossConfig, /) -> Loss:
    """Returns the loss in a pickle of release 0.2.0 or earlier, which names this function.

    There, `relative_h1` needed no `axes`. The public `get_loss` is in `factory.py`.
    """
    loss = unpickle_loss(loss_config)
    return replace(loss, confirms_default_axes=loss.axes is None and loss.curve.needs_axes)
