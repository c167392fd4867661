"""Runs and checkpoints of format 1 open, predict and resume as when they were written."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ratioflax as rf
from support.toy_models import ADAM, LOSS, make_state, slice_batch

MODEL_NAMES = {"nnx": "noisy nnx", "linen": "linen"}


@pytest.fixture
def format1(extract_fixture):
    return extract_fixture("format1")


@pytest.mark.parametrize("checkpoint_dir", MODEL_NAMES)
def test_checkpoint_predicts_stored_values(format1, checkpoint_dir):
    state, loss = rf.restore(checkpoint_dir, make_state(MODEL_NAMES[checkpoint_dir], ADAM))
    actual = rf.predict(state, loss, np.load("rows.npz")["inputs"][:8])
    assert_allclose(actual[:, 0], format1[f"{checkpoint_dir} restored"], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint_dir", MODEL_NAMES)
@pytest.mark.filterwarnings("ignore:The model is no better")
def test_checkpoint_resumes_to_stored_values(format1, checkpoint_dir):
    examples = dict(np.load("rows.npz"))
    loss = LOSS.centered(examples["targets"])
    fit_options = {"batch_size": 16, "epochs": 5, "checkpoint_dir": checkpoint_dir}
    if checkpoint_dir == "linen":
        fit_options |= {"validation": slice_batch(examples, slice(20)), "patience": 9}
    initial_state = make_state(MODEL_NAMES[checkpoint_dir], ADAM)
    state, history = rf.fit(initial_state, loss, examples, **fit_options)
    actual = rf.predict(state, loss, examples["inputs"][:8])
    assert_allclose(actual[:, 0], format1[f"{checkpoint_dir} resumed"], rtol=1e-4)
    for metric_name, expected in format1[f"{checkpoint_dir} history"].items():
        assert_allclose(history[metric_name], expected, rtol=1e-4)


def test_finished_run_predicts_stored_values(format1):
    actual = rf.open_run("finished").predict("new.csv")
    for column, expected in format1["finished"].items():
        assert_allclose(actual[column], expected, rtol=1e-5)


@pytest.mark.slow
def test_unfinished_run_resumes_to_stored_values(format1):
    actual = rf.train("unfinished/config.yaml", "parallel.devices=1").predict("new.csv")
    for column, expected in format1["unfinished"].items():
        # Rounding error accumulates over 200 steps of Adam.
        assert_allclose(actual[column], expected, rtol=2e-3)
