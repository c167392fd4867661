"""Training, inference and peak memory on four accelerator workloads, against hand-written JAX.

On a CPU the workloads are scaled down. Each peak memory measurement runs in a separate process:
`python -m benchmarks.accelerator {attention,large} {loop,fit,patience}`.
"""

import os
import resource
import subprocess
import sys
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import ratioflax as rf
from benchmarks.timing import compute_geometric_mean, measure_interleaved, print_table

EPOCH_COUNT, HUBER_DELTA = 3, float(np.log(3))
LOSS, ADAMW = rf.get_loss("huber_log", link="exp"), optax.adamw(1e-4)


class Workload(NamedTuple):
    model: nn.Module
    example_shape: tuple[int, ...]
    batch_size: int
    steps_per_epoch: int


def make_model(width, depth, make_layer=nn.Dense, **options):
    layers = [layer for _ in range(depth) for layer in (make_layer(width, **options), nn.relu)]
    return nn.Sequential([*layers, make_layer(1, **options), lambda x: x[..., 0]])


def make_convolution(width):
    return nn.Conv(width, (3, 3))


def is_cpu_backend():
    return jax.default_backend() == "cpu"


def make_workloads():
    if is_cpu_backend():
        return {
            "MLP 64 × 2": Workload(make_model(64, 2), (20,), 256, 500),
            "MLP 256 × 3": Workload(make_model(256, 3), (100,), 512, 30),
            "MLP 1,024 × 4": Workload(make_model(1024, 4), (512,), 128, 4),
            "convolutions": Workload(make_model(16, 2, make_convolution), (32, 32, 4), 16, 10),
        }
    return {
        "MLP 64 × 2": Workload(make_model(64, 2), (20,), 256, 1953),
        "MLP 512 × 3": Workload(make_model(512, 3), (100,), 4096, 495),
        "MLP 4,096 × 4": Workload(make_model(4096, 4, dtype=jnp.bfloat16), (512,), 8192, 61),
        "convolutions": Workload(make_model(32, 2, make_convolution), (128, 128, 4), 32, 100),
    }


def make_dataset(workload):
    shape = workload.batch_size * workload.steps_per_epoch, *workload.example_shape
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    return x, np.exp(np.tanh(x[..., 0]))


def compute_mean_loss(model, params, x, y):
    outputs = model.apply({"params": params}, x).astype(jnp.float32)
    return optax.huber_loss(outputs, jnp.log(y), delta=HUBER_DELTA).mean()


def make_reference_step(model):
    def train_step(carry, batch):
        params, opt_state = carry
        loss, grads = jax.value_and_grad(compute_mean_loss, 1)(model, params, *batch)
        updates, opt_state = ADAMW.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), loss

    return train_step


def measure_training(workload):
    """Returns each method's µs per step. All use the same batches, so their losses must agree."""
    model, _, batch_size, steps_per_epoch = workload
    (x, y), train_step = make_dataset(workload), make_reference_step(model)
    state = rf.create_state(model, ADAMW, x[:1])
    jitted_step = jax.jit(train_step, donate_argnums=0)

    @jax.jit
    def scan_epoch(carry, x, y, indices):
        return jax.lax.scan(lambda carry, i: train_step(carry, (x[i], y[i])), carry, indices)

    def iterate_epoch_indices():
        for epoch in range(EPOCH_COUNT):
            yield np.random.default_rng([0, epoch]).permutation(len(x)).reshape(-1, batch_size)

    def iterate_batches():
        return ((x[i], y[i]) for indices in iterate_epoch_indices() for i in indices)

    def train_with_scan():
        carry, device_data = (state.params, state.opt_state), jax.device_put((x, y))
        for indices in iterate_epoch_indices():
            carry, _ = scan_epoch(carry, *device_data, indices)
        return carry[0]

    def train_with_loop():
        carry = jax.tree.map(jnp.copy, (state.params, state.opt_state))
        for batch in iterate_batches():
            carry, _ = jitted_step(carry, batch)
        return carry[0]

    def fit_arrays():
        data = {"inputs": x, "targets": y}
        return rf.fit(state, LOSS, data, batch_size=batch_size, epochs=EPOCH_COUNT)[0].params

    def fit_iterable():
        batches = ({"inputs": x, "targets": y} for x, y in iterate_batches())
        return rf.fit(state, LOSS, batches)[0].params

    methods = {
        "fit": fit_arrays,
        "iterable": fit_iterable,
        "loop": train_with_loop,
        "scan": train_with_scan,
    }
    _, times = measure_interleaved(methods, round_count=5)
    first_batch = x[:batch_size], y[:batch_size]
    final_losses = [compute_mean_loss(model, train(), *first_batch) for train in methods.values()]
    np.testing.assert_allclose(final_losses, final_losses[0], rtol=0.1)
    step_count = EPOCH_COUNT * steps_per_epoch
    return {name: seconds / step_count * 1e6 for name, seconds in times.items()}


