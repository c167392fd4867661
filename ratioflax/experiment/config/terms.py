"""A config's `loss`, or one term of its `objective`."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import jax

from ratioflax.data.batches import Batch
from ratioflax.errors import ConfigError, make_unknown_name_error
from ratioflax.experiment.config.base import JsonObject, NamedConfig
from ratioflax.experiment.config.imports import ImportedFunction, import_function, is_import_path
from ratioflax.loss import Loss, get_loss
from ratioflax.loss.functions import is_elementwise_function, wrap_function
from ratioflax.loss.hyperparameters import parse_config_value
from ratioflax.objective.term import Weight
from ratioflax.utils.units import convert_to_unit, is_quantity, parse_unit
from ratioflax_registry.properties import Sign

SINGLE_TERM = "prediction"
"""The name of the only term of a config that has a `loss`."""

DEFAULT_LOSS: JsonObject = {"name": "huber_log", "alpha": 1.1}

AUTO_WEIGHT = "auto"
"""The weight 1 / (the loss of the best constant), which makes a term independent of its unit."""

TERM_KEYS = ("weight", "output", "target")
"""The keys that belong to the term, and not to its loss."""

AUTO = "auto"
"""The `link` or `output_scale` that a run chooses, and hides from the user's functions."""

OUTPUT_KEYS = ("link", "output_scale")


