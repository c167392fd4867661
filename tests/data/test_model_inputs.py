"""Conversion, validation and padding of a model's inputs."""

import numpy as np
import pandas as pd
import pytest
from flax import linen as nn

import ratioflax as rf
from support.toy_models import LOSS, SGD, assert_trees_close, make_cpu_mesh, make_data, make_state

STEP = rf.make_train_step(LOSS)


class MaskedPooling(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        return nn.Dense(1)(inputs["x"].mean(1, where=inputs["mask"], keepdims=True))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"microbatches": 4}, {"mesh": make_cpu_mesh()}])
def test_padding_keeps_pooling_mask_nonempty(options):
    batch = make_data(50)
    batch["inputs"] = {"x": batch["inputs"], "mask": np.arange(3) <= np.arange(50)[:, None] % 3}
    state = rf.create_state(MaskedPooling(), SGD, batch["inputs"])
    assert_trees_close(rf.make_train_step(LOSS, **options)(state, batch), STEP(state, batch), 1e-5)


def make_data_frame(x):
    return pd.DataFrame(x).astype({2: bool})


@pytest.mark.parametrize("convert_inputs", [make_data_frame, np.ndarray.tolist])
def test_inputs_may_be_data_frame_or_list(convert_inputs):
    state, batch = make_state(), make_data(4)
    batch["inputs"][:, 2] = [0, 1, 1, 0]
    inputs = convert_inputs(batch["inputs"])
    assert_trees_close(STEP(state, batch | {"inputs": inputs}), STEP(state, batch))
    assert_trees_close(rf.predict(state, LOSS, inputs), rf.predict(state, LOSS, batch["inputs"]))


@pytest.mark.parametrize(
    ("convert_batch", "error", "message"),
    [
        (lambda batch: make_data_frame(batch["inputs"]).assign(town="Ely"), TypeError, "'Ely'"),
        (lambda batch: batch["inputs"][0], rf.ShapeError, "axis 0"),
        (lambda batch: batch, rf.ConfigError, r'batch\["inputs"\]'),
        (lambda batch: iter([batch]), TypeError, "a batch at a time"),
    ],
    ids=["text_column", "single_example", "batch", "iterator"],
)
def test_predict_rejects_invalid_inputs(convert_batch, error, message):
    with pytest.raises(error, match=message):
        rf.predict(make_state(), LOSS, convert_batch(make_data(4)))


@pytest.mark.parametrize(
    "call",
    [
        lambda state, batch: rf.predict(state, LOSS, batch["inputs"]),
        STEP,
        lambda state, batch: rf.fit(state, LOSS, batch),
    ],
    ids=["predict", "train_step", "fit"],
)
def test_inputs_that_overflow_int32_are_rejected(call):
    batch = {"inputs": np.array([[1, 2, 1_700_000_000_000]]), "targets": [1]}
    with pytest.raises(rf.DomainError, match="1700000000000"):
        call(make_state(), batch)


class MaskedCentering(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        x, is_real = inputs
        return nn.Dense(1)(x - x.mean(0, where=is_real[:, None]))


@pytest.mark.slow
def test_boolean_example_mask_input_is_false_for_padding():
    batch = make_data(5)
    batch["inputs"] = batch["inputs"], np.ones(5, bool)
    state = rf.create_state(MaskedCentering(), SGD, batch["inputs"])
    actual = rf.make_train_step(LOSS, mesh=make_cpu_mesh())(state, batch)
    assert_trees_close(actual, STEP(state, batch), 1e-5)
