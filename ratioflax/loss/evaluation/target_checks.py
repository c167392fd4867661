"""Validation of a dataset's targets on the host, in blocks of examples.

The arrays here are NumPy arrays, so nothing is compiled or transferred to a device.
"""

import math
from collections.abc import Iterator
from typing import cast

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ratioflax.errors import DomainError, ShapeError
from ratioflax.loss.base import BaseLoss
from ratioflax.loss.evaluation import arguments, per_sample
from ratioflax.loss.evaluation.arguments import LossArguments
from ratioflax.loss.evaluation.domain import Violation, raise_first_violation
from ratioflax.loss.evaluation.elementwise import has_sign
from ratioflax.loss.hyperparameters import get_concrete_value
from ratioflax.utils.arrays import convert_to_real_array
from ratioflax.utils.shapes import Shape, align_with_batch_axis, append_unit_axes
from ratioflax.utils.units import convert_to_unit, drop_dimensionless_unit, split_unit
from ratioflax_registry.properties import Sign
from ratioflax_registry.sample import Axes

_BLOCK_SIZE = 1 << 16  # elements, few enough to stay in the cache
_MAX_COLUMN_COUNT = 1024
_MAX_DATASET_WEIGHT = 1e28  # its reciprocal is the minimum

type _Conditions = dict[str, tuple[Array, Sign]]


def infer_output_shape(loss: BaseLoss, data: LossArguments) -> Shape:
    """Returns the smallest output shape that fits `data` on the left, and `loss` on the right.

    For targets of shape (64, 6) and three quantiles, it is (64, 6, 3).
    """
    loss_shapes = _get_shapes(loss.curve, loss.nonzero_offset)
    shapes = _get_shapes(data.targets, data.where, data.weights)
    data_rank = max(1, *map(len, shapes), *(axis + 1 for axis in loss.axes or ()))
    loss_rank = max(map(len, loss_shapes), default=0)
    for rank in range(max(data_rank, loss_rank + 1), data_rank + loss_rank + 1):
        try:
            return np.broadcast_shapes(*loss_shapes, *(s + (1,) * (rank - len(s)) for s in shapes))
        except ValueError:
            continue
    arrays = {key: getattr(data, key) for key in ("targets", "where", "weights")}
    named_shapes = {key: np.shape(x) for key, x in arrays.items() if x is not None}
    raise ShapeError(
        f"The shapes {named_shapes} don't align along their leading axes, with each other or with "
        f"the loss's hyperparameters: {[s for s in loss_shapes if s] or 'all scalar'}."
    )


def check_weight_sum(weight_sum: float) -> None:
    """Raises `DomainError` if `weight_sum`, or its product with a loss, may not fit float32."""
    if not 1 / _MAX_DATASET_WEIGHT <= weight_sum <= _MAX_DATASET_WEIGHT:
        raise DomainError(
            f"The weights sum to {weight_sum:g}, and training accumulates such sums in float32. "
            "Divide them by their maximum, which changes no mean."
        )


def check_targets(loss: BaseLoss, data: LossArguments) -> float:
    """Returns the sum of the unmasked weights. Raises if it is 0, or `data` leave the domain."""
    data = data._replace(reference=arguments.get_required_reference(loss, data))
    data = jax.tree.map(np.asarray, data)
    if not math.prod(np.shape(data.targets)):
        raise DomainError("There are no targets.")
    _reject_long_hyperparameters(loss, data.targets.shape)
    shape = infer_output_shape(loss, data)
    axes = None
    if loss.per_sample:
        per_sample.require_unambiguous_axes(loss, shape)
        axes = per_sample.resolve_sample_axes(loss.axes, len(shape), loss.needs_reference)
    violations: dict[str, Violation] = {}
    weight_sum = 0.0
    for start, block in _iterate_blocks(_align_arguments(data, shape, axes or ()), shape):
        weight_sum += _sum_weights(block)
        for name, (values, sign) in _get_conditions(loss, block, axes).items():
            invalid = ~has_sign(values, sign)
            if invalid.any():
                first = violations.get(name) or _locate_violation(values, sign, start, shape[0])
                count = first.invalid_count + int(invalid.sum())
                violations[name] = first._replace(invalid_count=count)
    raise_first_violation(violations, loss.name, loss.nonzero_offset is not None)
    if weight_sum == 0:
        raise DomainError("There are no targets: all are masked or have the weight 0.")
    return weight_sum


def _get_shapes(*trees: object) -> list[Shape]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(trees)]


