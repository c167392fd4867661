"""Losses on brainunit Quantities."""

import json

import brainunit as u
import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

import ratioflax as rf

MILLIVOLTS = jnp.array([0.5, 2.0]) * u.mV
VOLTS = jnp.array([0.001, 0.001]) * u.volt


@pytest.mark.parametrize(
    "transform", [lambda loss: loss, jax.jit, jax.vmap], ids=["eager", "jit", "vmap"]
)
def test_ratio_loss_converts_units_and_returns_array(transform):
    actual = transform(rf.get_loss("mape"))(MILLIVOLTS, VOLTS)
    assert isinstance(actual, jax.Array)
    assert_allclose(actual, [0.5, 1], rtol=1e-6)


def test_ratio_loss_gradient_converts_units():
    loss = rf.get_loss("mape")
    gradient = jax.grad(lambda p: loss(p * u.mV, VOLTS, reduction="sum"))(MILLIVOLTS.mantissa)
    assert_allclose(gradient, [-1, 1], rtol=1e-6)


def test_config_preserves_units_of_offset_and_output_scale():
    loss = rf.get_loss("mape", link="exp", offset=1 * u.volt, output_scale=500 * u.mV)
    assert rf.get_loss(json.loads(json.dumps(loss.to_config()))) == loss
    assert rf.get_loss(loss.to_config() | {"offset": "1 V"}) == loss
    assert loss.predict(0.0) == 500 * u.mV
    assert_allclose(loss(0.0, 0 * u.volt), 0.5, rtol=1e-6)


def test_float16_is_promoted_before_unit_conversion():
    # This loss has no division, which a GPU doesn't round correctly.
    actual = rf.get_loss("absolute_error")(jnp.float16(100) * u.mV, jnp.float16(100) * u.volt)
    assert (actual.mantissa, actual.unit) == (99_900, u.mV)


def test_loss_unit_is_power_of_prediction_unit():
    assert rf.get_loss("tweedie_deviance", power=3)(MILLIVOLTS, MILLIVOLTS).unit == u.mV**-1
    loss = rf.transforms.insensitive(1e-6 * u.volt**2)("squared_error")
    assert_allclose(loss(MILLIVOLTS, 0 * u.mV).to_decimal(u.mV**2), [0, 3], rtol=1e-6)
    assert rf.transforms.on_log_ratio("huber")(2 * u.mV, 2 * u.mV) == 0


@pytest.mark.parametrize(
    "call_loss",
    [
        lambda: rf.get_loss("lpre")(MILLIVOLTS, 1 * u.second),
        lambda: rf.get_loss("lpre")(MILLIVOLTS, 1),
        lambda: rf.get_loss("lpre")(1, 1 * u.mV),
        lambda: rf.get_loss("lpre", offset=1)(MILLIVOLTS, MILLIVOLTS),
        lambda: rf.get_loss("lpre", link="exp")(MILLIVOLTS, MILLIVOLTS),
        lambda: rf.losses.huber_loss(MILLIVOLTS),
        lambda: rf.losses.huber_loss(1.0, delta=1 * u.mV),
        lambda: rf.losses.log_cosh(MILLIVOLTS),
        lambda: rf.transforms.combine([(1, "lpre"), (1, "squared_error")])(MILLIVOLTS, MILLIVOLTS),
    ],
)
def test_loss_rejects_mismatched_units(call_loss):
    with pytest.raises(u.UnitMismatchError):
        call_loss()
