import numpy as np
import pandas as pd
import pydantic
import pytest

from ratioflax.errors import DataError
from ratioflax.tabular.columns import TableFormat
from ratioflax.tabular.features.encoder import fit_features
from ratioflax.tabular.io.read_table import read_table
from ratioflax.tabular.splits import (
    SplitConfig,
    choose_default_split,
    describe_split_risk,
    split_rows,
)

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 300))
DAYS = pd.Timestamp("2020-01-01") + pd.to_timedelta(RNG.integers(100, size=300), "D")
SKEWED_LABELS = np.repeat(["a", "b", "c"], [298, 1, 1])


def make_arguments(columns, exclude=()):
    """Returns the table, its features and its row indices, which every split function takes."""
    table = read_table(pd.DataFrame({"x": X, "y": Y} | columns), TableFormat())
    row_indices = np.arange(len(table))
    return table, fit_features(table, row_indices, exclude=["y", *exclude]), row_indices


def split_columns(columns, split=None, seed=0, exclude=()):
    """Returns the training, validation and test indices, and asserts that they are a partition."""
    arguments = make_arguments(columns, exclude)
    split = split or choose_default_split(*arguments)
    splits = split_rows(*arguments, split, targets=["y"], fractions=[0.1, 0.2], seed=seed)
    assert sorted(np.concatenate(splits)) == list(arguments[2])
    return splits


def count_leaked_values(values, splits):
    """Returns the number of occurrences of a distinct value in a second or third split."""
    values = np.asarray(values)
    return sum(len(set(values[indices])) for indices in splits) - len(set(values))


def test_split_rows_respects_fractions_and_seed():
    assert list(map(len, split_columns({}))) == [210, 30, 60]
    np.testing.assert_equal(split_columns({}), split_columns({}))
    assert set(split_columns({})[2]) != set(split_columns({}, seed=1)[2])


def test_split_rows_holds_out_latest_rows_of_latest_date_column():
    sold, born = DAYS.where(np.arange(300) > 4), DAYS[::-1] - pd.Timedelta(days=9999)
    train, validation, test = split_columns({"born": born, "sold": sold})
    assert sold[train].max() < sold[validation].min() <= sold[validation].max() < sold[test].min()
    assert set(range(5)) <= set(train)
    assert len(test) == pytest.approx(60, abs=4)


@pytest.mark.parametrize("times", [DAYS, np.arange(300)[::-1]])
def test_split_rows_accepts_time_column_that_is_not_a_feature(times):
    train, _, test = split_columns({"id": times}, SplitConfig(time="ID"), exclude=["id"])
    assert times[train].max() < times[test].min()


def test_split_rows_keeps_duplicates_together_regardless_of_id():
    source_ids = RNG.permutation(300) // 3
    columns = {"id": np.arange(300), "x": X[source_ids], "y": Y[source_ids]}
    assert count_leaked_values(source_ids, split_columns(columns)) == 0
    shop = RNG.integers(250, size=300)
    splits = split_columns(columns | {"shop": shop}, SplitConfig(group="shop"), exclude=["shop"])
    assert count_leaked_values(source_ids, splits) == count_leaked_values(shop, splits) == 0


def test_split_rows_separates_rows_that_are_equal_by_chance():
    x, y = RNG.integers(3, size=(2, 300))
    assert all(len(set((3 * x + y)[indices])) >= 8 for indices in split_columns({"x": x, "y": y}))


def test_split_rows_keeps_groups_together_except_empty_cells():
    person = np.where(np.arange(300) < 100, "", [f"p{i % 40}" for i in range(300)])
    splits = split_columns({"person": person}, SplitConfig(group="person"))
    assert count_leaked_values(person, splits) == 2
    assert all("" in person[indices] for indices in splits)


@pytest.mark.parametrize("seed", range(4))
def test_split_rows_returns_no_empty_split(seed):
    assert all(map(len, split_columns({"kind": SKEWED_LABELS}, SplitConfig(group="kind"), seed)))


@pytest.mark.parametrize(
    ("cells", "split", "message"),
    [
        (X > 0, SplitConfig(group="kind"), "2 distinct values of 'kind', which are too few"),
        (SKEWED_LABELS, SplitConfig(time="kind"), "needs dates or numbers"),
    ],
)
def test_split_rows_rejects_unsuitable_column(cells, split, message):
    with pytest.raises(DataError, match=message):
        split_columns({"kind": cells}, split)


@pytest.mark.parametrize(
    ("columns", "expected_time"),
    [
        ({"saleDate": 2000 + np.arange(300) / 12}, "saleDate"),
        ({"updates": np.arange(300) / 12}, None),
        ({"sold": DAYS[np.arange(300) % 2]}, None),
    ],
)
def test_choose_default_split_detects_time_column(columns, expected_time):
    assert choose_default_split(*make_arguments(columns)) == SplitConfig(time=expected_time)


@pytest.mark.parametrize(("start", "expects_hint"), [(45_000, True), (20_000, False)])
def test_describe_split_risk_reports_possible_serial_dates(start, expects_hint):
    hint = describe_split_risk(*make_arguments({"sold": start + np.arange(300)}), SplitConfig())
    assert ("'sold' contains spreadsheet day numbers" in (hint or "")) == expects_hint


def test_describe_split_risk_names_config_option():
    columns = {"PatientID": np.arange(300) // 5, "year": 2000 + np.arange(300) % 5}
    arguments = make_arguments(columns)
    assert "data.split.group=PatientID" in describe_split_risk(*arguments, SplitConfig())
    assert "data.split.time=year" in describe_split_risk(*arguments, SplitConfig())
    assert describe_split_risk(*arguments, SplitConfig(group="PatientID")) is None


def test_describe_split_risk_ignores_ordinary_columns():
    arguments = make_arguments({"rooms": np.arange(300) // 5, "kind": list("abc") * 100})
    assert describe_split_risk(*arguments, SplitConfig()) is None


@pytest.mark.parametrize("config", ["random", {"time": "sold"}, {"group": "id"}])
def test_split_config_round_trips(config):
    assert SplitConfig.model_validate(config).model_dump() == config


@pytest.mark.parametrize("config", ["time", {"time": "a", "group": "b"}, {"date": "a"}])
def test_split_config_rejects_invalid_value(config):
    with pytest.raises(pydantic.ValidationError):
        SplitConfig.model_validate(config)
