"""Training with per-example scales and references, and with several quantiles."""

import jax
import numpy as np
import pytest
from flax import linen as nn

import ratioflax as rf
from support.toy_models import LOSS, SGD, assert_trees_close, make_cpu_mesh, make_data, make_state

pytestmark = pytest.mark.slow


class VectorModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(6)(x)


@pytest.fixture(scope="module", params=["relative_h1", "mase"])
def per_sample_case(request):
    """A per-sample loss, a state, a batch, and the expected parameters after one step."""
    rng, model = np.random.default_rng(0), VectorModel()
    loss, state, x = rf.get_loss(request.param), make_state(model), make_data(61)["inputs"]
    arrays = {"where": rng.random((61, 6)) < 0.8, "scale": rng.uniform(1, 9, 61)}
    arrays |= {"weights": rng.random((61, 1)), "targets": rng.normal(size=(61, 6))}
    if request.param == "mase":
        arrays["reference"] = rng.uniform(1, 2, 61)

    def compute_loss(params):
        return loss(model.apply({"params": params}, x), **arrays, reduction="mean")

    grads = jax.grad(compute_loss)(state.params)
    expected_params = jax.tree.map(lambda p, g: p - 0.1 * g, state.params, grads)
    return loss, state, {"inputs": x, **arrays}, expected_params


@pytest.mark.parametrize("options", [{}, {"microbatches": 3}, {"mesh": make_cpu_mesh()}])
def test_per_sample_loss_with_scale_is_independent_of_batch_partition(per_sample_case, options):
    loss, state, batch, expected_params = per_sample_case
    new_state, _ = rf.make_train_step(loss, **options)(state, batch)
    assert_trees_close(new_state.params, expected_params, 1e-5)


@pytest.mark.parametrize("scaled_split", ["data", "validation"])
@pytest.mark.parametrize("wrap_batch", [dict, lambda batch: [batch]], ids=["arrays", "iterable"])
def test_fit_rejects_scale_in_only_one_split(wrap_batch, scaled_split):
    splits = {"data": make_data(), "validation": make_data()}
    splits[scaled_split]["scale"] = np.full(64, 2.0)
    data, validation = map(wrap_batch, splits.values())
    with pytest.raises(rf.ConfigError, match="Pass `scale` to both or to neither"):
        rf.fit(make_state(), LOSS, data, validation=validation)


def test_fit_shuffles_scale_with_its_examples():
    data, exposure = make_data(256), np.random.default_rng(1).uniform(1, 1000, 256)
    data |= {"targets": exposure * np.exp(data["inputs"][:, 0]), "scale": exposure}
    state, _ = rf.fit(make_state(nn.Dense(1), SGD), LOSS, data, batch_size=32, epochs=30)
    metrics = rf.evaluate(state, LOSS, data, metrics=["absolute_relative"])
    assert max(metrics["mape"], metrics["absolute_relative"]) < 1e-4
    with pytest.raises(rf.ShapeError, match="`scale`"):
        rf.fit(state, rf.get_loss(LOSS, output_scale=exposure[:, None]), make_data(256))
    with pytest.raises(rf.DomainError, match="scale"):
        rf.predict(state, LOSS, data["inputs"], scale=0 * exposure)


@pytest.mark.filterwarnings("ignore::ratioflax.TrainingWarning")
def test_fit_and_evaluate_match_step_for_quantiles_of_several_horizons():
    model = nn.Sequential([nn.Dense(18), lambda x: x.reshape(-1, 6, 3)])
    data = make_data() | {"targets": np.random.default_rng(0).lognormal(size=(64, 6))}
    loss, state = rf.get_loss("log_quantile", q=[0.1, 0.5, 0.9], link="exp"), make_state(model)
    expected_state, metrics = rf.make_train_step(loss)(state, data)
    assert_trees_close(rf.fit(state, loss, data)[0], expected_state, 1e-5)
    assert rf.evaluate(state, loss, data)["loss"] == pytest.approx(float(metrics["loss"]), rel=1e-5)
