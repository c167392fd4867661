"""Merging the totals of any number of batches, without accumulating rounding errors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ratioflax.metrics.reductions import is_extremum
from ratioflax.metrics.totals import Metrics


class MetricsAccumulator:
    """Merges totals on their devices by Neumaier summation, in constant memory."""

    def __init__(self) -> None:
        self._total: Metrics | None = None
        self._error: Metrics | None = None

    def add_totals(self, totals: Metrics) -> None:
        """Merges the totals of one batch."""
        if self._total is None:
            self._total = totals
            return
        if self._error is None:
            self._error = _map_sums(jnp.zeros_like, self._total)
        self._total, self._error = _add_compensated(self._total, self._error, totals)

    def compute_metrics(self) -> dict[str, Any]:
        """Returns the metrics of all the batches, of which there must be at least one."""
        total, error = jax.tree.map(np.float64, jax.device_get((self._total, self._error)))
        return dict((total if error is None else total.merge(error)).compute())


def _map_sums(function: Any, *trees: Metrics) -> Metrics:
    """Maps the leaves that add. An extremum is exact, and merging it again changes nothing."""

    def map_node(*nodes: Any) -> Any:
        return nodes[0] if is_extremum(nodes[0]) else function(*nodes)

    mapped: Metrics = jax.tree.map(map_node, *trees, is_leaf=is_extremum)
    return mapped


@jax.jit
def _add_compensated(total: Metrics, error: Metrics, addend: Metrics) -> tuple[Metrics, Metrics]:
    """Adds `addend` to `total`, and the rounding error to `error`."""

    def compute_rounding_error(a: Array, b: Array, rounded: Array) -> Array:
        error = jnp.where(jnp.abs(a) > jnp.abs(b), (a - rounded) + b, (b - rounded) + a)
        return jnp.where(jnp.isfinite(rounded), error, 0)

    rounded = total.merge(addend)
    return rounded, error.merge(_map_sums(compute_rounding_error, total, addend, rounded))
