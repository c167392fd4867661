"""An in-memory table, whose cells are stored in a private DuckDB database."""

import dataclasses
import hashlib
from collections.abc import Mapping

from duckdb import DuckDBPyConnection, connect

from ratioflax.errors import DataError, make_unknown_name_error
from ratioflax.tabular.columns import Column, Floats, ReadContext, normalize_text
from ratioflax.tabular.parsing.numbers import parse_numbers

MAX_COLUMN_COUNT = 2000
UNNAMED_HEADER = "(unnamed)"
TITLE_HINT = "If there is a title above the header, set data.skip_rows to its number of lines."


@dataclasses.dataclass(frozen=True)
class Table:
    """An in-memory table. Column lookup ignores case and extra whitespace.

    Attributes:
        columns: The columns, by normalised name.
        row_count: The number of rows.
        notes: Messages from the reader for the user, such as counts of skipped rows.
    """

    columns: Mapping[str, Column]
    row_count: int
    notes: tuple[str, ...]

    def __len__(self) -> int:
        return self.row_count

    def __contains__(self, name: str) -> bool:
        return normalize_text(name) in self.columns

    def __getitem__(self, name: str) -> Column:
        if name not in self:
            raise make_unknown_name_error("column", name, self.names)
        return self.columns[normalize_text(name)]

    @property
    def names(self) -> tuple[str, ...]:
        """The headers, in file order."""
        return tuple(column.name for column in self.columns.values())

    def find_header(self, name: str) -> str:
        """Returns the header that matches `name`, as the file spells it."""
        return self[name].name

    def parse_numbers(self, name: str) -> Floats:
        """Returns a column as numbers, NaN where missing. Raises `DataError` for other text."""
        return parse_numbers(self[name]).values.copy()

    def compute_fingerprint(self) -> str:
        """Returns a hash of the cells that is independent of path, separator and column order."""
        digest = hashlib.sha256()
        for name, column in sorted(self.columns.items()):
            text = "\x1f".join(column.get_raw_text())
            digest.update(f"{name}\0{text}\0".encode())
        return digest.hexdigest()


def build_table(database: DuckDBPyConnection, headers: list[str], context: ReadContext) -> Table:
    """Wraps the database table `cells`. Only the first column, as an index, may lack a header.

    Args:
        database: Contains `cells`, with one field for each header.
        headers: The column names.
        context: The table's context. Its `column_cells` and `decimal_marks` are reset.
    """
    row_count, source_name = len(database.table("cells")), context.source_name
    if not row_count:
        raise DataError(f"{source_name} has a header but no rows.")
    columns: dict[str, Column] = {}
    for position, header in enumerate(headers, 1):
        cells = database.sql(f"SELECT rowid AS position, #{position} AS cell FROM cells")
        column = Column(header.strip() or UNNAMED_HEADER, cells, context)
        if not header.strip():
            if column.factorize_labels()[0] == [""]:
                continue
            if columns:
                raise DataError(f"Column {position} of {source_name} has no header. {TITLE_HINT}")
        if columns.setdefault(normalize_text(column.name), column) is not column:
            raise DataError(
                f"{source_name} has two columns named {column.name!r}, ignoring case and "
                f"whitespace. Rename one. {TITLE_HINT}"
            )
    context.column_cells = [column.cells for column in columns.values()]
    context.decimal_marks = None
    return Table(columns, row_count, context.notes)


def open_database() -> DuckDBPyConnection:
    """Returns an in-memory database that downloads no extensions and writes no temporary files."""
    no_extensions = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    database = connect(config={**no_extensions, "temp_directory": ""})
    database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    return database


def check_column_count(count: int, source_name: str) -> None:
    """Raises `DataError` if `count` exceeds `MAX_COLUMN_COUNT`."""
    if count > MAX_COLUMN_COUNT:
        raise DataError(f"{source_name} has {count:,} columns; the limit is {MAX_COLUMN_COUNT:,}.")
