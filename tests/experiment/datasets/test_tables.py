"""Which rows of a table are used, and in which split and batch. Nothing is trained."""

import numpy as np
import pytest

import ratioflax as rf
from ratioflax.experiment.config.schema import load_config
from ratioflax.experiment.datasets.interface import make_equal_batches
from ratioflax.experiment.datasets.tables import TableDataset


def load_dataset(frame, **data):
    config = {"data": {"path": frame, "target": "price", **data}, "train": {"refit": True}}
    return TableDataset.load_splits(load_config(config))


def test_rows_of_weight_zero_do_not_affect_features(houses):
    is_outlier = houses.index % 10 == 0
    frame = houses.assign(area=houses.area.mask(is_outlier, 99999), w=np.where(is_outlier, 0, 1))
    actual = load_dataset(frame, weights="w").refit_dataset
    expected = load_dataset(frame[~is_outlier], weights="w").refit_dataset
    assert actual.example_count == 360
    assert actual.features == expected.features


def test_nonzero_target_with_zero_exposure_is_rejected(houses):
    with pytest.raises(rf.DomainError, match=r"'years', in 1 row\(s\) \(1\), is 0 although"):
        load_dataset(houses.assign(years=np.arange(400)), exposure="years")


def test_group_split_holds_out_groups_and_excludes_their_column(houses):
    dataset = load_dataset(houses.assign(street=houses.index // 8), split={"group": "street"})
    assert dataset.features.required_columns == ("area", "town")
    train, test = (set(split.data["inputs"]["folds"]) for split in (dataset.train, dataset.test))
    assert (len(train & test), len(test)) == (0, 5)


@pytest.mark.parametrize(
    ("row_count", "max_batch_size", "expected"), [(10, 32, 10), (33, 32, 17), (1000, 64, 63)]
)
def test_equal_batches_use_every_row_and_repeat_few(row_count, max_batch_size, expected):
    subset, batch_size = make_equal_batches({"inputs": np.zeros(row_count)}, max_batch_size)
    use_counts = np.bincount(subset.indices)
    assert (batch_size, len(subset) % batch_size) == (expected, 0)
    assert (len(use_counts), use_counts.min()) == (row_count, 1)
    assert np.sum(use_counts - 1) < len(subset) / expected