def _reject_long_hyperparameters(loss: BaseLoss, target_shape: Shape) -> None:
    """Raises for a hyperparameter with a value per example, before those are taken for columns."""
    for shape in _get_shapes(loss.curve, loss.nonzero_offset):
        spans_examples = shape[:1] == target_shape[:1] and len(shape) >= len(target_shape) > 0
        if spans_examples and shape[0] > _MAX_COLUMN_COUNT:
            arguments.reject_per_example_hyperparameters(loss, shape)


def _align_arguments(data: LossArguments, shape: Shape, axes: Axes) -> LossArguments:
    """Returns `data` at the rank of the output `shape`, aligned with its leading axes."""
    aligned: LossArguments = jax.tree.map(lambda x: append_unit_axes(x, len(shape)), data)
    scale = jax.tree.map(lambda x: align_with_batch_axis(x, shape, "scale"), aligned.scale)
    reference = jax.tree.map(lambda x: per_sample.align_reference(x, shape, axes), data.reference)
    return aligned._replace(scale=scale, reference=reference)


def _iterate_blocks(data: LossArguments, shape: Shape) -> Iterator[tuple[int, LossArguments]]:
    """Yields the index of each block's first example, and its data in the loss's compute dtype."""
    use_x64 = jax.config.read("jax_enable_x64") and data.targets.dtype.type != np.float32
    block_length = max(1, _BLOCK_SIZE // math.prod(shape[1:]))

    def read_block(x: Array, start: int) -> NDArray[np.floating]:
        block = x if x.shape[:1] in ((), (1,)) else x[start : start + block_length]
        block = convert_to_real_array(block, "targets and weights")
        with np.errstate(over="ignore"):
            floats = np.asarray(block, np.float64 if use_x64 else np.float32)
        example_count = min(block_length, shape[0] - start)
        return np.broadcast_to(floats, (example_count, *floats.shape[1:])) if x.ndim else floats

    for start in range(0, shape[0], block_length):
        yield start, jax.tree.map(lambda x, start=start: read_block(x, start), data)


def _sum_weights(block: LossArguments) -> float:
    weights = 1.0 if block.weights is None else convert_to_unit(block.weights, None, "weights")
    return float(np.abs(np.where(_has_weight(block), weights, 0)).sum(dtype=np.float64))


def _has_weight(block: LossArguments) -> Array:
    """Returns whether each element is unmasked and has a nonzero weight."""
    mask = cast(Array, np.asarray(True))
    for factor in jax.tree.leaves((block.where, block.weights)):
        mask = mask & (factor != 0)
    return mask


def _get_conditions(loss: BaseLoss, block: LossArguments, axes: Axes | None) -> _Conditions:
    """Returns each array of `block` that has a domain, by name, with its required sign."""
    unit = drop_dimensionless_unit(split_unit(block.targets)[1])
    targets = convert_to_unit(block.targets, unit, "targets")
    offset = reference = None
    if loss.nonzero_offset is not None:
        offset = get_concrete_value(convert_to_unit(loss.offset, unit, "offset"))
        offset = offset.astype(targets.dtype)
    sign = loss.curve.strip_units(unit).domain.target
    conditions = {"target": (targets if offset is None else targets + offset, sign)}
    if block.weights is not None:
        conditions["weight"] = convert_to_unit(block.weights, None, "weights"), Sign.NON_NEGATIVE
    if block.scale is not None:
        conditions["scale"] = split_unit(block.scale)[0], Sign.POSITIVE
    if block.where is not None:
        for name, (values, sign) in conditions.items():
            conditions[name] = cast(Array, np.where(block.where, values, 1)), sign
    if axes is None or 0 in axes:  # a sample that pools the examples extends beyond the block
        return conditions
    if block.reference is not None:
        reference = convert_to_unit(block.reference, unit, "reference")
    with np.errstate(invalid="ignore"):
        proxies = per_sample.compute_divisor_proxies(
            loss.curve.divisors, axes, targets, _has_weight(block), offset, reference
        )
    return conditions | {name: (proxy, Sign.POSITIVE) for name, proxy in proxies.items()}


def _locate_violation(values: Array, sign: Sign, start: int, example_count: int) -> Violation:
    """Returns the first invalid element of the block at `start`, with a count of 0 to add to."""
    invalid = ~has_sign(values, sign)
    local_index = int(invalid.argmax())
    value = float(np.broadcast_to(values, invalid.shape).flat[local_index])
    index = start * invalid[0].size + local_index
    return Violation(0, index, value, int(np.max(sign)), (example_count, *invalid.shape[1:]))
