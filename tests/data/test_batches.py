"""The validation, conversion and masking of a batch, through the train step."""

import jax
import numpy as np
import pandas as pd
import pytest
from flax import linen as nn
from flax import nnx
from numpy.testing import assert_allclose

import ratioflax as rf
from support.toy_models import (
    LOSS,
    LinenMLP,
    NoisyLinen,
    NoisyNNX,
    assert_trees_close,
    make_cpu_mesh,
    make_data,
    make_state,
    slice_batch,
)

pytestmark = pytest.mark.slow

train_step = rf.make_train_step(LOSS)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"mask": np.ones(64)}, rf.ConfigError, "'mask'"),
        ({"targets": None}, rf.ConfigError, "'targets'"),
        ({"targets": np.ones(63)}, rf.ShapeError, "63"),
        ({"targets": np.ones((64, 2))}, rf.ShapeError, r"\(64, 2\).*\(64, 1\)"),
    ],
    ids=["unknown key", "missing targets", "different length", "different shape"],
)
def test_invalid_batch_is_rejected(change, error, message):
    with pytest.raises(error, match=message):
        train_step(make_state(), make_data() | change)


def test_vectors_align_with_batch_axis_of_square_outputs():
    state = make_state(LinenMLP(outputs=4))
    batch = make_data(4) | {
        "weights": np.float32([1, 2, 3, 4]),
        "where": np.array([1, 1, 0, 1], bool),
    }
    example_losses = LOSS(state.model(batch["inputs"]), batch["targets"][:, None]).mean(1)
    expected = np.average(example_losses, weights=[1, 2, 0, 4])
    assert_allclose(train_step(state, batch)[1]["loss"], expected, 1e-6)


def test_data_frame_missing_values_convert_to_nan():
    batch, mask = make_data(4), np.array([True, False, True, True])
    inputs = pd.DataFrame(batch["inputs"]).astype("Float32")
    targets = pd.DataFrame(batch["targets"]).astype(object)
    inputs.iloc[1, 0] = targets.iloc[1, 0] = pd.NA
    actual = train_step(make_state(), {"inputs": inputs, "targets": targets, "where": mask})
    assert_trees_close(actual, train_step(make_state(), slice_batch(batch, mask)), 1e-5)


@pytest.mark.parametrize(
    "model",
    ["linen", "nnx", NoisyLinen(0), NoisyNNX(0, rngs=nnx.Rngs(0))],
    ids=["linen", "nnx", "linen BatchNorm", "nnx BatchNorm"],
)
def test_masked_examples_have_no_effect(model):
    state, batch = make_state(model), make_data(8)
    expected = train_step(state, slice_batch(batch, slice(2, None)))
    batch["inputs"][0], batch["inputs"][1], batch["targets"][:2] = np.nan, 1e30, 0
    assert_trees_close(train_step(state, batch | {"where": np.arange(8) >= 2}), expected, 1e-5)


def test_zero_weight_examples_are_masked():
    state, batch = make_state(NoisyLinen(0)), make_data(8)
    expected = train_step(state, slice_batch(batch, slice(2, None)))
    batch["inputs"][0], batch["inputs"][1] = 99_999, np.nan
    batch["targets"][0], batch["weights"] = 0, np.float32(np.arange(8) >= 2)
    assert_trees_close(train_step(state, batch), expected, 1e-5)
    assert_trees_close(rf.fit(state, LOSS, batch)[0], expected[0], 1e-5)


@pytest.mark.parametrize("mesh", [None, make_cpu_mesh()], ids=["one device", "mesh"])
@pytest.mark.parametrize(
    "model", [NoisyLinen(0), NoisyNNX(0, rngs=nnx.Rngs(0))], ids=["linen", "nnx"]
)
@pytest.mark.filterwarnings("ignore::ratioflax.TrainingWarning")
def test_padding_is_excluded_from_batch_statistics(model, mesh):
    inputs = np.repeat(np.float32([0] * 8 + [2, 4])[:, None], 3, 1)
    data = {"inputs": inputs, "targets": np.ones(10)}
    state, _ = rf.fit(make_state(model), LOSS, data, batch_size=8, shuffle=False, mesh=mesh)
    assert_allclose(jax.tree.leaves(state.variables)[0], 3 / 2)  # the momentum is 1/2


class LinenBatchNorm(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.BatchNorm(not train, momentum=0)(x)


class JittedLinenBatchNorm(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(1)(nn.jit(LinenBatchNorm, static_argnums=2)()(x, train))


def make_transformed_nnx_batch_norm(transform):
    apply_norm = transform(lambda norm, x: norm(x))

    class Model(nnx.Module):
        def __init__(self):
            self.norm = nnx.BatchNorm(3, momentum=0, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return apply_norm(self.norm, x).sum(1)

    return Model()


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(JittedLinenBatchNorm(), id="nn.jit"),
        pytest.param(make_transformed_nnx_batch_norm(nnx.jit), id="nnx.jit"),
        pytest.param(make_transformed_nnx_batch_norm(nnx.remat), id="nnx.remat"),
    ],
)
def test_mask_of_current_batch_reaches_batch_norm_inside_transform(model):
    state, batch = make_state(model), make_data(8)
    for unmasked_count in (5, 8, 3):  # in sequence, so that a cached trace would reuse a mask
        mask = np.arange(8) < unmasked_count if unmasked_count < 8 else None
        new_state, _ = train_step(state, batch | {"where": mask})
        running_mean = jax.tree.leaves(new_state.variables)[0]
        assert_allclose(running_mean, batch["inputs"][:unmasked_count].mean(0), rtol=1e-5)
