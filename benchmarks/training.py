"""The speed of `fit` and `make_train_step` against hand-written training loops and Keras.

Each `make_*_run` returns a function that trains from the same initial parameters. That function
returns a callable that computes the final loss, and the arrays that the timer blocks on.
"""

import itertools
import warnings

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
from flax import nnx

import ratioflax as rf
from benchmarks.timing import measure_interleaved, print_table

EXAMPLE_COUNT, FEATURE_COUNT, EPOCH_COUNT = 61_440, 20, 2
HUBER_DELTA = float(np.log(3))
LOSS, ADAM = rf.get_loss("huber_log", link="exp"), optax.adam(1e-3)


def make_dataset(example_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(example_count, FEATURE_COUNT)).astype("float32")
    noise = rng.normal(0, 0.3, example_count)
    return x, np.exp(np.tanh(x[:, :4]).sum(1) / 2 + noise).astype("float32")


X, Y = make_dataset(EXAMPLE_COUNT)


def make_mlp(width):
    rngs = nnx.Rngs(0)
    shapes = itertools.pairwise([FEATURE_COUNT, width, width, 1])
    layers = [nnx.Linear(*shape, rngs=rngs) for shape in shapes]
    return nnx.Sequential(layers[0], nnx.relu, layers[1], nnx.relu, layers[2])


def compute_mean_loss(model, x, y):
    return optax.huber_loss(model(x)[:, 0], jnp.log(y), delta=HUBER_DELTA).mean()


def make_epoch_indices(batch_size):
    """Returns each epoch's `[steps, batch_size]` indices, shuffled exactly as `fit` shuffles."""
    rngs = [np.random.default_rng([0, epoch]) for epoch in range(EPOCH_COUNT)]
    return [rng.permutation(EXAMPLE_COUNT).reshape(-1, batch_size) for rng in rngs]


def iterate_batches(batch_size):
    for indices in make_epoch_indices(batch_size):
        yield from zip(X[indices], Y[indices], strict=True)


def make_nnx_run(width, batch_size):
    @nnx.jit
    def train_step(model, optimizer, x, y):
        loss, grads = nnx.value_and_grad(compute_mean_loss)(model, x, y)
        optimizer.update(model, grads)
        return loss

    def train_model():
        model = make_mlp(width)
        optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
        for x, y in iterate_batches(batch_size):
            train_step(model, optimizer, x, y)
        return lambda: compute_mean_loss(model, X, Y), nnx.state(model)

    return train_model


def make_jax_run(width, batch_size, use_scan=False):
    """Returns a run that calls `nnx.split` once, and then uses only `jax.jit` or `lax.scan`."""
    graph, initial_params = nnx.split(make_mlp(width))

    def compute_loss(params, x, y):
        return compute_mean_loss(nnx.merge(graph, params), x, y)

    def train_step(carry, batch):
        params, opt_state = carry
        loss, grads = jax.value_and_grad(compute_loss)(params, *batch)
        updates, opt_state = ADAM.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), loss

    jitted_step = jax.jit(train_step)
    scan_epoch = jax.jit(lambda carry, x, y, i: jax.lax.scan(train_step, carry, (x[i], y[i])))
    x, y = jnp.asarray(X), jnp.asarray(Y)

    def train_model():
        carry = initial_params, ADAM.init(initial_params)
        for data in make_epoch_indices(batch_size) if use_scan else iterate_batches(batch_size):
            carry, _ = scan_epoch(carry, x, y, data) if use_scan else jitted_step(carry, data)
        return lambda: compute_loss(carry[0], X, Y), carry

    return train_model


def make_keras_run(width, batch_size, **compile_options):
    hidden_layers = [keras.layers.Dense(width, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((FEATURE_COUNT,)), *hidden_layers, keras.layers.Dense(1)])
    optimizer = keras.optimizers.Adam(1e-3, epsilon=1e-8)
    model.compile(optimizer, keras.losses.Huber(HUBER_DELTA), **compile_options)
    nnx_layers = make_mlp(width).layers[::2]
    weights = [np.asarray(w[...]) for layer in nnx_layers for w in (layer.kernel, layer.bias)]

    def train_model():
        model.set_weights(weights)
        model.fit(X, np.log(Y), batch_size=batch_size, epochs=EPOCH_COUNT, verbose=0)
        return lambda: model.evaluate(X, np.log(Y), batch_size=EXAMPLE_COUNT, verbose=0), None

    return train_model


