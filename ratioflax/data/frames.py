"""Data frames in a batch, whose columns are matched by name. pandas, Polars and Arrow all work."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ratioflax.data.batches import PER_TARGET_KEYS, Batch
from ratioflax.errors import ConfigError

type ColumnNames = tuple[tuple[str, tuple[str, ...]], ...]
"""Each frame's path in a batch, such as `inputs`, `inputs.site` or `targets`, and its columns."""

_LABEL_KEYS = tuple(key for key in PER_TARGET_KEYS if key != "targets")
_MAX_LISTED_NAMES = 10


def align_columns(inputs: object, column_names: ColumnNames | None) -> Any:
    """Returns a model's inputs with each frame's columns in the order of `column_names`.

    Arrays are returned unchanged, and so are frames whose path isn't in `column_names`.

    Raises:
        ConfigError: If a frame has missing, unexpected or duplicate columns.
    """
    return align_batch_columns({"inputs": inputs}, column_names)["inputs"]


def get_batch_column_names(batch: Batch, recorded: ColumnNames | None = None) -> ColumnNames | None:
    """Returns `recorded`, extended by the other frames of a user's batch, or `None` without any.

    A single target column can't be permuted, so it may have any name. Masks, weights and scales
    follow their targets' names, and have no entry.
    """
    if not (frames := _find_frames(batch)):
        return recorded and parse_column_names(recorded)
    names_by_path = dict(recorded or ())
    for path, frame in frames.items():
        key, names = path.partition(".")[0], _list_columns(frame)
        if key not in _LABEL_KEYS and (key != "targets" or len(names) > 1):
            names_by_path.setdefault(path, names)
    return parse_column_names(names_by_path.items())


def parse_column_names(pairs: Iterable[Sequence[Any]] | None) -> ColumnNames | None:
    """Returns `ColumnNames` from the nested lists that JSON converts them to."""
    return tuple((path, tuple(names)) for path, names in pairs or ()) or None


def align_batch_columns(batch: Batch, column_names: ColumnNames | None) -> Batch:
    """Applies `align_columns` to all frames of a user's batch.

    A frame in `where`, `weights`, `scale` or `reference` that has the targets' column names is
    ordered as the targets are.
    """
    if not column_names or not (frames := _find_frames(batch)):
        return batch
    names_by_path = {path: tuple(names) for path, names in column_names}

    def align_leaf(key_path: tuple[object, ...], leaf: Any) -> object:
        path = _format_path(key_path)
        key, _, target = path.partition(".")
        if key not in _LABEL_KEYS:
            names = names_by_path.get(path) if path in frames else None
            return leaf if names is None else _select_columns(leaf, names, path)
        for target_path, names in names_by_path.items():
            target_key, _, name = target_path.partition(".")
            if target_key != "targets" or (name and target and name != target):
                continue
            if path in frames and set(_list_columns(leaf)) == set(names):
                return _select_columns(leaf, names, path)
            is_reordered = target_path in frames and _list_columns(frames[target_path]) != names
            if is_reordered and np.shape(leaf)[1:2] == (len(names),):
                raise ConfigError(
                    f"The columns of `{target_path}` must be reordered to {_format_names(names)}, "
                    f"but `{path}` doesn't have those column names, so its order is unknown. Pass "
                    "it as a data frame with those names, or reorder both."
                )
        return leaf

    return dict(jax.tree.map_with_path(align_leaf, dict(batch), is_leaf=_is_list_of_values))


def _find_frames(batch: Batch) -> dict[str, object]:
    if type(batch) is not dict and not isinstance(batch, Mapping):
        return {}  # `normalize_batch` rejects it
    if {*map(type, batch.values())} == {np.ndarray}:
        return {}  # fast path, since this runs for every batch
    leaves = jax.tree.leaves_with_path(dict(batch), _is_list_of_values)
    return {_format_path(path): leaf for path, leaf in leaves if _is_frame(leaf)}


def _is_list_of_values(node: object) -> bool:
    """Returns whether `node` is a nested list of numbers, judging by its first element."""
    if not isinstance(node, list) or not node:
        return False
    return np.isscalar(node[0]) or _is_list_of_values(node[0])


def _is_frame(value: object) -> bool:
    return hasattr(value, "columns") and getattr(value, "ndim", 2) == 2


def _format_path(key_path: tuple[object, ...]) -> str:
    return jax.tree_util.keystr(key_path, simple=True, separator=".")


def _get_labels(frame: Any) -> list[object]:
    is_arrow = hasattr(type(frame), "column_names")  # whose `columns` are the arrays
    return list(frame.column_names if is_arrow else frame.columns)


def _list_columns(frame: object) -> tuple[str, ...]:
    return tuple(map(str, _get_labels(frame)))


def _select_columns(frame: Any, expected: tuple[str, ...], path: str) -> object:
    actual = _list_columns(frame)
    counts, expected_set = collections.Counter(actual), set(expected)
    if duplicates := [name for name, count in counts.items() if count > 1]:
        raise ConfigError(
            f"The data frame `{path}` has the duplicate columns {_format_names(duplicates)}, but "
            "columns are matched by name. Rename them, or pass an array to match by position."
        )
    if actual == expected:
        return frame
    differences = {
        "missing": [name for name in expected if name not in counts],
        "unexpected": [name for name in actual if name not in expected_set],
    }
    if details := [f"{k} columns {_format_names(v)}" for k, v in differences.items() if v]:
        raise ConfigError(
            f"The data frame `{path}` differs from the one in training: it has "
            f"{' and '.join(details)}. Select the columns {_format_names(expected)}, in any order."
        )
    labels = dict(zip(actual, _get_labels(frame), strict=True))
    ordered = [labels[name] for name in expected]
    return frame.select(ordered) if hasattr(type(frame), "select") else frame[ordered]


def _format_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{list(names[:_MAX_LISTED_NAMES])}" + f" and {omitted_count} more" * (omitted_count > 0)
