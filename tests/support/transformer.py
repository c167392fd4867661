"""A small transformer with logical axis annotations, for a mesh with data and model axes."""

import numpy as np
from flax import linen as nn

RULES = {"heads": "model", "mlp": "model"}


def make_partitioned_initializer(*names):
    return nn.with_logical_partitioning(nn.initializers.lecun_normal(), names)


class Transformer(nn.Module):
    width: int = 8
    head_count: int = 2
    layer_count: int = 1

    @nn.compact
    def __call__(self, x):
        def make_dense(features, *names):
            kernel_init = make_partitioned_initializer(*names)
            return nn.Dense(features, use_bias=False, kernel_init=kernel_init)

        x = make_dense(self.width, None, "embed")(x)
        for _ in range(self.layer_count):
            normalized = nn.LayerNorm()(x)
            shape = (*x.shape[:2], self.head_count, -1)
            q, k, v = (
                make_dense(self.width, "embed", "heads")(normalized).reshape(shape)
                for _ in range(3)
            )
            attended = nn.dot_product_attention(q, k, v).reshape(x.shape)
            x += make_dense(self.width, "heads", "embed")(attended)
            hidden = make_dense(4 * self.width, "embed", "mlp")(nn.LayerNorm()(x))
            hidden = nn.with_logical_constraint(hidden, ("batch", "length", "mlp"))
            x += make_dense(self.width, "mlp", "embed")(nn.gelu(hidden))
        return nn.Dense(1)(x.mean(1))[:, 0]


def make_sequences(example_count=32):
    x = np.random.default_rng(0).normal(size=(example_count, 4, 3)).astype("float32")
    return {"inputs": x, "targets": np.exp(x[:, :, 0].mean(1))}
