"""`Metrics`, compared with NumPy and scikit-learn."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import (
    mean_absolute_error,
    mean_absolute_percentage_error,
    root_mean_squared_error,
)

import ratioflax as rf

LOSS = rf.get_loss("msle")


@pytest.mark.slow
@given(st.integers(0, 99), st.sampled_from([0.01, 0.5, 3]))
def test_metrics_merge_matches_numpy(seed, noise_std):
    rng = np.random.default_rng(seed)
    y, w = rng.lognormal(size=(2, 200)).astype("float32")
    p = (y * rng.lognormal(0, noise_std, 200)).astype("float32")
    halves = [rf.Metrics.of(LOSS, p[i::2], y[i::2], weights=w[i::2]) for i in (0, 1)]
    actual, z = halves[0].merge(halves[1]).compute(), np.log(p / y.astype(float))
    for name, level in [("median_q_error", 0.5), ("p95_q_error", 0.95)]:
        expected = np.quantile(abs(z), level, weights=w, method="inverted_cdf")
        assert abs(math.log(actual.pop(name)) - expected) <= 0.0006 * (0.01 + expected) + 1e-7
    expected = {
        "loss": np.average((np.log1p(p) - np.log1p(y.astype(float))) ** 2, weights=w),
        "mape": mean_absolute_percentage_error(y, p, sample_weight=w),
        "smape": np.average(2 * abs(p - y) / (p + y), weights=w),
        "mean_abs_log_ratio": np.average(abs(z), weights=w),
        "rms_log_ratio": np.average(z**2, weights=w) ** 0.5,
        "log_bias": np.average(z, weights=w),
        "within_factor": np.average(abs(z) <= np.log(1.25), weights=w),
        "total_ratio": w @ p / (w @ y),
        "mae": mean_absolute_error(y, p, sample_weight=w),
        "rmse": root_mean_squared_error(y, p, sample_weight=w),
        "wape": w @ abs(p - y) / (w @ y),
    }
    assert actual == pytest.approx(expected, rel=1e-4, abs=1e-7)


@pytest.mark.slow
def test_metrics_of_ratios_are_nan_for_zero_target():
    actual = rf.Metrics.of(LOSS, [1, 2], [0, 2]).compute()
    defined = {name: value for name, value in actual.items() if not math.isnan(value)}
    expected = {"loss": math.log(2) ** 2 / 2, "smape": 1, "total_ratio": 1.5}
    assert defined == pytest.approx(expected | {"mae": 0.5, "rmse": 0.5**0.5, "wape": 0.5})
    assert rf.Metrics.of(LOSS, [1, 2], [0, 2], where=[0, 1]).compute()["mape"] == 0


def test_metrics_are_nan_if_all_examples_are_masked():
    assert all(map(math.isnan, rf.Metrics.of(LOSS, [1], [1], where=[0]).compute().values()))


def test_metrics_sum_float16_in_float32():
    ones = np.ones(100_000, np.float16)
    assert rf.Metrics.of(LOSS, 3 * ones, ones).compute()["mape"] == 2
