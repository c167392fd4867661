"""End-to-end runs on fields and series, from array files and from batch sources."""

import json
import runpy
import shutil
import sys
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ratioflax as rf
from ratioflax.experiment.config.schema import load_config
from ratioflax.experiment.datasets.array_files import write_npz
from ratioflax.experiment.train import prepare_job
from support.fake_bucket import mock_bucket

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
ONE_DEVICE = "parallel.devices=1"
TWO_HEAD_CONFIG = {
    "data": {"path": "fields.npz"},
    "model": "nets:TwoHeads",
    "objective": {
        "field": {},
        "cost": "lpre",
        "rough": {"function": "nets:compute_roughness", "weight": 1e-4},
    },
    "metrics": ["nets:compute_peak"],
    "optimizer": {"name": "nets:make_adam", "rate": 0.1},
    "train": {"epochs": 10, "batch_size": 16, "ema": 0.5, "hooks": ["nets:interrupt_training"]},
    "output": "run",
}
LINEAR_OVERRIDES = [
    "data.path=series.npz",
    "model=nets:make_linear",
    "train.steps=100",
    "optimizer.learning_rate=0.1",
    ONE_DEVICE,
]


def make_fields(example_count, resolution):
    """Returns tiny signed fields, and a large cost that is masked for half the examples."""
    shape = example_count, resolution, resolution, 2
    x = np.random.default_rng(resolution).normal(size=shape).astype(np.float32)
    has_cost = np.arange(example_count) % 2 == 0
    return {
        "inputs": x,
        "targets.field": 1e-9 * x[..., :1],
        "targets.cost": np.where(has_cost, 1e9 * np.exp(x[:, 0, 0, 1]), np.nan),
        "where.cost": has_cost,
    }


def make_series(example_count=200, **replacements):
    x = np.random.default_rng(0).normal(size=(example_count, 10, 3)).astype(np.float32)
    return {"inputs": x, "targets": 1e-8 * (x[..., :1] + 5)} | replacements


@pytest.mark.slow
def test_two_head_run_resumes_predicts_and_exports(workdir, run_command):
    import nets

    np.savez("fields.npz", **make_fields(160, 10))
    nets.INTERRUPT_CONDITIONS.append(lambda log_record: log_record["epoch"] == 4)
    with pytest.raises(KeyboardInterrupt):
        rf.train(TWO_HEAD_CONFIG, ONE_DEVICE)
    assert len(Path("run/history.jsonl").read_text().splitlines()) >= 3
    run = rf.train(TWO_HEAD_CONFIG, ONE_DEVICE)
    test, history = run.metrics["test"], run.metrics["history"]
    assert history["step"] == list(range(8, 81, 8))
    assert {"loss/field", "val_loss/cost", "loss/rough", "val_compute_peak"} <= history.keys()
    assert test["field/relative_l2"] < 0.05 < 0.9 < run.metrics["constant"]["field/relative_l2"]
    assert test["cost/mape"] < 0.1
    with pytest.raises(rf.ConfigError, match=r"train\.init_from=run"):
        rf.train(TWO_HEAD_CONFIG, "train.epochs=11")

    Path("fields.npz").unlink()
    finer_fields = make_fields(7, 14)
    np.savez("finer.npz", **finer_fields)
    assert run_command("predict run finer.npz --model nets:TwoHeads --out out.npz")[0] == 0
    with np.load("out.npz") as archive:
        predictions = archive["prediction.field"]
    assert_allclose(predictions, finer_fields["targets.field"], atol=2e-10)
    scores = json.loads(run_command("evaluate run finer.npz --model nets:TwoHeads --json")[1])
    expected_peak = predictions.max((1, 2, 3)).mean()
    assert scores["compute_peak"] == pytest.approx(expected_peak, rel=1e-5, abs=0)
    assert run_command("export run --model nets:TwoHeads --out model.bin")[0] == 0
    exported = jax.export.deserialize(bytearray(Path("model.bin").read_bytes()))
    x = make_fields(3, 10)["inputs"]
    assert_allclose(exported.call(x)["cost"], run.predict(x)["prediction.cost"], rtol=1e-5)

    # Only the module that `model` names is trusted, and not the one that the run names.
    shutil.copy("nets.py", "copied_nets.py")
    del sys.modules["nets"]
    scores = rf.open_run("run", model="copied_nets:TwoHeads").evaluate("finer.npz")
    assert "nets" not in sys.modules
    assert not {"loss", "loss/rough", "compute_peak"} & scores.keys()
    assert scores["field/relative_l2"] < 0.05


