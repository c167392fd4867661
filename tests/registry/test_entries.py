"""The built-in losses' agreement with other libraries, and the statistics that they estimate."""

import jax
import numpy as np
import optax
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from sklearn import metrics

import ratioflax as rf
from support.reference_losses import get_formulas

PREDICTIONS, TARGETS, WEIGHTS = np.random.default_rng(0).lognormal(size=(3, 200))


@pytest.mark.parametrize(
    ("loss", "reference_fn", "options"),
    [
        ("mape", metrics.mean_absolute_percentage_error, {}),
        ("msle", metrics.mean_squared_log_error, {}),
        ("squared_error", metrics.mean_squared_error, {}),
        ("absolute_error", metrics.mean_absolute_error, {}),
        ("gamma_deviance", metrics.mean_gamma_deviance, {}),
        ("poisson_deviance", metrics.mean_poisson_deviance, {}),
        ({"name": "quantile", "q": 0.8}, metrics.mean_pinball_loss, {"alpha": 0.8}),
        *[
            ({"name": "tweedie_deviance", "power": s}, metrics.mean_tweedie_deviance, {"power": s})
            for s in (-1, 0, 1, 1.5, 2, 3)
        ],
    ],
)
def test_loss_matches_scikit_learn(loss, reference_fn, options):
    loss = rf.get_loss(loss)
    power = options.get("power", 1 if loss.name == "poisson_deviance" else 2)
    y = TARGETS - 1 if power <= 0 else TARGETS * (TARGETS > 1) if power < 2 else TARGETS
    expected = reference_fn(y, PREDICTIONS, sample_weight=WEIGHTS, **options)
    assert_allclose(loss(PREDICTIONS, y, weights=WEIGHTS, reduction="mean"), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "reference_fn"),
    [
        ("huber", optax.huber_loss),
        ("log_cosh", optax.log_cosh),
        ("squared_error", optax.squared_error),
    ],
)
def test_loss_matches_optax(name, reference_fn):
    assert_allclose(
        rf.get_loss(name)(PREDICTIONS, TARGETS),
        reference_fn(*np.float32([PREDICTIONS, TARGETS])),
        rtol=1e-4,
        atol=1e-6,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "k"),
    {
        "absolute_log": 0,
        "squared_log": 0,
        "lpre": 0,
        "gamma_deviance": 0.5,
        "absolute_relative": -1,
        "inverse_absolute_relative": 1,
        "squared_relative": -1.5,
        "inverse_squared_relative": 1.5,
    }.items(),
)
def test_best_constant_matches_log_normal_closed_form(name, k):
    y = scipy.stats.lognorm(0.5, scale=np.exp(2)).ppf(np.linspace(0, 1, 20_003)[1:-1])
    assert_allclose(rf.get_loss(name).best_constant(y), np.exp(2 + k * 0.25), rtol=2e-3)


def make_clustered_targets(rng):
    centers = rng.choice(10 ** rng.uniform(-4, 6, 4), 301, p=[0.3, 0.28, 0.27, 0.15])
    return np.float32(centers * rng.lognormal(0, rng.uniform(0.05, 0.8), 301)).astype(float)


@pytest.fixture(scope="module")
def clustered_datasets():
    rng = np.random.default_rng(1)
    return [make_clustered_targets(rng) for _ in range(5)]


@pytest.mark.slow
@pytest.mark.parametrize("index", range(5))
@pytest.mark.parametrize("name", [*rf.list_losses(bounded=True), "inverse_squared_relative"])
def test_best_constant_is_global_minimum_with_outliers(name, index, clustered_datasets):
    loss, y = rf.get_loss(name), clustered_datasets[index]

    def compute_risk(constants):
        return get_formulas(np)[name](constants[:, None], y, **loss.hyperparameters).mean(1)

    grid_minimum = compute_risk(np.concatenate([y, np.geomspace(y.min(), y.max(), 5000)])).min()
    assert compute_risk(np.array([loss.best_constant(y)], float))[0] <= grid_minimum * (1 + 1e-5)


def test_detached_loss_estimates_mean():
    loss = rf.get_loss("detached_squared_relative", offset=0.01)
    assert_allclose(loss.best_constant([-3, 0, 1, 10]), 2, rtol=1e-6)
    assert_allclose(jax.grad(loss)(1.99, -1.0), 2 * 2.99 / 4, rtol=1e-6)


def test_best_constant_supports_masks_weights_and_columns():
    y, mask = np.array([1, 2, 9, 0.0]), np.array([True, True, True, False])
    mean = rf.get_loss("gamma_deviance").best_constant(y, where=mask, weights=[1, 1, 2, 1])
    assert_allclose(mean, 21 / 4, rtol=1e-6)
    q = [0.1, 0.5, 0.9]
    assert_allclose(rf.get_loss("log_quantile", q=q).best_constant(np.arange(1, 102)), [11, 51, 91])
    means = rf.get_loss("squared_error").best_constant([[-1, 10], [-3, 30]])
    assert_allclose(means, [-2, 20], rtol=1e-6)


@pytest.mark.parametrize("link", ["exp", "softplus"])
def test_centered_loss_predicts_best_constant_at_zero(link):
    assert_allclose(rf.get_loss("absolute_log", link=link).centered([1, 5, 7]).predict(0), 5, 1e-6)
    assert_allclose(rf.get_loss("smape", link=link).centered([0, 0, 0, 8]).predict(0), 2, 1e-6)


@pytest.mark.parametrize("magnitude", [1e-25, 1])
@pytest.mark.parametrize("link", ["exp", "softplus"])
def test_centered_falls_back_to_mean_if_median_is_zero(link, magnitude):
    series = magnitude * np.array([[0, 0, 0, 1, 4]] * 4)
    assert_allclose(rf.get_loss("mase", link=link).centered(series).predict(0), magnitude, 1e-6)


def test_centered_rejects_identity_link_and_negative_mean():
    with pytest.raises(rf.ConfigError, match="exp"):
        rf.get_loss("lpre").centered([1, 2])
    with pytest.raises(rf.DomainError, match="mean"):
        rf.get_loss("huber", link="exp").centered([-1, -2])


@pytest.mark.parametrize("targets", [[], [1, 0], [1, np.nan]])
def test_best_constant_rejects_invalid_targets(targets):
    with pytest.raises(rf.DomainError):
        rf.get_loss("lpre").best_constant(targets)


@pytest.mark.parametrize("targets", [[1, 2, 100], [3, 7, 9], [1e-3, 5e4, 7e5]])
@pytest.mark.parametrize("name", ["absolute_log", "absolute_error"])
def test_best_constant_median_equals_target(name, targets):
    assert rf.get_loss(name).best_constant(targets) == targets[1]
