"""Queries about the devices and the mesh axes of an array."""

from collections.abc import Callable

import jax
from jax import Array
from jax.sharding import AbstractMesh, Mesh

type AnyMesh = Mesh | AbstractMesh


def is_on_single_cpu(array: Array) -> bool:
    """Returns whether the only device is a CPU and `array` is on no mesh."""
    is_single_cpu = jax.default_backend() == "cpu" and jax.device_count() == 1
    return is_single_cpu and jax.typeof(array).sharding.mesh.empty


def find_explicit_mesh(tree: object) -> AbstractMesh | None:
    """Returns the first mesh with Explicit axes that a leaf of `tree` is on, or `None`."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def call_with_auto_axes[T](
    function: Callable[..., T], mesh: AnyMesh | None, out_sharding: object, *arguments: object
) -> T:
    """Calls `function(*arguments)` with the axes of `mesh`, if any, in Auto mode.

    A sort, gather or scatter would raise on Explicit axes.
    """
    if mesh is None:
        return function(*arguments)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        result: T = jax.sharding.auto_axes(function, out_sharding=out_sharding)(*arguments)
    return result
