"""Imports of the code that a config names, and the allowlist that limits a stored run's imports."""

import pkgutil
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from ratioflax.errors import ConfigError

type ImportedFunction = Callable[..., Any]
"""A user-defined function or class, with any signature."""

type TrustedModules = Collection[str] | None
"""The modules whose functions a stored run may call. `None`, used in training, allows all."""


def import_object(path: str, key: str) -> object:
    """Imports a module, or the object at `module:name`. Errors name the config field `key`.

    Installed packages are searched first, and then the working directory.
    """
    working_directory = str(Path.cwd())
    if working_directory not in sys.path:
        sys.path.append(working_directory)
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise ConfigError(f"{key}: can't import {path!r} as module:name ({error}).") from None


def import_function(path: object, key: str) -> ImportedFunction:
    """Imports the function or class at `module:name`. Errors name the config field `key`."""
    function = import_object(str(path), key)
    if not callable(function):
        raise ConfigError(f"{key} must name a function as module:name, but {path!r} is not one.")
    return function


def is_import_path(name: object) -> bool:
    """Returns whether `name` has the form `module:name`, which no built-in name has."""
    return isinstance(name, str) and ":" in name


def get_module_name(path: str) -> str:
    """Returns the module of an import path: `nets` for both `nets:MLP` and `nets.MLP`."""
    return path.partition(":")[0] if ":" in path else path.rpartition(".")[0]


def is_trusted(path: str, trusted: TrustedModules) -> bool:
    """Returns whether `path` names a top-level attribute of a module in `trusted`.

    A dotted name, such as `nets:os.system`, is rejected because it can refer to another module.
    """
    module, _, name = path.partition(":")
    return trusted is None or (module in trusted and name.isidentifier())
