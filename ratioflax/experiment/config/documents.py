"""Parsing of YAML config files and KEY=VALUE overrides, with limits on their size and depth."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, override

import yaml

from ratioflax.errors import ConfigError

_MAX_BYTES, _MAX_DEPTH, _MAX_VALUE_COUNT = 100_000, 32, 20_000

_SCALAR_PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(\d[\d_]*\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?|[-+]?\.inf|\.nan",
    "merge": "<<",
}
# An override of these config fields may be a list without brackets: `data.drop=id,name`.
_LIST_KEYS = (
    *("data.features", "data.drop", "data.categorical", "data.missing", "data.units"),
    *("train.frozen", "train.init_only", "train.hooks", "imports", "metrics", "quantiles"),
)
_PATH_KEYS = ("output", "train.init_from")


class _ConfigLoader(yaml.SafeLoader):
    """Parses `3e-3` as a float and `no`, `007` and dates as strings. Rejects duplicate keys."""

    yaml_implicit_resolvers: ClassVar[Any] = {  # type: ignore[misc]
        None: [
            (f"tag:yaml.org,2002:{tag}", re.compile(f"({pattern})$"))
            for tag, pattern in _SCALAR_PATTERNS.items()
        ]
    }

    @override
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen_keys:
                problem = f"{key.value!r} is set twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


@dataclasses.dataclass
class _NodeSize:
    """The size of a YAML node after alias expansion. A scalar has depth 0."""

    value_count: float = 1
    depth: int = 0
    anchor: str | None = None


def _check_expanded_size(text: str) -> None:
    """Raises `YAMLError` if `text` exceeds the limits after alias expansion, without expanding."""
    anchor_sizes: dict[str | None, _NodeSize] = {}
    stack = [_NodeSize(value_count=0)]  # the root, and the collections that are still open
    for event in yaml.parse(text, _ConfigLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_NodeSize(anchor=event.anchor))
            anchor_sizes[event.anchor] = _NodeSize(math.inf)  # an alias to it is now recursive
            child = _NodeSize(value_count=0)
        elif isinstance(event, yaml.CollectionEndEvent):
            child = stack.pop()
            child.depth += 1
            anchor_sizes[child.anchor] = child
        elif isinstance(event, yaml.ScalarEvent):  # every 100 characters count as one more value
            child = anchor_sizes[event.anchor] = _NodeSize(1 + len(event.value) // 100)
        elif isinstance(event, yaml.AliasEvent):
            child = anchor_sizes.get(event.anchor, _NodeSize())
        else:
            continue
        parent = stack[-1]
        parent.value_count += child.value_count
        parent.depth = max(parent.depth, child.depth)
        if parent.value_count > _MAX_VALUE_COUNT:
            raise yaml.YAMLError(f"it has over {_MAX_VALUE_COUNT:,} values after alias expansion")
        if len(stack) - 1 + child.depth > _MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested over {_MAX_DEPTH} levels deep")


def _parse_yaml(text: str, source_name: object, loader: Any = _ConfigLoader) -> Any:
    """Returns the value that `text` encodes, or raises a `ConfigError` that names `source_name`."""
    try:
        _check_expanded_size(text)
        return yaml.load(text, loader)
    except (yaml.YAMLError, ValueError) as error:
        reason = str(error)
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            reason = f"{error.problem} (line {error.problem_mark.line + 1})"
        raise ConfigError(f"Can't parse {source_name}: {reason}.") from None


def read_config_file(path: Path) -> dict[str, Any]:
    """Returns the top-level mapping of a YAML or JSON file, or raises `ConfigError`."""
    if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx", ".gz", ".npz"):
        raise ConfigError(f"{path} is a data file, not a config. Pass it as data.path={path}.")
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ConfigError(f"{path} exceeds the limit of {_MAX_BYTES:,} bytes for a config.")
        document = _parse_yaml(path.read_text("utf-8-sig"), path)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Can't read the config {path} as UTF-8 text: {error}.") from None
    if not isinstance(document, dict | None):
        raise ConfigError(f"{path} must contain a mapping of sections, like 'data:' and 'loss:'.")
    return document or {}


def _parse_override_value(key: str, text: str) -> Any:
    """Parses lists, mappings, numbers, booleans and nulls as YAML, and returns other text as is.

    Paths and `data` fields, except `data.arguments`, keep their scalars other than `null` as
    strings, since a file or a column may be named `2024` or `true`.
    """
    is_verbatim = key in _PATH_KEYS or (
        key.startswith("data.") and not key.startswith("data.arguments")
    )
    source_name = f"the value of {key}"
    if text.startswith(("[", "{")):
        return _parse_yaml(text, source_name, yaml.BaseLoader if is_verbatim else _ConfigLoader)
    if key in _LIST_KEYS:
        items = [item for item in text.split(",") if item]
        return items if is_verbatim else [_parse_override_value("", item.strip()) for item in items]
    patterns = ["null"] if is_verbatim else _SCALAR_PATTERNS.values()
    if any(re.fullmatch(pattern, text) for pattern in patterns):
        return _parse_yaml(text, source_name)
    return text


def _replace_nested_value(section: Any, key_path: list[str], value: object) -> Any:
    """Returns a copy of `section` with `value` at `key_path`, creating any missing mappings."""
    if not key_path:
        return value
    key = key_path[0]
    if isinstance(section, str) and key not in ("time", "group"):  # these two replace `data.split`
        section = {"name": section}  # `loss: lpre` is short for `loss: {name: lpre}`
    section = section if isinstance(section, Mapping) else {}
    return {**section, key: _replace_nested_value(section.get(key), key_path[1:], value)}


def apply_overrides(document: Mapping[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    """Returns a copy of `document` with each `section.key=value` in `overrides` applied."""
    result = dict(document)
    for item in overrides:
        key, separator, text = item.partition("=")
        key_path = key.strip().split(".")
        exceeds_limits = len(key_path) > _MAX_DEPTH or len(item) > _MAX_BYTES
        if not separator or not all(key_path) or exceeds_limits:
            raise ConfigError(f"Expected KEY=VALUE, such as train.steps=500, got {item[:80]!r}.")
        result = _replace_nested_value(result, key_path, _parse_override_value(key.strip(), text))
    return result
