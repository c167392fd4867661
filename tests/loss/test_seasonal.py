import brainunit as u
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ratioflax as rf


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("magnitude", [1e-30, 1, 1e30])
def test_seasonal_error_matches_numpy(fields, power, magnitude):
    _, y, mask = fields
    history = np.float32(magnitude * np.where(mask, y, np.nan).reshape(8, 60))
    differences = abs(np.float64(history[:, 7:]) - history[:, :-7])
    expected = np.nanmean(differences**power, 1) ** (1 / power)
    assert_allclose(rf.seasonal_error(history, 7, power), expected, rtol=1e-6)


def test_seasonal_error_is_nan_without_pairs_and_zero_for_periodic_series():
    assert_array_equal(rf.seasonal_error([[np.nan, 1, 2], [1, 2, 1]], 2), [np.nan, 0])


def test_seasonal_error_preserves_unit():
    assert rf.seasonal_error([1, 3] * u.mV, 1) == 2 * u.mV


@pytest.mark.parametrize(
    ("period", "error", "message"), [(2, rf.ShapeError, "period=2"), (0, rf.ConfigError, "period")]
)
def test_seasonal_error_rejects_invalid_period(period, error, message):
    with pytest.raises(error, match=message):
        rf.seasonal_error([1, 2], period)


def test_seasonal_error_skips_masked_values():
    assert rf.seasonal_error(np.ma.masked_equal([2, -999, 4, 8], -999), 1) == 4


def test_seasonal_error_requires_axis_if_last_axis_may_be_channels():
    history = np.random.default_rng(0).normal(size=(2, 9, 3))
    expected = abs(np.diff(history, axis=1)).mean(1)
    assert_allclose(rf.seasonal_error(history, 1, axis=1), expected, rtol=1e-6)
    with pytest.raises(rf.ShapeError, match="axis=1"):
        rf.seasonal_error(history, 1)
