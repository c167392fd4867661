"""Evaluation of a loss in a loop over blocks, which is faster than XLA's default on one CPU.

XLA materialises every term before it sums them, wakes its threads for as few as several thousand
elements, and runs about three times slower if the elements don't divide evenly among the threads.
A loop over small blocks stays in cache and has none of these costs.
"""

import functools
import os
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from ratioflax.loss.evaluation.derivatives import compute_sparse_jvp, get_nonzero_tangents
from ratioflax.loss.evaluation.elementwise import Operands
from ratioflax.loss.reduction import Terms, Totals, reduce_totals, sum_terms
from ratioflax.utils.sharding import is_on_single_cpu

type _BlockFunction = Callable[[Operands], tuple[Terms, Array | None]]
"""Returns terms to sum, and an element-wise output or `None`."""

type _LoopResult = tuple[Totals, Array | None]
type _Carry = tuple[Array | int, Terms, Array | None]

_SMALL_BLOCK_SIZE, _THREADED_BLOCK_SIZE = 512, 16384
_MIN_THREADED_SIZE = 1 << 17
_MIN_UNCACHED_SIZE = 1 << 22  # from here, materialising the terms costs as much as computing them
_BLOCKS_PER_ACCUMULATOR = 64  # bounds the rounding error of each partial sum


def should_use_blocks(operands: Operands) -> bool:
    """Returns whether to use blocks. On several devices, the loop would gather sharded arrays."""
    outputs = operands.outputs
    return (
        outputs.size >= 2 * _SMALL_BLOCK_SIZE
        and all(leaf.size in (1, outputs.size) for leaf in jax.tree.leaves(operands))
        and is_on_single_cpu(outputs)
    )


def should_use_threads(size: int, work_factor: int = 1) -> bool:
    """Returns whether XLA's threads, with `work_factor` times the work, beat blocks on one core."""
    core_count = os.cpu_count() or 1
    imbalance_factor = 1 if size % core_count == 0 else 3
    return size >= _MIN_THREADED_SIZE and core_count > work_factor * imbalance_factor


def compute_in_blocks(operands: Operands) -> tuple[Array, Array]:
    """Returns the element-wise w ℓ, and its sum."""

    def compute_block(block: Operands) -> tuple[Terms, Array]:
        weighted_losses, _ = block.compute_terms()
        return (weighted_losses, None), weighted_losses

    totals, weighted_losses = _map_blocks(compute_block, _SMALL_BLOCK_SIZE, operands)
    assert weighted_losses is not None
    return weighted_losses, totals.total


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def reduce_in_blocks(is_mean: bool, operands: Operands) -> Array:
    """Returns the weighted mean of all the terms if `is_mean`, and otherwise their sum."""
    size = _THREADED_BLOCK_SIZE if should_use_threads(operands.outputs.size) else _SMALL_BLOCK_SIZE
    totals, _ = _map_blocks(lambda block: (block.compute_terms(), None), size, operands)
    return reduce_totals(totals, is_mean)


@functools.partial(reduce_in_blocks.defjvp, symbolic_zeros=True)
def _reduce_in_blocks_jvp(
    is_mean: bool, primals: tuple[Operands], tangents: tuple[Operands]
) -> tuple[Array, Array]:
    """Computes the value and the gradient in one loop, which also scales an unweighted mean's."""
    (operands,), (tangent,) = primals, tangents
    size = operands.outputs.size
    is_weighted = operands.where is not None or operands.weights is not None
    cotangent = 1 / size if is_mean and not is_weighted else 1

    def compute_block(block: Operands) -> tuple[Terms, Array]:
        losses, pullback, weights = jax.vjp(
            lambda x: replace(block, outputs=x).compute_terms(), block.outputs, has_aux=True
        )
        return (losses, weights), pullback(jnp.full_like(losses, cotangent))[0]

    if (
        len(get_nonzero_tangents(tangent)) != 1
        or isinstance(tangent.outputs, SymbolicZero)
        or should_use_threads(size, work_factor=2 if size >= _MIN_UNCACHED_SIZE else 1)
    ):
        return compute_sparse_jvp(
            lambda x: reduce_totals(sum_terms(x.compute_terms()), is_mean), operands, tangent
        )
    totals, gradient = _map_blocks(compute_block, _SMALL_BLOCK_SIZE, operands)
    assert gradient is not None
    totals_tangent = totals._replace(total=(gradient * tangent.outputs).sum())
    return reduce_totals(totals, is_mean), reduce_totals(totals_tangent, is_mean and is_weighted)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _map_blocks(function: _BlockFunction, block_size: int, operands: Operands) -> _LoopResult:
    """Applies `function` to each block, and returns its summed terms and concatenated outputs."""
    shape, size = operands.outputs.shape, operands.outputs.size
    block_count = -(-size // block_size)
    flattened = jax.tree.map(lambda x: x.reshape(-1 if x.size > 1 else ()), operands)

    def read_block(x: Array, start: Array | int) -> Array:
        return lax.dynamic_slice_in_dim(x, start, block_size, allow_negative_indices=False)

    def write_block(x: Array, block: Array, start: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(x, block, start, 0, allow_negative_indices=False)

    def evaluate_block(start: Array | int) -> tuple[Terms, Array | None]:
        return function(jax.tree.map(lambda x: read_block(x, start) if x.ndim else x, flattened))

    def accumulate_block(carry: _Carry) -> _Carry:
        index, sums, outputs = carry
        start = jnp.minimum(index * block_size, size - block_size)
        is_new = jnp.arange(block_size) >= index * block_size - start  # the last two blocks overlap
        sum_start = lax.div(index, _BLOCKS_PER_ACCUMULATOR) * block_size
        terms, block_outputs = evaluate_block(start)

        def add_terms(total: Array, x: Array) -> Array:
            block_sum = read_block(total, sum_start) + jnp.where(is_new, x, 0)
            return write_block(total, block_sum, sum_start)

        sums = jax.tree.map(add_terms, sums, terms)
        write_outputs = functools.partial(write_block, start=start)
        return index + 1, sums, jax.tree.map(write_outputs, outputs, block_outputs)

    terms, block_outputs = jax.eval_shape(evaluate_block, 0)
    accumulator_size = -(-block_count // _BLOCKS_PER_ACCUMULATOR) * block_size
    sums = jax.tree.map(lambda x: jnp.zeros(accumulator_size, x.dtype), terms)
    initial: _Carry = 0, sums, jax.tree.map(lambda x: jnp.zeros(size, x.dtype), block_outputs)
    # Not a scan, out of which JAX would hoist each constant as an array.
    _, (total, weight), outputs = lax.while_loop(
        lambda carry: carry[0] < block_count, accumulate_block, initial
    )
    weight = jnp.asarray(size, total.dtype) if weight is None else weight.sum()
    return Totals(total.sum(), weight), jax.tree.map(lambda x: x.reshape(shape), outputs)


@functools.partial(_map_blocks.defjvp, symbolic_zeros=True)
def _map_blocks_jvp(
    function: _BlockFunction, block_size: int, primals: tuple[Operands], tangents: tuple[Operands]
) -> tuple[_LoopResult, _LoopResult]:
    def apply_unblocked(operands: Operands) -> _LoopResult:
        terms, outputs = function(operands)
        return sum_terms(terms), outputs

    _, tangent = compute_sparse_jvp(apply_unblocked, *primals, *tangents)
    return _map_blocks(function, block_size, *primals), tangent
