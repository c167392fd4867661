import numpy as np
import pytest
from numpy.testing import assert_allclose

from ratioflax.experiment.reporting import plots
from ratioflax.experiment.reporting.example_plots import TargetExamples
from ratioflax.experiment.reporting.metric_plots import MetricCurve
from ratioflax.experiment.reporting.report import ReportMetrics, render_report


@pytest.mark.slow
def test_report_plots_kept_axes_inputs_and_relative_error(monkeypatch):
    monkeypatch.setattr(plots, "encode_figure", lambda figure: figure)
    inputs, targets = np.random.default_rng(0).uniform(1, 2, (2, 1, 12, 12, 2))
    table = np.arange(6.0).reshape(3, 2)
    metrics = ReportMetrics(
        {"u": "relative_l2"}, [MetricCurve("by_lead", "rmse", (1, 4), table, None)]
    )
    examples = TargetExamples("u", 1.1 * targets, targets, inputs)
    figure = render_report({"step": [1, 2], "loss": [2, 1]}, [examples], metrics)
    panels = {axes.get_title(): axes for axes in figure.axes}
    assert panels["Learning curve"].get_ylabel() == "relative_l2"
    curve = panels["by_lead"]
    assert (curve.get_xlabel(), curve.get_ylabel()) == ("index along axis 1", "rmse")
    assert_allclose([line.get_ydata() for line in curve.lines], table.T)
    assert_allclose(panels["input, channel 0"].images[0].get_array(), inputs[0, ..., 0])
    assert_allclose(panels["error / actual"].images[0].get_array(), 0.1)
