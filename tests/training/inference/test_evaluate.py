import numpy as np
import optax
import pytest
from flax import linen as nn
from numpy.testing import assert_allclose

import ratioflax as rf
from support.toy_models import LOSS, make_data, make_state


def test_evaluate_computes_metrics_on_predictions():
    state, data = make_state(), make_data()
    metrics = {"renamed_mae": "mae", "robust": rf.get_loss("huber", delta=0.5), "mape": "mape"}
    actual = rf.evaluate(state, LOSS, data, metrics=metrics)
    predictions = np.exp(state.model(data["inputs"]))
    expected = optax.huber_loss(predictions[:, 0], data["targets"], delta=0.5).mean()
    assert_allclose(actual["robust"], expected, rtol=1e-5)
    assert_allclose(actual["renamed_mae"], actual["mae"], rtol=1e-5)


@pytest.mark.parametrize(
    ("metrics", "message"),
    [({"mape": "huber"}, "built-in"), (["relative_l2"], "several values")],
    ids=["reserved name", "per-sample loss of scalar targets"],
)
def test_evaluate_rejects_invalid_metric(metrics, message):
    with pytest.raises(rf.ConfigError, match=message):
        rf.evaluate(make_state(), LOSS, make_data(), metrics=metrics)


def test_evaluate_accumulates_small_batches_without_rounding_drift():
    state = make_state(nn.Dense(1, kernel_init=nn.initializers.zeros))
    large_weight_batch = {"inputs": np.ones((1, 3)), "targets": [1], "weights": [2.0**24]}
    small_weight_batch = large_weight_batch | {"targets": [3], "weights": [0.5]}
    batches = [large_weight_batch] + [small_weight_batch] * 200
    actual = rf.evaluate(state, "absolute_error", batches)["loss"]
    assert actual - 1 == pytest.approx(200 / (2**24 + 100), rel=1e-3)
