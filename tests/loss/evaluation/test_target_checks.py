"""`Loss.check_targets`, which validates a dataset on the host."""

import tracemalloc

import numpy as np
import pytest

import ratioflax as rf

LOSS = rf.get_loss("squared_log", link="exp", output_scale=2)


def test_check_targets_rejects_long_per_example_hyperparameter():
    with pytest.raises(rf.ShapeError, match="`scale`"):
        rf.get_loss("lpre", offset=np.ones((5000, 1))).check_targets(np.ones(5000))


def test_check_targets_reads_memory_map_in_blocks(tmp_path):
    y = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", "int32", (5_000_000,))
    y[:] = 1
    y[[7, 3_000_000, 4_999_999]] = 0
    mask = np.arange(y.size) != 7
    tracemalloc.start()
    with pytest.raises(rf.DomainError, match=r"2 of 5000000 are not.*index 3000000"):
        LOSS.check_targets(y, where=mask)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < y.nbytes / 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"targets": [1, np.nan]}, "target.*nan, at index 1"),
        ({"targets": [1, 1e300]}, "target.*inf, at index 1"),
        ({"weights": [-1, 1]}, "weight.*index 0"),
        ({"scale": [1, 0]}, "scale.*index 1"),
        ({"where": [1, 0], "weights": [0, 1]}, "all are masked"),
        ({"targets": []}, "no targets"),
    ],
)
def test_check_targets_rejects_invalid_data(arguments, message):
    with pytest.raises(rf.DomainError, match=message):
        LOSS.check_targets(**{"targets": [1, 2]} | arguments)


@pytest.mark.parametrize("weight", [1e38, 1e-37])
def test_check_targets_rejects_weight_sum_outside_float32(weight):
    with pytest.raises(rf.DomainError, match="Divide"):
        LOSS.check_targets(np.ones(8), weights=np.full(8, weight))


def test_totals_are_nan_if_weight_sum_overflows():
    assert np.isnan(LOSS.totals(np.ones(8), 1, weights=np.full(8, 1e38)).mean)


def test_check_targets_does_not_expand_latitude_weights():
    y, weights = np.ones((2000, 50, 40, 1), np.float32), np.ones((1, 50, 1, 1))
    tracemalloc.start()
    LOSS.check_targets(y, weights=weights, where=weights > 0)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < y.nbytes / 8
    weights[0, 7] = -1
    with pytest.raises(rf.DomainError, match=r"2000 of 100000.*index \(0, 7, 0, 0\)"):
        LOSS.check_targets(y, weights=weights)
