"""Masked examples stay out of BatchNorm statistics."""

import jax
import numpy as np
import pytest
from flax import jax_utils, nnx
from flax import linen as nn

import ratioflax as rf
from support.toy_models import (
    CPU_DEVICES,
    LOSS,
    assert_trees_close,
    make_cpu_mesh,
    make_data,
    make_state,
    slice_batch,
)


class LinenBatchNormSubclass(nn.BatchNorm):
    def __call__(self, x, train):
        return super().__call__(x, not train)


class NNXBatchNormSubclass(nnx.BatchNorm):
    def __call__(self, x):
        return super().__call__(x) + 1


class LinenNetwork(nn.Module):
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(1)(LinenBatchNormSubclass(axis_name=self.axis_name)(nn.Dense(3)(x), train))


def make_nnx_network(axis_name=None):
    rngs = nnx.Rngs(0)
    norm = NNXBatchNormSubclass(3, axis_name=axis_name, rngs=rngs)
    return nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), norm, nnx.Linear(3, 1, rngs=rngs))


@pytest.mark.slow
@pytest.mark.parametrize("make_model", [LinenNetwork, make_nnx_network])
def test_batch_norm_excludes_masked_examples_across_devices(make_model):
    data = make_data()
    data["inputs"] += 2
    batch = data | {"where": np.arange(64) < 43}  # two devices have no example, and one has three
    step = rf.make_train_step(LOSS)
    expected = step(make_state(make_model()), slice_batch(data, slice(43)))
    assert_trees_close(step(make_state(make_model()), batch), expected, 1e-5)

    mapped_step = jax.pmap(
        rf.make_train_step(LOSS, axis_name="batch"), axis_name="batch", devices=CPU_DEVICES
    )
    shards = jax.tree.map(lambda x: x.reshape(8, 8, *x.shape[1:]), batch)
    actual = mapped_step(jax_utils.replicate(make_state(make_model("batch")), CPU_DEVICES), shards)
    assert_trees_close(jax_utils.unreplicate(actual), expected, 1e-5)


def test_batch_norm_without_batch_axis_rejects_padding_in_training():
    class Flattened(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dense(1)(nn.BatchNorm(not train)(x.reshape(-1, 1)).reshape(x.shape))

    state = make_state(Flattened())
    assert np.isfinite(rf.predict(state, LOSS, make_data(9)["inputs"], mesh=make_cpu_mesh())).all()
    with pytest.raises(rf.ShapeError, match="examples on its axis 0"):
        rf.make_train_step(LOSS, mesh=make_cpu_mesh())(state, make_data(9))
