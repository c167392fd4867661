"""Losses that a Linen or NNX model sows."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx
from numpy.testing import assert_allclose

import ratioflax as rf
from support.toy_models import LOSS, assert_trees_close, make_data, make_state


class SowingLinen(nn.Module):
    loss_shape: str = "scalar"

    @nn.compact
    def __call__(self, x):
        outputs = nn.Dense(1)(x)
        penalties = 2 * outputs[:, 0] ** 2
        losses = {
            "scalar": penalties.mean(),
            "per_example": penalties,
            "per_layer": jnp.full(64, penalties.mean() / 64),  # as long as the batch axis
            "pairwise": jnp.outer(penalties, penalties),
        }
        self.sow("losses", "penalty", losses[self.loss_shape])
        return outputs


class SowingNNX(nnx.Module):
    def __init__(self):
        self.layer = nnx.Linear(3, 1, rngs=nnx.Rngs(0))

    def __call__(self, x):
        outputs = self.layer(x)
        self.sow(rf.AuxiliaryLoss, "penalty", 2 * jnp.mean(outputs**2))
        return outputs


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [SowingLinen(), SowingLinen("per_example"), SowingLinen("per_layer"), SowingNNX()]
)
def test_sown_loss_is_added_to_objective(model):
    state, batch = make_state(model), make_data()

    def compute_loss(params):
        layer = next(iter(params.values()))
        outputs = (batch["inputs"] @ layer["kernel"] + layer["bias"])[:, 0]
        penalty = 2 * jnp.mean(outputs**2)
        return LOSS(outputs, batch["targets"], reduction="mean") + penalty, penalty

    (loss, penalty), grads = jax.value_and_grad(compute_loss, has_aux=True)(state.params)
    expected_params = jax.tree.map(lambda p, g: p - 0.1 * g, state.params, grads)
    new_state, metrics = rf.make_train_step(LOSS)(state, batch)
    assert_trees_close(new_state.params, expected_params, 1e-5)
    assert_allclose([metrics["loss"], metrics["loss/auxiliary"]], [loss, penalty], rtol=1e-5)
    assert new_state.variables == {}


def test_sown_loss_is_rejected_if_apply_fn_drops_mutable():
    state = make_state(SowingLinen())
    wrapped = state.replace(apply_fn=lambda variables, x, **options: state.apply_fn(variables, x))
    with pytest.raises(rf.ConfigError, match=r"SowingLinen sows a loss.*`mutable`"):
        rf.evaluate(wrapped, LOSS, make_data())


def test_auxiliary_term_replaces_sown_losses():
    state = make_state(SowingLinen())
    objective = rf.Objective(y=LOSS, auxiliary=rf.Term(lambda context: context.auxiliary, 0.5))
    halved = rf.evaluate(state, objective, make_data())
    default = rf.evaluate(state, LOSS, make_data())
    assert halved["loss"] == pytest.approx(default["loss"] - default["loss/auxiliary"] / 2)


def test_sown_loss_of_ambiguous_shape_is_rejected():
    with pytest.raises(rf.ShapeError, match="Sow a scalar"):
        rf.evaluate(make_state(SowingLinen("pairwise")), LOSS, make_data())
