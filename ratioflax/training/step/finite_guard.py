"""Detecting and reverting a non-finite step, in as few kernels as possible."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

_MAX_CONCATENATED_SIZE = 1 << 16  # up to this size, an array is cheaper to reduce with others


def detect_nonfinite_step[T](old: T, new: T, loss: Array, *, is_sharded: bool) -> Array:
    """Returns 1 if `loss` isn't finite or an element of the state has become so, and else 0.

    NaN and infinity persist in parameters and running averages, so one check after many steps is
    as reliable as a check after each.
    """
    by_shape = {loss.shape: jnp.isfinite(loss)}  # a parameter and its moments share a reduction
    for old_leaf, new_leaf in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True):
        if new_leaf is not old_leaf and jnp.issubdtype(new_leaf.dtype, jnp.inexact):
            is_valid = jnp.isfinite(new_leaf) | ~jnp.isfinite(old_leaf)
            by_shape[new_leaf.shape] = by_shape.get(new_leaf.shape, True) & is_valid
    # Concatenating sharded arrays would gather them.
    limit = 1 if is_sharded else _MAX_CONCATENATED_SIZE
    large = [mask.all(keepdims=True) for mask in by_shape.values() if mask.size > limit]
    small = [mask for mask in by_shape.values() if mask.size <= limit]
    concatenated = jnp.concatenate([mask.ravel() for mask in small + large])
    # Without the barrier, XLA would split this into a reduction for each operand again.
    return jnp.max((~lax.optimization_barrier(concatenated)).astype(jnp.int32))


def _select_tree[T](is_finite: Array, new: T, old: T) -> T:
    selected: T = jax.tree.map(lambda a, b: a if a is b else jnp.where(is_finite, a, b), new, old)
    return selected


def _select_in_loop[T](is_finite: Array, new: T, old: T) -> T:
    """Reverts in a loop of at most one iteration. Unlike `where` or `cond`, it copies nothing."""

    def revert_state(carry: tuple[Array, T]) -> tuple[Array, T]:
        return is_finite | True, _select_tree(*carry, old)

    return lax.while_loop(lambda carry: ~carry[0], revert_state, (is_finite, new))[1]


@jax.custom_jvp
def select_if_finite[T](is_finite: Array, new: T, old: T) -> T:
    """Returns `new` if `is_finite`, and else `old`. On a GPU a loop would block the host."""
    selected: T = lax.platform_dependent(
        is_finite, new, old, cpu=_select_in_loop, default=_select_tree
    )
    return selected


select_if_finite.defjvp(functools.partial(jax.jvp, _select_tree))


def select_in_place_if_finite[T](is_finite: Array, new: T, old: T, recompute: Callable[[], T]) -> T:
    """Selects as `select_if_finite` does for a donated state, without materialising both.

    A GPU's compiler fuses the update into the select. A CPU's would write the new state out first,
    so there a conditional recomputes it over the old one.
    """
    selected: T = lax.platform_dependent(
        cpu=lambda: lax.cond(is_finite, recompute, lambda: old),
        default=lambda: _select_tree(is_finite, new, old),
    )
    return selected
