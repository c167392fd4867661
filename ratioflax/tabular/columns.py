"""A table's column, and the format options that determine how its cells are parsed."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import Literal, Self

import duckdb
import numpy as np
import pydantic
from numpy.typing import NDArray
from pydantic import Field

from ratioflax.errors import DataError

type Floats = NDArray[np.float64]
type Mask = NDArray[np.bool_]
type RowIndices = NDArray[np.intp]

# Missing-value markers of numeric, date and boolean columns only. In a text column, NA is Namibia.
MISSING_MARKERS = (
    *("", "na", "n/a", "<na>", "nan", "nat", "null", "none", "\\n"),
    *("#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"),
)

TRIMMED_SQL = "trim(cell::VARCHAR, ' \t\n\u00a0\u202f')"
"""SQL for a cell's text without leading and trailing whitespace."""


class TableFormat(pydantic.BaseModel, use_attribute_docstrings=True):
    """Format options for what can't be detected from a table file. Each field is a config key."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    sheet: str | None = None
    """The name of the workbook sheet to read."""
    separator: str | None = Field(default=None, min_length=1)
    """The field separator. By default , ; | or a tab."""
    encoding: str | None = None
    """The text encoding, if it isn't UTF-8, UTF-16 or cp1252."""
    skip_rows: int = Field(default=0, ge=0, lt=2**31)
    """The number of lines to skip above the header."""
    skip_footer: int | None = Field(default=None, ge=0, lt=2**31)
    """The number of lines to skip at the end. 0 keeps every row, including totals."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, if the numbers are ambiguous."""
    thousands: Literal[",", ".", "'", " "] | None = None
    """The thousands separator."""
    units: tuple[str, ...] = ()
    """Unit strings to strip from numbers."""
    missing: tuple[str, ...] = ()
    """Additional missing-value markers."""
    date_format: str | None = None
    """The `strptime` format of dates, such as %d/%m/%Y."""

    @property
    def decimal_mark(self) -> str | None:
        """The decimal mark that `decimal` specifies or `thousands` implies, if any."""
        return self.decimal or {".": ",", ",": "."}.get(self.thousands or "")

    @pydantic.field_validator("units", "missing", mode="before")
    @classmethod
    def _wrap_scalar(cls, value: object) -> object:
        return (value,) if isinstance(value, str | int | float) else value

    @pydantic.model_validator(mode="after")
    def _check_decimal_differs_from_thousands(self) -> Self:
        if self.decimal and self.decimal == self.thousands:
            raise ValueError(f"data.decimal and data.thousands must differ, got {self.decimal!r}")
        return self


@dataclasses.dataclass(eq=False)
class ReadContext:
    """The options and the table-wide state that the reader and the cell parsers share.

    Attributes:
        source_name: The table's name in error messages.
        format: The format options of this table.
        training_format: The format options of the training table. They only resolve ambiguities.
        required_columns: Names that the header is known to contain.
        separator: The field separator, or None if the source stores numbers as numbers.
        notes: The reader's messages for the user, which become `Table.notes`.
        column_cells: `Column.cells` of every column.
        decimal_marks: The decimal marks of the unambiguous columns. None until first needed.
    """

    source_name: str
    format: TableFormat
    training_format: TableFormat
    required_columns: Sequence[str]
    separator: str | None = None
    notes: tuple[str, ...] = ()
    column_cells: Sequence[duckdb.DuckDBPyRelation] = dataclasses.field(default=(), repr=False)
    decimal_marks: set[str] | None = None

    @property
    def missing_markers(self) -> tuple[str, ...]:
        """The user-defined missing-value markers."""
        return self.format.missing or self.training_format.missing


