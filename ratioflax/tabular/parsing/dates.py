"""Parsing of dates and timestamps, in the one order of day and month that fits a column."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import duckdb
import numpy as np

from ratioflax.errors import DataError
from ratioflax.tabular.columns import TRIMMED_SQL, Column, Floats, Mask, quote_sql, split_words

DateOrder = Literal["year first", "day first", "month first"]

_MONTH_PATTERN = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE_PATTERN = re.compile(
    rf"""( \d{{1,4}} ([-/.]) \d\d? \2 (\d\d?|\d{{4}})            # 2024-01-31, 31/1/24
         | (19|20)\d\d[-/][01]\d | [01]?\d[-/](19|20)\d\d        # 2024-01, 01/2024
         | \d{{4}}[- ]?q[1-4] | q[1-4][- /]\d{{4}}               # 2024Q1, Q1 2024
         | (\d\d?[- ])? {_MONTH_PATTERN} [- ] \d+ (,?[ ]\d+)?    # 31 Jan 2024, Jan 31, 2024
         ) ([ t]\d\d?:.*)?""",
    re.VERBOSE,
)
"""Matches lower-case text that resembles a date."""

# A format with %y precedes its counterpart with %Y, which would parse 23 as the year 23.
_UNAMBIGUOUS_FORMATS = (
    *("%Y-%m", "%Y/%m", "%m/%Y", "%m-%Y", "%Y.%m.%d", "%b %Y", "%B %Y", "%b-%Y"),
    *("%d-%b-%y", "%d-%b-%Y", "%d %b %y", "%d %b %Y", "%d %B %Y"),
    *("%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"),
)
_FORMATS_BY_ORDER: dict[DateOrder, tuple[str, ...]] = {
    "year first": ("%y/%m/%d", "%y-%m-%d"),
    "day first": ("%d/%m/%y", "%d.%m.%y", "%d-%m-%y", "%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y"),
    "month first": ("%m/%d/%y", "%m.%d.%y", "%m-%d-%y", "%m/%d/%Y", "%m.%d.%Y", "%m-%d-%Y"),
}
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_YEAR_1000_SECONDS = -30_610_224_000
# A spreadsheet's serial dates count days from 1900. Smaller values may count from 1960 or 1970.
_SERIAL_1970, _SERIAL_2100 = 25_569, 73_051
_FORMAT_HINT = "Specify the date format, as in data.date_format=%d/%m/%Y or %m/%d/%Y."


class ParsedDates(NamedTuple):
    """A column as Unix time in seconds, NaN where missing, and the order that parsed it."""

    seconds: Floats
    order: DateOrder


def is_date_header(header: str) -> bool:
    """Returns whether `header` names a date, as `sale_date` does and `sales_to_date` doesn't."""
    words = split_words(header)
    return bool(words & {"date", "datetime", "timestamp"}) and "to" not in words


def are_plausible_serial_dates(values: Sequence[float]) -> bool:
    """Returns whether all `values` are integers that are spreadsheet dates from 1995 to 2044."""
    return all(value == round(value) and 34_700 <= value < 52_963 for value in values)


def parse_dates(
    column: Column, training_order: DateOrder | None = None, extra_hint: str = ""
) -> ParsedDates:
    """Parses a column as dates. Raises `DataError` for an invalid cell or an ambiguous order.

    Args:
        column: The column.
        training_order: The order in the training table, which is used if several orders fit.
        extra_hint: Text to append to the error message for an invalid cell.
    """

    def make_date_error(invalid: Mask) -> DataError:
        hint = f"{_FORMAT_HINT} List missing-value markers in data.missing. {extra_hint}"
        return column.make_error(invalid, "which can't be parsed as a date", hint.strip())

    user_format = column.context.format.date_format
    if date_format := user_format or column.context.training_format.date_format:
        seconds, invalid = try_parse_dates(column, [date_format])
        if not invalid.any():
            return ParsedDates(seconds, "year first")
        if user_format:
            raise make_date_error(invalid)
    seconds, invalid = try_parse_dates(column, [])
    if not invalid.any():
        return ParsedDates(seconds, "year first")

    attempts = {order: try_parse_dates(column, f) for order, f in _FORMATS_BY_ORDER.items()}
    candidates = {order: times for order, (times, invalid) in attempts.items() if not invalid.any()}
    if not candidates:
        raise make_date_error(min((invalid for _, invalid in attempts.values()), key=np.sum))
    # "year first" is also stored for unambiguous formats, so it doesn't resolve an ambiguity.
    if training_order in candidates and training_order != "year first":
        return ParsedDates(candidates[training_order], training_order)
    if (is_ambiguous := np.ptp(list(candidates.values()), axis=0) > 0).any():
        fields = " or the ".join(order.split()[0] for order in candidates)
        raise column.make_error(is_ambiguous, f"which could have the {fields} first", _FORMAT_HINT)
    return next(ParsedDates(seconds, order) for order, seconds in candidates.items())


def try_parse_dates(column: Column, date_formats: Sequence[str]) -> tuple[Floats, Mask]:
    """Returns Unix times by `date_formats` or an unambiguous format, and the invalid cells."""
    year = rf"regexp_extract({TRIMMED_SQL}, '\d{{4}}')"
    quarter = rf"regexp_extract({TRIMMED_SQL}, '(?i)q(\d)', 1)"
    days = f"TRY_CAST(replace({TRIMMED_SQL}, ',', '.') AS DOUBLE)"
    starts_with_year = rf"regexp_matches({TRIMMED_SQL}, '^\d{{4}}\D')"
    seconds_sql = rf"""coalesce(
        epoch({_build_strptime_sql(date_formats)}),
        epoch(if({starts_with_year}, TRY_CAST({TRIMMED_SQL} AS TIMESTAMPTZ), NULL)),
        epoch(CASE
            WHEN regexp_full_match({TRIMMED_SQL}, '(?i)\d{{4}}[- ]?q[1-4]|q[1-4][- /]\d{{4}}')
                THEN make_date({year}::INT, 3 * {quarter}::INT - 2, 1)
            WHEN regexp_full_match({TRIMMED_SQL}, '\d{{8}}(\.0)?')
                THEN try_strptime(left({TRIMMED_SQL}, 8), '%Y%m%d')
            WHEN {days} BETWEEN {_SERIAL_1970} AND {_SERIAL_2100}
                THEN make_timestamp(round(({days} - {_SERIAL_1970}) * 86400)::BIGINT * 1000000)
        END),
        epoch({_build_strptime_sql(_UNAMBIGUOUS_FORMATS)}))"""
    try:
        seconds, invalid = column.parse_cells(seconds_sql)
    except duckdb.InvalidInputException as error:
        raise DataError(f"data.date_format is not a valid pattern: {error}") from None
    return seconds, invalid | (seconds < _YEAR_1000_SECONDS)


def _build_strptime_sql(date_formats: Sequence[str]) -> str:
    """Returns SQL that parses `cell` by any of `date_formats`, with or without a time of day."""
    formats = ", ".join(quote_sql(date + time) for time in _TIME_FORMATS for date in date_formats)
    return f"try_strptime({TRIMMED_SQL}, [{formats}])" if date_formats else "NULL::TIMESTAMP"
