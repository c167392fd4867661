"""What a config chooses by itself is invisible to the user's code."""

import importlib
import json
from functools import partial
from pathlib import Path

import numpy as np
import optax
import pandas as pd
import pytest
import yaml
from flax import linen
from numpy.testing import assert_allclose

import ratioflax as rf

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workdir")]

X = np.linspace(-1, 1, 200, dtype="f")[:, None]
BASE = {
    "data": {"path": "data.npz"},
    "model": {"name": "flax.linen:Dense", "features": 1},
    "optimizer": {"learning_rate": 0.1},
    "train": {"steps": 400, "reports": 2, "batch_size": 160},
    "parallel": {"devices": 1},
    "output": "run",
}
FEEDBACK = BASE | {"model": {"name": "nets:Stencil", "call": "nets:roll_out"}}
SHORT = "train.steps=4"


def make_optimizer(learning_rate):
    return optax.adam(optax.warmup_cosine_decay_schedule(0, learning_rate, 20, 400))


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_physics_informed_config_matches_fit(unit):
    nets = importlib.import_module("nets")
    data = {"inputs": X, "targets": unit * (6 * X + 2), "where": np.arange(200) % 2 == 0}
    np.savez("data.npz", **data)
    objective = {
        "u": {"name": "squared_error", "weight": "auto"},
        "physics": {"function": "nets:compute_slope_residual", "unit": unit},
    }
    run = rf.train(BASE | {"objective": objective})
    objective = rf.Objective(
        u=rf.Term(rf.get_loss("squared_error", output_scale=unit), unit**-2),
        physics=partial(nets.compute_predicted_slope_residual, unit=unit),
    )
    state = rf.create_state(linen.Dense(1), make_optimizer(0.3), X)
    state, _ = rf.fit(state, objective, data, steps=400)
    for predictions in (run.predict(X)["prediction"], rf.predict(state, None, X)):
        assert_allclose(predictions / unit, 6 * X + 2, atol=2e-3)
    assert run.metrics["test"]["loss/physics"] < 1e-5
    _, metrics = rf.make_train_step(rf.Objective(**run.loss.terms))(run.state, data)
    assert metrics["loss/physics"] < 1e-5


def make_advection(unit):
    u = unit * np.random.default_rng(0).normal(5, 1, (200, 16)).astype("f")
    weights, targets = [0.25, 0.75, 0.0], u
    for _ in range(4):
        targets = weights[0] * np.roll(targets, 1, 1) + weights[1] * targets
    np.savez("data.npz", inputs=u, targets=targets)
    return {"inputs": u, "targets": targets}, weights


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_config_that_feeds_outputs_back_matches_fit(unit):
    nets, (data, weights) = importlib.import_module("nets"), make_advection(unit)
    run = rf.train(FEEDBACK, "loss=relative_l2_squared", "optimizer.learning_rate=0.02")
    state = rf.create_state(
        nets.Stencil(), make_optimizer(0.02), data["inputs"], call=nets.roll_out
    )
    state, _ = rf.fit(state, "relative_l2_squared", data, steps=400)
    for trained in (run.state, state):
        assert_allclose(trained.params["weights"], weights, atol=1e-3)
    loss = yaml.safe_load(Path("run/config.yaml").read_text())["loss"]
    assert (loss["link"], loss["output_scale"]) == ("identity", 1)


@pytest.mark.filterwarnings("ignore::ratioflax.TrainingWarning")
def test_call_needs_explicit_positive_link():
    make_advection(1.0)
    with pytest.raises(rf.ConfigError, match=r"model\.call.*link"):
        rf.train(FEEDBACK, "loss=lpre")
    assert not Path("run").exists()
    overrides = "loss={name: lpre, link: auto, output_scale: auto}", SHORT, "optimizer=sgd"
    run = rf.train(FEEDBACK, *overrides)
    assert run.loss.link == "exp"
    assert run.loss.output_scale == pytest.approx(5, rel=0.05)
    child = rf.train(FEEDBACK, "loss=lpre", SHORT, "train.init_from=run", "output=child")
    assert child.loss == run.loss


