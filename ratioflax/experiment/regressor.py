"""`Regressor`: a run on a table, as a scikit-learn estimator."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import jax
import numpy as np
from etils import epath
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length
from sklearn.utils.validation import check_is_fitted, validate_data

from ratioflax.errors import ConfigError
from ratioflax.experiment.config.base import JsonObject
from ratioflax.experiment.config.terms import DEFAULT_LOSS
from ratioflax.experiment.datasets.tables import MIN_ROW_COUNT
from ratioflax.experiment.model.construction import create_predictor
from ratioflax.experiment.run import Run, get_predictor
from ratioflax.experiment.run_metadata import RunMetadata
from ratioflax.experiment.train import train
from ratioflax.loss import Loss, LossLike, get_loss
from ratioflax_registry.properties import Sign

_TARGET_COLUMN, _WEIGHT_COLUMN = "(target)", "(sample_weight)"


class Regressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """A scikit-learn estimator that trains as `ratioflax train` does on a table.

    `X` is a numeric array, or a pandas, Polars or Arrow table, whose text, dates and missing cells
    need no preprocessing. The estimator can be pickled and cloned, and leaves no files behind.

    Args:
        loss: As in a config. By default `huber_log` with `alpha=1.1`, for positive targets.
        quantiles: The levels for `predict_quantiles`, such as `(0.1, 0.9)`.
        seed: Seeds the split, the model and the shuffling.
        config: Any other sections of a config, such as `{"data": {"exposure": "years"}}`.

    Attributes:
        metrics_: The metrics on held-out rows, computed before the model was refitted on all rows.

    Examples:
        >>> import numpy as np
        >>> X = np.linspace(-1, 1, 100)[:, None]
        >>> config = {
        ...     "model": {"name": "flax.linen:Dense", "features": 1},
        ...     "optimizer": {"learning_rate": 0.1},
        ...     "train": {"steps": 50, "reports": 1},
        ...     "parallel": {"devices": 1},
        ... }
        >>> regressor = rf.Regressor(config=config).fit(X, np.exp(X[:, 0]))
        >>> regressor.predict(X).shape
        (100,)
    """

    def __init__(
        self,
        loss: LossLike | None = None,
        quantiles: Sequence[float] = (),
        seed: int = 0,
        config: Mapping[str, JsonObject] | None = None,
    ) -> None:
        self.loss = loss
        self.quantiles = quantiles
        self.seed = seed
        self.config = config

    def fit(self, X: object, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Trains the model.

        Args:
            X: The features, of shape `[N, features]` with `N` ≥ 10.
            y: The targets, of shape `[N]` or `[N, targets]`.
            sample_weight: The rows' weights, of shape `[N]`. A row of weight 0 is ignored.

        Returns:
            The estimator.

        Raises:
            ValueError: If an argument or the config is invalid.
        """
        if y is None:
            raise ValueError("Regressor requires y to be passed, but the target y is None.")
        table = self._validate_features(X, reset=True)
        targets = check_array(y, ensure_2d=False, dtype=float, input_name="y")
        self._target_shape = targets.shape[1:]
        labels = {
            f"{_TARGET_COLUMN} {index}" if index else _TARGET_COLUMN: column
            for index, column in enumerate(targets.reshape(len(targets), -1).T)
        }
        data: JsonObject = {"target": list(labels)}
        if sample_weight is not None:
            weights = check_array(sample_weight, ensure_2d=False, dtype=float)
            if weights.ndim != 1 or not weights.any():
                raise ValueError("sample_weight must have one value per row, and not be all zero.")
            labels[_WEIGHT_COLUMN], data["weights"] = weights, _WEIGHT_COLUMN
        check_consistent_length(X, *labels.values())

        config: JsonObject = {**(self.config or {}), "quantiles": tuple(self.quantiles)}
        config["data"] = {**config.get("data", {}), **data, "path": _append_columns(table, labels)}
        config["train"] = {**config.get("train", {}), "seed": self.seed}
        if self.loss is not None:
            config["loss"] = _make_loss_section(self.loss)
        with tempfile.TemporaryDirectory() as directory:
            run = train(config | {"output": directory})
            self.metrics_ = run.metrics["test"]
        # A round trip through JSON drops the metadata's reference to the training rows.
        predictor = get_predictor(run)
        metadata = RunMetadata.parse_json(predictor.metadata.format_json(), run.path)
        self._run = Run(run.path, replace(predictor, metadata=metadata))
        return self

    def predict(self, X: object) -> NDArray[np.float64]:
        """Predicts the targets.

        Args:
            X: The features, of shape `[N, features]`.

        Returns:
            The predictions, of shape `[N]` or `[N, targets]`, as `y` was.
        """
        return self._predict_columns(X, ["prediction"])[..., 0]

    def predict_quantiles(self, X: object) -> NDArray[np.float64]:
        """Predicts the targets' quantiles.

        Args:
            X: The features, of shape `[N, features]`.

        Returns:
            The quantiles in ascending order, of shape `[N, levels]` or `[N, targets, levels]`.

        Raises:
            ConfigError: If the estimator was fitted without `quantiles`.
        """
        check_is_fitted(self)
        levels = get_predictor(self._run).metadata.config.quantiles
        if not levels:
            raise ConfigError("Set the levels before fitting: Regressor(quantiles=(0.1, 0.9)).")
        return self._predict_columns(X, [f"q{level}" for level in levels])

    def _predict_columns(self, X: object, names: Sequence[str]) -> NDArray[np.float64]:
        check_is_fitted(self)
        columns = self._run.predict(self._validate_features(X, reset=False))
        targets = get_predictor(self._run).metadata.config.data.target
        suffixes = [f".{target}" for target in targets] if len(targets) > 1 else [""]
        values = [[columns[name + suffix] for suffix in suffixes] for name in names]
        return np.array(values, float).T.reshape(-1, *self._target_shape, len(names))

    def _validate_features(self, X: object, *, reset: bool) -> object:
        """Returns a data frame unchanged, and an array as a mapping of columns `x0`, `x1`, ..."""
        if hasattr(X, "__arrow_c_stream__") and hasattr(X, "columns"):
            validate_data(self, X, reset=reset, skip_check_array=True)
            if hasattr(self, "feature_names_in_"):
                return X
        min_rows = MIN_ROW_COUNT if reset else 1
        options = {"dtype": float, "ensure_all_finite": "allow-nan", "ensure_min_samples": min_rows}
        array = validate_data(self, X, reset=reset, **options)
        names = getattr(self, "feature_names_in_", [f"x{i}" for i in range(array.shape[1])])
        return dict(zip(names, array.T, strict=True))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.target_tags.multi_output = True
        loss = get_loss(DEFAULT_LOSS if self.loss is None else self.loss)
        tags.target_tags.positive_only = loss.at_step(0).curve.domain.target != Sign.ANY
        return tags

    def __getstate__(self) -> JsonObject:
        """Stores the run as its `run.json` and NumPy arrays, since a state contains functions."""
        attributes = dict(super().__getstate__())
        if run := attributes.pop("_run", None):
            arrays = jax.device_get(jax.tree.leaves(run.state))
            attributes["_stored"] = get_predictor(run).metadata.format_json(), arrays
        return attributes

    def __setstate__(self, attributes: JsonObject) -> None:
        stored_run = attributes.pop("_stored", None)
        super().__setstate__(attributes)
        if stored_run:
            metadata_json, arrays = stored_run
            metadata = RunMetadata.parse_json(metadata_json, "The pickled Regressor")
            predictor = create_predictor(metadata, metadata.make_optimizer())
            state = predictor.state
            # The leaves are stored by position, and earlier releases lack these fields.
            for field in ("average_statistics", "average"):
                if len(jax.tree.leaves(state)) > len(arrays):
                    state = state.replace(**{field: None})
            state = jax.tree.unflatten(jax.tree.structure(state), jax.device_put(arrays))
            self._run = Run(epath.Path(), replace(predictor, state=state))


def _make_loss_section(loss: LossLike) -> LossLike:
    """Omits a `Loss`'s default link and scale, so that the run chooses them as for a name."""
    if not isinstance(loss, Loss):
        return loss
    defaults = [("link", "identity"), ("output_scale", 1.0)]
    return {key: value for key, value in loss.to_config().items() if (key, value) not in defaults}


def _append_columns(table: Any, columns: Mapping[str, NDArray[np.float64]]) -> object:
    """Returns a copy of a mapping, or of a pandas, Polars or Arrow table, with more columns."""
    if isinstance(table, Mapping):
        return {**table, **columns}
    if hasattr(table, "append_column"):
        for name, values in columns.items():
            table = table.append_column(name, [values])
        return table
    return table.assign(**columns) if hasattr(table, "assign") else table.with_columns(**columns)
