"""The BatchNorm statistics that belong to an average of the parameters."""

import jax
import numpy as np
import optax
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose

import ratioflax as rf
from support.toy_models import LOSS, SGD, assert_trees_close, make_cpu_mesh, make_data, make_state

pytestmark = pytest.mark.filterwarnings("ignore::ratioflax.TrainingWarning")  # the runs are short
DATA = make_data(16)
STEP_COUNT, DECAY = 8, 0.9


class LinenNormalized(linen.Module):
    norm_class: type = linen.BatchNorm

    @linen.compact
    def __call__(self, x, train):
        x = linen.Dense(4, name="hidden")(x)
        x = self.norm_class(use_running_average=not train, name="norm")(x)
        return linen.Dense(1, name="out")(linen.tanh(x))


class NNXNormalized(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.hidden, self.out = nnx.Linear(3, 4, rngs=rngs), nnx.Linear(4, 1, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)

    def __call__(self, x):
        return self.out(nnx.tanh(self.norm(self.hidden(x))))


MODELS = {
    "linen": LinenNormalized(),
    "linen jit": LinenNormalized(linen.jit(linen.BatchNorm)),
    "linen remat": LinenNormalized(linen.remat(linen.BatchNorm)),
    "nnx": NNXNormalized(),
}


def train_steps(state, batch=DATA, **options):
    train_step = rf.make_train_step(LOSS, **options)
    for _ in range(STEP_COUNT):
        state, _ = train_step(state, batch)
    return state


def compute_hidden(params, inputs):
    return inputs @ np.asarray(params["hidden"]["kernel"]) + np.asarray(params["hidden"]["bias"])


def assert_statistics_match_average(state, inputs=DATA["inputs"]):
    """On a constant batch the mean is exact, since it is linear in the parameters."""
    hidden, actual = compute_hidden(state.average, inputs), state.average_statistics["norm"]
    assert_allclose(actual["mean"], hidden.mean(0), atol=1e-5)
    assert_allclose(actual["var"], hidden.var(0), rtol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("optimizer", "ema"),
    [(SGD, DECAY), (optax.contrib.schedule_free_sgd(0.1), None), (optax.MultiSteps(SGD, 2), DECAY)],
    ids=["ema", "schedule-free", "MultiSteps"],
)
def test_statistics_match_averaged_parameters(model, optimizer, ema):
    assert_statistics_match_average(train_steps(make_state(MODELS[model], optimizer, ema=ema)))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["linen", "nnx"])
def test_inference_uses_statistics_of_average(model, tmp_path):
    initial, inputs = make_state(MODELS[model], ema=DECAY), DATA["inputs"]
    state, _ = rf.fit(initial, LOSS, DATA, batch_size=16, steps=8, checkpoint_dir=tmp_path)
    assert_statistics_match_average(state)
    params, norm = state.average, state.average_statistics["norm"]
    normalized = (compute_hidden(params, inputs) - norm["mean"]) / np.sqrt(norm["var"] + 1e-5)
    activations = np.tanh(normalized * params["norm"]["scale"] + params["norm"]["bias"])
    expected = np.exp(activations @ params["out"]["kernel"] + params["out"]["bias"])
    for actual in (
        rf.predict(state, LOSS, inputs),
        np.exp(state.model(inputs) if model == "nnx" else state.model(inputs, train=False)),
        rf.export(state, LOSS, inputs).call(inputs),
        rf.predict(rf.restore(tmp_path, initial)[0], LOSS, inputs),
        rf.predict(rf.load_params(tmp_path, make_state(MODELS[model])), LOSS, inputs),
    ):
        assert_allclose(actual, expected, rtol=1e-5)
    mape = np.mean(abs(expected[:, 0] / DATA["targets"] - 1))
    assert rf.evaluate(state, LOSS, DATA)["mape"] == pytest.approx(mape, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["linen", "nnx"])
