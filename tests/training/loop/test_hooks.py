"""Hooks, the direction of `monitor`, and arrays in log records."""

import json

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ratioflax as rf
from support.passthrough import Passthrough

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::ratioflax.TrainingWarning")]

# Each step adds 0.5 to log r, which starts at −2, so step 4 is exact.
DATA = {"inputs": np.full((4, 2), -2.0, "f"), "targets": np.ones((4, 2), "f")}
OBJECTIVE = rf.Objective(
    y=rf.Term(rf.get_loss("lpre", link="exp"), 0.0), drift=lambda context: -context.params["bias"]
)
STATE = rf.create_state(Passthrough(), optax.sgd(0.5), DATA["inputs"])


def fit(**options):
    return rf.fit(STATE, OBJECTIVE, DATA, **{"epochs": 8, "validation": DATA} | options)


class Closeness:
    def compute_totals(self, context):
        return abs(context.outputs).sum()

    def compute_result(self, totals):
        return -totals


@pytest.mark.parametrize(
    "options",
    [
        {"monitor": "val_within_factor"},
        {"monitor": "val_total_ratio"},
        {"monitor": "val_log_bias"},
        {"monitor": "val_d2", "metrics": {"d2": rf.MetricSpec("within_factor", factor=1.5)}},
        {"monitor": "val_c", "metrics": {"c": Closeness()}, "monitor_mode": "max"},
        {
            "monitor": "score",
            "monitor_mode": "max",
            "hooks": [lambda state, record: {"score": -record["val_mae"]}],
        },
    ],
)
def test_monitor_returns_best_state(options):
    assert int(fit(patience=8, **options)[0].step) == 4


def test_monitor_mode_overrides_direction_and_is_checked_on_resume(tmp_path):
    options = {"monitor": "val_log_bias", "patience": 8, "checkpoint_dir": tmp_path}
    assert int(fit(monitor_mode="min", **options)[0].step) == 1
    with pytest.raises(rf.ConfigError, match=r"val_log_bias \(min\)"):
        fit(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "val_c", "metrics": {"c": Closeness()}}, "monitor_mode"),
        ({"monitor": "val_k", "metrics": {"k": rf.MetricSpec("mae", keep_axes=1)}}, "scalar"),
        ({"monitor_mode": "maximum"}, "monitor_mode"),
        ({"metrics": {"peak": lambda context: context.predictions.max()}}, "reduction"),
        ({"hooks": [lambda record: None]}, r"hook\(state, record\)"),
        ({"seed": None}, "shuffle=False"),
    ],
)
def test_invalid_option_is_rejected_before_first_record(options, message):
    with pytest.raises(rf.ConfigError, match=message):
        fit(patience=8, callback=lambda record: pytest.fail("trained"), **options)


@pytest.mark.parametrize("convert", [bool, np.bool_, jnp.asarray])
def test_hook_stops_with_any_boolean(convert):
    _, history = fit(hooks=[lambda state, record: convert(record["step"] == 3)])
    assert history["step"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("result", [12, 0, "text", jnp.ones(()), {"name": "text"}, {"loss": 1.5}])
def test_other_hook_result_is_rejected(result):
    with pytest.raises(rf.ConfigError, match="The hook"):
        fit(hooks=[lambda state, record: result])


def test_arrays_and_hook_entries_reach_history_log_and_resume(tmp_path):
    def predict_first(state, record):
        return {**record, "first": rf.predict(state, None, DATA["inputs"])[0]}

    options = {
        "hooks": [predict_first],
        "metrics": {"by_column": rf.MetricSpec("log_bias", keep_axes=1)},
        "checkpoint_dir": tmp_path / "checkpoints",
        "log_dir": tmp_path,
    }
    fit(epochs=3, **options)
    _, history = fit(**options)
    expected = np.repeat(np.arange(-1.5, 2.1, 0.5)[:, None], 2, 1)
    np.testing.assert_allclose(history["val_by_column"], expected, atol=1e-6)
    np.testing.assert_allclose(history["first"], np.exp(expected), rtol=1e-6)
    records = list(map(json.loads, (tmp_path / "history.jsonl").read_text().splitlines()))
    assert [record["step"] for record in records] == list(range(1, 9))
    assert [record["first"] for record in records] == history["first"].tolist()


def test_resume_evaluates_best_state_with_changed_metric(tmp_path):
    options = {"monitor": "val_m", "patience": 8, "checkpoint_dir": tmp_path}
    fit(epochs=2, metrics={"m": lambda context: abs(context.outputs) / 1000}, **options)
    assert int(fit(metrics={"m": lambda context: abs(context.outputs)}, **options)[0].step) == 4
