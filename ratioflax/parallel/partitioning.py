"""Flax's partitioning annotations and logical axis rules, which shard a model's variables."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
from flax import linen, nnx
from jax import NamedSharding, P
from jax.sharding import AbstractMesh, Mesh

from ratioflax.errors import ConfigError, make_unknown_name_error
from ratioflax.parallel.mesh import get_batch_axes, is_sharded_on

type AnyMesh = Mesh | AbstractMesh
type Axes = str | tuple[str, ...] | None
type AxisRules = tuple[tuple[str, Axes], ...]
type AxisRulesLike = Mapping[str, Sequence[str] | None] | Sequence[tuple[str, Sequence[str] | None]]
"""The mesh axes that shard each logical axis. Of several pairs, the first applicable one wins."""


class Annotation(NamedTuple):
    """The partitioning annotation of one variable.

    Attributes:
        path: The variable's path within its collection, such as `Dense_0/kernel`.
        shape: The variable's shape.
        names: The logical or mesh axis names, or `None`, for each array axis.
        rules: The rules of this variable alone, which take precedence over the user's.
    """

    path: str
    shape: tuple[int, ...]
    names: tuple[Axes, ...]
    rules: AxisRules


@dataclass(frozen=True)
class Partitioning:
    """A model's annotations and the user's rules. Both are independent of any mesh."""

    annotations: tuple[Annotation, ...] = ()
    rules: AxisRules = ()

    def annotate_shapes[T](self, tree: T, mesh: AnyMesh) -> T:
        """Replaces each annotated array of `tree` by a `ShapeDtypeStruct` with its sharding.

        Optimiser moments and moving averages count as annotated too, since their paths end in a
        parameter's path and they have its shape. An array already sharded on `mesh` is unchanged.
        """
        annotations = {annotation.path: annotation for annotation in self.annotations}

        def annotate_leaf(keys: tuple[object, ...], leaf: jax.Array) -> object:
            if is_sharded_on(getattr(leaf, "sharding", None), mesh):
                return leaf
            for start in range(len(keys)):
                annotation = annotations.get(_format_path(keys[start:]))
                if annotation is not None and annotation.shape == leaf.shape:
                    sharding = NamedSharding(mesh, self._resolve_spec(annotation, mesh))
                    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
            return leaf

        return jax.tree.map_with_path(annotate_leaf, tree) if annotations else tree

    def _resolve_spec(self, annotation: Annotation, mesh: AnyMesh) -> P:
        """Maps names to mesh axes. A name with no rule is the mesh axis of that name, if any."""
        path, shape, names, variable_rules = annotation
        rules = _restrict_rules((*variable_rules, *self.rules), mesh)
        rules += tuple((axis, axis) for axis in mesh.axis_names if axis not in dict(rules))
        if len(names) > len(shape):
            raise ConfigError(f"{path} has the shape {shape}, but more annotated axes: {names}.")
        mesh_axes = linen.logical_to_mesh_axes(names, rules)  # type: ignore[attr-defined,arg-type]
        spec = [_restrict_axes(axes, mesh) for axes in mesh_axes or ()]
        for size, axes in zip(shape, spec, strict=False):
            shard_count = math.prod(mesh.shape[axis] for axis in axes or ())
            if size % shard_count:
                raise ConfigError(
                    f"{path} has the shape {shape}, and {size} is not divisible by the "
                    f"{shard_count} devices along {axes}. Change its annotation, rules or mesh."
                )
        return P(*spec)


@contextlib.contextmanager
def activate_axis_rules(partitioning: Partitioning | None, params: object) -> Iterator[None]:
    """Enables `linen.with_logical_constraint`, on the mesh of the traced `params`."""
    rules = () if partitioning is None else partitioning.rules
    leaves = jax.tree.leaves(params) if rules else []
    mesh = jax.typeof(leaves[0]).sharding.mesh if leaves else None
    if mesh is None or mesh.empty or not mesh.are_all_axes_auto:
        yield
        return
    rules = (*_restrict_rules(rules, mesh), ("batch", get_batch_axes(mesh.axis_names)))
    with linen.logical_axis_rules(rules), jax.sharding.use_abstract_mesh(mesh):
        yield


def normalize_axis_rules(rules: AxisRulesLike | None, mesh: AnyMesh | None = None) -> AxisRules:
    """Returns `rules` as hashable pairs. Raises if they name an axis that `mesh`, if any, lacks."""
    pairs = rules.items() if isinstance(rules, Mapping) else rules or ()
    normalized = tuple((name, _freeze_axes(axes)) for name, axes in pairs)
    for axis in jax.tree.leaves([axes for _, axes in normalized]):
        if mesh is not None and axis not in mesh.axis_names:
            raise make_unknown_name_error("mesh axis in rules", axis, mesh.axis_names)
    return normalized


def is_partitioned_box(node: object) -> bool:
    """Returns whether a node of a Linen model's variables is an array boxed with its annotation."""
    return isinstance(node, linen.Partitioned)


def get_linen_annotations(variables: Mapping[str, object]) -> tuple[Annotation, ...]:
    """Returns the annotations of `linen.with_partitioning` and `with_logical_partitioning`."""
    return tuple(
        _make_annotation(_format_path(keys), box.value, box.names, getattr(box, "rules", None))
        for collection in variables.values()
        for keys, box in jax.tree.leaves_with_path(collection, is_leaf=is_partitioned_box)
        if is_partitioned_box(box)
    )


def get_nnx_annotations(model: nnx.Module) -> tuple[Annotation, ...]:
    """Returns the annotations that `nnx.with_partitioning` stores in the variables' metadata."""
    annotations = []
    for keys, variable in nnx.to_flat_state(nnx.state(model, nnx.Variable)):
        metadata = variable.get_metadata()
        if sharding := metadata.get("out_sharding"):
            names, rules = getattr(sharding, "spec", sharding), metadata.get("sharding_rules")
            annotations.append(_make_annotation("/".join(map(str, keys)), variable, names, rules))
    return tuple(annotations)


def _make_annotation(
    path: str, array: jax.Array, names: Sequence[Axes], rules: AxisRulesLike | None
) -> Annotation:
    names = tuple(map(_freeze_axes, names))
    return Annotation(path, tuple(array.shape), names, normalize_axis_rules(rules))


def _format_path(keys: tuple[object, ...]) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def _freeze_axes(axes: Sequence[str] | None) -> Axes:
    return axes if axes is None or isinstance(axes, str) else tuple(axes)


def _restrict_axes(axes: Axes, mesh: AnyMesh) -> tuple[str, ...] | None:
    return tuple(axis for axis in jax.tree.leaves(axes) if axis in mesh.axis_names) or None


def _restrict_rules(rules: AxisRules, mesh: AnyMesh) -> AxisRules:
    """Drops the axes that `mesh` lacks from `rules`, so that one model runs on any mesh."""
    return tuple((name, _restrict_axes(axes, mesh)) for name, axes in rules)
