"""Import time, and the time and peak memory of each command's process on a table of 30 columns."""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import pandas as pd

from benchmarks.timing import measure_interleaved, print_table


def measure_process(*arguments, directory=None):
    """Runs Python with `arguments` in `directory`, and returns its seconds and peak GB."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *arguments], cwd=directory, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - start, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def write_table(path, row_count):
    rng = np.random.default_rng(0)
    x, codes = rng.normal(size=(24, row_count)).round(4), rng.integers(20, size=(5, row_count))
    columns = {f"x{index}": column for index, column in enumerate(x)}
    for index, column in enumerate(codes):
        columns[f"c{index}"] = pd.Categorical.from_codes(column, list("abcdefghijklmnopqrst"))
    noise = rng.normal(0, 0.1, row_count)
    columns["y"] = np.exp(5 + np.sin(x[0]) + x[1] / 2 + codes[0] / 20 + noise)
    pd.DataFrame(columns).to_csv(path, index=False)


def measure_commands(row_count):
    """Returns a table row with the seconds and peak GB of `train`, `evaluate` and `predict`."""
    commands = [
        "train data.path=t.csv data.target=y output=run",
        "evaluate run t.csv",
        "predict run t.csv --out p.csv",
    ]
    with tempfile.TemporaryDirectory() as directory:
        call = f"write_table({directory + '/t.csv'!r}, {row_count})"
        measure_process("-c", f"from benchmarks.commands import write_table; {call}")
        results = [
            measure_process("-m", "ratioflax", *command.split(), directory=directory)
            for command in commands
        ]
    return f"{row_count:,}", *(f"{seconds:.1f} s, {peak_gb:.2f} GB" for seconds, peak_gb in results)


def main():
    get_loss_code = "import ratioflax as rf; rf.get_loss('huber_log')"
    commands = {
        "`import jax`": lambda: measure_process("-c", "import jax"),
        "`import ratioflax` and `get_loss`": lambda: measure_process("-c", get_loss_code),
        "`ratioflax list`": lambda: measure_process("-m", "ratioflax", "list"),
    }
    _, times = measure_interleaved(commands)
    rows = [(name, seconds, seconds / times["`import jax`"]) for name, seconds in times.items()]
    print_table("Start-up time", ["command", "s", "relative to `import jax`"], rows)
    header = ["rows", "`train`", "`evaluate`", "`predict`"]
    print_table("Commands", header, map(measure_commands, (1_000, 20_000, 1_000_000)))
