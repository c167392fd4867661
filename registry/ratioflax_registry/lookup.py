"""Registration and lookup of losses, and loading of plugins."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, Unpack, cast, get_args, overload

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ratioflax_registry.entry import Divisor, Entry, Provenance
from ratioflax_registry.errors import ConfigError, make_unknown_name_error, require_known_names
from ratioflax_registry.hyperparameters import get_declared_hyperparameters, resolve_declaration
from ratioflax_registry.properties import BOOLEAN_PROPERTY_NAMES, Domain, Properties
from ratioflax_registry.signatures import get_signature

ENTRY_POINT_GROUP = "ratioflax.losses"
SHARED_OPTIONS = ("link", "offset", "output_scale", "transforms")

_ENTRY_FIELD_NAMES = {field.name for field in dataclasses.fields(Entry)} - {"domain"}
"""Declarations with these names are stored in the `Entry` unchanged."""

_entries: dict[str, Entry] = {}

_ABBREVIATIONS = {"mse": "squared_error", "mae": "absolute_error"}
"""Other names of entries. They aren't listed, and a registered loss of that name has priority."""

type BoolOrPredicate = bool | Callable[..., Any]


class Declarations(TypedDict, total=False):
    """The keyword arguments of `register_loss`."""

    # The fields of `Properties`: constants, or functions of the hyperparameters.
    differentiable: BoolOrPredicate
    symmetric: BoolOrPredicate
    bounded: BoolOrPredicate
    convex_in_ratio: BoolOrPredicate
    convex_in_log: BoolOrPredicate
    lipschitz_in_ratio: BoolOrPredicate
    lipschitz_in_log: BoolOrPredicate
    ratio_based: bool
    even: BoolOrPredicate
    estimates: str | Callable[..., str]
    per_sample: bool
    estimates_mean: BoolOrPredicate

    defaults: Mapping[str, float]
    requires: Mapping[str, Callable[..., ArrayLike]]
    domain: Domain | Callable[..., Domain]
    degree: float | Callable[..., ArrayLike] | None
    formula: str
    source: str
    provenance: Provenance
    divisor: Divisor
    detached: bool
    uses_slopes: bool


def make_entry(
    name: str, function: Callable[..., Array], /, **declarations: Unpack[Declarations]
) -> Entry:
    """Returns a validated entry, without registering it."""
    require_known_names("declaration", declarations, sorted(Declarations.__optional_keys__))
    per_sample, divisor = declarations.get("per_sample", False), declarations.get("divisor")
    if per_sample and len(get_signature(function).parameters) < 2:
        raise ConfigError(f"With per_sample=True, {name} must take a ratio and a mean: (r, mean).")
    if "divisor" in declarations and not (per_sample and divisor in get_args(Divisor)):
        raise ConfigError(
            f"{name}: divisor={divisor!r} requires per_sample=True, and must be one of "
            f"{get_args(Divisor)}."
        )
    defaults, operand_count = declarations.get("defaults", {}), 2 if per_sample else 1
    hyperparameters = get_declared_hyperparameters(function, defaults, operand_count)
    reserved = {"name", "axes", *SHARED_OPTIONS} if per_sample else {"name", *SHARED_OPTIONS}
    if conflicts := hyperparameters.keys() & reserved:
        raise ConfigError(
            f"{name}: {min(conflicts)!r} is reserved for an option of get_loss, so rename that "
            "hyperparameter."
        )

    def resolve_properties(**values: ArrayLike) -> Properties:
        flags = {
            key: bool(np.all(resolve_declaration(declaration, values)))
            for key, declaration in declarations.items()
            if key in BOOLEAN_PROPERTY_NAMES
        }
        estimates = resolve_declaration(declarations.get("estimates", Properties.estimates), values)
        # Backward compatibility: a user-defined loss may declare only `estimates="the mean"`.
        flags.setdefault("estimates_mean", estimates == "the mean")
        return Properties(**flags, estimates=estimates)

    def resolve_domain(**values: ArrayLike) -> Domain:
        return cast(Domain, resolve_declaration(declarations.get("domain", Domain()), values))

    fields: dict[str, Any] = {k: v for k, v in declarations.items() if k in _ENTRY_FIELD_NAMES}
    fields.setdefault("degree", 0 if declarations.get("ratio_based", True) else None)
    fields["description"] = " ".join((inspect.getdoc(function) or "").split())
    return Entry(name, function, hyperparameters, resolve_properties, resolve_domain, **fields)


