import gc
import json
import os
import shutil
import signal
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from ratioflax_registry import lookup

TESTS_DIRECTORY = Path(__file__).parent
CACHE_DIRECTORY = os.environ.get("TEST_CACHE_DIRECTORY", str(TESTS_DIRECTORY.parent / ".jax_cache"))
MEMORY_MAPS = Path("/proc/self/maps")

# `make test-gpu` sets TEST_PLATFORMS. Multi-device and multi-process tests always use CPU devices.
jax.config.update("jax_platforms", os.environ.get("TEST_PLATFORMS", "cpu"))
jax.config.update("jax_num_cpu_devices", int(os.environ.get("TEST_CPU_DEVICE_COUNT", 8)))
jax.config.update("jax_compilation_cache_dir", CACHE_DIRECTORY)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

# The environment of the subprocesses that tests start.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_COMPILATION_CACHE_DIR"] = CACHE_DIRECTORY
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(TESTS_DIRECTORY)])
)

# Tracing allocates many objects that JAX's caches keep alive, so frequent collections find nothing.
gc.set_threshold(100_000)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    help_text = "disable XLA's machine code optimisation, which halves the compilation time"
    parser.addoption("--quick-compile", action="store_true", help=help_text)


def pytest_configure(config):
    """Sets XLA_FLAGS, which XLA reads when its backend starts, in subprocesses too."""
    if config.getoption("--quick-compile"):
        flags = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip()


@pytest.fixture(autouse=True)
def _isolate_registry(monkeypatch):
    """Discards the entries that a test registers."""
    monkeypatch.setattr(lookup, "_entries", dict(lookup._entries))


@pytest.fixture(autouse=True, scope="module")
def _clear_executables():
    """Frees executables before their memory mappings reach Linux's limit of 65,530."""
    yield
    if MEMORY_MAPS.exists() and MEMORY_MAPS.read_bytes().count(b"\n") > 15_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True, scope="session")
def _enable_keyboard_interrupt():
    """Restores Python's SIGINT handler, since a shell starts background jobs with it ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def extract_fixture(tmp_path, monkeypatch):
    """Returns a function that extracts a migration fixture and returns its `expected.json`."""
    monkeypatch.chdir(tmp_path)

    def extract_archive(name):
        archive_path = Path(__file__).parent / f"migrations/fixtures/{name}.tar.gz"
        shutil.unpack_archive(archive_path, filter="data")
        return json.loads(Path("expected.json").read_text())

    return extract_archive
