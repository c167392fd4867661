"""States whose outputs are their inputs, so that a test chooses the predictions."""

import jax
import optax
from flax import linen

import ratioflax as rf

SGD = optax.sgd(0.0)


class Passthrough(linen.Module):
    @linen.compact
    def __call__(self, x):
        bias = self.param("bias", linen.initializers.zeros, ())
        return jax.tree.map(lambda leaf: leaf + bias, x)


class Noise(linen.Module):
    """Returns standard normal noise, in evaluation too."""

    @linen.compact
    def __call__(self, x):
        bias = self.param("bias", linen.initializers.zeros, ())
        return bias + jax.random.normal(self.make_rng("noise"), x.shape[:1])


def create_passthrough_state(inputs, model=None):
    return rf.create_state(model or Passthrough(), SGD, jax.tree.map(lambda x: x[:1], inputs))
