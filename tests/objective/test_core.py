"""Objectives with several heads and function terms, compared with a reference step."""

import json

import brainunit as u
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import jax_utils
from flax import linen as nn
from jax import P
from numpy.testing import assert_allclose

import ratioflax as rf
from support.toy_models import (
    ADAM,
    CPU_DEVICES,
    LOSS,
    assert_trees_close,
    make_cpu_mesh,
    make_data,
    make_state,
)


class TwoHeads(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.tanh(nn.Dense(8)(x))
        return {"level": nn.Dense(2)(hidden), "cost": nn.Dense(1)(hidden)[:, 0]}


def compute_derivative_error(context):
    x = context.batch["inputs"]
    _, derivative = jax.jvp(lambda x: context.model(x)["cost"], [x], [jnp.ones_like(x)])
    return (derivative - context.batch["extras"]["derivative"]) ** 2


def compute_weight_decay(context):
    return (context.params["Dense_0"]["kernel"] ** 2).sum()


OBJECTIVE = rf.Objective(
    level="huber",
    cost=rf.Term(rf.get_loss("squared_log", link="exp", output_scale=3), weight=0.3),
    physics=rf.Term(compute_derivative_error, weight=optax.linear_schedule(0.5, 0, 10)),
    decay=rf.Term(compute_weight_decay, weight=0.01),
)


def make_two_head_data(example_count=64):
    """Returns data in which few examples have a cost, so some shards and microbatches have none."""
    rng, data = np.random.default_rng(0), make_data(example_count)
    index = np.arange(example_count)
    where = {"level": rng.random((example_count, 2)) < 0.7, "cost": (index < 40) & (index % 2 == 0)}
    level = np.where(where["level"], data["inputs"][:, :2], np.nan)
    return {
        "inputs": data["inputs"],
        "targets": {"level": level, "cost": np.where(where["cost"], data["targets"], 0)},
        "where": where,
        "weights": {"cost": rng.random(example_count).astype("float32")},
        "extras": {"derivative": rng.normal(size=example_count).astype("float32")},
    }


def compute_reference_terms(params, batch):
    def apply_model(x):
        return TwoHeads().apply({"params": params}, x)

    x, where, targets = batch["inputs"], batch["where"], batch["targets"]
    outputs = apply_model(x)
    level = optax.huber_loss(outputs["level"][where["level"]], targets["level"][where["level"]])
    z = outputs["cost"][where["cost"]] + np.log(3 / targets["cost"][where["cost"]])
    derivative = jax.vmap(jax.grad(lambda x: apply_model(x[None])["cost"][0]))(x).sum(1)
    return {
        "level": level.mean(),
        "cost": jnp.average(z**2, weights=batch["weights"]["cost"][where["cost"]]),
        "physics": ((derivative - batch["extras"]["derivative"]) ** 2).mean(),
        "decay": (params["Dense_0"]["kernel"] ** 2).sum(),
    }


def run_reference_step(state, batch):
    """Returns the parameters after one SGD step, and that step's metrics and gradients."""

    def compute_loss(params):
        terms = compute_reference_terms(params, batch)
        weights = {"level": 1, "cost": 0.3, "physics": 0.5, "decay": 0.01}
        return sum(weights[name] * terms[name] for name in terms), terms

    (loss, terms), grads = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))(state.params)
    metrics = {"loss": loss, **{f"loss/{name}": term for name, term in terms.items()}}
    return jax.tree.map(lambda p, g: p - 0.1 * g, state.params, grads), metrics, grads


@pytest.fixture(scope="module")
def state():
    return make_state(TwoHeads())


@pytest.fixture(scope="module")
def reference_steps(state):
    """The result of `run_reference_step`, by example count."""
    return {count: run_reference_step(state, make_two_head_data(count)) for count in (61, 64)}


def make_jit_step(**options):
    return rf.make_train_step(OBJECTIVE, **options)


