"""Validation of arguments and config values."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, MutableSequence
from typing import Any

from ratioflax.errors import ConfigError, require_known_names
from ratioflax_registry.signatures import get_signature


def require_positive_integers(**arguments: int | None) -> None:
    """Raises `ConfigError` unless each argument is `None` or a positive integer."""
    for name, value in arguments.items():
        if value is not None and (not hasattr(value, "__index__") or value is True or value < 1):
            raise ConfigError(f"{name} must be an integer ≥ 1, but got {value!r}.")


def call_with_config_arguments[T](
    function: Callable[..., T], name: str, arguments: Mapping[str, object]
) -> T:
    """Calls `function(**arguments)`, and raises `ConfigError` about `name` if it rejects them."""
    parameters = get_signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        require_known_names(f"argument of {name}:", arguments, parameters)
    try:
        return function(**arguments)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name}: {error}") from None


def convert_config_containers(value: Any) -> Any:
    """Returns `value` with each mapping as a dict and each mutable sequence as a list, nested too.

    That includes a `ConfigDict` of ml_collections, and OmegaConf's containers, whose interpolations
    are resolved. Any other value, such as an array or a data frame, is returned unchanged.
    """
    config_dict_class = getattr(sys.modules.get("ml_collections"), "ConfigDict", Mapping)
    if isinstance(value, (Mapping, config_dict_class)):
        return {key: convert_config_containers(value[key]) for key in value}
    if isinstance(value, MutableSequence) or type(value) is tuple:
        items = map(convert_config_containers, value)
        return tuple(items) if isinstance(value, tuple) else list(items)
    return value


def find_config_differences(old: object, new: object, key: str = "") -> Iterator[str]:
    """Yields a description of each difference between two configs, under the dotted `key`."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for name in {**old, **new}:
            child_key = f"{key}.{name}".lstrip(".")
            yield from find_config_differences(old.get(name), new.get(name), child_key)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, (old_item, new_item) in enumerate(zip(old, new, strict=True)):
            yield from find_config_differences(old_item, new_item, f"{key}.{index}")
    elif old != new and not _are_equivalent(old, new, key):
        name = key.rpartition(".")[2]
        has_new_default = name in ("periodic", "axes") and old is not None
        hint = f" (to resume, pass {name}={old!r})" if has_new_default else ""
        yield f"{key} was {old!r} and is now {new!r}{hint}"


def _are_equivalent(old: object, new: object, key: str) -> bool:
    """Returns whether two values of `key` mean the same, or are computed floats and close."""
    if key.endswith(".axes"):
        return old in ("all", None) and new in ("all", None)
    if not (isinstance(old, float) and isinstance(new, float)):
        return False
    if "wrapped.probes." in key:
        return math.isclose(old, new, rel_tol=1e-4, abs_tol=1e-7)
    return ("output_scale" in key or "mean size" in key) and math.isclose(old, new, rel_tol=1e-5)
