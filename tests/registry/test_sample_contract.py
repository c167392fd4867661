"""The contract that every per-sample loss in the registry satisfies."""

import json
import math

import brainunit as u
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ratioflax as rf
from ratioflax_registry.lookup import get_entry
from support.loss_contracts import has_primitive, is_stationary, parametrize_losses
from support.measured_properties import measure_properties
from support.reference_losses import compute_exact_sample_loss

DEFAULT_LOSSES = [rf.get_loss(name, axes="all") for name in rf.list_losses(per_sample=True)]
LOSSES = [
    *DEFAULT_LOSSES,
    rf.get_loss("relative_h1", length=6.3, periodic=True, axes="all"),
    rf.get_loss("silog", lam=1, root=True),
    rf.get_loss("scaled_quantile", q=0.9),
]
MAGNITUDES = np.array([1e-30, 1e-21, 1e-9, 1, 3, 1e9, 1e19, 1e30])
UNIT_MAGNITUDES = np.ones_like(MAGNITUDES)  # On a CPU, `Mean.rms` takes another branch for these.
REMATERIALIZED_SIZE = 2**21  # The element count from which a single CPU device rematerialises.


def make_arguments(loss, magnitudes=MAGNITUDES, masked=False):
    """Returns a sample of each magnitude, with log ratios alternately of order 1 and 1e-3."""
    rng, shape = np.random.default_rng(0), (len(magnitudes), 4, 5)
    y = rng.lognormal(size=shape) * magnitudes[:, None, None]
    if not loss.properties.ratio_based:
        y *= rng.choice([-1, 1], shape)
    p = y * np.exp(rng.normal(size=shape) * np.resize([1, 1e-3], (len(magnitudes), 1, 1)))
    arguments = {"predictions": np.float32(p), "targets": np.float32(y)}
    if masked:
        arguments["weights"] = np.float32(rng.uniform(0.1, 2, shape))
        mask = rng.random(shape) < 0.8
        arguments = {key: np.where(mask, x, np.nan) for key, x in arguments.items()}
        arguments["where"] = mask
    if loss.needs_reference:
        arguments["reference"] = np.float32(magnitudes)
    return arguments


def iterate_exact_losses(loss, arguments):
    """Yields each sample's loss as a function of its predictions, and the gradient."""
    p, y = arguments["predictions"], arguments["targets"]
    mask = arguments.get("where", np.ones(y.shape, bool))
    weights = arguments.get("weights", np.ones(y.shape))
    for i, reference in enumerate(arguments.get("reference", np.ones(len(y)))):
        yield compute_exact_sample_loss(loss, p[i], y[i], mask[i], weights[i], reference)


@jax.jit
def compute_value_and_gradient(loss, arguments):
    predictions = arguments["predictions"]
    value, vjp_fn = jax.vjp(lambda p: loss(**arguments | {"predictions": p}), predictions)
    return value, vjp_fn(jnp.ones_like(value))[0]


def compute_results(loss, arguments):
    """Returns the value and the gradient as NumPy arrays, whose indexing compiles nothing."""
    return jax.device_get(compute_value_and_gradient(loss, arguments))


