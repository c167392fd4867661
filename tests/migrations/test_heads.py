"""The heads of stored checkpoints and runs, whether they are recorded or derived from the loss."""

import numpy as np
import optax
import pytest
from flax import linen
from numpy.testing import assert_allclose

import ratioflax as rf

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::ratioflax.TrainingWarning")]

LOSS = rf.get_loss("quantile", q=[0.1, 0.5, 0.9], link="exp", output_scale=2)


@pytest.mark.parametrize("directory", ["horizons", "columns"])
@pytest.mark.parametrize("archive", ["format2-quantiles", "format4-heads"])
def test_quantile_checkpoint_predicts_and_resumes(extract_fixture, archive, directory):
    expected, data = extract_fixture(archive)[directory], dict(np.load("examples.npz"))
    if directory == "columns":  # each level has its own target, so nothing is sorted
        data["inputs"] = data["inputs"][:, 0]
    else:
        expected = {name: np.sort(values) for name, values in expected.items()}
    initial = rf.create_state(linen.Dense(3), optax.sgd(0.01), data["inputs"])
    options = {"validation": data, "monitor": "val_within_factor", "patience": 9}
    if archive == "format2-quantiles":
        options["monitor_mode"] = "min"
    else:
        options["metrics"] = {"by_lead": rf.MetricSpec("mae", keep_axes=1)}

    restored, _ = rf.restore(directory, initial)
    finished, _ = rf.fit(initial, LOSS, data, epochs=3, checkpoint_dir=directory, **options)
    for state in (restored, finished):
        actual = rf.predict(state, None, data["inputs"], scale=data["scale"])
        assert_allclose(actual, expected["restored"], rtol=1e-5)
        with pytest.raises(rf.ConfigError, match="`scale`"):
            rf.predict(state, None, data["inputs"])
    resumed, history = rf.fit(initial, LOSS, data, epochs=6, checkpoint_dir=directory, **options)
    assert history["step"].tolist() == [1, 2, 3, 4, 5, 6]
    if (archive, directory) != ("format2-quantiles", "horizons"):  # whose monitor pooled the levels
        actual = rf.predict(resumed, None, data["inputs"], scale=data["scale"])
        assert_allclose(actual, expected["resumed"], rtol=1e-5)


@pytest.mark.usefixtures("user_code")
def test_run_keeps_its_choices_hidden(extract_fixture):
    expected, data = extract_fixture("format4-heads")["finished"], dict(np.load("run_examples.npz"))
    run = rf.open_run("finished", model=linen.Dense, imports=["user_code"])
    assert_allclose(run.predict(data)["prediction"], expected["prediction"], rtol=1e-5)
    assert run.evaluate(data)["outputs"] == pytest.approx(expected["outputs"], rel=1e-5)
