"""Stopping `fit` with `patience`, `monitor` and hooks."""

import jax
import optax
import pytest

import ratioflax as rf
from support.toy_models import LOSS, assert_trees_close, make_data, make_state, train_reference_loop

SHORT_RUN = pytest.mark.filterwarnings("ignore:The model is no better")


def compute_distance(context):
    """Returns a metric that has its minimum at step 8. The function's name is the metric's."""
    return abs(context.step - 8.0)


MONITOR_OPTIONS = {"batch_size": 16, "validation": make_data(), "metrics": [compute_distance]}


@pytest.mark.slow
def test_early_stopping_returns_best_state():
    validation = make_data(seed=1)
    validation["targets"] **= 0.3  # the validation loss has its minimum partway through training
    options = {"batch_size": 16, "epochs": 50, "validation": validation, "patience": 3}
    state, history = rf.fit(make_state(optimizer=optax.sgd(0.02)), LOSS, make_data(), **options)
    assert history["val_loss"].argmin() == len(history["step"]) - 4
    assert rf.evaluate(state, LOSS, validation)["loss"] == history["val_loss"].min()


@SHORT_RUN
def test_early_stopping_tracks_monitored_metric():
    options = MONITOR_OPTIONS | {"epochs": 9, "monitor": "val_compute_distance", "patience": 2}
    state, history = rf.fit(make_state(), LOSS, make_data(), **options)
    assert (state.step, history["val_compute_distance"].tolist()) == (8, [4, 0, 4, 8])
    assert isinstance(state.step, jax.Array)


def test_monitor_rejects_unknown_metric_without_finishing_training():
    with pytest.raises(rf.ConfigError, match=r"'val_peak'.*val_mape.*val_compute_distance"):
        rf.fit(make_state(), LOSS, make_data(), epochs=10**6, monitor="val_peak", **MONITOR_OPTIONS)


def test_monitor_requires_validation_data():
    with pytest.raises(rf.ConfigError, match="needs validation"):
        rf.fit(make_state(), LOSS, make_data(), monitor="val_mape")


@SHORT_RUN
def test_hook_can_retain_states_and_stop_training():
    states = []

    def should_stop(state, record):
        states.append(state)
        return record["epoch"] == 3

    final_state, history = rf.fit(
        make_state(), LOSS, make_data(), batch_size=16, epochs=9, hooks=[should_stop]
    )
    assert [int(state.step) for state in states] == history["step"].tolist() == [4, 8, 12]
    assert_trees_close(states[0], train_reference_loop(make_state(), make_data(), epochs=1), 1e-5)
    assert_trees_close(states[-1], final_state)
    assert (history["rows_per_second"] > 0).all()


@SHORT_RUN
def test_monitor_without_patience_logs_warning(caplog):
    rf.fit(make_state(), LOSS, make_data(), batch_size=16, monitor="loss")
    assert "monitor='loss' has no effect without patience" in caplog.text


def test_monitor_error_lists_only_logged_metrics():
    with pytest.raises(rf.ConfigError, match=r"contain: loss, grad_norm\.$"):
        rf.fit(make_state(), LOSS, make_data(), monitor="los", patience=1)