@pytest.mark.slow
def test_distance_loss_run_in_bucket_trains_on_tiny_targets_and_extends(workdir, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)  # it would use a real storage client
    series = make_series()
    np.savez("series.npz", **series)
    schedule = "optimizer.learning_rate={name: constant_schedule, value: 0.05}"
    overrides = [*LINEAR_OVERRIDES, schedule, "loss=squared_error", "output=gs://bucket/run"]
    with mock_bucket(workdir / "storage"):
        assert rf.train(*overrides).metrics["test"]["relative_l2"] < 0.02
        assert rf.train(*overrides, "train.steps=120").metrics["history"]["step"][-1] == 120
        actual = rf.open_run("gs://bucket/run", model="nets:make_linear").predict("series.npz")
        assert_allclose(actual["prediction"], series["targets"], rtol=0.05)
        np.savez("series.npz", **make_series(inputs=-series["inputs"]))
        with pytest.raises(rf.ConfigError, match="contents changed"):
            rf.train(*overrides, "train.steps=120")
    assert not list(workdir.glob("gs*"))


@pytest.mark.slow
def test_fine_tuning_inherits_output_scale(workdir):
    np.savez("series.npz", **make_series())
    parent = rf.train(*LINEAR_OVERRIDES, "output=parent")
    np.savez("series.npz", **make_series(targets=make_series()["targets"] + 1e-8))
    overrides = "train.init_from=parent", "train.frozen=layer/kernel", "output=child"
    child = rf.train(*LINEAR_OVERRIDES, *overrides)
    assert child.loss == parent.loss
    assert_array_equal(*(run.state.params["layer"]["kernel"] for run in (parent, child)))
    assert child.metrics["test"]["relative_l2"] < 0.02


@pytest.mark.slow
def test_model_with_units_predicts_in_source_unit(workdir):
    config = {
        "data": {"source": "nets:make_voltage_batches"},
        "model": "nets:VoltageModel",
        "loss": {"name": "huber", "delta": "1 mV"},
        "train": {"epochs": 60, "reports": 2},
    }
    run = rf.train(config, ONE_DEVICE, "optimizer.learning_rate=0.1")
    assert_allclose(run.predict(np.ones((1, 5)))["prediction"], -45, atol=0.5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The model is no better")
def test_quantile_list_is_scored_at_median(workdir):
    import nets

    config = {
        "data": {"source": "nets:make_demand_batches"},
        "model": "nets:make_linear",
        "loss": {"name": "scaled_quantile", "q": [0.1, 0.5, 0.9]},
    }
    run = rf.train(config, ONE_DEVICE, "train.steps=4", "train.reports=1")
    batches = nets.make_demand_batches("test")
    low, median, high = np.moveaxis(run.predict(batches)["prediction"], -1, 0)
    y, scores = np.concatenate([batch["targets"] for batch in batches]), run.evaluate(iter(batches))
    assert scores["mae"] == pytest.approx(np.abs(median - y).mean(), rel=1e-5)
    assert scores["coverage"] == pytest.approx(np.mean((low <= y) & (y <= high)))
    assert 0.75 < scores["coverage"] < 0.85
    assert scores["constant"]["mae"] == pytest.approx(scores["mae"], rel=0.01)


@pytest.mark.slow
def test_source_run_trains_default_model_and_validates_new_data(workdir):
    config = {
        "data": {"source": "nets:batches", "arguments": {"count": 20}},
        "model": {"members": 2, "depth": 1},
        "train": {"steps": 250, "reports": 2},
    }
    run = rf.train(config, ONE_DEVICE)
    assert run.metrics["test"]["rows"] == 640
    x = np.array([[0.0, 0], [1, 0]])
    actual = rf.open_run(run.path, sample_inputs=x).predict(x)["prediction"]
    assert_array_equal(rf.open_run(run.path).predict(x)["prediction"], actual)
    assert_allclose(actual, [50, 50 * np.e], rtol=0.1)
    with pytest.raises(rf.DomainError, match="huber_log"):
        run.evaluate({"inputs": x, "targets": np.array([1.0, -1.0])})
    with pytest.raises(rf.DomainError, match="NaN"):
        run.evaluate({"inputs": x, "targets": np.array([1.0, np.nan])})


@pytest.mark.slow
def test_compare_varies_any_config_key(workdir, run_command):
    np.savez("series.npz", **make_series())
    overrides = " ".join([*LINEAR_OVERRIDES, "output=all"])
    assert run_command(f"compare {overrides} --vary optimizer.learning_rate=1e-6,0.1")[0] == 0
    (slow_label, slow), (_, fast) = json.loads(Path("all/compare.json").read_text()).items()
    assert slow_label == "optimizer.learning_rate=1e-6"
    assert slow["relative_l2"] > 10 * fast["relative_l2"]


X = make_series(20)["inputs"]


@pytest.mark.parametrize(
    ("arrays", "overrides", "message"),
    [
        ({"inputs": X}, "", "no array named 'targets'"),
        (make_series(20, targts=X), "", "an array named 'targts'"),
        (make_series(20, where=np.ones(19)), "", r"where \(19,\)"),
        (make_series(20, inputs=np.array([{}] * 20)), "", "never unpickled"),
        (make_series(20, inputs=np.array(["a"] * 20)), "", "not numbers"),
        (make_series(20), "model.out_features=2", r"\(10, 2\), but the targets have \(10, 1\)"),
        (make_series(20), "model.in_features=2", "fails on inputs of shape"),
        (make_series(20), "data.test=zeros.npz loss=lpre", "lpre"),
        (make_series(20, scale=np.ones(20)), "data.test=zeros.npz", "Add it to all"),
        (make_series(20), "quantiles=0.9 loss=lpre", "one value per example"),
        (make_series(20), "train.frozen=backbone/*", "backbone"),
        (make_fields(20, 4), "model.out_features=1", "must return a mapping"),
        (make_fields(20, 4), "objective.feld=lpre", "'field'"),
    ],
)
def test_train_rejects_invalid_input_before_writing(workdir, arrays, overrides, message):
    np.savez("series.npz", **arrays)
    np.savez("zeros.npz", **make_series(5, targets=np.zeros((5, 10, 1))))
    with pytest.raises(ValueError, match=message):
        rf.train(*LINEAR_OVERRIDES, *overrides.split(), "output=run")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({"targets": np.exp(X[:, 0, 0])}, "huber_log"),
        ({"targets": X[:, 0, 0]}, "absolute_error"),
        ({"targets": X}, "relative_l2"),
        ({"targets": np.where(np.arange(20)[:, None, None] == 7, 0, X)}, "absolute_error"),
        ({"targets": X, "reference": np.ones(20)}, "mase"),
    ],
)
def test_default_loss_suits_targets(workdir, labels, expected):
    np.savez("series.npz", inputs=X, **labels)
    job = prepare_job(load_config(None, LINEAR_OVERRIDES))
    assert job.metadata.config.loss.name == expected
    splits = job.dataset.train, job.dataset.validation, job.dataset.test
    assert sorted(np.concatenate([split.data.indices for split in splits])) == list(range(20))