@pytest.mark.parametrize("option", ["microbatches", "mesh"])
def test_statistics_exclude_masked_examples(model, option):
    # Each example occurs twice in a row, so both microbatches have the batch's statistics.
    batch = {key: np.repeat(values, 2, 0) for key, values in DATA.items()}
    batch["where"] = np.arange(32) < 20
    batch["inputs"][20:] = np.nan
    options = {"microbatches": 2}
    if option == "mesh":
        options = {"mesh": make_cpu_mesh(4), "shard_parameters": True}
    state = train_steps(make_state(MODELS[model], ema=DECAY), batch, **options)
    assert_statistics_match_average(state, DATA["inputs"][:10])


@pytest.mark.slow
def test_statistics_are_averaged_over_mapped_devices():
    train_step = jax.pmap(rf.make_train_step(LOSS, axis_name="devices"), "devices")
    state = jax.tree.map(lambda x: np.stack([x, x]), make_state(MODELS["linen"], ema=DECAY))
    for _ in range(STEP_COUNT):
        state, _ = train_step(state, jax.tree.map(lambda x: x.reshape(2, 8, *x.shape[1:]), DATA))
    state = jax.tree.map(lambda x: np.asarray(x)[1], state)
    expected = compute_hidden(state.average, DATA["inputs"]).mean(0)
    assert_allclose(state.average_statistics["norm"]["mean"], expected, atol=1e-5)


@pytest.mark.slow
def test_average_changes_neither_training_nor_frozen_statistics():
    class TwoNorms(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            x = linen.BatchNorm(use_running_average=not train, name="fixed")(x)
            return LinenNormalized(name="body")(x, train)

    plain, averaged = (
        train_steps(make_state(TwoNorms(), frozen="fixed/*", ema=ema)) for ema in (None, DECAY)
    )
    assert_trees_close((averaged.params, averaged.variables), (plain.params, plain.variables), 1e-5)
    assert jax.tree.leaves(averaged.average_statistics["fixed"]) == []
    statistics = averaged.model.variables["batch_stats"]
    assert_allclose(statistics["fixed"]["var"], 1, rtol=0)
    expected = compute_hidden(averaged.average["body"], DATA["inputs"]).mean(0)
    assert_allclose(statistics["body"]["norm"]["mean"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("linen", {"ema": DECAY}),
        ("noisy nnx", {}),
        ("noisy nnx", {"ema": DECAY, "frozen": "norm/*"}),
    ],
)
def test_state_has_no_unneeded_statistics(model, options):
    assert make_state(model, **options).average_statistics is None


def test_apply_gradients_averages_statistics_without_batch():
    state = make_state(MODELS["nnx"], ema=0.5)
    for value in (3, 6):
        variables = jax.tree.map(lambda x, value=value: 0 * x + value, state.variables)
        state = state.apply_gradients(grads=state.params, variables=variables)
    assert_allclose(state.average_statistics["norm"]["mean"], (3 + 2 * 6) / 3, rtol=1e-6)
    assert_allclose(state.variables["batch_stats"]["norm"]["mean"], 6)


class DeepMLP(linen.Module):
    momentum: float = 0.99

    @linen.compact
    def __call__(self, x, train):
        for _ in range(2):
            norm = linen.BatchNorm(use_running_average=not train, momentum=self.momentum)
            x = linen.relu(norm(linen.Dense(32)(x)))
        return linen.Dense(1)(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "ema"),
    [(optax.adamw(0.01), 0.999), (optax.contrib.schedule_free_adamw(0.01), None)],
    ids=["ema", "schedule-free"],
)
def test_held_out_error_matches_recomputed_statistics(optimizer, ema):
    data, held_out = make_data(4096), make_data(1024, seed=1)
    state = make_state(DeepMLP(), optimizer, ema=ema)
    state, _ = rf.fit(state, LOSS, data, batch_size=128, steps=3000, report_every=3000)
    variables = {"params": state.average, **state.variables}
    _, recomputed = DeepMLP(0.0).apply(variables, data["inputs"], True, mutable="batch_stats")
    outputs = DeepMLP().apply(variables | recomputed, held_out["inputs"], False)
    expected = np.mean(abs(np.exp(outputs[:, 0]) / held_out["targets"] - 1))
    assert rf.evaluate(state, LOSS, held_out)["mape"] < 1.02 * expected
