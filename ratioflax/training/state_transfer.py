"""Copying a state: onto a mesh, into separate buffers, and to the host."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ratioflax.parallel.sharding_strategy import ShardingStrategy
from ratioflax.training.hardware import start_host_transfer
from ratioflax.training.state import FlaxState, adapt_state
from ratioflax.utils.pytrees import is_prng_key


def shard_state[State: FlaxState](state: State, strategy: ShardingStrategy) -> State:
    """Transfers a state to the mesh, if any. One that is new to it follows its annotations."""
    if strategy.mesh is None:
        return state
    is_on_mesh = ShardingStrategy.from_state(state.step, None).mesh == strategy.mesh
    return strategy.shard_tree(state, None if is_on_mesh else adapt_state(state).partitioning)


def copy_aliased_leaves[State: FlaxState](state: State) -> State:
    """Copies each array that occurs twice in the state, since a buffer can be donated only once."""
    seen_ids = set()

    def copy_if_seen(leaf: Array) -> Array:
        if id(leaf) in seen_ids:
            return jnp.copy(leaf)
        seen_ids.add(id(leaf))
        return leaf

    copied: State = jax.tree.map(copy_if_seen, state)
    return copied


def copy_to_host[State: FlaxState](state: State) -> State:
    """Returns a copy of the state in host memory."""

    def copy_leaf(leaf: Array) -> object:
        if is_prng_key(leaf):
            return jnp.copy(leaf)
        if leaf.is_fully_addressable:
            return np.array(leaf)
        return jax.device_put(leaf, leaf.sharding.with_memory_kind("pinned_host"), may_alias=False)

    start_host_transfer([x for x in jax.tree.leaves(state) if x.is_fully_addressable])
    copied: State = jax.tree.map(copy_leaf, state)
    return copied
