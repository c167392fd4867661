"""The layout of a run's `report.png`: learning curves, metrics by kept axis, and test examples."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matplotlib.figure import Figure

from ratioflax.experiment.reporting import example_plots, plots
from ratioflax.experiment.reporting.example_plots import TargetExamples
from ratioflax.experiment.reporting.metric_plots import (
    History,
    MetricCurve,
    plot_learning_curve,
    plot_metric_curve,
)

_MAX_TARGET_COUNT, _MAX_TERM_COUNT, _MAX_CURVE_COUNT, _CURVES_PER_ROW = 4, 6, 24, 3
_FIGURE_WIDTH, _CURVE_HEIGHT = 12.6, 2.8


class ReportMetrics(NamedTuple):
    """The name of each term's loss or function, and the test metrics that are arrays."""

    loss_names: Mapping[str, str]
    curves: Sequence[MetricCurve] = ()


def render_report(
    history: History, target_examples: Sequence[TargetExamples], metrics: ReportMetrics
) -> bytes:
    """Returns the report as a PNG: rows of learning curves and of metrics, and each target's."""
    target_examples = list(map(example_plots.reduce_rank, target_examples[:_MAX_TARGET_COUNT]))
    term_names = [key.removeprefix("loss/") for key in history if key.startswith("loss/")]
    total_label = "weighted sum of terms"
    if len(term_names) <= 1 and len(metrics.loss_names) == 1:
        term_names, total_label = [], next(iter(metrics.loss_names.values()))
    term_names = term_names[:_MAX_TERM_COUNT]
    curve_rows = list(itertools.batched(metrics.curves[:_MAX_CURVE_COUNT], _CURVES_PER_ROW))
    is_single_scalar = len(target_examples) == 1 and example_plots.is_scalar(target_examples[0])
    if is_single_scalar and not term_names and not curve_rows:
        figure = Figure(figsize=(_FIGURE_WIDTH, 3.8), layout="constrained")  # all fits in one row
        loss_axes, *target_axes = plots.add_subplots(figure, 1, 3)
        plot_learning_curve(loss_axes, history, "loss", "Learning curve", total_label)
        example_plots.plot_scalars(target_axes, target_examples[0])
        return plots.encode_figure(figure)

    heights = [_CURVE_HEIGHT] * (1 + len(curve_rows))
    heights += map(example_plots.get_panel_height, target_examples)
    figure = Figure(figsize=(_FIGURE_WIDTH, sum(heights)), layout="constrained")
    rows = iter(figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0])
    loss_axes, *term_axes = plots.add_subplots(next(rows), 1, 1 + len(term_names))
    plot_learning_curve(loss_axes, history, "loss", "Learning curve", total_label)
    for axes, name in zip(term_axes, term_names, strict=True):
        label = metrics.loss_names.get(name, "sown losses")
        plot_learning_curve(axes, history, f"loss/{name}", name, label)
    for curves in curve_rows:
        for axes, curve in zip(plots.add_subplots(next(rows), 1, len(curves)), curves, strict=True):
            plot_metric_curve(axes, curve)
    for examples in target_examples:
        example_plots.plot_examples(next(rows), examples)
    return plots.encode_figure(figure)
