"""The panels of a report that show test examples: scalars, series and fields."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.ticker import MaxNLocator

from ratioflax.experiment.model.fitted_heads import MAX_CHANNEL_COUNT, FloatArray
from ratioflax.experiment.reporting import plots

_MAX_POINT_COUNT, _MAX_SERIES_COUNT, _MAX_FIELD_COUNT = 5000, 3, 3  # examples plotted per target


class TargetExamples(NamedTuple):
    """One target's test examples. Masked targets are NaN. Quantiles add an axis to predictions."""

    name: str
    predictions: FloatArray
    targets: FloatArray
    inputs: object = None


def reduce_rank(examples: TargetExamples) -> TargetExamples:
    """Reduces the targets to scalars `[N]`, series `[N, T]` or fields `[N, H, W]`.

    The returned predictions always have a trailing quantile axis.
    """
    name, predictions, targets, inputs = examples
    suffix, index = _select_plane(targets.shape)
    predictions = predictions.reshape(*targets.shape, -1)
    return TargetExamples((name + suffix)[:60], predictions[index], targets[index], inputs)


def _select_plane(shape: tuple[int, ...]) -> tuple[str, tuple[int | slice, ...]]:
    """Returns a description and an index that leave at most two axes besides the batch axis.

    It drops trailing axes of length 1, and selects channel 0 and the middle slice of a volume.
    """
    index: list[int | slice] = [slice(None)] * len(shape)
    rank, suffix = len(shape), ""
    while rank > 1 and shape[rank - 1] == 1:
        index[rank - 1], rank = 0, rank - 1
    if rank > 2 and shape[rank - 1] <= min(MAX_CHANNEL_COUNT, shape[rank - 2] - 1):
        index[rank - 1], rank, suffix = 0, rank - 1, ", channel 0"
    for axis in range(1, rank - 2):
        index[axis] = shape[axis] // 2
        suffix += f", axis {axis} at {index[axis]}"
    return suffix, tuple(index)


def is_scalar(examples: TargetExamples) -> bool:
    """Returns whether a result of `reduce_rank` has one value per example."""
    return examples.targets.ndim == 1


def get_panel_height(examples: TargetExamples) -> float:
    """Returns the height, in inches, that `plot_examples` needs."""
    if examples.targets.ndim < 3:
        return 3.2 if is_scalar(examples) else 4.4
    return 0.4 + 2.1 * min(_MAX_FIELD_COUNT, len(examples.targets))


def plot_examples(subfigure: SubFigure, examples: TargetExamples) -> None:
    """Plots a result of `reduce_rank`."""
    if is_scalar(examples):
        plot_scalars(plots.add_subplots(subfigure, 1, 2), examples)
    elif examples.targets.ndim == 2:
        _plot_series(subfigure, examples)
    else:
        _plot_fields(subfigure, examples)


