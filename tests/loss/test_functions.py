"""Element-wise functions of (predictions, targets) as losses."""

import dataclasses
import json
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import ratioflax as rf
from ratioflax.loss import is_elementwise_function, wrap_loss
from ratioflax.utils.validation import find_config_differences
from support.compilation import record_compilations

P, Y = np.float32(np.random.default_rng(0).normal(size=(2, 8, 3)) * 2)  # predictions, targets


@dataclasses.dataclass
class PowerError:
    """An unhashable callable object."""

    power: float

    def __call__(self, predictions, targets):
        return abs(predictions - targets) ** self.power


def compute_cross_entropy(p, y):
    """Is NaN at the exact prediction p = y = 1."""
    return -y * jnp.log(p) - (1 - y) * jnp.log1p(-p)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda p, y: p, True),
        (lambda p, y, delta=1: p, True),
        (optax.huber_loss, True),
        (partial(optax.huber_loss, delta=2), True),
        (jax.jit(optax.l2_loss), True),
        (PowerError(2), True),
        (PowerError(2).__call__, True),
        (lambda context: 0, False),
        (lambda context, factor=1: 0, False),
        (partial(lambda factor, context: 0, 2), False),
        (partial(lambda context, targets: 0, targets=Y), False),
        (rf.get_loss("huber"), False),
        ("huber", False),
    ],
)
def test_is_elementwise_function_reads_signature(function, expected):
    assert is_elementwise_function(function) == expected


@pytest.mark.slow
@pytest.mark.usefixtures("single_cpu")
@pytest.mark.parametrize("shape", [(8, 3), (700, 3), (70_000, 1)])
@pytest.mark.parametrize("delta", [1.0, 0.3])
def test_optax_huber_matches_built_in_under_mask(shape, delta):
    rng = np.random.default_rng(0)
    mask, weights = rng.random(shape) < 0.7, np.float32(rng.random(shape))
    p, y = np.where(mask, np.float32(rng.normal(size=(2, *shape))), np.nan)
    function = optax.huber_loss if delta == 1 else partial(optax.huber_loss, delta=delta)
    actual, expected = (
        jax.value_and_grad(loss)(p, y, where=mask, weights=weights, reduction="mean")
        for loss in (rf.get_loss(function), rf.get_loss("huber", delta=delta))
    )
    assert_allclose(actual[0], expected[0], rtol=1e-6)
    # Optax's derivative adds and subtracts delta, so it has that absolute rounding error.
    tolerance = np.finfo(np.float32).eps * delta / weights[mask].sum()
    assert_allclose(actual[1], expected[1], rtol=1e-6, atol=tolerance, equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("link", "apply_link"), [("identity", np.array), ("exp", np.exp), ("softplus", jax.nn.softplus)]
)
def test_function_receives_scaled_predictions(link, apply_link):
    loss = rf.get_loss(wrap_loss(lambda p, y: p + 10 * y), link=link, output_scale=3)
    scale, weights = np.arange(1.0, 9), abs(P)
    predictions = 3 * scale[:, None] * np.asarray(apply_link(P))
    expected = predictions + 10 * Y
    assert_allclose(loss.predict(P, scale), predictions, rtol=1e-5)
    assert_allclose(loss(P, Y, scale=scale), expected, rtol=1e-5, atol=1e-5)
    totals = loss.totals(P, Y, scale=scale, weights=weights)
    assert_allclose(totals, [(weights * expected).sum(), weights.sum()], rtol=1e-5)


def test_mask_hides_function_that_is_nan_at_exact_prediction():
    def compute_sum(p, output_scale):
        loss = wrap_loss(compute_cross_entropy, output_scale=output_scale)
        return loss(p, [1.0, np.nan], where=[True, False], reduction="sum")

    value, gradients = jax.value_and_grad(compute_sum, (0, 1))(jnp.array([0.5, np.nan]), 1.0)
    assert_allclose([value, *gradients[0], gradients[1]], [np.log(2), -2, 0, -1], rtol=1e-6)


def test_half_precision_is_computed_in_float32():
    actual = wrap_loss(optax.squared_error)(jnp.float16([300]), jnp.float16([0]))
    assert_array_equal(actual, np.float32([90_000]), strict=True)


def test_function_may_call_a_loss():
    assert_allclose(rf.get_loss(rf.losses.huber_loss)(P, Y), optax.huber_loss(P, Y), rtol=1e-6)


def test_function_may_close_over_traced_value():
    @jax.jit
    def compute_losses(delta):
        return wrap_loss(partial(optax.huber_loss, delta=delta))(P, Y)

    assert_allclose(compute_losses(0.5), optax.huber_loss(P, Y, delta=0.5), rtol=1e-6)


@pytest.mark.slow
def test_best_constant_may_be_outside_range_of_targets():
    logit = wrap_loss(optax.sigmoid_binary_cross_entropy).best_constant([0, 0, 0, 1])
    assert_allclose(logit, np.log(1 / 3), rtol=1e-3)


@pytest.mark.slow
def test_centered_predicts_best_constant():
    loss = wrap_loss(optax.l2_loss, link="exp").centered([1, 2, 9, np.nan], where=[1, 1, 1, 0])
    assert_allclose(loss.predict(0.0), 4, rtol=1e-3)


