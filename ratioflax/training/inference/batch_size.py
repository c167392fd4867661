"""Choosing the largest inference batch size that the model's activations allow."""

import jax

from ratioflax.data.batches import Batch, get_example_bytes, round_up_to_multiple
from ratioflax.parallel.batch_layout import CONSTANTS_KEY, map_batch
from ratioflax.parallel.sharding_strategy import ShardingStrategy
from ratioflax.training import hardware
from ratioflax.training.state import FlaxState
from ratioflax.utils.jaxprs import get_largest_array_bytes
from ratioflax.utils.pytrees import flatten_tree

_MAX_CACHE_SIZE = 256
_cache: dict[object, int] = {}  # tracing takes longer than a small prediction does


def choose_batch_size(
    function: jax.stages.Wrapped,
    arguments: tuple[FlaxState, *tuple[object, ...]],
    strategy: ShardingStrategy,
    requested_size: int | None,
    empty_batch: Batch,
    example_count: int,
) -> int:
    """Returns the process-local batch size for inference: `requested_size`, or else what fits.

    `function(*arguments, batch, strategy=...)` is traced at the default size. The batch shrinks
    until its largest array is a small fraction of the device's memory. So a model that can be
    trained can be evaluated. The last two parameters are those of a `BatchSizeChooser`.
    """
    local_shards, global_shards = strategy.local_shard_count, strategy.global_shard_count
    if requested_size is not None:
        return round_up_to_multiple(requested_size, local_shards)
    state, profile = arguments[0], hardware.detect_hardware(arguments[0], strategy)
    limit = max(1, profile.max_inference_bytes // get_example_bytes(empty_batch))
    limit = min(limit, profile.max_inference_examples) * local_shards
    size = round_up_to_multiple(min(example_count, limit), local_shards)
    leaves, structure = flatten_tree((arguments, empty_batch))
    key = function, strategy, profile, size, structure, *(getattr(x, "shape", ()) for x in leaves)
    if key in _cache:
        return _cache[key]

    def measure_largest_bytes(local_size: int) -> int:
        def make_abstract_array(x: jax.Array) -> jax.ShapeDtypeStruct:
            shape = local_size // local_shards * global_shards, *x.shape[1:]
            return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(x.dtype))

        batch = map_batch(make_abstract_array, empty_batch)
        traced = function.trace(*arguments, batch, strategy=strategy)
        return get_largest_array_bytes(traced.jaxpr.jaxpr)

    largest_bytes = measure_largest_bytes(size)
    # A copy of a parameter doesn't shrink with the batch.
    param_bytes = max((x.nbytes for x in jax.tree.leaves(state.params)), default=0)
    allowed_bytes = max(profile.max_activation_bytes * global_shards, 2 * param_bytes)
    if largest_bytes > allowed_bytes and CONSTANTS_KEY in empty_batch:
        # Nor does an array that is computed from the constants.
        allowed_bytes = max(allowed_bytes, measure_largest_bytes(local_shards))
    if largest_bytes > allowed_bytes:
        fitting_size = max(1, size * allowed_bytes // largest_bytes)
        size = round_up_to_multiple(1 << (fitting_size.bit_length() - 1), local_shards)
    if len(_cache) >= _MAX_CACHE_SIZE:
        _cache.clear()
    _cache[key] = size
    return size
