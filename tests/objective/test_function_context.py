import functools
import pickle
import types
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import ratioflax as rf
from ratioflax.utils.snapshots import take_snapshot
from support.passthrough import Noise, create_passthrough_state

X = np.random.default_rng(0).normal(size=(16, 2)).astype("f")
SCALE = np.linspace(1, 2, 16, dtype="f")
DATA = {"inputs": X[:, 0], "targets": np.exp(X[:, 1])}
STATE = create_passthrough_state(X[:, 0])
LOSS = rf.get_loss("lpre", link="exp", output_scale=5)

factor = 100.0
settings = types.ModuleType("settings")
settings.factor = 100.0


def read_global(context):
    return jnp.asarray(factor)


def evaluate_term(function, data=DATA, state=STATE):
    return rf.evaluate(state, rf.Objective(y=LOSS, term=function), data)["loss/term"]


@pytest.mark.slow
def test_compute_predictions_applies_heads_and_scale():
    def predict_shifted(context, **options):
        return context.compute_predictions(context.batch["inputs"] + 1, **options)

    def predict_scaled(context):
        return predict_shifted(context, scale=context.batch["scale"])

    expected, scaled = 5 * np.exp(X[:, 0] + 1), DATA | {"scale": SCALE}
    assert evaluate_term(predict_shifted) == pytest.approx(expected.mean(), rel=1e-5)
    assert evaluate_term(predict_scaled, scaled) == pytest.approx((SCALE * expected).mean(), 1e-5)
    with pytest.raises(rf.ConfigError, match="Pass scale="):
        evaluate_term(predict_shifted, scaled)


@pytest.mark.slow
def test_model_draws_new_noise_unless_given_key():
    def compute_difference(context, **options):
        first, second = (context.model(context.batch["inputs"], **options) for _ in range(2))
        return abs(first - second)

    data = {"inputs": np.zeros(4096, "f"), "targets": np.ones(4096, "f")}
    state = create_passthrough_state(data["inputs"], Noise())
    expected = 2 / np.sqrt(np.pi)
    assert evaluate_term(compute_difference, data, state) == pytest.approx(expected, abs=0.05)
    assert evaluate_term(lambda x: compute_difference(x, key=x.key), data, state) == 0


