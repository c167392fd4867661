"""Completing a forward pass's `Context` with what only the user's functions need."""

import itertools
import math
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ratioflax.data.masks import get_shared_array, replace_masked_examples
from ratioflax.errors import ConfigError, ShapeError
from ratioflax.objective.context import Context
from ratioflax.objective.output_heads import OutputHeads
from ratioflax.utils.arrays import get_working_dtype
from ratioflax.utils.shapes import Shape, append_unit_axes

_MODEL_STREAM = np.uint32(0x6D6F646C)  # separates the model's keys from those that a user derives


def complete_context(context: Context, heads: OutputHeads, name: str) -> Context:
    """Returns the context of the function `name`.

    It has the predictions of `heads`, its own PRNG keys, and a batch in which masked examples are
    replaced.
    """
    batch = replace_masked_examples(context.batch)
    heads = replace(heads, heads=tuple(head.with_batch(batch) for head in heads.heads))
    function_key = jax.random.fold_in(context.key, np.uint32(zlib.crc32(name.encode())))
    call_indices = itertools.count()

    def compute_outputs(inputs: object, key: Array | None, train: bool) -> Any:
        if key is None:
            model_key = jax.random.fold_in(function_key, _MODEL_STREAM)
            key = jax.random.fold_in(model_key, next(call_indices))
        return context.model(inputs, key=key, train=train)

    def call_model(inputs: object, *, key: Array | None = None, train: bool = False) -> Any:
        return heads.expose_outputs(compute_outputs(inputs, key, train))

    def compute_predictions(
        inputs: object, *, scale: Any = None, key: Array | None = None, train: bool = False
    ) -> Any:
        heads.check_scale(scale)
        _require_same_scale(heads, batch.get("scale"), scale)
        return heads.predict(compute_outputs(inputs, key, train), scale)

    return replace(
        context,
        outputs=heads.expose_outputs(context.outputs),
        predictions=heads.predict(context.outputs, batch.get("scale")),
        batch=batch,
        key=function_key,
        model=call_model,
        compute_predictions=compute_predictions,
    )


def align_weights(name: str, context: Context, shape: Shape) -> tuple[Array, Array]:
    """Returns the weights and the mask of a function's values, from the batch's shared ones.

    Those align with the values from axis 0. Along an axis that the values don't have at the same
    length, the weight is the mean of the unmasked ones.
    """
    where, weights = (get_shared_array(context.batch, key) for key in ("where", "weights"))
    rank = max([len(shape), *(x.ndim for x in (where, weights) if x is not None)])
    mask = append_unit_axes(context.rows, rank)
    mask = mask if where is None else mask & (append_unit_axes(where, rank) != 0)
    weights = jnp.ones(()) if weights is None else weights.astype(get_working_dtype(weights))
    weights = jnp.where(mask, append_unit_axes(jnp.where(weights < 0, jnp.nan, weights), rank), 0)
    axes = tuple(i for i in range(1, rank) if shape[i : i + 1] != weights.shape[i : i + 1])
    for targets in jax.tree.leaves(context.batch.get("targets")):
        dropped_lengths = targets.shape[len(shape) :]
        for axis in set(range(1, len(shape))) - set(axes):
            if shape[axis] > 1 and shape[axis] in dropped_lengths:
                raise ShapeError(
                    f"The function {name!r} returned the shape {shape} for targets of shape "
                    f"{targets.shape}, so it is ambiguous whether `where` and `weights` apply "
                    f"along its axis {axis}. Reduce with keepdims=True."
                )
    count = jnp.broadcast_to(mask, weights.shape).sum(axes, keepdims=True)
    weights = weights.sum(axes, keepdims=True) / jnp.maximum(count, 1)
    return weights.reshape(weights.shape[: len(shape)]), count.reshape(
        count.shape[: len(shape)]
    ) > 0


def perturb_masked_targets(context: Context) -> Context | None:
    """Returns the context with other values in the target elements that a shared `where` masks.

    The result is `None` if that mask has no axes besides the batch axis.
    """
    where, targets = get_shared_array(context.batch, "where"), context.batch.get("targets")
    if where is None or targets is None or math.prod(where.shape[1:]) == 1:
        return None

    def perturb_array(x: Array) -> Array:
        is_aligned = all(a in (1, b) for a, b in zip(where.shape, x.shape, strict=False))
        if x.ndim < where.ndim or not is_aligned:
            return x
        is_kept = append_unit_axes(where != 0, x.ndim) | append_unit_axes(~context.rows, x.ndim)
        return jnp.where(is_kept, x, (3 * abs(x) + 1).astype(x.dtype))

    return replace(
        context, batch={**context.batch, "targets": jax.tree.map(perturb_array, targets)}
    )


def make_masked_targets_message(name: str) -> str:
    """Returns the error for a function whose value changes with `perturb_masked_targets`."""
    return (
        f"The function {name!r} reads target elements that `where` masks, which may contain any "
        "value. Return a value for each element, which is masked for you, or reduce with "
        'where=context.batch["where"]. Pass values that it should read there in `extras`.'
    )


def _require_same_scale(heads: OutputHeads, batch_scale: object, scale: object) -> None:
    for head in heads.heads:
        expected, actual = (head.selector.select_for_target(x) for x in (batch_scale, scale))
        if (expected is None) != (actual is None):
            for_target = f" for {head.selector.target!r}" if isinstance(scale, Mapping) else ""
            remedy = "Omit it." if expected is None else 'Pass scale=context.batch["scale"], or 1.'
            raise ConfigError(
                f"context.compute_predictions takes `scale`{for_target} exactly if the batch has "
                f"one. {remedy}"
            )
