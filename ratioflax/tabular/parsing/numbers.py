"""Parsing of formatted numbers, such as 1.234,5 or $1,234.50 or 9% or 00:15:06.

A column's decimal mark and unit are detected from a sample of its cells. Every cell must fit them.
"""

import collections
import re
import weakref
from typing import NamedTuple

import numpy as np

from ratioflax.errors import DataError
from ratioflax.tabular.columns import MISSING_MARKERS, Column, Floats, Mask, quote_sql
from ratioflax.tabular.parsing.dates import DATE_PATTERN

CURRENCY_PATTERN = r"(?:[A-Z]{0,2}[$€£¥₹₩₽₺]|USD|EUR|GBP|CHF|JPY|CAD|AUD|kr\.?)"

_SAMPLE_SIZE = 1000
_QUANTITY_PATTERN = re.compile(
    rf"[-+(]?({CURRENCY_PATTERN})? ?[-+(]?[.,]?\d[\d.,' ]*"
    r"((?:[^\d.,:;'()/+-][^\d,;()]{0,15}[23]?)?)[-)]?"
)
_MULTIPLIER = re.compile(r"[kKMB]|(?i:bn|mn|mio|mrd|thousand|million|billion)s?\.?")
_DURATION = r"(?:(\d+) days?,? )?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)"
_THOUSANDS_BY_DECIMAL = {".": ",", ",": "."}
# An unsigned number, by decimal mark. Digits are grouped in threes or in lakhs, so 1,5 is never 15.
_NUMBER_PATTERNS = {
    decimal: rf"(?:\d*|[1-9]\d{{0,2}}(?:[{thousands}' ]\d{{3}})+"
    rf"|[1-9]\d?(?:[{thousands}]\d\d)+[{thousands}]\d{{3}})(?:[{decimal}]\d*)?(?:[eE][-+]?\d+)?"
    for decimal, thousands in _THOUSANDS_BY_DECIMAL.items()
}
_CAST_SQL = {
    ".": "if(contains(cell, '_'), NULL, TRY_CAST(cell AS DOUBLE))",
    ",": "if(contains(cell, '_') OR contains(cell, '.'), NULL, "
    "TRY_CAST(replace(cell, ',', '.') AS DOUBLE))",
}


class ParsedNumbers(NamedTuple):
    """A column parsed as numbers.

    Attributes:
        values: The numbers, NaN where a cell is missing or invalid.
        invalid: The mask of the cells that are neither a number nor missing.
        unit: The prefix or suffix of the numbers, such as `$` or `sq ft`, or "".
        ambiguous_mark: The point or comma that could separate decimals or thousands, or "".
    """

    values: Floats
    invalid: Mask
    unit: str = ""
    ambiguous_mark: str = ""


# A run parses each column several times, which is slow for a wide table. A table with more cells
# than the limit is not cached, to save memory.
_PARSE_CACHE = weakref.WeakKeyDictionary[Column, ParsedNumbers]()
_MAX_CACHED_CELL_COUNT = 10_000_000


def parse_numbers(column: Column) -> ParsedNumbers:
    """Parses a column as numbers. Raises `DataError` for an invalid cell or an ambiguous mark."""
    numbers = try_parse_numbers(column)
    if numbers.invalid.any():
        raise make_number_error(column, numbers.invalid)
    if mark := numbers.ambiguous_mark:
        mark_name = "point" if mark == "." else "comma"
        problem = f"which is ambiguous, as the {mark_name} may group thousands"
        hint = f"Set data.thousands={mark} if it does, and data.decimal={mark} if not."
        raise column.make_error(column.match_rows(f"contains(cell, '{mark}')"), problem, hint)
    return numbers


def try_parse_numbers(column: Column) -> ParsedNumbers:
    """Parses a column that may not be numeric. Invalid cells and ambiguities don't raise."""
    numbers = _PARSE_CACHE.get(column) or _parse_column(column)
    if len(numbers.values) * len(column.context.column_cells) <= _MAX_CACHED_CELL_COUNT:
        _PARSE_CACHE[column] = numbers
    return numbers


