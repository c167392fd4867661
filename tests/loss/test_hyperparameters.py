"""Hyperparameters that are traced, arrays or schedules."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ratioflax as rf


def test_hyperparameter_change_does_not_retrace():
    traces = []
    call_loss = jax.jit(lambda loss: traces.append(1) or loss(100.0, 1.0))
    values = [call_loss(rf.get_loss("huber_log", alpha=alpha)) for alpha in (3, 1.5)]
    assert len(traces) == 1
    assert values[0] > values[1]


def test_hyperparameter_supports_vmap_and_grad():
    def compute_loss(alpha):
        return rf.get_loss("huber_log", alpha=alpha)(100.0, 1.0)

    actual = jax.vmap(compute_loss)(jnp.array([2, 3, 0.5]))
    assert_allclose(actual, [compute_loss(2), compute_loss(3), np.nan], rtol=1e-6)
    loss_gradient = jax.grad(lambda loss: loss(100.0, 1.0))(rf.get_loss("huber_log"))
    gradients = [jax.grad(compute_loss)(3.0), loss_gradient.hyperparameters["alpha"]]
    assert_allclose(gradients, np.log(100 / 3) / 3, rtol=1e-6)


def test_traced_offset_outside_range_returns_nan():
    compute_losses = jax.vmap(lambda x: rf.get_loss("relative_l2", offset=x)([1, 2], [3, 4]))
    assert_array_equal(np.isnan(compute_losses(jnp.array([0.5, -0.5]))), [False, True])


def test_array_hyperparameter_broadcasts_to_predictions():
    loss = rf.get_loss("log_quantile", q=[0.1, 0.5, 0.9])
    assert_allclose(loss(np.full((2, 3), np.e), np.ones((2, 1))), [[0.9, 0.5, 0.1]] * 2, rtol=1e-6)
    with pytest.raises(rf.ShapeError):
        loss(np.ones((2, 1)), np.ones((2, 1)))


def test_properties_are_conservative_for_traced_or_scheduled_values():
    def is_symmetric(tau):
        properties = rf.get_loss("weighted_lpre", tau=tau).properties
        assert properties.convex_in_log
        return properties.symmetric

    assert is_symmetric(0.5)
    assert not jax.jit(is_symmetric)(0.5)
    assert not is_symmetric(optax.constant_schedule(0.5))


def test_named_schedule_is_validated_serialized_and_resolved():
    config = {"name": "linear_schedule", "init_value": 3, "end_value": 2, "transition_steps": 10}
    loss = rf.get_loss("huber_log", alpha=config)
    assert rf.get_loss(loss.to_config()) == loss
    assert loss.at_step(5) == rf.get_loss("huber_log", alpha=2.5)
    with pytest.raises(rf.ConfigError, match="at_step"):
        loss(1.0, 1.0)
    with pytest.raises(rf.ConfigError, match="end_value must be a finite number > 1"):
        rf.get_loss("huber_log", alpha=config | {"end_value": 1})


def test_function_schedule_cannot_be_serialized():
    with pytest.raises(rf.ConfigError, match="register"):
        rf.get_loss("huber_log", alpha=optax.constant_schedule(2)).to_config()


def test_at_step_preserves_flags_and_axes():
    loss = rf.get_loss("silog", lam=optax.linear_schedule(0, 1, 4), root=True, axes=1)
    assert loss.at_step(1) == rf.get_loss("silog", lam=0.25, root=True, axes=1)
