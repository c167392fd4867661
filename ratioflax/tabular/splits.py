"""Train, validation and test splits of a table's rows: random, by time or by group."""

from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
import pydantic
from numpy.typing import NDArray

from ratioflax.errors import DataError
from ratioflax.tabular.columns import Column, Floats, RowIndices, split_words
from ratioflax.tabular.features.detection import detect_feature
from ratioflax.tabular.features.encoder import Features
from ratioflax.tabular.features.feature_types import Categorical, Date, Feature, Numeric
from ratioflax.tabular.parsing.dates import are_plausible_serial_dates, is_date_header
from ratioflax.tabular.parsing.numbers import try_parse_numbers
from ratioflax.tabular.table import Table

type GroupIds = NDArray[np.intp]
"""An integer for each row, which is equal for the rows of one group."""

_MIN_DISTINCT_TIMES = 5  # Fewer dates than this say little about later ones.
# The number of distinct values from which a column is reported as a possible group column.
_MIN_GROUP_COUNT = 20
_MIN_GROUP_COUNT_WITH_KEYWORD = 10
_GROUP_KEYWORDS = {
    *("id", "subject", "person", "patient", "customer", "client", "user", "household", "family"),
    *("firm", "company", "store", "shop", "school", "hospital", "site", "station"),
    *("city", "town", "county", "district", "state", "country", "zip", "zipcode", "postcode"),
}


class SplitConfig(pydantic.BaseModel):
    """The split strategy, which a config writes as `random`, `{time: COLUMN}` or `{group: COLUMN}`.

    Attributes:
        time: The date or numeric column whose latest rows are held out.
        group: The column whose rows with equal values stay in one split.
    """

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    time: str | None = None
    group: str | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _parse_config(cls, value: object) -> object:
        if value == "random":
            return {}
        if not isinstance(value, dict | cls):
            raise ValueError(f"must be random, {{time: COLUMN}} or {{group: COLUMN}}: {value!r}")
        return value

    @pydantic.model_validator(mode="after")
    def _check_single_strategy(self) -> Self:
        if self.time and self.group:
            raise ValueError(f"time={self.time!r} and group={self.group!r} are mutually exclusive")
        return self

    @pydantic.model_serializer
    def _serialize_config(self) -> str | dict[str, str]:
        if self.time:
            return {"time": self.time}
        return {"group": self.group} if self.group else "random"

    def describe_split(self) -> str:
        """Returns a sentence that says which rows are held out, for a run's log and metrics."""
        if self.time:
            return f"Split by time: the rows with the latest {self.time!r} are held out."
        if self.group:
            return f"Split by group: no value of {self.group!r} is on both sides."
        return "Split at random, with any copies of a row on the same side."


def choose_default_split(table: Table, features: Features, row_indices: RowIndices) -> SplitConfig:
    """Returns a split by time if a feature is a date, since a model is used on later rows.

    Otherwise the split is random. Of several dates, the one with the latest median is used: the
    date of a sale rather than of a birth. Numbers such as 2013.25 count under a date header.

    Args:
        table: The table.
        features: The features, fitted on all of `row_indices`.
        row_indices: The rows to split.
    """
    priorities = {}
    for feature in features.columns:
        if isinstance(feature, Date) or (feature.kind == "number" and is_date_header(feature.name)):
            times = feature.parse_column(table[feature.name])[row_indices]
            times = times[~np.isnan(times)]
            if 2 * len(times) > len(row_indices) and len(np.unique(times)) >= _MIN_DISTINCT_TIMES:
                priorities[feature.name] = (isinstance(feature, Date), np.median(times))
    return SplitConfig(time=max(priorities, key=priorities.__getitem__, default=None))


def split_rows(
    table: Table,
    features: Features,
    row_indices: RowIndices,
    split: SplitConfig,
    *,
    targets: Sequence[str],
    fractions: Sequence[float],
    seed: int,
) -> list[RowIndices]:
    """Returns the row indices of the training split, then of each held-out split. None is empty.

    Rows with the same time or group, and duplicate rows, stay in one split, so the sizes only
    approximate `fractions`. Rows with a missing time go to the training split.

    Args:
        table: The table.
        features: The features, fitted on all of `row_indices`.
        row_indices: The rows to split.
        split: The split strategy.
        targets: The target columns. Duplicate rows are equal in these and in the features.
        fractions: The fraction of the rows in each held-out split. By time, the last is the latest.
        seed: Seeds the assignment of rows or groups, and the order within each split.
    """
    rng, split_count = np.random.default_rng(seed), len(fractions) + 1
    if split.time:
        times = _parse_times(table[split.time], features, row_indices)
        group_ids = _rank_values(np.where(np.isnan(times), -np.inf, times))
    else:
        group_ids = _group_duplicates(table, features, row_indices, targets)
        if split.group:
            group_ids = _merge_groups(group_ids, _group_by_label(table[split.group], row_indices))
        group_ids = rng.permutation(group_ids.max() + 1)[group_ids]
    if (group_count := group_ids.max() + 1) < split_count:
        description = f"values of {name!r}" if (name := split.time or split.group) else "rows"
        raise DataError(
            f"The table has {group_count} distinct {description}, which are too few for "
            f"{split_count} splits. Add rows, or change data.split."
        )
    split_ids = np.digitize(group_ids, _find_boundaries(np.bincount(group_ids), fractions))
    return [rng.permutation(row_indices[split_ids == index]) for index in range(split_count)]


