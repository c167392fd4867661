"""Detection of a spreadsheet's summary rows: totals, subtotals and averages."""

import re

import numpy as np

from ratioflax.errors import DataError
from ratioflax.tabular.columns import Column, Floats, Mask, RowIndices, quote_sql
from ratioflax.tabular.parsing.numbers import try_parse_numbers
from ratioflax.tabular.table import Table

_SUM_KEYWORDS = (
    r"(sub|grand)?-?tota(ls?|le|al)|sum|(zwischen|gesamt)?summe|(ins)?gesamt|somme|summ?a|razem"
)
_KEYWORDS = rf"{_SUM_KEYWORDS}|average|avg|mean|mittelwert|durchschnitt|moyenne|promedio"
_KEYWORD_PATTERN = rf"(?i)^\W*({_KEYWORDS})\b|\b({_KEYWORDS})\W*$"
_SUM_TOLERANCE = 1e-3  # Relative. The terms may have been rounded after they were summed.
_MIN_TERM_COUNT = 10  # This many numbers don't sum to the next one by chance.
_MIN_ROW_COUNT = 5  # Fewer rows, such as 1, 2 and 3, may do so in every column.
_MAX_FOOTER_ROWS = 3  # A table may end in a total, a grand total and an average.
_MAX_NESTED_SECTIONS = 100  # The number of sections that a higher-level subtotal may span.


def find_summary_rows(table: Table, source_name: str, *, strict: bool) -> Mask:
    """Returns the mask of the rows that sum or average the rows above them, whatever their label.

    A keyword such as `Total` at the start or end of a cell lowers the required evidence. It is
    never sufficient, since Total sells fuel and a house can be of Average quality.

    Args:
        table: The table.
        source_name: The table's name in error messages.
        strict: Whether to raise `DataError` for an apparent summary row whose values don't match,
            and for a comment in the last row.
    """
    columns, row_count = list(table.columns.values()), len(table)
    values = np.empty((row_count, len(columns)), order="F")
    is_text = np.empty(values.shape, bool, order="F")
    has_keyword = np.zeros(values.shape, bool, order="F")
    keyword_sql = f"regexp_matches(cell, {quote_sql(_KEYWORD_PATTERN)})"
    for i, column in enumerate(columns):
        values[:, i], is_text[:, i], _, _ = try_parse_numbers(column)
        if is_text[:, i].any():
            has_keyword[:, i] = column.match_rows(keyword_sql)
    is_empty = np.isnan(values) & ~is_text
    values[np.isinf(values)] = np.nan

    is_summary = _find_subtotals(values, np.asarray(has_keyword.any(axis=1)))
    for start in range(max(2, row_count - _MAX_FOOTER_ROWS), row_count):
        footer_rows = [row for row in range(start, row_count) if not is_summary[row]]
        data_rows = np.flatnonzero(~is_summary[:start])
        if all(_is_footer(values, data_rows, row, has_keyword[row].any()) for row in footer_rows):
            is_summary[footer_rows] = True
            break
    if not strict:
        return is_summary

    def make_row_error(row: int, column: Column, problem: str) -> DataError:
        offset = row_count - row
        action = f"Set data.skip_footer={offset}" if offset <= _MAX_FOOTER_ROWS else "Delete it"
        return DataError(
            f"Row {row + 1} of {source_name}, {column.get_excerpt(row)!r}, looks like {problem}. "
            f"{action} to exclude it, or set data.skip_footer=0 to keep every row."
        )

    for column, is_marked in zip(columns, has_keyword.T, strict=True):
        rows, is_data = np.flatnonzero(is_marked & ~is_summary), ~is_marked & ~is_summary
        if rows.size and _are_apparent_totals(column, rows, values, is_empty, is_data):
            raise make_row_error(int(rows[0]), column, "totals but doesn't match the column sums")
    has_one_cell = len(columns) > 2 and is_empty[-1, 1:].all()
    if has_one_cell and not is_summary[-1] and " " in columns[0].get_excerpt(row_count - 1):
        raise make_row_error(row_count - 1, columns[0], "a comment")
    return is_summary


