"""`rf.losses`, the replacements for `braintools.metric`."""

import inspect

import braintools.metric
import brainunit as u
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

import ratioflax as rf


def get_signature(function):
    return [(p.name, p.default, p.kind) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", rf.losses.__all__)
def test_losses_have_braintools_signature(name):
    expected = get_signature(getattr(braintools.metric, name))
    assert get_signature(getattr(rf.losses, name)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("has_targets", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"axis": 0, "reduction": "none"}, {"axis": 1, "reduction": "mean"}]
)
@pytest.mark.parametrize("name", rf.losses.__all__)
def test_losses_match_braintools(name, options, has_targets):
    p, y = jnp.array([[1.0, 2, 5], [0, -3, 1]]), jnp.array([[1.5, 1, 3], [1, 1, 1.0]])
    arguments = (p, y) if has_targets else (p,)
    expected = getattr(braintools.metric, name)(*arguments, **options)
    assert_allclose(getattr(rf.losses, name)(*arguments, **options), expected, 1e-5, 1e-7)


@pytest.mark.parametrize("name", rf.losses.__all__)
def test_losses_reject_integer_predictions(name):
    with pytest.raises(AssertionError, match="float"):
        getattr(rf.losses, name)(jnp.array([1]))


@pytest.mark.parametrize("delta", [1 * u.mV, 1e-3 * u.volt], ids=["mV", "V"])
def test_huber_loss_returns_squared_prediction_unit(delta):
    actual = rf.losses.huber_loss(jnp.array([0.5, 2.0]) * u.mV, jnp.zeros(2) * u.volt, delta)
    assert actual.unit == u.mV**2
    assert_allclose(actual.mantissa, [0.125, 1.5], rtol=1e-6)
