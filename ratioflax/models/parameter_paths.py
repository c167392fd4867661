"""Paths of a model's variables, such as `head/kernel`, and freezing by `fnmatch` patterns."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from fnmatch import fnmatchcase
from posixpath import dirname

import jax

from ratioflax.errors import ConfigError
from ratioflax.models.interface import Variables

type PathAliases = Collection[tuple[str, str]]
"""Pairs of another path of a shared NNX variable, and the path under which a state stores it."""

_MAX_LISTED_PATHS = 12  # in an error message


def _is_variable(node: object) -> bool:
    """Returns whether `node` is one variable: an array, a Quantity or a `linen.Partitioned` box."""
    return not isinstance(node, Mapping | list | tuple)


def map_with_paths[T](function: Callable[..., object], tree: T, *other_trees: object) -> T:
    """Maps `function(path, variable, *other_variables)` over the variables of the trees."""

    def map_variable(keys: tuple[Hashable, ...], *variables: object) -> object:
        return function(jax.tree_util.keystr(keys, simple=True, separator="/"), *variables)

    mapped: T = jax.tree.map_with_path(map_variable, tree, *other_trees, is_leaf=_is_variable)
    return mapped


def _collect_paths(*collections: object) -> set[str]:
    """Returns the path of every variable within its collection."""
    paths: set[str] = set()
    for collection in collections:
        map_with_paths(lambda path, _: paths.add(path), collection)
    return paths


def match_paths(
    patterns: str | Iterable[str], paths: Collection[str], argument: str, aliases: PathAliases = ()
) -> dict[str, str]:
    """Maps each of the `paths` that any of the `patterns` match to itself or its matching alias.

    Args:
        patterns: `fnmatch` globs, in which `*` matches `/` too.
        paths: The paths to select from.
        argument: The name of the user's argument with the patterns, for the error message.
        aliases: The other paths that patterns may match.

    Raises:
        ConfigError: If a pattern matches no path.
    """
    stored_paths = {alias: path for alias, path in aliases if path in paths}
    stored_paths |= {path: path for path in paths}
    selected: dict[str, str] = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = {path: name for name, path in stored_paths.items() if fnmatchcase(name, pattern)}
        if not matches:
            hint = f"Choose from: {_summarize_paths(stored_paths)}."
            raise ConfigError(f"The pattern {pattern!r} in {argument} matches nothing. {hint}")
        selected |= matches
    return selected


def _summarize_paths(paths: Collection[str]) -> str:
    """Lists the `paths`, or a pattern for each top-level submodule if there are too many."""
    if len(paths) > _MAX_LISTED_PATHS:
        paths = {f"{path.split('/')[0]}/*" if "/" in path else path for path in paths}
    return ", ".join(sorted(paths))


def find_frozen_paths(
    patterns: str | Iterable[str], variables: Variables, aliases: PathAliases
) -> frozenset[str]:
    """Returns the matching paths, and the `batch_stats` of layers whose parameters all match."""
    frozen = set(match_paths(patterns, _collect_paths(*variables.values()), "frozen", aliases))
    params = _collect_paths(variables.get("params", {}))
    frozen_layers = set(map(dirname, params & frozen)) - set(map(dirname, params - frozen))
    statistics = _collect_paths(variables.get("batch_stats", {}))
    return frozenset(frozen | {path for path in statistics if dirname(path) in frozen_layers})


def drop_frozen[T](tree: T, frozen: Collection[str]) -> T:
    """Replaces each frozen variable of `tree` by `None`, which JAX and Optax skip."""
    if not frozen:
        return tree
    return map_with_paths(lambda path, variable: None if path in frozen else variable, tree)


def merge_frozen[T](new_tree: T, old_tree: T, frozen: Collection[str]) -> T:
    """Returns `new_tree` with the frozen variables of `old_tree`."""
    if not frozen:
        return new_tree
    return map_with_paths(lambda path, old, new: old if path in frozen else new, old_tree, new_tree)
