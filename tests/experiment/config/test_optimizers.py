import jax
import jax.numpy as jnp
import optax
import pytest
from numpy.testing import assert_allclose

import ratioflax as rf
from ratioflax.experiment.config import optimizers
from ratioflax.experiment.config.optimizers import OptimizerConfig


def make_optimizer(loss_magnitude=1.0, **section):
    return OptimizerConfig(**section).resolve_defaults(0.015).make_optimizer(200, loss_magnitude)


@pytest.mark.parametrize(
    "name", [*optimizers._SCHEDULED_OPTIMIZERS, *optimizers._UNSCHEDULED_OPTIMIZERS]
)
def test_make_optimizer_builds_every_supported_name(name):
    assert make_optimizer(name=name, **({"key": 0} if name == "noisy_sgd" else {})).init


@pytest.mark.parametrize("name", ["prodigy", "dadapt_adamw", "rprop", "sm3", "dog", "adamw"])
def test_optimizer_converges_with_defaults(name):
    optimizer = make_optimizer(name=name)

    def take_step(carry, _):
        x, state = carry
        updates, state = optimizer.update(2 * (x - 1.5), state, x)
        return (optax.apply_updates(x, updates), state), None

    x = jnp.ones((2, 2))
    (actual, _), _ = jax.lax.scan(take_step, (x, optimizer.init(x)), length=200)
    assert_allclose(actual, 1.5, atol=0.2)


@pytest.mark.parametrize(
    ("name", "message"),
    [("scale_by_adam", "not a complete optimiser"), ("set_to_zero", "not a complete optimiser"),
     ("chain", "not a complete optimiser"), ("dpsgd", "per-example gradients")],
)  # fmt: skip
def test_make_optimizer_rejects_unsupported_name(name, message):
    with pytest.raises(rf.ConfigError, match=message):
        make_optimizer(name=name)


@pytest.mark.parametrize(("gradient", "expected"), [(5e-13, -0.5), (5e-12, -1)])
def test_optimizer_divides_by_loss_magnitude_before_clipping(gradient, expected):
    schedule = {"name": "constant_schedule", "value": 1}
    optimizer = make_optimizer(name="sgd", learning_rate=schedule, loss_magnitude=1e-12)
    x = jnp.zeros(1)
    updates, _ = optimizer.update(x + gradient, optimizer.init(x))
    assert_allclose(updates[0], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("section", "new_steps", "expected"),
    [
        ({}, 200, False),
        ({"name": "prodigy"}, 200, True),
        ({"name": "prodigy"}, 50, False),
        ({"learning_rate": {"name": "constant_schedule", "value": 1}}, 200, True),
        ({"learning_rate": {"name": "cosine_decay_schedule", "init_value": 1, "decay_steps": 100}},
         200, False),
    ],
)  # fmt: skip
def test_can_extend_depends_on_schedule(section, new_steps, expected):
    assert OptimizerConfig(**section).resolve_defaults(0.01).can_extend(100, new_steps) == expected
