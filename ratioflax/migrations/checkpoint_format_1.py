"""Checkpoint format 1, which has no checksums, units, probes, iterator states or averages."""

from collections.abc import Mapping, Sized
from typing import Any

import jax
import numpy as np

from ratioflax.utils.checksums import compute_checksum

COMMIT_MARKER = "commit_success.txt"
"""Orbax's file, which marks a checkpoint as complete."""

ORBAX_FILES = (COMMIT_MARKER, "_CHECKPOINT_METADATA")

_OPTION_KEYS = ("loss", "batch_size", "seed", "processes")


def upgrade_metadata(document: dict[str, Any]) -> dict[str, Any]:
    """Returns the metadata with the keys of format 2, and explicit keys for what it lacks."""
    summary, progress = dict(document["settings"]), dict(document["progress"])
    options = {key: summary.pop(key) for key in _OPTION_KEYS if key in summary}
    options["early stopping"] = "val_loss" if summary.pop("early stopping") else None
    total, weight = progress.pop("total"), progress.pop("weight")
    progress["sums"] = {"": [total, weight, total]}  # its one loss is the unnamed term
    return document | {
        "settings": options,
        "progress": progress,
        "unrecorded settings": ["frozen", "ema"],
        "array summary": summary,
        "has checksums": False,
        "has average": False,
    }


def summarize_arrays(arrays: Mapping[str, object], indices: Sized | None) -> dict[str, object]:
    """Returns what format 1 recorded of the training arrays, or of those at `indices`."""
    count = len(jax.tree.leaves(arrays)[0] if indices is None else indices)
    magnitudes = {f"{key} (mean size)": _compute_mean_magnitudes(arrays[key]) for key in arrays}
    checksum = compute_checksum((arrays.get("targets"), indices))
    return {**magnitudes, "rows": count, "targets (digest)": checksum}


def _compute_mean_magnitudes(arrays: object) -> list[float]:
    samples = (x[:: x.size // 100_000 + 1] for x in jax.tree.leaves(arrays))
    return [float(np.nan_to_num(np.abs(x), posinf=0).mean(dtype=float)) for x in samples if x.size]
