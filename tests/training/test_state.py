"""The parameters that a `TrainState` predicts with: an EMA, or a schedule-free average."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import serialization
from numpy.testing import assert_allclose

import ratioflax as rf
from support.toy_models import LOSS, assert_trees_close, make_data, make_state

INPUTS = make_data()["inputs"]
train_step = rf.make_train_step(LOSS)


@pytest.fixture(scope="module")
def ema_states():
    """The states after each of three steps with `ema=0.9`."""
    state, states = make_state(ema=0.9, frozen="Dense_1/bias"), []
    for _ in range(3):
        state, _ = train_step(state, make_data())
        states.append(state)
    return states


@pytest.mark.parametrize(
    "predict",
    [
        pytest.param(lambda state: rf.predict(state, LOSS, INPUTS), id="predict"),
        pytest.param(lambda state: np.exp(state.model(INPUTS)), id="model"),
        pytest.param(lambda state: rf.export(state, LOSS, INPUTS).call(INPUTS), id="export"),
    ],
)
def test_ema_is_debiased_and_used_for_prediction(ema_states, predict):
    average = jax.tree.map(
        lambda *leaves: np.average(leaves, axis=0, weights=[0.81, 0.9, 1]).astype("float32"),
        *(state.params for state in ema_states),
    )
    expected = np.exp(ema_states[-1].apply_fn({"params": average}, INPUTS))
    assert_allclose(predict(ema_states[-1]), expected, rtol=1e-5)


def test_apply_gradients_updates_ema_and_skips_frozen_parameters(ema_states):
    state = ema_states[-1]
    new_state = state.apply_gradients(grads=jax.tree.map(jnp.ones_like, state.params))
    assert not new_state.params["Dense_1"]["bias"].any()
    assert new_state.average["Dense_0"]["bias"] != state.average["Dense_0"]["bias"]


def test_ema_rejects_decay_of_one():
    with pytest.raises(rf.ConfigError, match="ema"):
        make_state(ema=1)


def test_schedule_free_optimizer_predicts_with_eval_params():
    state = make_state(optimizer=optax.contrib.schedule_free_adamw(0.1))
    for _ in range(4):
        state, _ = train_step(state, make_data())
    eval_params = optax.contrib.schedule_free_eval_params(state.opt_state, state.params)
    expected = np.exp(state.apply_fn({"params": eval_params}, INPUTS))
    assert_allclose(rf.predict(state, LOSS, INPUTS), expected, rtol=1e-5)
    swapped_state = state.replace(params=eval_params)
    assert_allclose(rf.predict(swapped_state, LOSS, INPUTS), expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("step_count", [0, 3])
@pytest.mark.parametrize("model", ["noisy linen", "noisy nnx"])
def test_replace_predicts_from_pretrained_values(model, step_count):
    pretrained, _ = train_step(make_state(model, seed=1), make_data(seed=1))
    state = make_state(model, ema=0.99)
    for _ in range(step_count):
        state, _ = train_step(state, make_data())
    expected = rf.predict(pretrained, LOSS, INPUTS)
    values = {"params": pretrained.params, "variables": pretrained.variables}
    for changes in ({}, {"opt_state": state.opt_state}, {"step": jnp.array(100)}):
        actual = rf.predict(state.replace(**values, **changes), LOSS, INPUTS)
        assert_allclose(actual, expected, rtol=1e-6)


def test_replace_detects_parameters_that_were_modified_in_place():
    state = make_state(ema=0.99)
    params = state.params
    params["Dense_0"]["bias"] = np.full(1, 7, "float32")
    assert state.replace(params=params).average["Dense_0"]["bias"] == 7


def test_replace_restarts_untrained_schedule_free_optimizer():
    optimizer = optax.contrib.schedule_free_sgd(0.1)
    expected = make_state(optimizer=optimizer, seed=1)
    actual = make_state(optimizer=optimizer).replace(params=expected.params)
    assert_trees_close((actual.opt_state, actual.average), (expected.opt_state, expected.params))


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_replace_with_next_step_updates_ema(transform):
    @transform
    def add_one(state):
        params = jax.tree.map(lambda x: x + 1, state.params)
        return state.replace(step=state.step + 1, params=params, opt_state=state.opt_state)

    state = add_one(add_one(add_one(make_state(ema=0.9))))
    expected = np.average([1, 2, 3], weights=[0.81, 0.9, 1])
    assert_allclose(state.average["Dense_0"]["bias"], expected, rtol=1e-6)


def test_copies_and_templates_keep_ema(ema_states):
    state = ema_states[-1]
    for copied in (
        jax.device_put(state),
        jax.tree.map(np.asarray, state),
        state.replace(params=state.params, average=state.average),
        state.replace(params=jax.tree.map(lambda x: x.sharding, state.params)),
        state.replace(params=None),
    ):
        assert_trees_close(copied.average, state.average)


def test_replace_starts_and_stops_ema(ema_states):
    state = ema_states[-1].replace(ema=None)
    assert state.average is None
    assert_trees_close(state.replace(ema=0.9).average["Dense_0"], state.params["Dense_0"])


def test_state_dict_without_average_statistics_is_restored():
    state = rf.create_state(nn.Dense(1), optax.adam(0.1), np.ones((1, 2)), ema=0.9)
    trained = state.apply_gradients(grads=state.params)
    state_dict = serialization.to_state_dict(trained)
    for stored in (state_dict, {k: v for k, v in state_dict.items() if k != "average_statistics"}):
        chex.assert_trees_all_equal(serialization.from_state_dict(state, stored), trained)
