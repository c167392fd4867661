"""`Curve`, the formula ℓ(r) of a loss: a tree of registry entries and transforms."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ratioflax.errors import ConfigError, make_unknown_name_error
from ratioflax.loss.hyperparameters import (
    HyperparameterValue,
    get_concrete_value,
    round_to_compute_dtype,
    validate_hyperparameter,
)
from ratioflax.utils.units import Unit, convert_to_unit, make_unit_mismatch_error
from ratioflax_registry.elementwise_check import require_elementwise
from ratioflax_registry.entry import Divisor, Entry, Rule
from ratioflax_registry.hyperparameters import Hyperparameter, resolve_declaration
from ratioflax_registry.lookup import SHARED_OPTIONS
from ratioflax_registry.properties import Domain, Properties
from ratioflax_registry.ratio import Ratio
from ratioflax_registry.sample import Mean
from ratioflax_registry.transforms import COMBINE, on_log_ratio


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Curve:
    """A node of a loss's formula, created by `make_curve`.

    Attributes:
        rule: The registry entry, transform or sum.
        values: The numeric hyperparameters, which may be traced. One that has a value for each
            axis is a tuple of scalars, so that it isn't broadcast to the predictions.
        children: The nodes that a transform wraps or a sum adds.
        flags: The boolean hyperparameters, which are static.
    """

    rule: Rule = field(metadata={"static": True})
    values: dict[str, HyperparameterValue]
    children: tuple["Curve", ...] = ()
    flags: tuple[tuple[str, bool | tuple[bool, ...]], ...] = field(
        default=(), metadata={"static": True}
    )

    def __call__(self, r: Ratio, mean: Mean | None = None) -> Array:
        """Returns the loss of each element or, with a `mean`, of each sample."""
        if self.children or mean is None:
            children = [functools.partial(child, mean=mean) for child in self.children]
            return self.rule.function(r, *children, **self.hyperparameters)
        return self.rule.function(r, mean, **self.hyperparameters)

    @property
    def hyperparameters(self) -> dict[str, HyperparameterValue]:
        """`values` and `flags`, in the order that the rule declares."""
        merged = self.values | dict(self.flags)
        return {key: merged[key] for key in self.rule.hyperparameters}

    @property
    def concrete_hyperparameters(self) -> dict[str, HyperparameterValue]:
        """`hyperparameters` without units, and with NaN for each traced or scheduled one."""
        return {key: get_concrete_value(value) for key, value in self.hyperparameters.items()}

    @property
    def entries(self) -> list[Entry]:
        """The registry entries in the tree."""
        if isinstance(self.rule, Entry):
            return [self.rule]
        return [entry for child in self.children for entry in child.entries]

    @property
    def per_sample(self) -> bool:
        """Whether the loss has one value per sample."""
        return self.entries[0].per_sample

    @property
    def divisors(self) -> set[Divisor]:
        """The divisors of the per-sample entries."""
        return {entry.divisor for entry in self.entries if entry.divisor}

    @property
    def has_per_axis_values(self) -> bool:
        """Whether any hyperparameter in the tree has a value for each axis of a sample."""
        has_tuple = any(isinstance(value, tuple) for value in self.hyperparameters.values())
        return has_tuple or any(child.has_per_axis_values for child in self.children)

    @property
    def needs_axes(self) -> bool:
        """Whether a built-in entry differentiates along the axes, which must exclude channels."""
        return any(entry.uses_slopes and entry.is_built_in for entry in self.entries)

    @property
    def base(self) -> "Curve":
        """The entry or sum inside all the transforms."""
        return self.children[0].base if self.children and self.rule is not COMBINE else self

    @property
    def properties(self) -> Properties:
        """The properties that are guaranteed at these hyperparameters."""
        child_properties = (child.properties for child in self.children)
        return self.rule.properties(*child_properties, **self.concrete_hyperparameters)

    @property
    def domain(self) -> Domain:
        """The accepted signs, which may depend on traced hyperparameters."""
        return self.rule.domain(*(child.domain for child in self.children), **self.hyperparameters)

    @property
    def degree(self) -> float:
        """The power of the data's unit that the loss has. NaN if that depends on a traced value."""
        powers = resolve_declaration(self.rule.degree or 0, self.concrete_hyperparameters)
        unique = np.unique(powers)
        return self._input_degree * float(unique[0]) if unique.size == 1 else math.nan

    @property
    def _input_degree(self) -> float:
        return self.children[0].degree if self.children and self.rule.degree != 0 else 1

    def has_valid_hyperparameters(self) -> ArrayLike:
        """Returns whether all hyperparameters are valid, including the traced ones."""
        checks = [
            self.rule.hyperparameters[key].range.holds(leaf)
            for key, value in self.values.items()
            for leaf in jax.tree.leaves(value)
        ]
        constraints = self.rule.requires.values()
        checks += [resolve_declaration(check, self.hyperparameters) for check in constraints]
        checks += [child.has_valid_hyperparameters() for child in self.children]
        return functools.reduce(operator.and_, checks, True)

    def require_elementwise(self, rank: int) -> None:
        """Raises `ConfigError` if a user-defined entry mixes the elements of an array of `rank`."""
        for child in self.children:
            child.require_elementwise(rank)
        if isinstance(self.rule, Entry) and not self.rule.is_built_in:
            scalar_curve = replace(self, values={key: jnp.float32(1) for key in self.values})
            require_elementwise(self.rule.name, scalar_curve, rank)

    def strip_units(self, unit: Unit) -> "Curve":
        """Returns a copy with unitless hyperparameters, for data that are mantissas in `unit`."""
        name, degree = self.rule.name, self._input_degree
        input_unit = None if degree == 0 else unit
        if input_unit is not None and self.rule.degree is None:
            raise make_unit_mismatch_error(
                f"{name} takes dimensionless values, but the data are in {unit}."
            )
        if unit is not None and any(child.degree != degree for child in self.children[1:]):
            raise make_unit_mismatch_error(f"The terms of {name} are different powers of {unit}.")

        def strip_unit(key: str, value: HyperparameterValue) -> HyperparameterValue:
            if not self.rule.hyperparameters[key].range.dimensional:
                return value
            return convert_to_unit(value, input_unit and input_unit**degree, f"{name}: {key}")

        child_unit = None if self.rule.degree == 0 else unit
        values = {key: strip_unit(key, value) for key, value in self.values.items()}
        children = tuple(child.strip_units(child_unit) for child in self.children)
        return replace(self, values=values, children=children)


