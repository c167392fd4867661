"""Valid ranges of hyperparameters, which a loss function declares in its signature."""

import ast
import contextlib
import inspect
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from jax import Array

from ratioflax_registry.errors import ConfigError
from ratioflax_registry.signatures import get_signature

_COMPARISONS = {
    "gt": (">", operator.gt),
    "ge": ("≥", operator.ge),
    "lt": ("<", operator.lt),
    "le": ("≤", operator.le),
}


@dataclass(frozen=True)
class Range:
    """The valid values of a hyperparameter, as in `scale: Annotated[Array, Range(gt=0)]`.

    A valid value is always finite.

    Attributes:
        gt: An exclusive lower bound.
        ge: An inclusive lower bound.
        lt: An exclusive upper bound.
        le: An inclusive upper bound.
        dimensional: Whether the hyperparameter has the unit of the data, as Huber's `delta` does.

    Examples:
        >>> print(rf.Range(gt=0, le=1))
        a finite number > 0 and ≤ 1
    """

    gt: float | None = None
    ge: float | None = None
    lt: float | None = None
    le: float | None = None
    dimensional: bool = False

    def holds(self, value: Any) -> Any:
        """Returns whether each element of `value` is in the range.

        Args:
            value: A number, or an array of any shape, which may be traced.

        Returns:
            A boolean, or a boolean array with the shape of `value`.

        Examples:
            >>> rf.Range(gt=0).holds(jnp.array([0.0, 1.0, jnp.inf])).tolist()
            [False, True, False]
        """
        is_valid = abs(value) < math.inf
        for name, (_, compare) in _COMPARISONS.items():
            if (bound := getattr(self, name)) is not None:
                is_valid = is_valid & compare(value, bound)
        return is_valid

    def __str__(self) -> str:
        bounds = [(symbol, getattr(self, name)) for name, (symbol, _) in _COMPARISONS.items()]
        text = " and ".join(f"{symbol} {bound:g}" for symbol, bound in bounds if bound is not None)
        return f"a finite number {text}".strip()


PER_AXIS = "per axis"
"""Annotates a hyperparameter that is one scalar, or a tuple with one for each axis of a sample."""

# These aren't `type` statements, since `get_declared_hyperparameters` reads their metadata.
Positive = Annotated[Array, Range(gt=0)]
NonNegative = Annotated[Array, Range(ge=0)]
AboveOne = Annotated[Array, Range(gt=1)]
Fraction = Annotated[Array, Range(gt=0, lt=1)]


class Hyperparameter(NamedTuple):
    """A valid range, a default or `None` if it is required, and whether it is `PER_AXIS`."""

    range: Range
    default: float | None
    is_per_axis: bool = False

    @property
    def is_boolean(self) -> bool:
        """Whether it is a boolean. Booleans are static under `jit`, so code can branch on them."""
        return isinstance(self.default, bool)

    def __str__(self) -> str:
        suffix = ", or one for each axis" if self.is_per_axis else ""
        if self.is_boolean:
            return f"true or false{suffix}; default {str(self.default).lower()}"
        return f"{self.range}{suffix}; default {self.default}"


def get_declared_hyperparameters(
    function: Callable[..., Array], defaults: Mapping[str, float], operand_count: int
) -> dict[str, Hyperparameter]:
    """Returns a `Hyperparameter` for each parameter of `function` after `operand_count` others."""
    try:
        signature = inspect.signature(function, eval_str=True)
    except NameError:  # an annotation names an import under TYPE_CHECKING
        signature = get_signature(function)
    specs = {}
    for parameter in list(signature.parameters.values())[operand_count:]:
        metadata = _get_annotation_metadata(function, parameter)
        valid_range = next((item for item in metadata if isinstance(item, Range)), Range())
        default = None if parameter.default is parameter.empty else parameter.default
        default = defaults.get(parameter.name, default)
        specs[parameter.name] = Hyperparameter(valid_range, default, PER_AXIS in metadata)
    return specs


def _get_annotation_metadata(
    function: Callable[..., Array], parameter: inspect.Parameter
) -> tuple[object, ...]:
    """Returns the metadata of an `Annotated` parameter, even if its type is undefined."""
    annotation = parameter.annotation
    metadata: tuple[object, ...] = getattr(annotation, "__metadata__", ())
    if isinstance(annotation, str):
        namespace = getattr(inspect.unwrap(function), "__globals__", {})
        calls = [node for node in ast.walk(ast.parse(annotation)) if isinstance(node, ast.Call)]
        for expression in annotation, *map(ast.unparse, calls):
            with contextlib.suppress(NameError):
                value = eval(expression, namespace)
                metadata += getattr(value, "__metadata__", (value,))
    if "Range(" in str(annotation) and not any(isinstance(item, Range) for item in metadata):
        raise ConfigError(
            f"The Range of the hyperparameter {parameter.name!r} can't be read from {annotation}. "
            "Import the names that it uses at run time, outside TYPE_CHECKING."
        )
    return metadata


def resolve_declaration(declaration: Any, values: Mapping[str, Any]) -> Any:
    """Returns a constant unchanged, and calls a function with the `values` that it names."""
    if not callable(declaration):
        return declaration
    return declaration(**{name: values[name] for name in get_signature(declaration).parameters})
