"""States that were stored without `average_statistics`, or before `frozen` matched aliases."""

import importlib
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ratioflax as rf
from support.toy_models import LOSS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::ratioflax.TrainingWarning")]


@pytest.fixture
def archive(extract_fixture, monkeypatch):
    """The expected values, the examples, and the archive's function that creates a state."""
    expected = extract_fixture("format3-averages")
    monkeypatch.syspath_prepend(Path.cwd())
    with np.load("examples.npz") as examples:
        yield expected, dict(examples), importlib.import_module("average_models").make_state
    del sys.modules["average_models"]


@pytest.mark.parametrize("name", ["schedule-free", "partly-schedule-free", "shared"])
def test_checkpoint_predicts_stored_values(archive, name):
    expected, examples, make_state = archive
    inputs = examples["inputs"][:8]
    initial = make_state(name, inputs)
    assert_allclose(
        rf.predict(*rf.restore(name, initial), inputs), expected[name]["predictions"], rtol=1e-5
    )
    actual = rf.predict(rf.load_params(name, initial), LOSS, inputs)
    assert_allclose(actual, expected[name]["predictions"], rtol=1e-5)


@pytest.mark.parametrize("name", ["schedule-free", "partly-schedule-free"])
def test_checkpoint_resumes_to_stored_parameters(archive, assert_matches_stored, name):
    expected, examples, make_state = archive
    initial = make_state(name, examples["inputs"])
    for steps in (6, 8):
        state, _ = rf.fit(initial, LOSS, examples, batch_size=16, steps=steps, checkpoint_dir=name)
    assert_matches_stored(state.params, expected[name]["resumed params"], rtol=1e-4, atol=1e-6)


def test_restored_state_tracks_statistics_of_average(archive):
    _, examples, make_state = archive
    state, _ = rf.restore("schedule-free", make_state("schedule-free", examples["inputs"]))
    assert state.average_statistics is not None


def test_resume_rejects_run_that_trained_frozen_alias(archive):
    _, examples, make_state = archive
    state = make_state("shared", examples["inputs"])
    with pytest.raises(rf.ConfigError, match="frozen"):
        rf.fit(state, LOSS, examples, batch_size=16, steps=8, checkpoint_dir="shared")


def test_run_and_regressor_predict_stored_values(archive):
    expected, examples, _ = archive
    inputs = examples["inputs"][:8]
    regressor = pickle.loads(Path("regressor.pickle").read_bytes())
    assert_allclose(regressor.predict(inputs), expected["regressor"], rtol=1e-5)
    repickled = pickle.loads(pickle.dumps(regressor))
    assert_allclose(repickled.predict(inputs), expected["regressor"], rtol=1e-5)
    run = rf.open_run("run", model="average_models:BatchNormMLP")
    columns = {f"x{index}": column for index, column in enumerate(inputs.T)}
    assert_allclose(run.predict(columns)["prediction"], expected["regressor"], rtol=1e-5)


def test_regressor_pickles_statistics_of_average(archive):
    _, examples, _ = archive
    inputs = examples["inputs"]
    regressor = pickle.loads(Path("regressor.pickle").read_bytes()).fit(inputs, examples["targets"])
    assert_allclose(
        pickle.loads(pickle.dumps(regressor)).predict(inputs), regressor.predict(inputs), rtol=1e-6
    )