def normalize_text(text: str) -> str:
    """Returns `text` case-folded and with whitespace collapsed, for comparing names and labels."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def split_words(header: str) -> set[str]:
    """Returns the lower-case words of a header such as `sale_date` or `CustomerID`."""
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", header)}


def quote_sql(text: str) -> str:
    """Returns `text` as an SQL string literal."""
    return str(duckdb.ConstantExpression(text))


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """One column of a table. Its cells are parsed on demand, inside the database.

    Attributes:
        name: The header.
        cells: A relation with the fields `position` and `cell`, in row order.
        context: The format options and state of the table.
    """

    name: str
    cells: duckdb.DuckDBPyRelation
    context: ReadContext

    @property
    def is_text(self) -> bool:
        """Whether the cells are stored as text rather than as numbers."""
        return str(self.cells.types[1]) == "VARCHAR"

    @property
    def is_missing_sql(self) -> str:
        """SQL for whether `cell` is a missing value in a numeric or date column."""
        markers = (*MISSING_MARKERS, *map(normalize_text, self.context.missing_markers))
        return f"coalesce(lower({TRIMMED_SQL}) IN ({', '.join(map(quote_sql, markers))}), true)"

    def factorize_labels(self) -> tuple[list[str], NDArray[np.intp]]:
        """Returns the sorted distinct labels ("" for missing), and each row's index into them."""
        labels, codes = self._labels_and_codes
        return labels, codes.astype(np.intp)

    @functools.cached_property
    def _labels_and_codes(self) -> tuple[list[str], NDArray[np.int32]]:
        distinct_cells = self.cells.select("cell").distinct().order("cell").select("cell::VARCHAR")
        ranks = self.cells.select("position, dense_rank() OVER (ORDER BY cell) - 1 AS rank")
        markers = set(map(_normalize_label, self.context.missing_markers))
        labels = [_normalize_label(text or "") for (text,) in distinct_cells.fetchall()]
        labels = ["" if label in markers else label for label in labels]
        code_by_label = {label: code for code, label in enumerate(sorted(set(labels)))}
        code_by_rank = np.array([code_by_label[label] for label in labels], np.int32)
        return list(code_by_label), code_by_rank[ranks.order("position").fetchnumpy()["rank"]]

    def get_raw_text(self) -> NDArray[np.object_]:
        """Returns the unparsed text of every cell, with "" for NULL."""
        texts = self.cells.select("coalesce(cell::VARCHAR, '') AS text").fetchnumpy()["text"]
        return np.asarray(texts, object)

    def get_excerpt(self, row_index: int | np.intp) -> str:
        """Returns one cell's text, stripped and truncated to fit an error message."""
        ((text,),) = self.cells.select("cell::VARCHAR").limit(1, offset=int(row_index)).fetchall()
        return str(text or "").strip()[:60]

    def match_rows(self, condition_sql: str) -> Mask:
        """Returns the mask of the rows where an SQL condition on `cell` is true."""
        arrays = self.cells.select(f"coalesce({condition_sql}, false) AS is_match").fetchnumpy()
        return np.asarray(arrays["is_match"], bool)

    def parse_cells(self, value_sql: str) -> tuple[Floats, Mask]:
        """Returns the values of an SQL expression of `cell`, and the mask of invalid cells.

        A cell is invalid if the expression is NULL although the cell isn't a missing value.
        """
        invalid_sql = f"if(value IS NULL, NOT {self.is_missing_sql}, false) AS invalid"
        parsed = self.cells.select(f"cell, {value_sql} AS value")
        arrays = parsed.select(f"coalesce(value, 'NaN') AS value, {invalid_sql}").fetchnumpy()
        return np.asarray(arrays["value"], np.float64), np.asarray(arrays["invalid"], bool)

    def make_error(self, invalid: Mask, problem: str, hint: str) -> DataError:
        """Returns an error that quotes the first cell in the mask `invalid`."""
        row_index = invalid.argmax()
        count_text = f" ({invalid.sum():,} such cells)" if invalid.sum() > 1 else ""
        cell_text = f"{self.get_excerpt(row_index)!r} in row {row_index + 1}"
        return DataError(f"Column {self.name!r} has {cell_text}, {problem}{count_text}. {hint}")


def _normalize_label(text: str) -> str:
    """Normalises `text`, and strips an integer's zero padding so that 07, 7 and 7.0 are equal."""
    label = normalize_text(text)
    integer = re.fullmatch(r"(-?)0*(\d{1,30})(?:\.0+)?", label)
    return integer[1] + integer[2] if integer else label