def test_check_targets_accepts_any_finite_value():
    wrap_loss(optax.l2_loss).check_targets(Y)
    with pytest.raises(rf.DomainError, match=r"l2_loss.*finite"):
        wrap_loss(optax.l2_loss).check_targets([1, np.nan])


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda p, y: ((p - y) ** 2).mean(), rf.ShapeError, "Remove any sum or mean"),
        (optax.cosine_distance, rf.ShapeError, "cosine_distance must be element-wise"),
        (lambda p, y: (p, y), rf.ShapeError, "a tuple"),
        (lambda p, y: p * 1j, rf.ShapeError, "complex64"),
        (lambda p, y: abs(p - y) / y.mean(), rf.ConfigError, "mixes elements"),
        (lambda p, y: abs(p - y) / p.size, rf.ConfigError, "index or count"),
        (lambda p, y: p * jnp.arange(len(p))[:, None], rf.ConfigError, "index or count"),
        (lambda p, y: p * np.arange(len(p))[:, None], rf.ConfigError, "index or count"),
        (lambda p, y: p * np.ones((1, 3)), rf.ConfigError, "any shape"),
        (lambda p, y: np.abs(p - y), rf.ConfigError, "traced"),
        (lambda p, y, delta: p, rf.ConfigError, "functools.partial"),
        (lambda y_true, y_pred: y_true, rf.ConfigError, "first parameter is named 'y_true'"),
        (rf.get_loss("huber"), rf.ConfigError, "get_loss"),
    ],
)
def test_wrap_loss_rejects_function_that_is_not_elementwise(function, error, message):
    with pytest.raises(error, match=message):
        wrap_loss(function)


def test_get_loss_rejects_function_of_context():
    with pytest.raises(rf.ConfigError, match=r"\(predictions, targets\)"):
        rf.get_loss(lambda context, factor=1: context)


@pytest.mark.parametrize(
    "get_function",
    [
        lambda: optax.log_cosh,
        lambda: partial(optax.huber_loss, delta=0.7),
        lambda function=PowerError(2): function,  # noqa: B008
        lambda function=PowerError(2): function.__call__,  # noqa: B008
    ],
)
def test_same_function_is_equal_and_does_not_recompile(get_function):
    first = wrap_loss(get_function())
    first(P, Y)
    with record_compilations() as names:
        second = rf.get_loss(get_function())
        second(P, Y)
    assert names == []
    assert first == second
    assert hash(first) == hash(second)


@pytest.mark.parametrize("convert", [float, lambda x: np.float32([[x]]).squeeze(), jnp.float32])
def test_function_with_changed_state_is_traced_again(convert):
    function = PowerError(convert(2))
    assert wrap_loss(function)(3.0, 0.0) == 9
    function.power = convert(3)
    assert wrap_loss(function)(3.0, 0.0) == 27


def test_restored_config_predicts_but_does_not_evaluate():
    loss = wrap_loss(partial(optax.huber_loss, delta=2), link="exp", output_scale=5)
    config = json.loads(json.dumps(loss.to_config(), allow_nan=False))
    assert config["wrapped"]["name"] == "huber_loss"
    assert config["wrapped"]["keywords"] == {"delta": 2}
    restored = pickle.loads(pickle.dumps(rf.get_loss(config)))
    assert restored.to_config() == config
    assert (restored.name, restored.link, restored.output_scale) == ("huber_loss", "exp", 5)
    assert_allclose(restored.predict(P), 5 * np.exp(P), rtol=1e-6)
    for evaluate_loss in restored, restored.totals:
        with pytest.raises(rf.ConfigError, match=r"'huber_loss'.*pass the function again"):
            evaluate_loss(P, Y)


def test_config_differs_for_changed_function_beyond_rounding():
    configs = [wrap_loss(PowerError(power)).to_config() for power in (2, 2 + 1e-6, 2.1)]
    assert not list(find_config_differences(configs[0], configs[1]))
    assert "probes" in next(find_config_differences(configs[0], configs[2]))
    json.dumps(wrap_loss(compute_cross_entropy).to_config(), allow_nan=False)


def test_pickle_stores_function_inside_transforms():
    terms = [(1, partial(optax.huber_loss, delta=2)), (3, "absolute_error")]
    loss = rf.transforms.scale(2)(rf.transforms.combine(terms))
    unpickled = pickle.loads(pickle.dumps(loss))
    expected = 2 * (optax.huber_loss(P, Y, delta=2) + 3 * abs(P - Y))
    assert unpickled == loss
    assert_allclose(unpickled(P, Y), expected, rtol=1e-6)


@pytest.mark.slow
def test_fit_checkpoints_wrapped_function(tmp_path):
    def fit_state(function):
        state = rf.create_state(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), optax.sgd(0.01))
        loss, data = wrap_loss(function, link="exp"), {"inputs": P, "targets": Y}
        return rf.fit(state, loss, data, steps=2, batch_size=8, checkpoint_dir=tmp_path)[0]

    with jax.numpy_rank_promotion("allow"):
        state = fit_state(PowerError(1))
        fit_state(PowerError(1))
        assert rf.restore(tmp_path, state)[1].link == "exp"
        with pytest.raises(rf.ConfigError, match="probes"):
            fit_state(PowerError(2))
