import itertools

import brainunit as u
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx
from flax.training import train_state
from numpy.testing import assert_allclose

import ratioflax as rf
from support.compilation import record_compilations
from support.toy_models import (
    ADAM,
    LOSS,
    assert_trees_close,
    make_data,
    make_state,
    split_into_batches,
)


@pytest.fixture(scope="module", params=["linen", "noisy nnx"])
def reference_run(request):
    """A model's name, and its state and batch losses after 2 epochs of `make_train_step`."""
    state, train_step, losses = make_state(request.param), rf.make_train_step(LOSS), []
    for batch in split_into_batches(make_data(70)) * 2:
        state, metrics = train_step(state, batch)
        losses.append(metrics["loss"])
    return request.param, state, np.reshape(losses, (2, 5))


@pytest.mark.slow
@pytest.mark.parametrize(
    "data", [make_data(70), split_into_batches(make_data(70))], ids=["arrays", "iterable"]
)
def test_fit_matches_train_step_in_python_loop(reference_run, data):
    model, expected_state, batch_losses = reference_run
    state, history = rf.fit(make_state(model), LOSS, data, batch_size=16, epochs=2, shuffle=False)
    assert_trees_close(state, expected_state, 1e-4)
    epoch_losses = np.average(batch_losses, axis=1, weights=[16, 16, 16, 16, 6])
    assert_allclose(history["loss"], epoch_losses, rtol=1e-5)
    assert pd.DataFrame(history)["step"].tolist() == [5, 10]


@pytest.mark.slow
def test_fit_converges_and_passes_log_records_to_callback():
    records, validation = [], make_data(seed=1)
    options = {"batch_size": 32, "steps": 250, "report_every": 100, "callback": records.append}
    state, history = rf.fit(
        make_state(optimizer=ADAM), LOSS, make_data(512), validation=validation, **options
    )
    assert history["step"].tolist() == [record["step"] for record in records] == [100, 200, 250]
    assert history["val_mape"][-1] == rf.evaluate(state, LOSS, validation)["mape"] < 0.08


def test_fit_does_not_recompile_for_new_data_or_hyperparameter():
    state, _ = rf.fit(make_state("nnx"), LOSS, make_data(70), batch_size=16, validation=make_data())
    with record_compilations() as compilations:
        loss = rf.get_loss(LOSS, alpha=1.5)
        rf.fit(state, loss, make_data(70, seed=1), batch_size=16, epochs=3, validation=make_data())
    assert not compilations


@pytest.mark.slow
def test_fit_converts_target_units():
    data = make_data() | {"targets": make_data()["targets"] * 1000 * u.mV}
    actual = rf.fit(make_state(), rf.get_loss(LOSS, output_scale=1 * u.volt), data, batch_size=24)
    assert_trees_close(actual, rf.fit(make_state(), LOSS, make_data(), batch_size=24), 1e-4)


def test_fit_accepts_flax_state():
    state = make_state()
    flax_state = train_state.TrainState.create(
        apply_fn=state.apply_fn, params=state.params, tx=state.tx
    )
    actual, _ = rf.fit(flax_state, LOSS, make_data(), batch_size=16)
    expected, _ = rf.fit(state, LOSS, make_data(), batch_size=16)
    assert_trees_close(actual.params, expected.params, 1e-6)


def test_fit_converges_with_complex_parameters():
    class SpectralFilter(nnx.Module):
        def __init__(self):
            self.weights = nnx.Param(jnp.zeros(5, jnp.complex64))

        def __call__(self, x):
            return jnp.fft.irfft(jnp.fft.rfft(x) * self.weights[...])

    x = np.random.default_rng(0).normal(size=(64, 8))
    data = {"inputs": x, "targets": np.roll(x, 1, axis=1)}
    state = rf.create_state(SpectralFilter(), optax.adam(0.05))
    _, history = rf.fit(state, "squared_error", data, steps=300, report_every=100, microbatches=2)
    assert history["loss"][-1] < 1e-6


@pytest.mark.filterwarnings("ignore:The model is no better")
def test_fit_skips_and_counts_nonfinite_step():
    batches, nan_batch = split_into_batches(make_data(320)), make_data(16)
    nan_batch["inputs"][3] = np.nan
    data = [*batches[:13], nan_batch, *batches[13:]]
    with pytest.warns(rf.TrainingWarning, match="1 of 21 steps.*inputs contain NaN"):
        state, history = rf.fit(make_state("noisy nnx", ADAM), LOSS, data)
    expected_state, expected_history = rf.fit(make_state("noisy nnx", ADAM), LOSS, batches)
    assert_trees_close(state, expected_state)
    assert history["skipped"] == [1]
    assert_allclose(history["loss"], expected_history["loss"], rtol=1e-6)


@pytest.mark.parametrize("source", ["iterator with finite prefix", "arrays"])
def test_fit_raises_cause_of_persistent_nonfinite_steps(source):
    data, steps = make_data(16) | {"inputs": np.full((16, 3), np.nan)}, 3
    if source != "arrays":
        data = itertools.chain(split_into_batches(make_data(640)), itertools.repeat(data))
        steps = 1000
    with pytest.raises(rf.TrainingError, match="inputs contain NaN"):
        rf.fit(make_state(), LOSS, data, steps=steps)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("batch_size", 0),
        ("epochs", 1.5),
        ("patience", 1),
        ("shard_parameters", True),
        ("validation", iter([])),
    ],
)
def test_fit_rejects_invalid_option(name, value):
    with pytest.raises(rf.ConfigError, match=name):
        rf.fit(make_state(), LOSS, make_data(), **{name: value})


def test_fit_rejects_swapped_loss_and_data_with_short_message():
    with pytest.raises(rf.ConfigError, match="A loss must be a name") as error:
        rf.fit(make_state(), make_data(), LOSS)
    assert len(str(error.value)) < 200


def test_fit_names_each_array_whose_shape_does_not_align():
    data = make_data() | {"targets": np.ones((64, 6)), "where": np.ones((64, 5))}
    with pytest.raises(rf.ShapeError, match=r"'targets': \(64, 6\), 'where': \(64, 5\)"):
        rf.fit(make_state(), LOSS, data)
