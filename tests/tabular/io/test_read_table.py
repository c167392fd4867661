import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from ratioflax.errors import DataError
from ratioflax.tabular.columns import TableFormat
from ratioflax.tabular.io.read_table import read_table

MATRIX = np.arange(6.0).reshape(3, 2)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("{}", "table.json", "save it as CSV"),
        ("PK", "table.xlsx", "can't be read"),
        ("city,area,price\nKöln,50.5,100\n", "table.parquet", "can't be read"),
    ],
)
def test_read_table_rejects_corrupt_or_unsupported_file(read_content, content, name, message):
    with pytest.raises(DataError, match=message):
        read_content(content, name)


def test_read_table_rejects_missing_file(tmp_path):
    with pytest.raises(DataError, match="no file"):
        read_table(tmp_path / "absent.csv", TableFormat())


def test_read_table_ignores_decimal_option_for_parquet_numbers(tmp_path):
    frame = pd.DataFrame({'a "b"; --': [1.5, None], "n": [1, 2], "text": ["2,5", None]})
    frame.to_parquet(tmp_path / "table.parquet")
    table = read_table(tmp_path / "table.parquet", TableFormat(decimal=","))
    np.testing.assert_array_equal(table.parse_numbers('a "b"; --'), [1.5, np.nan])
    np.testing.assert_array_equal(table.parse_numbers("text"), [2.5, np.nan])


@pytest.mark.parametrize("convert_frame", [pd.DataFrame, pl.from_pandas, pa.table])
def test_read_table_keeps_every_row_of_frame(convert_frame):
    frame = pd.DataFrame(
        {
            "city": pd.Categorical(["Ulm", None, "Total"]),
            "n": pd.array([1, pd.NA, 1], "Int64"),
            "lap": pd.to_timedelta([1.5, None, 1.5], "s"),
        }
    )
    table = read_table(convert_frame(frame), TableFormat())
    assert table["city"].get_raw_text().tolist() == ["Ulm", "", "Total"]
    np.testing.assert_array_equal(table.parse_numbers("n"), [1, np.nan, 1])
    np.testing.assert_array_equal(table.parse_numbers("lap"), [1.5, np.nan, 1.5])


@pytest.mark.parametrize(
    ("frame", "name", "expected"),
    [({"a": MATRIX[:, 1]}, "a", [1, 3, 5]), (pd.DataFrame(MATRIX)[::-1], "1", [5, 3, 1])],
)
def test_read_table_accepts_strided_columns(frame, name, expected):
    assert read_table(frame, TableFormat()).parse_numbers(name).tolist() == expected


@pytest.mark.parametrize(
    ("frame", "message"),
    [(pd.DataFrame(MATRIX, columns=["a", "A"]), "two columns named 'A'"), (MATRIX, "got ndarray")],
)
def test_read_table_rejects_invalid_frame(frame, message):
    with pytest.raises(DataError, match=message):
        read_table(frame, TableFormat())
