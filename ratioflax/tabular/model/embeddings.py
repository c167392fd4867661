"""Embeddings of numeric and categorical inputs, for the default model."""

import math
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import initializers
from jax.typing import DTypeLike

NUMERIC_EMBEDDING_SIZE = 4
_CATEGORY_EMBEDDING_SIZE = 8


def make_uniform_initializer(std: float) -> Callable[..., Array]:
    """Returns a uniform initialiser, which compiles in half the time of JAX's normal one."""

    def initialize_weights(
        key: Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32
    ) -> Array:
        samples = jax.random.uniform(key, (math.prod(shape),), dtype, minval=-1, maxval=1)
        return 3**0.5 * std * samples.reshape(shape)

    return initialize_weights


def embed_inputs(
    module: nn.Module, periodic: nn.Module, numbers: Array, codes: Array, code_counts: Sequence[int]
) -> Array:
    """Returns the numbers, their periodic embeddings and the category embeddings, as `[F, B]`.

    Each feature has a learnt factor, with which the model can suppress it. The batch axis is last
    because the other axes are too short to fill a processor's vector registers.

    Args:
        module: The compact module that is being called, which owns the parameters.
        periodic: Its `PeriodicEmbedding`.
        numbers: Normalised numeric inputs, of shape `[B, numeric columns]`.
        codes: Category codes, of shape `[B, categorical columns]`.
        code_counts: The number of codes of each categorical column.
    """
    embeddings = [numbers.T]
    if numbers.shape[1]:
        embeddings.append(periodic(numbers.T))
    if code_counts:
        offsets = np.cumsum([0, *code_counts[:-1]])
        initializer = make_uniform_initializer(0.1)
        table = nn.Embed(sum(code_counts), _CATEGORY_EMBEDDING_SIZE, embedding_init=initializer)
        embeddings.append(jax.lax.collapse(table(codes + offsets[None]), 1).T)
    x = jnp.concatenate(embeddings)
    relevance: Array = module.param("relevance", initializers.ones, (1, len(x)))
    return x * relevance.T


class PeriodicEmbedding(nn.Module):
    """Learnt sums of sinusoids of each input, which fit sharp effects as a tree's splits do.

    The class name is in the parameter paths of stored runs.

    Attributes:
        frequency_count: The number of frequencies for each numeric column.
        frequency_std: Their initial standard deviation, in cycles per unit of the input.
    """

    frequency_count: int
    frequency_std: float

    @nn.compact
    def __call__(self, numbers: Array) -> Array:
        """Maps `[columns, B]` to `[columns * NUMERIC_EMBEDDING_SIZE, B]`."""
        shape = (len(numbers), 1, self.frequency_count)
        frequency = self.param("frequency", make_uniform_initializer(self.frequency_std), shape)
        phase = self.param("phase", make_uniform_initializer(12**-0.5), shape)
        kernel_shape = (len(numbers), self.frequency_count, NUMERIC_EMBEDDING_SIZE)
        kernel = self.param("mix", make_uniform_initializer(0.03), kernel_shape)
        sines = _approximate_sine(numbers[:, None] * frequency.mT + phase.mT)
        return jax.lax.collapse(kernel.mT @ sines, 0, 2)


def _approximate_sine(cycles: Array) -> Array:
    """Returns sin(2π · cycles) to within 0.06, from two parabolas. `jnp.sin` is slow on a CPU."""
    t = cycles - jnp.round(cycles)
    return 8 * t * (1 - 2 * jnp.abs(t))
