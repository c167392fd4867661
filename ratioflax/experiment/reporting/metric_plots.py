"""The panels of a report that show metrics: against the step, and against a kept axis."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ratioflax.experiment.model.fitted_heads import FloatArray
from ratioflax.experiment.reporting import plots

type History = Mapping[str, Sequence[float]]

_MAX_LINE_COUNT = 8


class MetricCurve(NamedTuple):
    """A test metric that is an array.

    Attributes:
        key: Its key among the metrics.
        metric_name: The name of the built-in metric, the loss or the function.
        keep_axes: Its `keep_axes`, if it is a `MetricSpec`.
        values: The model's values.
        baseline: The best constant's, if it has any.
    """

    key: str
    metric_name: str
    keep_axes: Sequence[int]
    values: FloatArray
    baseline: FloatArray | None


def plot_learning_curve(axes: Axes, history: History, key: str, title: str, label: str) -> None:
    """Plots a loss of the history in training and in validation, with `label` on its axis."""
    lines = {"training": history[key], "validation": history.get(f"val_{key}", [])}
    lines = {name: values for name, values in lines.items() if len(values)}
    for name, values in lines.items():
        axes.plot(history["step"], values, marker=".", label=name)
    axes.set_title(title[:40], parse_math=False)
    axes.set_xlabel("step")
    axes.set_ylabel(label[:30], parse_math=False)
    axes.legend(frameon=False)
    _choose_scale(axes, np.concatenate(list(lines.values()), dtype=float, casting="unsafe"), 3)


def plot_metric_curve(axes: Axes, curve: MetricCurve) -> None:
    """Plots a metric against its first axis, with a line for each index of the others.

    Where those would be too many, two axes are shown as an image, and more by their first lines.
    """
    values = np.asarray(curve.values, float)
    kept_axes = sorted(curve.keep_axes, key=lambda axis: (axis < 0, axis))
    labels = [f"index along axis {axis}" for axis in kept_axes] or ["index"] * values.ndim
    axes.set_title(curve.key[:40], parse_math=False)
    axes.set_xlabel(labels[0])
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    if values.ndim == 2 and values.shape[1] > _MAX_LINE_COUNT:
        image = axes.imshow(values, aspect="auto")
        axes.figure.colorbar(image, ax=axes).set_label(curve.metric_name[:30], parse_math=False)
        axes.set(xlabel=labels[1], ylabel=labels[0])
        axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
        return
    lines = values.reshape(len(values), -1).T[:_MAX_LINE_COUNT]
    for line, index in zip(lines, np.ndindex(values.shape[1:]), strict=False):
        axes.plot(line, marker=".", label=", ".join(map(str, index)) or "model")
    if values.ndim == 1 and curve.baseline is not None:
        axes.plot(curve.baseline, "--", color="0.4", linewidth=1, label="best constant")
        values = np.append(values, curve.baseline)
    axes.set_ylabel(curve.metric_name[:30], parse_math=False)
    title = f"axis {', '.join(map(str, kept_axes[1:]))}" if kept_axes[1:] else None
    axes.legend(frameon=False, title=title, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    _choose_scale(axes, values, 20)


def _choose_scale(axes: Axes, values: FloatArray, max_linear_ratio: float) -> None:
    """Makes the y-axis logarithmic if `values` are positive, and span a wide range."""
    values = values[np.isfinite(values)]
    if values.size and values.min() > 0 and values.max() > max_linear_ratio * values.min():
        axes.set_yscale("log")
        plots.set_log_ticks(axes.yaxis)
