"""The errors and warnings of `fit` about values outside a loss's domain and poor results."""

import numpy as np
import optax
import pytest

import ratioflax as rf
from support.toy_models import LOSS, make_data, make_state, split_into_batches


@pytest.fixture(scope="module")
def data_with_zero_target():
    data = make_data(43_152)
    data["targets"][31_000] = 0
    return data


@pytest.mark.parametrize("entry_point", [rf.fit, rf.evaluate])
def test_domain_error_names_index_in_arrays(data_with_zero_target, entry_point):
    with pytest.raises(rf.DomainError, match=r"1 of 43152.*index 31000"):
        entry_point(make_state(), LOSS, data_with_zero_target)


def test_domain_error_names_batch_and_index_in_iterable(data_with_zero_target):
    with pytest.raises(rf.DomainError, match=r"batch 1938 of epoch 1.*index \(8, 0\)"):
        rf.fit(make_state(), LOSS, split_into_batches(data_with_zero_target))


@pytest.mark.slow
def test_evaluate_raises_domain_error_for_iterable(data_with_zero_target):
    with pytest.raises(rf.DomainError):
        rf.evaluate(make_state(), LOSS, split_into_batches(data_with_zero_target, 10_000))


def test_domain_error_suggests_link_for_negative_predictions():
    with pytest.raises(rf.DomainError, match='link="exp"'):
        rf.fit(make_state(), "lpre", make_data())


def test_fit_rejects_schedule_outside_hyperparameter_range():
    loss = rf.get_loss(LOSS, alpha=optax.linear_schedule(3, 0, 3))
    with pytest.raises(rf.ConfigError, match="alpha must be"):
        rf.fit(make_state(), loss, make_data(), batch_size=16)


def test_fit_rejects_nan_validation_inputs():
    validation = make_data(seed=1)
    validation["inputs"][5, 0] = np.nan
    with pytest.raises(rf.DomainError, match="inputs contain NaN"):
        rf.fit(make_state(), LOSS, make_data(), validation=validation, epochs=9, patience=2)


def make_large_target_data():
    return make_data() | {"targets": 2e5 * make_data()["targets"]}


def test_fit_warns_when_initial_predictions_have_wrong_scale():
    with pytest.warns(rf.TrainingWarning) as warnings:
        rf.fit(make_state(), LOSS, make_large_target_data(), batch_size=16)
    assert any("centered" in str(warning.message) for warning in warnings)


def test_fit_does_not_warn_about_scale_with_centered_loss():
    data = make_large_target_data()
    rf.fit(make_state(), LOSS.centered(data["targets"]), data, batch_size=16)  # warnings are errors


def test_fit_warns_when_model_does_not_beat_constant_baseline():
    data = make_data() | {"inputs": np.zeros((64, 3), "float32")}
    with pytest.warns(rf.TrainingWarning, match="no better than a constant"):
        rf.fit(make_state(), LOSS, data, batch_size=16, epochs=20)
