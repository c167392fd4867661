"""The contract that every element-wise loss in the registry satisfies."""

import functools
import json
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import yaml
from numpy.testing import assert_allclose

import ratioflax as rf
from ratioflax_registry.lookup import get_entry
from support.loss_contracts import has_primitive, is_stationary, parametrize_losses
from support.measured_properties import measure_properties
from support.reference_losses import compute_exact_derivatives, compute_exact_loss

VARIANTS = [
    ("huber_log", {"alpha": 1.1}),
    ("huber_relative", {"alpha": 1.25}),
    ("log_pinball", {"tau": 0.1}),
    ("log_quantile", {"q": 0.9}),
    ("quantile", {"q": 0.9}),
    ("weighted_max", {"tau": 0.2}),
    ("weighted_lare", {"tau": 0.2}),
    ("weighted_lpre", {"tau": 0.8}),
    ("insensitive_lpre", {"epsilon": 0}),
    ("robust_max", {"alpha": 4, "epsilon": 0.5}),
    ("flat_log_cosh_log", {"lam": 2, "b": 3}),
    *[("linex_log", {"a": a}) for a in (-1, 0.5, 2)],
    *[("barron_log", {"shape": s, "scale": 0.5}) for s in (-2, 0, 0.5, 2, 3)],
    *[("tweedie_deviance", {"power": power}) for power in (-1, 0, 1, 1.25, 2, 3)],
]
DEFAULT_LOSSES = [rf.get_loss(name) for name in rf.list_losses(per_sample=False)]
LOSSES = DEFAULT_LOSSES + [rf.get_loss(name, **options) for name, options in VARIANTS]

# Tests use these sizes wherever they can, so that they share compiled functions.
SIZE, LINK_SIZE = 240, 80
BLOCKED_SIZE = 5 * SIZE  # Two blocks of 512 elements, and a third that overlaps the second.


@jax.jit
def compute_value_and_gradient(loss, outputs, targets):
    value, vjp_fn = jax.vjp(lambda outputs: loss(outputs, targets), outputs)
    return value, vjp_fn(jnp.ones_like(value))[0]


@jax.jit
def compute_second_derivative(loss, outputs, targets):
    gradient_fn = jax.grad(lambda outputs: loss(outputs, targets).sum())
    return jax.jvp(gradient_fn, [outputs], [jnp.ones_like(outputs)])[1]


@jax.jit
def compute_mean_and_gradient(loss, outputs, targets, mask):
    return jax.value_and_grad(loss)(outputs, targets, reduction="mean", where=mask)


def make_inputs(dtype=np.float32, min_log_ratio=1e-6, size=SIZE):
    """Returns predictions and targets, with targets in [1e-9, 1e9] and |log r| up to 10."""
    rng = np.random.default_rng(0)
    z = np.geomspace(min_log_ratio, 10, size) * rng.choice([-1, 1], size)
    z[-20:] = np.linspace(-10, 10, 20)
    targets = (10 ** rng.uniform(-9, 9, size)).astype(dtype)
    return (targets * np.exp(z)).astype(dtype), targets


def make_invalid_inputs(loss, size):
    """Returns outputs and targets of which only the first 6 are outside the domain."""
    outputs, targets = np.ones((2, size), np.float32)
    outputs[:2], targets[2:4] = [np.nan, np.inf], [np.nan, np.inf]
    domain = get_entry(loss.name).domain(**loss.hyperparameters)
    outputs[4], targets[5] = (-2 if sign else np.nan for sign in domain)
    return outputs, targets


class Reference(NamedTuple):
    """Exact results. Each array has shape `[3, N]`, where axis 0 is the derivative's order."""

    expected: np.ndarray
    absolute_tolerance: np.ndarray
    is_compared: np.ndarray

    def assert_matches(self, actual, order, rtol=1e-5):
        """Compares `actual`, of shape `[..., N]`, with the derivative of `order`."""
        expected, atol, is_compared = (x[order] for x in self)
        actual = np.asarray(actual)
        with np.errstate(invalid="ignore"):
            is_wrong = is_compared & ~(np.abs(actual - expected) <= rtol * np.abs(expected) + atol)
        assert is_compared.mean() > 0.8
        indices = is_wrong.nonzero()[-1]
        assert not is_wrong.any(), (order, indices, actual[is_wrong], expected[indices])


