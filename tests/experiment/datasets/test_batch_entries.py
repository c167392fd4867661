"""Broadcast entries, masked arrays, byte orders and data frames in a config's data."""

import sys
import types

import numpy as np
import pandas as pd
import pytest
from flax import linen as nn
from flax import traverse_util
from numpy.testing import assert_allclose

import ratioflax as rf
from ratioflax.experiment.config.schema import load_config
from ratioflax.experiment.datasets.selection import get_dataset_class
from support import weighted_fields
from support.toy_models import make_data
from support.weighted_fields import concatenate_fields, make_fields, split_fields

pytestmark = pytest.mark.filterwarnings("ignore::ratioflax.TrainingWarning")  # the runs are short

FIELD_CONFIG = {
    "model": "user_code:make_model",
    "objective": {"field": "squared_error", "boundary": {"function": "user_code:compute_boundary"}},
    "train": {"steps": 3, "reports": 1},
    "parallel": {"devices": 1},
}


@pytest.fixture
def user_code(tmp_path, monkeypatch):
    module = types.ModuleType("user_code")
    module.make_model = lambda: nn.Dense(1)
    module.compute_boundary = weighted_fields.compute_boundary_error
    monkeypatch.setitem(sys.modules, "user_code", module)
    monkeypatch.chdir(tmp_path)
    return module


def train_on_fields(data_config, output):
    metrics = rf.train(FIELD_CONFIG | {"data": data_config, "output": output}).metrics
    return [metrics[key][name] for key in ("test", "constant") for name in ("loss/field", "rmse")]


def load_dataset(data_config):
    config = load_config({"data": data_config})
    return get_dataset_class(config.data).load_splits(config)


@pytest.mark.slow
def test_big_endian_files_with_broadcast_entries_match_expanded_arrays(user_code, tmp_path):
    data = make_fields(20)
    (tmp_path / "fields").mkdir()
    for name, value in traverse_util.flatten_dict(data, sep=".").items():
        np.save(f"fields/{name}.npy", np.asarray(value, ">f4"))
    np.savez("expanded.npz", **traverse_util.flatten_dict(concatenate_fields(data), sep="."))
    expected = train_on_fields({"path": "expanded.npz"}, "expanded")
    assert_allclose(train_on_fields({"path": "fields"}, "broadcast"), expected, 1e-5)
    run = rf.open_run("broadcast", model="user_code:make_model")
    assert run.predict("fields")["prediction"].shape == data["targets"].shape


@pytest.mark.slow
def test_source_with_masked_targets_and_broadcast_entries_matches_expanded_arrays(user_code):
    batches = split_fields(make_fields(9), 4)
    user_code.read_expanded = lambda split: map(concatenate_fields, batches)
    user_code.read_masked = lambda split: (
        batch | {"where": None, "targets": np.ma.masked_invalid(batch["targets"])}
        for batch in batches
    )
    actual, expected = (
        train_on_fields({"source": f"user_code:read_{name}"}, name)
        for name in ("masked", "expanded")
    )
    assert_allclose(actual, expected, 1e-5)


def test_source_frames_are_aligned_to_training_split(user_code):
    data = make_data(4)
    frame = pd.DataFrame(data["inputs"], columns=list("abc"))
    user_code.read_frames = lambda split: [
        data | {"inputs": frame if split == "train" else frame[list("cab")]}
    ]
    dataset = load_dataset({"source": "user_code:read_frames"})
    for split in (dataset.validation, dataset.test):
        assert_allclose(next(iter(split.data))["inputs"], data["inputs"])


def test_standardization_ignores_masked_examples(user_code):
    data, where = make_data(8), np.arange(8) % 4 > 0
    data["inputs"][~where] = -9999
    user_code.read_batches = lambda split: [data | {"where": where}]
    actual = load_dataset({"source": "user_code:read_batches"}).compute_standardization()
    assert_allclose(actual, [data["inputs"][where].mean(0), data["inputs"][where].std(0)], 1e-5)
