"""A run's state together with its metadata, which maps outputs to predictions and metrics."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, cast, override

import jax
import numpy as np

from ratioflax.data.batches import Batch, count_examples, take_examples
from ratioflax.errors import ShapeError
from ratioflax.experiment.config.base import JsonObject
from ratioflax.experiment.config.imports import TrustedModules, is_trusted
from ratioflax.experiment.datasets.interface import DataAdapter, NamedArrays, Split
from ratioflax.experiment.datasets.selection import get_dataset_class
from ratioflax.experiment.model.fitted_heads import select_labels
from ratioflax.experiment.model.scoring import Scores, TermArrays, score_predictions
from ratioflax.experiment.model.specs import make_model_spec
from ratioflax.experiment.run_metadata import PyTree, RunMetadata, make_example
from ratioflax.loss import Loss
from ratioflax.metrics.regression import QUANTILE_METRIC_NAMES
from ratioflax.objective.core import UNNAMED_TERM, Objective, get_output_heads
from ratioflax.objective.head_kinds import Point
from ratioflax.objective.recorded_heads import RecordedHeads
from ratioflax.parallel.multiprocess import gather_integers
from ratioflax.parallel.sharding_strategy import ShardingStrategy
from ratioflax.training.head_recording import replace_heads
from ratioflax.training.inference.evaluate import evaluate
from ratioflax.training.inference.export import export, export_with_symbolic_batch
from ratioflax.training.inference.predict import predict
from ratioflax.training.state import TrainState
from ratioflax.utils.shapes import append_unit_axes
from ratioflax.utils.units import is_quantity, split_unit


@dataclass(frozen=True, repr=False)
class Predictor:
    """A state, and the metadata that says what its outputs mean.

    It predicts arrays of any shape, as `rf.predict` does, and scores a split one batch at a time.

    Attributes:
        metadata: The contents of `run.json`.
        state: The training state.
        trusted_modules: The modules whose functions may be called, or `None` for all.
    """

    metadata: RunMetadata
    state: TrainState
    trusted_modules: TrustedModules = None

    def __post_init__(self) -> None:
        # These are the run's heads, whatever a checkpoint of an earlier format says.
        heads = get_output_heads(self.metadata.make_objective(trusted_modules=())).heads
        recorded = RecordedHeads(heads, column_names=self.metadata.column_names)
        recorded = recorded.with_scale_from({"scale": self.metadata.scale_spec})
        object.__setattr__(self, "state", replace_heads(self.state, recorded))

    @cached_property
    def objective(self) -> Objective:
        """The objective that is minimised, with its fitted heads."""
        return self.metadata.make_objective(self.trusted_modules)

    @property
    def loss(self) -> Loss | Objective:
        """`objective`, or its only loss if the config has a `loss`."""
        objective = self.objective
        return objective if self.metadata.config.objective else objective.losses[UNNAMED_TERM]

    @property
    def adapter(self) -> DataAdapter:
        """The reader of new data."""
        return get_dataset_class(self.metadata.config.data).adapter_class(self.metadata)

    @property
    def batch_size(self) -> int | None:
        """The batch size for inference, or `None` to choose it by the model's memory."""
        config = self.metadata.config
        return config.train.batch_size if make_model_spec(config.model).limits_batch_size else None

    def predict_terms(self, batch: Batch) -> TermArrays:
        """Returns each loss term's final predictions."""
        return self._select_terms(self._compute_outputs(batch))

    def predict_named_arrays(self, batch: Batch) -> NamedArrays:
        """Returns `prediction` and quantiles such as `q0.1`, with `.KEY` for several outputs."""
        arrays = {}
        for path, leaf in jax.tree.leaves_with_path(self._compute_outputs(batch), is_quantity):
            key = jax.tree_util.keystr(path, simple=True, separator=".")
            arrays[f"prediction.{key}" if key else "prediction"] = np.asarray(split_unit(leaf)[0])
        return arrays

    def check_outputs(self, batch: Batch) -> None:
        """Raises `ShapeError` unless the model's output for each term matches its targets."""
        batch = take_examples(batch, slice(1))
        for name, output in self.predict_terms(batch).items():
            head = self.metadata.heads[name]
            target_shape = select_labels(batch, head.target)["targets"].shape[1:]
            expected = head.get_output_shape(target_shape)
            equivalent = [(*expected, 1), target_shape] if expected in (target_shape, (1,)) else []
            if output.shape[1:] not in (expected, *equivalent):
                term = f" for {name!r}" if self.metadata.config.objective else ""
                raise ShapeError(
                    f"Per example, the model's output{term} has the shape {output.shape[1:]}, but "
                    f"the targets have {target_shape}, so it must have {expected}."
                )

    def calibrate_quantiles(self, *splits: Split) -> Self:
        """Returns the predictor with any quantile columns calibrated on held-out `splits`."""
        return self

    def calibrate_totals(self, training_split: Split) -> Self:
        """Returns the predictor with columns that estimate the mean corrected to the true total.

        Weight decay, early stopping and averaging in log space bias the total by a few percent.
        """
        return self

    def compute_scores(self, split: Split) -> JsonObject:
        """Returns a split's number of `rows`, its metrics, and the baseline's as `constant`."""
        example_count, scores, baseline = self._score_split(split)
        for name, path in self.metadata.config.function_paths.items():
            if not is_trusted(path, self.trusted_modules):
                scores = {k: v for k, v in scores.items() if k not in ("loss", f"loss/{name}")}
        return {"rows": example_count, **scores, "constant": baseline}

    def export_model(self, sample_inputs: PyTree) -> jax.export.Exported:
        """Returns a function of the inputs, and of `scale` if the run has one."""
        scale = make_example(self.metadata.scale_spec)
        return export(self.state, None, sample_inputs, scale=scale)

    def _compute_outputs(self, batch: Batch) -> PyTree:
        """Returns the result of `rf.predict`, without any corrections."""
        inputs, scale = batch["inputs"], batch.get("scale")
        return predict(self.state, None, inputs, scale=scale, batch_size=self.batch_size)

    def _score_split(self, split: Split) -> tuple[int, Scores, Scores]:
        """Returns the number of examples, the model's metrics and the best constant's."""
        scores, example_count = self._evaluate_model(split), split.count_examples()
        constants = ((self._predict_constants(batch), batch) for batch in split.iterate_batches())
        is_multiprocess = ShardingStrategy.from_state(self.state, None).is_multiprocess
        baseline = score_predictions(self.metadata, constants, split if is_multiprocess else None)
        return example_count, scores, baseline

    def _select_terms(self, outputs: PyTree) -> TermArrays:
        """Returns each loss term's array in `outputs`."""
        keys = {name: self.metadata.get_output_key(name) for name in self.metadata.heads}
        is_mapping = isinstance(outputs, Mapping)
        return {name: outputs[key] if is_mapping else outputs for name, key in keys.items()}

    def _iterate_outputs(self, split: Split) -> Iterator[tuple[TermArrays, Batch]]:
        """Yields each batch's outputs and labels. A process that runs out yields empty ones."""
        batch: Batch = {}
        for next_batch in itertools.chain(split.iterate_batches(), itertools.repeat(None)):
            if not gather_integers([next_batch is not None]).any():
                return
            batch = take_examples(batch, slice(0)) if next_batch is None else next_batch
            labels = {key: value for key, value in batch.items() if key not in ("inputs", "extras")}
            yield self._select_terms(self._compute_outputs(batch)), labels

    def _evaluate_model(self, split: Split) -> Scores:
        config, batch_size = self.metadata.config, self.batch_size
        metrics = config.make_metrics(self.trusted_modules)
        options = {"metrics": metrics, "batch_size": batch_size}
        objective = self.metadata.make_objective(self.trusted_modules, omits_untrusted=True)
        return evaluate(self.state, objective, split.data, **options)  # type: ignore[arg-type]

    def _predict_constants(self, batch: Batch) -> TermArrays:
        """Returns the baseline's predictions: each head's best constant, times any `scale`."""
        predictions = {}
        for name, head in self.metadata.heads.items():
            labels = select_labels(batch, head.target)
            targets, scale = labels["targets"], labels.get("scale", np.ones(1, np.float32))
            shape = len(targets), *head.get_output_shape(targets.shape[1:])
            constant = np.full(shape, head.constant, np.float32)
            predictions[name] = constant * append_unit_axes(scale, constant.ndim)
        return predictions


