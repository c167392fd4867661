import datetime
import io

import numpy as np
import openpyxl
import pytest

from ratioflax.errors import ConfigError, DataError
from ratioflax.tabular.parsing.dates import parse_dates

CSV = "city,area,price\nKöln,50.5,100\nBonn,,250\nUlm,70,300\n"
ROWS = [["city", "area", "price"], ["Köln", 50.5, 100], ["Bonn", None, 250], ["Ulm", 70, 300]]


@pytest.fixture
def read_workbook(read_content):
    """A function that writes rows by sheet name to a workbook, and reads it as a table."""

    def read_workbook(sheets, **options):
        workbook, file = openpyxl.Workbook(), io.BytesIO()
        for name, rows in sheets.items():
            sheet = workbook.create_sheet(name)
            for row in rows:
                sheet.append(row)
        workbook.save(file)
        return read_content(file.getvalue(), "table.xlsx", **options)

    return read_workbook


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sheets", "options"),
    [
        ({"notes": [["Read me"], ["Made by us"]], "data": ROWS}, {}),
        ({"data": [["Sales"], [], *([None, *row] for row in ROWS)]}, {}),
        ({"a": [["x", "y"], [1, 2]], "b": ROWS}, {"required_columns": ["price"]}),
        ({"old": ROWS[:3], "new": ROWS}, {"sheet": "NEW"}),
        ({"old": ROWS[:3], "new": ROWS}, {"training": {"sheet": "new"}}),
    ],
)
def test_workbook_selects_sheet_with_table(read_workbook, read_content, sheets, options):
    expected = read_content(CSV).compute_fingerprint()
    assert read_workbook(sheets, **options).compute_fingerprint() == expected


def test_workbook_rejects_ambiguous_sheet(read_workbook):
    with pytest.raises(DataError, match=r"'old', 'new'.*data.sheet"):
        read_workbook({"old": ROWS, "new": ROWS})


def test_workbook_rejects_unknown_sheet(read_workbook):
    with pytest.raises(ConfigError, match="Did you mean 'sales'"):
        read_workbook({"sales": ROWS}, sheet="sale")


@pytest.mark.parametrize("options", [{}, {"decimal": ","}, {"training": {"thousands": "."}}])
def test_workbook_preserves_typed_cell_values(read_workbook, options):
    rows = [
        ["x", "text", "sold", "lap"],
        [132.501, "1,5", datetime.date(1970, 1, 2), datetime.timedelta(hours=25)],
        ["#DIV/0!", "2,5", datetime.datetime(1970, 1, 1, 1), datetime.time(0, 15, 6)],
    ]
    table = read_workbook({"data": rows}, **options)
    np.testing.assert_array_equal(table.parse_numbers("x"), [132.501, np.nan])
    assert table.parse_numbers("text").tolist() == [1.5, 2.5]
    assert table.parse_numbers("lap").tolist() == [90_000, 906]
    assert parse_dates(table["sold"]).seconds.tolist() == [86_400, 3600]
