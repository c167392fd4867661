"""Matching the columns of data frames by name."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import ratioflax as rf
from ratioflax.data import frames
from ratioflax.data.batches import normalize_batch
from ratioflax.data.sources.factory import make_source
from ratioflax.parallel.sharding_strategy import ShardingStrategy

VALUES = np.arange(12.0).reshape(4, 3)
FRAME = pd.DataFrame(VALUES, columns=list("abc"))
SWAPPED = FRAME[list("cab")]
NAMES = (("inputs", ("a", "b", "c")),)


def read_source(data, column_names=None):
    source = make_source(data, ShardingStrategy(), lambda _: None, column_names=column_names)
    return list(source.iterate_batches(lambda *_: 4)), source.column_names


@pytest.mark.parametrize("library", ["pandas.DataFrame", "polars.DataFrame", "pyarrow.table"])
def test_align_columns_restores_recorded_order(library):
    module, constructor = library.split(".")
    make_frame = getattr(pytest.importorskip(module), constructor)
    assert frames.get_batch_column_names({"inputs": make_frame(FRAME.to_dict("list"))}) == NAMES
    aligned = frames.align_columns(make_frame(SWAPPED.to_dict("list")), NAMES)
    batch = normalize_batch({"inputs": aligned, "targets": aligned})
    assert_array_equal([batch["inputs"], batch["targets"]], [VALUES, VALUES])


def test_nested_names_survive_json():
    numbered = pd.DataFrame(VALUES)
    names = frames.get_batch_column_names({"inputs": {"site": FRAME, "pair": (VALUES, numbered)}})
    assert dict(names) == {"inputs.pair.1": ("0", "1", "2"), "inputs.site": ("a", "b", "c")}
    stored = json.loads(json.dumps(names))
    assert {frames.parse_column_names(stored)} == {names}
    aligned = frames.align_columns({"site": SWAPPED, "pair": (VALUES, numbered[[2, 0, 1]])}, stored)
    assert_array_equal([aligned["site"], *aligned["pair"]], [VALUES] * 3)


@pytest.mark.parametrize("inputs", [VALUES, VALUES.tolist(), pd.Series([1], ["columns"])])
def test_other_inputs_are_unchanged(inputs):
    assert frames.get_batch_column_names({"inputs": inputs}) is None
    assert frames.align_columns(inputs, NAMES) is inputs


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME[["a", "c"]], r"missing columns \['b'\]"),
        (FRAME.assign(d=1), r"unexpected columns \['d'\]"),
        (FRAME[list("abcb")], r"duplicate columns \['b'\]"),
    ],
)
def test_different_columns_are_rejected(frame, message):
    with pytest.raises(rf.ConfigError, match=f"`inputs`.*{message}"):
        frames.align_columns(frame, NAMES)


@pytest.mark.parametrize("is_iterable", [False, True])
def test_source_applies_names_of_training_data(is_iterable):
    _, names = read_source({"inputs": FRAME, "targets": {"y": FRAME, "z": FRAME[["a"]]}})
    assert [path for path, _ in names] == ["inputs", "targets.y"]
    data = {"inputs": SWAPPED, "targets": {"y": SWAPPED, "z": FRAME[["b"]]}}
    (batch,), actual_names = read_source([data] if is_iterable else data, names)
    assert_array_equal([batch["inputs"], batch["targets"]["y"]], [VALUES, VALUES])
    assert actual_names == names


def test_iterable_is_aligned_to_its_first_batch():
    batches, names = read_source(iter([{"inputs": FRAME}, {"inputs": SWAPPED}]))
    assert_array_equal([batch["inputs"] for batch in batches], [VALUES, VALUES])
    assert names == NAMES


def test_mask_frame_follows_target_columns():
    (batch,), _ = read_source({"inputs": VALUES, "targets": FRAME, "where": SWAPPED > 4})
    assert_array_equal(batch["where"], VALUES > 4)


def test_array_mask_of_reordered_targets_is_rejected():
    data = {"inputs": VALUES, "targets": SWAPPED, "weights": np.ones(4)}
    names = (("targets", ("a", "b", "c")),)
    assert_array_equal(read_source(data, names)[0][0]["targets"], VALUES)
    with pytest.raises(rf.ConfigError, match="`where` doesn't have those column names"):
        read_source(data | {"where": VALUES > 4}, names)


@pytest.mark.parametrize("data", [(VALUES, VALUES), [(VALUES, VALUES)], VALUES, FRAME, "data.npz"])
def test_source_rejects_data_that_is_not_a_mapping(data):
    with pytest.raises(rf.ConfigError, match=r"\{'inputs': x, 'targets': y\}.*but got a"):
        read_source(data)
