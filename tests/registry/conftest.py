import os

import jax
import pytest

CONTRACT_SUITES = ("test_contract.py", "test_sample_contract.py")


def pytest_configure(config):
    config.addinivalue_line("markers", "single_cpu: selected only with TEST_CPU_DEVICE_COUNT=1")


def pytest_collection_modifyitems(config, items):
    """Selects the contract suites' `single_cpu` tests on one CPU device, and otherwise the rest.

    The inputs of the rest are too small for the single-device paths, so they would only repeat.
    """
    is_single_cpu = os.environ.get("TEST_CPU_DEVICE_COUNT") == "1"
    selected, deselected = [], []
    for item in items:
        has_marker = item.get_closest_marker("single_cpu") is not None
        is_deselected = item.path.name in CONTRACT_SUITES and has_marker != is_single_cpu
        (deselected if is_deselected else selected).append(item)
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected


@pytest.fixture(autouse=True)
def _forbid_rank_promotion():
    with jax.numpy_rank_promotion("raise"):
        yield
