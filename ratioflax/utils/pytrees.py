"""Helpers for pytrees of arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

type Leaf = Array | NDArray[np.generic]
"""An array in a state or a batch."""

flatten_tree: Callable[[Any], tuple[list[Any], Any]] = jax.tree.flatten
"""`jax.tree.flatten`, with a signature that mypy can read."""


def is_traced(*trees: object) -> bool:
    """Returns whether any leaf is a tracer of `jit`, `grad`, `vmap` or another transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_prng_key(leaf: object) -> bool:
    """Returns whether `leaf` is a typed PRNG key, which can't be converted to NumPy."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def cast_tree_like(tree: object, template: Any) -> Any:
    """Returns the leaves of `tree` in the structure and dtypes of `template`, for a loop carry."""
    template_leaves, treedef = flatten_tree(template)
    pairs = zip(template_leaves, jax.tree.leaves(tree), strict=True)
    return treedef.unflatten(
        [new if new is old else jnp.asarray(new, jax.typeof(old).dtype) for old, new in pairs]
    )
