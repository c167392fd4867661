"""The accuracy of the built-in metrics, compared with NumPy in float64."""

import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ratioflax as rf
from ratioflax.metrics.regression import (
    BUILT_IN_METRIC_NAMES,
    QUANTILE_METRIC_NAMES,
    RegressionMetrics,
)

LOSS = rf.get_loss("msle")


def compute_expected_metrics(p, y, w):
    p, y, w = np.float64(p), np.float64(y), np.float64(w)
    z, e = np.log(p / y), p - y
    norms = np.sqrt((w * e**2).sum(1) / (w * y**2).sum(1))
    return {
        "mape": np.average(abs(e) / y, weights=w),
        "smape": np.average(2 * abs(e) / (p + y), weights=w),
        "mean_abs_log_ratio": np.average(abs(z), weights=w),
        "rms_log_ratio": np.average(z**2, weights=w) ** 0.5,
        "log_bias": np.average(z, weights=w),
        "within_factor": np.average(abs(z) <= np.log(1.25), weights=w),
        "total_ratio": (w * p).sum() / (w * y).sum(),
        "mae": np.average(abs(e), weights=w),
        "rmse": np.average(e**2, weights=w) ** 0.5,
        "wape": (w * abs(e)).sum() / (w * y).sum(),
        "relative_l2": np.average(norms, weights=w.sum(1) / (w > 0).sum(1)),
    }


@pytest.mark.slow
@given(
    st.integers(0, 99),
    st.sampled_from([1e-30, 1, 2.0**47, 5e37]),
    st.sampled_from([1e-33, 1, 1e38]),
)
def test_merged_metrics_match_numpy_at_any_magnitude(seed, magnitude, weight):
    rng = np.random.default_rng(seed)
    y, w = np.float32(rng.uniform(0.5, 2, (2, 20, 10)) * [[[magnitude]], [[weight]]])
    p = np.float32(y * rng.uniform(0.4, 3, y.shape))
    mask = rng.random(y.shape) < 0.9
    masked_targets = np.where(mask, y, np.nan)
    half_batch_metrics = [
        RegressionMetrics.from_batch(
            LOSS, p[i::2], masked_targets[i::2], weights=w[i::2], where=mask[i::2]
        )
        for i in (0, 1)
    ]
    actual = jax.tree.map(np.add, *half_batch_metrics).compute()
    assert (*actual, *QUANTILE_METRIC_NAMES) == BUILT_IN_METRIC_NAMES
    merged_in_float64 = jax.tree.map(lambda a, b: np.float64(a) + b, *half_batch_metrics)
    assert merged_in_float64.compute() == pytest.approx(actual, 1e-4)
    for name, level in [("median_q_error", 0.5), ("p95_q_error", 0.95)]:
        abs_log_ratios = abs(np.log(np.float64(p) / y))
        expected = np.quantile(
            abs_log_ratios, level, weights=np.float64(w) * mask, method="inverted_cdf"
        )
        assert abs(math.log(actual.pop(name)) - expected) <= 0.0006 * (0.01 + expected) + 1e-7
    assert actual == pytest.approx(compute_expected_metrics(p, y, w * mask), rel=1e-4, abs=0)


@pytest.mark.slow
def test_bucket_counts_do_not_saturate():
    y = np.ones(20_000_000, np.float32)
    p = y.copy()
    p[-900_000:] = 3  # This is 4.5%, but over 5% if the count of exact predictions stops at 2²⁴.
    assert RegressionMetrics.from_batch(LOSS, p, y).compute()["p95_q_error"] == 1


def test_metrics_apply_link_and_scale():
    loss = rf.get_loss("lpre", link="exp", output_scale=2)
    actual = RegressionMetrics.from_batch(
        loss, [0.0, 0, 0], [2, 3, 0], scale=[1, 3, 0], where=[1, 1, 0]
    ).compute()
    assert (actual["mae"], actual["mape"], actual["total_ratio"]) == pytest.approx((1.5, 0.5, 1.6))
    assert "relative_l2" not in actual


def test_signed_targets_make_only_ratio_metrics_nan():
    actual = RegressionMetrics.from_batch(LOSS, [[1, -2], [0, 5]], [[1, -1], [3, 4]]).compute()
    defined_names = {name for name, value in actual.items() if not math.isnan(value)}
    assert defined_names == {"total_ratio", "mae", "rmse", "wape", "relative_l2"}
    assert actual["wape"] == pytest.approx(5 / 9)
    with_zero_sample = RegressionMetrics.from_batch(LOSS, [[1, 2], [1, 1]], [[1, 1], [0, 0]])
    assert math.isnan(with_zero_sample.compute()["relative_l2"])


def test_structure_is_independent_of_batch_size_and_mask():
    def get_structure(batch_size, **options):
        x = np.ones((batch_size, 2), np.float32)
        return jax.tree.flatten(
            jax.eval_shape(lambda: RegressionMetrics.from_batch(LOSS, x, x, **options))
        )

    assert get_structure(1) == get_structure(9000, where=np.ones((9000, 1), bool))
