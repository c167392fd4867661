"""What a kind of data implements: a `Dataset` of `Split`s, and a `DataAdapter` for new data."""

import importlib.util
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ratioflax.data.batches import Batch, Indices, count_examples, expand_masks, get_example_bytes
from ratioflax.data.frames import ColumnNames
from ratioflax.data.sources.arrays import ArraySubset, DataLike, convert_to_subset
from ratioflax.data.sources.iterables import copy_batches
from ratioflax.errors import DataError
from ratioflax.experiment.config.base import JsonObject
from ratioflax.experiment.config.schema import Config, DataConfig
from ratioflax.experiment.config.terms import DEFAULT_LOSS
from ratioflax.experiment.run_metadata import PyTree, RunMetadata, Standardization
from ratioflax.parallel import multiprocess
from ratioflax.tabular.features.encoder import Features
from ratioflax.utils.pytrees import flatten_tree
from ratioflax.utils.shapes import Shape

NamedArrays = dict[str, NDArray[Any]]

SPLIT_NAMES = ("train", "validation", "test")

CHUNK_BYTES = 2 << 20
"""About how much of a set of arrays is read into memory at a time."""


@dataclass(frozen=True)
class Split:
    """Some examples of a dataset.

    Attributes:
        data: The examples, as `fit` and `evaluate` take them. They are arrays that every process
            has in full, or a repeatable iterable of batches, of which each process has a shard.
        is_chunked: Whether a batch of arrays is `CHUNK_BYTES` by default, and not the whole split.
    """

    data: DataLike
    is_chunked: bool = True

    @property
    def is_sharded(self) -> bool:
        """Whether `data` is an iterable of batches, and not arrays."""
        return not isinstance(self.data, Mapping | ArraySubset)

    def iterate_batches(self, batch_size: int | None = None) -> Iterator[Batch]:
        """Yields this process's examples in order. An iterable ignores `batch_size`.

        Every array has a value for each example, so that the batches can be concatenated. So they
        have no `constants`, which only `fit` and `evaluate` need.
        """
        if isinstance(self.data, Mapping | ArraySubset):
            subset = convert_to_subset(self.data)
            chunk_size = CHUNK_BYTES // get_example_bytes(subset.arrays)
            size = batch_size or max(1, chunk_size if self.is_chunked else len(subset))
            batches = (
                subset.read_examples(slice(i, i + size)) for i in range(0, len(subset), size)
            )
        else:
            batches = copy_batches(self.data)
        return (expand_masks(batch, count_examples(batch)) for batch in batches)

    def count_examples(self) -> int:
        """Returns the number of examples, over all processes."""
        if isinstance(self.data, Mapping | ArraySubset):
            return len(convert_to_subset(self.data))
        local_count = sum(map(count_examples, self.iterate_batches()))
        return int(multiprocess.gather_integers([local_count]).sum())

    def concatenate_shards[T](self, arrays: T) -> T:
        """Returns a pytree of per-example arrays for the whole split, from this process's."""
        return multiprocess.concatenate_across_processes(arrays) if self.is_sharded else arrays

    def gather_shards(self, totals: PyTree) -> list[PyTree]:
        """Returns each process's pytree of totals, or only this one's if it has the whole split."""
        if not self.is_sharded:
            return [totals]
        leaves, structure = flatten_tree(totals)
        gathered = multiprocess.exchange_values([leaf.tolist() for leaf in leaves])
        return [structure.unflatten(map(np.asarray, values)) for values in gathered]


def split_randomly(indices: Indices, fractions: list[float], seed: int) -> list[Indices]:
    """Permutes `indices`, and returns the training indices and those for each fraction."""
    sizes = [max(1, round(fraction * len(indices))) for fraction in fractions]
    if sum(sizes) >= len(indices):
        raise DataError(f"{len(indices)} examples are too few for {len(sizes) + 1} splits.")
    ends = len(indices) - sum(sizes) + np.cumsum([0, *sizes])
    return np.split(np.random.default_rng(seed).permutation(indices), ends[:-1])


@dataclass(frozen=True)
class InputChunk:
    """Consecutive examples to predict.

    Attributes:
        batch: Their `inputs`, and any `scale`.
        start: The index of the first, for error messages.
        copied_columns: The columns that precede the predictions in the result.
        flag_columns: The columns that follow them.
    """

    batch: Batch
    start: int = 0
    copied_columns: NamedArrays = field(default_factory=dict)
    flag_columns: NamedArrays = field(default_factory=dict)


@dataclass(frozen=True)
class DataAdapter(ABC):
    """Converts between one kind of data and a run's model. It needs none of the training data.

    Attributes:
        metadata: The run, with whatever was fitted to its training data.
        has_matrix_outputs: Whether a custom model may return all heads as one matrix's columns.
        is_exportable: Whether the model's inputs can be prepared without ratioflax.
    """

    metadata: RunMetadata

    has_matrix_outputs = False
    is_exportable = True

    @abstractmethod
    def read_inputs(
        self, data: object, options: JsonObject, keep: Sequence[str], scale: PyTree, batch_size: int
    ) -> Iterator[InputChunk]:
        """Yields the inputs in the arguments of `Run.predict`, in whole batches of `batch_size`."""

    @abstractmethod
    def read_split(self, data: object, options: JsonObject) -> tuple[Split, Batch]:
        """Returns the examples in the arguments of `Run.evaluate`, and one batch of them."""

    @abstractmethod
    def write_predictions(self, path: Path, chunks: Iterable[NamedArrays]) -> dict[str, Shape]:
        """Writes the results of `Run.predict_in_parts` to a file, and returns their shapes."""

    def make_default_inputs(self, inputs: PyTree) -> PyTree:
        """Returns a batch's inputs as the default model takes them."""
        return inputs

    def make_custom_inputs(self, inputs: PyTree) -> PyTree:
        """Returns a batch's inputs as a custom model takes them."""
        return inputs

    def get_feature_arguments(self) -> JsonObject:
        """Returns the default model's constructor arguments that describe its inputs."""
        return {"category_counts": ()}

    def count_groups(self, holdouts: Sequence[Split]) -> int | None:
        """Returns the number of independent groups, or `None` if all examples are independent."""
        return None


