"""Support for brainunit Quantities, which imports brainunit only when a unit is used."""

import sys
from typing import Protocol, Self, TypeGuard, cast

from jax import Array


class Dimension(Protocol):
    """The members of `brainunit.Dimension` that ratioflax uses."""

    is_dimensionless: bool


class BaseUnit(Protocol):
    """The members of `brainunit.Unit` that ratioflax uses."""

    dim: Dimension

    def __mul__(self, other: "BaseUnit") -> Self: ...

    def __pow__(self, exponent: float) -> Self: ...

    def has_same_dim(self, other: "BaseUnit") -> bool:
        """Returns whether values convert between the two units."""


class Quantity(Protocol):
    """The members of `brainunit.Quantity` that ratioflax uses."""

    mantissa: Array
    unit: BaseUnit


type Unit = BaseUnit | None
"""A unit, or `None` for a unitless value."""


def is_quantity(value: object) -> TypeGuard[Quantity]:
    """Returns whether `value` is a `brainunit.Quantity`."""
    module = sys.modules.get("brainunit")
    return module is not None and isinstance(value, module.Quantity)


def split_unit(value: object) -> tuple[Array, Unit]:
    """Returns the mantissa and the unit of a Quantity, or else `value` and `None`."""
    return (value.mantissa, value.unit) if is_quantity(value) else (cast(Array, value), None)


def attach_unit(value: object, unit: Unit) -> Array:
    """Inverts `split_unit`. A Quantity substitutes for an array, and is annotated as one."""
    if unit is None:
        return cast(Array, value)
    import brainunit

    return cast(Array, brainunit.Quantity(value, unit=unit))


def combine_units(left: Unit, right: Unit) -> Unit:
    """Returns the unit of a product."""
    if left is None or right is None:
        return right if left is None else left
    return left * right


def is_dimensionless(unit: Unit) -> bool:
    """Returns whether `unit` is `None` or only a factor, such as mV/V."""
    return unit is None or unit.dim.is_dimensionless


def drop_dimensionless_unit(unit: Unit) -> Unit:
    """Returns `unit`, or `None` if it is dimensionless."""
    return None if is_dimensionless(unit) else unit


def convert_to_unit(value: object, unit: Unit, name: str) -> Array:
    """Returns the mantissa of `value` in `unit`, or raises `UnitMismatchError` about `name`."""
    mantissa, value_unit = split_unit(value)
    if value_unit is None and unit is None:
        return mantissa
    import brainunit

    source, target = (brainunit.UNITLESS if x is None else x for x in (value_unit, unit))
    if not source.has_same_dim(target):
        raise make_unit_mismatch_error(
            f"{name}: expected {_describe_unit(unit)}, but got {_describe_unit(value_unit)}."
        )
    factor = float(brainunit.Quantity(1.0, unit=source).to_decimal(target))
    return mantissa if factor == 1 else mantissa * factor


def _describe_unit(unit: Unit) -> str:
    return "a dimensionless value" if is_dimensionless(unit) else f"a quantity in {unit}"


def make_unit_mismatch_error(message: str) -> Exception:
    """Returns a `brainunit.UnitMismatchError` with `message` and a hint."""
    import brainunit

    hint = "Attach the unit to the model's outputs or to output_scale, and to offset and delta."
    return cast(Exception, brainunit.UnitMismatchError(f"{message} {hint}"))


def parse_unit(text: str) -> Unit:
    """Returns the unit that brainunit prints as `text`."""
    import brainunit

    return cast(BaseUnit, brainunit.parse_unit(text))
