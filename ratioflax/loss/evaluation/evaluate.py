"""The entry points of evaluation: a direct call, its domain check, and the totals for training."""

import math
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from ratioflax.errors import ConfigError, make_unknown_name_error
from ratioflax.loss.base import BaseLoss
from ratioflax.loss.evaluation import arguments, blocks
from ratioflax.loss.evaluation.arguments import LossArguments
from ratioflax.loss.evaluation.domain import check_domain
from ratioflax.loss.evaluation.per_sample import SampleOperands, require_trainable_axes
from ratioflax.loss.reduction import Axis, Reduction, Totals, reduce_totals, sum_terms
from ratioflax.utils.units import attach_unit

_MAX_WEIGHT_SUM = 1e34  # of one `Totals`, so that a sum of many can't overflow float32

_prepare_operands_jitted = jax.jit(arguments.prepare_operands)


def compute_loss(loss: BaseLoss, data: LossArguments, reduction: Reduction, axis: Axis) -> Array:
    """Returns the value of a direct call, with its unit. Raises for invalid concrete input."""
    if data.reference is not None and not loss.needs_reference:
        raise ConfigError(f"{loss.name} takes no `reference`. mase and related losses do.")
    axis = tuple(axis) if isinstance(axis, list) else axis
    value: Array
    value, total = _reduce_loss(loss, data, reduction, axis, not isinstance(data.outputs, Tracer))
    if not isinstance(value, Tracer) and math.isnan(np.asarray(total)):
        check_arguments(loss, data)
    unit = arguments.get_prediction_unit(loss, data.outputs, data.scale)
    if unit is None or (degree := loss.curve.degree) == 0:
        return value
    if math.isnan(degree):
        raise ConfigError(f"The unit of {loss.name} depends on a traced or array hyperparameter.")
    return attach_unit(value, unit ** (int(degree) if degree == int(degree) else degree))


def check_arguments(loss: BaseLoss, data: LossArguments) -> None:
    """Raises `DomainError` if concrete `data` are outside the domain."""
    check_domain(_prepare_operands_jitted(loss, data), loss.name)


def compute_totals(loss: BaseLoss, data: LossArguments) -> Totals:
    """Returns Σ w ℓ and Σ w. Raises if they would depend on how the examples are batched."""
    arguments.reject_per_example_hyperparameters(loss, np.shape(data.outputs))
    operands = arguments.prepare_operands(loss, data, is_batched=True)
    if isinstance(operands, SampleOperands):
        require_trainable_axes(loss.name, operands)
    total, weight = sum_terms(operands.compute_terms())
    if operands.weights is not None:  # an infinite sum of weights would make the mean 0
        total = jnp.where(weight > _MAX_WEIGHT_SUM, jnp.nan, total)
    return Totals(total, weight)


@jax.jit(static_argnums=(2, 3, 4))
def _reduce_loss(
    loss: BaseLoss, data: LossArguments, reduction: Reduction, axis: Axis, is_eager: bool
) -> tuple[Array, Array]:
    """Returns the reduced loss, and its sum, which is NaN if any element is.

    `is_eager` means that there is no enclosing computation that XLA could fuse the terms into.
    """
    if reduction not in get_args(Reduction):
        raise make_unknown_name_error("reduction", reduction, get_args(Reduction))
    operands, is_mean = arguments.prepare_operands(loss, data), reduction == "mean"
    if is_mean:
        operands = operands.normalize_weights(axis)
    use_blocks = not loss.per_sample and blocks.should_use_blocks(operands)
    if reduction == "none":
        if is_eager and use_blocks and not blocks.should_use_threads(operands.outputs.size):
            return blocks.compute_in_blocks(operands)
        value = operands.compute_unreduced()
    elif axis is None and use_blocks:
        value = blocks.reduce_in_blocks(is_mean, operands)
    else:
        value = reduce_totals(sum_terms(operands.compute_terms(), axis), is_mean)
    return value, jax.lax.stop_gradient(value).sum()
