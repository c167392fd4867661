import numpy as np
import pandas as pd
import pytest

from ratioflax.errors import ConfigError, DataError
from ratioflax.tabular.columns import TableFormat
from ratioflax.tabular.features.encoder import Features, fit_features
from ratioflax.tabular.io.read_table import read_table

HOUSES = {
    "Id": [1, 2, 3, 4, 5, 6],
    "area": [50, 61, None, 83, 94, 105],
    "country": ["NA", "NA", "DE", "DE", "None", "None"],
    "garden": [True, False, True, True, False, False],
    "note": list("abcdef"),
    "planet": ["Earth"] * 6,
    "sold": pd.to_datetime([f"202{i}-0{i + 1}-2{i}" for i in range(6)]),
    "void": [None] * 6,
}


def test_fit_features_detects_and_encodes_each_feature_type(make_table, fit_columns):
    features = fit_columns(HOUSES)
    assert features.describe_columns() == [
        ("area", "number, with a missing indicator"),
        ("country", "category, 3 labels"),
        ("garden", "boolean"),
        ("Id", "dropped: an identifier"),
        ("note", "dropped: an identifier or free text, as labels don't recur"),
        ("planet", "dropped: constant"),
        ("sold", "date, time of year"),
        ("void", "dropped: empty"),
    ]
    inputs, _, notes = features.encode_table(make_table(HOUSES))
    assert (features.numeric_width, features.category_counts, notes) == (6, (4,), [])
    assert (inputs["numbers"].dtype, inputs["categories"].dtype) == (np.float32, np.int32)
    assert inputs["categories"].T.tolist() == [[2, 2, 1, 1, 3, 3]]
    assert inputs["numbers"][:, 1].tolist() == [0, 0, 1, 0, 0, 0]
    assert np.sign(inputs["numbers"][:, 2]).tolist() == [1, -1, 1, 1, -1, -1]
    assert Features.model_validate_json(features.model_dump_json()) == features


def test_fit_features_uses_only_training_rows(make_table, fit_columns):
    table = make_table({"x": [1, 2, 3, 4, 1e9, None], "c": list("aabbcc")})
    features = fit_features(table, np.arange(4))
    assert features == fit_columns({"x": [1, 2, 3, 4], "c": list("aabb")})
    inputs, _, notes = features.encode_table(table)
    assert inputs["categories"].ravel().tolist() == [1, 1, 2, 2, 0, 0]
    assert inputs["numbers"][5, 0] == 0
    assert "unseen in training in 2 of 6 rows, such as 'c'" in notes[0]
    assert "'x' is missing" in notes[1]
    assert "'x' is far outside" in notes[2]


def test_fit_features_uses_only_included_columns(fit_columns):
    features = fit_columns(HOUSES, include=["AREA", "garden"], exclude=["Id"])
    assert features.required_columns == ("area", "garden")
    with pytest.raises(ConfigError, match=r"data.features lists 'area'"):
        fit_columns(HOUSES, include=["area"], exclude=["area"])


def test_fit_features_treats_listed_numeric_column_as_categorical(make_table, fit_columns):
    columns = {"zip": ["07", "07", "9", "9"], "y": 1}
    features = fit_columns(columns, categorical=["ZIP"], exclude=["y"])
    inputs = features.encode_table(make_table({"zip": [9.0, 7.0]})).inputs
    assert inputs["categories"].tolist() == [[2], [1]]
    with pytest.raises(ConfigError, match="Unknown column 'zap'"):
        fit_columns({"zip": [1, 2]}, categorical=["zap"])


def test_encode_table_ignores_case_whitespace_and_column_order(encode_columns):
    columns = HOUSES | {
        "country": ["NA", " na", "de ", "DE", "NONE", "None"],
        "garden": ["Yes", "no", "YES", "yes", "No", "no"],
    }
    actual = encode_columns({f" {name.upper()}": columns[name] for name in reversed(columns)})
    np.testing.assert_equal(actual, encode_columns(HOUSES))


def test_encode_table_ignores_file_format(encode_columns, tmp_path):
    pd.DataFrame(HOUSES).to_parquet(tmp_path / "table.parquet")
    table = read_table(tmp_path / "table.parquet", TableFormat())
    actual = fit_features(table, np.arange(len(table))).encode_table(table).inputs
    np.testing.assert_equal(actual, encode_columns(HOUSES))


def test_encode_table_encodes_rows_independently(make_table, fit_columns):
    features = fit_columns(HOUSES)
    expected = features.encode_table(make_table(HOUSES)).inputs
    row = {name: HOUSES[name][2:3] for name in ("sold", "area", "country", "garden")}
    actual = features.encode_table(make_table(row | {"extra": ["?"]})).inputs
    np.testing.assert_equal(actual["numbers"], expected["numbers"][2:3])
    np.testing.assert_equal(actual["categories"], expected["categories"][2:3])


def test_encode_table_names_missing_columns(make_table, fit_columns):
    features = fit_columns(HOUSES)
    with pytest.raises(DataError, match=r"lacks .*'area', 'garden', 'sold'"):
        features.encode_table(make_table({"country": ["DE"]}))


def test_encode_table_forwards_reader_notes(make_table, fit_columns):
    columns = {"a": [1, None, 3], "b": [4, None, 6]}
    inputs, _, notes = fit_columns(columns).encode_table(make_table(columns))
    assert (len(inputs["numbers"]), notes) == (2, ["Blank rows skipped: 1."])


def test_encode_table_flags_out_of_range_numbers_and_dates(make_table, fit_columns):
    features = fit_columns({"x": [1, 2, 3], "sold": ["2020-01-01", "2020-06-01", "2021-01-01"]})
    columns = {"x": [1, 3, None, 0.9, 3.1, 2], "sold": ["2021-01-01"] * 5 + ["2021-01-02"]}
    actual = features.encode_table(make_table(columns)).extrapolated
    assert actual.tolist() == [False] * 3 + [True] * 3


def test_encode_table_assigns_one_fold_only_to_infrequent_duplicates(encode_columns):
    folds = encode_columns({"x": [*range(1, 51)] * 3 + [0] * 50})["folds"] % 5
    assert folds[:50].tolist() == folds[50:100].tolist() == folds[100:150].tolist()
    assert len(set(folds[:50])) == len(set(folds[150:])) == 5
