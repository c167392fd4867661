import numpy as np
import pytest

from ratioflax.errors import DataError
from ratioflax.tabular.parsing.dates import parse_dates


def convert_to_seconds(iso_dates):
    return np.array(iso_dates, "datetime64[s]").astype(float).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["02.01.2024", "13.01.24"], ["2024-01-02", "2024-01-13"]),
        (["1/2/24", "1/31/2024 1:05 PM"], ["2024-01-02", "2024-01-31T13:05"]),
        (["2 Jan 2024", "January 13, 2024", "2024/03/01"], ["2024-01-02", "2024-01-13", "2024-03"]),
        (["2024-01-02T01:00:00+01:00", "2024-03-01 00:30"], ["2024-01-02", "2024-03-01T00:30"]),
        (["02/2023", "2023-11", "Feb 2023"], ["2023-02", "2023-11", "2023-02"]),
        (["2023Q1", "2023-q4", "Q2 2024"], ["2023-01", "2023-10", "2024-04"]),
        (["09-Feb-23", "9-Feb-1999", "20240131"], ["2023-02-09", "1999-02-09", "2024-01-31"]),
    ],
)
def test_parse_dates_detects_common_formats(read_cells, cells, expected):
    assert parse_dates(read_cells(cells)["x"]).seconds.tolist() == convert_to_seconds(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "training_order", "options", "expected"),
    [
        ("31/01/2024", "year first", {}, "2024-01-31"),
        ("31/01/2024", "month first", {}, "2024-01-31"),
        ("01/02/2024", "day first", {}, "2024-02-01"),
        ("01/02/2024", "month first", {}, "2024-01-02"),
        ("01/02/24", None, {"date_format": "%d/%m/%y"}, "2024-02-01"),
        ("01/02/24", None, {"training": {"date_format": "%m/%d/%y"}}, "2024-01-02"),
        ("31.01.2024", None, {"training": {"date_format": "%m/%d/%y"}}, "2024-01-31"),
    ],
)
def test_parse_dates_resolves_order_by_column_then_training(
    read_cells, cell, training_order, options, expected
):
    actual = parse_dates(read_cells([cell], **options)["x"], training_order)
    assert actual.seconds.tolist() == convert_to_seconds([expected])


@pytest.mark.parametrize("cell", ["01/02/2024", "31/01/24"])
def test_parse_dates_rejects_ambiguous_order(read_cells, cell):
    with pytest.raises(DataError, match=r"could have the .* first.*data.date_format"):
        parse_dates(read_cells([cell])["x"], "year first")


def test_parse_dates_rejects_mismatch_with_date_format(read_cells):
    with pytest.raises(DataError, match="can't be parsed as a date"):
        parse_dates(read_cells(["31/01/2024"], date_format="%m/%d/%Y")["x"])
