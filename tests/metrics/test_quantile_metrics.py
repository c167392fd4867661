import brainunit
import jax
import numpy as np
import pytest
from sklearn.metrics import mean_pinball_loss

import ratioflax as rf
from support.passthrough import create_passthrough_state

RNG = np.random.default_rng(1)
LEVELS = [0.1, 0.5, 0.9]
TARGETS = np.exp(RNG.normal(size=(50, 4))).astype("f")
OUTPUTS = (TARGETS[..., None] * np.exp(RNG.normal([-0.3, 0, 0.3], 0.3, (50, 4, 3)))).astype("f")
SORTED = np.sort(OUTPUTS).astype(float)
MASK, WEIGHTS = RNG.random((50, 4)) < 0.8, RNG.uniform(1, 2, 50).astype("f")
DATA = {"inputs": OUTPUTS, "targets": TARGETS, "where": MASK, "weights": WEIGHTS}
LOSS, STATE = rf.get_loss("quantile", q=LEVELS), create_passthrough_state(OUTPUTS)
W = MASK * WEIGHTS[:, None].astype(float)


def compute_weighted_quantile_loss(index):
    y, w = TARGETS[:, index].ravel(), W[:, index].ravel()
    losses = [
        mean_pinball_loss(y, SORTED[:, index, i].ravel(), alpha=level, sample_weight=w)
        for i, level in enumerate(LEVELS)
    ]
    return 2 * np.mean(losses) / np.average(abs(y), weights=w)


@pytest.mark.slow
@pytest.mark.parametrize(("batch_size", "device_count"), [(1, 1), (16, 4), (64, 1)])
def test_metrics_are_those_of_median_and_interval(batch_size, device_count):
    metrics = {
        "mase": "mase",
        "pinball": LOSS,
        "q90": rf.get_loss("quantile", q=0.9),
        "coverage by lead": rf.MetricSpec("coverage", keep_axes=(-1,)),
        "wql by lead": rf.MetricSpec("weighted_quantile_loss", keep_axes=(1,)),
    }
    mesh = None if device_count == 1 else rf.make_mesh(devices=jax.devices("cpu")[:4])
    data = DATA | {"reference": np.full(50, 2.0)}
    actual = rf.evaluate(STATE, LOSS, data, metrics=metrics, batch_size=batch_size, mesh=mesh)
    errors = abs(SORTED[..., 1] - TARGETS)
    is_covered = (SORTED[..., 0] <= TARGETS) & (SORTED[..., 2] >= TARGETS)
    sample_errors = (errors * MASK).sum(1) / np.maximum(MASK.sum(1), 1)
    expected = {
        "mae": np.average(errors, weights=W),
        "mase": np.average(sample_errors / 2, weights=WEIGHTS * MASK.any(1)),
        "coverage": np.average(is_covered, weights=W),
        "q90": mean_pinball_loss(
            TARGETS.ravel(), SORTED[..., 2].ravel(), alpha=0.9, sample_weight=W.ravel()
        ),
        "coverage by lead": np.average(is_covered, 0, W),
        "weighted_quantile_loss": compute_weighted_quantile_loss(slice(None)),
        "wql by lead": [compute_weighted_quantile_loss(i) for i in range(4)],
        "pinball": compute_weighted_quantile_loss(slice(None)) * np.average(TARGETS, weights=W) / 2,
    }
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=1e-5, err_msg=name)


def test_metrics_of_direct_call_are_those_of_median():
    actual = rf.Metrics.of(LOSS, OUTPUTS, TARGETS[..., None]).compute()
    assert actual["mae"] == pytest.approx(abs(SORTED[..., 1] - TARGETS).mean(), rel=1e-5)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (LOSS, SORTED),
        (rf.get_loss("quantile", q=[0.9, 0.1, 0.5]), SORTED[..., [2, 0, 1]]),
        (rf.get_loss("log_pinball", tau=LEVELS), SORTED[..., ::-1]),
        (rf.get_loss("quantile", q=[[0.2], [0.4], [0.6], [0.8]]), np.sort(OUTPUTS, 1)),
    ],
)
def test_predicted_quantiles_follow_order_of_levels(loss, expected):
    np.testing.assert_array_equal(rf.predict(STATE, loss, OUTPUTS), expected)


@pytest.mark.slow
def test_point_loss_scores_median_of_recorded_quantiles():
    state = rf.record_heads(STATE, rf.get_loss(LOSS, output_scale=2))
    actual = rf.evaluate(state, "absolute_error", DATA)
    expected = np.average(abs(2 * SORTED[..., 1] - TARGETS), weights=W)
    assert actual["loss"] == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(rf.export(state, None, OUTPUTS).call(OUTPUTS), 2 * SORTED, rtol=1e-6)
    with pytest.raises(rf.ConfigError, match=r"q=\[0.2, 0.5, 0.8\].*q=\[0.1, 0.5, 0.9\]"):
        rf.evaluate(state, rf.get_loss("quantile", q=[0.2, 0.5, 0.8]), DATA)


@pytest.mark.slow
def test_columns_with_own_targets_are_not_sorted():
    data = {"inputs": OUTPUTS, "targets": OUTPUTS * 2}
    state, _ = rf.make_train_step(LOSS)(STATE, data)
    np.testing.assert_array_equal(rf.predict(state, LOSS, OUTPUTS), OUTPUTS)
    metrics = rf.evaluate(STATE, LOSS, data, metrics={"first": lambda x: x.predictions[..., 0]})
    assert metrics["first"] == pytest.approx(OUTPUTS[..., 0].mean(), rel=1e-5)
    assert metrics["mape"] == pytest.approx(0.5)
    assert "coverage" not in metrics


@pytest.mark.slow
def test_quantiles_with_unit_and_as_many_lead_times_as_levels():
    loss = rf.get_loss(LOSS, output_scale=1 * brainunit.mV)
    data = {"inputs": OUTPUTS[:, :3], "targets": 1e-3 * TARGETS[:, :3] * brainunit.volt}
    state = rf.record_heads(STATE, loss, data)
    predictions = rf.predict(state, None, data["inputs"])
    np.testing.assert_array_equal(predictions.to_decimal(brainunit.mV), SORTED[:, :3])
    expected = abs(SORTED[..., 1] - TARGETS)[:, :3].mean()
    assert rf.evaluate(state, None, data)["mae"] == pytest.approx(expected, rel=1e-5)
