import numpy as np
import pytest


def test_scale_is_monotonic_and_bounded_for_skew_and_infinities(encode_columns):
    x = np.sort(np.random.default_rng(0).lognormal(0, 5, 1000))
    scores = encode_columns({"x": [-np.inf, *x, np.inf]})["numbers"][:, 0]
    assert np.all(np.diff(scores[1:-1]) >= 0)
    assert np.isfinite(scores).all()
    scores = scores[1:-1]
    assert abs(scores.mean()) < 0.05
    assert scores.std() == pytest.approx(1, abs=0.05)
    assert np.abs(scores).max() < 5


def test_scale_is_robust_to_outlier(encode_columns):
    x = np.random.default_rng(0).normal(size=200)
    assert encode_columns({"x": [*x, 1e300]})["numbers"][:-1].std() > 0.6


@pytest.mark.parametrize(
    ("training_values", "values", "expected_widths"),
    [
        ([10, 100], [1000, 10**5, 10**9, 1, 0], [1, 3, 3, -1, -1 / np.log(10)]),
        ([0, 10], [15, 40, np.inf, -5, -np.inf], [0.5, 3, 3, -0.5, -3]),
    ],
)
def test_scale_extrapolates_for_three_range_widths(
    make_table, fit_columns, training_values, values, expected_widths
):
    features = fit_columns({"x": training_values})
    ((_, low, _, high, _),) = features.trends
    scores = features.encode_table(make_table({"x": values})).inputs["numbers"][:, 0]
    actual_widths = (scores - scores.clip(low, high)) / (high - low)
    np.testing.assert_allclose(actual_widths, expected_widths, rtol=1e-5)
