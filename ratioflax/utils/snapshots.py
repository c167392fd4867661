"""Snapshots of the values that a user's function reads, which decide whether `jit` retraces it."""

import functools
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import jax
import numpy as np

from ratioflax.utils.checksums import compute_checksum

_MAX_OBJECT_COUNT = 2000
_EMPTY_CELL = types.CellType()
_SCALAR_TYPES = (bool, int, float, complex, str, bytes, type(None), np.generic, np.dtype)
_LIBRARY_PREFIXES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *(str(Path(file).parents[1]) for file in (jax.__file__, np.__file__)),
    str(Path(__file__).parents[1]),
)


@dataclass(frozen=True)
class Snapshot:
    """Equal to another only if the same object read the same values when both were taken.

    Attributes:
        key: The values, and the `id` of each object that is compared by identity.
        references: Those objects, so that no other gets the same `id`.
    """

    key: object = field(default_factory=object, repr=False)
    references: tuple[object, ...] = field(default=(), compare=False, repr=False)

    def __reduce__(self) -> tuple[Callable[[], "Snapshot"], tuple[()]]:
        return Snapshot, ()


@dataclass(frozen=True)
class StaticObject[T]:
    """A user's function or object as pytree metadata, whose own `==` may compare arrays.

    Attributes:
        value: The object.
        snapshot: What `jit` compares in its place.
    """

    value: T = field(compare=False)
    snapshot: Snapshot | None


def take_snapshot(root: object) -> Snapshot:
    """Records the globals, closures, defaults and attributes that calling `root` may read.

    Installed libraries' code counts as constant, and so does an object that can't be inspected.
    Too many objects make the snapshot unequal to every other, so that `jit` traces again.
    """
    references: dict[int, object] = {}
    visited_modules: set[tuple[int, frozenset[str]]] = set()

    def visit(value: object, names: frozenset[str] = frozenset()) -> object:
        if isinstance(value, _SCALAR_TYPES):
            return type(value), repr(value)
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return value.shape, value.dtype, compute_checksum(value)
        if isinstance(value, types.ModuleType) and not _is_constant(value):
            if (id(value), names) in visited_modules:
                return id(value)
            visited_modules.add((id(references.setdefault(id(value), value)), names))
            attributes = _list_module_attributes(value, names)
            return id(value), tuple(visit(attribute, names) for attribute in attributes)
        if id(value) in references or _is_constant(value):
            return id(references.setdefault(id(value), value))
        if len(references) > _MAX_OBJECT_COUNT:
            return object()
        references[id(value)] = value
        if isinstance(value, types.FunctionType):
            names = frozenset(_iterate_names(value.__code__))
        if (children := _list_children(value, names)) is None:
            return id(value)
        code = value.__code__ if isinstance(value, types.FunctionType) else None
        return type(value), code, tuple(visit(child, names) for child in children)

    try:
        return Snapshot(visit(root), tuple(references.values()))
    except RecursionError:
        return Snapshot()


def _is_constant(value: object) -> bool:
    """Returns whether `value` is a JAX array, a jitted function, or a library's module or code."""
    if isinstance(value, jax.Array | jax.stages.Wrapped | types.BuiltinFunctionType | np.ufunc):
        return True
    if isinstance(value, types.FunctionType) and value.__closure__ is None:
        return value.__code__.co_filename.startswith(_LIBRARY_PREFIXES)
    module = sys.modules.get(value.__module__) if isinstance(value, type) else value
    if not isinstance(module, types.ModuleType):
        return False
    is_built_in = module.__name__ in sys.builtin_module_names
    return is_built_in or (vars(module).get("__file__") or "").startswith(_LIBRARY_PREFIXES)


def _list_module_attributes(module: types.ModuleType, names: frozenset[str]) -> list[object]:
    """Returns the attributes among `names`, and the data that other code may read from a module."""
    data_types = (*_SCALAR_TYPES, np.ndarray, jax.Array)
    return [
        value
        for name, value in vars(module).items()
        if name in names or (isinstance(value, data_types) and _is_user_attribute(name))
    ]


def _list_children(value: object, names: frozenset[str]) -> list[object] | None:
    """Returns the objects that `value` refers to, or `None` if they are unknown."""
    if isinstance(value, Mapping):
        return [item for pair in value.items() for item in pair]
    if isinstance(value, list | tuple | set | frozenset):
        return list(value) if len(value) <= _MAX_OBJECT_COUNT else None
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod | property):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != _EMPTY_CELL]
        is_library = value.__code__.co_filename.startswith(_LIBRARY_PREFIXES)
        used = [] if is_library else sorted(names & value.__globals__.keys())
        return [*cells, value.__defaults__, value.__kwdefaults__, *map(value.__globals__.get, used)]
    if isinstance(value, type):
        attributes = [x for name, x in vars(value).items() if _is_user_attribute(name)]
        return [*value.__bases__, *attributes]
    if jax.tree_util.is_tree_node(type(value)) and not hasattr(value, "__dict__"):
        return [repr(jax.tree.structure(value)), *jax.tree.leaves(value)]
    return [type(value), *vars(value).values()] if hasattr(value, "__dict__") else None


def _is_user_attribute(name: str) -> bool:
    return name == "__call__" or not name.startswith(("__", "_abc_"))


def _iterate_names(code: types.CodeType) -> Iterator[str]:
    """Yields the global and attribute names in `code`, including those of nested functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_names(constant)
