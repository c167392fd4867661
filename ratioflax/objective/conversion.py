"""Converting a `loss` argument, or a stored config, to an `Objective`."""

from collections.abc import Mapping
from typing import Any

from ratioflax.errors import ConfigError
from ratioflax.loss import Loss, LossLike, get_loss
from ratioflax.objective.core import UNNAMED_TERM, Objective
from ratioflax.objective.term import (
    MissingFunction,
    SampledSchedule,
    Term,
    is_context_function,
    parse_weight_config,
)

type ObjectiveLike = Objective | LossLike
"""An `Objective`, or anything that `get_loss` accepts."""


def convert_to_objective(loss: ObjectiveLike | None) -> Objective:
    """Returns a loss as an objective of one unnamed term, and `None` as one without terms."""
    if isinstance(loss, Objective):
        return loss
    if loss is None:
        return Objective.tree_unflatten(((), (), ()), ([], None))
    if isinstance(loss, Term) or is_context_function(loss):
        raise ConfigError("A function or Term needs a name, as in rf.Objective(physics=residual).")
    return Objective(**{UNNAMED_TERM: get_loss(loss)})


def convert_to_complete_objective(loss: ObjectiveLike | None) -> Objective:
    """Calls `convert_to_objective`, and raises `ConfigError` if a restored term lacks code."""
    objective = convert_to_objective(loss)
    for name, term in objective.terms.items():
        if isinstance(term.function, MissingFunction):
            term.function()
        if isinstance(getattr(term.weight, "function", None), SampledSchedule):
            raise ConfigError(
                f"The weight of the restored term {name!r} was a function, of which a checkpoint "
                "stores only samples. To train or evaluate, create the term with its schedule."
            )
    return objective


def convert_to_training_objective(loss: ObjectiveLike) -> Objective:
    """Calls `convert_to_complete_objective`, and raises `ConfigError` for `None`."""
    if not (objective := convert_to_complete_objective(loss)).terms:
        raise ConfigError("Training needs a loss, but got None. A state records only its heads.")
    return objective


def parse_objective_config(config: Mapping[str, Any]) -> Objective | Loss:
    """Inverts `Objective.to_config`, except that each function is a `MissingFunction`."""
    if "objective" not in config:
        return get_loss(config)
    terms = {}
    for name, term in config["objective"].items():
        loss = term["loss"] if "loss" in term else MissingFunction(name, term["function"])
        weight = parse_weight_config(term["weight"])
        terms[name] = Term(loss, weight, output=term.get("output"), target=term.get("target"))
    return Objective(**terms)
