"""A table's targets, weights and exposures, and the rows that they exclude."""

import logging
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ratioflax.data.batches import Batch, take_examples
from ratioflax.errors import DataError, DomainError
from ratioflax.experiment.config.schema import Config, DataConfig
from ratioflax.experiment.model.fitted_heads import FloatArray, select_labels
from ratioflax.tabular.columns import RowIndices
from ratioflax.tabular.table import Table
from ratioflax_registry.properties import Sign

logger = logging.getLogger("ratioflax")


class LabeledTable(NamedTuple):
    """A table with its labels.

    Attributes:
        table: The table.
        indices: The usable rows: those with a target, and no weight or exposure of 0.
        labels: Every row's `targets` and `where`, and any `weights` and `scale`.
    """

    table: Table
    indices: RowIndices
    labels: Batch

    def make_batch(self, inputs: object, indices: RowIndices) -> Batch:
        """Returns the usable rows at `indices`. With a single target, they need no mask."""
        batch = dict(take_examples({"inputs": inputs, **self.labels}, indices))
        if not isinstance(batch["where"], dict):
            del batch["where"]
        return batch


def read_labels(table: Table, config: DataConfig) -> LabeledTable:
    """Reads and validates the target, weight and exposure columns."""
    targets = {name: read_float_column(table, name) for name in config.target}
    has_target = {name: ~np.isnan(values) for name, values in targets.items()}
    for name, values in targets.items():
        if not has_target[name].any():
            raise DataError(f"The target column {name!r} is empty.")
        _reject_rows(np.isinf(values), name, "is infinite, or too large for float32.")
    is_usable = np.logical_or.reduce(list(has_target.values()))
    if skipped_count := np.sum(~is_usable):
        names = " or ".join(map(repr, config.target))
        logger.warning(f"Skipped {skipped_count:,} of {len(table):,} rows, which have no {names}.")
    labels: dict[str, object] = {}
    if config.weights:
        weights = read_nonnegative_column(table, config.weights, "weight", is_usable)
        labels["weights"], is_usable = weights, is_usable & (weights > 0)
    if config.exposure:
        exposure = read_nonnegative_column(table, config.exposure, "exposure", is_usable)
        is_unexposed = is_usable & (exposure == 0)
        for name, values in targets.items():
            problem = f"is 0 although {name!r} is not, so the target is not proportional to it."
            _reject_rows(is_unexposed & has_target[name] & (values != 0), config.exposure, problem)
        if is_unexposed.any():
            logger.warning(f"Skipped {is_unexposed.sum():,} rows, whose {config.exposure!r} is 0.")
        labels["scale"], is_usable = exposure, is_usable & ~is_unexposed
    if not is_usable.any():
        raise DataError("No row is usable: each has a weight or an exposure of 0.")
    if len(targets) == 1:
        labels |= {"targets": targets[config.target[0]], "where": is_usable}
    else:
        labels |= {"targets": targets, "where": {k: v & is_usable for k, v in has_target.items()}}
    return LabeledTable(table, np.flatnonzero(is_usable), labels)


def check_target_signs(config: Config, all_labels: Batch) -> None:
    """Raises a `DomainError` that lists the rows whose targets a config's losses can't take."""
    for name, term in config.loss_terms.items():
        target = (term.target or name) if len(config.data.target) > 1 else None
        labels = select_labels(all_labels, target)
        loss = term.make_loss(config.data.get_unit(target)).at_step(0)
        sign, shifted = loss.curve.domain.target, labels["targets"] + loss.offset
        if sign == Sign.ANY:
            continue
        is_invalid = shifted <= 0 if sign == Sign.POSITIVE else shifted < 0
        problem = "zero or negative" if sign == Sign.POSITIVE else "negative"
        _reject_rows(
            is_invalid & (labels["where"] != 0),
            target or config.data.target[0],
            f"is {problem}{' even with the offset' if loss.offset else ''}, which {loss.name} "
            "can't take. Remove those rows, or shift them with loss.offset (1 suits counts). For "
            "zeros there are also loss.name=poisson_deviance and tweedie_deviance, and huber takes "
            "any sign.",
        )


def read_float_column(table: Table, column: str) -> FloatArray:
    """Returns a column as float32, with NaN where missing and infinity where too large."""
    with np.errstate(over="ignore"):
        return table.parse_numbers(column).astype(np.float32)


def read_nonnegative_column(
    table: Table, column: str, role: str, checked_rows: NDArray[np.bool_] | bool = True
) -> FloatArray:
    """Returns a column of weights or exposures, which must be finite and ≥ 0 in `checked_rows`."""
    values = read_float_column(table, column)
    is_valid = np.isfinite(values) & (values >= 0)
    problem = f"is missing, negative or infinite, which no {role} can be."
    _reject_rows(checked_rows & ~is_valid, column, problem)
    return values


def _reject_rows(is_invalid: NDArray[np.bool_], column: str, problem: str) -> None:
    row_numbers = np.flatnonzero(is_invalid) + 1
    if row_count := row_numbers.size:
        listing = ", ".join([*map(str, row_numbers[:5]), *(["…"] if row_count > 5 else [])])
        raise DomainError(f"Column {column!r}, in {row_count:,} row(s) ({listing}), {problem}")
