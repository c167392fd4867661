"""Exporting models with units, sown losses, and inputs in containers of their own."""

from typing import NamedTuple

import brainunit as u
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx, struct
from numpy.testing import assert_allclose

import ratioflax as rf
from support.toy_models import LOSS, SGD, make_data, make_state

OBJECTIVE = rf.Objective(v="relative_l2_squared")


class Membrane(nnx.Module):
    def __init__(self):
        self.tau = nnx.Param(jnp.array(5.0) * u.ms)

    def __call__(self, inputs):
        decay = u.math.exp(-inputs["t"] / self.tau.get_value())
        return {"v": inputs["v0"][:, None] * decay, "tau": self.tau.get_value()}


@pytest.fixture(scope="module")
def inputs():
    return {"t": np.tile(np.arange(20.0), (8, 1)) * u.ms, "v0": np.arange(1.0, 9) * u.mV}


@pytest.fixture(scope="module")
def trained_state(inputs):
    """A `Membrane` that is fitted to voltages with a time constant of 10 ms."""
    voltages = (inputs["v0"][:, None] * u.math.exp(-inputs["t"] / (10 * u.ms))).to(u.volt)
    state = rf.create_state(Membrane(), optax.adam(0.2))
    return rf.fit(state, OBJECTIVE, {"inputs": inputs, "targets": voltages}, steps=200)[0]


@pytest.mark.slow
def test_fit_recovers_parameter_with_unit(trained_state):
    assert trained_state.params["tau"].to_decimal(u.ms) == pytest.approx(10, rel=1e-3)


def test_export_serializes_unitless_function_of_any_batch_size(trained_state, inputs):
    state = rf.record_heads(trained_state, OBJECTIVE, {"inputs": inputs, "scale": np.ones(8)})
    serialized = rf.export(state, None, inputs, scale=np.ones(8)).serialize()
    exported = jax.export.deserialize(serialized)
    new_inputs = {"t": np.full((3, 20), 10, "float32"), "v0": np.ones(3, "float32")}
    predictions = exported.call(new_inputs, np.full(3, 2, "float32"))
    assert exported.platforms == ("cpu", "cuda", "tpu")
    assert list(predictions) == ["v"]
    assert_allclose(predictions["v"], np.full((3, 20), 2 / np.e), rtol=1e-3)


class SowingLinen(linen.Module):
    @linen.compact
    def __call__(self, x):
        self.sow("losses", "penalty", jnp.sum(x**2, 1))
        return linen.Dense(1)(x)


class SowingNNX(nnx.Linear):
    def __call__(self, x):
        self.sow(rf.AuxiliaryLoss, "penalty", jnp.sum(x**2, 1))
        return super().__call__(x)


class SowingLayer(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        self.sow("losses", "penalty", jnp.mean(x**2))
        return linen.Dense(3)(x), None


class ScannedLinen(linen.Module):
    @linen.compact
    def __call__(self, x):
        axes = {"params": 0, "losses": 0}
        layers = linen.scan(SowingLayer, variable_axes=axes, split_rngs={"params": True}, length=2)
        return linen.Dense(1)(layers()(x, None)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [SowingLinen(), SowingNNX(3, 1, rngs=nnx.Rngs(0)), ScannedLinen()],
    ids=["linen", "nnx", "scan"],
)
def test_export_supports_sown_losses(model):
    state, x = make_state(model), make_data(5)["inputs"]
    exported = jax.export.deserialize(rf.export(state, LOSS, x[:1]).serialize())
    assert_allclose(exported.call(x), rf.predict(state, LOSS, x), rtol=1e-5)


class TupleInputs(NamedTuple):  # the fields aren't in a dict's sorted order
    width: object
    height: object


@struct.dataclass
class DataclassInputs:
    width: object
    height: object


@pytest.mark.slow
@pytest.mark.parametrize("container", [TupleInputs, DataclassInputs])
def test_export_serializes_custom_containers_as_dicts(container):
    class Difference(linen.Module):
        @linen.compact
        def __call__(self, inputs):
            return linen.Dense(1)(inputs[0].width - 2 * inputs[0].height)

    fields = {"width": make_data(5)["inputs"], "height": make_data(5, seed=1)["inputs"]}
    inputs = (container(**fields),)
    state = rf.create_state(Difference(), SGD, inputs)
    exported, expected = rf.export(state, LOSS, inputs), np.exp(state.model(inputs))
    assert_allclose(exported.call(inputs), expected, rtol=1e-5)
    deserialized = jax.export.deserialize(exported.serialize())
    assert_allclose(deserialized.call((fields,)), expected, rtol=1e-5)


def test_export_rejects_over_two_gibibytes_before_gathering(monkeypatch):
    state = make_state().replace(params={"kernel": np.broadcast_to(np.float32(0), (2**15, 2**14))})
    monkeypatch.delattr("ratioflax.training.inference.export._gather_to_host")
    with pytest.raises(rf.ConfigError, match=r"2.00 GiB.*load_params"):
        rf.export(state, LOSS, make_data(1)["inputs"])
