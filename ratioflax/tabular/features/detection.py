"""Detection of a column's feature type from its cells."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ratioflax.tabular.columns import MISSING_MARKERS, Column, Floats, RowIndices
from ratioflax.tabular.features import feature_types
from ratioflax.tabular.features.feature_types import CATEGORICAL_HINT, Dropped, Feature
from ratioflax.tabular.features.scaling import Scale
from ratioflax.tabular.parsing import dates, numbers
from ratioflax.tabular.table import UNNAMED_HEADER

MAX_LABEL_COUNT = 1000

_ID_NAME = re.compile(r"(.*[\W_])?(id|key)|id[\W_].*|index|idx|row(names?)?|unnamed: \d+|__index.*")
# With more distinct values than this, a common suffix is a unit rather than the end of a label.
_MAX_SUFFIXED_LABEL_COUNT = 20


def detect_feature(column: Column, row_indices: RowIndices) -> Feature:
    """Detects the feature type of `column` from the training rows, and fits it on them."""
    all_values, invalid, unit, _ = numbers.try_parse_numbers(column)
    name, values = column.name, all_values[row_indices]
    if not invalid[row_indices].any() and not _is_label_suffix(unit, values):
        if _is_identifier(name, values):
            return Dropped(name=name, reason="an identifier")
        if dropped := _drop_if_uninformative(name, values):
            return dropped
        if dates.is_date_header(name) and not dates.try_parse_dates(column, [])[1].any():
            return _fit_date(column, row_indices)
        return feature_types.Numeric(name=name, scale=Scale.fit_values(values), unit=unit)

    labels, codes = column.factorize_labels()
    label_counts = zip(labels, np.bincount(codes[row_indices], minlength=len(labels)), strict=True)
    counts = {label: int(n) for label, n in label_counts if n and label not in MISSING_MARKERS}
    if counts.keys() in ({"true", "false"}, {"yes", "no"}):
        values = np.array([feature_types.BOOLEAN_VALUES.get(label, np.nan) for label in labels])
        return feature_types.Boolean(name=name, scale=Scale.fit_values(values[codes[row_indices]]))
    date_labels = list(filter(dates.DATE_PATTERN.fullmatch, counts))
    if _are_majority(date_labels, counts) or _is_in_date_format(column, row_indices):
        return _fit_date(column, row_indices)
    if invalid.any() and _are_majority(_select_numeric_labels(counts), counts):
        raise numbers.make_number_error(column, invalid, extra_hint=CATEGORICAL_HINT)
    return fit_categorical(column, row_indices)


def fit_categorical(column: Column, row_indices: RowIndices) -> Feature:
    """Returns a categorical feature with the labels that recur in the training rows."""
    labels, codes = column.factorize_labels()
    counts = np.bincount(codes[row_indices], minlength=len(labels))
    if np.count_nonzero(counts) < 2:
        return Dropped(name=column.name, reason="constant")
    if not labels[0]:
        counts[0] = 0
    if np.count_nonzero(counts) > 0.95 * counts.sum():
        return Dropped(name=column.name, reason="an identifier or free text, as labels don't recur")
    top_codes = np.argsort(-counts, kind="stable")[:MAX_LABEL_COUNT]
    vocabulary = tuple(sorted(labels[code] for code in top_codes if counts[code] > 1))
    rare_count = int(np.count_nonzero(counts)) - len(vocabulary)
    return feature_types.Categorical(name=column.name, labels=vocabulary, rare_count=rare_count)


def _is_in_date_format(column: Column, row_indices: RowIndices) -> bool:
    """Returns whether `data.date_format` is set, and most non-missing training cells parse."""
    if not (date_format := column.context.format.date_format):
        return False
    seconds, invalid = dates.try_parse_dates(column, [date_format])
    return bool(np.isfinite(seconds[row_indices]).sum() > invalid[row_indices].sum())


def _fit_date(column: Column, row_indices: RowIndices) -> Feature:
    """Returns a date feature with each cycle that the training rows span and vary in."""
    seconds, order = dates.parse_dates(column, extra_hint=CATEGORICAL_HINT)
    seconds = seconds[row_indices]
    if dropped := _drop_if_uninformative(column.name, seconds):
        return dropped
    scale = Scale.fit_values(seconds, has_true_zero=False)
    seconds, periods = seconds[~np.isnan(seconds)], feature_types.CYCLE_SECONDS
    # The first days of months fall on every weekday, so for monthly data the weekday is noise.
    if np.diff(np.unique(seconds)).min(initial=np.inf) >= 4 * periods["week"]:
        periods = {"year": periods["year"]}
    span = np.ptp(seconds)
    cycles = [name for name in periods if span >= periods[name] and np.ptp(seconds % periods[name])]
    return feature_types.Date(name=column.name, scale=scale, order=order, cycles=tuple(cycles))


def _drop_if_uninformative(name: str, values: Floats) -> Dropped | None:
    if not np.isfinite(values).any():
        return Dropped(name=name, reason="empty")
    if not np.isnan(values).any() and np.ptp(values[np.isfinite(values)]) == 0:
        return Dropped(name=name, reason="constant")
    return None


def _is_label_suffix(unit: str, values: Floats) -> bool:
    """Returns whether the detected `unit` ends a label, as in the classes 1A to 6A or in 2023Q2."""
    if re.fullmatch("[A-Z]", unit):
        return len(np.unique(values)) <= _MAX_SUFFIXED_LABEL_COUNT
    return bool(re.fullmatch("[Qq][23]", unit))


def _is_identifier(name: str, values: Floats) -> bool:
    """Returns whether `values` are unique integers, as measurements can be, under an ID's name."""
    name = name.casefold()
    has_id_name = name == UNNAMED_HEADER or _ID_NAME.fullmatch(name) is not None
    if not (has_id_name or name.endswith("id")):
        return False
    if not np.all(np.isfinite(values) & (values == values.round())):
        return False
    is_sequential = np.ptp(values) < 2 * len(values)  # Distinguishes CustomerId from Paid.
    return len(np.unique(values)) == len(values) and bool(has_id_name or is_sequential)


def _select_numeric_labels(labels: Iterable[str]) -> list[str]:
    """Returns the labels that resemble numbers: 1,5 and $3, and 12 kg if many have that unit."""
    amounts, labels_by_unit = [], dict[str, list[str]]()
    for label in labels:
        unit = numbers.extract_unit(label)
        if unit is not None and re.fullmatch(f"|%|{numbers.CURRENCY_PATTERN}", unit, re.IGNORECASE):
            amounts.append(label)
        elif unit:
            labels_by_unit.setdefault(unit, []).append(label)
    measurements = max(labels_by_unit.values(), key=len, default=[])
    return amounts + measurements if len(measurements) > _MAX_SUFFIXED_LABEL_COUNT else amounts


def _are_majority(labels: Sequence[str], counts: Mapping[str, int]) -> bool:
    """Returns whether `labels` fill half of the cells, or are over 5 and most distinct labels."""
    cell_count = sum(counts[label] for label in labels)
    return 2 * cell_count >= sum(counts.values()) > 0 or len(labels) > max(5, len(counts) / 2)
