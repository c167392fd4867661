"""Interleaved timing of several functions, and Markdown output."""

import os
import platform
import time

import jax
import numpy as np


def measure_seconds(function, call_count=1):
    """Returns the mean duration of `function()`, blocking on each call's result."""
    start = time.perf_counter()
    for _ in range(call_count):
        jax.block_until_ready(function())
    return (time.perf_counter() - start) / call_count


def measure_interleaved(functions, round_count=11, seconds_per_round=0.02):
    """Times the values of the dict `functions`, each for about `seconds_per_round` in every round.

    Returns:
        Two dicts with the keys of `functions`: the seconds of the first call, which includes
        compilation, and the median seconds per call over the rounds.
    """
    first_seconds = {name: measure_seconds(function) for name, function in functions.items()}
    call_counts = [int(seconds_per_round / measure_seconds(f)) + 1 for f in functions.values()]
    times = [[*map(measure_seconds, functions.values(), call_counts)] for _ in range(round_count)]
    return first_seconds, dict(zip(functions, np.median(times, 0), strict=True))


def compute_geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def format_cell(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_table(title, header, rows):
    """Prints a Markdown table, flushing each row as soon as `rows` yields it."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{' --- |' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(format_cell, row))} |", flush=True)


def print_speedup_summary(speedups):
    print(f"\nGeometric mean {compute_geometric_mean(speedups):.2f}, minimum {min(speedups):.2f}")


def describe_machine():
    device = jax.devices()[0].device_kind
    versions = f"Python {platform.python_version()}, jax {jax.__version__}"
    return f"{versions}, {device}, {os.cpu_count()} cores"
