"""Format 1 of `run.json`: one scalar target, from a table or a batch source."""

from collections.abc import Callable
from typing import Any

POLICY = {
    "architecture": "averaged_mlps",
    "gains": None,
    "equal_batches": False,
    "split_method": "permutation",
    "conformal_levels": False,
    "recorded_defaults": ["train.batch_size", "train.steps", "train.refit", "optimizer", "model"],
    # Format 1 recorded the detected encoding, no split, and the expanded learning rate schedule.
    "ignored_keys": ["data.encoding", "data.split"],
    "compares_schedule": True,
}
"""The `policy` of a run that started in format 1."""


def upgrade_document(document: dict[str, Any], find_last_step: Callable[[], int]) -> dict[str, Any]:
    """Returns a document of format 1 in format 3."""
    config, objective, features = document["config"], document["objective"], document["features"]
    if config["optimizer"]["name"] == "adamw":  # format 1 used Optax's default
        config = config | {"optimizer": {"b2": 0.999, **config["optimizer"]}}
    no_correction = 0.0 if objective["loss"]["link"] == "identity" else 1.0
    corrections = objective["corrections"]
    head = {
        "loss": objective["loss"],
        "shift": objective["shift"],
        "constant": [objective["constant"]],
        "quantiles": objective["quantiles"],
        "corrections": [no_correction, *corrections] if corrections else [],
    }
    return {
        "format": 3,
        "started_in": 1,
        "config": config,
        "fingerprint": document["fingerprint"],
        "steps": config["train"]["steps"],
        "features": features,
        "inputs": _describe_inputs(features["columns"]) if features else None,
        "columnar": True,
        "heads": {"prediction": head},
        "last_step": find_last_step() if document["finished"] else None,
    }


def _describe_inputs(columns: list[dict[str, Any]]) -> dict[str, str]:
    """Returns the dtype and width of the model's inputs, which format 1 didn't record."""
    numeric_width = sum(
        1 + column["scale"]["flags_missing"] + 2 * len(column.get("cycles", ()))
        for column in columns
        if "scale" in column
    )
    categorical_width = sum(column["kind"] == "category" for column in columns)
    return {"numbers": f"float32 {numeric_width}", "categories": f"int32 {categorical_width}"}
