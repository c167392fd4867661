"""Encoding of a table as model inputs, with features fitted on the training rows."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple, NotRequired, TypedDict

import numpy as np
import pydantic
from numpy.typing import NDArray

from ratioflax.errors import ConfigError, DataError
from ratioflax.tabular.columns import Floats, Mask, RowIndices
from ratioflax.tabular.features.detection import detect_feature, fit_categorical
from ratioflax.tabular.features.feature_types import Categorical, Dropped, Feature, Numeric
from ratioflax.tabular.features.scaling import StoredModel
from ratioflax.tabular.table import Table

_MAX_DUPLICATES_PER_FOLD = 4


class ModelInputs(TypedDict):
    """The encoded rows of a table.

    Attributes:
        numbers: Scores, missing indicators and periodic inputs, of shape `[rows, numeric_width]`.
        categories: Category codes, of shape `[rows, len(category_counts)]`.
        folds: Random integers of shape `[rows]`, from which a model derives cross-validation folds.
    """

    numbers: NDArray[np.float32]
    categories: NDArray[np.int32]
    folds: NotRequired[NDArray[np.int32]]


class EncodedTable(NamedTuple):
    """The result of `Features.encode_table`.

    Attributes:
        inputs: The model inputs of every row.
        extrapolated: The mask of the rows with a number or a date outside its training range.
        notes: Messages for the user, such as on labels that were unseen in training.
    """

    inputs: ModelInputs
    extrapolated: Mask
    notes: list[str]


class Features(StoredModel):
    """The fitted feature of each column.

    Attributes:
        columns: One feature for each column that wasn't excluded.
        has_folds: Whether the inputs include `folds`. False in runs of format 1.
    """

    columns: tuple[Annotated[Feature, pydantic.Field(discriminator="kind")], ...]
    has_folds: bool = False

    @property
    def required_columns(self) -> tuple[str, ...]:
        """The names of the columns that are model inputs."""
        return tuple(feature.name for feature in self.columns if not isinstance(feature, Dropped))

    @property
    def numeric_width(self) -> int:
        """The number of columns of the input `numbers`."""
        return sum(feature.width for feature in self.columns if isinstance(feature, Numeric))

    @property
    def category_counts(self) -> tuple[int, ...]:
        """The number of codes of each categorical input, including code 0."""
        return tuple(len(f.labels) + 1 for f in self.columns if isinstance(f, Categorical))

    @property
    def trends(self) -> tuple[tuple[int, float, float, float, float], ...]:
        """For each extrapolated input, its column index in `numbers` and `Scale.trend_scores`."""
        trends, input_index = [], 0
        for feature in self.columns:
            if isinstance(feature, Numeric):
                if feature.scale.trend != "flat":
                    trends.append((input_index, *feature.scale.trend_scores))
                input_index += feature.width
        return tuple(trends)

    def describe_columns(self) -> list[tuple[str, str]]:
        """Returns each column's name with a description of its feature."""
        return [(feature.name, str(feature)) for feature in self.columns]

    def encode_table(self, table: Table) -> EncodedTable:
        """Encodes every row of `table`, which must contain `required_columns`."""
        if missing_names := [name for name in self.required_columns if name not in table]:
            raise DataError(
                "The table lacks columns that the model was trained on: "
                f"{_format_names(missing_names)}. It has {_format_names(table.names)}."
            )
        numbers = np.empty((len(table), self.numeric_width), np.float32)
        categories = np.empty((len(table), len(self.category_counts)), np.int32)
        number_columns, category_columns = iter(numbers.T), iter(categories.T)
        extrapolated, notes = np.zeros(len(table), bool), list(table.notes)
        for feature in self.columns:
            if isinstance(feature, Categorical):
                next(category_columns)[:], label_notes = feature.encode_column(table[feature.name])
                notes += label_notes
            elif isinstance(feature, Numeric):
                values = feature.parse_column(table[feature.name])
                extrapolated |= feature.scale.is_out_of_range(values)
                notes += _describe_anomalies(feature, values)
                for encoded_values in feature.encode_values(values):
                    next(number_columns)[:] = encoded_values
        inputs = ModelInputs(numbers=numbers, categories=categories)
        if self.has_folds:
            inputs["folds"] = _draw_fold_ids(inputs)
        return EncodedTable(inputs, extrapolated, notes)


def fit_features(
    table: Table,
    row_indices: RowIndices,
    *,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    categorical: Sequence[str] = (),
) -> Features:
    """Detects and fits the feature of each column, from the training rows only.

    Args:
        table: The table.
        row_indices: The training rows, without those of weight 0.
        include: The columns to use. By default, all that aren't excluded.
        exclude: The columns to omit, such as the target.
        categorical: The columns to treat as categorical, even if their labels are numbers.
    """
    included, excluded = set(map(table.find_header, include)), set(map(table.find_header, exclude))
    categorical_names = set(map(table.find_header, categorical))
    if conflicts := _format_names(sorted(included & excluded)):
        raise ConfigError(f"data.features lists {conflicts}, which another data option excludes.")
    selected_names, columns = (included or set(table.names)) - excluded, []
    for _, column in sorted(table.columns.items()):
        if column.name in selected_names:
            fit_feature = fit_categorical if column.name in categorical_names else detect_feature
            columns.append(fit_feature(column, row_indices))
    features = Features(columns=tuple(columns), has_folds=True)
    if not features.required_columns:
        reasons = "".join(f" {feature.name!r} is {feature}." for feature in columns[:10])
        raise DataError(f"The table has no column to predict from.{reasons}")
    return features


def _draw_fold_ids(inputs: ModelInputs) -> NDArray[np.int32]:
    """Returns a random integer for each row. Duplicates get the same one, to prevent leakage.

    Rows with over `_MAX_DUPLICATES_PER_FOLD` duplicates get independent integers, since otherwise
    one fold would contain them all.
    """
    hashes = np.zeros(len(inputs["numbers"]), np.uint64)
    for column in (*inputs["numbers"].view(np.int32).T, *inputs["categories"].T):
        hashes = hashes * np.uint64(0x9E3779B97F4A7C15) + column.astype(np.uint64)
    _, first_indices, inverse, counts = np.unique_all(hashes)
    ids = np.random.default_rng(0).integers(2**31, size=len(hashes), dtype=np.int32)
    return np.where(counts[inverse] <= _MAX_DUPLICATES_PER_FOLD, ids[first_indices[inverse]], ids)


def _describe_anomalies(feature: Numeric, values: Floats) -> list[str]:
    """Returns notes on values unlike any in training, often from another unit or a bad export."""
    scale, notes = feature.scale, []
    if not scale.has_missing_indicator and (missing_count := np.isnan(values).sum()):
        notes.append(
            f"Column {feature.name!r} is missing in {missing_count:,} of {len(values):,} rows, but "
            "never was in training. Those rows are imputed with the mean score."
        )
    low, high = scale.knots[0], scale.knots[-1]
    if outlier_count := np.sum((values < low - (high - low)) | (values > high + (high - low))):
        treatment = "clipped to it" if scale.trend == "flat" else "extrapolated"
        notes.append(
            f"Column {feature.name!r} is far outside its training range in {outlier_count:,} of "
            f"{len(values):,} rows. Those values are {treatment}."
        )
    return notes


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:10])) + (", …" if len(names) > 10 else "")
