"""`Metrics`: the totals of all metrics, which merge by addition across batches and devices."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ratioflax.errors import ShapeError
from ratioflax.loss import Loss
from ratioflax.loss.evaluation.arguments import LossArguments
from ratioflax.metrics.head_metrics import compute_direct_metrics
from ratioflax.metrics.reductions import Extremum, MetricTotals, is_extremum
from ratioflax.metrics.regression import RegressionMetrics
from ratioflax.objective.conversion import convert_to_objective
from ratioflax.objective.core import UNNAMED_TERM, get_output_heads
from ratioflax.objective.term_sums import compute_loss_metrics, get_term_names, stack_term_sums
from ratioflax.utils.arrays import Values


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Metrics:
    """Weighted sums over a set of examples, as a pytree that `jit` and `psum` accept.

    The means of batches can't be averaged if their sizes or masks differ. These sums can be
    added with `merge`, and `compute` turns them into metrics at the end.

    Examples:
        >>> loss = rf.get_loss("lpre")
        >>> merged = rf.Metrics.of(loss, [1.0], [2.0]).merge(rf.Metrics.of(loss, [4.0], [2.0]))
        >>> merged.compute()["mape"]
        0.75
    """

    term_names: tuple[str, ...] = field(metadata={"static": True})
    terms: Array  # from `stack_term_sums`
    heads: dict[str, RegressionMetrics]  # by the prefix of the head's metric names
    user_totals: dict[str, MetricTotals] = field(default_factory=dict)  # by metric name
    aliases: tuple[tuple[str, str], ...] = field(default=(), metadata={"static": True})

    @classmethod
    def of(
        cls,
        loss: Loss,
        outputs: Values,
        targets: Values,
        *,
        where: Values | None = None,
        weights: Values | None = None,
        scale: Values | None = None,
        reference: Values | None = None,
        factor: float = 1.25,
    ) -> Self:
        """Computes the sums of the loss and the built-in metrics for one batch.

        Args:
            loss: The loss, which provides the link and the metric `loss`.
            outputs: The model's outputs before the link, of shape `[B, ...]`.
            targets: The targets, broadcastable to `outputs`.
            where: A boolean mask, broadcastable to `outputs`, false for the elements to ignore.
            weights: Finite, non-negative weights, broadcastable to `outputs`.
            scale: The scale of each example, of shape `[B, ...]`, which multiplies its prediction.
            reference: The reference error of each example, of shape `[B]`, for `mase` and the like.
            factor: The largest ratio between prediction and target, in either direction, that
                counts for `within_factor`.

        Returns:
            The sums of this batch.

        Raises:
            ConfigError: If `factor` isn't greater than 1.
            ShapeError: If an argument's shape is incompatible with that of `outputs`.

        Examples:
            >>> metrics = rf.Metrics.of(rf.get_loss("lpre"), [3.0, 9.0], [2.0, 0.0], where=[1, 0])
            >>> metrics.compute()["mae"]
            1.0
        """
        arrays = {"where": where, "weights": weights, "scale": scale, "reference": reference}
        objective = convert_to_objective(loss)
        totals = {UNNAMED_TERM: loss.totals(outputs, targets, **arrays)}
        data = LossArguments.from_values(outputs, targets, where, weights, scale, reference)
        head = compute_direct_metrics(get_output_heads(objective).heads[0], data, factor)
        return cls(get_term_names(objective), stack_term_sums(objective, totals), {"": head})

    def merge(self, other: "Metrics") -> "Metrics":
        """Adds the sums of another set of examples.

        Args:
            other: Sums of the same metrics.

        Returns:
            The sums over both sets of examples.

        Raises:
            ShapeError: If a kept axis has another length in `other`.
        """
        return cast(Metrics, jax.tree.map(_merge_nodes, self, other, is_leaf=is_extremum))

    def compute(self) -> dict[str, Any]:
        """Computes the metrics from the sums, on the host.

        A Q-error is max(r, 1/r). Its quantiles Q have a relative error of at most
        0.0006 · (0.01 + log Q): 0.05% at Q = 2, and 0.5% at Q = 1000.

        Returns:
            The metrics by name: floats, and arrays for those with `keep_axes`. An undefined one,
            such as MAPE with a target of 0, is NaN.

        Raises:
            ConfigError: If a function's scalar or a custom metric's totals depend on the batching.
        """
        sums = jax.device_get(self)
        metrics: dict[str, Any] = {}
        if self.term_names:
            metrics |= compute_loss_metrics(self.term_names, np.asarray(sums.terms, float).tolist())
        for prefix, head in sums.heads.items():
            metrics |= {prefix + name: value for name, value in head.compute().items()}
        metrics |= {name: totals.compute() for name, totals in sums.user_totals.items()}
        return metrics | {alias: metrics[name] for alias, name in self.aliases}


def reduce_across_devices(metrics: Metrics, axis_name: Hashable) -> Metrics:
    """Merges the totals of all the devices along a mapped axis."""

    def reduce_node(node: Any) -> Any:
        if not isinstance(node, Extremum):
            return jax.lax.psum(node, axis_name)
        has_nan = jax.lax.psum(jnp.isnan(node.maximum).astype(int), axis_name)
        maximum = jnp.where(has_nan, jnp.nan, jax.lax.pmax(node.maximum, axis_name))
        return replace(node, maximum=maximum)

    return cast(Metrics, jax.tree.map(reduce_node, metrics, is_leaf=is_extremum))


def _merge_nodes(first: Any, second: Any) -> Any:
    shapes = [np.shape(jax.tree.leaves(node)[0]) for node in (first, second)]
    if shapes[0] != shapes[1]:
        raise ShapeError(
            f"A metric's totals have the shape {shapes[0]} in one batch and {shapes[1]} in "
            "another. Pad each axis in keep_axes to one length, and mask the padding with `where`."
        )
    if not isinstance(first, Extremum):
        return first + second
    xp = jnp if isinstance(first.maximum, Array) or isinstance(second.maximum, Array) else np
    return jax.tree.map(xp.maximum, first, second)
