"""The PRNG key of each batch in evaluation and prediction, for a model that draws noise there."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from ratioflax.errors import ConfigError
from ratioflax.training.state import FlaxState, adapt_state, get_step_key

type KeyIndex = NDArray[np.uint32] | Array
"""The seed and the index of a batch, which are traced so that neither recompiles."""


def require_seed(seed: int) -> None:
    """Raises `ConfigError` unless `seed` is a non-negative integer."""
    if not hasattr(seed, "__index__") or seed < 0:
        raise ConfigError(
            f"seed must be an integer ≥ 0, but got {seed!r}. To train on the examples in their "
            "order, pass shuffle=False."
        )


def make_key_index(seed: int, batch_index: int) -> NDArray[np.uint32]:
    """Returns the `KeyIndex` of a batch."""
    return np.array([int(seed) % 2**32, batch_index], np.uint32)


def offset_by_contents(key_index: KeyIndex, inputs: object) -> Array:
    """Returns `key_index` with a checksum of `inputs` added to its batch index."""
    checksum = jnp.zeros((), jnp.uint32)
    for leaf in jax.tree.leaves(inputs):
        bits = jax.lax.bitcast_convert_type(jnp.real(leaf).astype(jnp.float32), jnp.uint32)
        checksum += bits.sum(dtype=jnp.uint32)
    return checksum * np.array([0, 1], np.uint32) + key_index


def get_batch_key(state: FlaxState, key_index: KeyIndex) -> Array:
    """Returns a batch's key. The first batch of the seed 0 has the key of the state's step."""
    key = get_step_key(adapt_state(state))
    batch_key = jax.random.fold_in(jax.random.fold_in(key, key_index[0]), key_index[1])
    data = jnp.where(key_index.any(), jax.random.key_data(batch_key), jax.random.key_data(key))
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))
