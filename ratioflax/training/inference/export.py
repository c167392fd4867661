"""Export of a trained model as a function that needs only JAX."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, override

import jax
from jax import Array
from jax.experimental import multihost_utils

from ratioflax.data.frames import get_batch_column_names
from ratioflax.errors import ConfigError
from ratioflax.objective.conversion import ObjectiveLike
from ratioflax.objective.core import get_output_heads
from ratioflax.training.head_recording import split_heads
from ratioflax.training.inference.predict import (
    Predictions,
    compute_batch_predictions,
    prepare_prediction,
)
from ratioflax.training.state import FlaxState, adapt_state, get_evaluation_state
from ratioflax.utils.arrays import Values
from ratioflax.utils.pytrees import flatten_tree
from ratioflax.utils.units import is_quantity, split_unit

_MAX_SERIALIZED_BYTES = 2**31 - 1  # the limit of FlatBuffers, in which JAX serialises an export


def export(
    state: FlaxState, loss: ObjectiveLike | None, sample_inputs: object, scale: Values | None = None
) -> jax.export.Exported:
    """Exports `predict` for any batch size, to run on a CPU, GPU or TPU with JAX alone.

    Quantities become unitless arrays: inputs in the sample's units, and predictions in the units
    that `predict` returns. Named tuples and dataclasses become dicts of their fields, since a
    server lacks their classes.

    Args:
        state: The model.
        loss: As for `predict`.
        sample_inputs: Inputs of shape `[N, ...]` with N ≥ 1, which define the structure, the other
            axes and the dtypes.
        scale: A sample of shape `[N]` of the examples' scales, if the model was trained with them.

    Returns:
        An object whose `call(inputs)` predicts, or `call(inputs, scale)` if `scale` was passed
        here. Its `serialize()` returns bytes that include the parameters.

    Raises:
        ConfigError: As for `predict`, or if the parameters and other variables exceed 2 GiB.
        ShapeError: If the outputs have no batch axis.

    Examples:
        >>> import optax
        >>> from flax import linen
        >>> state = rf.create_state(linen.Dense(1), optax.sgd(0.1), jnp.zeros((1, 4)))
        >>> exported = rf.export(state, rf.get_loss("lpre", link="exp"), jnp.zeros((1, 4)))
        >>> exported.call(jnp.zeros((5, 4))).shape
        (5, 1)
    """
    recorded = split_heads(state)[1]
    for path, names in get_batch_column_names({"inputs": sample_inputs}) or ():
        expected = dict((recorded and recorded.column_names) or ()).get(path, names)
        if names != expected:
            raise ConfigError(
                f"An exported function takes arrays, so the columns of `{path}` must be in the "
                f"order of training, {list(expected)}, but they are {list(names)}."
            )
    state, objective, data = prepare_prediction(state, loss, sample_inputs, scale)
    sample, heads = data.read_examples(slice(1)), get_output_heads(objective)
    keys = [key for key in ("inputs", "scale") if key in sample]
    state = adapt_state(state)
    byte_count = sum(x.nbytes for x in jax.tree.leaves((state.params, state.variables)))
    if byte_count > _MAX_SERIALIZED_BYTES:
        raise ConfigError(
            f"The model's variables take {byte_count / 2**30:.2f} GiB, and an export can contain "
            "at most 2 GiB. Serve the model from a checkpoint, with load_params and predict."
        )
    # The parameters become constants of the exported function, which needs no optimiser state.
    state = jax.tree.map(_gather_to_host, get_evaluation_state(state).replace(opt_state=None))
    _, structure = flatten_tree([sample[key] for key in keys])

    def serve_predictions(*arguments: object) -> Predictions:
        batch = dict(zip(keys, structure.unflatten(jax.tree.leaves(arguments)), strict=True))
        device_state = jax.tree.map(jax.numpy.asarray, state)
        return _strip_units(compute_batch_predictions(device_state, heads, batch))

    return export_with_symbolic_batch(serve_predictions, [_strip_units(sample[k]) for k in keys])


def export_with_symbolic_batch(
    function: Callable[..., Predictions], samples: Sequence[object]
) -> jax.export.Exported:
    """Exports `function` for all platforms, for arguments like `samples` of any batch size."""
    (batch_size,) = jax.export.symbolic_shape("batch")

    def make_abstract_array(x: Array) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        return jax.ShapeDtypeStruct((batch_size, *x.shape[1:]), dtype)

    leaves, structure = flatten_tree(list(samples))
    leaf_indices = _convert_containers(structure.unflatten(range(len(leaves))))

    def call_function(*arguments: object) -> Predictions:
        by_index = dict(zip(jax.tree.leaves(leaf_indices), jax.tree.leaves(arguments), strict=True))
        original_arguments = structure.unflatten(by_index[i] for i in range(len(leaves)))
        return _convert_containers(function(*original_arguments))

    exporter = jax.export.export(jax.jit(call_function), platforms=["cpu", "cuda", "tpu"])
    exported = exporter(*jax.tree.map(lambda i: make_abstract_array(leaves[i]), leaf_indices))
    return _Exported(**{x.name: getattr(exported, x.name) for x in dataclasses.fields(exported)})


class _Exported(jax.export.Exported):
    """An export that also accepts the sample's own containers, until it is serialised."""

    @override
    def call(self, *args: object, **kwargs: object) -> Any:
        return super().call(*_convert_containers(args), **kwargs)  # type: ignore[no-untyped-call]


def _convert_containers(tree: Any) -> Any:
    """Replaces each pytree node that JAX can't serialise by a dict of its children."""
    if tree is None or not jax.tree_util.is_tree_node(type(tree)):
        return tree
    children, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    if type(tree) in (tuple, list, dict):
        return jax.tree.unflatten(structure, [_convert_containers(x) for _, x in children])
    return {jax.tree_util.keystr(k, simple=True): _convert_containers(x) for k, x in children}


def _gather_to_host(leaf: Array) -> object:
    if getattr(leaf, "is_fully_addressable", True):
        return jax.device_get(leaf)
    return multihost_utils.process_allgather(leaf, tiled=True)


def _strip_units(tree: object) -> object:
    return jax.tree.map(lambda x: split_unit(x)[0], tree, is_leaf=is_quantity)