def compute_reference(loss, outputs, targets, link_error=None):
    """Returns a `Reference` that tolerates the effect of shifting the outputs by `link_error`.

    The identity link has no rounding error. There the neighbourhood of a knot is excluded, where a
    relative change of 1e-7 in r changes the result by about 1e-5.
    """
    expected, outputs = compute_exact_derivatives(loss, outputs, targets), outputs.astype(float)
    step = 1e-7 * outputs if link_error is None else link_error
    shifted = [compute_exact_derivatives(loss, outputs + k * step, targets) for k in (-1, 1)]
    is_compared = (np.abs(expected) < 1e30) & ((np.abs(expected) > 1e-30) | (expected == 0))
    with np.errstate(invalid="ignore"):
        sensitivity = np.abs(np.array(shifted) - expected).max(0)
    if link_error is not None:
        return Reference(expected, sensitivity, is_compared)
    is_compared &= (sensitivity <= 3e-6 * np.abs(expected)) | (np.abs(outputs / targets - 1) < 0.05)
    return Reference(expected, np.zeros_like(expected), is_compared)


@functools.cache
def compute_float32_reference(loss):
    return compute_reference(loss, *make_inputs())


@parametrize_losses(LOSSES)
def test_float32_value_and_gradient_are_within_1e_5(loss):
    value, gradient = compute_value_and_gradient(loss, *make_inputs())
    compute_float32_reference(loss).assert_matches(value, 0)
    compute_float32_reference(loss).assert_matches(gradient, 1)


