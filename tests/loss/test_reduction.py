"""Weighted sums and means."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import ratioflax as rf

HUBER = rf.get_loss("huber")


def test_sum_of_float16_does_not_overflow():
    assert HUBER(jnp.full(100_000, 2, jnp.float16), jnp.float16(0), reduction="sum") == 150_000


def test_mean_divides_by_total_weight_or_is_zero():
    loss = rf.get_loss("absolute_error")
    assert loss([1, 1], [0, 0], weights=[0, 1], reduction="mean") == 1
    assert loss([1, 1], [0, 0], where=[False, False], reduction="mean") == 0
    assert loss(np.ones(0), np.ones(0), reduction="mean") == 0


@pytest.mark.parametrize("weight", [1e38, 2e-38])
@pytest.mark.parametrize("name", ["mape", "relative_l2"])
def test_mean_is_invariant_to_weight_magnitude(name, weight):
    loss, p, y = rf.get_loss(name), np.full((8, 2), 1.24, np.float32), np.ones((8, 2))
    compute_mean = jax.value_and_grad(lambda p, w: loss(p, y, weights=w, reduction="mean"))
    value, gradient = compute_mean(p, np.full((8, 1), weight))
    assert_allclose(value, 0.24, rtol=1e-6)
    assert_allclose(gradient, 1 / 16, rtol=1e-6)


def test_mean_along_axis_normalizes_weights_per_slice():
    actual = HUBER(np.ones((2, 8)), 0, weights=[[1e38], [1e-30]], reduction="mean", axis=1)
    assert_array_equal(actual, [0.5, 0.5])


@pytest.mark.slow
@given(st.integers(0, 99), st.sampled_from([None, 0, -1, (0, 1)]))
def test_mean_matches_numpy_average(seed, axis):
    rng = np.random.default_rng(seed)
    p, y, w = rng.lognormal(size=(4, 3)), rng.lognormal(size=3), rng.random((4, 1))
    mask = (rng.random((4, 3)) < 0.7) | np.eye(4, 3, dtype=bool) | (np.arange(4) == 3)[:, None]
    actual = rf.get_loss("squared_log")(p, y, reduction="mean", axis=axis, where=mask, weights=w)
    assert_allclose(actual, np.average(np.log(p / y) ** 2, axis, w * mask), rtol=1e-4)


def test_mean_of_sharded_batch_needs_no_all_gather():
    loss, mesh = rf.get_loss("huber_log"), jax.sharding.Mesh(jax.devices("cpu"), ("data",))
    x = jax.device_put(np.ones(1 << 17, "float32"), jax.NamedSharding(mesh, jax.P("data")))
    compute_mean = jax.jit(jax.value_and_grad(lambda p, y: loss(p, y, reduction="mean")))
    assert "all-gather" not in compute_mean.lower(x, x).compile().as_text()
