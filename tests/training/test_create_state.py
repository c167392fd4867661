"""The `call` and `frozen` options of `create_state`, and the detection of a model's mode."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from numpy.testing import assert_allclose

import ratioflax as rf
from support.toy_models import LOSS, NoisyLinen, NoisyNNX, assert_trees_close, make_data, make_state

train_step = rf.make_train_step(LOSS)


class KwargsModeLinen(nn.Module):
    is_noisy_by_default: bool = True

    @nn.compact
    def __call__(self, x, **options):
        is_noisy = options.get("noisy", self.is_noisy_by_default)
        return nn.Dropout(0.5)(nn.Dense(1)(x), not is_noisy)


class CustomModeNNX(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, x, noisy=True):
        return self.dropout(self.linear(x), deterministic=not noisy)


@pytest.mark.slow
@pytest.mark.parametrize("model", [KwargsModeLinen(), CustomModeNNX()], ids=["linen", "nnx"])
def test_unknown_mode_argument_requires_call(model):
    data = make_data()
    x = data["inputs"]
    with pytest.raises(rf.ConfigError, match=r"Dropout.*training mode.*call="):
        rf.predict(make_state(model), LOSS, x)
    state = make_state(model, call=lambda model, inputs, train: model(inputs, noisy=train))
    assert_allclose(rf.predict(state, LOSS, x), np.exp(state.model(x, noisy=False)), 1e-5)
    training_loss = train_step(state, data)[1]["loss"]
    assert training_loss != pytest.approx(rf.evaluate(state, LOSS, data)["loss"])


def test_dropout_disabled_in_training_requires_call():
    state = make_state(KwargsModeLinen(is_noisy_by_default=False))
    with pytest.raises(rf.ConfigError, match=r"switched off.*call="):
        rf.make_train_step(LOSS)(state, make_data())


def test_mode_argument_named_inference_is_detected():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, inference=False):
            return nn.Dropout(0.5, deterministic=inference)(x)

    x = make_data()["inputs"]
    assert_allclose(rf.predict(make_state(Model()), LOSS, x), np.exp(x), 1e-5)


class FineTunedLinen(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(1, name="head")(NoisyLinen(0, name="backbone")(x, train))


class FineTunedNNX(nnx.Module):
    def __init__(self):
        self.backbone = NoisyNNX(0, rngs=nnx.Rngs(0))
        self.head = nnx.Linear(1, 1, rngs=nnx.Rngs(1))

    def __call__(self, x):
        return self.head(self.backbone(x))


@pytest.mark.slow
@pytest.mark.parametrize("model", [FineTunedLinen(), FineTunedNNX()], ids=["linen", "nnx"])
@pytest.mark.parametrize(
    "patterns", [["backbone/*"], ["*/scale", "backbone/*/bias", "b*kernel"]], ids=" ".join
)
def test_frozen_parameters_and_statistics_are_not_updated(model, patterns):
    state = make_state(model, optax.adamw(0.1, weight_decay=0.5), frozen=patterns)
    new_state, metrics = train_step(state, make_data())
    assert_trees_close(new_state.params["backbone"], state.params["backbone"])
    assert_trees_close(new_state.variables, state.variables)
    assert new_state.params["head"]["bias"] != state.params["head"]["bias"]
    assert len(jax.tree.leaves(new_state.opt_state)) == 5  # a count, and two moments of the head
    # BatchNorm used its running statistics, as it does in evaluation.
    assert metrics["loss"] == pytest.approx(rf.evaluate(state, LOSS, make_data())["loss"], rel=1e-5)


def test_frozen_applies_to_any_variable_collection():
    class CallCounter(nn.Module):
        @nn.compact
        def __call__(self, x):
            for name in ("constant", "mutable"):
                self.variable("counts", name, jnp.zeros, ()).value += 1
            return nn.Dense(1)(x)

    state, _ = train_step(make_state(CallCounter(), frozen="constant"), make_data())
    assert state.variables == {"counts": {"constant": 1, "mutable": 2}}


@pytest.mark.parametrize(
    ("frozen", "message"),
    [(["backbone"], r"'backbone'.*matches nothing.*backbone/out/kernel"), ("*", "every parameter")],
    ids=["no parameter", "every parameter"],
)
def test_frozen_rejects_pattern_matching_none_or_all(frozen, message):
    with pytest.raises(rf.ConfigError, match=message):
        make_state(FineTunedNNX(), frozen=frozen)


def test_batch_norm_in_eval_mode_must_be_frozen():
    model = FineTunedNNX()
    model.eval()
    with pytest.raises(rf.ConfigError, match=r"frozen=\['backbone/norm/\*'\].*model\.train\(\)"):
        make_state(model)
    # The model that a state returns can be trained again, with its statistics.
    returned_model = make_state(model, frozen="backbone/*").model
    state, _ = train_step(make_state(returned_model), make_data())
    assert jax.tree.leaves(state.variables)[0].any()
