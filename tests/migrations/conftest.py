import importlib
import sys
from pathlib import Path

import jax
import numpy as np
import pytest


@pytest.fixture
def user_code(monkeypatch):
    """Imports `user_code.py` under the top-level name that the archives store."""
    monkeypatch.syspath_prepend(Path(__file__).parent)
    yield importlib.import_module("user_code")
    del sys.modules["user_code"]


@pytest.fixture
def assert_matches_stored():
    """Returns an assertion that a pytree contains each array of `expected`, by key path."""

    def assert_arrays_close(tree, expected, *, rtol, atol=0):
        actual = {
            jax.tree_util.keystr(path, simple=True, separator="/"): leaf
            for path, leaf in jax.tree.leaves_with_path(tree)
        }
        assert expected
        for path, expected_array in expected.items():
            np.testing.assert_allclose(
                np.asarray(actual[path], float),
                np.asarray(expected_array, float),
                rtol=rtol,
                atol=atol,
                err_msg=path,
                strict=True,
            )

    return assert_arrays_close
