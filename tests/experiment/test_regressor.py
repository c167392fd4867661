import pickle

import numpy as np
import polars
import pyarrow
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.utils import estimator_checks

import ratioflax as rf

SMALL_CONFIG = {
    "model": {"members": 2, "width": 16, "depth": 1},
    "train": {"steps": 250, "reports": 2},
    "parallel": {"devices": 1},
}


@pytest.mark.slow
def test_regressor_fits_weighted_frame_and_survives_pickling(tmp_path, monkeypatch, houses):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    X, is_outlier = houses[["area", "town"]], houses.index % 4 == 0
    regressor = clone(rf.Regressor("squared_log", (0.1, 0.9), config=SMALL_CONFIG))
    regressor.fit(X, houses.price.mask(is_outlier, 1.0), sample_weight=~is_outlier)
    predictions, (low, high) = regressor.predict(X), regressor.predict_quantiles(X).T
    assert np.abs(np.log(predictions / houses.price)).mean() < 0.11
    assert 0.65 < houses.price.between(low, high).mean() < 0.92
    assert list(X) == ["area", "town"]
    assert not list(tmp_path.iterdir())
    unpickled = pickle.loads(pickle.dumps(regressor))
    assert_array_equal(unpickled.predict(polars.from_pandas(X)), predictions)
    assert_array_equal(unpickled.predict(pyarrow.Table.from_pandas(X)), predictions)


@pytest.mark.parametrize(
    "check_name",
    ["check_no_attributes_set_in_init", "check_estimators_unfitted", "check_requires_y_none",
     "check_fit2d_1sample", "check_fit1d", "check_complex_data", "check_set_params"],
)  # fmt: skip
def test_regressor_passes_sklearn_checks_that_need_no_training(check_name):
    getattr(estimator_checks, check_name)("Regressor", rf.Regressor())
