"""End-to-end runs on tables. Most share one trained run, which is why they share a module."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.datasets.randhie
from numpy.testing import assert_allclose, assert_array_equal

import ratioflax as rf
from ratioflax.experiment.config.schema import load_config
from ratioflax.experiment.run_directory import choose_default_output, read_metadata
from ratioflax.storage.locks import lock_directory
from ratioflax.storage.paths import resolve_path
from support.processes import run_process_pair

SMALL_OVERRIDES = (
    "data.path=houses.csv data.target=price model.members=2 model.width=16 model.depth=1 "
    "train.steps=250 train.reports=5 parallel.devices=1"
)
LINEAR_OVERRIDES = (  # this model compiles several times faster than the default one
    "data.path=houses.csv data.target=price model=nets:Linear optimizer.learning_rate=0.05 "
    "optimizer.weight_decay=0 train.steps=200 train.reports=2 parallel.devices=1"
)
PREDICTION_COLUMNS = ["prediction", "q0.1", "q0.9"]
PNG_SIGNATURE = b"\x89PNG"


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory, houses):
    directory = tmp_path_factory.mktemp("trained")
    houses.to_csv(directory / "houses.csv", index=False)
    overrides = f"data.path={directory}/houses.csv", f"output={directory}/run", "quantiles=0.1,0.9"
    return rf.train(*SMALL_OVERRIDES.split(), *overrides)


@pytest.fixture
def run(workdir, trained_run):
    """Copies the trained run to ./run, and returns the original."""
    shutil.copytree(trained_run.path, "run")
    return trained_run


def read_all_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.slow
def test_train_writes_expected_output_files(run):
    assert {p.name for p in run.path.iterdir() if not p.name.startswith((".", "events"))} == {
        "run.json", "config.yaml", "checkpoints", "measured", "history.jsonl", "metrics.json",
        "report.png",
    }  # fmt: skip
    assert (run.path / "report.png").read_bytes().startswith(PNG_SIGNATURE)
    assert run.metrics["test"]["mape"] < 0.15 < 0.4 < run.metrics["constant"]["mape"]


@pytest.mark.slow
def test_run_exposes_only_public_interface(run):
    assert {name for name in dir(run) if not name.startswith("_")} == {
        "path", "state", "loss", "metrics", "predict", "predict_in_parts", "evaluate", "export",
    }  # fmt: skip


@pytest.mark.slow
def test_moved_run_predicts_identically_in_new_process(run):
    command_line = "-m ratioflax predict run houses.csv --out out.csv"
    subprocess.run([sys.executable, *command_line.split()], check=True)
    actual = pd.read_csv("out.csv", dtype=dict.fromkeys(PREDICTION_COLUMNS, "float32"))
    assert list(actual) == [*PREDICTION_COLUMNS, "extrapolated"]
    assert_array_equal(actual, pd.DataFrame(run.predict("houses.csv")))
    assert actual["prediction"].between(actual["q0.1"], actual["q0.9"]).all()


@pytest.mark.slow
def test_evaluate_agrees_with_predictions(run, houses, run_command):
    status, output = run_command("evaluate run houses.csv --json")
    scores, columns = json.loads(output), run.predict("houses.csv")
    predictions, targets = columns["prediction"], houses.price
    assert (status, scores["rows"]) == (0, 400)
    assert_allclose(scores["mape"], np.mean(abs(predictions / targets - 1)), rtol=1e-5)
    assert_allclose(scores["total_ratio"], predictions.sum() / targets.sum(), rtol=1e-5)
    assert scores["coverage"] == targets.between(columns["q0.1"], columns["q0.9"]).mean()
    assert 0.65 < scores["coverage"] < 0.92


@pytest.mark.slow
def test_predict_reads_other_csv_dialect_and_keeps_columns(run, houses, run_command):
    frame = houses[["town", "area"]].rename(columns=str.upper).replace({"Ely": "Bath"})
    frame.to_csv("other.csv", sep=";", decimal=",", index=False)
    status, output = run_command("predict run other.csv --out out.parquet --keep town")
    assert status == 0
    assert "'Bath'" in output
    actual, is_seen = pd.read_parquet("out.parquet"), houses.town != "Ely"
    expected = run.predict("houses.csv")["prediction"]
    assert_array_equal(actual["prediction"][is_seen], expected[is_seen])
    assert list(actual["TOWN"]) == list(frame["TOWN"])
    assert "overwrite" in run_command("predict run houses.csv --out houses.csv")[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run/config.yaml output=run loss.alpha=2", "loss.alpha was 1.1 and is now 2.0"),
        ("run/config.yaml output=run train.seed=1", "train.seed"),
        ("run/config.yaml output=run data.path=edited.csv", "data's contents changed"),
        (f"{SMALL_OVERRIDES} output=.", "not a run"),
    ],
    ids=["loss", "seed", "data", "output"],
)
def test_train_rejects_changed_run_without_overwriting(run, houses, arguments, message):
    expected = read_all_files("run")
    houses.assign(area=houses.area + 1).to_csv("edited.csv", index=False)
    with pytest.raises(rf.ConfigError, match=message):
        rf.train(*arguments.split())
    assert read_all_files("run") == expected


@pytest.mark.slow
def test_train_accepts_moved_table_and_other_devices(run):
    resumed = rf.train(
        "run/config.yaml", "output=run", "data.path=houses.csv", "parallel.devices=2"
    )
    assert resumed.metrics["history"] == run.metrics["history"]
    assert resumed.metrics["test"] == pytest.approx(run.metrics["test"], rel=1e-4)


@pytest.mark.slow
def test_train_resumes_after_interrupts_before_and_during_refit(run):
    import nets

    hook = "train.hooks=nets:interrupt_training"
    arguments = "run/config.yaml", "output=second", "parallel.devices=1", hook
    for has_validation in (True, False):  # the refit has no validation split
        nets.INTERRUPT_CONDITIONS.append(
            lambda log, expected=has_validation: (
                log["step"] > 50 and ("val_loss" in log) == expected
            )
        )
        with pytest.raises(KeyboardInterrupt):
            rf.train(*arguments)
        with pytest.raises(rf.DataError, match="not finished"):
            rf.open_run("second")
    assert json.loads(Path("second/run.json").read_text())["refitting"]
    resumed = rf.train(*arguments)
    assert resumed.metrics == run.metrics
    assert_array_equal(*(pd.DataFrame(r.predict("houses.csv")) for r in (resumed, run)))


@pytest.mark.slow
def test_saved_model_is_refitted_on_all_rows(run, houses):
    assert "all rows" in run.metrics["describes"]
    assert "random" in run.metrics["split"]
    assert not run.predict(houses)["extrapolated"].any()
    columns = run.predict(houses[:2].assign(area=[100, 2 * houses.area.max()]))
    assert list(columns["extrapolated"]) == [False, True]
    assert run.state.model(read_metadata(run.path).make_sample_inputs()).shape == (1, 3)


@pytest.mark.slow
def test_open_run_requires_last_checkpoint(run):
    last_step = read_metadata(run.path).last_step
    shutil.rmtree(f"run/checkpoints/{last_step}")
    with pytest.raises(rf.DataError, match=str(last_step)):
        rf.open_run("run")


@pytest.mark.slow
@pytest.mark.parametrize(("text", "message"), [('{"format": 99}', "Upgrade"), ("{", "corrupt")])
def test_open_run_rejects_newer_or_corrupt_metadata(run, text, message):
    Path("run/run.json").write_text(text)
    with pytest.raises(rf.DataError, match=message):
        rf.open_run("run")


def test_train_rejects_locked_directory(workdir):
    with lock_directory(resolve_path("run")), pytest.raises(rf.ConfigError, match="Another run"):
        rf.train(*SMALL_OVERRIDES.split(), "output=run")
    assert not Path("run/run.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "expected"),
    [("price", "runs/houses-huber_log"), ("area", "runs/houses-area-huber_log")],
)
def test_default_output_differs_for_another_target(run, target, expected):
    shutil.copytree("run", "runs/houses-huber_log")
    config = load_config(None, ["data.path=houses.csv", f"data.target={target}"])
    assert choose_default_output(config, "huber_log") == expected


@pytest.mark.slow
def test_fine_tuning_rejects_test_rows_seen_in_refit(run):
    with pytest.raises(rf.ConfigError, match="none is left to test on"):
        rf.train("run/config.yaml", "output=child", "train.init_from=run")


@pytest.mark.slow
def test_export_rejects_table_run(run, run_command):
    assert run_command("export run --out model.bin")[0] == 1
    assert not Path("model.bin").exists()


@pytest.mark.slow
def test_train_handles_dates_exposure_several_targets_and_test_file(workdir, run_command):
    rng = np.random.default_rng(0)
    risk, years = rng.uniform(size=500), rng.uniform(1, 9, 500).round(1)
    claims = rng.poisson(years * np.exp(2 * risk))
    cost = np.where(np.arange(500) % 4, rng.gamma(9, 1e5 * years * np.exp(-risk)), np.nan)
    date = pd.date_range("2020-01-01", periods=500).strftime("%Y-%m-%d")
    frame = pd.DataFrame(
        {"date": date, "risk": risk, "years": years, "claims": claims, "cost": cost}
    )
    frame.loc[0, ["years", "claims"]] = 0
    frame[:400].to_csv("past.csv", index=False)
    frame[400:].assign(risk=frame.risk + 1e-3).to_csv("test.csv", index=False)
    data = "data.path=past.csv data.test=test.csv data.target=claims,cost data.exposure=years"
    status, output = run_command(
        f"train {LINEAR_OVERRIDES} {data} train.refit=true loss=poisson_deviance output=run"
    )
    assert status == 0
    assert "latest 'date'" in output

    run = rf.open_run("run", model="nets:Linear")
    scores = run.evaluate("past.csv")
    assert_allclose([scores["claims/total_ratio"], scores["cost/total_ratio"]], 1, rtol=1e-4)
    assert scores["rows"] == 399
    assert scores["loss/claims"] < scores["constant"]["loss/claims"] / 1.3
    assert scores["loss/cost"] < scores["constant"]["loss/cost"] / 1.3
    assert run.metrics["test"]["loss"] == pytest.approx(run.evaluate("test.csv")["loss"])
    columns, doubled = run.predict(frame), run.predict(frame.assign(years=2 * frame.years))
    assert_allclose(doubled["prediction.claims"], 2 * columns["prediction.claims"], rtol=1e-6)
    assert columns["extrapolated"][400:].all()  # the refit excludes the test file's dates
    assert not columns["extrapolated"][1:400].any()


def test_train_rejects_zero_target_before_writing(workdir, houses, run_command):
    houses.assign(price=houses.price.mask(houses.index == 6, 0)).to_csv("houses.csv", index=False)
    status, output = run_command(f"train {SMALL_OVERRIDES}")
    assert status == 1
    assert all(text in output for text in ("'price'", "(7)", "loss.offset", "poisson_deviance"))
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize("overrides", ["loss.offset=1", "loss=tweedie_deviance quantiles=0.9"])
def test_train_fits_counts_with_zeros(workdir, run_command, overrides):
    statsmodels.datasets.randhie.load_pandas().data[::3].to_csv("visits.csv", index=False)
    status, output = run_command(
        f"train {LINEAR_OVERRIDES} data.path=visits.csv data.target=mdvis output=run {overrides}"
    )
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert (status, metrics["test"]["mape"]) == (0, None)
    assert "\nmape" not in output
    assert metrics["test"]["loss"] < metrics["constant"]["loss"]


@pytest.mark.slow
def test_distance_loss_handles_units_weights_and_missing_targets(workdir, houses, run_command):
    voltages = (houses.price - 4e5).mask(houses.index < 3)
    houses.assign(price=voltages, w=houses.index % 3).to_csv("houses.csv", index=False)
    overrides = [*SMALL_OVERRIDES.split(), "loss.name=huber", "loss.delta=50 V"]
    with pytest.raises(rf.ConfigError, match=r"data\.unit"):
        rf.train(*overrides)
    run = rf.train(*overrides, "data.unit=mV", "data.weights=w", "train.refit=false")
    assert run.loss.hyperparameters["delta"] == pytest.approx(5e4)
    assert run.metrics["test"]["loss"] < run.metrics["constant"]["loss"] / 5
    assert "Skipped 3 of 400 rows" in run_command("evaluate runs/houses-huber houses.csv")[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "model_overrides"), [("nets:Linear", []), ("nets:Normed", ["model.width=4"])]
)
def test_open_run_imports_custom_model_only_when_named(workdir, model, model_overrides):
    optimizer = "optimizer=lamb", "optimizer.learning_rate=0.1"
    run = rf.train(*SMALL_OVERRIDES.split(), f"model={model}", *model_overrides, *optimizer)
    assert run.metrics["test"]["mape"] < 0.2
    del sys.modules["nets"]
    with pytest.raises(rf.ConfigError, match="--model"):
        rf.open_run(run.path)
    assert "nets" not in sys.modules
    assert rf.open_run(run.path, model=model).evaluate("houses.csv") == run.evaluate("houses.csv")


@pytest.mark.slow
def test_compare_trains_each_loss_on_one_dataset(workdir, run_command):
    losses = "--losses absolute_log,gamma_deviance"
    status, output = run_command(f"compare {LINEAR_OVERRIDES} output=all {losses}")
    table = json.loads(Path("all/compare.json").read_text())
    assert status == 0
    assert [row["estimates"] for row in table.values()] == ["the median", "the mean"]
    assert output.count("Rows:") == 1
    assert Path("all/compare.png").read_bytes().startswith(PNG_SIGNATURE)
    metrics = rf.open_run("all/gamma_deviance", model="nets:Linear").metrics
    assert metrics["test"]["mape"] == table["gamma_deviance"]["mape"]


@pytest.mark.slow
def test_train_on_two_processes_matches_one(run):
    def make_command(address, process_id):
        return [
            sys.executable, "-m", "ratioflax", "train", "run/config.yaml", "output=pair",
            f"parallel.coordinator={address}", "parallel.processes=2",
            f"parallel.process_id={process_id}",
        ]  # fmt: skip

    first_output, second_output = run_process_pair(make_command)
    assert "best constant" in first_output
    assert not second_output.strip()
    actual = rf.open_run("pair").metrics["test"]["mape"]
    assert actual == pytest.approx(run.metrics["test"]["mape"], rel=0.05)
