"""Runs and checkpoints of formats 2 to 4 open, predict and resume as when they were written."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ratioflax as rf
from support.toy_models import ADAM, LOSS, make_state, slice_batch

STATE_FACTORIES = {
    "nnx": lambda: make_state("noisy nnx", ADAM, ema=0.9),
    "linen": lambda: make_state("linen", ADAM),
}


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint_dir", STATE_FACTORIES)
@pytest.mark.filterwarnings("ignore:The model is no better")
def test_checkpoint_predicts_and_resumes_to_stored_values(extract_fixture, checkpoint_dir):
    expected = extract_fixture("format2")
    create_state = STATE_FACTORIES[checkpoint_dir]
    examples = dict(np.load("rows.npz"))
    state, loss = rf.restore(checkpoint_dir, create_state())
    actual = rf.predict(state, loss, examples["inputs"][:8])
    assert_allclose(actual[:, 0], expected[f"{checkpoint_dir} restored"], rtol=1e-5)

    training_data, fit_options = examples, {"batch_size": 16}
    if checkpoint_dir == "linen":
        training_data = [slice_batch(examples, slice(start, start + 16)) for start in (0, 16, 32)]
        fit_options = {"validation": slice_batch(examples, slice(20)), "patience": 9}
    loss = LOSS.centered(examples["targets"])
    state, history = rf.fit(
        create_state(), loss, training_data, epochs=5, checkpoint_dir=checkpoint_dir, **fit_options
    )
    actual = rf.predict(state, loss, examples["inputs"][:8])
    assert_allclose(actual[:, 0], expected[f"{checkpoint_dir} resumed"], rtol=1e-4)
    assert_allclose(history["loss"], expected[f"{checkpoint_dir} losses"], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("archive", ["format2", "format3", "format4"])
def test_finished_run_predicts_stored_values(extract_fixture, archive):
    expected_columns = extract_fixture(archive)["finished"]
    actual = rf.open_run("finished").predict("new.csv")
    for column, expected in expected_columns.items():
        assert_allclose(actual[column], expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("archive", "arguments"),
    [
        ("format2", "unfinished/config.yaml"),
        ("format3", "unfinished/config.yaml"),
        ("format4", "unfinished/config.yaml"),
        # The current defaults for the model's sizes and `train.steps` differ from the stored ones.
        ("format2", "data.path=houses.csv data.target=price quantiles=0.1,0.9 output=unfinished"),
    ],
)
def test_unfinished_run_resumes_to_finished_predictions(extract_fixture, archive, arguments):
    expected_columns = extract_fixture(archive)["finished"]
    run = rf.train(*arguments.split(), "parallel.devices=1")
    actual = run.predict("new.csv")
    for column, expected in expected_columns.items():
        # Rounding error accumulates over the steps of Adam.
        assert_allclose(actual[column], expected, rtol=2e-3)