@pytest.mark.slow
def test_model_runs_in_training_mode_on_request():
    class Dropped(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            return linen.Dropout(0.5)(x + self.param("b", lambda _: 0.0), deterministic=not train)

    def count_zeros(context, train):
        return (context.model(jnp.ones(4096), train=train) == 0).mean()

    state = create_passthrough_state(DATA["inputs"], Dropped())
    for train, expected in [(False, 0), (True, 0.5)]:
        actual = evaluate_term(functools.partial(count_zeros, train=train), state=state)
        assert actual == pytest.approx(expected, abs=0.03)


@pytest.mark.slow
def test_new_objective_and_metric_read_changed_global(monkeypatch):
    term = rf.Term(read_global)
    for value in (100.0, 7.0):
        monkeypatch.setitem(read_global.__globals__, "factor", value)
        assert evaluate_term(term) == value
        assert rf.evaluate(STATE, LOSS, DATA, metrics=[read_global])["read_global"] == value
        step = rf.make_train_step(rf.Objective(y=LOSS, term=read_global))
        assert step(STATE, DATA)[1]["loss/term"] == value


class Penalty:
    strength = 1.0

    def __init__(self):
        self.points = np.zeros(3)

    def __call__(self, context):
        return self.strength * self.points.sum() * read_global(context) * settings.factor


@pytest.mark.parametrize("change", ["nothing", "global", "module", "array", "class", "cell"])
def test_snapshot_changes_with_any_value_that_function_reads(change, monkeypatch):
    penalty, offset = Penalty(), 0

    def compute_term(context):
        return penalty(context) + offset + jnp.sum(jax.nn.relu(context.outputs))

    initial_snapshot = take_snapshot(compute_term)
    match change:
        case "global":
            monkeypatch.setitem(read_global.__globals__, "factor", 7.0)
        case "module":
            monkeypatch.setattr(settings, "factor", 7.0)
        case "array":
            penalty.points[1] = 1
        case "class":
            monkeypatch.setattr(Penalty, "strength", 2.0)
        case "cell":
            offset = 1
    assert (take_snapshot(compute_term) == initial_snapshot) == (change == "nothing")


def test_objective_with_function_pickles():
    objective = rf.Objective(y=LOSS, term=np.sum)
    assert pickle.loads(pickle.dumps(objective)) == objective


@pytest.mark.slow
@pytest.mark.parametrize("microbatches", [1, 2])
def test_optax_loss_takes_step_of_built_in_loss_under_mask(microbatches):
    mask = np.arange(16) % 3 > 0
    batch = {"inputs": X, "targets": np.where(mask, 3 * X[:, 1], np.nan), "where": mask}
    batch["weights"] = SCALE
    state = rf.create_state(linen.Dense(1), optax.sgd(0.1), X)
    losses = "huber", optax.huber_loss, rf.Objective(y=optax.huber_loss)
    results = [rf.make_train_step(x, microbatches=microbatches)(state, batch) for x in losses]
    chex.assert_trees_all_close(*((x.params, metrics["loss"]) for x, metrics in results), rtol=1e-6)
    assert not np.allclose(results[0][0].params["kernel"], state.params["kernel"])


def test_centered_takes_reference():
    targets, reference = np.exp(X), SCALE
    loss = rf.get_loss("mase", link="exp")
    centered = rf.Objective(y=loss).centered(targets, reference=reference)
    assert centered.losses["y"] == loss.centered(targets, reference=reference)


def compute_mean_square(context):
    return (context.outputs**2).mean()


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 7, 16])
def test_evaluated_scalar_term_ignores_padding_and_masked_examples(batch_size):
    mask = np.arange(16) % 3 > 0
    objective = rf.Objective(
        mean=compute_mean_square,
        decay=lambda context: context.params["bias"] + 2,
        spread=lambda context: jnp.ptp(context.outputs),
    )
    actual = rf.evaluate(
        STATE, objective, {"inputs": X[:, 0], "where": mask}, batch_size=batch_size
    )
    assert actual["loss/mean"] == pytest.approx((X[mask, 0] ** 2).mean(), rel=1e-5)
    assert actual["loss/decay"] == 2
    if batch_size == 16:
        assert actual["loss/spread"] == pytest.approx(np.ptp(X[mask, 0]), rel=1e-5)


@pytest.mark.slow
def test_training_rejects_scalar_term_that_counts_masked_examples():
    mask = np.arange(16) % 3 > 0
    batch = {"inputs": X[:, 0], "where": mask}
    for train in (lambda x: rf.fit(STATE, x, batch), lambda x: rf.make_train_step(x)(STATE, batch)):
        with pytest.raises(rf.ConfigError, match=r"context\.rows"):
            train(rf.Objective(mean=compute_mean_square))
        _, metrics = train(rf.Objective(mean=lambda x: (x.outputs**2).mean(where=x.rows)))
        assert metrics["loss"] == pytest.approx((X[mask, 0] ** 2).mean(), rel=1e-5)


def test_snapshot_distinguishes_modules_and_accepts_opaque_objects():
    other, path = types.ModuleType("other"), Path("data")
    snapshots = [take_snapshot(functools.partial(getattr, x, path)) for x in (settings, other) * 2]
    assert snapshots[0] == snapshots[2] != snapshots[1] == snapshots[3]


@pytest.mark.slow
def test_function_must_not_read_masked_target_elements():
    def compute_errors(context):
        return (context.predictions - context.batch["targets"]) ** 2

    mask = np.arange(32).reshape(16, 2) % 3 > 0
    batch = {"inputs": X, "targets": np.ma.masked_equal(np.where(mask, 2 * X, -999), -999)}
    state = rf.create_state(linen.Dense(2), optax.sgd(0.1), X)
    losses = "squared_error", rf.Objective(errors=compute_errors)
    expected, actual = (rf.make_train_step(x, microbatches=2)(state, batch)[0] for x in losses)
    chex.assert_trees_all_close(actual.params, expected.params, rtol=1e-5)
    for function in (lambda x: compute_errors(x).mean(1), lambda x: compute_errors(x).mean()):
        with pytest.raises(rf.ConfigError, match="reads target elements"):
            rf.fit(state, rf.Objective(errors=function), batch)
        with pytest.raises(rf.ConfigError, match="reads target elements"):
            rf.evaluate(state, "huber", batch, metrics={"errors": function})
