"""Reading of a table from a file in any supported format, or from a data frame."""

import glob
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import duckdb
import numpy as np
from numpy.typing import ArrayLike
from python_calamine import CalamineError

from ratioflax.errors import DataError
from ratioflax.tabular.columns import ReadContext, TableFormat
from ratioflax.tabular.io.decompression import DECOMPRESSION_ERRORS, read_text_lines
from ratioflax.tabular.io.delimited import load_delimited_text
from ratioflax.tabular.io.workbook import read_sheet_lines
from ratioflax.tabular.parsing.summary_rows import find_summary_rows
from ratioflax.tabular.table import Table, build_table, check_column_count, open_database

_PARQUET_SUFFIXES = (".parquet", ".pq")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_UNSUPPORTED_SUFFIXES = (".json", ".jsonl", ".feather", ".arrow", ".zst", ".7z", ".numbers")
_NUMERIC_SQL_TYPE = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\)")
_FRAME_NAME = "The data frame"


class ArrowTable(Protocol):
    """A pandas, Polars or Arrow table."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


type Frame = ArrowTable | Mapping[str, ArrayLike]


def read_table(
    source: Path | Frame,
    table_format: TableFormat,
    *,
    training_format: TableFormat | None = None,
    required_columns: Sequence[str] = (),
) -> Table:
    """Reads a table, and detects each format option that is unambiguous.

    Titles, blank rows and summary rows are skipped in text files and workbooks. Parquet files and
    data frames keep every row.

    Args:
        source: The path of a Parquet file, a workbook or a delimited text, as its suffix says. Or a
            pandas, Polars or Arrow table, or a mapping from column names to arrays.
        table_format: The format options of this table.
        training_format: The format options that a run was trained with. They only resolve
            ambiguities, so this table may have another format.
        required_columns: Columns that the caller will use. They help to find the sheet and header.
    """
    source_name = str(source) if isinstance(source, Path) else _FRAME_NAME
    training_format, database = training_format or TableFormat(), open_database()
    context = ReadContext(source_name, table_format, training_format, required_columns)
    try:
        if isinstance(source, Path):
            headers = _load_file(database, source, context)
        else:
            headers = _load_frame(database, source)
    except (duckdb.Error, CalamineError, *DECOMPRESSION_ERRORS) as error:
        raise DataError(f"{source_name} can't be read: {str(error).splitlines()[0]}") from None
    table = build_table(database, headers, context)

    is_spreadsheet = isinstance(source, Path) and source.suffix.lower() not in _PARQUET_SUFFIXES
    if is_spreadsheet and table_format.skip_footer != 0:
        is_summary = find_summary_rows(table, source_name, strict=table_format.skip_footer is None)
        if is_summary.any():
            row_ids = database.sql("SELECT rowid FROM cells").fetchnumpy()["rowid"]
            database.execute("DELETE FROM cells WHERE rowid IN ?", [row_ids[is_summary].tolist()])
            summary = f"{is_summary.sum():,}, first row {is_summary.argmax() + 1}"
            hint = "To keep them, set data.skip_footer=0."
            context.notes += (f"Rows of totals skipped: {summary}. {hint}",)
            return build_table(database, headers, context)
    return table


def _load_file(database: duckdb.DuckDBPyConnection, path: Path, context: ReadContext) -> list[str]:
    """Creates the table `cells` from a file, and returns the headers."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise DataError(f"There is no file at {path}.")
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise DataError(f"{path} has an unsupported format: save it as CSV, Excel or Parquet.")
    if suffix in _PARQUET_SUFFIXES:
        pattern = glob.escape(str(path.absolute()))
        return _load_relation(database.read_parquet(pattern, hive_partitioning=False), str(path))
    if suffix in _WORKBOOK_SUFFIXES:
        headers = load_delimited_text(database, read_sheet_lines(path, context), context, ",")
        context.separator = None  # a workbook stores numbers as numbers
        return headers
    lines = read_text_lines(path, context)
    return load_delimited_text(database, lines, context, context.format.separator)


def _load_frame(database: duckdb.DuckDBPyConnection, frame: Frame) -> list[str]:
    if isinstance(frame, Mapping):
        frame = {name: np.ascontiguousarray(values) for name, values in frame.items()}
        headers = list(frame)
    elif hasattr(frame, "__arrow_c_stream__"):
        headers = getattr(frame, "column_names", getattr(frame, "columns", []))
    else:
        type_name = type(frame).__name__
        raise DataError(f"Expected a path, or a pandas, Polars or Arrow table, got {type_name}.")
    column_names = _load_relation(database.register("frame", frame).table("frame"), _FRAME_NAME)
    database.unregister("frame")
    # DuckDB renames duplicate columns, which would hide the duplicates from `build_table`.
    return [str(header) for header in headers] or column_names


def _load_relation(relation: duckdb.DuckDBPyRelation, source_name: str) -> list[str]:
    """Creates `cells` with numbers unchanged, durations in seconds, and other values as text."""
    check_column_count(len(relation.columns), source_name)
    fields = []
    for position, sql_type in enumerate(map(str, relation.types), 1):
        field = f"#{position}"
        if sql_type == "INTERVAL":
            field = f"epoch({field})"
        elif not _NUMERIC_SQL_TYPE.fullmatch(sql_type):
            field = f"{field}::VARCHAR"
        fields.append(f"{field} AS column{position}")
    relation.select(", ".join(fields)).create("cells")
    return relation.columns
