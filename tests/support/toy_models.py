"""Small models, data and helpers for the training tests.

The stored fixtures contain these models' parameter paths, so the layers' names must not change.
"""

import jax
import numpy as np
import optax
from flax import linen as nn
from flax import nnx

import ratioflax as rf

LOSS = rf.get_loss("huber_log", link="exp")
CPU_DEVICES = jax.devices("cpu")
SGD, ADAM = optax.sgd(0.1), optax.adam(0.01)


class LinenMLP(nn.Module):
    width: int = 16
    outputs: int = 1

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.outputs)(nn.tanh(nn.Dense(self.width)(x)))


class NNXMLP(nnx.Module):
    def __init__(self, inputs=3, outputs=1, *, rngs):
        self.hidden = nnx.Linear(inputs, 16, rngs=rngs)
        self.out = nnx.Linear(16, outputs, rngs=rngs)

    def __call__(self, x):
        return self.out(nnx.tanh(self.hidden(x)))


class NoisyLinen(nn.Module):
    rate: float = 0.2

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(x)
        return nn.Dense(1)(nn.Dropout(self.rate, deterministic=not train)(x))


class NoisyNNX(nnx.Module):
    def __init__(self, rate=0.2, *, rngs):
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
        self.drop = nnx.Dropout(rate, rngs=rngs)
        self.out = nnx.Linear(3, 1, rngs=rngs)

    def __call__(self, x):
        return self.out(self.drop(self.norm(x)))


MODELS = {
    "linen": LinenMLP(),
    "nnx": NNXMLP(rngs=nnx.Rngs(0)),
    "noisy linen": NoisyLinen(),
    "noisy nnx": NoisyNNX(rngs=nnx.Rngs(0)),
}


def make_state(model="linen", optimizer=SGD, **options):
    model = MODELS[model] if isinstance(model, str) else model
    return rf.create_state(model, optimizer, np.zeros((1, 3), "float32"), **options)


def make_data(example_count=64, seed=0):
    """Returns inputs of shape `[example_count, 3]` and positive, log-linear targets."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(example_count, 3)).astype("float32")
    y = np.exp(x @ [0.8, -0.5, 0.2] + 0.05 * rng.normal(size=example_count))
    return {"inputs": x, "targets": y.astype("float32")}


def slice_batch(data, index):
    return {key: value[index] for key, value in data.items()}


def split_into_batches(data, batch_size=16):
    starts = range(0, len(data["targets"]), batch_size)
    return [slice_batch(data, slice(start, start + batch_size)) for start in starts]


def make_cpu_mesh(device_count=8):
    return jax.sharding.Mesh(CPU_DEVICES[:device_count], ("data",))


def train_reference_loop(state, data, epochs):
    """Returns `state` after `make_train_step` on batches of 16, in `fit`'s documented order."""
    train_step = rf.make_train_step(LOSS)
    for epoch in range(epochs):
        permutation = np.random.default_rng([0, epoch]).permutation(len(data["targets"]))
        for batch in split_into_batches(slice_batch(data, permutation)):
            state, _ = train_step(state, batch)
    return state


def fit_noisy_model(data=None, loss=LOSS, state=None, **options):
    """Runs `fit`, by default with BatchNorm, dropout and Adam for 6 epochs of 4 steps."""
    state = make_state("noisy linen", ADAM) if state is None else state
    return rf.fit(state, loss, data or make_data(), **{"batch_size": 16, "epochs": 6} | options)


def fit_with_checkpoints(directory, steps=4, state=None, **options):
    """Returns the state after `fit` with a checkpoint in `directory` every 2 steps."""
    options = {"batch_size": 16, "checkpoint_every": 2, "checkpoint_dir": directory} | options
    return rf.fit(state or make_state(), LOSS, make_data(), steps=steps, **options)[0]


def raise_key_error(*_):
    """Raises `KeyError("oops")`, as a faulty callback, hook or data source might."""
    raise KeyError("oops")


def get_deterministic_leaves(tree):
    """Returns the leaves of `tree` except a history's `rows_per_second`, which is a timing."""
    return [x for path, x in jax.tree.leaves_with_path(tree) if "rows_per_second" not in str(path)]


def assert_trees_close(actual, expected, tolerance=0):
    """Compares leaves with `rtol=tolerance` and `atol=tolerance / 10`. NaN never matches."""
    leaves = get_deterministic_leaves(actual), get_deterministic_leaves(expected)
    for x, y in zip(*leaves, strict=True):
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance / 10, equal_nan=False)


def assert_runs_equal(actual, expected):
    """Compares two results of `fit` exactly. NaN, which marks a missing metric, matches NaN."""
    leaves = get_deterministic_leaves(actual), get_deterministic_leaves(expected)
    jax.tree.map(np.testing.assert_array_equal, *leaves)
