"""How `predict`, and `evaluate` likewise, divide the examples into batches."""

import jax
import numpy as np
import pytest
from flax import linen as nn
from numpy.testing import assert_allclose

import ratioflax as rf
from ratioflax.training import hardware
from support.toy_models import CPU_DEVICES, LOSS, make_cpu_mesh, make_data, make_state


@pytest.mark.slow
@pytest.mark.parametrize(
    "mesh",
    [None, make_cpu_mesh(), jax.make_mesh((8,), ("data",), devices=CPU_DEVICES)],
    ids=["one device", "auto mesh", "explicit mesh"],
)
@pytest.mark.parametrize("example_count", [1, 61])
def test_inference_uses_every_example_once(mesh, example_count):
    state, data = make_state(), make_data(example_count)
    expected = np.exp(state.model(data["inputs"]))
    predictions = rf.predict(state, LOSS, data["inputs"], mesh=mesh, batch_size=20)
    assert_allclose(predictions, expected, 1e-5)
    total_ratio = rf.evaluate(state, LOSS, data, mesh=mesh, batch_size=20)["total_ratio"]
    assert_allclose(total_ratio, expected.sum() / data["targets"].sum(), rtol=1e-5)


def test_inference_reduces_batch_size_for_large_activations(monkeypatch):
    monkeypatch.setattr(hardware, "detect_hardware", lambda *_: hardware.CPU_PROFILE)
    batch_sizes = []

    class Attention(nn.Module):
        @nn.compact
        def __call__(self, x):
            jax.debug.callback(lambda x: batch_sizes.append(len(x)), x)
            tokens = nn.Dense(512)(x)
            return jax.nn.softmax(tokens[:, :, None] * tokens[:, None]).sum((1, 2))

    state, data = make_state(Attention()), make_data(40)
    rf.evaluate(state, "huber", data)
    rf.predict(state, "huber", data["inputs"])
    assert batch_sizes[-10:] == [8] * 10  # the attention scores take 1 MB per example
