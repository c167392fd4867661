"""`make_train_step` on one device."""

from typing import Any

import brainunit as u
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax.training import train_state
from numpy.testing import assert_allclose

import ratioflax as rf
from support.toy_models import ADAM, LOSS, SGD, assert_trees_close, make_data, make_state

train_step = rf.make_train_step(LOSS)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["linen", "nnx"])
def test_train_step_matches_reference_sgd_update(model):
    state, batch = make_state(model), make_data()

    def compute_reference_loss(params):
        outputs = state.apply_fn({"params": params}, batch["inputs"])[:, 0]
        return optax.huber_loss(outputs, np.log(batch["targets"]), delta=np.log(3)).mean()

    expected_loss, grads = jax.value_and_grad(compute_reference_loss)(state.params)
    expected_params = jax.tree.map(lambda param, grad: param - 0.1 * grad, state.params, grads)
    new_state, metrics = train_step(state, batch)
    assert_trees_close(new_state.params, expected_params, 1e-5)
    assert_allclose(metrics["loss"], expected_loss, rtol=1e-5)
    assert (new_state.step, metrics["skipped"], state.step) == (1, 0, 0)
    predictions = LOSS.predict(new_state.model(batch["inputs"]))
    assert_allclose(predictions, rf.predict(new_state, LOSS, batch["inputs"]), 1e-5)


@pytest.mark.parametrize("has_collection_key", [False, True])
def test_train_step_accepts_flax_state(has_collection_key):
    state = make_state()
    params = {"params": state.params} if has_collection_key else state.params
    flax_state = train_state.TrainState.create(apply_fn=state.apply_fn, params=params, tx=SGD)
    actual, _ = train_step(flax_state, make_data())
    expected, _ = train_step(state, make_data())
    assert_trees_close(actual.params, expected.params, 1e-6)


def test_train_step_accepts_flax_state_with_batch_norm_and_dropout():
    class FlaxState(train_state.TrainState):
        batch_stats: Any
        key: jax.Array

    state = make_state("noisy linen")
    key = jax.random.wrap_key_data(state.key)
    flax_state = FlaxState.create(
        apply_fn=state.apply_fn, params=state.params, tx=SGD, key=key, **state.variables
    )
    actual, _ = train_step(flax_state, make_data())
    expected, _ = train_step(state, make_data())
    assert_trees_close(actual.params, expected.params, 1e-6)
    assert_trees_close(actual.batch_stats, expected.variables, 1e-6)


def test_train_step_checks_domain_until_first_call_succeeds():
    step = rf.make_train_step("huber_log")
    for _ in range(2):
        with pytest.raises(rf.DomainError, match='link="exp"'):
            step(make_state(), make_data())


def test_train_step_raises_domain_error_of_previous_batch():
    step, invalid_batch = rf.make_train_step(LOSS), make_data()
    invalid_batch["targets"][7] = 0
    state, _ = step(make_state(), make_data())
    state, metrics = step(state, invalid_batch)
    assert metrics["skipped"] == 1
    with pytest.raises(rf.DomainError, match=r"earlier batch.*index \(7, 0\)"):
        step(state, make_data())


@pytest.mark.parametrize("model", ["noisy linen", "noisy nnx"])
def test_finite_guard_skips_nonfinite_loss(model):
    state, _ = train_step(make_state(model, ADAM), make_data())
    nonfinite_batch = make_data()
    nonfinite_batch["inputs"][3, 1] = np.inf
    new_state, metrics = train_step(state, nonfinite_batch)
    assert_trees_close(new_state, state)
    assert metrics["skipped"] == 1
    assert np.isnan(metrics["loss"])


def test_finite_guard_skips_nonfinite_update_of_finite_gradient():
    # XLA's GPU compiler fails on a matrix product that is scaled by a constant infinity.
    state = make_state(optimizer=optax.inject_hyperparams(optax.sgd)(np.inf))
    new_state, metrics = train_step(state, make_data())
    assert_trees_close(new_state, state)
    assert metrics["skipped"] == 1


@pytest.mark.parametrize("model", ["noisy linen", "noisy nnx"])
def test_dropout_depends_on_step_and_is_disabled_in_evaluation(model):
    state, batch = make_state(model), make_data()
    next_state = state.replace(step=state.step + 1)
    loss = train_step(state, batch)[1]["loss"]
    assert loss == train_step(state, batch)[1]["loss"]
    assert loss != train_step(next_state, batch)[1]["loss"]
    assert rf.evaluate(state, LOSS, batch) == rf.evaluate(next_state, LOSS, batch)


