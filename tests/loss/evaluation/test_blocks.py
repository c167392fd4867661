"""Evaluation in blocks, on a single CPU device."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ratioflax as rf

pytestmark = pytest.mark.usefixtures("single_cpu")


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1500,), (13_337, 3), (200_000,)])
@pytest.mark.parametrize("is_masked", [False, True])
def test_blocks_match_closed_form(monkeypatch, shape, is_masked):
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    rng, loss = np.random.default_rng(0), rf.get_loss("squared_log")
    p, y = np.float32(rng.lognormal(size=(2, *shape)))
    mask = rng.random(shape) < 0.5 if is_masked else np.ones(shape, bool)
    z, fractions = np.log(p / y.astype(float)), mask / mask.sum()

    def compute_mean(p, y):
        return loss(p, y, reduction="mean", where=mask if is_masked else None)

    compute_gradient = jax.grad(compute_mean)
    assert "while" in str(jax.make_jaxpr(compute_mean)(p, y))
    assert_allclose(loss(p, y, where=mask if is_masked else None), z**2 * mask, rtol=1e-5)
    value, gradient = jax.value_and_grad(compute_mean)(p, y)
    assert_allclose([value, compute_mean(p, y)], np.sum(z**2 * fractions), rtol=1e-5)
    assert_allclose(gradient, 2 * z / p * fractions, rtol=1e-5)
    assert_allclose(jax.grad(compute_mean, 1)(p, y), -2 * z / y * fractions, rtol=1e-5)
    _, forward_hvp = jax.jvp(lambda p: compute_gradient(p, y), [p], [p * p])
    reverse_hvp = jax.grad(lambda q: jnp.vdot(compute_gradient(q, y), p * p))(p)
    assert_allclose(reverse_hvp, forward_hvp, rtol=1e-4, atol=1e-8)
    assert_allclose(forward_hvp, 2 * (1 - z) * fractions, rtol=1e-4, atol=1e-8)
    last_index = (-1,) * len(shape)
    y[last_index], mask[last_index] = 0, True
    assert np.isnan(compute_gradient(p, y)).sum() == 1
    with pytest.raises(rf.DomainError):
        loss(p, y)


def test_blocks_bound_rounding_error_of_long_sum():
    actual = rf.get_loss("huber")(np.full(5_000_001, 0.3, "f"), 0, reduction="mean")
    assert_allclose(actual, 0.045, rtol=1e-5)
