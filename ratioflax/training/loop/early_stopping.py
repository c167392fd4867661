"""Early stopping, and keeping the best state in host memory."""

import math
from dataclasses import dataclass
from typing import Literal, Self

import jax
import numpy as np
from jax.sharding import Sharding

from ratioflax.errors import ConfigError, TrainingError, make_unknown_name_error
from ratioflax.metrics.collection import MetricCollection
from ratioflax.objective.core import AUXILIARY_TERM, Objective
from ratioflax.objective.term_sums import compute_loss_metrics, get_term_names
from ratioflax.training.loop.validation import VALIDATION_PREFIX
from ratioflax.training.progress import LogRecord, Progress
from ratioflax.training.state import FlaxState
from ratioflax.training.state_transfer import copy_to_host
from ratioflax.utils.pytrees import flatten_tree

type MonitorMode = Literal["min", "max"]

_BEST_VALUES: dict[object, float] = {"min": -math.inf, "max": math.inf}


@dataclass(frozen=True)
class EarlyStopping:
    """Stops a run after `patience` log records without a better `monitor`, or never for `None`.

    Attributes:
        monitor: The key of the log records.
        patience: The number of log records.
        optimum: The value that is best: −∞ to minimise, ∞ to maximise, or one to approach.
        overridden_mode: `monitor_mode`, if it differs from the metric's own direction.
    """

    monitor: str
    patience: int | None
    optimum: float = -math.inf
    overridden_mode: MonitorMode | None = None

    @classmethod
    def from_arguments(
        cls,
        monitor: str | None,
        mode: MonitorMode | None,
        patience: int | None,
        metrics: MetricCollection,
    ) -> Self:
        """Validates the arguments of `fit`, and finds the metric's direction without `mode`."""
        if mode not in (None, *_BEST_VALUES):
            raise make_unknown_name_error("monitor_mode", mode, ("min", "max"))
        monitor, optimum = monitor or "val_loss", None
        name = monitor.removeprefix(VALIDATION_PREFIX)
        if name == "grad_norm" or name.partition("/")[0] == "loss":
            optimum = -math.inf
        elif name != monitor:
            optimum = metrics.get_best_value(name)
        if mode is not None:
            is_overridden = _BEST_VALUES[mode] != optimum
            return cls(monitor, patience, _BEST_VALUES[mode], mode if is_overridden else None)
        return cls(monitor, patience, math.nan if optimum is None else optimum)

    @property
    def uses_validation(self) -> bool:
        """Whether it is enabled and compares a validation metric."""
        return self.patience is not None and self.monitor.startswith(VALIDATION_PREFIX)

    def describe_monitor(self) -> str | None:
        """Returns what a resumed run must not change. Checkpoints store it."""
        if self.patience is None:
            return None
        return self.monitor + (f" ({self.overridden_mode})" if self.overridden_mode else "")

    def validate_monitor(
        self, objective: Objective, validation_entries: LogRecord | None, has_hooks: bool
    ) -> None:
        """Raises `ConfigError` unless `monitor` is a scalar with a direction.

        Args:
            objective: What the run minimises.
            validation_entries: The validation metrics of some data, if the run has any.
            has_hooks: Whether hooks may add keys, which are known only at the first log record.
        """
        names = get_term_names(objective)
        record = compute_loss_metrics(names, np.ones((len(names), 3)).tolist())
        record |= {"grad_norm": 0.0, **(validation_entries or {})}
        may_be_hook_key = has_hooks and bool(self.overridden_mode or math.isnan(self.optimum))
        if self.monitor in record or not may_be_hook_key:
            self._check_record(record, has_validation=validation_entries is not None)
        if math.isnan(self.optimum) and self.patience is not None:
            raise ConfigError(
                f"It is unknown whether monitor={self.monitor!r} should rise or fall. Pass "
                'monitor_mode="max" or "min".'
            )

    def _check_record(self, record: LogRecord, has_validation: bool = True) -> None:
        if self.monitor not in record:
            # The auxiliary term is logged only if the model sows a loss.
            keys = [key for key in record if key != f"loss/{AUXILIARY_TERM}"]
            problem = str(make_unknown_name_error("monitor", self.monitor, keys))
            if not has_validation and self.monitor.startswith(VALIDATION_PREFIX):
                problem = f"monitor={self.monitor!r} needs validation data."
            raise ConfigError(f"{problem} The log records contain: {', '.join(keys)}.")
        if shape := np.shape(record[self.monitor]):
            raise ConfigError(
                f"monitor={self.monitor!r} must be a scalar, but has the shape {shape}. Monitor a "
                "metric without keep_axes."
            )

    def update_progress(self, record: LogRecord, progress: Progress) -> bool:
        """Counts a log record towards `patience`, and returns whether it is the best so far."""
        if self.patience is None:
            return False
        if is_first := len(progress.records) == 1:
            self._check_record(record)
        value = float(record.get(self.monitor, math.nan))
        if math.isnan(value) and is_first:
            raise TrainingError(
                f"patience can't follow monitor={self.monitor!r}, which is undefined on these "
                "data. Choose another monitor."
            )
        if is_best := self._compute_score(value) < self._compute_score(progress.best_value):
            progress.best_value = value
        progress.records_since_best = 0 if is_best else progress.records_since_best + 1
        return is_best

    def _compute_score(self, value: float) -> float:
        """Returns a number to minimise. An infinite value is never the best."""
        if math.isinf(value):
            return math.inf
        if math.isinf(self.optimum):
            return -value if self.optimum > 0 else value
        return abs(value - self.optimum)

    def should_stop(self, progress: Progress) -> bool:
        """Returns whether `patience` log records have passed since the best one."""
        return self.patience is not None and progress.records_since_best >= self.patience


@dataclass
class BestStateStore:
    """The state of the best log record so far, in host memory, or `None`."""

    state: FlaxState | None = None

    def store_state(self, state: FlaxState) -> None:
        """Replaces the stored state by a copy of `state`."""
        self.state = None  # so that the host never has two copies
        self.state = copy_to_host(state)

    def restore_state(self, shardings: list[Sharding | None]) -> FlaxState:
        """Returns the stored state on the devices, with shardings from `get_leaf_shardings`."""
        leaves, structure = flatten_tree(self.state)
        restored: FlaxState = structure.unflatten(jax.device_put(leaves, shardings))
        return restored


def get_leaf_shardings(state: FlaxState) -> list[Sharding | None]:
    """Returns each leaf's sharding, or `None` for a leaf that isn't committed to a device."""
    return [x.sharding if x.committed else None for x in jax.tree.leaves(state)]