def make_pmap_step(**options):
    step = rf.make_train_step(OBJECTIVE, axis_name="batch", **options)
    mapped_step = jax.pmap(step, axis_name="batch", devices=CPU_DEVICES)

    def run_step(state, batch):
        shards = jax.tree.map(lambda x: x.reshape(8, -1, *x.shape[1:]), batch)
        results = mapped_step(jax_utils.replicate(state, CPU_DEVICES), shards)
        return jax.tree.map(lambda x: np.asarray(x)[0], results)

    return run_step


def make_shard_map_step(**options):
    step = rf.make_train_step(OBJECTIVE, axis_name="data", **options)
    return jax.jit(
        jax.shard_map(step, mesh=make_cpu_mesh(), in_specs=(P(), P("data")), out_specs=P())
    )


STEP_CASES = {
    "single_device": (make_jit_step, {}, 61),
    "microbatches": (make_jit_step, {"microbatches": 4}, 61),
    "mesh": (make_jit_step, {"mesh": make_cpu_mesh()}, 61),
    "sharded_parameters": (make_jit_step, {"mesh": make_cpu_mesh(), "shard_parameters": True}, 61),
    "pmap": (make_pmap_step, {"microbatches": 2}, 64),
    "shard_map": (make_shard_map_step, {}, 64),
    "shard_map_microbatches": (make_shard_map_step, {"microbatches": 2}, 64),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", STEP_CASES)
def test_objective_step_matches_reference(state, reference_steps, case):
    make_step, options, example_count = STEP_CASES[case]
    new_state, metrics = make_step(**options)(state, make_two_head_data(example_count))
    assert metrics.pop("skipped") == 0
    assert_trees_close((new_state.params, metrics), reference_steps[example_count][:2], 1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The model is no better")
def test_objective_terms_are_logged_by_fit_and_evaluate(state, reference_steps):
    data, (params, expected_metrics, grads) = make_two_head_data(61), reference_steps[61]
    metrics = {"largest": lambda context: context.predictions["level"].max(1), "l1": "relative_l1"}
    new_state, history = rf.fit(state, OBJECTIVE, data, validation=data, metrics=metrics)
    assert_trees_close(new_state.params, params, 1e-5)
    assert_trees_close({key: history[key][0] for key in expected_metrics}, expected_metrics, 1e-5)
    assert_allclose(history["grad_norm"], optax.tree.norm(grads), rtol=1e-5)

    actual = rf.evaluate(new_state, OBJECTIVE, data, batch_size=16)
    actual_terms = {name: actual[f"loss/{name}"] for name in OBJECTIVE.terms}
    assert_trees_close(actual_terms, compute_reference_terms(params, data), 1e-5)
    outputs, mask = new_state.model(data["inputs"]), data["where"]["cost"]
    errors = 3 * np.exp(outputs["cost"][mask]) / data["targets"]["cost"][mask] - 1
    mape = np.average(abs(errors), weights=data["weights"]["cost"][mask])
    assert_allclose([actual["cost/mape"], history["val_cost/mape"][0]], mape, rtol=1e-5)
    assert_allclose(history["val_largest"], outputs["level"].max(1).mean(), rtol=1e-5)
    assert {"val_level/l1", "val_level/relative_l2"} <= history.keys()
    assert not {"val_cost/l1", "val_cost/relative_l2", "val_mape"} & history.keys()


def test_predict_preserves_output_structure(state):
    x, scale = make_data(5)["inputs"], np.arange(1.0, 6)
    outputs = state.model(x)
    actual = rf.predict(state, OBJECTIVE, x, scale={"cost": scale}, batch_size=2)
    expected = {"level": outputs["level"], "cost": 3 * scale * np.exp(outputs["cost"])}
    assert_trees_close(actual, expected, 1e-5)


def test_centered_shares_output_scale_with_unit():
    volts = np.array([1.0, 2, 9]) * u.volt
    objective = rf.Objective(
        v=rf.get_loss("absolute_log", link="exp"),
        deviance=rf.Term(rf.get_loss("gamma_deviance", link="exp"), output="v", target="v"),
        level="huber",
    ).centered({"v": volts, "level": np.ones(3)}, where={"v": np.array([True, True, True])})
    actual = objective.predict({"v": np.zeros(1), "level": np.ones(1), "other": 7})
    assert (actual["v"][0], actual["level"][0], actual["other"]) == (2 * u.volt, 1, 7)
    assert objective.losses["deviance"].output_scale == 2 * u.volt


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The model is no better")
def test_objective_config_is_checkpointed_and_validated_on_resume(tmp_path):
    state, data = make_state(TwoHeads(), ADAM, ema=0.9), make_two_head_data()
    rf.fit(state, OBJECTIVE, data, batch_size=16, steps=3, checkpoint_dir=tmp_path)
    resumed, _ = rf.fit(state, OBJECTIVE, data, batch_size=16, steps=8, checkpoint_dir=tmp_path)
    assert_trees_close(resumed, rf.fit(state, OBJECTIVE, data, batch_size=16, steps=8)[0])
    restored, objective = rf.restore(tmp_path, state)
    assert list(objective.terms) == list(OBJECTIVE.terms)
    with pytest.raises(rf.ConfigError, match="can only predict"):
        rf.evaluate(restored, objective, data)
    scheduled = rf.Term("huber", objective.terms["physics"].weight)
    with pytest.raises(rf.ConfigError, match="only samples"):
        rf.fit(restored, rf.Objective(level=scheduled), data)
    x = data["inputs"]
    assert_trees_close(rf.predict(restored, objective, x), rf.predict(resumed, OBJECTIVE, x))
    physics = rf.Term(compute_derivative_error, weight=optax.linear_schedule(0.5, 0, 20))
    rescheduled = rf.Objective(**{**OBJECTIVE.terms, "physics": physics})
    with pytest.raises(rf.ConfigError, match=r"physics\.weight"):
        rf.fit(state, rescheduled, data, batch_size=16, steps=9, checkpoint_dir=tmp_path)
    json.dumps(OBJECTIVE.to_config(), allow_nan=False)


@pytest.mark.parametrize(
    ("terms", "overrides", "message"),
    [
        ({}, {"targets": {"level": np.ones((64, 2))}}, r"no target 'cost'.*\['level'\]"),
        ({"price": "huber"}, {"targets": np.ones(64)}, r"no output 'price'.*'level', 'cost'"),
        ({}, {"where": {"cots": np.ones(64, bool)}}, "'cots'. Did you mean 'cost'"),
        (
            {"f": lambda x: x.outputs["cost"][:, None] - x.outputs["cost"]},
            {},
            r"'f'.*\(64, 64\).*\(64,\)",
        ),
        ({"again": rf.Term("huber", output="cost", target="cost")}, {}, "'cost' and 'again'"),
    ],
)
def test_objective_rejects_mismatched_terms(state, terms, overrides, message):
    targets = {"level": np.ones((64, 2)), "cost": np.ones(64)}
    data = {"inputs": make_data()["inputs"], "targets": targets}
    objective = rf.Objective(level="huber", cost=LOSS, **terms)
    with pytest.raises((rf.ConfigError, rf.ShapeError), match=message):
        rf.fit(state, objective, data | overrides, epochs=10**6)


def test_single_loss_rejects_target_mapping(state):
    with pytest.raises(rf.ConfigError, match=r"single loss.*Objective\(cost=loss, level=loss\)"):
        rf.fit(state, LOSS, make_two_head_data() | {"where": None, "weights": None})


def test_objective_rejects_unread_target(state):
    data = make_two_head_data()
    data["targets"]["size"] = np.ones(64)
    with pytest.raises(rf.ConfigError, match=r"target 'size'.*\['level', 'cost'\]"):
        rf.fit(state, OBJECTIVE, data)


def test_domain_error_names_loss_term(state):
    data = make_two_head_data()
    data["targets"]["cost"][4] = 0
    with pytest.raises(rf.DomainError, match=r"term 'cost'.*index 4"):
        rf.fit(state, OBJECTIVE, data)


@pytest.mark.slow
def test_domain_error_names_function_term(state):
    data = make_two_head_data()
    data["extras"]["derivative"][3] = np.nan
    with pytest.raises(rf.DomainError, match="function 'physics' returns NaN"):
        rf.evaluate(state, OBJECTIVE, data)
