"""Each kind of metric against NumPy, with masks, weights and kept axes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.metrics import r2_score

import ratioflax as rf
from ratioflax.metrics.regression import BUILT_IN_METRIC_NAMES, QUANTILE_METRIC_NAMES
from support.passthrough import Noise, create_passthrough_state

RNG = np.random.default_rng(0)
SHAPE = (37, 3, 5, 2)
TARGETS = (np.exp(RNG.normal(size=SHAPE)) * [1e-3, 1e4]).astype("f")
PREDICTIONS = (TARGETS * np.exp(RNG.normal(0.2, 0.4, SHAPE))).astype("f")
MASK = RNG.random(SHAPE) < 0.8
MASK[[0, 9]] = False
MASK[1:9, :, 0], MASK[10:, :, 0] = True, True  # so that no sample is empty along a kept axis
WEIGHTS = RNG.uniform(0.5, 2, (37, 1, 5, 1)).astype("f")
DATA = {
    "inputs": np.where(MASK, PREDICTIONS, np.nan),
    "targets": np.where(MASK, TARGETS, np.nan),
    "where": MASK,
    "weights": WEIGHTS,
}
STATE = create_passthrough_state(PREDICTIONS)
P, Y, W = PREDICTIONS.astype(float), TARGETS.astype(float), MASK * WEIGHTS.astype(float)
NAMES = [name for name in BUILT_IN_METRIC_NAMES if name not in QUANTILE_METRIC_NAMES]
LAYOUTS = [(size, count) for size in (1, 16, 64) for count in (1, 4)]


def compute_reference(name, p, y, w):
    """Returns a built-in metric of arrays whose axis 0 is the batch axis."""
    mean, z = functools.partial(np.average, weights=w), np.log(p / y)
    if name == "relative_l2":
        p, y, w = (x.reshape(len(x), -1)[w.reshape(len(w), -1).any(1)] for x in (p, y, w))
        ratios = np.sqrt((w * (p - y) ** 2).sum(1) / (w * y**2).sum(1))
        return np.average(ratios, weights=w.sum(1) / (w > 0).sum(1))
    if name.endswith("q_error"):
        level = 0.5 if name == "median_q_error" else 0.95
        return np.exp(np.quantile(abs(z), level, weights=w, method="inverted_cdf"))
    return {
        "mape": mean(abs(p / y - 1)),
        "smape": mean(2 * abs(p - y) / (p + y)),
        "mean_abs_log_ratio": mean(abs(z)),
        "rms_log_ratio": mean(z**2) ** 0.5,
        "log_bias": mean(z),
        "within_factor": mean(abs(z) <= np.log(1.25)),
        "total_ratio": mean(p) / mean(y),
        "mae": mean(abs(p - y)),
        "rmse": mean((p - y) ** 2) ** 0.5,
        "wape": mean(abs(p - y)) / mean(abs(y)),
    }[name]


def average_over_samples(name, p, y, w):
    indices = [i for i in range(len(w)) if w[i].any()]
    values = [compute_reference(name, p[[i]], y[[i]], w[[i]]) for i in indices]
    return np.average(values, weights=[w[i][w[i] > 0].mean() for i in indices])


def tabulate(function):
    """Applies `function(p, y, w)` for each lead time and channel."""
    cells = [[function(*(x[:, t, :, c] for x in (P, Y, W))) for c in range(2)] for t in range(3)]
    return np.array(cells)


def evaluate(metrics, batch_size=16, device_count=1, data=DATA):
    mesh = None if device_count == 1 else rf.make_mesh(devices=jax.devices("cpu")[:device_count])
    return rf.evaluate(STATE, "mape", data, metrics=metrics, batch_size=batch_size, mesh=mesh)


def compute_errors(context):
    return abs(context.predictions - context.batch["targets"])


class RSquared:
    """Sums over all examples without reading `context.rows`."""

    def compute_totals(self, context):
        mask = context.batch["where"]
        w, y = mask * context.batch["weights"], jnp.where(mask, context.batch["targets"], 0)
        errors = jnp.where(mask, compute_errors(context), 0)
        return [x.sum((0, 1, 2)) for x in (w, w * y, w * y**2, w * errors**2)]

    def compute_result(self, totals):
        weight, total, squares, errors = totals
        return 1 - errors / (squares - total**2 / weight)


@pytest.mark.slow
@pytest.mark.parametrize(("batch_size", "device_count"), LAYOUTS)
def test_built_in_metrics_match_numpy(batch_size, device_count):
    metrics = {f"kept {name}": rf.MetricSpec(name, keep_axes=(1, -1)) for name in NAMES}
    metrics |= {f"sample {x}": rf.MetricSpec(x, keep_axes=(1, 3), per_sample=True) for x in NAMES}
    actual = evaluate(metrics, batch_size, device_count)
    for name in NAMES:
        is_q_error = name.endswith("q_error")
        for key, expected in [
            (name, compute_reference(name, P, Y, W)),
            (f"kept {name}", tabulate(functools.partial(compute_reference, name))),
        ]:
            tolerance = 6e-4 * (0.01 + np.log(expected)) if is_q_error else 1e-5
            assert np.shape(actual[key]) == np.shape(expected)
            assert np.all(abs(actual[key] / expected - 1) <= tolerance), key
        expected = tabulate(functools.partial(average_over_samples, name))
        np.testing.assert_allclose(actual[f"sample {name}"], expected, rtol=1e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize(("batch_size", "device_count"), LAYOUTS)
def test_user_metrics_match_numpy(batch_size, device_count):
    def find_largest_error(context):
        return jnp.where(context.batch["where"], compute_errors(context), 0).max()

    metrics = {
        "l2": rf.MetricSpec(rf.get_loss("relative_l2", axes=(2,)), keep_axes=(1, 3)),
        "l1": rf.MetricSpec("relative_l1", keep_axes=(1, 3)),
        "optax": rf.MetricSpec(optax.squared_error, keep_axes=(1, 3)),
        "worst": rf.MetricSpec("absolute_log", keep_axes=1, reduction="max"),
        "worst built-in": rf.MetricSpec("mae", keep_axes=3, reduction="max"),
        "worst sample": rf.MetricSpec("mape", per_sample=True, reduction="max"),
        "delta2": rf.MetricSpec("within_factor", factor=1.25**2),
        "mean": compute_errors,
        "sum": rf.MetricSpec(compute_errors, keep_axes=(3,), reduction="sum"),
        "min": rf.MetricSpec(compute_errors, keep_axes=(3,), reduction="min"),
        "sample": rf.MetricSpec(compute_errors, keep_axes=(1, 3), per_sample=True),
        "peak": rf.MetricSpec(find_largest_error, reduction="max"),
        "r2": RSquared(),
    }
    errors, z = abs(P - Y), abs(np.log(P / Y))

    def average_l1(p, y, w):
        return average_over_samples("wape", p, y, w)

    expected = {
        "l2": tabulate(functools.partial(compute_reference, "relative_l2")),
        "l1": tabulate(average_l1),
        "optax": tabulate(functools.partial(compute_reference, "rmse")) ** 2,
        "worst": (z * MASK).max((0, 2, 3)),
        "worst built-in": (errors * MASK).max((0, 1, 2)),
        "worst sample": max(
            compute_reference("mape", P[i], Y[i], W[i]) for i in range(37) if MASK[i].any()
        ),
        "delta2": np.average(z <= 2 * np.log(1.25), weights=W),
        "mean": np.average(errors, weights=W),
        "sum": (W * errors).sum((0, 1, 2)),
        "min": errors.min((0, 1, 2), where=MASK, initial=np.inf),
        "sample": tabulate(functools.partial(average_over_samples, "mae")),
        "peak": errors[MASK].max(),
        "r2": [
            r2_score(Y[..., c].ravel(), P[..., c].ravel(), sample_weight=W[..., c].ravel())
            for c in range(2)
        ],
    }
    actual = evaluate(metrics, batch_size, device_count)
    for name, value in expected.items():
        assert np.shape(actual[name]) == np.shape(value), name
        np.testing.assert_allclose(actual[name], value, rtol=1e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 16, 64])
def test_scalar_mean_ignores_padding_and_masked_examples(batch_size):
    def compute_weighted_mean(context):
        errors = compute_errors(context).mean((1, 2, 3))
        return jnp.average(errors, weights=context.batch["weights"])

    mask, weights = MASK.any((1, 2, 3)), WEIGHTS[:, 0, 0, 0]
    data = {"inputs": PREDICTIONS, "targets": TARGETS, "where": mask, "weights": weights}
    metrics = {"plain": lambda x: compute_errors(x).mean(), "weighted": compute_weighted_mean}
    actual, errors = evaluate(metrics, batch_size, data=data), abs(P - Y).mean((1, 2, 3))
    assert actual["plain"] == pytest.approx(errors[mask].mean(), rel=1e-5)
    assert actual["weighted"] == pytest.approx(np.average(errors, weights=mask * weights), rel=1e-5)


class LargestError:
    def compute_totals(self, context):
        return compute_errors(context).max()

    def compute_result(self, totals):
        return totals


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 16])
@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda x: compute_errors(x).max(), "reduction"),
        (lambda x: compute_errors(x).sum(), "reduction"),
        (lambda x: jnp.maximum(x.predictions - np.sort(P, None)[-2], 0).max(), "reduction"),
        (lambda x: jnp.sqrt((compute_errors(x) ** 2).mean()), "reduction"),
        (LargestError(), "don't add up"),
        (lambda x: compute_errors(x) / x.batch["targets"].mean(0), "depend on the other examples"),
    ],
)
def test_metric_that_depends_on_batching_is_rejected(metric, message, batch_size):
    with pytest.raises(rf.ConfigError, match=message):
        evaluate({"bad": metric}, batch_size, data={"inputs": PREDICTIONS, "targets": TARGETS})


def test_function_without_batch_axis_is_rejected_at_coinciding_length():
    with pytest.raises(rf.ShapeError, match="keep_axes"):
        evaluate({"bad": lambda x: compute_errors(x).mean((0, 2, 3))}, batch_size=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_axes": (0,)}, "batch axis"),
        ({"keep_axes": (1, 1)}, "distinct"),
        ({"reduction": "median"}, "reduction"),
        ({"factor": 2}, "within_factor"),
    ],
)
def test_spec_rejects_invalid_options(options, message):
    with pytest.raises(rf.ConfigError, match=message):
        rf.MetricSpec("rmse", **options)


@pytest.mark.slow
def test_kept_axes_are_validated_against_data():
    with pytest.raises(rf.ShapeError, match=r"keep_axes=\(4,\).*rank 4"):
        evaluate({"x": rf.MetricSpec("rmse", keep_axes=(4,))})
    with pytest.raises(rf.ShapeError, match="within each sample"):
        evaluate({"x": rf.MetricSpec(rf.get_loss("vrmse", axes=(1, 2)), keep_axes=(1,))})
    batches = [{"inputs": P[:2, :length], "targets": Y[:2, :length]} for length in (3, 1)]
    with pytest.raises(rf.ShapeError, match="one length"):
        evaluate({"x": rf.MetricSpec("rmse", keep_axes=(1,))}, data=batches)


@pytest.mark.slow
def test_totals_have_same_size_for_any_example_count():
    metrics = {"a": rf.MetricSpec("p95_q_error", keep_axes=1, per_sample=True), "b": RSquared()}
    step = rf.make_eval_step("mape", metrics=metrics | {"c": compute_errors})
    batches = [jax.tree.map(lambda x, count=count: x[:count], DATA) for count in (3, 37)]
    small, large = (jax.tree.map(np.shape, jax.eval_shape(step, STATE, x)) for x in batches)
    assert small == large


@pytest.mark.slow
def test_maximum_merges_across_mapped_devices_and_rejects_psum():
    mesh = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu")[:4])
    batch = jax.device_put(
        jax.tree.map(lambda x: x[:36], DATA), jax.NamedSharding(mesh, jax.P("data"))
    )
    metrics = {"peak": rf.MetricSpec(compute_errors, reduction="max")}
    state = jax.device_put(STATE, jax.NamedSharding(mesh, jax.P()))

    def run_mapped(step):
        specs = jax.P(), jax.P("data")
        mapped = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=jax.P())
        return jax.jit(mapped)(state, batch).compute()

    actual = run_mapped(rf.make_eval_step("mape", metrics=metrics, axis_name="data"))
    assert actual["peak"] == pytest.approx(abs(P - Y)[:36][MASK[:36]].max(), rel=1e-6)
    local_step = rf.make_eval_step("mape", metrics=metrics)
    with pytest.raises(rf.ConfigError, match=r"Metrics\.merge"):
        run_mapped(lambda *arguments: jax.lax.psum(local_step(*arguments), "data"))


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 16])
def test_scalar_mean_over_unmasked_elements_is_pooled(batch_size):
    metrics = {"masked": lambda x: compute_errors(x).mean(where=x.batch["where"])}
    actual = evaluate(metrics, batch_size)["masked"]
    assert actual == pytest.approx(abs(P - Y)[MASK].mean(), rel=1e-5)


@pytest.mark.slow
def test_scalar_mean_of_rounding_errors_or_bfloat16_is_accepted():
    data = {"inputs": PREDICTIONS, "targets": PREDICTIONS[:, ::-1]}
    actual = evaluate({"mass": lambda x: (x.predictions - x.batch["targets"]).mean()}, data=data)
    assert abs(actual["mass"]) < 1e-6 * P.mean()
    state = STATE.replace(params={"bias": jnp.zeros((), jnp.bfloat16)})
    data["inputs"] = jnp.asarray(PREDICTIONS, jnp.bfloat16)
    actual = rf.evaluate(state, "mape", data, metrics={"mean": lambda x: x.outputs.mean()})
    assert actual["mean"] == pytest.approx(P.mean(), rel=0.01)


@pytest.mark.slow
def test_per_sample_weight_is_same_for_each_kind_of_metric():
    data = {"inputs": [[1.0, 9], [3, 3]], "targets": np.zeros((2, 2)), "weights": [[2, 0], [1, 1]]}
    kinds = {"built-in": "mae", "by loss": "absolute_error", "function": compute_errors}
    metrics = {name: rf.MetricSpec(x, per_sample=True) for name, x in kinds.items()}
    actual = rf.evaluate(STATE, "huber", data, metrics=metrics)
    assert [actual[name] for name in kinds] == [2, 2, 2]


@pytest.mark.slow
def test_each_example_of_scalar_function_draws_own_noise():
    x = np.zeros(4096, "f")
    spec = rf.MetricSpec(lambda c: (c.model(c.batch["inputs"]) ** 2).mean(), per_sample=True)
    state = create_passthrough_state(x, Noise())
    actual = rf.evaluate(state, "huber", {"inputs": x, "targets": x}, metrics={"square": spec})
    assert actual["square"] == pytest.approx(1, abs=0.1)


def test_ambiguous_axis_of_function_values_is_rejected():
    data = {"inputs": np.ones((3, 4, 4)), "targets": np.ones((3, 4, 4)), "weights": np.ones((1, 4))}
    with pytest.raises(rf.ShapeError, match="keepdims"):
        evaluate({"profile": lambda x: x.predictions.mean(1)}, data=data)
