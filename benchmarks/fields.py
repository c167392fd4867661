"""Runs from configs: the Darcy operator, its step time against neuraloperator's, and M4 hourly.

python -m benchmarks.fields darcy DIRECTORY          # darcy_train_16.npz, darcy_test_{16,32}.npz
python -m benchmarks.fields step DIRECTORY [PYTHON]  # an interpreter that has neuraloperator
python -m benchmarks.fields m4 FILE                  # the arrays `history` and `future`
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import optax

import ratioflax as rf
from benchmarks.timing import print_table

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
sys.path += [str(EXAMPLES_DIRECTORY / "darcy"), str(EXAMPLES_DIRECTORY / "forecast")]

NEURALOPERATOR_SCRIPT = """
import sys, time, numpy as np, torch
from neuralop import H1Loss
from neuralop.models import FNO
data = np.load(sys.argv[1])
x, y = (torch.tensor(data[key]).permute(0, 3, 1, 2).float() for key in ("inputs", "targets"))
model = FNO(n_modes=(8, 8), in_channels=1, out_channels=1, hidden_channels=24)
optimizer, loss, times = torch.optim.AdamW(model.parameters(), 1e-2), H1Loss(d=2), []
for epoch in range(6):
    start = time.perf_counter()
    for indices in torch.randperm(len(x))[:960].reshape(15, 64):
        optimizer.zero_grad()
        loss(model(x[indices]), y[indices]).backward()
        optimizer.step()
    times.append((time.perf_counter() - start) / 15)
print(np.median(times[1:]))
"""

TIMESTAMPS = []  # (seconds, step) for each log record; global, since a config names hooks by path


def train_operator(directory, output_directory, *overrides):
    paths = f"data.path={directory}/darcy_train_16.npz", f"data.test={directory}/darcy_test_16.npz"
    config_path = EXAMPLES_DIRECTORY / "darcy/config.yaml"
    return rf.train(config_path, *paths, f"output={output_directory}", *overrides)


def measure_darcy_error(directory):
    errors = {}
    for seed in range(3):
        with tempfile.TemporaryDirectory() as output_directory:
            run = train_operator(directory, output_directory, f"train.seed={seed}")
            fine_metrics = run.evaluate(f"{directory}/darcy_test_32.npz")
            errors[seed] = run.metrics["test"]["relative_l2"], fine_metrics["relative_l2"]
    errors["mean"] = np.mean(list(errors.values()), axis=0)
    rows = [(seed, *(f"{error:.4f}" for error in pair)) for seed, pair in errors.items()]
    print_table("Darcy flow: relative L2", ["seed", "16 × 16", "32 × 32"], rows)


def append_time(state, record):
    TIMESTAMPS.append((time.perf_counter(), record["step"]))


def pop_step_time():
    """Returns the median seconds per step, validation included, and clears `TIMESTAMPS`."""
    seconds, step_counts = np.diff(TIMESTAMPS, axis=0).T
    TIMESTAMPS.clear()
    return float(np.median(seconds / step_counts))


def measure_step_time(directory, python=None):
    from fno import FNO

    data_path = f"{directory}/darcy_train_16.npz"
    data = dict(np.load(data_path))
    train, validation = ({key: x[i] for key, x in data.items()} for i in np.s_[:950, 950:])
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.01))
    state = rf.create_state(FNO(), optimizer, data["inputs"][:1])
    options = {"batch_size": 64, "epochs": 15, "validation": validation, "hooks": [append_time]}
    config_times, fit_times = [], []
    for _ in range(5):  # interleaved, since the machine's speed varies
        with tempfile.TemporaryDirectory() as output_directory:
            train_operator(directory, output_directory, f"train.hooks={__name__}:append_time")
        config_times.append(pop_step_time())
        rf.fit(state, "relative_l2", train, metrics={"relative_h1": "relative_h1"}, **options)
        fit_times.append(pop_step_time())
    config_time = np.median(config_times)
    times = {"run from the config": config_time, "`fit`, called directly": np.median(fit_times)}
    if python:
        output = subprocess.check_output([python, "-c", NEURALOPERATOR_SCRIPT, data_path])
        times["neuraloperator's FNO"] = float(output.split()[-1])
    rows = [(name, 1000 * seconds, config_time / seconds) for name, seconds in times.items()]
    print_table("Training step of the operator", ["method", "ms", "config's time / this"], rows)


def measure_m4_error(path):
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as output_directory:
        overrides = f"data.arguments.path={path}", f"output={output_directory}"
        metrics = rf.train(EXAMPLES_DIRECTORY / "forecast/config.yaml", *overrides).metrics["test"]
    row = f"{100 * metrics['smape']:.3f}", f"{metrics['mase']:.3f}", time.perf_counter() - start
    print_table("M4, hourly", ["sMAPE", "MASE", "s"], [row])


if __name__ == "__main__":
    commands = {"darcy": measure_darcy_error, "step": measure_step_time, "m4": measure_m4_error}
    commands[sys.argv[1]](*sys.argv[2:])
