"""`MetricCollection`: the metrics that `fit` and `evaluate` compute for each batch."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self, cast

import jax
import jax.numpy as jnp

from ratioflax.errors import ConfigError
from ratioflax.loss import Loss, LossLike, get_loss
from ratioflax.metrics.context_metrics import FunctionMetric, ObjectMetric, correct_scalar_term
from ratioflax.metrics.head_metrics import BuiltInMetric, LossMetric, compute_default_metrics
from ratioflax.metrics.reductions import MetricTotals, ReductionOptions
from ratioflax.metrics.regression import (
    BEST_VALUES,
    BUILT_IN_METRIC_NAMES,
    QUANTILE_METRIC_NAMES,
    validate_factor,
)
from ratioflax.metrics.spec import CustomMetric, MetricLike, MetricSpec
from ratioflax.metrics.totals import Metrics
from ratioflax.objective.context import Context
from ratioflax.objective.core import Objective, get_output_heads, get_selector
from ratioflax.objective.output_heads import OutputHeads
from ratioflax.objective.scored_head import ScoredHead
from ratioflax.objective.selectors import Selector
from ratioflax.objective.term import is_context_function, require_one_argument
from ratioflax.objective.term_sums import get_term_names, stack_term_sums
from ratioflax.utils.snapshots import StaticObject, take_snapshot

type MetricsLike = Mapping[str, MetricLike] | Iterable[MetricLike]

type _Metric = BuiltInMetric | LossMetric | FunctionMetric | ObjectMetric

_RESERVED_NAMES = set(BUILT_IN_METRIC_NAMES) - set(QUANTILE_METRIC_NAMES)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MetricCollection:
    """The metrics to compute in addition to the objective's terms and the built-in metrics.

    Attributes:
        metrics: The user's metrics, by name.
        factor: The factor of `within_factor`.
    """

    metrics: dict[str, _Metric]
    factor: float = field(metadata={"static": True})

    @classmethod
    def from_argument(cls, metrics: MetricsLike | None, factor: float = 1.25) -> Self:
        """Validates and converts the `metrics` argument of `fit` and `evaluate`."""
        validate_factor(factor)
        converted = {}
        for name, value in _assign_names({} if metrics is None else metrics).items():
            converted[name] = metric = _convert_metric(value, factor)
            is_reserved = name in _RESERVED_NAMES or name.split("/")[0] == "loss"
            if is_reserved and metric != BuiltInMetric(name, ReductionOptions(), factor):
                raise ConfigError(
                    f"{name!r} is reserved for a built-in metric. Pass `metrics` as a mapping, "
                    "with another name."
                )
        return cls(converted, factor)

    def get_best_value(self, key: str) -> float | None:
        """Returns the value that the metric `key` should approach, or `None` if that is unknown."""
        name = key if key in self.metrics else key.rpartition("/")[2]
        metric = self.metrics.get(name)
        if isinstance(metric, ObjectMetric):
            return None
        if metric is None:
            return BEST_VALUES.get(name, -math.inf) if name in BUILT_IN_METRIC_NAMES else None
        if isinstance(metric, BuiltInMetric):
            return BEST_VALUES.get(metric.name, -math.inf)
        return -math.inf

    def compute_totals(self, objective: Objective, context: Context) -> Metrics:
        """Returns the sums of the objective's terms and of all metrics for one forward pass.

        With several heads, the metrics of the head K are named `K/metric`, and a head skips the
        metrics that aren't applicable to it.

        Raises:
            ConfigError: If a metric is applicable to no head.
        """
        heads = get_output_heads(objective)
        term_names, term_sums = cast(tuple[str, ...], ()), jnp.zeros((0, 3))
        if objective.terms:
            term_names, totals = get_term_names(objective), objective.totals(context)
            for name, term in objective.terms.items():
                if term.function is not None:
                    totals[name] = correct_scalar_term(
                        name, term.function, totals[name], context, heads
                    )
            term_sums = stack_term_sums(objective, totals)
        default_totals, aliases = {}, []
        user_totals: dict[str, MetricTotals] = {}
        unused_names = set(self.metrics)
        selectors = _list_scored_heads(objective, heads, context)
        for head_name, selector in selectors.items():
            prefix = f"{head_name}/" if len(selectors) > 1 else ""
            output, arrays = selector.get_loss_arguments(context.outputs, context.batch)
            head = heads.find_head(selector.output, context.outputs)
            batch_arrays = selector.get_target_arrays(context.batch)
            scored = ScoredHead.from_output(head, output, arrays, batch_arrays)
            sums = compute_default_metrics(scored, output, arrays["scale"], self.factor)
            default_totals[prefix] = sums
            for name, metric in self.metrics.items():
                if not isinstance(metric, BuiltInMetric | LossMetric):
                    continue
                if prefix and not metric.is_applicable(scored):  # a sole head raises the cause
                    continue
                if isinstance(metric, BuiltInMetric):
                    metric.require_applicable(name, scored)
                unused_names.discard(name)
                if isinstance(metric, LossMetric):
                    metric = replace(metric, loss=metric.loss.at_step(context.step))
                elif metric == BuiltInMetric(metric.name, ReductionOptions(), self.factor):
                    aliases.append((prefix + name, prefix + metric.name))
                    continue
                user_totals[prefix + name] = metric.compute_totals(scored)
        for name, metric in self.metrics.items():
            if isinstance(metric, FunctionMetric | ObjectMetric):
                user_totals[name] = metric.compute_totals(name, context, heads)
            elif name in unused_names:
                raise ConfigError(
                    f"The metric {name!r} is applicable to no head. It needs a head with a loss, "
                    "whose targets have any keep_axes. A per-sample metric needs several values "
                    "per example, or a `reference`, and coverage and weighted_quantile_loss need "
                    "several quantiles."
                )
        return Metrics(term_names, term_sums, default_totals, user_totals, tuple(aliases))


def _list_scored_heads(
    objective: Objective, heads: OutputHeads, context: Context
) -> dict[str, Selector]:
    """Returns each distinct pair of an output and a target, by the name of its first term.

    Without terms, they are those of `heads`. All have the same output if the model doesn't return
    a mapping, and likewise for the targets.
    """
    selectors = {name: get_selector(objective, name) for name in objective.losses}
    if not objective.terms:
        selectors = {head.name: head.selector for head in heads.heads}
    first_selectors: dict[tuple[str, str], tuple[str, Selector]] = {}
    for name, selector in selectors.items():
        output = selector.output if isinstance(context.outputs, Mapping) else ""
        target = selector.target if isinstance(context.batch.get("targets"), Mapping) else ""
        first_selectors.setdefault((output, target), (name, selector))
    return dict(first_selectors.values())


def _convert_metric(value: MetricLike, factor: float) -> _Metric:
    if isinstance(value, type):
        raise ConfigError(f"The metric {value.__name__} is a class. Pass an instance of it.")
    if isinstance(value, CustomMetric):
        return ObjectMetric(StaticObject(value, take_snapshot(value)))
    spec = value if isinstance(value, MetricSpec) else MetricSpec(value)
    metric = spec.metric
    options = ReductionOptions(tuple(spec.keep_axes), spec.per_sample, spec.reduction)
    if isinstance(metric, str) and metric in BUILT_IN_METRIC_NAMES:
        validate_factor(factor := factor if spec.factor is None else spec.factor)
        return BuiltInMetric(metric, options, factor)
    if is_context_function(metric):
        require_one_argument(metric)
        return FunctionMetric(StaticObject(metric, take_snapshot(metric)), options)
    return LossMetric(get_loss(cast(LossLike, metric)), options)


def _assign_names(metrics: MetricsLike) -> dict[str, MetricLike]:
    """Returns `metrics` by name. An entry of a list is named after its loss or function."""
    if isinstance(metrics, Mapping):
        return dict(metrics)
    named_metrics: dict[str, MetricLike] = {}
    is_single = isinstance(metrics, str) or not isinstance(metrics, Iterable)
    for value in [cast(MetricLike, metrics)] if is_single else metrics:
        metric = value.metric if isinstance(value, MetricSpec) else value
        if isinstance(metric, str):
            name = metric
        elif isinstance(metric, Loss | Mapping):
            name = get_loss(metric).name
        else:
            name = getattr(metric, "__name__", type(metric).__name__)
        if name in named_metrics:
            raise ConfigError(f"Two metrics are named {name!r}. Pass `metrics` as a mapping.")
        named_metrics[name] = value
    return named_metrics