def _select_middle_quantile(predictions: FloatArray) -> FloatArray:
    return predictions[..., predictions.shape[-1] // 2]


def plot_scalars(subplots: Sequence[Axes], examples: TargetExamples) -> None:
    """Plots predictions against targets, and a histogram of ratios (errors for signed targets)."""
    scatter, histogram = subplots
    mask = ~np.isnan(examples.targets)
    predictions = _select_middle_quantile(examples.predictions)[mask].astype(float)
    targets = examples.targets[mask].astype(float)
    is_positive = (predictions > 0) & (targets > 0)
    is_log_scale = bool(is_positive.any() and (targets >= 0).all())
    title = "Test rows"
    if is_log_scale and not is_positive.all():
        title += f" ({np.sum(~is_positive):,} not positive, not shown)"
        predictions, targets = predictions[is_positive], targets[is_positive]
    scatter.set(title=title, ylabel="predicted")
    scatter.set_xlabel(f"actual {examples.name}", parse_math=False)
    if not len(targets):
        return
    bounds = min(predictions.min(), targets.min()), max(predictions.max(), targets.max())
    points = targets[:_MAX_POINT_COUNT], predictions[:_MAX_POINT_COUNT]
    scatter.plot(*points, ".", markersize=4, alpha=np.clip(300 / len(targets), 0.2, 0.8))
    scatter.plot(bounds, bounds, **plots.REFERENCE_LINE_STYLE)
    errors = np.log(predictions / targets) if is_log_scale else predictions - targets
    limit = max(0.2 if is_log_scale else 1e-30, np.quantile(np.abs(errors), 0.995))
    counts, edges = np.histogram(errors.clip(-limit, limit), 41, (-limit, limit))
    histogram.stairs(counts, np.exp(edges) if is_log_scale else edges, fill=True)
    histogram.axvline(1 if is_log_scale else 0, **plots.REFERENCE_LINE_STYLE | {"zorder": 3})
    histogram.set(title="Errors", xlabel="predicted − actual", ylabel="rows")
    if is_log_scale:
        scatter.set(xscale="log", yscale="log")
        histogram.set(title="Ratios", xlabel="predicted / actual", xscale="log")
        for axis in (scatter.xaxis, scatter.yaxis, histogram.xaxis):
            plots.set_log_ticks(axis)


def _plot_series(subfigure: SubFigure, examples: TargetExamples) -> None:
    """Plots the first series with their predictions and quantile range, each above its error."""
    series_count = min(_MAX_SERIES_COUNT, len(examples.targets))
    subplots = plots.add_subplots(subfigure, 2, series_count)
    for index in range(series_count):
        axes, error_axes = subplots[index], subplots[series_count + index]
        quantiles, targets = examples.predictions[index], examples.targets[index]
        predictions = _select_middle_quantile(quantiles)
        axes.plot(targets, ".-", color="0.15", markersize=3, label="actual")
        axes.plot(predictions, color="C0", label="predicted")
        if quantiles.shape[-1] > 1:
            low, high = quantiles.min(-1), quantiles.max(-1)
            axes.fill_between(
                np.arange(len(low)),
                low,
                high,
                color="C0",
                alpha=0.2,
                linewidth=0,
                label="outer quantiles",
            )
        axes.set_title(f"{examples.name}, test example {index + 1}", parse_math=False)
        error_axes.plot(predictions - targets, ".-", color="C3", markersize=3)
        for subplot in (axes, error_axes):
            subplot.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        error_axes.axhline(0, **plots.REFERENCE_LINE_STYLE)
        error_axes.set(xlabel="position", ylabel="predicted − actual" if index == 0 else "")
    subplots[0].legend(frameon=False)


def _plot_fields(subfigure: SubFigure, examples: TargetExamples) -> None:
    """Plots a row for each of the first fields: any input field, the target and its errors."""
    field_count = min(_MAX_FIELD_COUNT, len(examples.targets))
    subfigure.suptitle(f"{examples.name}: {field_count} test examples", parse_math=False)
    input_title, inputs = _find_input_field(examples.inputs)
    column_count = 4 if inputs is None else 5
    subplots = iter(plots.add_subplots(subfigure, field_count, column_count))
    for index in range(field_count):
        predictions = _select_middle_quantile(examples.predictions[index]).astype(float)
        targets = examples.targets[index].astype(float)
        errors, mask = predictions - targets, ~np.isnan(targets)
        values = targets[mask] if mask.any() else predictions
        divisor_name, divisor = "actual", targets
        if not (values > 0).all():  # a ratio would be largest wherever the target crosses 0
            divisor_name, divisor = "RMS of actual", np.sqrt(np.mean(values**2)) or np.nan
        colors = {"vmin": values.min(), "vmax": values.max()}
        if inputs is not None:
            _plot_image(next(subplots), input_title, inputs[index], cmap="cividis")
        _plot_image(next(subplots), "actual", targets, **colors)
        _plot_image(next(subplots), "predicted", predictions, **colors)
        signed_fields = {"error": errors, f"error / {divisor_name}": errors / divisor}
        for title, field in signed_fields.items():
            limit = np.abs(field)[np.isfinite(field)].max(initial=1e-30)
            _plot_image(next(subplots), title, field, cmap="RdBu_r", vmin=-limit, vmax=limit)


def _find_input_field(inputs: object) -> tuple[str, FloatArray | None]:
    """Returns a title and a plane `[N, H, W]` of the first input array that has one."""
    for path, leaf in jax.tree.leaves_with_path(inputs):
        suffix, index = _select_plane(np.shape(leaf))
        if (plane := np.asarray(leaf)[index]).ndim == 3:
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            return f"input {name}".strip()[:20] + suffix, plane.real.astype(float)
    return "", None


def _plot_image(axes: Axes, title: str, field: FloatArray, **style: Any) -> None:
    height, width = field.shape
    aspect = 1.0 if max(height, width) <= 2 * min(height, width) else width / height
    colormap = colormaps[style.pop("cmap", "viridis")].with_extremes(bad="0.6")  # masked is grey
    image = axes.imshow(field, colormap, aspect=aspect, **style)
    axes.figure.colorbar(image, ax=axes, shrink=0.8)
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.set_axis_off()
