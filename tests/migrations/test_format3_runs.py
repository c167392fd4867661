"""Runs of format 3 open, predict, evaluate and resume as in release 0.2.0."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ratioflax as rf

pytestmark = pytest.mark.usefixtures("user_code")

# For each archive, the `model` argument of `open_run` and the file of held-out examples.
ARCHIVES = {
    "format3-table": (None, "new.csv"),
    "format3-relative-h1": ("user_code:PointwiseMLP", "new.npz"),
    "format3-function-term": ("user_code:PointwiseMLP", "new.npz"),
    "format3-model-call": ("user_code:LinearStepper", "new.npz"),
}
UNFINISHED_RUNS = [
    *((archive, "unfinished") for archive in ARCHIVES),
    ("format3-table", "unfinished-refit"),
]


@pytest.mark.slow
@pytest.mark.parametrize("archive", ARCHIVES)
def test_finished_run_predicts_stored_values(extract_fixture, assert_matches_stored, archive):
    expected = extract_fixture(archive)
    model, data_path = ARCHIVES[archive]
    run = rf.open_run("finished", model=model)
    assert_matches_stored(run.state.params, expected["params"], rtol=0)
    assert_matches_stored(run.predict(data_path), expected["predictions"], rtol=1e-5, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("archive", ARCHIVES)
def test_finished_run_evaluates_to_stored_metrics(extract_fixture, assert_matches_stored, archive):
    expected = extract_fixture(archive)
    model, data_path = ARCHIVES[archive]
    actual = rf.open_run("finished", model=model).evaluate(data_path)
    assert_matches_stored(actual, expected["metrics"], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("archive", "run_directory"), UNFINISHED_RUNS)
def test_unfinished_run_resumes_to_stored_params(
    extract_fixture, assert_matches_stored, user_code, monkeypatch, archive, run_directory
):
    expected = extract_fixture(archive)
    _, data_path = ARCHIVES[archive]
    logged_steps = []

    def record_step(state, log_record):
        logged_steps.append(log_record["step"])

    monkeypatch.setattr(user_code, "record_step", record_step, raising=False)
    run = rf.train(
        f"{run_directory}/config.yaml", "parallel.devices=1", "train.hooks=user_code:record_step"
    )

    # A restart from step 0 would reach the same parameters, but would log more steps.
    assert logged_steps == expected["resumed_steps"][run_directory]
    assert_matches_stored(run.state.params, expected["params"], rtol=1e-4, atol=1e-6)
    assert_matches_stored(run.predict(data_path), expected["predictions"], rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_relative_h1_run_resumes_from_original_config(extract_fixture, assert_matches_stored):
    """`original.json` names the loss without hyperparameters, unlike the run's `config.yaml`."""
    expected = extract_fixture("format3-relative-h1")
    config = json.loads(Path("original.json").read_text())
    run = rf.train(config, "output=unfinished", "parallel.devices=1")
    assert_matches_stored(run.state.params, expected["params"], rtol=1e-4, atol=1e-6)


def test_relative_h1_checkpoint_restores_periodic_loss(extract_fixture):
    expected = extract_fixture("format3-relative-h1")["restored_loss"]
    template = rf.open_run("finished", model="user_code:PointwiseMLP").state
    _, loss = rf.restore("finished/checkpoints", template)
    with np.load("new.npz") as examples:
        actual = loss(examples["inputs"], examples["targets"])
    assert loss.hyperparameters["periodic"]
    assert_allclose(actual, expected, rtol=1e-5)
