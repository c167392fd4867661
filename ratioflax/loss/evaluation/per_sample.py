"""Evaluation of a per-sample loss on unitless arrays: its axes, mean, domain and terms."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Self, cast, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ratioflax.errors import ConfigError, ShapeError
from ratioflax.loss.base import BaseLoss
from ratioflax.loss.evaluation.elementwise import Operands
from ratioflax.loss.reduction import Axis, Terms, compute_normalizing_factor
from ratioflax.utils.shapes import Shape, align_with_batch_axis, convert_chex_errors
from ratioflax.utils.sharding import call_with_auto_axes, find_explicit_mesh, is_on_single_cpu
from ratioflax_registry.entry import Divisor
from ratioflax_registry.properties import Domain, Sign
from ratioflax_registry.ratio import Ratio
from ratioflax_registry.sample import MEAN_CHECKPOINT_NAME, Axes, Mean

_MIN_REMAT_SIZE = 1 << 21  # elements


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class SampleOperands(Operands):
    """The operands of a per-sample loss.

    Attributes:
        axes: The axes of one sample, sorted and non-negative.
        reference: One value per sample, if the loss takes it.
        weighs_samples: Whether a sample's weight is the mean of its weights, or else only 0 or 1.
    """

    axes: Axes = field(metadata={"static": True})
    reference: Array | None
    weighs_samples: bool = field(default=True, metadata={"static": True})

    @override
    def compute_unreduced(self) -> Array:
        """Returns each sample's ℓ, or 0 if it has no weight. The weights act only inside it."""
        return replace(self, weighs_samples=False).compute_terms()[0]

    @override
    def normalize_weights(self, axis: Axis) -> Self:
        """Sets `weight_scale`. Here `axis` indexes the result, which lacks the sample axes."""
        if axis is None:
            return super().normalize_weights(None)
        result_axes = np.delete(np.arange(self.outputs.ndim), self.axes)
        reduced_axes = np.take(result_axes, np.ravel(axis)).tolist()
        return super().normalize_weights((*self.axes, *reduced_axes))

    @override
    def compute_terms(self) -> Terms:
        """Returns each sample's w ℓ and w. Outside the domain, its value and gradient are NaN."""
        compute_terms = SampleOperands._compute_terms
        if (mesh := find_explicit_mesh(self)) is not None:
            # Explicit axes would need a sharding for each mask, count and shifted array.
            spec = enumerate(jax.typeof(self.outputs).sharding.spec)
            out_spec = jax.P(*(names for axis, names in spec if axis not in self.axes))
            return call_with_auto_axes(compute_terms, mesh, out_spec, self)
        has_stencil = any(entry.uses_slopes for entry in self.curve.entries)
        if self.outputs.size < _MIN_REMAT_SIZE or has_stencil or not is_on_single_cpu(self.outputs):
            return compute_terms(self)
        # On a CPU, rematerialising from the inputs and the means is faster than allocating a
        # residual for the gradient. XLA's GPU compiler stores none anyway.
        policy = jax.checkpoint_policies.save_only_these_names(MEAN_CHECKPOINT_NAME)
        return cast(Terms, jax.checkpoint(compute_terms, policy=policy)(self))

    @override
    def _compute_terms(self) -> Terms:
        masked = self.replace_masked()
        mean, weights = self._make_mean(masked)
        if all(entry.is_built_in for entry in self.curve.entries):
            # Built-in entries propagate NaN, which saves a pass over the samples to look for one.
            losses = self._compute_losses(masked._compute_ratio_or_nan(), mean)
            valid = jnp.isfinite(losses)
            in_range = jnp.array(self.has_valid_hyperparameters(), ndmin=losses.ndim)
            valid &= in_range.all(self.axes, keepdims=True)
        else:
            valid = jnp.broadcast_to(masked.is_in_domain(), self.outputs.shape)
            valid = valid.all(self.axes, keepdims=True)
            is_empty = mean.total == 0  # there the user's function may divide 0 by 0
            outputs = jnp.where(is_empty, lax.stop_gradient(masked.outputs), masked.outputs)
            ratio = replace(masked, outputs=outputs).guard_gradients(valid).compute_ratio()
            losses = jnp.where(is_empty, 0, self._compute_losses(ratio, mean))
        terms = self.apply_weights(losses, weights, valid)
        return cast(Terms, jax.tree.map(lambda x: x.squeeze(self.axes), terms))

    def compute_divisor_proxies(self) -> dict[str, Array]:
        """Calls the function `compute_divisor_proxies` on these operands."""
        masked = self.replace_masked()
        has_weight = jnp.asarray(True if masked.weights is None else masked.weights != 0)
        targets = jnp.broadcast_to(masked.targets, self.outputs.shape)
        return compute_divisor_proxies(
            self.curve.divisors, self.axes, targets, has_weight, self.offset, self.reference
        )

    def _make_mean(self, masked: Self) -> tuple[Mean, Array | None]:
        """Returns the samples' `Mean`, and their weights, which are `None` if all are 1."""
        shape, dtype = self.outputs.shape, self.outputs.dtype
        where = None if self.where is None else jnp.array(self.where, ndmin=len(shape))
        indicators = jnp.ones((), dtype) if where is None else where.astype(dtype)
        count = total = self._sum_per_sample(indicators)
        weights, sample_weights = None, None if where is None else jnp.minimum(count, 1)
        if self.weights is not None:
            weights = jnp.array(masked.weights, ndmin=len(shape))
            factor = compute_normalizing_factor(weights, self.axes)
            weights = weights * factor
            total = self._sum_per_sample(weights)
            sample_weights = total / jnp.maximum(count, 1) / factor
            if not self.weighs_samples:
                sample_weights = (total != 0).astype(dtype)
        reference = jnp.where(total == 0, 1, jnp.nan if self.reference is None else self.reference)
        targets = jnp.broadcast_to(masked.targets, shape)
        predictions = masked.compute_predictions()
        mean = Mean(self.axes, predictions, targets, self.offset, reference, where, weights, total)
        return mean, sample_weights

    def _sum_per_sample(self, x: Array) -> Array:
        """Returns each sample's sum of `x` broadcast to the outputs, without materialising that."""
        shape = self.outputs.shape
        x = jnp.array(x, ndmin=len(shape))
        repeat_count = math.prod(shape[axis] for axis in self.axes if x.shape[axis] == 1)
        sums = x.sum(self.axes, keepdims=True) * float(repeat_count)
        return jnp.broadcast_to(sums, get_reduced_shape(shape, self.axes))

    def _compute_ratio_or_nan(self) -> Ratio:
        """Returns the ratio, with a non-finite `error` and `log` outside the domain."""
        ratio = self.compute_ratio()
        is_unconstrained = self.curve.domain == Domain(Sign.ANY, Sign.ANY)
        has_factors = self.weights is not None or self.example_scale is not None
        if is_unconstrained and self.link == "identity" and not has_factors:
            return ratio
        zero_or_nan = jnp.where(self.is_in_domain(), 0, jnp.nan).astype(self.outputs.dtype)
        return ratio._replace(error=ratio.error + zero_or_nan, log=ratio.log + zero_or_nan)

    def _compute_losses(self, ratio: Ratio, mean: Mean) -> Array:
        import chex

        losses = self.curve(ratio, mean)
        with convert_chex_errors(
            lambda: (
                f"{self.curve.base.rule.name} must return one value for each sample, of shape "
                f"{mean.total.shape}, but returned {jnp.shape(losses)}. Average with `mean`, and "
                f"use no hyperparameter outside it that varies along axes={self.axes}."
            )
        ):
            chex.assert_shape(losses, mean.total.shape)
        return losses


