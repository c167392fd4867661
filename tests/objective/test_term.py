"""Function terms, their context, and the weights of terms."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ratioflax as rf
from support.toy_models import LOSS, assert_trees_close, make_data, make_state


@pytest.mark.slow
def test_function_term_excludes_masked_examples():
    def compute_penalty(context):
        return (context.outputs[:, 0] * context.batch["extras"]) ** 2

    step = rf.make_train_step(rf.Objective(y=LOSS, penalty=compute_penalty))
    batch = make_data(8) | {"extras": np.arange(8.0), "weights": np.arange(1.0, 9)}
    unmasked = jax.tree.map(lambda x: x[:6], batch)
    batch["inputs"][6], batch["extras"][6:] = np.nan, np.nan
    actual = step(make_state(), batch | {"where": np.arange(8) < 6})
    assert_trees_close(actual, step(make_state(), unmasked), 1e-5)
    penalties = (make_state().model(unmasked["inputs"])[:, 0] * unmasked["extras"]) ** 2
    expected = np.average(penalties, weights=unmasked["weights"])
    assert_allclose(actual[1]["loss/penalty"], expected, rtol=1e-5)


def test_context_replaces_target_masks_with_their_examples():
    def compute_error(context):
        mask, targets = context.batch["where"]["y"], context.batch["targets"]["y"]
        return (context.outputs[:, 0] - jnp.where(mask, targets, 0)) ** 2

    data, mask = make_data(8), np.arange(8) > 0
    data |= {"targets": {"y": np.where(mask, data["targets"], np.nan)}, "where": {"y": mask}}
    data["weights"] = np.float32(np.arange(8) != 5)
    step = rf.make_train_step(rf.Objective(y=LOSS, error=compute_error))
    assert not step(make_state(), data)[1]["skipped"]


def test_function_term_compares_callable_objects_by_identity():
    @dataclasses.dataclass
    class ConstantSum:
        values: np.ndarray

        def __call__(self, context):
            return self.values.sum()

    def evaluate_sum(value):
        objective = rf.Objective(total=ConstantSum(np.full(2, value)))
        return rf.evaluate(make_state(), objective, {"inputs": np.ones((2, 3))})["loss"]

    assert (evaluate_sum(1.0), evaluate_sum(2.0)) == (2, 4)


def test_function_term_rejects_negative_example_weights():
    data = {"inputs": np.ones((2, 3)), "weights": [1, -1]}
    with pytest.raises(rf.DomainError, match="weight"):
        rf.evaluate(make_state(), rf.Objective(output=lambda context: context.outputs), data)


def test_function_term_requires_name():
    with pytest.raises(rf.ConfigError, match="needs a name"):
        rf.evaluate(make_state(), lambda context: context.outputs, make_data())


def test_function_term_requires_one_argument():
    with pytest.raises(rf.ConfigError, match="one argument, the context"):
        rf.Objective(error=lambda predictions, labels, mask: predictions - labels)


@pytest.mark.parametrize(
    ("value", "message"),
    [(np.ones(3), r"shape \(3,\)"), (np.ones((2, 1, 1)), r"\(2, 1, 1\)"), ([1, 2], "a list")],
)
def test_function_term_rejects_value_of_invalid_shape(value, message):
    with pytest.raises(
        rf.ShapeError, match=rf"'f' returned .*{message}.*a value per example.*or a scalar"
    ):
        rf.evaluate(make_state(), rf.Objective(f=lambda _: value), {"inputs": np.ones((2, 3))})


def test_function_term_ignores_value_of_zero_weight_example():
    objective = rf.Objective(reciprocal=lambda context: 1 / context.batch["weights"])
    data = {"inputs": np.ones((3, 3)), "weights": [0, 1, 3]}
    assert rf.evaluate(make_state(), objective, data)["loss"] == 0.5


def test_context_model_runs_in_evaluation_mode():
    state, batch = make_state("noisy nnx"), {"inputs": make_data()["inputs"]}
    objective = rf.Objective(square=lambda context: context.model(context.batch["inputs"]) ** 2)
    actual = rf.make_train_step(objective)(state, batch)[1]["loss"]
    assert_allclose(actual, np.mean(state.model(batch["inputs"]) ** 2), rtol=1e-5)


def test_function_terms_need_no_targets():
    objective = rf.Objective(square=lambda context: context.outputs**2)
    x = make_data()["inputs"]
    state, history = rf.fit(make_state(), objective, {"inputs": x}, steps=20)
    assert history["loss/square"][-1] < history["loss/square"][0] / 10
    assert_trees_close(rf.predict(state, objective, x), state.model(x), 1e-4)


def test_context_key_differs_between_terms():
    def draw_uniform(context):
        return jax.random.uniform(context.key)

    objective = rf.Objective(a=draw_uniform, b=draw_uniform)
    metrics = rf.evaluate(make_state(), objective, {"inputs": make_data()["inputs"]})
    assert metrics["loss/a"] != metrics["loss/b"]


@pytest.mark.parametrize("weight", [-1, np.nan, [1, 2]])
def test_term_rejects_invalid_weight(weight):
    with pytest.raises(rf.ConfigError, match="weight"):
        rf.Term("lpre", weight)
