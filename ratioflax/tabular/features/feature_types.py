"""The feature types, and how each one encodes a column. Features are stored in `run.json`."""

from typing import Annotated, Literal, override

import numpy as np
import pydantic
from numpy.typing import NDArray

from ratioflax.errors import DataError
from ratioflax.tabular.columns import MISSING_MARKERS, Column, Floats, normalize_text
from ratioflax.tabular.features.scaling import Scale, StoredModel
from ratioflax.tabular.parsing.dates import DateOrder, parse_dates
from ratioflax.tabular.parsing.numbers import parse_numbers

CYCLE_SECONDS = {"year": 365.2425 * 86400, "week": 7 * 86400, "day": 86400}
BOOLEAN_VALUES = {"true": 1.0, "yes": 1.0, "1": 1.0, "false": 0.0, "no": 0.0, "0": 0.0}
CATEGORICAL_HINT = "If the column is categorical, list it in data.categorical; data.drop omits it."


class Numeric(StoredModel):
    """A numeric column, with the unit that its cells had in training, if any."""

    kind: Literal["number"] = "number"
    name: str
    scale: Scale
    unit: str = ""

    @property
    def width(self) -> int:
        """The number of model inputs that `encode_values` returns."""
        return 1 + self.scale.has_missing_indicator

    def parse_column(self, column: Column) -> Floats:
        """Returns the column's values, NaN where missing."""
        values, _, unit, _ = parse_numbers(column)
        if unit and self.unit and normalize_text(unit) != normalize_text(self.unit):
            raise DataError(
                f"Column {self.name!r} is in {unit!r}, but was in {self.unit!r} in training. "
                f'Convert it or, if the units are equivalent, set data.units=["{unit}"].'
            )
        # A workbook stores as 0.09 what it displays, and exports to CSV, as 9%.
        is_percentage = unit == "%" and not self.unit and self.scale.knots[-1] <= 1
        return values / 100 if is_percentage else values

    def encode_values(self, values: Floats) -> list[Floats]:
        """Returns `width` model inputs, each with the shape of `values`."""
        return self.scale.encode_values(values)

    def __str__(self) -> str:
        text = f"{self.kind} in {self.unit}" if self.unit else self.kind
        return f"{text}, with a missing indicator" if self.scale.has_missing_indicator else text


class Boolean(Numeric):
    """A column of true and false, or of yes and no, parsed as 1 and 0."""

    kind: Literal["boolean"] = "boolean"  # type: ignore[assignment]

    @override
    def parse_column(self, column: Column) -> Floats:
        labels, codes = column.factorize_labels()
        invalid = ~np.isin(labels, [*BOOLEAN_VALUES, *MISSING_MARKERS])[codes]
        if invalid.any():
            hint = f"List missing-value markers in data.missing. {CATEGORICAL_HINT}"
            raise column.make_error(invalid, "which is not true or false", hint)
        return np.array([BOOLEAN_VALUES.get(label, np.nan) for label in labels])[codes]


class Date(Numeric):
    """A column of dates or timestamps, parsed as Unix time in seconds.

    Attributes:
        order: The order of year, month and day in the training table.
        cycles: Keys of `CYCLE_SECONDS`. Each adds a sine and a cosine after the scaled time.
    """

    kind: Literal["date"] = "date"  # type: ignore[assignment]
    order: DateOrder
    cycles: tuple[str, ...]

    @property
    @override
    def width(self) -> int:
        return super().width + 2 * len(self.cycles)

    @override
    def parse_column(self, column: Column) -> Floats:
        return parse_dates(column, self.order).seconds

    @override
    def encode_values(self, values: Floats) -> list[Floats]:
        angles = [2 * np.pi * values / CYCLE_SECONDS[cycle] for cycle in self.cycles]
        periodic_inputs = [np.nan_to_num(f(angle)) for angle in angles for f in (np.sin, np.cos)]
        return super().encode_values(values) + periodic_inputs

    def __str__(self) -> str:
        return super().__str__() + "".join(f", time of {cycle}" for cycle in self.cycles)


class Categorical(StoredModel):
    """A categorical column. Code 0 represents missing, rare and unseen labels.

    Attributes:
        labels: The sorted labels of the codes 1, 2, ...
        rare_count: The number of distinct training labels that map to code 0.
    """

    kind: Literal["category"] = "category"
    name: str
    labels: tuple[str, ...]
    rare_count: Annotated[int, pydantic.Field(alias="rare")]

    def encode_column(self, column: Column) -> tuple[NDArray[np.int32], list[str]]:
        """Returns each row's code, and a note if any non-empty label maps to code 0."""
        labels, label_ids = column.factorize_labels()
        code_by_label = {label: code for code, label in enumerate(self.labels, 1)}
        codes = np.array([code_by_label.get(label, 0) for label in labels], np.int32)
        unseen_ids = np.flatnonzero((codes == 0) & np.array([bool(label) for label in labels]))
        if not unseen_ids.size:
            return codes[label_ids], []
        counts = np.bincount(label_ids)[unseen_ids]
        top_ids = unseen_ids[np.argsort(-counts, kind="stable")[:3]]
        examples = ", ".join(repr(column.get_excerpt(np.argmax(label_ids == i))) for i in top_ids)
        return codes[label_ids], [
            f"Column {self.name!r} has categories unseen{' or rare' if self.rare_count else ''} "
            f"in training in {counts.sum():,} of {len(label_ids):,} rows, such as {examples}. "
            "They are encoded as missing."
        ]

    def __str__(self) -> str:
        suffix = f", and {self.rare_count:,} too rare to learn" if self.rare_count else ""
        return f"category, {len(self.labels):,} labels{suffix}"


class Dropped(StoredModel):
    """A column that is not a model input."""

    kind: Literal["dropped"] = "dropped"
    name: str
    reason: str

    def __str__(self) -> str:
        return f"dropped: {self.reason}"


Feature = Numeric | Boolean | Date | Categorical | Dropped
