"""A checkpoint with `ema` and BatchNorm, interrupted inside an epoch of a Grain pipeline."""

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import ratioflax as rf

ARCHIVE = "format2-ema-grain"


@pytest.fixture
def initial_state(user_code):
    optimizer = optax.sgd(0.05, momentum=0.5)
    sample_inputs = np.zeros((1, 3), "float32")
    return rf.create_state(user_code.BatchNormMLP(), optimizer, sample_inputs, ema=0.8)


@pytest.mark.parametrize("checkpoint_dir", ["finished", "unfinished"])
def test_checkpoint_restores_and_predicts_without_grain(
    extract_fixture, assert_matches_stored, initial_state, checkpoint_dir
):
    expected = extract_fixture(ARCHIVE)[checkpoint_dir]
    state, loss = rf.restore(checkpoint_dir, initial_state)
    with np.load("examples.npz") as examples:
        actual = rf.predict(state, loss, examples["inputs"][:8])

    assert state.step == expected["step"]
    assert_matches_stored(state.params, expected["params"], rtol=0)
    assert_matches_stored(state.average, expected["average"], rtol=0)
    assert_matches_stored(state.variables, expected["variables"], rtol=0)
    assert_allclose(actual, expected["predictions"], rtol=1e-5)


@pytest.mark.slow
def test_checkpoint_resumes_inside_grain_epoch(
    extract_fixture, assert_matches_stored, initial_state
):
    grain = pytest.importorskip("grain")
    expected = extract_fixture(ARCHIVE)["finished"]
    with np.load("examples.npz") as examples:
        inputs, targets = examples["inputs"], examples["targets"]
    source = [{"inputs": x, "targets": y} for x, y in zip(inputs, targets, strict=True)]
    dataset = grain.MapDataset.source(source).shuffle(seed=0).batch(8)
    log_records = []

    state, history = rf.fit(
        initial_state,
        rf.get_loss("huber_log", link="exp").centered(targets),
        dataset.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)),
        epochs=3,
        report_every=4,
        callback=log_records.append,
        checkpoint_dir="unfinished",
    )

    # An epoch has 6 steps, and the checkpoint is of step 8.
    assert [log_record["step"] for log_record in log_records] == [12, 16, 18]
    assert_allclose(history["loss"], expected["losses"], rtol=1e-4)
    assert_matches_stored(state.params, expected["params"], rtol=1e-4, atol=1e-6)
    assert_matches_stored(state.average, expected["average"], rtol=1e-4, atol=1e-6)
    assert_matches_stored(state.variables, expected["variables"], rtol=1e-4, atol=1e-6)
