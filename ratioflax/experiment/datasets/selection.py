"""The selection of a config's `Dataset` implementation."""

from ratioflax.experiment.config.schema import DataConfig
from ratioflax.experiment.datasets.arrays import ArrayDataset
from ratioflax.experiment.datasets.interface import Dataset
from ratioflax.experiment.datasets.sources import SourceDataset
from ratioflax.experiment.datasets.tables import TableDataset


def get_dataset_class(config: DataConfig) -> type[Dataset]:
    """Returns the implementation for a `data` section. Nothing else tests the kind of data."""
    if config.source:
        return SourceDataset
    return TableDataset if config.target else ArrayDataset