@overload
def register_loss[F: Callable[..., Array]](name: F, /) -> F: ...
@overload
def register_loss[F: Callable[..., Array]](
    name: str | None = None, **declarations: Unpack[Declarations]
) -> Callable[[F], F]: ...
def register_loss(name: Any = None, **declarations: Unpack[Declarations]) -> Any:
    """Returns a decorator that adds a loss function to the registry.

    The function takes a `Ratio` of arrays with shape `[...]` and its hyperparameters, and returns
    the element-wise loss with the same shape. The loss must be 0 at r = 1, and must not decrease as
    r moves away from 1. The registry adds validation, links, masks, units and configs.

    With `per_sample=True` the function takes a `Mean` after the ratio, and returns one value for
    each sample, with length 1 along `mean.axes`. Otherwise a function that mixes elements raises
    `ConfigError` at its first call.

    Args:
        name: The name for `get_loss`. Defaults to the function's name.
        **declarations: Any field of `Properties`, `domain`, `degree`, `requires`, `defaults`,
            `formula`, `source`, `provenance`, `divisor`, `detached` and `uses_slopes`. Undeclared
            properties have the defaults of `Properties`, except that `estimates="the mean"` implies
            `estimates_mean=True`. Properties, `domain` and `degree` may be functions of the
            hyperparameters that they name.

    Returns:
        A decorator that registers its function and returns it unchanged. `@register_loss` also
        works without parentheses.

    Raises:
        ConfigError: If `name` is already registered, a declaration is unknown or invalid, or a
            hyperparameter has a reserved name such as `link`.

    Examples:
        >>> @rf.register_loss(symmetric=True, differentiable=True)
        ... def cauchy_log(r, scale: Annotated[float, rf.Range(gt=0)] = 1.0):
        ...     return jnp.log1p((r.log / scale) ** 2)
        >>> rf.get_loss("cauchy_log", scale=2).properties.symmetric
        True

        >>> @rf.register_loss(per_sample=True)
        ... def rms_log(r, mean):
        ...     return mean.rms(r.log)
        >>> rf.get_loss("rms_log")(jnp.ones((2, 5)), 1.0)
        Array([0., 0.], dtype=float32)
    """
    if callable(name):
        return register_loss()(name)

    def register_function(function: Callable[..., Array]) -> Callable[..., Array]:
        _add_entry(make_entry(name or function.__name__, function, **declarations))
        return function

    return register_function


def register_alias(alias: str, name: str, description: str, offset: float = 0.0) -> None:
    """Registers the loss `name` again as `alias`, with another description and default offset."""
    entry = _entries[name]
    _add_entry(dataclasses.replace(entry, name=alias, description=description, offset=offset))


def _add_entry(entry: Entry) -> None:
    if entry.name in _entries or entry.name == "combine":
        raise ConfigError(f"A loss named {entry.name!r} is already registered. Use another name.")
    _entries[entry.name] = entry


@functools.cache
def _load_plugins() -> None:
    from importlib.metadata import entry_points

    for plugin in entry_points(group=ENTRY_POINT_GROUP):
        try:
            plugin.load()
        except Exception as error:
            raise ConfigError(f"The loss plugin {plugin.value!r} failed: {error}") from error


def get_entry(name: str) -> Entry:
    """Returns the entry for `name`. Plugins are loaded only if `name` isn't registered yet."""
    if name not in _entries:
        _load_plugins()
    if name not in _entries and name not in _ABBREVIATIONS:
        raise make_unknown_name_error("loss", name, [*_entries, *_ABBREVIATIONS])
    return _entries.get(name) or _entries[_ABBREVIATIONS[name]]


def list_losses(**properties: bool) -> list[str]:
    """Lists the registered losses, including those of plugins.

    Args:
        **properties: Boolean fields of `Properties`, each with the value that a loss must have at
            its default hyperparameters.

    Returns:
        The sorted names of the matching losses.

    Raises:
        ConfigError: If a property is unknown, or a plugin fails to load.

    Examples:
        >>> rf.list_losses(bounded=True, differentiable=True)
        ['flat_log_cosh_log', 'hampel_lare', 'redescending_lare']
    """
    require_known_names("property", properties, BOOLEAN_PROPERTY_NAMES)
    _load_plugins()

    def is_match(actual: Properties) -> bool:
        return all(getattr(actual, key) == expected for key, expected in properties.items())

    return sorted(name for name, entry in _entries.items() if is_match(entry.default_properties))
