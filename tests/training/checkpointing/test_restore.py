"""`restore`, and warm starts with `load_params`."""

import brainunit as u
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax.training import train_state

import ratioflax as rf
from support.toy_models import (
    ADAM,
    LOSS,
    SGD,
    LinenMLP,
    NoisyLinen,
    assert_runs_equal,
    assert_trees_close,
    fit_noisy_model,
    fit_with_checkpoints,
    make_data,
    make_state,
)

pytestmark = pytest.mark.filterwarnings("ignore::ratioflax.TrainingWarning")  # the runs are short


def cast_to_bfloat16(params):
    return jax.tree.map(lambda x: x.astype("bfloat16"), params)


@pytest.mark.slow
def test_restore_returns_loss_and_best_state(tmp_path):
    loss = rf.transforms.clip(20)(LOSS).centered(make_data()["targets"])
    validation = make_data(seed=1) | {"targets": make_data(seed=1)["targets"] ** -1}
    options = {"loss": loss, "validation": validation, "patience": 2, "checkpoint_dir": tmp_path}
    best_state, history = fit_noisy_model(state=make_state(), **options)
    assert best_state.step < history["step"][-1]
    restored_state, restored_loss = rf.restore(tmp_path, make_state())
    assert restored_loss == loss
    assert_trees_close(restored_state, best_state)
    assert_runs_equal(fit_noisy_model(state=make_state(), **options), (best_state, history))


def test_restore_supports_flax_state_with_typed_key_and_bfloat16(tmp_path):
    class StateWithKey(train_state.TrainState):
        key: jax.Array

    def make_flax_state(seed):
        params, key = cast_to_bfloat16(make_state().params), jax.random.key(seed)
        return StateWithKey.create(apply_fn=LinenMLP().apply, params=params, tx=SGD, key=key)

    trained = fit_with_checkpoints(tmp_path, 2, make_flax_state(1))
    restored, _ = rf.restore(tmp_path, make_flax_state(2))
    assert restored.key == trained.key
    assert jax.tree.all(jax.tree.map(np.array_equal, restored.params, trained.params))


class TimeConstantModel(nn.Module):
    unit: object

    @nn.compact
    def __call__(self, x):
        tau = self.param("tau", lambda key: jnp.array(10.0) * self.unit)
        return x[:, 0] * tau.mantissa / 10


@pytest.fixture(scope="module")
def millisecond_run(tmp_path_factory):
    """The checkpoint directory and the final state of a model whose parameter is in ms."""
    directory = tmp_path_factory.mktemp("milliseconds")
    return directory, fit_with_checkpoints(directory, 2, make_state(TimeConstantModel(u.ms), ADAM))


def test_restore_converts_parameter_unit_and_resets_optimizer_state(millisecond_run):
    directory, trained = millisecond_run
    template = make_state(TimeConstantModel(u.second), ADAM)
    restored, _ = rf.restore(directory, template)
    assert_trees_close(restored.opt_state, template.opt_state)
    tau = restored.params["tau"]
    assert tau.unit == u.second
    np.testing.assert_allclose(tau.mantissa, trained.params["tau"].mantissa / 1000, rtol=1e-6)


def test_resume_rejects_changed_parameter_unit(millisecond_run):
    directory, _ = millisecond_run
    with pytest.raises(rf.ConfigError, match=r"unit of.*tau.*'ms'"):
        fit_with_checkpoints(directory, 4, make_state(TimeConstantModel(u.second), ADAM))


def test_restore_rejects_incompatible_parameter_unit(millisecond_run):
    directory, _ = millisecond_run
    with pytest.raises(u.UnitMismatchError, match=r"params.tau.*mV.*ms"):
        rf.restore(directory, make_state(TimeConstantModel(u.mV), ADAM))


@pytest.fixture(scope="module")
def pretrained_run(tmp_path_factory):
    """The checkpoint directory and the final state of the default `LinenMLP`."""
    directory = tmp_path_factory.mktemp("pretrained")
    state, _ = rf.fit(make_state(), LOSS, make_data(), batch_size=16, checkpoint_dir=directory)
    return directory, state


@pytest.mark.slow
def test_load_params_loads_ema_and_batch_statistics_into_either_state_class(tmp_path):
    state = make_state("noisy linen", ADAM, ema=0.9)
    trained, _ = rf.fit(state, LOSS, make_data(), batch_size=16, checkpoint_dir=tmp_path)
    loaded = rf.load_params(tmp_path, state)
    assert_trees_close((loaded.params, loaded.average), (trained.average, trained.average))
    assert_trees_close(loaded.variables, trained.average_statistics)
    assert_trees_close(loaded.average_statistics, trained.average_statistics)
    assert_trees_close((loaded.step, loaded.opt_state), (state.step, state.opt_state))

    class StateWithBatchStats(train_state.TrainState):
        batch_stats: dict

    flax_state = StateWithBatchStats.create(
        apply_fn=NoisyLinen().apply, params=state.params, tx=SGD, **state.variables
    )
    loaded = rf.load_params(tmp_path, flax_state)
    assert_trees_close(loaded.params, trained.average)
    assert_trees_close(loaded.batch_stats, trained.average_statistics)


def test_load_params_loads_only_selected_paths(pretrained_run):
    directory, trained = pretrained_run
    state = make_state(LinenMLP(outputs=2), seed=1)
    loaded = rf.load_params(directory, state, only=["Dense_1/*"])
    assert_trees_close(loaded.params, trained.params | {"Dense_0": state.params["Dense_0"]})


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (LinenMLP(outputs=2), {}, r"Dense_0/kernel is float32\[16, 1\] there.*only="),
        ("nnx", {}, "it has no hidden/bias"),
        (
            LinenMLP(outputs=2),
            {"only": ["backbone/*"]},
            r"'backbone/\*' in only matches nothing.*Dense_0",
        ),
    ],
    ids=["different shape", "missing parameter", "unmatched pattern"],
)
def test_load_params_names_mismatch(pretrained_run, model, options, message):
    directory, _ = pretrained_run
    with pytest.raises(rf.ConfigError, match=message):
        rf.load_params(directory, make_state(model, seed=1), **options)


def test_load_params_rejects_empty_directory(tmp_path):
    with pytest.raises(rf.DataError, match="no checkpoint"):
        rf.load_params(tmp_path, make_state(LinenMLP(outputs=2), seed=1))


def test_load_params_casts_to_state_dtype_and_logs_unused_parameters(pretrained_run, caplog):
    directory, trained = pretrained_run
    expected = {"Dense_0": cast_to_bfloat16(trained.params["Dense_0"])}
    state = make_state().replace(params=jax.tree.map(np.negative, expected))
    loaded = rf.load_params(directory, state)
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded.params, expected))
    assert "Dense_1.kernel" in caplog.text


def test_load_params_reinitializes_optimizer_copy_of_parameters(pretrained_run):
    directory, trained = pretrained_run
    state = make_state(optimizer=optax.contrib.schedule_free_sgd(0.1), seed=1)
    loaded = rf.load_params(directory, state)
    assert_trees_close((loaded.opt_state.z, loaded.average), (trained.params, trained.params), 1e-5)