def describe_split_risk(
    table: Table, features: Features, row_indices: RowIndices, split: SplitConfig
) -> str | None:
    """Returns hints on possible leakage: a group column or a time column that `split` ignores.

    They are only hints, because only the user knows whether the model will be applied to new
    groups or later times. The arguments are those of `split_rows`.
    """
    if split.group:
        return None
    candidates, hints = [], []
    for feature in features.columns:
        has_keyword = bool(split_words(feature.name) & _GROUP_KEYWORDS)
        if isinstance(feature, Categorical) or (has_keyword and feature.kind == "number"):
            group_count = int(_group_by_label(table[feature.name], row_indices).max()) + 1
            min_count = _MIN_GROUP_COUNT_WITH_KEYWORD if has_keyword else _MIN_GROUP_COUNT
            if min_count <= group_count <= len(row_indices) / 1.5:
                candidates.append((has_keyword, group_count, feature.name))
    if candidates:
        _, group_count, name = max(candidates)
        hints.append(
            f"Column {name!r} repeats {group_count:,} values, like a person or location ID. If you "
            f"will predict for new values, the metrics are optimistic: set data.split.group={name}."
        )
    knots_by_name = {f.name: f.scale.knots for f in features.columns if f.kind == "number"}
    year_names = [name for name in knots_by_name if "year" in split_words(name)]
    if year_names and not split.time:
        name = min(year_names, key=len)
        hints.append(f"If you will predict for a later {name!r}, set data.split.time={name}.")
    for name, knots in knots_by_name.items():
        if are_plausible_serial_dates(knots):
            hints.append(f"If {name!r} contains spreadsheet day numbers, add `date` to its header.")
    return " ".join(hints) or None


def _parse_times(column: Column, features: Features, row_indices: RowIndices) -> Floats:
    """Returns the dates or numbers of `column`, which needn't be one of `features`."""
    feature = {feature.name: feature for feature in features.columns}.get(column.name)
    if not isinstance(feature, Numeric):
        feature = detect_feature(column, row_indices)
    if isinstance(feature, Numeric):
        return feature.parse_column(column)[row_indices]
    numbers = try_parse_numbers(column)
    if numbers.invalid[row_indices].any():
        raise DataError(f"data.split.time needs dates or numbers, but {column.name!r} has text.")
    return numbers.values[row_indices]


def _group_by_label(column: Column, row_indices: RowIndices) -> GroupIds:
    """Groups rows by their label in `column`. Each row with an empty cell is a separate group."""
    labels, codes = column.factorize_labels()
    codes = codes[row_indices]
    is_empty = np.array([not label for label in labels])[codes]
    return _rank_values(np.where(is_empty, len(labels) + np.arange(len(codes)), codes))


def _group_duplicates(
    table: Table, features: Features, row_indices: RowIndices, targets: Sequence[str]
) -> GroupIds:
    """Groups the rows that have equal features and equal targets.

    Where a few labels predict a count, equal rows are independent events rather than duplicates.
    Holding out all of them would hide an outcome from the model, so if most equal rows are equal
    by chance, each row is a separate group.
    """
    inputs = (_read_values(f, table[f.name]) for f in features.columns if f.kind != "dropped")
    input_ids = _group_by_values(values[row_indices] for values in inputs)
    target_ids = _group_by_values(table.parse_numbers(name)[row_indices] for name in targets)
    group_ids = _group_by_values([input_ids, target_ids])
    group_sizes = np.bincount(group_ids)[group_ids]
    has_other_targets = np.bincount(input_ids)[input_ids] > group_sizes
    has_other_inputs = np.bincount(target_ids)[target_ids] > group_sizes
    is_chance = (has_other_targets & has_other_inputs)[group_sizes > 1]
    return np.arange(len(row_indices)) if 2 * is_chance.sum() > len(is_chance) else group_ids


def _read_values(feature: Feature, column: Column) -> Floats | GroupIds:
    if isinstance(feature, Numeric):
        return feature.parse_column(column)
    return column.factorize_labels()[1]


def _rank_values(values: Floats | GroupIds) -> GroupIds:
    """Returns the dense rank of each value. All NaNs have one rank."""
    return np.unique(values, return_inverse=True)[1]


def _group_by_values(columns: Iterable[Floats | GroupIds]) -> GroupIds:
    """Groups the rows that are equal in all `columns`. Stops iterating once all rows differ."""
    group_ids = np.zeros(1, np.intp)
    for values in columns:
        group_ids = _rank_values(group_ids * len(values) + _rank_values(values))
        if group_ids.max() + 1 == len(values):
            break
    return group_ids


def _merge_groups(left_ids: GroupIds, right_ids: GroupIds) -> GroupIds:
    """Returns the finest grouping that splits no group of `left_ids` or of `right_ids`."""
    # The import is slow, and only a split by group needs it.
    from scipy.sparse import coo_array, csgraph  # type: ignore[import-untyped, unused-ignore]

    count = len(left_ids)
    graph = coo_array((np.ones(count), (left_ids, count + right_ids)), shape=(2 * count, 2 * count))
    return _rank_values(csgraph.connected_components(graph, directed=False)[1][left_ids])


def _find_boundaries(group_sizes: NDArray[np.intp], fractions: Sequence[float]) -> list[int]:
    """Returns the index of the first group of each held-out split, taking the groups in order."""
    offsets = np.concatenate([[0], np.cumsum(group_sizes)])
    boundaries = [len(group_sizes)]
    for split_index, fraction in reversed(list(enumerate(fractions, 1))):
        nearest = np.abs(offsets - (offsets[boundaries[0]] - fraction * offsets[-1])).argmin()
        boundaries.insert(0, int(np.clip(nearest, split_index, boundaries[0] - 1)))
    return boundaries[:-1]
