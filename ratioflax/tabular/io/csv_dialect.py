"""Detection of the field separator and the header from the first lines of a delimited text."""

import collections
import csv
import re
from collections.abc import Sequence
from typing import NamedTuple

from ratioflax.tabular.columns import normalize_text

SEPARATORS = ("\t", ";", "|", ",")
"""In order of preference. The comma is last, because it also occurs in numbers and in names."""

_NUMBER_PATTERN = re.compile(r"[-+]?[\d.,]*\d")
_PLACEHOLDER = "\x1f"


class CsvDialect(NamedTuple):
    """The layout of a delimited text.

    Attributes:
        separator: The field separator.
        header_index: The number of lines above the header.
        headers: The cells of the header.
    """

    separator: str
    header_index: int
    headers: list[str]


def detect_csv_dialect(
    lines: Sequence[str], separators: Sequence[str], required_columns: Sequence[str]
) -> CsvDialect:
    """Returns the dialect that finds the most required columns, and then fits the most lines.

    Args:
        lines: The first lines of the text. At least one has a non-empty cell.
        separators: The candidate separators, in order of preference.
        required_columns: Names that the header is known to contain.
    """
    names, candidates = set(map(normalize_text, required_columns)), []
    for separator in separators:
        line_indices, records = zip(*_parse_records(lines, separator).items(), strict=True)
        start = _find_header_index(records, names)
        headers, widths = records[start], list(map(len, records[start:]))
        consistency = 2 * widths.count(len(headers)) - len(widths)
        score = (_count_names(headers, names), len(headers) > 1, consistency)
        candidates.append((score, CsvDialect(separator, line_indices[start], headers)))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def has_unclosed_quote(line: str, separator: str) -> bool:
    """Returns whether a quoted cell continues on the next line. An odd quote may mean inches."""
    return line.count('"') % 2 == 1 and max(_parse_records([line, "next"], separator)) == 0


def _parse_records(lines: Sequence[str], separator: str) -> dict[int, list[str]]:
    """Returns the cells of each non-blank record, by the index of its first line."""
    # The csv module limits the length of a cell, and requires a one-character delimiter.
    csv_lines = (line[: csv.field_size_limit()].replace(separator, _PLACEHOLDER) for line in lines)
    reader = csv.reader(csv_lines, delimiter=_PLACEHOLDER, skipinitialspace=True)
    records, line_index = {}, 0
    for cells in reader:
        if any(cell.strip() for cell in cells):
            records[line_index] = [cell.replace(_PLACEHOLDER, separator).strip() for cell in cells]
        line_index = reader.line_num
    return records or {0: [""]}


def _find_header_index(records: Sequence[list[str]], names: set[str]) -> int:
    """Returns the index of the first record with the most `names`.

    Of those, one with a non-empty cell above every non-empty column but the first is preferred.
    """
    cell_counts = collections.Counter[int]()
    for cells in records:
        cell_counts[len(cells)] += len(cells)
    ((width, _),) = cell_counts.most_common(1)
    body = [cells for cells in records if len(cells) == width]
    used_indices = [i for i in range(width) if any(cells[i] for cells in body)]

    def score_record(cells: list[str]) -> tuple[int, bool]:
        is_named = [i == 0 or bool(cells[i]) for i in used_indices] if len(cells) == width else []
        return _count_names(cells, names), bool(is_named) and all(is_named)

    index, headers = max(enumerate(records), key=lambda item: score_record(item[1]))
    # Below a malformed header, a data row scores best. Its numeric cells identify it.
    is_data_row = not _count_names(headers, names) and any(map(_NUMBER_PATTERN.fullmatch, headers))
    if index and is_data_row and 2 * sum(map(bool, records[index - 1])) >= len(used_indices):
        return index - 1
    return index


def _count_names(cells: Sequence[str], names: set[str]) -> int:
    return len(names.intersection(map(normalize_text, cells)))
