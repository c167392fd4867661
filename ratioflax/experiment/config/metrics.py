"""An entry of a config's `metrics`: a name or an import path, alone or with options."""

import functools
from collections.abc import Mapping
from typing import Any

from ratioflax.errors import ConfigError
from ratioflax.experiment.config.base import JsonObject
from ratioflax.experiment.config.imports import import_object, is_import_path
from ratioflax.loss import get_loss
from ratioflax.loss.hyperparameters import parse_config_value
from ratioflax.metrics.regression import BUILT_IN_METRIC_NAMES
from ratioflax.metrics.spec import CustomMetric, MetricLike, MetricSpec
from ratioflax.utils.validation import call_with_config_arguments

_SPEC_KEYS = ("keep_axes", "per_sample", "reduction")
_NAME_KEYS = ("metric", "function", "name")


def get_metric_name(entry: object) -> str:
    """Returns the name of an entry of a list, which is `peak` for `nets:peak`."""
    if isinstance(entry, Mapping):
        entry = _split_entry(dict(entry))[0]
    return str(entry).rpartition(":")[2]


def get_metric_path(entry: str | JsonObject) -> str | None:
    """Returns the import path of an entry that is the user's code."""
    name = _split_entry(entry)[0]
    return str(name) if is_import_path(name) or "function" in _convert_to_dict(entry) else None


def make_metric(entry: str | JsonObject, key: str) -> MetricLike:
    """Returns the metric that `entry` describes, and imports its code. Errors name `key`."""
    name, arguments = _split_entry(entry)
    spec_keys = (*_SPEC_KEYS, "factor") if name == "within_factor" else _SPEC_KEYS
    options = {x: parse_config_value(arguments.pop(x)) for x in spec_keys if x in arguments}
    # Without options, a mapping is a loss's config, also if a built-in metric has its name.
    is_loss_config = arguments or (not options and "name" in _convert_to_dict(entry))
    metric: Any
    if path := get_metric_path(entry):
        metric = _import_metric(path, arguments, key)
    elif name in BUILT_IN_METRIC_NAMES and not (is_loss_config and isinstance(entry, Mapping)):
        metric = name
    else:
        metric = get_loss({"name": name} | arguments)
    return MetricSpec(metric, **options) if options else metric  # type: ignore[arg-type]


def _convert_to_dict(entry: object) -> JsonObject:
    return dict(entry) if isinstance(entry, Mapping) else {"name": entry}


def _split_entry(entry: str | JsonObject) -> tuple[object, JsonObject]:
    """Returns an entry's name or import path, and its other keys."""
    values = _convert_to_dict(entry)
    if isinstance(values.get("metric"), Mapping):
        values = values.pop("metric") | values
    names = [values.pop(key) for key in _NAME_KEYS if key in values]
    if len(names) != 1:
        raise ConfigError(f"A metric needs exactly one of the keys {_NAME_KEYS}, but got {entry}.")
    return names[0], values


def _import_metric(path: str, arguments: JsonObject, key: str) -> object:
    """Returns a function with `arguments` bound, an instance of a class, or a metric object."""
    metric, arguments = (
        import_object(path, key),
        {k: parse_config_value(v) for k, v in arguments.items()},
    )
    if isinstance(metric, type):
        return call_with_config_arguments(metric, path, arguments)
    if callable(metric):
        return functools.partial(metric, **arguments) if arguments else metric
    if arguments or not isinstance(metric, CustomMetric | MetricSpec):
        raise ConfigError(f"{key} must name a function, a class or a metric, but {path} is none.")
    return metric
