"""The sharding of states and batches on a mesh. XLA's partitioner inserts all communication."""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
from jax import NamedSharding, P
from jax.sharding import AbstractMesh, AxisType
from numpy.typing import NDArray

from ratioflax.errors import ConfigError
from ratioflax.parallel.batch_layout import is_global_batch, map_batch
from ratioflax.parallel.global_arrays import (
    BatchBlocks,
    convert_leaf_to_numpy,
    gather_global_array,
    get_batch_blocks,
    is_multiprocess_tree,
    make_global_array,
)
from ratioflax.parallel.mesh import get_batch_axes, is_sharded_on
from ratioflax.parallel.multiprocess import is_replicated_across_processes
from ratioflax.parallel.partitioning import Partitioning
from ratioflax.utils.pytrees import Leaf, flatten_tree
from ratioflax.utils.sharding import call_with_auto_axes, find_explicit_mesh

type Mesh = jax.sharding.Mesh | AbstractMesh
type PartitionSpecs = tuple[P | None, ...]
"""The partition spec of each leaf of a state, or `None` where the compiler chooses it."""


@dataclass(frozen=True)
class ShardingStrategy:
    """Data parallelism on a mesh, optionally with a fully sharded state (FSDP).

    Attributes:
        mesh: The mesh, or `None` for a single device.
        shard_parameters: Whether to shard the state over a batch axis instead of replicating it.
    """

    mesh: Any = None
    shard_parameters: bool = False

    def __post_init__(self) -> None:
        if self.shard_parameters and self.mesh is None:
            raise ConfigError("shard_parameters=True requires a mesh, but mesh is None.")

    @classmethod
    def from_state(cls, state: object, mesh: Mesh | None, shard_parameters: bool = False) -> Self:
        """Returns the strategy on `mesh`, which defaults to the mesh that `state` is on."""
        shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(state))
        mesh = mesh or next((s.mesh for s in shardings if isinstance(s, NamedSharding)), None)
        return cls(mesh, shard_parameters)

    @property
    def batch_axes(self) -> tuple[str, ...]:
        """The mesh axes over which a step shards its batch."""
        return get_batch_axes(self.mesh.axis_names)

    @property
    def parameter_axis(self) -> str:
        """The mesh axis of `shard_parameters`: `fsdp` if the mesh has it, else the batch's axis."""
        return self.batch_axes[-1]

    @property
    def is_multiprocess(self) -> bool:
        """Whether the mesh has devices of other processes."""
        return isinstance(self.mesh, jax.sharding.Mesh) and self.mesh.is_multi_process

    @property
    def _blocks(self) -> BatchBlocks:
        return get_batch_blocks(self.mesh, self.batch_axes)

    @property
    def local_shard_count(self) -> int:
        """The number of batch shards of this process, which must divide the local batch size."""
        return len(self._blocks.local_indices) if self.is_multiprocess else self.global_shard_count

    @property
    def global_shard_count(self) -> int:
        """The number of batch shards of all processes, which must divide the global batch size."""
        if self.mesh is None:
            return 1
        axes = self._blocks.axes if self.is_multiprocess else self.batch_axes
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def get_local_indices(self, batch_size: int) -> NDArray[np.intp]:
        """Returns the indices of the examples that this process supplies to a global batch.

        `batch_size` is the global one, and must be divisible by `global_shard_count`.
        """
        indices = np.arange(batch_size)
        if not self.is_multiprocess:
            return indices
        block_indices = list(self._blocks.local_indices)
        return indices.reshape(self.global_shard_count, -1)[block_indices].ravel()

    def get_specs(self, state: object) -> PartitionSpecs:
        """Returns the partition spec of each leaf, as a tuple that `jit` can treat as static."""
        return () if self.mesh is None else tuple(map(self._choose_spec, jax.tree.leaves(state)))

    def get_shardings(self, tree: object, partitioning: Partitioning | None = None) -> Any:
        """Returns a `NamedSharding` for each leaf of an untraced tree, or `None` without a mesh.

        The leaves that `partitioning` annotates follow their annotations.
        """
        if self.mesh is None:
            return None
        if partitioning is not None:
            tree = partitioning.annotate_shapes(tree, self.mesh)
        return jax.tree.map(lambda x: NamedSharding(self.mesh, self._choose_spec(x) or P()), tree)

    def shard_tree[T](self, tree: T, partitioning: Partitioning | None = None) -> T:
        """Transfers `tree` to the mesh, with the shardings of `get_shardings`.

        Each process sends its devices only their shards.

        Raises:
            ConfigError: If the process-local arrays of `tree` differ among the processes.
        """
        if self.mesh is None:
            return tree

        def is_local(leaf: Leaf) -> bool:
            return self.is_multiprocess and not is_multiprocess_tree(leaf)

        def shard_leaf(leaf: Leaf, sharding: NamedSharding) -> object:
            if getattr(leaf, "sharding", None) == sharding:
                return leaf
            return (make_global_array if is_local(leaf) else jax.device_put)(leaf, sharding)

        local_leaves = [convert_leaf_to_numpy(x) for x in jax.tree.leaves(tree) if is_local(x)]
        if local_leaves and not is_replicated_across_processes(local_leaves):
            raise ConfigError(
                "The processes have different initial states. Build the model from the same seed "
                "in every process."
            )
        sharded: T = jax.tree.map(shard_leaf, tree, self.get_shardings(tree, partitioning))
        return sharded

    def shard_batch[T](self, batch: T, axis: int = 0) -> T:
        """Returns the global batch on the mesh to which this process contributes `batch`.

        The length of the batch axis `axis` must be the same in every process, and a multiple of
        `local_shard_count`. An array that already spans the processes is taken as global. Broadcast
        entries are replicated, so they must be equal in all processes.
        """
        if self.mesh is None:
            return batch
        sharding = NamedSharding(self.mesh, P(*[None] * axis, self.batch_axes))

        def shard_leaf(leaf: Leaf) -> object:
            if self.is_multiprocess and not is_multiprocess_tree(leaf):
                return self._blocks.make_global_batch(np.asarray(leaf), axis)
            if self.is_multiprocess and leaf.shape[axis] == 1:
                return leaf  # a replicated mask, beside one local example
            return jax.device_put(leaf, sharding)

        sharded: T = map_batch(shard_leaf, batch, self.replicate_array, axis)
        return sharded

    def replicate_array(self, array: Leaf) -> object:
        """Returns `array` on every device. A process-local one must be equal in all processes."""
        sharding = None if self.mesh is None else NamedSharding(self.mesh, P())
        if sharding is not None and self.is_multiprocess and not is_multiprocess_tree(array):
            return make_global_array(array, sharding)
        return jax.device_put(array, sharding)

    def get_local_batch[T](self, batch: T) -> T:
        """Returns this process's examples of `batch`: all of them, unless they span processes."""
        if not (self.is_multiprocess and is_multiprocess_tree(batch)):
            return batch
        get_examples: Any = self._blocks.get_local_batch if is_global_batch(batch) else np.asarray
        local_batch: T = map_batch(get_examples, batch, gather_global_array)
        return local_batch

    def constrain_batch[T](self, batch: T) -> T:
        """Constrains the batch axis to be sharded over `batch_axes`, in `call_partitioned`."""
        if self.mesh is None:
            return batch
        constrain_array = functools.partial(self._constrain_sharding, P(self.batch_axes))
        constrained: T = map_batch(constrain_array, batch)
        return constrained

    def call_partitioned[T](
        self,
        function: Callable[..., tuple[Any, T]],
        specs: PartitionSpecs | None,
        state: Any,
        *args: Any,
    ) -> tuple[Any, T]:
        """Traces `function(state, *args)`, which returns a new state and a result.

        The new state is sharded by `specs`, and must be `None` if `specs` is. The result is
        replicated. Explicit mesh axes are automatic inside `function`, since many gathers and
        reshapes would raise on them.
        """
        if self.mesh is None:
            if (mesh := find_explicit_mesh((state, args))) is None:
                return function(state, *args)
            strategy = ShardingStrategy(mesh)
            specs = None if specs is None else strategy.get_specs(state)
            return strategy.call_partitioned(function, specs, state, *args)

        out_specs = (None if specs is None else flatten_tree(state)[1].unflatten(specs)), P()
        if self.mesh.explicit_axes:
            return call_with_auto_axes(function, self.mesh, out_specs, state, *args)
        outputs: tuple[Any, T] = jax.tree.map(
            self._constrain_sharding, out_specs, function(state, *args), is_leaf=lambda x: x is None
        )
        return outputs

    def _choose_spec(self, leaf: Leaf) -> P | None:
        """Returns the spec that `leaf` has on this mesh, if it is sharded already.

        Otherwise `shard_parameters` shards its longest divisible axis. Any other leaf is
        replicated, or left to the compiler if it is traced on a mesh without explicit axes.
        """
        is_tracer = isinstance(leaf, jax.core.Tracer)
        sharding = jax.typeof(leaf).sharding if is_tracer else getattr(leaf, "sharding", None)
        if is_sharded_on(sharding, self.mesh):
            return sharding.spec
        shape = np.shape(leaf)
        divisible = [size for size in shape if size % self.mesh.shape[self.parameter_axis] == 0]
        if self.shard_parameters and divisible and math.prod(shape) > 2:  # raw PRNG keys have 2
            return P(*[None] * shape.index(max(divisible)), self.parameter_axis)
        return None if is_tracer and not self.mesh.explicit_axes else P()

    def _constrain_sharding[T](self, spec: P | None, tree: T) -> T:
        """Constrains every leaf of `tree` to `spec`, with all mesh axes automatic."""
        if spec is None:
            return tree
        auto_mesh = self.mesh.update(axis_types=(AxisType.Auto,) * len(self.mesh.axis_names))
        constrained: T = jax.lax.with_sharding_constraint(tree, NamedSharding(auto_mesh, spec))
        return constrained


def jit_partitioned(function: Callable[..., object]) -> Any:
    """Jits a function that returns no state, and traces it in `strategy.call_partitioned`.

    Its keyword-only parameters are static, and must include `strategy`.
    """

    @functools.wraps(function)
    def call_function(*args: object, **options: Any) -> object:
        call_partitioned = options["strategy"].call_partitioned
        return call_partitioned(lambda *x: (None, function(*x, **options)), None, *args)[1]

    return jax.jit(call_function, static_argnames=inspect.getfullargspec(function).kwonlyargs)
