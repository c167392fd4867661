"""Format 2 of `run.json`, which has the keys of format 3 but implies other algorithms."""

POLICY = {
    "architecture": "stacked_ensemble",
    "gains": {
        "periodic": [0, 0.6, 3],
        "categorical": [1, 1, 1],
        "hidden": [0.5, 1.2, 3],
        "output": [0.6, 1, 2],
        "linear": [0.6, 0.4, 0.3],
        "frequency_std": 0.6,
    },
    "equal_batches": False,
    "split_method": "configured",
    "conformal_levels": False,
    "recorded_defaults": ["train.batch_size", "train.steps", "optimizer", "model"],
    "ignored_keys": [],
    "compares_schedule": False,
}
"""The `policy` of a run that started in format 2."""
