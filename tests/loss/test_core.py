"""`Loss`: numerical edge cases of its values and derivatives, and the cost of importing it."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ratioflax as rf


def test_huber_gradient_is_exact_for_large_delta():
    assert jax.grad(rf.get_loss("huber", delta=1e6))(0.01, 0.0) == np.float32(0.01)


def test_log_cosh_is_accurate_for_small_and_large_errors():
    assert_allclose(rf.get_loss("log_cosh")([1e-4, 100], 0), [5e-9, 99.306853], rtol=1e-6)


def test_lpre_is_accurate_near_ratio_one():
    assert_allclose(rf.get_loss("lpre")(1.0001, 1), 1e-8, rtol=1e-3)


def test_mape_has_no_epsilon():
    assert rf.get_loss("mape")(2e-9, 1e-9) == 1


def test_absolute_log_accepts_ratio_beyond_float32():
    assert_allclose(rf.get_loss("absolute_log")(3e38, 1e-37), np.log(3e75), rtol=1e-6)


def test_quantile_weights_underestimates_by_q():
    assert_allclose(rf.get_loss("quantile", q=0.9)([8, 12], 10), [1.8, 0.2], rtol=1e-6)


def test_relative_losses_accept_nonpositive_predictions():
    assert_array_equal(rf.get_loss("mape")([-1, 0], 2), [1.5, 1])
    assert_allclose(rf.get_loss("huber_relative")(-2, 2), -2 / 3 * (-2 + 1 / 3), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "expected_values", "expected_gradient"),
    [("smape", [0, 2, 2], -2), ("maape", [0, np.pi / 2, np.pi / 4], -0.25)],
)
def test_loss_returns_limit_at_zero(name, expected_values, expected_gradient):
    values, gradients = jax.vmap(jax.value_and_grad(rf.get_loss(name)))(
        jnp.array([0.0, 3, 0]), jnp.array([0.0, 0, 2])
    )
    assert_allclose(values, expected_values, rtol=1e-6)
    assert_allclose(gradients, [0, 0, expected_gradient], rtol=1e-6)


def test_exp_link_has_zero_gradient_at_exact_prediction():
    y = jnp.array([1e-9, 0.3, 7, 2e5])
    loss = rf.get_loss("absolute_log", link="exp")
    assert not jax.grad(lambda outputs: loss(outputs, y, reduction="sum"))(jnp.log(y)).any()


def test_loss_is_differentiable_in_targets():
    assert_allclose(jax.grad(rf.get_loss("mape"), 1)(1e-4, 2.0), 1e-4 / 4, rtol=1e-6)


def test_hessian_matches_closed_form():
    assert jax.hessian(rf.get_loss("smooth_lare"))(1.0, 1.0) == 8
    assert_allclose(jax.hessian(rf.get_loss("log_cosh"))(1.0, 0.0), 0.419974, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["squared_log", "log_cosh_log", "barron_log", "msle", "lpre"])
def test_hessian_is_unchanged_inside_scan(name):
    loss, y = rf.get_loss(name), jnp.array([0.1, 1.9, 2, 3])
    actual = jax.hessian(lambda p: jax.lax.scan(lambda p, y: (p, loss(p, y)), p, y)[1].sum())(2.0)
    assert_allclose(actual, jax.hessian(lambda p: loss(p + 0 * y, y).sum())(2.0), rtol=1e-4)


@pytest.mark.slow
def test_import_loads_only_jax_and_numpy_and_starts_no_backend():
    code = """
import sys, jax, numpy
preloaded = {name.partition(".")[0] for name in sys.modules} | sys.stdlib_module_names
import ratioflax as rf
loss = rf.transforms.clip(4)(rf.get_loss("robust_lpre", epsilon=0.1))
rf.get_loss(loss.to_config()).properties, rf.list_losses(bounded=True)
loaded = {name.partition(".")[0] for name in sys.modules}
assert loaded - preloaded == {"ratioflax", "ratioflax_registry"}, loaded - preloaded
assert not {"flax", "optax", "brainunit", "orbax", "matplotlib"} & loaded
jax.config.update("jax_num_cpu_devices", 3)
assert jax.device_count() == 3
"""
    subprocess.run([sys.executable, "-c", code], check=True)
