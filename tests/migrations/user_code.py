"""The models and functions that the archives in `fixtures/` import as `user_code`.

The archives store these import paths, parameter names and results. Add new definitions, and leave
the existing ones unchanged.
"""

import jax
import jax.numpy as jnp
from flax import linen, nnx


class PointwiseMLP(linen.Module):
    """Maps `[..., input_channels]` to `[..., channel_count]`."""

    channel_count: int = 1

    @linen.compact
    def __call__(self, inputs):
        return linen.Dense(self.channel_count)(linen.tanh(linen.Dense(4)(inputs)))


class LinearStepper(nnx.Module):
    """Maps a frame of shape `[B, 6]` to the next frame."""

    def __init__(self, *, rngs):
        self.linear = nnx.Linear(6, 6, rngs=rngs)

    def __call__(self, frame):
        return self.linear(frame)


class BatchNormMLP(linen.Module):
    """Has a layer before BatchNorm, so that the statistics depend on the parameters."""

    @linen.compact
    def __call__(self, inputs, train):
        hidden = linen.Dense(4, use_bias=False)(inputs)
        hidden = linen.BatchNorm(use_running_average=not train, momentum=0.8)(hidden)
        return linen.Dense(1)(linen.tanh(hidden))


class TwoHeadModel(linen.Module):
    """Has a constant initialiser, so that its outputs don't depend on a random key."""

    @linen.compact
    def __call__(self, inputs):
        hidden = linen.Dense(1, kernel_init=linen.initializers.constant(0.5))(inputs)
        return {"level": hidden, "cost": -hidden}


def compute_derivative_residual(context):
    """Penalises `context.model` and `context.outputs`, so the result depends on their scale."""
    inputs = context.batch["inputs"]
    _, derivative = jax.jvp(context.model, [inputs], [jnp.ones_like(inputs)])
    return ((derivative - 2) ** 2 + 0.1 * context.outputs**2).mean(axis=1)


def compute_cost_penalty(context):
    return 1e-4 * context.predictions["cost"][:, 0] ** 2


def compute_term_weight(step):
    """A schedule that pickles, unlike the closures that Optax returns."""
    return 0.5 / (1 + step)


def apply_model_twice(model, inputs, train):
    """A `model.call` that feeds the outputs back, so the result depends on their scale."""
    return model(model(inputs))


def get_outputs(context):
    return context.outputs