@pytest.mark.parametrize(
    ("options", "convert"),
    [
        ({}, lambda p: p),
        ({"output_scale": 900}, lambda p: p / 900),
        ({"link": "exp"}, np.log),
        ({"link": "softplus"}, lambda p: p + np.log(-np.expm1(-p))),
    ],
)
def test_functions_see_only_explicit_choices(options, convert):
    data = {"inputs": X, "targets": 1000 * np.exp(X)}
    np.savez("data.npz", **data)
    config = BASE | {"loss": {"name": "lpre"} | options, "metrics": ["nets:get_outputs"]}
    run = rf.train(config, SHORT)
    expected = convert(run.predict(X)["prediction"]).mean()
    assert run.evaluate(data)["get_outputs"] == pytest.approx(expected, rel=1e-5)
    loss = yaml.safe_load(Path("run/config.yaml").read_text())["loss"]
    automatic = {"link": "auto", "output_scale": "auto"}
    assert {key: loss[key] for key in automatic} == automatic | options
    repeated = rf.train("run/config.yaml", "output=repeated", "parallel.devices=1")
    assert repeated.metrics == run.metrics


def test_state_of_run_records_heads():
    scale = np.linspace(1, 2, 200)
    np.savez("data.npz", inputs=X, targets=scale[:, None] * (X + 50), scale=scale)
    rf.train(BASE, "loss=squared_error", SHORT)
    run = rf.open_run("run", model=linen.Dense)
    expected = run.predict(X, scale=scale)["prediction"]
    assert_allclose(rf.predict(run.state, None, X, scale=scale), expected)
    with pytest.raises(rf.ConfigError, match="`scale`"):
        rf.predict(run.state, run.loss, X)
    loaded = rf.load_params("run", rf.create_state(linen.Dense(1), optax.sgd(0.1), X))
    with pytest.raises(rf.ConfigError, match="open_run"):
        rf.predict(loaded, None, X, scale=scale)


def test_elementwise_function_is_loss_of_config():
    data = {"inputs": X, "targets": 3 * X + 50}
    np.savez("data.npz", **data)
    runs = [
        rf.train(BASE | {"loss": {"name": name, "delta": 0.5}, "output": output}, SHORT)
        for name, output in [("optax:huber_loss", "run"), ("huber", "built_in")]
    ]
    assert runs[0].metrics["test"] == pytest.approx(runs[1].metrics["test"], rel=1e-3, abs=1e-5)
    assert rf.train("run/config.yaml").metrics == runs[0].metrics
    untrusted = rf.open_run("run", model=linen.Dense)
    assert_allclose(untrusted.predict(X)["prediction"], runs[0].predict(X)["prediction"])
    with pytest.raises(rf.ConfigError, match="--import optax"):
        untrusted.evaluate(data)
    assert rf.open_run("run", model=linen.Dense, imports=["optax"]).evaluate(data)["loss"] > 0


@pytest.mark.filterwarnings("ignore::ratioflax.TrainingWarning")
def test_metrics_with_kept_axes_reach_files_and_commands(run_command):
    x = np.random.default_rng(0).normal(size=(100, 3, 2)).astype("f")
    data = {"inputs": x, "targets": 5 + x[..., :1]}
    np.savez("data.npz", **data)
    metrics = {
        "by_lead": {"name": "rmse", "keep_axes": [1]},
        "delta2": {"metric": "within_factor", "factor": 1.05, "per_sample": True},
        "peak": {"name": "nets:get_outputs", "reduction": "max"},
        "bias": {"name": "nets:MeanError", "factor": 2},
    }
    config = BASE | {"metrics": metrics, "data": {"path": "data.npz", "test": "data.npz"}}
    run = rf.train(config, SHORT, "train.monitor=val_delta2")
    p, y = run.predict(x)["prediction"].astype(float), data["targets"]
    expected = {
        "by_lead": np.sqrt(((p - y) ** 2).mean((0, 2))),
        "delta2": (abs(np.log(p / y)) <= np.log(1.05)).mean(),
        "peak": p.max(),
        "bias": 2 * (p - y).mean((0, 2)),
    }
    command = "evaluate run data.npz --model flax.linen:Dense --import nets"
    for scores in (run.metrics["test"], json.loads(run_command(f"{command} --json")[1])):
        for name, value in expected.items():
            assert_allclose(scores[name], value, rtol=1e-4, err_msg=name)
    assert np.shape(run.metrics["history"]["val_by_lead"]) == (2, 3)
    assert " ".join(f"{x:#.4g}" for x in expected["by_lead"]) in run_command(command)[1]


def test_run_on_source_matches_columns_by_name():
    run = rf.train(BASE | {"data": {"source": "nets:make_frame_batches"}}, SHORT)
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 0] ** 2})
    expected = run.predict(frame.to_numpy())["prediction"]
    opened = rf.open_run("run", model=linen.Dense)
    assert_allclose(opened.predict(frame[["b", "a"]])["prediction"], expected)
