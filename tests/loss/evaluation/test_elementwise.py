"""Masks, domain errors and the fused kernel of an element-wise loss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ratioflax as rf


def test_masked_nan_target_affects_neither_value_nor_gradient():
    loss, y, mask = rf.get_loss("huber"), jnp.array([0, jnp.nan]), jnp.array([1, 0])
    compute_sum = jax.value_and_grad(lambda p: loss(p, y, where=mask, reduction="sum"))
    value, gradient = compute_sum(jnp.array([0.5, 0.5]))
    assert value == 0.125
    assert_array_equal(gradient, [0.5, 0])


@pytest.mark.slow
@pytest.mark.parametrize("link", ["identity", "exp"])
@pytest.mark.parametrize("masked_value", [0, np.nan])
def test_masked_scale_does_not_affect_gradient(link, masked_value):
    loss = rf.get_loss("lpre", link=link)
    options = {"scale": [3, masked_value], "where": [True, False]}
    outputs = np.float32([1, masked_value])
    gradient = jax.grad(lambda x: loss.totals(x, [2, 0], **options).mean)(outputs)
    assert_allclose(gradient, [jax.grad(lambda x: loss(x, 2 / 3))(1.0), 0], rtol=1e-5)


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("mape", {"targets": [1, 0, 0]}, "2 of 3.*index 1.*offset.*where"),
        ("lpre", {"predictions": [1, 1, -1]}, '1 of 3.*index 2.*link="exp"'),
        ("msle", {"targets": [0, -1, 1]}, r"target \+ offset.*index 1"),
        ("huber", {"weights": [1, -1, 1]}, "weight.*index 1"),
        ("huber", {"weights": [1, np.nan, 1]}, "weight.*index 1"),
        ("huber", {"predictions": [np.inf, 1, 1]}, "finite.*index 0"),
        ("poisson_deviance", {"targets": [0, -1, 1]}, "non-negative.*index 1"),
    ],
)
def test_domain_error_locates_first_invalid_element(name, arguments, message, reduction):
    arguments = {"predictions": [1, 1, 1], "targets": [1, 1, 1]} | arguments
    with pytest.raises(rf.DomainError, match=message):
        rf.get_loss(name)(**arguments, reduction=reduction)


def test_nan_prediction_propagates():
    assert_array_equal(rf.get_loss("robust_max")([np.nan, 2], 1), [np.nan, 1])


@pytest.mark.usefixtures("accelerator_kernels")
def test_fused_kernel_derivatives_match_closed_form():
    rng, loss = np.random.default_rng(0), rf.get_loss("squared_log", link="exp")
    x, log_y, w = np.float32(rng.random((3, 70_000)))
    mask = rng.random(x.size) < 0.5
    fractions, y = mask * w / w[mask].sum(), np.where(mask, np.exp(log_y), np.nan)
    compute_gradient = jax.grad(lambda x: loss.totals(x, y, where=mask, weights=w).mean)
    gradient, curvature = jax.jit(lambda x: jax.jvp(compute_gradient, [x], [np.ones_like(w)]))(x)
    assert_allclose(gradient, 2 * (x - log_y) * fractions, atol=1e-5 * fractions.max())
    assert_allclose(curvature, 2 * fractions, rtol=1e-5)
