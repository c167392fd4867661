"""States that override `apply_gradients`, and Flax features that a step must not ignore."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen
from flax.training import dynamic_scale, train_state

import ratioflax as rf
from support.toy_models import LOSS, SGD, LinenMLP, assert_trees_close, make_data, make_state

pytestmark = pytest.mark.filterwarnings("ignore::ratioflax.TrainingWarning")  # the runs are short
DATA = make_data(16)


def make_overriding_class(base):
    class AveragingState(base):
        own_average: dict | None = None

        def apply_gradients(self, *, grads, **kwargs):
            jax.tree.map(jnp.add, grads, self.params)  # they have the same structure
            state = super().apply_gradients(grads=grads, **kwargs)
            own_average = state.params
            if self.own_average is not None:
                own_average = optax.incremental_update(state.params, self.own_average, 0.5)
            return state.replace(own_average=own_average)

    return AveragingState


def make_flax_state(state_class, optimizer=SGD, **fields):
    params = make_state().params
    return state_class.create(apply_fn=LinenMLP().apply, params=params, tx=optimizer, **fields)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["flax", "flax lbfgs", "ratioflax"])
def test_fit_and_train_step_run_overridden_apply_gradients(case):
    if case == "ratioflax":
        reference = make_state("noisy linen", ema=0.9, frozen="Dense_0/bias")
        state_class = make_overriding_class(rf.TrainState)
        initial = state_class(**vars(reference), own_average=reference.params)
    else:
        optimizer = optax.lbfgs() if "lbfgs" in case else SGD
        reference = make_flax_state(train_state.TrainState, optimizer)
        state_class = make_overriding_class(train_state.TrainState)
        initial = make_flax_state(state_class, optimizer, own_average=reference.params)
    train_step, state, expected = rf.make_train_step(LOSS), initial, reference.params
    for _ in range(3):
        reference, state = train_step(reference, DATA)[0], train_step(state, DATA)[0]
        expected = jax.tree.map(lambda old, new: (old + new) / 2, expected, reference.params)
    fitted, _ = rf.fit(initial, LOSS, DATA, batch_size=16, steps=3, shuffle=False)
    for actual in (state, fitted):
        assert_trees_close(actual.own_average, expected, 1e-4)
        assert_trees_close(actual.replace(own_average=None), reference, 1e-3)


def test_subclass_replace_restarts_average():
    state = make_overriding_class(rf.TrainState)(**vars(make_state(ema=0.9)))
    params = make_state(seed=1).params
    assert_trees_close(state.replace(params=params).average, params)


def test_train_step_rejects_override_that_changes_structure():
    state = make_flax_state(make_overriding_class(train_state.TrainState))
    with pytest.raises(rf.ConfigError, match="pytree structure"):
        rf.make_train_step(LOSS)(state, DATA)


def test_train_step_rejects_override_with_required_argument():
    class DecayState(train_state.TrainState):
        def apply_gradients(self, *, grads, decay):
            return self

    with pytest.raises(rf.ConfigError, match=r"DecayState.apply_gradients.*decay"):
        rf.make_train_step(LOSS)(make_flax_state(DecayState), DATA)


@pytest.mark.slow
def test_training_rejects_dynamic_scale_unless_none():
    class ScaledState(train_state.TrainState):
        dynamic_scale: object

    state = make_flax_state(ScaledState, dynamic_scale=dynamic_scale.DynamicScale())
    with pytest.raises(rf.ConfigError, match="dynamic_scale"):
        rf.fit(state, LOSS, DATA)
    with pytest.raises(rf.ConfigError, match="dynamic_scale"):
        rf.make_train_step(LOSS)(state, DATA)
    assert rf.predict(state, LOSS, DATA["inputs"]).shape == (16, 1)
    assert rf.make_train_step(LOSS)(state.replace(dynamic_scale=None), DATA)[0].step == 1


@pytest.mark.slow
def test_fp8_collection_is_rejected_in_either_state_class():
    model = linen.Dense(1, dot_general_cls=linen.Fp8DirectDotGeneralOp)
    with pytest.raises(rf.ConfigError, match="_overwrite_with_gradient"):
        make_state(model)
    variables = model.init(jax.random.key(0), DATA["inputs"])
    state = train_state.TrainState.create(apply_fn=model.apply, params=variables, tx=SGD)
    with pytest.raises(rf.ConfigError, match="_overwrite_with_gradient"):
        rf.fit(state, LOSS, DATA)