@pytest.mark.slow
def test_array_directory_is_planned_and_written_in_bounded_memory(workdir):
    Path("large").mkdir()
    for name, array in make_series(500_000).items():  # 80 MB
        np.save(f"large/{name}.npy", array)
    config = load_config(None, [*LINEAR_OVERRIDES, "data.path=large"])
    tracemalloc.start()
    try:
        inputs = prepare_job(config).dataset.train.data.arrays["inputs"]
        chunks = (
            {"a": inputs[start : start + 9000], "b": inputs[start : start + 9000, 0]}
            for start in range(0, 500_000, 9000)
        )
        write_npz(Path("out.npz"), chunks)
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()
    with np.load("out.npz") as archive:
        assert_array_equal(archive["b"], inputs[:, 0])


def test_darcy_solver_matches_fourier_series():
    solver = runpy.run_path(str(EXAMPLES_DIRECTORY / "darcy/solver.py"))
    pressure = solver["solve_pressure"](np.full((32, 32), 2))
    m, n = np.meshgrid(*2 * [np.arange(1, 200, 2)])
    center = (16 / np.pi**4 * (-1.0) ** ((m + n) // 2 - 1) / (m * n * (m**2 + n**2))).sum()
    assert pressure[16, 16] == pytest.approx(center / 2, rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "command_line", "overrides", "metric"),
    [
        ("darcy", "solver.py runs/fields.npz 100 8",
         "model.depth=1 model.modes=4 train.batch_size=17", "relative_l2"),
        ("forecast", "forecaster.py runs/series.npz",
         "model.depth=0 train.steps=100 train.reports=2 model.members=1", "mase"),
    ],
)  # fmt: skip
def test_example_config_beats_baseline(
    tmp_path, monkeypatch, example, command_line, overrides, metric
):
    ignore = shutil.ignore_patterns("runs")
    directory = shutil.copytree(EXAMPLES_DIRECTORY / example, tmp_path / example, ignore=ignore)
    monkeypatch.chdir(directory)
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setattr(sys, "argv", command_line.split())
    runpy.run_path(sys.argv[0], run_name="__main__")
    metrics = rf.train("config.yaml", ONE_DEVICE, *overrides.split()).metrics
    assert metrics["test"][metric] < metrics["constant"][metric] / 2
