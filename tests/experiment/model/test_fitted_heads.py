"""Output scales and corrections, which need no training."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ratioflax as rf
from ratioflax.experiment.model.fitted_heads import FittedHead

RNG = np.random.default_rng(0)


def fit_head(loss, quantiles=(), **labels):
    return FittedHead.from_labels(rf.get_loss(loss), labels, quantiles, fit_scale=True)


def test_head_scales_channels_separately_and_grid_jointly():
    fields = RNG.normal(size=(20, 12, 12, 2)) * [1e-20, 1e20] + [0, 3e20]
    head = fit_head("relative_l2", targets=fields)
    mean = fields.mean((0, 1, 2))
    deviation = np.abs(fields - mean).mean((0, 1, 2))
    assert_allclose(head.loss["output_scale"], deviation, rtol=1e-3)
    assert_allclose(head.shift, mean / deviation, atol=1e-3)
    assert len(fit_head("relative_l2", targets=fields[..., 0]).shift) == 1


def test_head_ignores_masked_targets_and_fits_rate():
    targets, scale = np.array([2.0, 10, np.nan]), np.array([1.0, 2, np.nan])
    loss = {"name": "poisson_deviance", "link": "exp"}
    head = fit_head(loss, targets=targets, scale=scale, where=np.array([True, True, False]))
    assert_allclose([head.loss["output_scale"], *head.constant], 12 / 3, rtol=1e-5)


def test_head_rejects_weights_of_wrong_shape():
    with pytest.raises(rf.ShapeError, match=r"weights of shape \(4, 2\).*\(4, 3\)"):
        fit_head("huber", targets=np.ones((4, 3)), weights=np.ones((4, 2)))


def test_loss_magnitude_depends_on_unit_only_for_distance_loss():
    head = fit_head("squared_error", targets=np.array([-1e-6, 1e-6, -1e-6, 1e-6]))
    assert head.loss_magnitude == pytest.approx(1e-12, abs=1e-14)
    assert fit_head("lpre", targets=np.array([1.0, 9])).loss_magnitude == 1


@pytest.mark.parametrize("loss", ["squared_error", {"name": "gamma_deviance", "link": "exp"}])
def test_corrections_match_total_and_quantile_levels(loss):
    scale, weights = RNG.uniform(1, 5, (2, 1000))
    labels = {"targets": scale * RNG.lognormal(size=1000), "scale": scale, "weights": weights}
    outputs = RNG.uniform(1, 1.2, (1000, 3)).astype(np.float32)
    head = fit_head(loss, (0.1, 0.9), **labels)
    head = head.calibrate_quantiles(outputs, labels, independent_count=1000, symmetric_drift=False)
    head = head.calibrate_total(outputs, labels)
    prediction, low, high = head.apply_corrections(outputs, scale).T
    assert_allclose(weights @ prediction, weights @ labels["targets"], rtol=1e-5)
    levels = [np.average(labels["targets"] <= bound, weights=weights) for bound in (low, high)]
    assert_allclose(levels, [0.1, 0.9], atol=0.005)


def test_interval_from_small_sample_has_nominal_coverage():
    """The targets are uniform on [0, 1], so an interval's coverage is its width."""
    head, widths = fit_head("huber", (0.1, 0.9), targets=RNG.normal(size=20)), []
    for count in RNG.integers(15, 35, 600):
        labels = {"targets": RNG.uniform(size=count)}
        _, low, high = head.calibrate_quantiles(
            np.zeros((count, 3)), labels, independent_count=count, symmetric_drift=False
        ).corrections
        widths.append(high - low)
    assert np.mean(widths) == pytest.approx(0.8, abs=0.012)


def test_corrected_quantiles_are_sorted_and_contain_prediction():
    head = fit_head("huber", (0.1, 0.5, 0.9), targets=RNG.normal(size=20))
    outputs = np.array([[9, 3, 2, 1], [0, 3, 2, 1]], np.float32)
    assert head.apply_corrections(outputs).tolist() == [[9, 1, 2, 9], [0, 0, 2, 3]]


@pytest.mark.parametrize("drift", [1.5, 1 / 1.5])
def test_symmetric_drift_widens_interval_in_both_directions(drift):
    labels = {"targets": drift * np.exp(np.linspace(-0.1, 0.1, 1001))}
    head = fit_head({"name": "lpre", "link": "exp"}, (0.1, 0.9), **labels).calibrate_quantiles(
        np.ones((1001, 3)), labels, independent_count=1001, symmetric_drift=True
    )
    factor = 1.5 * np.exp(0.08)
    assert_allclose(head.corrections, [1, 1 / factor, factor], rtol=1e-3)
