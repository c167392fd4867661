"""The dtypes and shapes of a loss's arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ratioflax as rf

HUBER_LOG = rf.get_loss("huber_log")


def test_int64_targets_do_not_wrap():
    assert rf.get_loss("mape")([1e10], np.array([5_000_000_000])) == 1


def test_float32_predictions_stay_float32_under_x64():
    with jax.enable_x64(True):
        loss = rf.get_loss("log_quantile", q=[0.1, 0.9])
        assert loss(jnp.ones(2, "float32"), jnp.array([1, 2])).dtype == "float32"


def test_targets_broadcast_to_predictions():
    assert HUBER_LOG(np.ones((2, 3)), np.ones(3)).shape == (2, 3)


@pytest.mark.parametrize(
    ("prediction_shape", "target_shape"), [((3, 1), (3,)), ((3,), (3, 1)), ((), (2,)), ((3,), (4,))]
)
def test_targets_must_broadcast_to_predictions(prediction_shape, target_shape):
    with pytest.raises(rf.ShapeError) as error:
        HUBER_LOG(np.ones(prediction_shape), np.ones(target_shape))
    assert str(prediction_shape) in str(error.value)
    assert str(target_shape) in str(error.value)
    assert isinstance(error.value, AssertionError)


@pytest.mark.parametrize("key", ["where", "weights"])
def test_mask_and_weights_must_broadcast_to_predictions(key):
    with pytest.raises(rf.ShapeError, match=r"\(3,\).*\(3, 1\)"):
        HUBER_LOG(np.ones((3, 1)), np.ones((3, 1)), **{key: np.ones(3)})


def test_scale_aligns_with_batch_axis():
    loss = rf.get_loss("squared_log", link="exp", output_scale=2)
    outputs, y, scale = np.zeros((3, 3)), np.full((3, 3), 4.0), np.array([1, 2, 4])
    assert_allclose(loss.predict(outputs, scale)[:, 0], [2, 4, 8])
    assert_allclose(loss(outputs, y, scale=scale)[:, 0], np.log([0.5, 1, 2]) ** 2, rtol=1e-6)
    with pytest.raises(rf.ShapeError, match=r"scale of shape \(3,\).*axis 0"):
        loss(outputs[:2], y[:2], scale=scale)
    with pytest.raises(rf.DomainError, match=r"scale.*positive.*index \(1, 0\)"):
        loss(outputs, y, scale=[1, 0, 1])


@pytest.mark.parametrize("key", ["alpha", "offset", "output_scale"])
def test_totals_rejects_per_example_hyperparameter(key):
    x = np.ones((4, 1))
    with pytest.raises(rf.ShapeError, match="`scale`"):
        rf.get_loss("huber_log", **{key: 2 * x}).totals(x, x)


@pytest.mark.parametrize("key", ["where", "weights"])
@pytest.mark.parametrize("method", [HUBER_LOG, HUBER_LOG.totals, HUBER_LOG.check])
def test_factor_that_fits_from_both_sides_is_rejected(method, key):
    x = np.ones((3, 3))
    with pytest.raises(rf.ShapeError, match=r"\(3,\) is ambiguous.*\(3, 1\).*\(1, 3\)"):
        method(x, x, **{key: np.ones(3)})


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (4,), (3, 4), (3, 3, 1)])
def test_factor_with_one_meaning_broadcasts_as_in_numpy(shape):
    x, weights = np.ones((3, 3, 4)), np.random.default_rng(0).random(shape)
    assert_allclose(rf.get_loss("mae")(2 * x, x, weights=weights), weights * x, rtol=1e-6)


def test_targets_that_may_lack_quantile_axis_are_rejected():
    with pytest.raises(rf.ShapeError, match=r"targets of shape \(3,\) is ambiguous"):
        rf.get_loss("quantile", q=[0.1, 0.5, 0.9])(np.ones((3, 3)), np.arange(3.0))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["squared_error", "relative_l2"])
def test_factor_with_unit_batch_axis_applies_to_every_example(fields, name):
    (p, y, mask), loss = fields, rf.get_loss(name, link="exp")
    factors = {"weights": np.cos([-1.2, -0.4, 0.4, 1.2]).reshape(1, 4, 1, 1), "where": mask[:1]}
    expanded = {key: np.broadcast_to(x, y.shape) for key, x in factors.items()}
    loss.check_targets(np.where(mask[:1], y, np.nan), **factors)
    assert_allclose(loss.totals(p, y, **factors), loss.totals(p, y, **expanded), rtol=1e-6)
    actual, expected = (loss.centered(y, **x).output_scale for x in (factors, expanded))
    assert_allclose(actual, expected, rtol=1e-5)


def test_best_constant_aligns_weights_with_axis_0():
    y, weights = np.arange(9.0).reshape(3, 3), [1, 2, 5]
    actual = rf.get_loss("mse").best_constant(y, weights=weights)
    assert_allclose(actual, np.average(y, 0, weights), rtol=1e-6)


@pytest.mark.parametrize("key", ["predictions", "targets", "where", "weights"])
def test_numpy_mask_acts_as_where(key):
    arguments = {"predictions": [2, 4, 8, 3], "targets": [2, -999, 4, 8], "where": [1, 1, 1, 0]}
    arguments["weights"] = [1, 1, 3, 1]
    arguments[key] = np.ma.array(arguments[key], mask=[0, 1, 0, 0])
    assert rf.get_loss("mae")(**arguments, reduction="mean") == 3
    assert rf.get_loss("mae").totals(arguments.pop("predictions"), **arguments) == (12, 4)


def test_numpy_mask_hides_nan_from_gradient():
    y = np.ma.masked_invalid([[1, np.nan], [2, 4]])
    gradient = jax.grad(rf.get_loss("mse"))(jnp.zeros((2, 2)), y, reduction="sum")
    assert_allclose(gradient, -2 * y.filled(0))


def test_numpy_mask_applies_to_dataset():
    y, where = np.ma.masked_equal([[2, 1], [-999, 3], [4, 8], [8, 0]], -999), [1, 1, 1, 0]
    loss = rf.get_loss("gamma_deviance", link="exp")
    loss.check_targets(y, where=where)
    assert_allclose(loss.best_constant(y, where=where), [3, 4], rtol=1e-6)
    assert_allclose(loss.centered(y, where=where).output_scale, [3, 4], rtol=1e-6)
    with pytest.raises(rf.ShapeError, match="leading axes"):
        loss.check_targets(y, where=[1, 1])


@pytest.mark.parametrize(
    ("call_loss", "name"),
    [
        (lambda x: HUBER_LOG(np.ones(2), 1, scale=x), "scale"),
        (lambda x: HUBER_LOG(np.ones((1, 2)), [x]), "targets"),
        (lambda x: HUBER_LOG.check_targets(np.ones(2), scale=x), "scale"),
        (lambda x: rf.get_loss("mase")(np.ones(2), 1, reference=x), "reference"),
        (lambda x: rf.get_loss("huber", delta=x), "delta"),
        (HUBER_LOG.predict, "outputs"),
    ],
)
def test_numpy_mask_that_can_not_act_as_where_is_rejected(call_loss, name):
    call_loss(np.ma.array([2.0, 3.0], mask=[0, 0]))
    with pytest.raises(rf.DomainError, match=f"{name} contains masked values"):
        call_loss(np.ma.array([2.0, 3.0], mask=[0, 1]))


@pytest.mark.parametrize("dtype", [">f4", ">f8", ">i2"])
def test_big_endian_arrays_are_read(dtype):
    x, loss = np.array([1, 2, 6], dtype), rf.get_loss("mse", link="exp")
    assert rf.losses.absolute_error(np.zeros(3, ">f4"), x) == 3
    assert loss(np.zeros(3), x, where=x, weights=x, scale=x, reduction="sum") == 0
    loss.check_targets(x, weights=x)
    assert_allclose(loss.centered(x).output_scale, 3, rtol=1e-6)
    assert rf.seasonal_error(x, 1) == 2.5