def assert_matches_reference(loss, arguments, values, gradients):
    exact_losses = iterate_exact_losses(loss, arguments)
    samples = zip(arguments["predictions"], values, gradients, exact_losses, strict=True)
    for p, value, gradient, (loss_fn, expected) in samples:
        assert_allclose(value, loss_fn(np.float64(p)), rtol=1e-5)
        assert_allclose(gradient, expected, rtol=0, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize("magnitudes", [MAGNITUDES, UNIT_MAGNITUDES], ids=["extreme", "unit"])
@pytest.mark.parametrize("masked", [False, True])
@parametrize_losses(LOSSES)
def test_float32_value_and_gradient_are_within_1e_5(loss, masked, magnitudes):
    arguments = make_arguments(loss, magnitudes, masked)
    assert_matches_reference(loss, arguments, *compute_results(loss, arguments))


@pytest.mark.parametrize("masked", [False, True])
def test_relative_h1_takes_length_and_periodic_for_each_axis(masked):
    loss = rf.get_loss("relative_h1", axes=(1, 2), length=(6.3, 2), periodic=(True, False))
    arguments = make_arguments(loss, masked=masked)
    assert_matches_reference(loss, arguments, *compute_results(loss, arguments))
    assert rf.get_loss(json.loads(json.dumps(loss.to_config()))) == loss


@pytest.mark.slow
@parametrize_losses(DEFAULT_LOSSES)
def test_sum_weights_each_sample_by_its_mean_weight(loss):
    arguments = make_arguments(loss, UNIT_MAGNITUDES, masked=True)
    values, gradients = compute_results(loss, arguments)
    weights = np.nanmean(arguments["weights"], (1, 2))
    total, gradient = jax.value_and_grad(loss)(
        arguments.pop("predictions"), **arguments, reduction="sum"
    )
    assert_allclose(total, weights @ values, rtol=1e-5)
    assert_allclose(gradient, weights[:, None, None] * gradients, rtol=1e-5, atol=1e-7)


@pytest.mark.slow
@parametrize_losses(DEFAULT_LOSSES)
def test_link_offset_and_scale_apply(loss):
    loss = rf.get_loss(loss, offset=0.5)
    arguments, scale = make_arguments(loss, np.ones(2)), np.float32([3, 0.1])
    p = arguments["predictions"] = abs(arguments["predictions"]) * 1.5
    value, gradient = compute_results(
        rf.get_loss(loss, link="exp", output_scale=2),
        arguments | {"predictions": np.log(p / (2 * scale[:, None, None])), "scale": scale},
    )
    assert_matches_reference(loss, arguments, value, gradient / p)


@pytest.mark.slow
@parametrize_losses(LOSSES)
def test_forward_mode_first_and_second_derivatives_match_reference(loss):
    arguments = make_arguments(loss, np.array([1e-9, 1e9]), masked=True)
    p, rng = arguments["predictions"], np.random.default_rng(1)
    v = np.nan_to_num(p - arguments["targets"]) * np.float32(rng.random(p.shape))

    def compute_tangent(p):
        return jax.jvp(lambda p: loss(**arguments | {"predictions": p}), [p], [v])[1]

    first, second = jax.device_get(jax.jit(lambda p: jax.jvp(compute_tangent, [p], [v]))(p))
    for i, (loss_fn, gradient) in enumerate(iterate_exact_losses(loss, arguments)):
        left, value, right = (loss_fn(p[i] + k * np.float64(v[i])) for k in (-1e-3, 0, 1e-3))
        assert_allclose(first[i], np.vdot(gradient, v[i]), rtol=1e-5)
        assert_allclose(second[i], (right - 2 * value + left) / 1e-6, rtol=1e-5, atol=1e-6 * value)


@pytest.mark.parametrize("masked", [False, True])
@parametrize_losses(LOSSES)
def test_perfect_prediction_has_zero_value_and_gradient(loss, masked):
    arguments = make_arguments(loss, masked=masked)
    value, gradient = compute_results(loss, arguments | {"predictions": arguments["targets"]})
    assert not value.any()
    assert not gradient.any()


@parametrize_losses(LOSSES)
def test_fully_masked_sample_has_no_weight(loss):
    arguments = make_arguments(loss, masked=True)
    original_results = compute_results(loss, arguments)
    arguments["where"][0], arguments["weights"][1] = False, 0
    for key in arguments.keys() - {"where"}:
        arguments[key][0] = np.nan
    for actual, original in zip(compute_results(loss, arguments), original_results, strict=True):
        assert not actual[:2].any()
        assert_allclose(actual[2:], original[2:], rtol=1e-6)


@parametrize_losses(LOSSES)
def test_traced_sample_outside_domain_is_nan(loss):
    arguments = make_arguments(loss)
    p, y = arguments["predictions"], arguments["targets"]
    p[0, 0, 0], p[1, 0, 0], y[2, 0, 0], y[3, 0, 0] = np.nan, np.inf, np.nan, -np.inf
    arguments.get("reference", y)[4] = 0
    for result in compute_results(loss, arguments):
        assert np.isnan(result[:5]).all()
        assert np.isfinite(result[5:]).all()


@pytest.mark.slow
@pytest.mark.parametrize("has_units", [False, True])
@parametrize_losses(DEFAULT_LOSSES)
def test_half_precision_is_computed_in_float32(loss, has_units):
    arguments = jax.tree.map(jnp.bfloat16, make_arguments(loss, np.ones(2)))
    p, exact_losses = (
        arguments["predictions"],
        iterate_exact_losses(loss, jax.device_get(arguments)),
    )
    expected = [loss_fn(np.float64(p)[i]) for i, (loss_fn, _) in enumerate(exact_losses)]
    if has_units:
        in_volts = {key: np.float32(x) / 1000 * u.volt for key, x in arguments.items()}
        arguments = in_volts | {"predictions": p * u.mV}
    actual = loss(**arguments)
    assert actual.dtype == np.float32
    assert_allclose(actual, expected, rtol=1e-5, atol=2e-7)


@pytest.mark.slow
@parametrize_losses(LOSSES)
def test_declared_properties_match_measured_ones(loss):
    measured = measure_properties(loss)
    assert {name: getattr(loss.properties, name) for name in measured} == measured


@parametrize_losses(LOSSES)
def test_estimates_mean_only_if_mean_is_stationary(loss):
    arguments = make_arguments(loss, np.geomspace(1, 3, len(MAGNITUDES)))
    y = abs(arguments["targets"])
    arguments |= {"predictions": np.full_like(y, y.mean()), "targets": y}
    _, gradient = compute_results(loss, arguments)
    # With lam=1, silog is scale-invariant, so every constant is stationary.
    is_scale_invariant = loss.hyperparameters.get("lam") == 1
    assert loss.properties.estimates_mean == (is_stationary(gradient) and not is_scale_invariant)


@parametrize_losses(LOSSES)
def test_config_round_trips(loss):
    loss = rf.get_loss(loss, axes=(2, 1), link="softplus", offset=0.25)
    assert rf.get_loss(json.loads(json.dumps(loss.to_config()))) == loss
    assert rf.get_loss(loss, axes=1) != loss


@parametrize_losses(DEFAULT_LOSSES)
def test_entry_is_documented(loss):
    entry = get_entry(loss.name)
    assert all([entry.formula, entry.description, entry.source])
    assert loss.properties.estimates != rf.Properties.estimates


@parametrize_losses(DEFAULT_LOSSES)
def test_gradient_lowers_for_accelerators(loss):
    gradient_fn = jax.jit(lambda arguments: compute_value_and_gradient(loss, arguments))
    export_fn = jax.export.export(gradient_fn, platforms=["tpu", "cuda"])
    assert "custom_call" not in export_fn(make_arguments(loss, masked=True)).mlir_module()


def repeat_samples(arguments):
    """Repeats the batch until it has at least `REMATERIALIZED_SIZE` elements."""
    repeat_count = math.ceil(REMATERIALIZED_SIZE / arguments["targets"].size)
    return {key: np.tile(x, (repeat_count, *[1] * (x.ndim - 1))) for key, x in arguments.items()}


def is_rematerialized(loss, arguments):
    return has_primitive(compute_value_and_gradient.trace(loss, arguments).jaxpr, "remat")


@pytest.mark.single_cpu
@pytest.mark.parametrize("magnitudes", [MAGNITUDES, UNIT_MAGNITUDES], ids=["extreme", "unit"])
@pytest.mark.parametrize("masked", [False, True])
@parametrize_losses([loss for loss in LOSSES if loss.name != "relative_h1"])
def test_rematerialized_value_and_gradient_are_within_1e_5(loss, masked, magnitudes):
    arguments = make_arguments(loss, magnitudes, masked)
    repeated = repeat_samples(arguments)
    assert is_rematerialized(loss, repeated)
    values, gradients = compute_results(loss, repeated)
    for batch in slice(len(magnitudes)), slice(-len(magnitudes), None):
        assert_matches_reference(loss, arguments, values[batch], gradients[batch])


@pytest.mark.single_cpu
def test_small_input_and_finite_differences_are_not_rematerialized():
    l2, h1 = rf.get_loss("relative_l2"), rf.get_loss("relative_h1", axes=(1, 2))
    assert not is_rematerialized(l2, make_arguments(l2))
    assert not is_rematerialized(h1, repeat_samples(make_arguments(h1)))
