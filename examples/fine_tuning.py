"""Fine-tuning with a frozen backbone and an exponential moving average (EMA), and then export."""

import tempfile

import jax
import numpy as np
import optax
from flax import linen as nn

import ratioflax as rf


class Backbone(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.tanh(nn.BatchNorm(not train, momentum=0.9)(nn.Dense(32)(x)))


class Model(nn.Module):
    output_count: int

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(self.output_count, name="head")(Backbone(name="backbone")(x, train))


x = np.random.default_rng(0).normal(size=(2048, 3))
pretraining_data = {"inputs": x, "targets": np.tanh(x)}
tuning_data = {"inputs": x[:128], "targets": 40 * np.exp(np.tanh(x[:128]) @ [1, -0.5, 0.3])}
loss = rf.get_loss("huber_log", link="exp").centered(tuning_data["targets"])

with tempfile.TemporaryDirectory() as directory:
    state = rf.create_state(Model(3), optax.adam(0.01), x[:1])
    rf.fit(state, "huber", pretraining_data, steps=400, report_every=400, checkpoint_dir=directory)

    state = rf.create_state(Model(1), optax.adam(0.02), x[:1], frozen=["backbone/*"], ema=0.95)
    state = rf.load_params(directory, state, only=["backbone/*"])

state, _ = rf.fit(state, loss, tuning_data, batch_size=32, epochs=200)
serialized = rf.export(state, loss, x[:1]).serialize()

# Serving needs only JAX and flatbuffers, and accepts any batch size.
predictions = jax.export.deserialize(serialized).call(np.float32(x[128:]))
mape = np.abs(predictions[:, 0] / (40 * np.exp(np.tanh(x[128:]) @ [1, -0.5, 0.3])) - 1).mean()
print(f"MAPE {mape:.1%} on new examples, from {len(serialized):,} bytes")
assert mape < 0.08