@dataclass(frozen=True)
class Dataset(ABC):
    """A run's three splits, and the decisions that depend on the kind of data.

    Attributes:
        config: The `data` section, completed with what was detected in the data.
        train: The examples to train on.
        validation: The examples for early stopping and calibration.
        test: The examples for the report.
        sample: This process's training examples, or some of them, to fit scales to.
        checked_batches: The batches whose targets must be in the loss's domain. They cover all the
            data, unless those are streamed.
        example_count: The number of training examples. For streamed data, those in `sample`.
        fingerprint: A checksum by which resuming recognises the data.
        features: The encoding of a table's columns.
        refit_dataset: For a refit, the same data with the held-out examples added to `train`.
        column_names: The columns of any data frames in a source's batches.
        adapter_class: The `DataAdapter` of a run on this kind of data.
        default_loss_label: What a run's default directory calls a loss that has no name.
        supports_refit: Whether `train.refit` may be set.
        is_batched: Whether the data come in batches, so that `train.batch_size` has no effect.
        calibrates_totals: Whether predictions of the mean are corrected to the training total.
        supports_equal_batches: Whether `sample` is all of `train`, for `make_equal_batches`.
        supports_list_hyperparameters: Whether a loss may have a list, such as `q: [0.1, 0.9]`.
    """

    config: DataConfig
    train: Split
    validation: Split
    test: Split
    sample: Batch
    checked_batches: tuple[Batch, ...]
    example_count: int
    fingerprint: str | None = None
    features: Features | None = None
    refit_dataset: "Dataset | None" = None
    column_names: ColumnNames | None = None

    adapter_class: ClassVar[type[DataAdapter]]
    default_loss_label = "default"
    supports_refit = supports_equal_batches = calibrates_totals = is_batched = False
    supports_list_hyperparameters = True

    @classmethod
    @abstractmethod
    def load_splits(
        cls, config: Config, stored: RunMetadata | None = None, parent: RunMetadata | None = None
    ) -> "Dataset":
        """Reads and splits a config's data.

        Args:
            config: The config.
            stored: The run that is being resumed, whose encoding and split method are kept.
            parent: The run in `train.init_from`, whose encoding is reused.
        """

    def choose_default_loss(self, target: str | None) -> JsonObject:
        """Returns the loss for a term on `target` that names none."""
        return DEFAULT_LOSS

    @abstractmethod
    def check_targets(self, config: Config) -> None:
        """Raises `DomainError` if `checked_batches` are outside the domain of a config's losses."""

    def prefers_columns(self, config: Config) -> bool:
        """Returns whether scalar targets make the run columnar, whatever its model."""
        return False

    def compute_standardization(self) -> Standardization | None:
        """Returns the statistics by which the default model's inputs are standardised, if any."""
        return None

    @property
    def init_inputs(self) -> PyTree:
        """The inputs to initialise a model with, or `None` to use the run's `input_spec`.

        Encoded inputs in `sample` don't suit a refit, which has other `features`.
        """
        return None if self.features else self.sample["inputs"]

    def count_fitted_examples(self) -> int:
        """Returns the saved model's `example_count`, which is the largest over all processes."""
        return int(multiprocess.gather_integers([(self.refit_dataset or self).example_count]).max())

    def get_prediction_shape(self, target_shape: Shape) -> Shape:
        """Returns the shape of one example's prediction in a columnar run."""
        return target_shape

    def count_batches(self, batch_size: int) -> int:
        """Returns the number of steps in an epoch."""
        return math.ceil(self.example_count / batch_size)


def make_equal_batches(arrays: Batch, max_batch_size: int) -> tuple[ArraySubset, int]:
    """Returns the examples, and a batch size of at most `max_batch_size` that divides their number.

    A short last batch would make a noisy step, and need its own compilation. To fill the batches,
    fewer examples than there are batches are used twice.
    """
    example_count = count_examples(arrays)
    batch_count = math.ceil(example_count / max_batch_size)
    batch_size = math.ceil(example_count / batch_count)
    return ArraySubset(arrays, np.arange(batch_count * batch_size) % example_count), batch_size


def resolve_data_path(path: str | os.PathLike[str]) -> Path:
    """Returns the local path for `path`, which may be `package://NAME/FILE`. Imports nothing."""
    path = os.fspath(path)
    if not path.startswith("package://"):
        return Path(path).expanduser()
    package, _, relative_path = path.removeprefix("package://").partition("/")
    spec = importlib.util.find_spec(package) if package.isidentifier() else None
    if spec is None or spec.origin is None:
        raise DataError(f"{path} is in the package {package}, which is not installed.")
    return Path(spec.origin).parent / relative_path