@pytest.mark.slow
@parametrize_losses(LOSSES)
def test_float64_value_and_gradient_are_within_1e_12(loss):
    outputs, targets = make_inputs(np.float64, 1e-12, 60)
    with jax.enable_x64(True):
        value, gradient = compute_value_and_gradient(loss, outputs, targets)
    assert value.dtype == np.float64
    reference = compute_reference(loss, outputs, targets)
    reference.assert_matches(value, 0, rtol=1e-12)
    reference.assert_matches(gradient, 1, rtol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("link", ["exp", "softplus"])
@parametrize_losses(DEFAULT_LOSSES)
def test_link_adds_only_rounding_error_of_logarithm(loss, link):
    loss, (predictions, targets) = rf.get_loss(loss, link=link), make_inputs(size=LINK_SIZE)
    p = predictions.astype(float)
    outputs = np.log(p) if link == "exp" else p + np.log(-np.expm1(-p))
    log_error = 2 * np.finfo(np.float32).eps * (1 + np.abs(np.log(targets)))
    link_error = log_error * (1 if link == "exp" else np.maximum(1, outputs))
    outputs = outputs.astype(np.float32)
    value, gradient = compute_value_and_gradient(loss, outputs, targets)
    reference = compute_reference(loss, outputs, targets, link_error)
    reference.assert_matches(value, 0)
    reference.assert_matches(gradient, 1)


@parametrize_losses(DEFAULT_LOSSES)
def test_gradient_is_finite_at_extreme_outputs_if_value_is(loss):
    outputs = np.resize(np.float32([-100, 100]), LINK_SIZE)
    loss, targets = rf.get_loss(loss, link="exp"), np.full(LINK_SIZE, 3, np.float32)
    value, gradient = np.asarray(compute_value_and_gradient(loss, outputs, targets))[:, :2]
    expected = compute_exact_loss(loss, outputs[:2], targets[:2])
    is_representable = expected < 1e38
    if loss.name == "detached_squared_relative":  # It computes the prediction, which overflows.
        is_representable[1] = False
    assert_allclose(value[is_representable], expected[is_representable], rtol=1e-5)
    assert np.isfinite(gradient[is_representable]).all()
    assert not np.isfinite(value[~is_representable]).any()


@parametrize_losses([loss for loss in DEFAULT_LOSSES if loss.properties.bounded])
def test_bounded_loss_is_constant_where_ratio_overflows(loss):
    outputs, targets = (np.resize(np.float32(x), SIZE) for x in ([1e-37, 1e20], [1e20, 1e-37]))
    value, gradient = np.asarray(compute_value_and_gradient(loss, outputs, targets))[:, :2]
    _, tangent = jax.jvp(lambda x: loss(x, targets), [outputs], [np.ones_like(outputs)])
    expected_value, expected_gradient, _ = compute_exact_derivatives(loss, outputs[:2], targets[:2])
    assert_allclose(value, expected_value, rtol=1e-5)
    assert_allclose([gradient, tangent[:2]], [expected_gradient] * 2, rtol=1e-5, atol=1e-18)


@parametrize_losses(LOSSES)
def test_perfect_prediction_has_zero_value_and_gradient(loss):
    _, targets = make_inputs()
    assert not np.any(compute_value_and_gradient(loss, targets, targets))


@pytest.mark.slow
@parametrize_losses(LOSSES)
def test_second_derivative_is_within_1e_5(loss):
    actual = compute_second_derivative(loss, *make_inputs())
    compute_float32_reference(loss).assert_matches(actual, 2)
    properties = loss.properties
    is_smooth_at_one = properties.differentiable and (properties.even or properties.symmetric)
    also_smooth_at_one = ("robust_lpre", "gamma_deviance", "squared_relative", "huber_relative")
    if is_smooth_at_one or loss.name in also_smooth_at_one:
        twos = np.full(SIZE, 2, np.float32)
        actual = np.asarray(compute_second_derivative(loss, twos, twos))[:1]
        assert_allclose(actual, compute_exact_loss(loss, twos[:1], twos[:1], 2), rtol=1e-5)


@pytest.mark.slow
@parametrize_losses(DEFAULT_LOSSES)
def test_half_precision_is_computed_in_float32(loss):
    outputs, targets = jnp.float16([0.5, 1.001, 300]), jnp.bfloat16([1, 1, 200])
    actual = loss(outputs, targets)
    assert actual.dtype == np.float32
    assert_allclose(actual, compute_exact_loss(loss, outputs, targets), rtol=1e-5)


@parametrize_losses([x for x in DEFAULT_LOSSES if x.properties.ratio_based and not x.offset])
def test_ratio_loss_is_scale_invariant(loss):
    outputs, targets = make_inputs()
    actual, _ = compute_value_and_gradient(loss, outputs * 2**20, targets * 2**20)
    np.testing.assert_array_equal(actual, compute_value_and_gradient(loss, outputs, targets)[0])


@pytest.mark.slow
@parametrize_losses(DEFAULT_LOSSES)
def test_masked_elements_may_be_invalid(loss):
    outputs = np.float32([1.5, np.nan, -1, np.inf, 1, 0.7])
    targets = np.float32([2.25, 1, 0, -np.inf, np.nan, 1])
    weights = np.float32([3, np.nan, -1, 1, np.inf, 1])
    mask = np.array([True, False, False, False, False, True])
    value_and_gradient_fn = jax.jit(jax.value_and_grad(loss), static_argnames="reduction")
    value, gradient = jax.device_get(
        value_and_gradient_fn(outputs, targets, reduction="mean", where=mask, weights=weights)
    )
    expected = weights[mask] / 4 * compute_exact_derivatives(loss, outputs[mask], targets[mask])
    assert_allclose(value, expected[0].sum(), rtol=1e-5)
    assert_allclose(gradient[mask], expected[1], rtol=1e-5)
    assert not gradient[~mask].any()


@parametrize_losses(DEFAULT_LOSSES)
def test_traced_input_outside_domain_is_nan(loss):
    results = np.asarray(compute_value_and_gradient(loss, *make_invalid_inputs(loss, SIZE)))
    assert np.isnan(results[:, :6]).all()
    assert np.isfinite(results[:, 6:]).all()


@pytest.mark.slow
@parametrize_losses(LOSSES)
def test_declared_properties_match_measured_ones(loss):
    measured = measure_properties(loss)
    assert {name: getattr(loss.properties, name) for name in measured} == measured


@pytest.mark.slow
@parametrize_losses(LOSSES)
def test_estimates_mean_matches_best_constant(loss):
    targets = np.float32(np.random.default_rng(0).lognormal(2, 0.8, SIZE))
    mean = targets.mean(dtype=float)
    assert loss.properties.estimates_mean == (loss.properties.estimates == "the mean")
    if loss.properties.estimates_mean:
        # The non-convex search compares loss values, which locate a minimum only to about √eps.
        is_convex = loss.properties.convex_in_log or loss.properties.convex_in_ratio
        assert_allclose(loss.best_constant(targets), mean, rtol=1e-5 if is_convex else 1e-3)
    # `best_constant` can't return a point with a nonzero derivative, and this compiles no search.
    _, gradient = compute_value_and_gradient(loss, np.full_like(targets, mean), targets)
    # This is half of the gamma deviance, but linex_log declares a power mean for every `a`.
    is_undeclared = loss == rf.get_loss("linex_log", a=-1)
    assert is_stationary(gradient) == (loss.properties.estimates_mean or is_undeclared)


@parametrize_losses(LOSSES)
def test_config_round_trips(loss):
    loss = rf.get_loss(loss, link="softplus", offset=0.25, output_scale=3e-9)
    assert rf.get_loss(json.loads(json.dumps(loss.to_config()))) == loss
    assert rf.get_loss(yaml.safe_load(yaml.safe_dump(loss.to_config()))) == loss


@parametrize_losses(DEFAULT_LOSSES)
def test_entry_is_documented(loss):
    entry = get_entry(loss.name)
    assert all([entry.formula, entry.description, entry.source])
    assert loss.properties.estimates != rf.Properties.estimates


@pytest.mark.slow
@parametrize_losses(DEFAULT_LOSSES)
def test_gradient_lowers_for_accelerators(loss):
    loss = rf.get_loss(loss, link="softplus", offset=0.5)
    gradient_fn = jax.jit(jax.value_and_grad(lambda p, y: loss(p, y, reduction="mean")))
    x = jax.ShapeDtypeStruct((128,), np.float32)
    module = jax.export.export(gradient_fn, platforms=["tpu", "cuda"])(x, x).mlir_module()
    assert "custom_call" not in module
    # A TPU approximates these operations far too coarsely, unless they request HIGHEST accuracy.
    pattern = r"stablehlo\.(?:log|exponential|tanh|logistic|power)\w* .*|chlo\..*"
    assert [line for line in re.findall(pattern, module) if "HIGHEST" not in line] == []


def detect_block_loops(loss, size):
    """Returns whether a direct call, and the mean with its gradient, each loop over blocks."""
    x, mask = jax.device_put(np.ones(size, np.float32)), np.ones(size, bool)
    direct_call = jax.make_jaxpr(lambda: loss(x, x))()  # Only concrete outputs are blocked here.
    mean_call = compute_mean_and_gradient.trace(loss, x, x, mask).jaxpr
    return has_primitive(direct_call, "while"), has_primitive(mean_call, "while")


def make_blocked_inputs():
    return (np.resize(x, BLOCKED_SIZE) for x in make_inputs())


@pytest.mark.single_cpu
@parametrize_losses(LOSSES)
def test_blocked_value_and_gradient_are_within_1e_5(loss):
    assert detect_block_loops(loss, BLOCKED_SIZE) == (True, True)
    outputs, targets = make_blocked_inputs()
    _, gradient = compute_mean_and_gradient(loss, outputs, targets, np.ones(BLOCKED_SIZE, bool))
    reference = compute_float32_reference(loss)
    reference.assert_matches(np.asarray(loss(outputs, targets)).reshape(-1, SIZE), 0)
    reference.assert_matches(BLOCKED_SIZE * np.asarray(gradient, float).reshape(-1, SIZE), 1)


@pytest.mark.single_cpu
@parametrize_losses(LOSSES)
def test_blocked_mean_ignores_masked_elements(loss):
    outputs, targets = make_blocked_inputs()
    mask = np.abs(np.log(outputs / targets)) < 1  # Larger errors would dominate or overflow.
    outputs[~mask], targets[~mask] = np.nan, -np.inf
    mean, gradient = jax.device_get(compute_mean_and_gradient(loss, outputs, targets, mask))
    expected = np.resize(compute_float32_reference(loss).expected[0], BLOCKED_SIZE)
    assert_allclose(mean, expected[mask].mean(), rtol=1e-5)
    assert np.isfinite(gradient).all()
    assert not gradient[~mask].any()


@pytest.mark.single_cpu
@parametrize_losses(LOSSES)
def test_blocked_perfect_prediction_has_zero_value_and_gradient(loss):
    _, targets = make_blocked_inputs()
    mean, gradient = compute_mean_and_gradient(loss, targets, targets, np.ones(BLOCKED_SIZE, bool))
    assert float(mean) == 0
    assert not np.asarray([loss(targets, targets), gradient]).any()


@pytest.mark.single_cpu
@parametrize_losses(DEFAULT_LOSSES)
def test_blocked_input_outside_domain_is_nan(loss):
    inputs, mask = make_invalid_inputs(loss, BLOCKED_SIZE), np.ones(BLOCKED_SIZE, bool)
    mean, gradient = jax.device_get(compute_mean_and_gradient(loss, *inputs, mask))
    assert np.isnan([mean, *gradient[:6]]).all()
    assert np.isfinite(gradient[6:]).all()


@pytest.mark.single_cpu
def test_small_input_is_not_blocked():
    assert detect_block_loops(rf.get_loss("lpre"), SIZE) == (False, False)