class TwoInputModel(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        dtypes = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
        return nn.Dense(2, **dtypes)(inputs["x"]) + nn.Embed(4, 2, **dtypes)(inputs["ids"])


@pytest.mark.slow
@pytest.mark.parametrize("microbatches", [1, 3])
def test_train_step_supports_pytree_inputs_multiple_targets_and_bfloat16(microbatches):
    data = make_data()
    inputs = {"x": data["inputs"], "ids": np.arange(64) % 4}
    batch = {"inputs": inputs, "targets": data["targets"][:, None] * [1, 2]}
    state = rf.create_state(TwoInputModel(), optax.adam(0.05), inputs)
    step, losses = rf.make_train_step(LOSS, microbatches=microbatches), []
    for _ in range(60):
        state, metrics = step(state, batch)
        losses.append(metrics["loss"])
    assert losses[-1].dtype == np.float32
    assert losses[-1] < losses[0] / 10
    assert {leaf.dtype for leaf in jax.tree.leaves(state.params)} == {jnp.dtype("bfloat16")}


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lbfgs(),
        optax.polyak_sgd(),
        optax.chain(ADAM, optax.contrib.reduce_on_plateau(accumulation_size=50)),
    ],
    ids=["lbfgs", "polyak_sgd", "reduce_on_plateau"],
)
def test_train_step_passes_loss_value_to_optimizer(optimizer):
    state, first_metrics = train_step(make_state(optimizer=optimizer), make_data())
    for _ in range(30):
        state, last_metrics = train_step(state, make_data())
    assert state.step == 31
    assert last_metrics["loss"] < first_metrics["loss"] / 5


def test_train_step_evaluates_loss_schedule_at_state_step():
    scheduled_loss = rf.get_loss(LOSS, alpha=optax.linear_schedule(3, 1.5, 10))
    state = make_state().replace(step=jnp.int32(10))
    expected = rf.make_train_step(rf.get_loss(LOSS, alpha=1.5))(state, make_data())
    assert_trees_close(rf.make_train_step(scheduled_loss)(state, make_data()), expected, 1e-6)


@pytest.mark.parametrize("target_unit", [u.mV, u.volt], ids=str)
def test_train_step_is_invariant_to_target_unit(target_unit):
    loss = rf.get_loss("huber", link="exp", output_scale=1 * u.mV, delta=1e-3 * u.volt)
    expected = rf.make_train_step(rf.get_loss("huber", link="exp"))(make_state(), make_data())
    batch = make_data() | {"targets": (make_data()["targets"] * u.mV).to(target_unit)}
    actual = rf.make_train_step(loss)(make_state(), batch)
    assert_trees_close(actual, expected, 1e-5)
    assert rf.predict(actual[0], None, batch["inputs"]).unit == u.mV


def test_train_step_deletes_donated_state():
    state = make_state()
    rf.make_train_step(LOSS, donate=True)(state, make_data())
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state.params))


def test_train_step_supports_grad_and_vmap():
    state, batch = make_state(), make_data()

    def compute_updated_bias(alpha):
        step = rf.make_train_step(rf.get_loss(LOSS, alpha=alpha))
        return step(state, batch)[0].params["Dense_1"]["bias"][0]

    lower, upper = jax.vmap(compute_updated_bias)(jnp.array([1.49, 1.51]))
    assert_allclose(jax.grad(compute_updated_bias)(1.5), (upper - lower) / 0.02, rtol=0.02)


@pytest.mark.slow
def test_step_raises_after_ten_consecutive_skips():
    finite = {"inputs": np.ones((4, 2), "f"), "targets": np.ones(4, "f")}
    nonfinite = finite | {"inputs": np.full((4, 2), np.nan, "f")}
    state = rf.create_state(nn.Dense(1), optax.sgd(0.1), finite["inputs"])
    step = rf.make_train_step("huber")
    for batch in ([nonfinite] * 9 + [finite]) * 3:
        state, _ = step(state, batch)
    batches = iter([nonfinite] * 12)
    with pytest.raises(rf.TrainingError, match=r"10 consecutive .* the inputs contain NaN"):
        [step(state, batch) for batch in batches]
    assert len(list(batches)) <= 2
