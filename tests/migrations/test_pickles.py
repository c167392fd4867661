"""Pickles of release 0.2.0 load, and compute the same values."""

import pickle
from pathlib import Path

import brainunit
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ratioflax as rf


def load_pickle(name):
    return pickle.loads(Path(f"{name}.pickle").read_bytes())


@pytest.fixture
def expected_by_name(extract_fixture):
    return extract_fixture("pickles")


@pytest.mark.parametrize(
    "name",
    [
        "loss-plain",
        "loss-centered",
        "loss-quantiles",
        "loss-transformed",
        "loss-combined",
        "loss-scheduled",
        "loss-relative-h1",
        "loss-relative-h1-axes",
        "loss-relative-h1-combined",
    ],
)
def test_pickled_loss_computes_stored_values(expected_by_name, name):
    expected = expected_by_name[name]
    outputs, targets = (np.array(expected[key], "float32") for key in ("outputs", "targets"))
    loss = load_pickle(name).at_step(50)
    assert isinstance(loss, rf.Loss)
    assert_allclose(loss(outputs, targets), expected["values"], rtol=1e-5)
    assert_allclose(loss.predict(outputs), expected["predictions"], rtol=1e-5)


def test_new_pickle_does_not_get_earlier_default_axes():
    loss = rf.get_loss("relative_h1", periodic=True)
    assert pickle.loads(pickle.dumps(loss)) == loss != rf.get_loss(loss, axes="all")


def test_pickled_loss_keeps_unit(expected_by_name):
    expected = expected_by_name["loss-unit"]
    outputs, targets = (np.array(expected[key], "float32") for key in ("outputs", "targets"))
    loss = load_pickle("loss-unit")
    actual_values = loss(outputs, targets * brainunit.mV).to_decimal(brainunit.mV**2)
    actual_predictions = loss.predict(outputs).to_decimal(brainunit.mV)
    assert_allclose(actual_values, expected["values"], rtol=1e-5)
    assert_allclose(actual_predictions, expected["predictions"], rtol=1e-5)


@pytest.mark.parametrize("name", ["objective-losses", "objective-functions"])
def test_pickled_objective_computes_stored_values(
    expected_by_name, assert_matches_stored, user_code, name
):
    expected = expected_by_name[name]
    with np.load("two-heads.npz") as examples:
        inputs, targets = examples["inputs"], {key: examples[key] for key in ("level", "cost")}
    state = rf.create_state(user_code.TwoHeadModel(), optax.sgd(0.1), inputs[:1])
    objective = load_pickle(name)

    assert isinstance(objective, rf.Objective)
    actual_metrics = rf.evaluate(state, objective, {"inputs": inputs, "targets": targets})
    assert_matches_stored(actual_metrics, expected["metrics"], rtol=1e-5)
    assert_matches_stored(rf.predict(state, objective, inputs), expected["predictions"], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["regressor-frame", "regressor-quantiles"])
def test_pickled_regressor_predicts_stored_values(expected_by_name, name):
    expected = expected_by_name[name]
    features = pd.read_csv("new.csv") if name == "regressor-frame" else np.load("new.npy")
    regressor = load_pickle(name)
    assert isinstance(regressor, rf.Regressor)
    assert regressor.metrics_["mape"] == expected["mape"]
    assert_allclose(regressor.predict(features), expected["predictions"], rtol=1e-5)


def test_pickled_regressor_predicts_stored_quantiles(expected_by_name):
    expected = expected_by_name["regressor-quantiles"]["quantiles"]
    actual = load_pickle("regressor-quantiles").predict_quantiles(np.load("new.npy"))
    assert_allclose(actual, expected, rtol=1e-5)
