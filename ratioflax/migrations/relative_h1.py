"""The defaults of `relative_h1` in run formats 1 to 3, and in checkpoint formats 1 and 2.

It was periodic, and differentiated along every axis of a sample, including a channel axis.
"""

from collections.abc import Mapping
from typing import Any

RECORDED_DEFAULT = "relative_h1"
"""The key in a run's `policy.recorded_defaults` that applies these defaults on resuming."""


def upgrade_run_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a run's config with the defaults explicit in `loss`, `objective` and `metrics`."""
    upgraded = dict(config)
    if "loss" in config:
        upgraded["loss"] = upgrade_loss(config["loss"])
    for key in config.keys() & {"objective", "metrics"}:
        upgraded[key] = {name: upgrade_loss(loss) for name, loss in config[key].items()}
    return upgraded


def upgrade_objective(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the loss or the objective that a checkpoint stored, with the defaults explicit."""
    if "objective" not in config:
        return dict(upgrade_loss(config))
    terms = {
        name: term | {"loss": upgrade_loss(term["loss"])} if "loss" in term else term
        for name, term in config["objective"].items()
    }
    return config | {"objective": terms}


def upgrade_loss(loss: Any) -> Any:
    """Returns a loss's name or config with the defaults explicit. Other losses are unchanged."""
    upgraded = _set_periodic(loss)
    if upgraded is None:
        return loss
    return upgraded | {"axes": "all"} if upgraded.get("axes") is None else upgraded


def _set_periodic(loss: Any) -> dict[str, Any] | None:
    """Returns `loss` with `periodic` explicit, or `None` if it contains no `relative_h1`."""
    config = dict(loss) if isinstance(loss, Mapping) else {"name": loss}
    if config.get("name") == "relative_h1":
        return config | {"periodic": config.get("periodic", True)}
    terms = config.get("terms", ()) if config.get("name") == "combine" else ()
    losses = [_set_periodic(term["loss"]) for term in terms]
    if not any(losses):
        return None
    pairs = zip(terms, losses, strict=True)
    return config | {"terms": [{**term, "loss": new or term["loss"]} for term, new in pairs]}
