"""The arguments of a loss call, and their conversion to operands of one unit, dtype and rank."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ratioflax.errors import ConfigError, ShapeError
from ratioflax.loss.base import BaseLoss
from ratioflax.loss.evaluation import per_sample
from ratioflax.loss.evaluation.elementwise import Operands
from ratioflax.loss.links import LINKS
from ratioflax.utils import arrays, units
from ratioflax.utils.arrays import Values
from ratioflax.utils.shapes import (
    Shape,
    align_with_batch_axis,
    append_unit_axes,
    broadcast_to_rank,
    broadcast_unambiguously,
)
from ratioflax.utils.units import attach_unit, combine_units, convert_to_unit, split_unit

COLUMN_SCALE_HINT = "`centered` computes one scale per column; for a single one, pass 1-D targets."
_ARGUMENT_NAMES = ("predictions", "targets", "where", "weights", "scale", "reference")
_WHERE = "The mask `where`"


class LossArguments(NamedTuple):
    """The arrays that a loss is called with. Each may be a Quantity."""

    outputs: Array
    targets: Array
    where: Array | None = None
    weights: Array | None = None
    scale: Array | None = None
    reference: Array | None = None

    @classmethod
    def from_values(cls, outputs: Values, targets: Values, *optional: Values | None) -> Self:
        """Converts lists, tables and integers to real arrays, each a single leaf for `jit`."""
        _require_targets(targets)
        values, masks = _split_masks((outputs, targets, *optional))
        data = cls(*map(arrays.convert_to_real_array, values, _ARGUMENT_NAMES))
        if not masks:
            return data
        shape = np.shape(data.outputs)
        aligned = [broadcast_to_rank(mask, shape, name) for name, mask in masks.items()]
        if data.where is not None:
            aligned.append(broadcast_unambiguously(jnp.asarray(data.where, bool), shape, _WHERE))
        return data._replace(where=functools.reduce(operator.and_, aligned))

    @classmethod
    def from_targets(cls, targets: Values, *optional: Values | None) -> Self:
        """Wraps the arrays of a dataset, which has no outputs yet, without copying them."""
        _require_targets(targets)
        values, masks = _split_masks((None, targets, *optional))
        data = cls(*map(arrays.convert_to_array, values, _ARGUMENT_NAMES))
        if not masks:
            return data
        factors = [np.asarray(x, bool) for x in (*masks.values(), data.where) if x is not None]
        aligned = [cast(Array, append_unit_axes(x, max(map(np.ndim, factors)))) for x in factors]
        try:
            return data._replace(where=functools.reduce(operator.and_, aligned))
        except ValueError:
            raise ShapeError(
                f"`where` and the masks of {list(masks)} have the shapes "
                f"{[x.shape for x in factors]}, which don't align along their leading axes."
            ) from None


def _split_masks(values: Sequence[object]) -> tuple[list[object], dict[str, Array]]:
    """Returns the arguments without their `np.ma` masks, and those as values of `where`, by name.

    `scale` and `reference` aren't element-wise, so they keep their masks, which are rejected.
    """
    unmasked, masks = list(values), {}
    for index, x in enumerate(values[: _ARGUMENT_NAMES.index("scale")]):
        if arrays.has_masked_values(x):
            unmasked[index], masks[_ARGUMENT_NAMES[index]] = x.data, cast(Array, ~x.mask)
    return unmasked, masks


def _require_targets(targets: Values | None) -> None:
    if targets is None:
        raise TypeError("A loss needs targets, but got None.")


def get_prediction_unit(loss: BaseLoss, outputs: Array, scale: Array | None) -> units.Unit:
    """Returns the unit of the predictions, to which all other arguments are converted."""
    unit = combine_units(split_unit(loss.output_scale)[1], split_unit(scale)[1])
    if loss.link == "identity":
        unit = combine_units(split_unit(outputs)[1], unit)
    return units.drop_dimensionless_unit(unit)


def prepare_operands(loss: BaseLoss, data: LossArguments, is_batched: bool = False) -> Operands:
    """Returns `loss` and `data` as unitless arrays of one dtype, each 0-D or of the outputs' rank.

    With `is_batched`, axis 0 is the batch axis even if it is the only axis, as in training.
    """
    if loss.is_scheduled:
        raise ConfigError(f"{loss.name} has a schedule, so call loss.at_step(step) first.")
    dtype = arrays.get_working_dtype(data.outputs, data.targets)
    where = None if data.where is None else jnp.asarray(data.where, bool)
    loss, data = jax.tree.map(lambda x: jnp.asarray(x, dtype), (loss, data._replace(where=None)))
    unit = get_prediction_unit(loss, data.outputs, data.scale)
    outputs, output_scale, example_scale = _strip_factor_units(loss, data.outputs, data.scale)
    shape = outputs.shape

    def broadcast_tree[T](tree: T, name: str) -> T:
        return cast(T, jax.tree.map(lambda x: broadcast_to_rank(x, shape, name), tree))

    def broadcast_factor(factor: Array | None, name: str) -> Array | None:
        return None if factor is None else broadcast_unambiguously(factor, shape, name)

    offset = None if loss.nonzero_offset is None else convert_to_unit(loss.offset, unit, "offset")
    operands = Operands(
        curve=broadcast_tree(loss.curve.strip_units(unit), "A hyperparameter"),
        link=loss.link,
        offset=broadcast_tree(offset, "offset"),
        output_scale=broadcast_to_rank(output_scale, shape, "output_scale", COLUMN_SCALE_HINT),
        outputs=outputs,
        targets=_broadcast_targets(loss, convert_to_unit(data.targets, unit, "targets"), shape),
        where=broadcast_factor(where, _WHERE),
        weights=broadcast_factor(convert_to_unit(data.weights, None, "weights"), "weights"),
        example_scale=example_scale,
    )
    if not loss.per_sample:
        loss.curve.require_elementwise(len(shape))
        return operands
    per_sample.require_unambiguous_axes(loss, shape)
    reference = get_required_reference(loss, data)
    is_batched = is_batched or (reference is not None and reference.ndim > 0)
    axes = per_sample.resolve_sample_axes(loss.axes, len(shape), is_batched)
    if reference is not None:
        reference = convert_to_unit(reference, unit, "reference")
        reference = per_sample.align_reference(reference, shape, axes)
    if loss.curve.divisors and operands.offset is not None:
        reduced_shape = per_sample.get_reduced_shape(shape, axes)
        align_with_batch_axis(operands.offset, reduced_shape, "offset", "samples")
    return per_sample.SampleOperands(**vars(operands), axes=axes, reference=reference)


def get_required_reference(loss: BaseLoss, data: LossArguments) -> Array | None:
    """Returns `data.reference`, or `None` if `loss` takes none. Raises if it is missing."""
    if not loss.needs_reference:
        return None
    if data.reference is None:
        raise ConfigError(
            f"{loss.name} needs a `reference`, in the call or as a key of the batch: a positive "
            "value for each sample, such as rf.seasonal_error(history, period)."
        )
    return data.reference


@jax.jit
def compute_predictions(loss: BaseLoss, outputs: Array, scale: Array | None) -> Array:
    """Returns `scale · output_scale · link(outputs)`, with its unit."""
    dtype = arrays.get_working_dtype(outputs)
    loss, outputs, scale = jax.tree.map(lambda x: jnp.asarray(x, dtype), (loss, outputs, scale))
    mantissa, factor, example_scale = _strip_factor_units(loss, outputs, scale)
    if mantissa.ndim:
        factor = broadcast_to_rank(factor, mantissa.shape, "output_scale", COLUMN_SCALE_HINT)
    if example_scale is not None:
        factor = factor * example_scale
    predictions = factor * LINKS[loss.link].apply(mantissa)
    return attach_unit(predictions, get_prediction_unit(loss, outputs, scale))


def reject_per_example_hyperparameters(loss: BaseLoss, output_shape: Shape) -> None:
    """Raises `ShapeError` if a hyperparameter spans the batch axis, which training shuffles."""
    hyperparameters = {
        "A hyperparameter": loss.curve,
        "offset": loss.nonzero_offset,
        "output_scale": loss.output_scale,
    }
    for name, tree in hyperparameters.items():
        for shape in map(np.shape, jax.tree.leaves(tree)):
            if shape and len(shape) == len(output_shape) and shape[0] != 1:
                raise ShapeError(
                    f"{name} of shape {shape} varies along the batch axis of outputs of shape "
                    f"{output_shape}, and would not be shuffled with the examples. Put a "
                    "per-example factor in the batch, as `scale`. A per-column value needs outputs "
                    "with a column axis."
                )


def _strip_factor_units(
    loss: BaseLoss, outputs: Array, scale: Array | None
) -> tuple[Array, Array, Array | None]:
    """Returns unitless `outputs`, `output_scale` and `scale`, in the prediction unit together."""
    unit = get_prediction_unit(loss, outputs, scale)
    if loss.link != "identity":
        outputs = convert_to_unit(outputs, None, f"The input of the {loss.link} link")
    outputs, outputs_unit = split_unit(outputs)
    example_scale, example_unit = split_unit(scale)
    factor, factor_unit = split_unit(loss.output_scale)
    product_unit = combine_units(outputs_unit, combine_units(factor_unit, example_unit))
    factor = convert_to_unit(attach_unit(factor, product_unit), unit, "output_scale")
    if scale is None:
        return outputs, factor, None
    return outputs, factor, align_with_batch_axis(example_scale, outputs.shape, "scale")


def _broadcast_targets(loss: BaseLoss, targets: Array, shape: Shape) -> Array:
    """Calls `broadcast_to_rank`, with a specific error for `[N]` against predictions `[N, 1]`."""
    if shape == (*targets.shape, 1) and targets.size > 1:
        raise ShapeError(
            f"predictions of shape {shape} against targets of shape {targets.shape} would compare "
            "every prediction with every target. Pass predictions[..., 0]."
        )
    # With an array of quantile levels, the targets may lack the last axis, as they do in a batch.
    has_levels = any(map(np.ndim, jax.tree.leaves(loss.curve)))
    return (broadcast_unambiguously if has_levels else broadcast_to_rank)(targets, shape, "targets")
