"""The Linen and NNX adapters: modes, sown collections and buffer donation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from flax.training import train_state
from numpy.testing import assert_allclose

import ratioflax as rf
from support.toy_models import LOSS, NNXMLP, SGD, assert_trees_close, make_data, make_state


class AttributeModeDropout(nn.Module):
    train: bool = True

    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.5, deterministic=not self.train)(x)


class ArgumentModeDropout(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        return nn.Dropout(0.5, deterministic=not train)(x)


@pytest.mark.parametrize(
    "apply_fn",
    [AttributeModeDropout().apply, jax.jit(ArgumentModeDropout().apply, static_argnames="train")],
    ids=["attribute", "jitted_argument"],
)
def test_linen_adapter_disables_dropout_in_predict(apply_fn):
    x = make_data()["inputs"]
    state = train_state.TrainState.create(apply_fn=apply_fn, params={}, tx=SGD)
    assert_allclose(rf.predict(state, LOSS, x), np.exp(x), 1e-5)


def test_linen_adapter_excludes_sown_values_from_state():
    class Sowing(nn.Module):
        @nn.compact
        def __call__(self, x):
            self.sow("losses", "penalty", jnp.sum(x**2))
            return nn.Dense(1)(x)

    state, metrics = rf.make_train_step(LOSS)(make_state(Sowing()), make_data())
    assert (state.variables, metrics["skipped"]) == ({}, 0)


def test_nnx_user_model_survives_donation():
    model, batch = NNXMLP(rngs=nnx.Rngs(0)), make_data()
    expected = np.array(model(batch["inputs"]))
    rf.make_train_step(LOSS, donate=True)(rf.create_state(model, SGD), batch)
    assert_trees_close(model(batch["inputs"]), expected)
