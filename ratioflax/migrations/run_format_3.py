"""Format 3 of `run.json`, in which the format `started_in` implies what is now `policy`."""

from typing import Any

from ratioflax.migrations import relative_h1, run_format_1, run_format_2

POLICY = {
    "architecture": "stacked_ensemble",
    "gains": {
        "periodic": [0, 0.5, 4],
        "categorical": [0.4, 1, 2.5],
        "hidden": [0.3, 1.2, 3.5],
        "output": [0.4, 1, 2.5],
        "linear": [1, 0.5, 0.3],
        "frequency_std": 2.0,
    },
    "equal_batches": True,
    "split_method": "configured",
    "conformal_levels": True,
    "recorded_defaults": [],
    "ignored_keys": [],
    "compares_schedule": False,
}
"""The `policy` of a run that started in format 3."""

_POLICIES: dict[int, dict[str, Any]] = {1: run_format_1.POLICY, 2: run_format_2.POLICY, 3: POLICY}


def upgrade_document(document: dict[str, Any]) -> dict[str, Any]:
    """Returns a document of format 2 or 3 in format 4."""
    config = relative_h1.upgrade_run_config(document["config"])
    train = config["train"] | {"refit": bool(config["train"].get("refit"))}
    heads = {
        name: head | {"loss": relative_h1.upgrade_loss(head["loss"])}
        for name, head in document["heads"].items()
    }
    upgraded: dict[str, Any] = document | {"config": config | {"train": train}, "heads": heads}
    policy = dict(_POLICIES[upgraded.pop("started_in")])
    if config["model"]["name"] != "default":
        policy |= {"architecture": None, "gains": None, "equal_batches": False}
        policy["recorded_defaults"] = [key for key in policy["recorded_defaults"] if key != "model"]
    policy["recorded_defaults"] = [*policy["recorded_defaults"], relative_h1.RECORDED_DEFAULT]
    return upgraded | {"format": 4, "policy": policy}