def make_curve(rule: Rule, hyperparameters: Mapping[str, object], *children: Curve) -> Curve:
    """Returns a `Curve` with validated `hyperparameters`, and defaults for the missing ones."""
    for key in hyperparameters:
        if key not in rule.hyperparameters:
            valid_keys = [*rule.hyperparameters, *SHARED_OPTIONS]
            if getattr(rule, "per_sample", False):
                valid_keys.append("axes")
            raise make_unknown_name_error(f"option of {rule.name}:", key, valid_keys)
    values: dict[str, HyperparameterValue] = {}
    flags: dict[str, HyperparameterValue] = {}
    for key, spec in rule.hyperparameters.items():
        value, name = hyperparameters.get(key, spec.default), f"{rule.name}: {key}"
        dimension_count: int = getattr(value, "ndim", 0)
        if spec.is_per_axis and (isinstance(value, list | tuple) or dimension_count):
            value = tuple(
                _validate_value(item, spec, name) for item in cast(Sequence[object], value)
            )
        else:
            value = _validate_value(value, spec, name)
        (flags if spec.is_boolean else values)[key] = value
    curve = Curve(rule, values, children, tuple(flags.items()))
    if rule.requires:
        _check_constraints(rule, curve.concrete_hyperparameters)
    return curve


def _validate_value(value: object, spec: Hyperparameter, name: str) -> HyperparameterValue:
    """Returns a hyperparameter, or its value for one axis, after validation."""
    if spec.is_boolean:
        if not isinstance(value, bool | np.bool_):
            raise ConfigError(f"{name} must be true or false, but got {value!r}.")
        return bool(value)
    validated = validate_hyperparameter(value, spec.range, name)
    if spec.is_per_axis and np.ndim(validated):
        raise ConfigError(f"{name} must have one number for each axis, but has the item {value!r}.")
    return validated


def wrap_curve(rule: Rule, hyperparameters: Mapping[str, object], curve: Curve) -> Curve:
    """Returns `curve` inside the transform `rule`."""
    wrapped = make_curve(rule, hyperparameters, curve)
    # These calls raise ConfigError if the transform doesn't apply to `curve`.
    rule.properties(curve.properties, **dict.fromkeys(wrapped.values, 1.0))
    if rule.function is on_log_ratio:
        rule.domain(curve.domain)
    return wrapped


def combine_curves(terms: Sequence[Curve], hyperparameters: Mapping[str, object]) -> Curve:
    """Returns the sum of weighted `terms`."""
    COMBINE.properties(*(term.properties for term in terms))  # raises for incompatible terms
    return make_curve(COMBINE, hyperparameters, *terms)


def _check_constraints(rule: Rule, values: dict[str, HyperparameterValue]) -> None:
    """Raises `ConfigError` if concrete `values` violate `rule.requires`, exactly or rounded."""
    if any(np.isnan(value).any() for value in values.values()):
        return
    rounded = {key: round_to_compute_dtype(value) for key, value in values.items()}
    for description, constraint in rule.requires.items():
        for candidates, cause in ((values, ""), (rounded, ", after rounding to float32")):
            with np.errstate(over="ignore"):
                is_satisfied = np.all(resolve_declaration(constraint, candidates))
            if not is_satisfied:
                actual = ", ".join(f"{key}={value}" for key, value in values.items())
                raise ConfigError(f"{rule.name} needs {description}, but got {actual}{cause}.")
