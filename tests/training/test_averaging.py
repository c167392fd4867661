"""The average with optimisers that update in only some calls, or only some parameters."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import ratioflax as rf

SGD = optax.sgd(1.0)
LABELS = {"kernel": "first", "bias": "second"}


def make_linear_state(optimizer, ema=None):
    return rf.create_state(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), optimizer, ema=ema)


def accumulate_steps(optimizer, count):
    return optax.MultiSteps(optimizer, count).gradient_transformation()


OPTIMIZERS = {
    "MultiSteps": optax.MultiSteps(SGD, 3),
    "chain": optax.chain(optax.clip(9.0), accumulate_steps(SGD, 3)),
    "nested": accumulate_steps(accumulate_steps(SGD, 2), 2),
    "scheduled": accumulate_steps(SGD, lambda step: step + 1),
    "apply_every": optax.chain(SGD, optax.apply_every(3)),
    "partition": optax.partition({"first": accumulate_steps(SGD, 3), "second": SGD}, LABELS),
    "finite": optax.apply_if_finite(SGD, 9),
    "finite outside": optax.apply_if_finite(accumulate_steps(SGD, 2), 9),
    "finite skip": optax.MultiSteps(SGD, 2, should_skip_update_fn=optax.skip_not_finite),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_ema_moves_once_per_update(name):
    state = make_linear_state(OPTIMIZERS[name], ema=0.8)
    histories = {key: [value.item()] for key, value in state.params.items()}
    for index in range(13):
        gradient = np.nan if "finite" in name and index in (0, 5, 6) else 1.0
        grads = {key: jnp.full_like(value, gradient) for key, value in state.params.items()}
        state = state.apply_gradients(grads=grads)
        for key, history in histories.items():
            if state.params[key].item() != history[-1]:
                history.append(state.params[key].item())
            values = history[1:] or history
            expected = np.average(values, weights=0.8 ** np.arange(len(values))[::-1])
            assert_allclose(state.average[key].item(), expected, rtol=1e-5, atol=1e-6)
    assert all(len(history) > 3 for history in histories.values())


def test_partly_schedule_free_optimizer_evaluates_at_its_average():
    schedule_free = optax.contrib.schedule_free_sgd(0.1)
    state = make_linear_state(optax.partition({"first": schedule_free, "second": SGD}, LABELS))
    reference = make_linear_state(schedule_free)
    for _ in range(3):
        grads = {key: jnp.ones_like(value) for key, value in state.params.items()}
        state, reference = (x.apply_gradients(grads=grads) for x in (state, reference))
    expected = optax.contrib.schedule_free_eval_params(reference.opt_state, reference.params)
    assert_allclose(state.model.kernel[...], expected["kernel"], rtol=1e-6)
    assert_allclose(state.model.bias[...], -3)
