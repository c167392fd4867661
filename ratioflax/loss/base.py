"""The validated fields of a loss, which are all that configs and evaluation depend on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType

import jax

from ratioflax.loss.curve import Curve
from ratioflax.loss.hyperparameters import HyperparameterValue
from ratioflax.loss.links import LinkName
from ratioflax.loss.schedules import is_schedule
from ratioflax_registry.properties import Properties
from ratioflax_registry.sample import Axes


@dataclass(frozen=True, eq=False, repr=False)
class BaseLoss:
    """The fields of `Loss`, which extends this class with the public methods.

    Attributes:
        curve: The formula and its hyperparameters.
        link: The name of the link.
        nonzero_offset: The offset, or `None` if it is 0, which allows more accurate formulas.
        output_scale: The factor on the link, in the targets' unit.
        axes: The axes of one sample, for a per-sample loss. `None` means all but axis 0.
        confirms_default_axes: Whether that default was requested, with `axes="all"`.
    """

    curve: Curve
    link: LinkName = field(metadata={"static": True})
    nonzero_offset: HyperparameterValue | None
    output_scale: HyperparameterValue
    axes: Axes | None = field(default=None, metadata={"static": True})
    confirms_default_axes: bool = field(default=False, metadata={"static": True})

    @property
    def name(self) -> str:
        """The name of the registry entry inside any transforms."""
        return self.curve.base.rule.name

    @property
    def hyperparameters(self) -> Mapping[str, HyperparameterValue]:
        """The hyperparameters of that entry."""
        return MappingProxyType(self.curve.base.hyperparameters)

    @property
    def offset(self) -> HyperparameterValue:
        """The value added to prediction and target, or to a sample's divisor, in their unit."""
        return 0.0 if self.nonzero_offset is None else self.nonzero_offset

    @property
    def properties(self) -> Properties:
        """The mathematical properties of the loss at these hyperparameters."""
        return self.curve.properties

    @property
    def per_sample(self) -> bool:
        """Whether the loss has one value per sample, instead of one per element."""
        return self.curve.per_sample

    @property
    def needs_reference(self) -> bool:
        """Whether the loss divides by a `reference`, as `mase` does."""
        return "reference" in self.curve.divisors

    @property
    def is_scheduled(self) -> bool:
        """Whether any hyperparameter is a schedule."""
        return any(map(is_schedule, jax.tree.leaves(self, is_leaf=is_schedule)))
