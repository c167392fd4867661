"""The best constant prediction of a loss, and the `output_scale` that initialises a model at it."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ratioflax.errors import ConfigError, DomainError
from ratioflax.loss.base import BaseLoss
from ratioflax.loss.config import resolve_schedules
from ratioflax.loss.evaluation.arguments import COLUMN_SCALE_HINT, LossArguments, prepare_operands
from ratioflax.loss.evaluation.constant_search import compute_mean_target, search_best_constant
from ratioflax.loss.evaluation.domain import check_domain
from ratioflax.loss.evaluation.elementwise import Operands
from ratioflax.loss.evaluation.target_checks import check_targets, infer_output_shape
from ratioflax.utils import units
from ratioflax.utils.arrays import get_working_dtype
from ratioflax.utils.pytrees import is_traced
from ratioflax.utils.shapes import append_unit_axes
from ratioflax.utils.units import attach_unit, combine_units, drop_dimensionless_unit, split_unit

_ZERO_TOLERANCE = 1e-20


def compute_best_constant(loss: BaseLoss, data: LossArguments) -> Array:
    """Returns the constant that minimises `loss`, for each column, with its unit."""
    constant = _search_constant(loss, _prepare_checked_operands(loss, data))
    return attach_unit(constant, _get_constant_unit(data))


def compute_centered_scale(loss: BaseLoss, data: LossArguments) -> Array:
    """Returns the `output_scale` at which an output of 0 predicts the best constant or the mean."""
    if loss.link == "identity":
        raise ConfigError('centered needs link="exp" or link="softplus", but got link="identity".')
    operands = _prepare_checked_operands(loss, data)
    constant = _search_constant(loss, operands)
    if is_traced(constant) or not np.all(np.asarray(constant) > _ZERO_TOLERANCE):
        mean = compute_mean_target(operands).reshape(constant.shape)
        # A search for a minimum at 0 may end just above it, at a scale too small to train from.
        threshold = jnp.maximum(_ZERO_TOLERANCE * mean, 1e3 * jnp.finfo(mean.dtype).tiny)
        constant = jnp.where(constant <= threshold, mean, constant)
        is_unobserved = jnp.isnan(constant) & (mean == 0)  # masked in every example, as land is
        constant = jnp.where(is_unobserved, jnp.nanmean(constant), constant)
        if not is_traced(constant) and not (constant > 0).all():
            message = f"link={loss.link!r} predicts positive values, but the mean target is {mean}."
            raise DomainError(f"{message} {COLUMN_SCALE_HINT}" if mean.size > 1 else message)
    output_scale = constant if loss.link == "exp" else constant / math.log(2)
    return attach_unit(output_scale, _get_constant_unit(data))


def _prepare_checked_operands(loss: BaseLoss, data: LossArguments) -> Operands:
    """Returns the operands for a prediction of 1, after a domain check of concrete `data`."""
    loss, data = resolve_schedules(loss, 0), LossArguments.from_values(*data)
    if loss.needs_reference and data.reference is None:
        data = data._replace(reference=attach_unit(1.0, split_unit(data.targets)[1]))
    is_concrete = not is_traced(loss, data)
    device_arrays = [x for x in jax.tree.leaves(data) if isinstance(x, Array)]
    is_addressable = is_concrete and all(x.is_fully_addressable for x in device_arrays)
    if is_addressable:
        check_targets(loss, data)
    operands: Operands = _prepare_constant_operands(loss, data)
    if is_concrete and not is_addressable:
        check_domain(operands, loss.name)
    return operands


@jax.jit
def _prepare_constant_operands(loss: BaseLoss, data: LossArguments) -> Operands:
    shape = infer_output_shape(loss, data)
    aligned: LossArguments = jax.tree.map(lambda x: append_unit_axes(x, len(shape)), data)
    ones = attach_unit(jnp.ones(shape, get_working_dtype(data.targets)), _get_constant_unit(data))
    data = aligned._replace(outputs=ones, reference=data.reference)
    loss = replace(loss, link="identity", output_scale=1.0)
    return prepare_operands(loss, data, loss.needs_reference).normalize_weights(None)


def _get_constant_unit(data: LossArguments) -> units.Unit:
    """Returns the unit of `targets` divided by that of `scale`."""
    targets, scale = (drop_dimensionless_unit(split_unit(x)[1]) for x in (data.targets, data.scale))
    return drop_dimensionless_unit(combine_units(targets, None if scale is None else scale**-1))


def _search_constant(loss: BaseLoss, operands: Operands) -> Array:
    gradient_only = loss.per_sample or any(entry.detached for entry in loss.curve.entries)
    if not gradient_only:
        gradient_only = loss.properties.convex_in_log or loss.properties.convex_in_ratio
    constant: Array = search_best_constant(operands, gradient_only)
    return constant.reshape(()) if constant.size == 1 else constant