def measure_inference(workload):
    """Returns each method's ms per dataset. The baselines dispatch all batches before blocking."""
    (x, y), model = make_dataset(workload), workload.model
    state = rf.create_state(model, ADAMW, x[:1])
    batch_size = min(65_536, (64 << 20) // x[0].nbytes)
    slices = [slice(start, start + batch_size) for start in range(0, len(x), batch_size)]
    forward = jax.jit(lambda params, x: jnp.exp(model.apply({"params": params}, x)))
    sum_loss = jax.jit(lambda params, x, y: len(x) * compute_mean_loss(model, params, x, y))
    methods = {
        "predict": lambda: rf.predict(state, LOSS, x),
        "forward": lambda: np.concatenate([forward(state.params, x[i]) for i in slices]),
        "evaluate": lambda: rf.evaluate(state, LOSS, {"inputs": x, "targets": y})["loss"],
        "loss": lambda: float(sum(sum_loss(state.params, x[i], y[i]) for i in slices)) / len(x),
    }
    np.testing.assert_allclose(methods["evaluate"](), methods["loss"](), rtol=0.01)
    _, times = measure_interleaved(methods, round_count=5)
    return [seconds * 1e3 for seconds in times.values()]


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(nn.MultiHeadAttention(num_heads=4)(nn.Dense(64)(x)).mean(1))[:, 0]


def measure_peak_memory(model_name, method):
    """Trains for one epoch, and returns the peak MB of the device, or on a CPU of the process."""
    workload, options = Workload(Attention(), (256, 8), 8, 130), {}
    if model_name == "large":
        workload = Workload(make_model(4096 if is_cpu_backend() else 8192, 5), (512,), 32, 4)
    (x, y), model = make_dataset(workload), workload.model
    data = {"inputs": x, "targets": y.reshape(len(y), -1)[:, 0]}
    if method == "loop":
        params = jax.jit(model.init)(jax.random.key(0), x[:1])["params"]
        carry = params, ADAMW.init(params)
        train_step = jax.jit(make_reference_step(model), donate_argnums=0)
        for i in np.arange(len(x)).reshape(-1, workload.batch_size):
            carry, _ = jax.block_until_ready(train_step(carry, (x[i], data["targets"][i])))
    else:
        if model_name == "attention" or method == "patience":
            options = {"validation": data, "patience": 9 if method == "patience" else None}
        state = rf.create_state(model, ADAMW, x[:1])
        rf.fit(state, LOSS, data, batch_size=workload.batch_size, donate=True, **options)
    if is_cpu_backend():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 1e6


def measure_in_subprocess(model_name, method):
    """Returns `measure_peak_memory(model_name, method)`, called in a new process."""
    command = [sys.executable, "-m", "benchmarks.accelerator", model_name, method]
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return float(subprocess.check_output(command, env=environment))


def compare_peak_memory():
    """Yields a table row for each case: its label, the MB of `fit` and a loop, and their ratio."""
    cases = {
        "attention, batch 8, with validation": ("attention", "fit"),
        "large MLP, `donate=True`": ("large", "fit"),
        "the same with `patience`": ("large", "patience"),
    }
    loop_peaks = {name: measure_in_subprocess(name, "loop") for name in ("attention", "large")}
    for label, (model_name, method) in cases.items():
        fit_peak = measure_in_subprocess(model_name, method)
        yield label, fit_peak, loop_peaks[model_name], fit_peak / loop_peaks[model_name]


def main():
    warnings.simplefilter("ignore", rf.TrainingWarning)
    header = ["model", "`fit`, MB", "donating loop, MB", "ratio"]
    print_table("Peak memory", header, compare_peak_memory())
    results = {name: measure_training(workload) for name, workload in make_workloads().items()}
    print_table(
        f"Training for {EPOCH_COUNT} shuffled epochs, in µs per step",
        ["model", "`fit`", "`fit` from an iterable", "donating loop", "scan over on-device data"],
        [(name, *times.values()) for name, times in results.items()],
    )
    speedup = compute_geometric_mean([times["loop"] / times["fit"] for times in results.values()])
    print(f"\nAs a geometric mean, `fit` is {speedup:.2f} times as fast as the loop.")
    print_table(
        "Inference over the same data, in ms",
        ["model", "`predict`", "jitted forward pass", "`evaluate`", "jitted loss"],
        ((name, *measure_inference(workload)) for name, workload in make_workloads().items()),
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", rf.TrainingWarning)
    print(measure_peak_memory(*sys.argv[1:]))