def extract_unit(text: str) -> str | None:
    """Returns the suffix or prefix of a number, "" if it has none, or None if it isn't a number."""
    match = _QUANTITY_PATTERN.fullmatch(text.replace("−", "-").replace("’", "'"))
    return None if match is None else (match[2].strip() or match[1] or "")


def make_number_error(column: Column, invalid: Mask, extra_hint: str = "") -> DataError:
    """Returns the error for invalid cells, which names the option that would parse the first."""
    text = column.get_excerpt(invalid.argmax())
    unit = extract_unit(text)
    if unit == "":
        hint = (
            "Its points and commas don't match the other cells. Correct it, or specify the decimal "
            "mark: data.decimal=, for 1.234,5 and data.decimal=. for 1,234.5."
        )
    elif unit:
        hint = f'To ignore {unit!r}, add it to data.units, as in data.units=["{unit}"].'
    elif DATE_PATTERN.fullmatch(text.lower()):
        hint = "If the column contains dates, train on it as dates, or under the header `date`."
    elif re.fullmatch(r"\d+:\d\d", text):
        hint = "Write a duration as hours:minutes:seconds."
    else:
        hint = f'If it is a missing-value marker, set data.missing=["{text}"]; or correct it.'
    return column.make_error(invalid, "which is not a number", f"{hint} {extra_hint}".strip())


def _parse_column(column: Column) -> ParsedNumbers:
    unit = ambiguous_mark = ""
    if column.is_text:
        unit, samples = _draw_samples(column)
        if not samples:
            return _parse_digitless_column(column)
        decimal, ambiguous_mark = _detect_decimal_mark(column, samples)
        # Most columns need no cleaning, and a cast is many times faster than a regular expression.
        values, invalid = column.parse_cells(_CAST_SQL[decimal])
        if invalid.any():
            number_sql = _build_number_sql(column, unit, decimal)
            values, invalid = column.parse_cells(f"coalesce({_CAST_SQL[decimal]}, {number_sql})")
    else:
        values, invalid = column.parse_cells("cell::DOUBLE")
    markers = column.context.missing_markers
    sentinels = [float(marker) for marker in markers if re.fullmatch(r"-?\d+\.?\d*", marker)]
    values = np.where(np.isin(values, sentinels), np.nan, values)
    return ParsedNumbers(values, invalid, unit, ambiguous_mark)


def _parse_digitless_column(column: Column) -> ParsedNumbers:
    """Parses a column without digits through its distinct labels, which are faster than cells."""
    labels, codes = column.factorize_labels()
    values = np.array([float(x) if re.fullmatch("[-+]?inf(inity)?", x) else np.nan for x in labels])
    invalid = np.isnan(values) & ~np.isin(labels, MISSING_MARKERS)
    return ParsedNumbers(values[codes], invalid[codes])


def _draw_samples(column: Column) -> tuple[str, list[str]]:
    """Returns the column's unit, and its first numbers and first non-integers without the unit."""

    def fetch_matches(pattern: str) -> list[str]:
        condition = f"if(regexp_matches(cell, '{pattern}'), NOT {column.is_missing_sql}, false)"
        cells = column.cells.filter(condition).limit(_SAMPLE_SIZE).select(_build_clean_sql(column))
        return [text for (text,) in cells.fetchall()]

    if texts := fetch_matches(r"\d"):
        texts += fetch_matches(r"\d[^\d]|[^\d-]\d")
    counts = collections.Counter(map(extract_unit, texts))
    unit = max(filter(None, counts), key=counts.__getitem__, default="")
    # 5k isn't 5, and next to 5% a unitless 0.05 may be the same value. Only a currency is optional.
    if _MULTIPLIER.fullmatch(unit) or (counts[""] and not re.fullmatch(CURRENCY_PATTERN, unit)):
        unit = ""
    return unit, [text.replace(unit, "").strip(" ()+-") for text in texts]