class ColumnPredictor(Predictor):
    """Predicts `[B, column_count]` at a scale of 1, then applies the corrections and `scale`."""

    @override
    def predict_terms(self, batch: Batch) -> TermArrays:
        columns = self._apply_corrections(self._select_terms(self._compute_outputs(batch)), batch)
        return {name: value[:, 0] for name, value in columns.items()}

    @override
    def predict_named_arrays(self, batch: Batch) -> NamedArrays:
        metadata, outputs, arrays = self.metadata, self._compute_outputs(batch), {}
        for name, columns in self._apply_corrections(self._select_terms(outputs), batch).items():
            head = metadata.heads[name]
            suffix = f".{metadata.get_output_key(name)}" if isinstance(outputs, Mapping) else ""
            headers = ["prediction", *(f"q{level}" for level in head.quantiles)]
            for header, column in zip(headers, columns.T, strict=True):
                arrays[header + suffix] = column.reshape(-1, *head.target_shape)
        return arrays

    @override
    def check_outputs(self, batch: Batch) -> None:
        """Does nothing, since `ModelWrapper` checks the columns on every call."""

    @override
    def calibrate_quantiles(self, *splits: Split) -> Self:
        metadata = self.metadata
        if not metadata.config.quantiles:
            return self
        outputs, labels = _concatenate_trees(map(self._collect_outputs, splits))
        independent_count = math.inf  # which leaves the levels unchanged
        if metadata.policy.conformal_levels:
            independent_count = self.adapter.count_groups(splits) or count_examples(labels)
        is_time_split = bool(metadata.config.data.split and metadata.config.data.split.time)
        heads = {
            name: head.calibrate_quantiles(
                outputs[name], select_labels(labels, head.target), independent_count, is_time_split
            )
            for name, head in metadata.heads.items()
        }
        return replace(self, metadata=metadata.replace(heads=heads))

    @override
    def calibrate_totals(self, training_split: Split) -> Self:
        metadata, owners = self.metadata, self.metadata.output_owners
        # An output is corrected only if all the terms that read it estimate the mean.
        losses = {name: metadata.make_prediction_loss(name) for name in owners}
        excluded_owners = {owners[k] for k in owners if not losses[k].properties.estimates_mean}
        heads = {k: v for k, v in metadata.heads.items() if owners[k] not in excluded_owners}
        if not heads:
            return self
        outputs, labels = self._collect_outputs(training_split)
        for name, head in heads.items():
            heads[name] = head.calibrate_total(outputs[name], select_labels(labels, head.target))
        return replace(self, metadata=metadata.replace(heads=metadata.heads | heads))

    @override
    def export_model(self, sample_inputs: PyTree) -> jax.export.Exported:
        if not self.metadata.config.quantiles:
            return super().export_model(sample_inputs)
        uncorrected = export(self._get_column_state(), None, sample_inputs)

        def predict_columns(inputs: PyTree, scale: PyTree = None) -> PyTree:
            outputs = uncorrected.call(inputs)
            columns = self._apply_corrections(self._select_terms(outputs), {"scale": scale})
            return columns if isinstance(outputs, Mapping) else next(iter(columns.values()))

        scale = make_example(self.metadata.scale_spec)
        arguments = [sample_inputs] if scale is None else [sample_inputs, scale]
        return export_with_symbolic_batch(predict_columns, arguments)

    @override
    def _compute_outputs(self, batch: Batch) -> PyTree:
        return predict(self._get_column_state(), None, batch["inputs"])

    def _get_column_state(self) -> TrainState:
        """Returns the state with heads that predict unsorted columns at a scale of 1."""
        heads = get_output_heads(self.objective).heads
        recorded = RecordedHeads(tuple(replace(head, kind=Point()) for head in heads))
        return replace_heads(self.state, recorded)

    @override
    def _score_split(self, split: Split) -> tuple[int, Scores, Scores]:
        metadata = self.metadata
        metric_paths = metadata.config.metric_paths.values()
        has_function_metric = any(is_trusted(path, self.trusted_modules) for path in metric_paths)
        needs_model = metadata.config.function_paths or has_function_metric
        scores = self._evaluate_model(split) if needs_model else {}
        outputs, labels = self._collect_outputs(split)
        columns = self._apply_corrections(outputs, labels)
        scores |= score_predictions(metadata, [(columns, labels)])
        baseline = score_predictions(metadata, [(self._predict_constants(labels), labels)])
        # A constant has no quantiles.
        baseline = {k: v for k, v in baseline.items() if not k.endswith(QUANTILE_METRIC_NAMES)}
        return count_examples(labels), scores, baseline

    def _apply_corrections(self, outputs: TermArrays, batch: Batch) -> TermArrays:
        """Returns each term's final columns, at the batch's `scale`."""
        heads = self.metadata.heads
        scales = {name: select_labels(batch, heads[name].target).get("scale") for name in heads}
        return {name: heads[name].apply_corrections(outputs[name], scales[name]) for name in heads}

    def _collect_outputs(self, split: Split) -> tuple[TermArrays, Batch]:
        """Returns the uncorrected columns and the labels of a whole split, from all processes."""
        return split.concatenate_shards(_concatenate_trees(self._iterate_outputs(split)))


def _concatenate_trees[T](trees: Iterable[T]) -> T:
    return cast(T, jax.tree.map(lambda *arrays: np.concatenate(arrays), *trees))