def _find_subtotals(values: Floats, has_keyword: Mask) -> Mask:
    """Returns the mask of the rows that sum a section: all rows since an earlier subtotal.

    Rows without a keyword count only if the sections extend to the end of the table, which chance
    matches wouldn't.
    """
    is_subtotal, start = np.zeros(len(values), bool), 0
    section_sums: list[Floats] = []
    while (row := _find_next_subtotal(values, has_keyword, start)) is not None:
        section_sums.append(np.nansum(values[start:row], axis=0))
        is_subtotal[row], start = True, row + 1
        outer_sums = np.cumsum(section_sums[: -_MAX_NESTED_SECTIONS - 1 : -1], axis=0)[1:]
        while start < len(values) and _is_sum(values[start], outer_sums, has_keyword[start]).any():
            is_subtotal[start], start = True, start + 1
    terms = np.nan_to_num(values[:start][~is_subtotal[:start]])
    has_evidence = len(terms) >= _MIN_ROW_COUNT and np.count_nonzero(terms) >= _MIN_TERM_COUNT
    reaches_end = len(values) - start < _MAX_FOOTER_ROWS
    return is_subtotal if has_evidence and reaches_end else is_subtotal & has_keyword


def _find_next_subtotal(values: Floats, has_keyword: Mask, start: int) -> int | None:
    """Returns the index of the first row that sums the rows from `start`, searching in blocks."""
    sums, term_counts = np.zeros((2, values.shape[1]))
    offset, block_size = start, 32
    while offset < len(values):
        block_rows = slice(offset, offset + block_size)
        block, is_marked = values[block_rows], has_keyword[block_rows]
        terms = np.nan_to_num(block)
        sums_above = sums + terms.cumsum(axis=0) - terms
        counts_above = term_counts + (terms != 0).cumsum(axis=0) - (terms != 0)
        # A section's key, such as its year, is repeated in its subtotal rather than summed.
        is_key = (block == values[start]) & np.isclose(block * counts_above, sums_above)
        is_key &= counts_above > 1
        is_sum = _is_sum(np.where(is_key, np.nan, block), sums_above, is_marked)
        min_counts = np.where(is_marked | (start > 0), 1, 2)
        if (matches := np.flatnonzero(is_sum & (counts_above.max(axis=1) >= min_counts))).size:
            return offset + int(matches[0])
        sums, term_counts = sums + terms.sum(axis=0), term_counts + (terms != 0).sum(axis=0)
        offset, block_size = offset + block_size, min(2 * block_size, 4096)
    return None


def _is_sum(cells: Floats, sums: Floats, has_keyword: Mask | np.bool_) -> Mask:
    """Returns whether all numbers in a row equal `sums`, or half of them if it has a keyword."""
    is_number = np.isfinite(cells) & ((cells != 0) | (sums != 0))
    is_match = is_number & (np.abs(cells - sums) <= _SUM_TOLERANCE * np.abs(sums))
    min_count = np.maximum(1, np.where(has_keyword, 0.5, 1) * is_number.sum(axis=-1))
    return np.asarray(is_match.sum(axis=-1) >= min_count)


def _is_footer(values: Floats, data_rows: RowIndices, row: int, has_keyword: np.bool_) -> bool:
    """Returns whether the row at index `row` contains the sums or the means of `data_rows`."""
    mean_count, number_count, p_value = 0, 0, 1.0
    for cell, column in zip(values[row], values.T, strict=True):
        terms = column[data_rows]
        terms = terms[~np.isnan(terms)]
        if np.isnan(cell) or len(terms) < 2 or not np.ptp(terms):
            continue
        is_sum = abs(cell - terms.sum()) <= _SUM_TOLERANCE * abs(cell)
        has_evidence = has_keyword or np.sum(terms != 0) >= _MIN_TERM_COUNT
        if is_sum and has_evidence and abs(cell) > abs(terms).max():
            return True
        number_count += 1
        decimals = next((d for d in range(6) if round(cell, d) == cell), 6)
        if abs(cell - terms.mean()) <= 0.501 * 10.0**-decimals:
            mean_count += 1
            p_value *= min(1, 10.0**-decimals / terms.std())
    if has_keyword:
        return 2 * mean_count >= number_count and p_value < 0.05
    return mean_count == number_count and len(data_rows) >= _MIN_ROW_COUNT and p_value < 1e-4


def _are_apparent_totals(
    column: Column, rows: RowIndices, values: Floats, is_empty: Mask, is_data: Mask
) -> bool:
    """Returns whether `rows`, which have a keyword in `column`, differ from data as totals do.

    Either each has an empty cell where no data row has, or it is a single last row that is labelled
    as a sum and exceeds a column's maximum.
    """
    if is_data.sum() < 2:
        return False
    if is_empty[np.ix_(rows, ~is_empty[is_data].any(axis=0))].any(axis=1).all():
        return True
    is_sum_label = re.fullmatch(rf"(?i)(grand )?({_SUM_KEYWORDS})\W*", column.get_excerpt(rows[0]))
    if rows.tolist() != [len(values) - 1] or not is_sum_label:
        return False
    return bool(np.any(values[-1] > np.fmax.reduce(values[is_data], axis=0)))
