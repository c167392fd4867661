"""Loading of a delimited text into DuckDB, without its title, blank lines and footer."""

import collections
import csv
import glob
import itertools
import re
import string
import tempfile
from collections.abc import Iterator
from pathlib import Path

from duckdb import DuckDBPyConnection, InvalidInputException

from ratioflax.errors import DataError
from ratioflax.tabular.columns import ReadContext, quote_sql
from ratioflax.tabular.io import csv_dialect
from ratioflax.tabular.table import TITLE_HINT, check_column_count

_HEAD_LINE_COUNT = 200
_MAX_RECORD_LENGTH = 2_000_000
_QUOTE_HINT = (
    "Check for a quote that is never closed, or that doesn't enclose its entire cell. Inside a "
    'quoted cell, a quote is escaped by doubling it: """Big"" shop".'
)
_FIELD_COUNT_HINT = (
    f"Quote cells that contain the separator, or set data.separator. {TITLE_HINT} "
    "For a footer, set data.skip_footer."
)


def load_delimited_text(
    database: DuckDBPyConnection, lines: Iterator[str], context: ReadContext, separator: str | None
) -> list[str]:
    """Creates the table `cells` with the text of each cell below the header. Returns the headers.

    Args:
        database: An empty database.
        lines: The text, each line with its newline.
        context: The format options. The training table's separator and title length are candidates.
            Its `separator` and `notes` are set.
        separator: The field separator, or None to detect it.
    """
    source_name, training_format = context.source_name, context.training_format
    lines = itertools.dropwhile(_is_blank, itertools.islice(lines, context.format.skip_rows, None))
    head = list(itertools.islice(lines, _HEAD_LINE_COUNT + training_format.skip_rows))
    candidates = [*filter(None, [training_format.separator]), *csv_dialect.SEPARATORS]
    if head and (declaration := re.match(r'"?sep=(.)"?[\s,;]*$', head[0], re.IGNORECASE)):
        candidates, head = [declaration[1]], head[1:]
    if all(map(_is_blank, head)):
        raise DataError(f"{source_name} is empty.")
    candidates = [separator] if separator else candidates
    with tempfile.TemporaryDirectory() as directory:
        body_path = Path(directory, "body.csv")
        try:
            dialect = csv_dialect.detect_csv_dialect(head, candidates, context.required_columns)
            check_column_count(len(dialect.headers), source_name)
            lines = itertools.chain(head[dialect.header_index :], lines)
            blank_count = _write_body(_join_records(lines, dialect.separator), body_path, context)
            _load_body(database, body_path, dialect, source_name)
        except (csv.Error, InvalidInputException) as error:
            raise DataError(f"Can't split {source_name} into cells. {_QUOTE_HINT}") from error
    if len(fields := database.table("cells").columns) > 1:
        blank_sql = " AND ".join(f"coalesce(trim({field}), '') = ''" for field in fields)
        blank_count += database.execute(f"DELETE FROM cells WHERE {blank_sql}").fetchall()[0][0]
    counts = {"Lines above the header": dialect.header_index, "Blank rows": blank_count}
    context.notes = tuple(f"{kind} skipped: {count:,}." for kind, count in counts.items() if count)
    context.separator = dialect.separator
    return dialect.headers


def _is_blank(line: str) -> bool:
    return not line.strip('"' + "".join(csv_dialect.SEPARATORS) + string.whitespace)


def _join_records(lines: Iterator[str], separator: str) -> Iterator[str]:
    """Yields the text of each record, which spans several lines if a quoted cell does."""
    for line in lines:
        if csv_dialect.has_unclosed_quote(line, separator):
            record_lines = [line]
            for continuation in lines:
                record_lines.append(continuation)
                if continuation.count('"') % 2:
                    break
            line = "".join(record_lines)
        yield line


def _write_body(records: Iterator[str], body_path: Path, context: ReadContext) -> int:
    """Writes the non-blank records between header and footer. Returns the number of blank ones."""
    source_name, footer_length = context.source_name, context.format.skip_footer or 0
    footer, blank_count = collections.deque[str](), 0
    with body_path.open("w", encoding="utf-8", newline="\n") as file:
        for record in itertools.islice(records, 1, None):
            if len(record) > _MAX_RECORD_LENGTH:
                raise DataError(f"{source_name} has a row of over 2 MB, the limit. {_QUOTE_HINT}")
            if record.isspace():
                blank_count += 1
                continue
            footer.append(record)
            if len(footer) > footer_length:
                file.write(footer.popleft())
    return blank_count


def _load_body(
    database: DuckDBPyConnection, body_path: Path, dialect: csv_dialect.CsvDialect, source_name: str
) -> None:
    fields = ", ".join(f"column{i}: 'VARCHAR'" for i in range(len(dialect.headers)))
    database.execute(
        f"""CREATE TABLE cells AS FROM read_csv(
            {quote_sql(glob.escape(str(body_path)))}, auto_detect = false, header = false,
            columns = {{{fields}}}, sep = {quote_sql(dialect.separator)}, quote = '"', escape = '"',
            hive_partitioning = false, store_rejects = true, rejects_limit = 1)"""
    )
    rejects = database.sql("SELECT line, csv_line, error_message FROM reject_errors").fetchall()
    if rejects:
        row_number, text, reason = min(rejects)
        raise DataError(
            f"Row {row_number} of {source_name} doesn't match the header: {text.strip()[:80]!r} "
            f"({reason.strip()}). {_QUOTE_HINT if 'quote' in reason else _FIELD_COUNT_HINT}"
        )
