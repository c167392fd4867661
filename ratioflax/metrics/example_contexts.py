"""Contexts derived from a batch's: of single examples, without masked ones, and perturbed."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ratioflax.objective.context import Context
from ratioflax.parallel.batch_layout import map_batch, merge_batch, partition_batch
from ratioflax.utils.shapes import append_unit_axes

type ContextMap = Callable[[Context], Any]

_GOLDEN_RATIO = (1 + 5**0.5) / 2
_EXAMPLE_FIELDS = ("outputs", "predictions", "rows", "sown", "auxiliary")


def _map_examples(function: Callable[[Array], Array], context: Context) -> Context:
    """Applies `function` to each of the context's arrays that has the batch axis."""

    def map_array(x: Any) -> Any:
        return function(x) if np.shape(x)[:1] == context.rows.shape else x

    fields = {name: getattr(context, name) for name in _EXAMPLE_FIELDS}
    batch = map_batch(function, context.batch)
    return replace(context, batch=batch, **jax.tree.map(map_array, fields))


def map_over_examples(
    function: ContextMap, context: Context, out_axes: int | None = 0, splits_key: bool = True
) -> Any:
    """Returns the stacked results of `function` on the context of each example alone."""
    arrays: list[Array] = []
    _map_examples(lambda x: arrays.append(x) or x, context)  # type: ignore[func-returns-value]

    def call_function(example_arrays: list[Array], index: Array) -> Any:
        remaining = iter(example_arrays)
        example = _map_examples(lambda _: next(remaining)[None], context)
        key = jax.random.fold_in(context.key, index) if splits_key else context.key
        return function(replace(example, key=key))

    return jax.vmap(call_function, out_axes=out_axes)(arrays, jnp.arange(len(context.rows)))


def depends_on_examples(function: ContextMap, context: Context) -> bool:
    """Returns whether the result of `function` depends on the examples' values."""
    return _is_batched(lambda: map_over_examples(function, context, None, splits_key=False))


def depends_on_key(function: ContextMap, context: Context) -> bool:
    """Returns whether `function` draws noise."""

    def call_with_key(key: Array) -> Any:
        return function(replace(context, key=key))

    mapped = jax.vmap(call_with_key, out_axes=None)
    return _is_batched(lambda: mapped(context.key[None]))


def _is_batched(call_mapped: Callable[[], object]) -> bool:
    """Returns whether a `vmap` with `out_axes=None` fails, as it does for a result that varies."""
    try:
        jax.eval_shape(call_mapped)
    except ValueError:
        return True
    return False


def _select_unmasked(context: Context, size: int) -> Callable[[Array], Array]:
    """Returns a function that takes the first `size` unmasked examples, repeated if too few."""
    ranks = jnp.cumsum(context.rows) - 1
    selected_ranks = jnp.arange(size) % jnp.maximum(ranks[-1] + 1, 1)
    selection = context.rows[None] & (ranks[None] == selected_ranks[:, None])

    def take_array(x: Array) -> Array:
        # A sum selects the examples, because indexing would gather a sharded batch.
        mask = append_unit_axes(selection, x.ndim + 1)
        return jnp.where(mask, x[None], jnp.zeros((), x.dtype)).sum(1, dtype=x.dtype)

    return take_array


def fill_masked_examples(context: Context) -> Context:
    """Returns the context with each masked example replaced by an unmasked one, mask and all."""
    take_first = _select_unmasked(context, 1)

    def fill_array(x: Array) -> Array:
        return jnp.where(append_unit_axes(context.rows, x.ndim), x, take_first(x))

    return _map_examples(fill_array, context)


def _perturb_floats(context: Context, exponents: Array) -> Context:
    """Multiplies each floating-point array by its own factor, to the power of `exponents[B]`."""
    array_indices = itertools.count(1)

    def perturb_array(x: Array) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return x
        factors = (1.5 + next(array_indices) * _GOLDEN_RATIO % 1) ** exponents
        return x * append_unit_axes(factors, x.ndim).astype(x.dtype)

    return _map_examples(perturb_array, context)


def perturb_masked_examples(context: Context) -> Context:
    """Returns the context with other floating-point values in its masked examples."""
    return _perturb_floats(context, jnp.where(context.rows, 0.0, 1.0))


def make_probe_context(context: Context) -> Context:
    """Returns a context of a few unmasked examples, an even number other than the batch size.

    Their values, weights and counts of unmasked elements differ, even if the batch has only one.
    """
    size = 6 if len(context.rows) == 4 else 4
    taken = _map_examples(_select_unmasked(context, size), context)
    probe = _perturb_floats(taken, jnp.linspace(0, 1, size))
    (examples, broadcast), where = partition_batch(probe.batch), taken.batch.get("where")
    if "where" not in examples or where is None or isinstance(where, Mapping):
        return probe
    is_unmasked = where[-1].ravel() != 0
    is_kept = is_unmasked & (2 * jnp.cumsum(is_unmasked) <= is_unmasked.sum() + 1)
    where = where.at[-1].set(jnp.where(is_kept.reshape(where.shape[1:]), where[-1], False))
    return replace(probe, batch=merge_batch({**examples, "where": where}, broadcast))
