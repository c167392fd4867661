"""What the adapters read from a model's signature and class."""

from typing import TYPE_CHECKING

import pytest
from flax import linen, nnx
from flax.training import train_state

import ratioflax as rf
from support.toy_models import LOSS, SGD, NoisyLinen, make_data, make_state

if TYPE_CHECKING:
    from jax import Array


def make_annotated_state(kind):
    class AnnotatedNNX(nnx.Linear):
        def __call__(self, x: Array, train: bool) -> Array:
            return super().__call__(x)

    class AnnotatedLinen(linen.Module):
        @linen.compact
        def __call__(self, x: Array, train: bool) -> Array:
            return linen.Dense(1)(x)

    def apply_model(variables, x: Array, train: bool) -> Array:
        return linen.Dense(1).apply(variables, x)

    def call_model(model, x: Array, train: bool) -> Array:
        return model(x, train)

    if kind == "apply_fn":
        params = make_state(linen.Dense(1)).params
        return train_state.TrainState.create(apply_fn=apply_model, params=params, tx=SGD)
    model = AnnotatedNNX(3, 1, rngs=nnx.Rngs(0)) if "nnx" in kind else AnnotatedLinen()
    return make_state(model, call=call_model if "call" in kind else None)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nnx", "linen", "nnx call", "linen call", "apply_fn"])
def test_annotation_from_type_checking_is_not_evaluated(kind):
    state, _ = rf.make_train_step(LOSS)(make_annotated_state(kind), make_data())
    assert state.step == 1
    assert rf.predict(state, LOSS, make_data()["inputs"]).shape == (64, 1)


@pytest.mark.parametrize("is_factory", [False, True])
def test_create_state_rejects_equinox_model_by_name(is_factory):
    class Network(type("Module", (), {"__module__": "equinox._module"})):
        def __call__(self, x):
            return x

    with pytest.raises(rf.ConfigError, match="Network is an Equinox module"):
        rf.create_state(Network if is_factory else Network(), SGD)


def test_train_step_rejects_wrapper_that_leaves_dropout_off():
    state = make_state("noisy linen")

    def apply_model(variables, x):
        return NoisyLinen().apply({**variables, **state.variables}, x, train=False)

    wrapped = train_state.TrainState.create(apply_fn=apply_model, params=state.params, tx=SGD)
    with pytest.raises(rf.ConfigError, match=r"switched off.*argument `train`"):
        rf.make_train_step(LOSS)(wrapped, make_data())
