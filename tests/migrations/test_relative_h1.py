"""What release 0.2.0 stored with `relative_h1` keeps that release's defaults."""

import json
from pathlib import Path

import numpy as np
import optax
import pytest

import ratioflax as rf
from ratioflax.migrations.relative_h1 import upgrade_loss

pytestmark = [
    pytest.mark.usefixtures("user_code"),
    pytest.mark.filterwarnings("ignore:The model is no better"),
]

ARCHIVE = "format3-relative-h1-terms"


@pytest.fixture
def resume_fit(user_code):
    """Returns a function that resumes the checkpoint `name` with a loss, and returns the params."""

    def fit_params(name, loss):
        data = dict(np.load("examples.npz"))
        if name == "series":
            data = {key: x[:, :, 0, 0] for key, x in data.items()}
        model = user_code.PointwiseMLP(data["targets"].shape[-1])
        state = rf.create_state(model, optax.sgd(0.1), data["inputs"][:1])
        return rf.fit(state, loss, data, steps=8, batch_size=8, checkpoint_dir=name)[0].params

    return fit_params


def make_objective(**options):
    combined = rf.transforms.combine(
        [
            (1, rf.get_loss("relative_l2", axes=options.get("axes"))),
            (2, rf.get_loss("relative_h1", **options)),
        ]
    )
    return rf.Objective(h1=rf.get_loss("relative_h1", **options), combined=combined)


@pytest.mark.parametrize(
    "loss",
    [
        "relative_l2",
        "mape",
        {},
        {"function": "a:b"},
        {"name": "relative_h1", "axes": [1], "periodic": False},
    ],
)
def test_upgrade_loss_changes_no_other_loss_or_explicit_value(loss):
    assert upgrade_loss(loss) == loss


@pytest.mark.slow
def test_run_evaluates_terms_and_metrics_to_stored_values(extract_fixture, assert_matches_stored):
    expected = extract_fixture(ARCHIVE)["metrics"]
    actual = rf.open_run("finished", model="user_code:PointwiseMLP").evaluate("examples.npz")
    assert {"bare", "partial", "combined", "loss/h1"} <= expected.keys()
    assert_matches_stored(actual, expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["original.json", "unfinished/config.yaml"])
def test_run_resumes_to_stored_values(extract_fixture, assert_matches_stored, config):
    expected = extract_fixture(ARCHIVE)
    overrides = "output=unfinished", "parallel.devices=1", "train.hooks=[]"
    run = rf.train(config, *overrides)
    assert_matches_stored(run.state.params, expected["params"], rtol=1e-4, atol=1e-6)
    # The run is now stored in the current format, and still has its defaults.
    assert json.loads(Path("unfinished/run.json").read_text())["format"] > 3
    run = rf.train(config, *overrides)
    assert_matches_stored(run.evaluate("examples.npz"), expected["metrics"], rtol=1e-4)


@pytest.mark.slow
def test_checkpoint_resumes_only_with_periodic(extract_fixture, assert_matches_stored, resume_fit):
    expected = extract_fixture(ARCHIVE)["series"]
    with pytest.raises(rf.ConfigError, match="periodic=True"):
        resume_fit("series", "relative_h1")
    actual = resume_fit("series", rf.get_loss("relative_h1", periodic=True))
    assert_matches_stored(actual, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_checkpoint_of_fields_resumes_only_with_all_axes(
    extract_fixture, assert_matches_stored, resume_fit
):
    expected = extract_fixture(ARCHIVE)["fields"]
    with pytest.raises(rf.ShapeError, match="axes='all', periodic=True"):
        resume_fit("fields", make_objective())
    with pytest.raises(rf.ConfigError, match="axes='all'"):
        resume_fit("fields", make_objective(axes=(1, 2), periodic=True))
    actual = resume_fit("fields", make_objective(axes="all", periodic=True))
    assert_matches_stored(actual, expected, rtol=1e-4, atol=1e-6)
