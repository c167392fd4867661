"""Helpers for custom JVPs, and the JVP that lets a GPU fuse a loss with its gradient."""

import functools
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from ratioflax.utils.pytrees import flatten_tree


def get_nonzero_tangents(tangents: object) -> dict[int, Array]:
    """Returns the leaves of `tangents` that aren't symbolic zeros, by leaf index."""
    leaves = enumerate(jax.tree.leaves(tangents))
    return {index: tangent for index, tangent in leaves if not isinstance(tangent, SymbolicZero)}


def compute_sparse_jvp[T, R](function: Callable[[T], R], primals: T, tangents: T) -> tuple[R, R]:
    """Computes `jax.jvp` with respect to the leaves whose tangents aren't symbolic zeros."""
    (leaves, treedef), nonzero_tangents = flatten_tree(primals), get_nonzero_tangents(tangents)

    def call_function(perturbed: dict[int, Array]) -> R:
        return function(treedef.unflatten([perturbed.get(i, x) for i, x in enumerate(leaves)]))

    perturbed = {index: leaves[index] for index in nonzero_tangents}
    return cast(tuple[R, R], jax.jvp(call_function, [perturbed], [nonzero_tangents]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def call_with_separate_jvp[T](function: Callable[[T], Array], arguments: T) -> Array:
    """Calls `function(arguments)`, with a JVP that reuses no intermediate array of the value.

    If a sum and a gradient have an expensive common subexpression, XLA's GPU compiler writes it to
    memory and reads it back. If only their inputs are common, it fuses both into one kernel.
    """
    return function(arguments)


@functools.partial(call_with_separate_jvp.defjvp, symbolic_zeros=True)
def _compute_separate_jvp[T](
    function: Callable[[T], Array], primals: tuple[T], tangents: tuple[T]
) -> tuple[Array, Array]:
    _, tangent = compute_sparse_jvp(function, jax.tree.map(_disable_cse, primals[0]), tangents[0])
    return function(primals[0]), tangent


def _disable_cse(x: Array) -> Array:
    """Returns `x` behind a select that is always true, which LLVM simplifies but XLA doesn't.

    This prevents XLA's common subexpression elimination (CSE) between `x` and the result.
    """
    if x.ndim == 0 or x.dtype == bool:
        return x
    bits = lax.bitcast_convert_type(x, f"int{jnp.finfo(x.dtype).bits}")
    result = lax.platform_dependent(cpu=lambda: x, default=lambda: jnp.where(bits | 1 != 0, x, 0))
    return cast(Array, result)