class TermConfig(NamedConfig):
    """A loss or a function term. Undeclared keys are the loss's hyperparameters.

    Attributes:
        name: The loss's name, or a function's import path.
        function: A function's import path.
        link: The loss's link, or `auto`. A function with a link is an element-wise loss.
        output_scale: The loss's output scale, or `auto` to fit it to the targets.
        weight: A number, a named schedule or `auto`.
        output: The key of the model's output. By default, the term's name.
        target: The key of the target. By default, the term's name.
    """

    name: str | None = None
    function: str | None = None
    link: str | None = None
    output_scale: Any = None
    weight: Any = 1.0
    output: str | None = None
    target: str | None = None

    @property
    def import_path(self) -> str | None:
        """The import path of the term's function, if it has one."""
        return self.name if is_import_path(self.name) else self.function

    @property
    def function_path(self) -> str | None:
        """The import path of a function of the context, and `None` for a loss."""
        return self.import_path if self.link is None else None

    @property
    def fits_scale(self) -> bool:
        """Whether the run fits `output_scale`, for a term whose defaults are resolved."""
        return self.output_scale is None or _is_auto(self.output_scale)

    @property
    def is_unspecified(self) -> bool:
        """Whether the term sets no loss or hyperparameter, so that the targets select its loss."""
        return self.to_dict().keys() <= {*TERM_KEYS, *OUTPUT_KEYS}

    @property
    def loss_config(self) -> JsonObject:
        """The argument of `get_loss`, without `auto` values. An element-wise function is imported.

        Without a name, the hyperparameters are `DEFAULT_LOSS`'s.
        """
        values = self._select_explicit_values(OUTPUT_KEYS)
        if self.import_path:
            return {"name": wrap_function(self.import_function())} | values
        values = self._get_arguments() | values | self._select_values(["name"])
        return values if "name" in values else DEFAULT_LOSS | values

    def import_function(self, key: str = "function") -> ImportedFunction:
        """Imports the term's function, with the undeclared keys as its keyword arguments."""
        function = import_function(self.import_path, key)
        arguments = {name: parse_config_value(x) for name, x in self._get_arguments().items()}
        return functools.partial(function, **arguments) if arguments else function

    def mark_elementwise_function(self, link: str) -> Self:
        """Returns the term with the default `link`, if it is a function of two arrays."""
        if self.function_path and is_elementwise_function(self.import_function()):
            return self.with_values({"link": link})
        return self

    def find_target(self, term_name: str, batch: Batch) -> str | None:
        """Returns the term's key among the batch's targets, or `None` if they are one array."""
        if "targets" not in batch:
            raise ConfigError(f"The data have no 'targets', which the loss of {term_name!r} needs.")
        if not isinstance(targets := batch["targets"], Mapping):
            return None
        if (target := self.target or term_name) not in targets:
            raise make_unknown_name_error(f"target for the term {term_name}:", target, targets)
        return target

    def resolve_weight(self, loss_magnitude: float = 1.0) -> Weight:
        """Returns the weight, with `auto` resolved to `1 / loss_magnitude`."""
        weight: Weight = 1 / loss_magnitude if self.weight == AUTO_WEIGHT else self.weight
        return weight

    def resolve_defaults(self, sharing_terms: Sequence[Self], has_call: bool) -> Self:
        """Returns the loss term with every default explicit, as a value or as `auto`.

        Args:
            sharing_terms: All the terms on its output, which must have the same link and scale.
            has_call: Whether the config has a `model.call`, which may feed outputs back.

        Raises:
            ConfigError: If there is a `model.call`, and a positive link is needed but not set.
        """
        output: JsonObject = {} if has_call else dict.fromkeys(OUTPUT_KEYS, AUTO)
        for select in (TermConfig._select_values, TermConfig._select_explicit_values):
            for term in [*reversed(sharing_terms), self]:
                output |= {k: v for k, v in select(term, OUTPUT_KEYS).items() if v is not None}
        if "link" not in output and choose_link(sharing_terms) != "identity":
            name = get_loss(self.loss_config).name
            raise ConfigError(
                f"The loss {name} needs positive predictions. With model.call, a config doesn't "
                "choose a link, since `call` may feed outputs back. Set the loss's link: identity "
                "if the model returns the prediction, exp if it returns its logarithm, or auto "
                "together with output_scale: auto."
            )
        output = {"link": "identity", "output_scale": 1.0} | output
        explicit = self.with_values(output)
        resolved = get_loss(explicit.loss_config).to_config()
        if self.import_path:  # its config would contain only the function's name
            resolved = self.to_dict() | {key: resolved[key] for key in OUTPUT_KEYS}
        resolved |= {key: AUTO for key in OUTPUT_KEYS if _is_auto(output[key])}
        return self.model_validate(resolved | self._select_values(TERM_KEYS))

    def make_loss(self, target_unit: str | None) -> Loss:
        """Returns the loss with its Quantities as numbers in `target_unit`, as a run's data are."""
        loss = get_loss(self.loss_config)
        if not any(map(is_quantity, jax.tree.leaves(loss, is_leaf=is_quantity))):
            return loss
        try:
            unit = parse_unit(target_unit or "")

            def strip_unit(value: object, name: str) -> object:
                return convert_to_unit(value, unit, name) if is_quantity(value) else value

            return replace(
                loss,
                output_scale=strip_unit(loss.output_scale, "output_scale"),
                nonzero_offset=strip_unit(loss.nonzero_offset, "offset"),
                curve=loss.curve.strip_units(unit),
            )
        except Exception as error:  # brainunit's errors have no narrower base class
            raise ConfigError(f"The loss has units, which data.unit must match: {error}") from None

    def _select_values(self, keys: Sequence[str]) -> JsonObject:
        values = self.to_dict()
        return {key: values[key] for key in keys if key in values}

    def _select_explicit_values(self, keys: Sequence[str]) -> JsonObject:
        values = self._select_values(keys).items()
        return {key: value for key, value in values if value is not None and not _is_auto(value)}

    def _get_arguments(self) -> JsonObject:
        return {k: v for k, v in self.to_dict().items() if k not in TermConfig.model_fields}


def choose_link(sharing_terms: Sequence[TermConfig]) -> str:
    """Returns the link that `auto` stands for, for the loss terms on one output."""
    losses = [get_loss(term.loss_config) for term in sharing_terms]
    return "exp" if any(map(_needs_positive_link, losses)) else "identity"


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value == AUTO


def _needs_positive_link(loss: Loss) -> bool:
    is_elementwise_ratio = loss.properties.ratio_based and not loss.per_sample
    return is_elementwise_ratio or loss.at_step(0).curve.domain.prediction != Sign.ANY


def get_hyperparameter_length(loss: Loss) -> int:
    """Returns the length of a list hyperparameter such as `q: [0.1, 0.9]`, or 0 without one."""
    leaves = jax.tree.leaves(loss.curve)
    return max((x.shape[-1] for x in leaves if getattr(x, "ndim", 0)), default=0)
