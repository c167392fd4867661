import numpy as np
import pytest

from ratioflax.data.fingerprints import compute_fingerprints, find_changed_arrays


@pytest.fixture(scope="module")
def inputs():
    """Three features of very different magnitudes, with one NaN."""
    x = np.random.default_rng(0).normal(size=(200_000, 3)) * [1e9, 1, 1e-9]
    x[5, 1] = np.nan
    return x


@pytest.fixture(scope="module")
def fingerprints(inputs):
    return compute_fingerprints({"inputs": inputs})


def test_fingerprints_tolerate_rounding(inputs, fingerprints):
    rounded = np.nextafter(np.float32(inputs), np.inf)
    assert not find_changed_arrays(fingerprints, compute_fingerprints({"inputs": rounded}))


def test_fingerprints_detect_rescaling(inputs, fingerprints):
    assert find_changed_arrays(fingerprints, compute_fingerprints({"inputs": 1.001 * inputs}))


def test_fingerprints_detect_single_changed_value(inputs, fingerprints):
    changed = inputs.copy()
    changed[190_000, 2] += 1e-9
    assert find_changed_arrays(fingerprints, compute_fingerprints({"inputs": changed}))
