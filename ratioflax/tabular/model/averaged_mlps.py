"""The `averaged_mlps` architecture, which some stored runs use as their default model."""

from collections.abc import Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ratioflax.tabular.model.embeddings import PeriodicEmbedding, embed_inputs


class AveragedMLPs(nn.Module):
    """The mean of MLPs over one shared embedding. `TabularModel` documents the attributes."""

    category_counts: tuple[int, ...]
    output_count: int = 1
    members: int = 5
    width: int = 32
    depth: int = 2

    @nn.compact
    def __call__(self, inputs: Mapping[str, ArrayLike], train: bool = False) -> jax.Array:
        """Returns `[B, output_count]`, or `[B, members, output_count]` in training."""
        numbers, codes = jnp.asarray(inputs["numbers"]), jnp.asarray(inputs["categories"])
        ensemble = nn.vmap(
            _MLP,
            in_axes=None,
            out_axes=1,
            axis_size=self.members,
            variable_axes={"params": 0},
            split_rngs={"params": True},
        )
        with jax.default_matmul_precision("highest"):
            embedding = PeriodicEmbedding(frequency_count=16, frequency_std=1.0)
            x = embed_inputs(self, embedding, numbers, codes, self.category_counts)
            outputs = ensemble(self.width, self.depth, self.output_count, name="members")(x.T)
        return outputs if train else outputs.mean(axis=1)


class _MLP(nn.Module):
    width: int
    depth: int
    output_count: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(self.depth):
            x = nn.relu(nn.Dense(self.width)(x))
        return nn.Dense(self.output_count, kernel_init=nn.initializers.zeros)(x)