def get_reduced_shape(shape: Shape, axes: Axes) -> Shape:
    """Returns `shape` with length 1 along `axes`."""
    return tuple(1 if axis in axes else length for axis, length in enumerate(shape))


def resolve_sample_axes(axes: Axes | None, rank: int, is_batched: bool) -> Axes:
    """Returns a loss's `axes`, sorted and non-negative, for outputs of `rank`.

    The default is all but axis 0. 1-D outputs are a single sample, unless `is_batched`.
    """
    if axes is None:
        return (0,) if rank == 1 and not is_batched else tuple(range(1, rank))
    resolved = {axis % rank for axis in axes if -rank <= axis < rank}
    if len(resolved) != len(axes):
        raise ShapeError(f"axes={axes} must be distinct axes of outputs of rank {rank}.")
    return tuple(sorted(resolved))


def require_unambiguous_axes(loss: BaseLoss, shape: Shape) -> None:
    """Raises `ShapeError` if the default `axes` may make `loss` differentiate across channels."""
    has_axes = loss.axes is not None or loss.confirms_default_axes
    if loss.curve.needs_axes and not has_axes and len(shape) > 2 and shape[-1] != 1:
        axes = tuple(range(1, len(shape)))
        raise ShapeError(
            f"{loss.name} differentiates along `axes`, and the last axis of shape {shape} may be "
            f"channels. Set axes={axes[:-1]} if it is, and axes={axes} if it is spatial. To resume "
            "a checkpoint of ratioflax 0.2.0, pass its defaults: axes='all', periodic=True."
        )