def make_ratioflax_run(width, batch_size, mode):
    initial_state, train_step = rf.create_state(make_mlp(width), ADAM), rf.make_train_step(LOSS)

    def train_model():
        state = initial_state
        batches = ({"inputs": x, "targets": y} for x, y in iterate_batches(batch_size))
        if mode == "arrays":
            data = {"inputs": X, "targets": Y}
            state, _ = rf.fit(state, LOSS, data, batch_size=batch_size, epochs=EPOCH_COUNT)
        elif mode == "iterator":
            state, _ = rf.fit(state, LOSS, batches)
        else:
            for batch in batches:
                state, _ = train_step(state, batch)
        return lambda: compute_mean_loss(state.model, X, Y), state

    return train_model


def measure_training(width, batch_size, include_slow_baselines):
    """Yields a table row for each method, after checking that their final losses agree."""
    runs = {
        "`fit`": make_ratioflax_run(width, batch_size, "arrays"),
        "`fit`, from an iterator": make_ratioflax_run(width, batch_size, "iterator"),
        "`make_train_step` loop": make_ratioflax_run(width, batch_size, "step"),
        "`lax.scan`": make_jax_run(width, batch_size, use_scan=True),
        "`jax.jit` loop, one `nnx.split`": make_jax_run(width, batch_size),
        "Keras, 100 steps per call": make_keras_run(width, batch_size, steps_per_execution=100),
    }
    if include_slow_baselines:
        runs["`nnx.jit` loop"] = make_nnx_run(width, batch_size)
        runs["Keras"] = make_keras_run(width, batch_size)
    first_times, times = measure_interleaved(runs, round_count=5, seconds_per_round=0.3)
    final_losses = [float(run()[0]()) for run in runs.values()]
    # The tolerance is wide because Keras shuffles the examples differently.
    np.testing.assert_allclose(final_losses, final_losses[0], rtol=0.15)
    step_count = EPOCH_COUNT * EXAMPLE_COUNT // batch_size
    for name, seconds in times.items():
        ratios = seconds / times["`fit`"], seconds / times["`make_train_step` loop"]
        compile_seconds = max(0.0, first_times[name] - seconds)
        yield f"{width}, {batch_size}", name, seconds / step_count * 1e6, *ratios, compile_seconds


def measure_inference(example_count):
    """Returns a table row with the ms of `predict`, `evaluate` and a jitted forward pass."""
    (x, y), model = make_dataset(example_count), make_mlp(64)
    state, (graph, params) = rf.create_state(model, ADAM), nnx.split(model)
    forward = jax.jit(lambda params, x: jnp.exp(nnx.merge(graph, params)(x)))

    def predict_in_batches():
        return np.concatenate([forward(params, x[i : i + 4096]) for i in range(0, len(x), 4096)])

    np.testing.assert_allclose(rf.predict(state, LOSS, x), predict_in_batches(), rtol=1e-4)
    methods = {
        "predict": lambda: rf.predict(state, LOSS, x),
        "evaluate": lambda: rf.evaluate(state, LOSS, {"inputs": x, "targets": y}),
        "forward": predict_in_batches,
    }
    _, times = measure_interleaved(methods, round_count=5)
    return f"{example_count:,}", *(seconds * 1e3 for seconds in times.values())


def main():
    warnings.simplefilter("ignore", rf.TrainingWarning)
    cases = [(64, 32, True), (64, 256, True), (200, 480, False), (512, 2048, False)]
    ratio_header = ["relative to `fit`", "relative to `make_train_step`"]
    print_table(
        f"Training an MLP with two hidden layers: {EPOCH_COUNT} epochs, {EXAMPLE_COUNT:,} examples",
        ["width, batch size", "method", "µs per step", *ratio_header, "compilation, s"],
        (row for case in cases for row in measure_training(*case)),
    )
    print_table(
        "Inference with the MLP 64-64",
        ["examples", "`predict`, ms", "`evaluate`, ms", "jitted forward pass in batches, ms"],
        map(measure_inference, (1_000, 1_000_000)),
    )
