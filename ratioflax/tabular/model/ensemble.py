"""An ensemble that learns, during training, how smooth a fit its table needs.

A noisy table needs a smooth fit, and a precise one a sharp fit. So each member has three MLPs, from
smooth to sharp, and holds one fold of the rows out of their training. Its predictions for that fold
train only the weights that mix the three. That is stacking by cross-validation, in one run and
under the run's loss.
"""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import initializers
from jax.typing import ArrayLike
from numpy.typing import NDArray

from ratioflax.tabular.model import embeddings
from ratioflax.tabular.model.embeddings import NUMERIC_EMBEDDING_SIZE, make_uniform_initializer

_MLP_COUNT = 3
_MIXING_GAIN = 10.0

GainPerMLP = tuple[float, float, float]
"""The gains of the smooth, the medium and the sharp MLP."""


@dataclass(frozen=True)
class Gains:
    """Fixed factors on the weights, with which one optimiser trains three different MLPs.

    Under AdamW, a factor on a weight raises its learning rate and weakens its decay. A run records
    its gains, since its parameters are meaningless with any others.

    Attributes:
        periodic: For the weights that read the periodic embeddings.
        categorical: For the weights that read the category embeddings.
        hidden: For the hidden layers.
        output: For the output layer.
        linear: For the linear skip connection.
        frequency_std: The initial standard deviation of the periodic embeddings' frequencies.
    """

    periodic: GainPerMLP = (0, 0.5, 4)
    categorical: GainPerMLP = (0.4, 1, 2.5)
    hidden: GainPerMLP = (0.3, 1.2, 3.5)
    output: GainPerMLP = (0.4, 1, 2.5)
    linear: GainPerMLP = (1, 0.5, 0.3)
    frequency_std: float = 2.0


class StackedEnsemble(nn.Module):
    """The members and their mixing weights. `TabularModel` documents the attributes."""

    category_counts: tuple[int, ...]
    output_count: int
    members: int
    width: int
    depth: int
    gains: Gains

    @nn.compact
    def __call__(
        self, numbers: jax.Array, codes: jax.Array, folds: jax.Array | None, train: bool
    ) -> jax.Array:
        """Returns `[B, output_count]`, or `[B, 3 * members, output_count]` in training."""
        ensemble = nn.vmap(
            _Member,
            in_axes=None,
            axis_size=self.members,
            variable_axes={"params": 0},
            split_rngs={"params": True},
        )
        sizes = self.category_counts, self.output_count, self.width, self.depth
        members = ensemble(*sizes, self.gains, name="members")
        outputs = members(numbers, codes)  # [members, 3, output_count, B]
        logits = self.param("mixing", initializers.zeros, (1, _MLP_COUNT, self.output_count, 1))
        weights = jax.nn.softmax(_MIXING_GAIN * logits, axis=1)
        if not train:
            return (weights * outputs).sum(axis=1).mean(axis=0).T
        if folds is not None and self.members > 1:
            mixed = (weights * jax.lax.stop_gradient(outputs)).sum(axis=1, keepdims=True)
            is_held_out = jax.nn.one_hot(folds % self.members, self.members, dtype=bool, axis=0)
            outputs = jnp.where(is_held_out[:, None, None], mixed, outputs)
        return jnp.moveaxis(jax.lax.collapse(outputs, 0, 2), -1, 0)


class _Member(nn.Module):
    """Three MLPs over one embedding, each with a linear skip connection. Outputs start at 0."""

    category_counts: tuple[int, ...]
    output_count: int
    width: int
    depth: int
    gains: Gains

    @nn.compact
    def __call__(self, numbers: jax.Array, codes: jax.Array) -> jax.Array:
        """Returns outputs of shape `[3, output_count, B]`."""
        gains = self.gains
        embedding = embeddings.PeriodicEmbedding(
            frequency_count=8, frequency_std=gains.frequency_std
        )
        x = embeddings.embed_inputs(self, embedding, numbers, codes, self.category_counts)
        periodic = slice(numbers.shape[1], numbers.shape[1] * (1 + NUMERIC_EMBEDDING_SIZE))
        input_gains = np.ones((_MLP_COUNT, 1, len(x)), np.float32)
        input_gains[:, :, periodic] = _expand_gains(gains.periodic)
        input_gains[:, :, periodic.stop :] = _expand_gains(gains.categorical)
        hidden_gains = _expand_gains(gains.hidden)

        hidden = nn.relu(_ScaledDense(self.width, name="hidden_0")(x, hidden_gains * input_gains))
        for index in range(1, self.depth):
            hidden = nn.relu(_ScaledDense(self.width, name=f"hidden_{index}")(hidden, hidden_gains))
        output = _ScaledDense(self.output_count, zero_init=True, name="output")
        linear = _ScaledDense(self.output_count, zero_init=True, name="linear")
        skip = linear(x, _expand_gains(gains.linear) * input_gains)
        return output(hidden, _expand_gains(gains.output)) + skip


def _expand_gains(gains: GainPerMLP) -> NDArray[np.float32]:
    """Returns the gains as `[3, 1, 1]`, which broadcasts against a `_ScaledDense` kernel."""
    return np.array(gains, np.float32)[:, None, None]


class _ScaledDense(nn.Module):
    """A dense layer of each of the three MLPs, whose kernel is multiplied by fixed gains."""

    features: int
    zero_init: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, gains: ArrayLike) -> jax.Array:
        """Maps `[fan_in, B]` or `[3, fan_in, B]` to `[3, features, B]`."""
        fan_in = x.shape[-2]
        init = initializers.zeros if self.zero_init else make_uniform_initializer(fan_in**-0.5)
        kernel: jax.Array = self.param("kernel", init, (_MLP_COUNT, self.features, fan_in))
        bias: jax.Array = self.param("bias", initializers.zeros, (_MLP_COUNT, self.features, 1))
        return jnp.matmul(kernel * gains, x) + bias
