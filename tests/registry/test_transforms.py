"""The transforms' values, properties, domains and configs."""

import copy
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import yaml
from numpy.testing import assert_allclose

import ratioflax as rf
from support.measured_properties import measure_properties

T = rf.transforms
R = np.array([0.1, 0.6, 1, 1.05, 2, 9])


def compute_gamma_deviance(r):
    return 2 * (np.log(r) + 1 / r - 1)


CASES = {
    "scale": (T.scale(3), 3 * compute_gamma_deviance(R)),
    "clip": (T.clip(4), compute_gamma_deviance(R.clip(1 / 4, 4))),
    "insensitive": (T.insensitive(0.1), np.maximum(0, compute_gamma_deviance(R) - 0.1)),
    "flatten": (T.flatten(lam=2, b=3), (1 - 1 / (1 + 3 * compute_gamma_deviance(R))) / 2),
    "asymmetric": (T.asymmetric(0.3), np.where(R > 1, 0.3, 0.7) * compute_gamma_deviance(R)),
    "invert": (T.invert(), compute_gamma_deviance(1 / R)),
    "symmetrize": (T.symmetrize(), (compute_gamma_deviance(R) + compute_gamma_deviance(1 / R)) / 2),
    "chain": (
        T.chain(T.asymmetric(0.3), T.invert()),
        np.where(R < 1, 0.3, 0.7) * compute_gamma_deviance(1 / R),
    ),
    "combine": (
        lambda x: T.combine([(2, x), (0.5, T.invert()(x))]),
        2 * compute_gamma_deviance(R) + compute_gamma_deviance(1 / R) / 2,
    ),
}


def assert_declared_properties_are_true(loss):
    measured = measure_properties(loss)
    assert [name for name in measured if getattr(loss.properties, name) > measured[name]] == []


@pytest.mark.parametrize("name", CASES)
def test_transform_matches_formula_and_round_trips(name):
    transform, expected = CASES[name]
    loss = transform(rf.get_loss("gamma_deviance", link="exp", output_scale=2))
    assert (loss.link, loss.output_scale) == ("exp", 2)
    assert_allclose(loss(np.log(R), 2), expected, rtol=1e-5)
    assert rf.get_loss(json.loads(json.dumps(loss.to_config()))) == loss


@pytest.mark.slow
@pytest.mark.parametrize("base", ["lpre", "huber_relative", "huber_log", "smape"])
@pytest.mark.parametrize("name", CASES)
def test_transform_declares_no_false_property(name, base):
    assert_declared_properties_are_true(CASES[name][0](base))


def test_transform_updates_properties():
    assert T.clip(2)("lpre").properties.bounded
    assert T.symmetrize()("mape").properties.symmetric
    assert T.invert()("mape").properties.estimates == rf.Properties.estimates


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        *[(transform, name == "scale") for name, (transform, _) in CASES.items()],
        (T.insensitive(0), True),
        (T.asymmetric(0.5), True),
        (lambda loss: T.combine([(1, loss), (2, "squared_error")]), False),
        (lambda _: T.on_log_ratio("squared_error"), False),
    ],
)
def test_transform_preserves_estimates_mean_only_if_it_rescales(transform, expected):
    loss = transform("gamma_deviance")
    assert loss.properties.estimates_mean is expected
    assert (loss.properties.estimates == "the mean") is expected
    if expected:
        assert_allclose(loss.best_constant(R), R.mean(), rtol=1e-5)


@pytest.mark.parametrize("name", ["huber", "squared_error", "quantile", "log_cosh"])
def test_on_log_ratio_applies_distance_to_log(name):
    loss = T.on_log_ratio(name)
    assert_allclose(loss(R, 1), rf.get_loss(name)(np.log(R), 0), rtol=1e-5)
    assert loss.properties.convex_in_log
    assert_declared_properties_are_true(loss)
    assert rf.get_loss(loss.to_config()) == loss
    with pytest.raises(rf.DomainError):
        loss(-1, 1)


@pytest.mark.parametrize(
    ("loss", "equivalent"),
    [(T.general_relative(jnp.add), "lare"), (T.on_log_ratio(optax.squared_error), "squared_log")],
)
def test_unregistered_function_evaluates_but_has_no_config(loss, equivalent):
    expected = rf.get_loss(equivalent, offset=1)(R, 1)
    assert_allclose(rf.get_loss(loss, offset=1)(R, 1), expected, 1e-6)
    with pytest.raises(rf.ConfigError, match="register_loss"):
        loss.to_config()


def test_transforms_load_from_yaml():
    config = """
    name: huber_log
    alpha: {name: linear_schedule, init_value: 3, end_value: 1.1, transition_steps: 2000}
    transforms: [{name: asymmetric, tau: 0.3}, {name: clip, alpha: 10}]
    """
    expected = T.chain(T.asymmetric(0.3), T.clip(10))("huber_log")
    assert rf.get_loss(yaml.safe_load(config)).at_step(0) == expected


def test_clip_accepts_negative_predictions():
    assert_allclose(T.clip(4)("mape")([-1e9, -1e-9, 0], 1), 0.75)


def test_flatten_is_constant_where_loss_overflows():
    loss = T.flatten(lam=2)(rf.get_loss("smooth_lare", link="exp"))
    assert jax.value_and_grad(loss)(100.0, 1.0) == (0.5, 0)


def test_combine_has_strictest_domain():
    with pytest.raises(rf.DomainError):
        T.combine([(1, "huber"), (1, "lpre")])(1, 0)
    assert T.combine([(1, "huber"), (1, "tweedie_deviance")])(1, 0) == 4.5


@pytest.mark.parametrize(
    "build_fn",
    [
        lambda: T.clip(1),
        lambda: T.invert()("huber"),
        lambda: T.on_log_ratio("lpre"),
        lambda: T.on_log_ratio("poisson_deviance"),
        lambda: T.combine([]),
        lambda: T.combine([(-1, "lpre")]),
        lambda: T.combine([(1, "lpre"), (1, "msle")]),
        lambda: T.combine([(1, "lpre"), (1, rf.get_loss("lare", link="exp"))]),
    ],
)
def test_invalid_transform_is_rejected(build_fn):
    with pytest.raises(rf.ConfigError):
        build_fn()


def test_pickle_from_first_release_loads():
    pickled = b"cratioflax.loss\nget_loss\n((dVname\nVlpre\nstR."
    assert pickle.loads(pickled) == rf.get_loss("lpre")


@pytest.mark.parametrize(
    "copy_fn",
    [copy.copy, copy.deepcopy, lambda loss: pickle.loads(pickle.dumps(loss))],
    ids=["copy", "deepcopy", "pickle"],
)
def test_copied_loss_is_equal(copy_fn):
    loss = T.clip(4)(T.combine([(1, "lpre"), (0.5, "mape")]))
    copied = copy_fn(loss)
    assert copied == loss
    assert copied.to_config() == loss.to_config()
