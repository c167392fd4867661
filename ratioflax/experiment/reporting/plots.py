"""Plots of run comparisons and loss functions, and the Matplotlib helpers that all plots use."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ratioflax.errors import ConfigError
from ratioflax.loss import Loss

REFERENCE_LINE_STYLE: dict[str, Any] = {"color": "0.4", "linewidth": 0.8, "zorder": 0}

# Maps the minimum range of a log axis, in decades, to the mantissas of its ticks.
_TICK_MANTISSAS = {3: (1,), 1.5: (1, 3), 0.8: (1, 2, 5), 0: (1, 1.2, 1.5, 2, 3, 5, 7, 8.5)}


def add_subplots(
    figure: Figure | SubFigure, row_count: int, column_count: int, sharey: bool = False
) -> list[Axes]:
    """Adds a grid of subplots without top and right spines, and returns them in row-major order."""
    subplots = list(figure.subplots(row_count, column_count, sharey=sharey, squeeze=False).flat)
    for axes in subplots:
        axes.spines[["top", "right"]].set_visible(False)
    return subplots


def set_log_ticks(axis: Axis) -> None:
    """Sets decimal tick labels on a logarithmic axis, with more per decade on a narrower range."""
    low, high = np.log10(axis.get_view_interval())
    decade_count = next(count for count in _TICK_MANTISSAS if high - low >= count)
    axis.set_major_locator(LogLocator(subs=_TICK_MANTISSAS[decade_count]))
    axis.set_major_formatter(
        FuncFormatter(lambda x, _: f"{x:,.0f}" if 1 <= x < 1e7 and x % 1 == 0 else f"{x:g}")
    )
    axis.set_minor_formatter(NullFormatter())


def encode_figure(figure: Figure, image_format: str = "png") -> bytes:
    """Returns `figure` as the contents of an image file."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=image_format, dpi=110)
    return buffer.getvalue()


def plot_comparison(runs: Mapping[str, Mapping[str, Any]], metric_names: Sequence[str]) -> bytes:
    """Returns a PNG with a bar chart for each metric. `runs` maps run names to test metrics."""
    figure = Figure(figsize=(4.2 * len(metric_names), 1.2 + 0.6 * len(runs)), layout="constrained")
    subplots = add_subplots(figure, 1, len(metric_names), sharey=True)
    for axes, metric_name in zip(subplots, metric_names, strict=True):
        values = [metrics.get(metric_name) for metrics in runs.values()]
        bars = axes.barh(range(len(runs)), [value or 0 for value in values], height=0.6)
        axes.bar_label(bars, ["undefined" if x is None else f"{x:.3g}" for x in values], padding=3)
        axes.set_title(metric_name, parse_math=False)
        axes.set_xmargin(0.2)
        axes.locator_params(axis="x", nbins=4)
        if metric_name.endswith("total_ratio"):
            axes.axvline(1, **REFERENCE_LINE_STYLE)
    labels = [f"{name}\n{metrics.get('estimates', '')}".strip() for name, metrics in runs.items()]
    subplots[0].set_yticks(range(len(runs)), labels, parse_math=False, fontsize=9)
    subplots[0].invert_yaxis()
    return encode_figure(figure)


def plot_loss_curves(losses: Sequence[Loss], image_format: str = "png") -> bytes:
    """Returns an image of each loss and its gradient in log r, for a target of 1 and no offset."""
    if names := [loss.name for loss in losses if loss.per_sample]:
        raise ConfigError(f"{names[0]} is a per-sample loss, so it has no curve in r to plot.")
    figure = Figure(figsize=(10.4, 3.8), layout="constrained")
    loss_axes, gradient_axes = add_subplots(figure, 1, 2)
    z = np.linspace(-np.log(10), np.log(10), 801, dtype=np.float32)
    r, maxima = np.exp(z), []
    for index, loss in enumerate(losses):
        value_and_grad = jax.value_and_grad(Loss(loss.curve, "exp", None, 1.0))
        values, gradients = jax.jit(jax.vmap(value_and_grad, (0, None)))(z, 1.0)
        line_style = ["-", "--", "-.", ":"][index % 4]  # distinguishes curves that coincide
        loss_axes.semilogx(r, values, line_style, label=loss.name)
        gradient_axes.semilogx(r, gradients, line_style)
        maxima.append([np.max(values), np.max(np.abs(gradients))])
    # The limits are clipped, so that a steep loss doesn't make the others unreadable.
    loss_limit, gradient_limit = np.minimum(np.max(maxima, 0), 5) * 1.05
    loss_axes.set(title="Loss", ylim=(-0.02 * loss_limit, loss_limit))
    gradient_axes.set(title="Gradient in log r", ylim=(-gradient_limit, gradient_limit))
    gradient_axes.axhline(0, **REFERENCE_LINE_STYLE)
    for axes in (loss_axes, gradient_axes):
        axes.set(xlabel="r = prediction / target", xlim=(0.1, 10))
        set_log_ticks(axes.xaxis)
    for text in figure.legend(frameon=False, loc="outside right upper", fontsize=9).get_texts():
        text.set_parse_math(False)
    return encode_figure(figure, image_format)
