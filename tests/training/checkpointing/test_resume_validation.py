"""`fit` rejects a checkpoint of a run with other options, data, model code or optimiser."""

from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn

import ratioflax as rf
from ratioflax.parallel.sharding_strategy import ShardingStrategy
from ratioflax.training.checkpointing import probes
from ratioflax.training.checkpointing.restore import get_latest_step
from support.toy_models import (
    ADAM,
    LOSS,
    LinenMLP,
    NoisyLinen,
    fit_noisy_model,
    make_data,
    make_state,
    slice_batch,
)

pytestmark = pytest.mark.filterwarnings("ignore::ratioflax.TrainingWarning")  # the runs are short
DATA = make_data() | {"where": np.arange(64) % 4 != 0}


@pytest.fixture(scope="module")
def saved_options(tmp_path_factory):
    """The options of a finished run of 24 steps, including its `checkpoint_dir`."""
    directory = tmp_path_factory.mktemp("run")
    options = {"data": DATA, "validation": make_data(), "checkpoint_dir": directory}
    fit_noisy_model(**options)
    return options


def assert_resume_rejected(options, message):
    with pytest.raises(rf.ConfigError, match=message):
        fit_noisy_model(**options)
    assert get_latest_step(options["checkpoint_dir"]) == 24


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changed_option", "message"),
    [
        ({"loss": rf.get_loss(LOSS, alpha=2)}, "loss.alpha was 3.0 and is now 2.0"),
        ({"batch_size": 8}, "batch_size was 16"),
        ({"patience": 3}, r"early stopping \(patience\) was None"),
        ({"data": [DATA]}, "data has changed between arrays and an iterable"),
        ({"validation": make_data(seed=1)}, "validation data differ"),
    ],
    ids=["loss", "batch_size", "patience", "iterable", "validation"],
)
def test_resume_rejects_changed_option(saved_options, changed_option, message):
    assert_resume_rejected(saved_options | changed_option, message)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DATA | {"inputs": -DATA["inputs"]}, "training data differ in inputs"),
        (DATA | {"inputs": DATA["inputs"][:, ::-1]}, "training data differ in inputs"),
        (slice_batch(DATA, np.r_[1, 0, 2:64]), "differ in inputs, targets, where"),
        (DATA | {"where": np.arange(64) % 4 != 1}, "training data differ in where"),
        (DATA | {"weights": np.ones(64)}, "training data differ in weights"),
    ],
    ids=["negated inputs", "reversed features", "swapped examples", "mask", "added weights"],
)
def test_resume_rejects_changed_training_data(saved_options, data, message):
    assert_resume_rejected(saved_options | {"data": data}, message)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("state_options", "message"),
    [
        ({"model": LinenMLP(4)}, "another model"),
        ({"model": "noisy linen", "optimizer": ADAM, "ema": 0.9}, "ema was None"),
        ({"model": NoisyLinen(0.5), "optimizer": ADAM}, "dropout rate"),
        ({"model": "noisy linen", "optimizer": optax.adam(0.011)}, "learning rate.*load_params"),
    ],
    ids=["architecture", "ema", "dropout rate", "learning rate"],
)
def test_resume_rejects_changed_state(saved_options, state_options, message):
    assert_resume_rejected(saved_options | {"state": make_state(**state_options)}, message)


class ActivationMLP(nn.Module):
    activation: object

    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(self.activation(nn.Dense(16)(x)))


def fit_with_penalty(directory, activation=nn.gelu, exponent=2):
    objective = rf.Objective(
        fit=LOSS, penalty=lambda context: abs(context.outputs[:, 0]) ** exponent
    )
    state = make_state(ActivationMLP(activation))
    fit_noisy_model(loss=objective, state=state, checkpoint_dir=directory)


@pytest.fixture(scope="module")
def penalty_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("penalty")
    fit_with_penalty(directory)
    return directory


def test_resume_accepts_redefined_identical_function(penalty_directory):
    fit_with_penalty(penalty_directory)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation": nn.silu}, r"other outputs for the same.*load_params"),
        ({"exponent": 1}, "a function of the objective"),
    ],
    ids=["model", "objective"],
)
def test_resume_rejects_changed_code(penalty_directory, change, message):
    with pytest.raises(rf.ConfigError, match=message):
        fit_with_penalty(penalty_directory, **change)


@pytest.mark.slow
def test_resume_accepts_unchanged_bfloat16_model(tmp_path):
    model = nn.Sequential([nn.Dense(64, dtype="bfloat16"), nn.gelu, nn.Dense(1)])
    options = {"batch_size": 16, "checkpoint_dir": tmp_path}
    rf.fit(make_state(model), LOSS, DATA, epochs=1, **options)
    state, history = rf.fit(make_state(model), LOSS, DATA, epochs=2, **options)
    assert (state.step, history["step"].tolist()) == (8, [4, 8])


def test_resume_rejects_schedule_that_differs_only_near_saved_step(tmp_path):
    def fit_with_decay(decay_step, epochs):
        learning_rate = optax.piecewise_constant_schedule(0.1, {decay_step: 0.1})
        state = make_state(optimizer=optax.sgd(learning_rate))
        fit_noisy_model(state=state, epochs=epochs, checkpoint_dir=tmp_path)

    fit_with_decay(decay_step=40, epochs=12)
    with pytest.raises(rf.ConfigError, match="optimiser takes other steps"):
        fit_with_decay(decay_step=95, epochs=13)


def probe_adamw(decay_steps=5000, max_norm=1.0, weight_decay=1e-4):
    adamw = optax.adamw(optax.cosine_decay_schedule(0.01, decay_steps), weight_decay=weight_decay)
    optimizer = optax.chain(optax.clip_by_global_norm(max_norm), adamw)
    return probes.probe_optimizer(make_state(nn.Dense(1), optimizer))


@pytest.fixture(scope="module")
def saved_probe():
    return probe_adamw()


def test_optimizer_probe_accepts_identical_optimizer(saved_probe):
    assert not probes.describe_optimizer_change(saved_probe, probe_adamw())


@pytest.mark.parametrize(
    "change", [{"decay_steps": 6000}, {"max_norm": 5.0}, {"weight_decay": 2e-4}], ids=str
)
def test_optimizer_probe_detects_changed_hyperparameter(saved_probe, change):
    assert probes.describe_optimizer_change(saved_probe, probe_adamw(**change))


@pytest.mark.parametrize(("dtype", "is_detected"), [("float32", True), ("bfloat16", False)])
def test_accelerator_probe_detects_small_change_only_in_float32(monkeypatch, dtype, is_detected):
    models = [
        nn.Sequential([nn.Dense(4, dtype=dtype), lambda x, gain=gain: gain * x.sum(1)])
        for gain in (1.0, 1.02)
    ]
    states, objective = list(map(make_state, models)), rf.Objective(level="huber")
    device = SimpleNamespace(platform="gpu", device_kind="NVIDIA H100")
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    old, new = (probes.probe_model(x, objective, DATA, ShardingStrategy()) for x in states)
    assert bool(probes.describe_model_change(old, new)) == is_detected
