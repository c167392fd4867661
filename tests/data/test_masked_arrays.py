"""NumPy masked arrays in a batch."""

import numpy as np
import pytest
from flax import linen as nn

import ratioflax as rf
from ratioflax.data.batches import normalize_batch
from support.toy_models import SGD, assert_trees_close

X = np.float32([[2], [5], [4], [8]])
TARGETS = np.ma.masked_equal([2, -999, 4, 8], -999)
LOSS = "absolute_error"


def make_identity_state():
    return rf.create_state(nn.Dense(1, kernel_init=nn.initializers.ones), SGD, X)


@pytest.mark.slow
def test_target_mask_acts_as_where():
    state, batch = make_identity_state(), {"inputs": X, "targets": TARGETS}
    assert rf.evaluate(state, LOSS, batch)["loss"] == 0
    assert rf.evaluate(state, LOSS, [batch, batch])["loss"] == 0
    assert rf.make_eval_step(LOSS)(state, batch).compute()["loss"] == 0
    assert rf.make_train_step(LOSS)(state, batch)[1]["loss"] == 0
    assert rf.fit(state, LOSS, batch)[1]["loss"] == [0]


@pytest.mark.parametrize(
    ("where", "expected"), [([1, 1], [[1, 0], [1, 1]]), ([[0, 1]], [[0, 0], [0, 1]])]
)
def test_target_mask_is_combined_with_where(where, expected):
    targets = np.ma.masked_invalid([[1, np.nan], [2, 3]])
    batch = normalize_batch({"inputs": X[:2], "targets": targets, "where": where})
    assert batch["where"].tolist() == expected
    assert type(batch["targets"]) is np.ndarray


def test_misaligned_where_is_rejected():
    with pytest.raises(rf.ShapeError, match=r"\(3,\).*\(4,\)"):
        normalize_batch({"inputs": X, "targets": TARGETS, "where": np.ones(3)})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("targets", "where", "expected"),
    [
        ({"a": TARGETS, "b": np.zeros(4)}, None, [0, 19 / 4, 19 / 4]),
        ({"a": TARGETS, "b": np.zeros(4)}, [1, 1, 1, 0], [0, 11 / 3, 11 / 3]),
        ({"a": TARGETS * 0, "b": np.zeros(4)}, {"a": [0, 1, 1, 1]}, [6, 19 / 4, 19 / 4]),
        (TARGETS * 0, {"a": [0, 1, 1, 1]}, [6, 14 / 3, 14 / 3]),
    ],
    ids=["no where", "shared where", "where by target", "shared targets"],
)
def test_target_masks_combine_with_mappings(targets, where, expected):
    objective = rf.Objective(a=LOSS, b=LOSS, mean=lambda context: context.outputs)
    batch = {"inputs": X, "targets": targets, "where": where}
    metrics = rf.evaluate(make_identity_state(), objective, batch, batch_size=3)
    assert [metrics[f"loss/{name}"] for name in objective.terms] == pytest.approx(expected)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    "key", ["inputs", "where", "weights", "scale", "reference", "extras", "constants"]
)
def test_other_masked_entries_are_rejected(key, is_nested):
    batch = {"inputs": X, "targets": X, key: {"a": TARGETS} if is_nested else TARGETS}
    with pytest.raises(rf.ConfigError, match=f"`{key}`.*1 of 4 elements masked.*filled"):
        normalize_batch(batch)


def test_list_of_masked_targets_is_rejected():
    with pytest.raises(rf.ConfigError, match=r"np\.ma\.stack"):
        normalize_batch({"inputs": X[:2], "targets": [TARGETS, TARGETS]})


def test_predict_rejects_masked_inputs_and_scale():
    state = make_identity_state()
    with pytest.raises(rf.ConfigError, match=r"`inputs`.*masked"):
        rf.predict(state, LOSS, TARGETS[:, None])
    with pytest.raises(rf.ConfigError, match=r"`scale`.*masked"):
        rf.predict(state, LOSS, X, scale=TARGETS)


@pytest.mark.slow
def test_masked_arrays_without_masked_elements_are_plain_arrays():
    state, step = make_identity_state(), rf.make_train_step(LOSS)
    batch = {"inputs": X, "targets": X + 1, "weights": X, "scale": X[:, 0]}
    masked = {key: np.ma.array(value) for key, value in batch.items()}
    assert_trees_close(step(state, masked), step(state, batch), 1e-6)
    assert_trees_close(rf.predict(state, LOSS, masked["inputs"]), X)