def _detect_decimal_mark(column: Column, samples: list[str]) -> tuple[str, str]:
    """Returns the column's decimal mark, and the mark that remains ambiguous or ""."""
    context = column.context
    if decimal := context.format.decimal_mark or _find_majority_mark(samples):
        return decimal, ""
    marks = {mark for text in samples for mark in ".," if mark in text and _is_number(text, mark)}
    if not marks or (marks == {"."} and context.separator is None):
        return ".", ""

    # Three digits follow every mark, as in 132.501, so the column by itself is ambiguous.
    mark = min(marks)
    is_point_likely = marks == {"."} and context.separator != ";" and not _has_grouping(samples)
    if context.decimal_marks is None:
        columns = (Column("", cells, context) for cells in context.column_cells)
        all_samples = (_draw_samples(other)[1] for other in columns if other.is_text)
        context.decimal_marks = set(filter(None, map(_find_majority_mark, all_samples)))
    if context.decimal_marks == {","}:
        return ",", ""
    if context.decimal_marks == {"."} and (is_point_likely or marks == {","}):
        return ".", ""
    if mark in (context.training_format.decimal, context.training_format.thousands):
        return str(context.training_format.decimal_mark), ""
    return (".", "") if is_point_likely else (mark, mark)


def _find_majority_mark(samples: list[str]) -> str | None:
    """Returns the decimal mark that parses over half of `samples`, and more than the other one."""
    point_count, comma_count = (sum(_is_number(text, mark) for text in samples) for mark in ".,")
    if point_count == comma_count or 2 * max(point_count, comma_count) <= len(samples):
        return None
    return "." if point_count > comma_count else ","


def _has_grouping(samples: list[str]) -> bool:
    """Returns whether 950 and 1.200 both occur. As decimals, they would be 950.000, or else 1.2."""
    has_trailing_zero = any(re.fullmatch(r"\d+\.\d\d0", text) for text in samples)
    return has_trailing_zero and any(re.fullmatch(r"\d{3}", text) for text in samples)


def _is_number(text: str, decimal: str) -> bool:
    return re.fullmatch(_NUMBER_PATTERNS[decimal], text) is not None


def _build_clean_sql(column: Column, unit: str = "") -> str:
    """Returns SQL for `cell` with ASCII signs and spaces, and without `unit` or `data.units`."""
    context, text = column.context, "replace(replace(cell, '−', '-'), '’', '''')"
    text = rf"regexp_replace({text}, '[\s\pZ]+', ' ', 'g')"
    ignored_units = {unit, *context.format.units, *context.training_format.units} - {""}
    for ignored_unit in sorted(ignored_units, key=len, reverse=True):
        text = f"replace({text}, {quote_sql(ignored_unit)}, '')"
    return f"trim({text})"


def _build_number_sql(column: Column, unit: str, decimal: str) -> str:
    """Returns SQL for the number in `cell`, or NULL. Accounting formats write -5 as (5) or 5-."""
    text, unsigned = _build_clean_sql(column, unit), _NUMBER_PATTERNS[decimal]
    signed = quote_sql(rf"(?:[-+] ?)?{unsigned}|\( ?{unsigned} ?\)|{unsigned} ?-")
    marks = quote_sql(f"{decimal}{_THOUSANDS_BY_DECIMAL[decimal]}' ")
    magnitude = f"TRY_CAST(translate(trim({text}, '()+-'), {marks}, '.') AS DOUBLE)"
    sign = f"if(regexp_matches({text}, '^[-(]|-$'), -1, 1)"
    duration = " + ".join(
        f"coalesce(TRY_CAST(regexp_extract({text}, '{_DURATION}', {i}) AS DOUBLE), 0) * {seconds}"
        for i, seconds in enumerate((86400, 3600, 60, 1), 1)
    )
    return rf"""CASE
        WHEN NOT regexp_matches(cell, '\d') THEN NULL
        WHEN regexp_full_match({text}, {signed}) THEN {sign} * {magnitude}
        WHEN regexp_full_match({text}, '{_DURATION}') THEN {duration}
    END"""
