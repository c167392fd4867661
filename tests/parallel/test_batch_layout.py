"""Broadcast entries in two processes. broadcast_pair.py is their worker."""

import pickle
import re
import sys
from pathlib import Path

import pytest

from support.processes import run_process_pair
from support.toy_models import assert_trees_close

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def process_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("broadcast_pair")
    command = [sys.executable, Path(__file__).with_name("broadcast_pair.py"), directory]
    run_process_pair(lambda address, rank: [*command, address, rank])
    return [pickle.loads((directory / f"{rank}.pickle").read_bytes()) for rank in (0, 1)]


@pytest.mark.parametrize(
    "case_name",
    [
        *("shared_weights", "local_weights", "example_weights", "one_example_each"),
        *("replicated_arrays", "unequal_iterables", "global_arrays"),
    ],
)
def test_processes_match_reference(process_results, case_name):
    for results in process_results:
        assert not isinstance(results[case_name], str), results[case_name]
        assert_trees_close(*results[case_name], 1e-5)


@pytest.mark.parametrize(
    ("case_name", "message"),
    [
        ("different_array_constants", "'constants'.*differ"),
        ("different_batch_constants", "'constants'.*differ"),
        ("different_columns", "same columns"),
    ],
)
def test_different_entries_are_rejected(process_results, case_name, message):
    for results in process_results:
        assert re.match(f"ConfigError: .*{message}", results[case_name])