def align_reference(reference: Array, shape: Shape, axes: Axes) -> Array:
    """Expands `reference` to the rank of `shape`, from the result's shape or from axis 0."""
    if reference.ndim == len(shape) - len(axes):
        lengths = iter(reference.shape)
        expanded_shape = [1 if i in axes else next(lengths) for i in range(len(shape))]
        reference = reference.reshape(expanded_shape)
    return align_with_batch_axis(reference, get_reduced_shape(shape, axes), "reference", "samples")


def compute_divisor_proxies(
    divisors: Collection[Divisor],
    axes: Axes,
    targets: Array,
    has_weight: Array,
    offset: Array | None,
    reference: Array | None,
) -> dict[str, Array]:
    """Returns, for each divisor, one value per sample that is positive exactly if the divisor is.

    It takes NumPy or JAX arrays. The value is 1 for a sample in which no element `has_weight`.
    """
    xp: ModuleType = jnp if isinstance(targets, Array) else np
    targets, has_weight = xp.broadcast_arrays(targets, has_weight)
    proxies = {} if reference is None else {"reference": reference}
    if "magnitude" in divisors or "spread" in divisors:
        high = xp.where(has_weight, targets, -np.inf).max(axes, keepdims=True, initial=-np.inf)
        low = xp.where(has_weight, targets, np.inf).min(axes, keepdims=True, initial=np.inf)
        extents = {"magnitude": xp.maximum(high, -low), "spread": high / 2 - low / 2}
        proxies |= {name: extent for name, extent in extents.items() if name in divisors}
    is_nonempty = has_weight.any(axes, keepdims=True)
    return {
        name: xp.where(is_nonempty, proxy if offset is None else proxy + offset, 1).squeeze(axes)
        for name, proxy in proxies.items()
    }


def require_trainable_axes(loss_name: str, operands: SampleOperands) -> None:
    """Raises `ConfigError` if a sample spans several examples, or is a single target value."""
    if 0 in operands.axes:
        raise ConfigError(
            f"{loss_name} has axis 0 among its axes, which pools the examples, so its value would "
            "depend on the batch, the devices and the microbatches. Remove axis 0 from `axes`."
        )
    shape = operands.targets.shape or (1,) * operands.outputs.ndim
    if operands.reference is None and all(shape[axis] == 1 for axis in operands.axes):
        raise ConfigError(
            f"{loss_name} is a per-sample loss, but targets of shape {shape} have one value per "
            "example along its `axes`. Use an element-wise loss, such as mape or huber_log."
        )
