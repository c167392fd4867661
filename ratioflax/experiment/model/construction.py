"""Construction of a run's model and training state, and the wrapper that calls the model."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx
from flax.errors import FlaxError
from jax import Array
from jax.sharding import Mesh

from ratioflax.errors import ConfigError, ShapeError, make_unknown_name_error
from ratioflax.experiment.config.imports import ImportedFunction, import_function
from ratioflax.experiment.datasets.interface import DataAdapter
from ratioflax.experiment.datasets.selection import get_dataset_class
from ratioflax.experiment.model.fitted_heads import FittedHead
from ratioflax.experiment.model.predictor import ColumnPredictor, Predictor
from ratioflax.experiment.model.specs import ModelSpec, make_model_spec
from ratioflax.experiment.run_metadata import PyTree, RunMetadata
from ratioflax.models.modes import call_model
from ratioflax.training.create_state import create_state
from ratioflax.utils.units import convert_to_unit, is_quantity, parse_unit, split_unit
from ratioflax.utils.validation import call_with_config_arguments
from ratioflax_registry.signatures import get_signature


def create_predictor(
    metadata: RunMetadata,
    optimizer: optax.GradientTransformation,
    sample_inputs: PyTree = None,
    mesh: Mesh | None = None,
    model: str | ImportedFunction | None = None,
) -> Predictor:
    """Returns a run's predictor, with its state at step 0.

    Args:
        metadata: The run.
        optimizer: The optimiser.
        sample_inputs: A batch of inputs. By default, one example that matches `input_spec`.
        mesh: The devices to create the state on.
        model: A constructor or its import path, to use instead of a custom `model.name`.
    """
    config, spec = metadata.config, make_model_spec(metadata.config.model)
    adapter = get_dataset_class(config.data).adapter_class(metadata)
    constructor = spec.find_constructor(metadata.policy, model)
    call = import_function(config.model.call, "model.call") if config.model.call else call_model
    sample_inputs = metadata.make_sample_inputs(sample_inputs)

    inferred_arguments = spec.infer_arguments(adapter, sample_inputs)
    user_arguments = {k: v for k, v in config.model.to_dict().items() if k not in ("name", "call")}
    is_nnx_class = isinstance(constructor, type) and issubclass(constructor, nnx.Module)
    signature = get_signature(constructor.__init__ if is_nnx_class else constructor)

    def build_module() -> linen.Module | nnx.Module:
        offered = inferred_arguments | {"rngs": nnx.Rngs(config.train.seed)}
        arguments = {key: value for key, value in offered.items() if key in signature.parameters}
        name = config.model.name
        module = call_with_config_arguments(constructor, name, arguments | user_arguments)
        if not isinstance(module, linen.Module | nnx.Module):
            raise ConfigError(f"{name} must return a Linen or NNX module.")
        return module

    is_nnx = is_nnx_class or (not isinstance(constructor, type) and _returns_nnx(build_module))
    state = create_state(
        cast(Callable[[], nnx.Module], build_module) if is_nnx else build_module(),
        optimizer,
        sample_inputs,
        config.train.seed,
        mesh=mesh,
        shard_parameters=mesh is not None and config.parallel.shard_parameters,
        call=ModelWrapper(metadata, spec, adapter, call),
        frozen=config.train.frozen,
        ema=config.train.ema,
        rules=config.parallel.rules or None,
    )
    return (ColumnPredictor if metadata.is_columnar else Predictor)(metadata, state)


def _returns_nnx(build_module: Callable[[], object]) -> bool:
    """Returns whether a factory builds an NNX module. It is traced, so it allocates nothing."""
    results = []
    jax.eval_shape(lambda: results.append(isinstance(build_module(), nnx.Module)))
    return results[0]


@dataclass(frozen=True, eq=False, repr=False)
class ModelWrapper:
    """A run's `call` for `create_state`: prepares the inputs, and maps the outputs to heads.

    Attributes:
        metadata: The run.
        spec: Its kind of model.
        adapter: Its kind of data.
        call: The function `(model, inputs, train)` that calls the model.
    """

    metadata: RunMetadata
    spec: ModelSpec
    adapter: DataAdapter
    call: ImportedFunction

    def __call__(self, model: linen.Module | nnx.Module, inputs: PyTree, train: bool) -> PyTree:
        """Returns the outputs as the losses take them: one array, or a mapping by output key."""
        inputs = self.spec.prepare_inputs(self.adapter, inputs)
        try:
            outputs = self.call(model, inputs, train)
        except (TypeError, FlaxError) as error:  # what JAX and Flax raise for a wrong shape
            shapes = jax.tree.map(lambda x: f"(batch, {str(x.shape[1:])[1:]}", inputs)
            raise ShapeError(f"The model fails on inputs of shape {shapes}: {error}") from error
        has_matrix_outputs = self.spec.has_matrix_outputs or self.adapter.has_matrix_outputs
        if has_matrix_outputs and not isinstance(outputs, Mapping):
            outputs = self._split_matrix(outputs, train)
        if not isinstance(outputs, Mapping):
            return self._shift_shared_output(outputs)
        if not self.metadata.config.objective:
            raise ShapeError(
                f"The model returns the outputs {list(outputs)}, but `loss` takes one array. Set "
                "an `objective` with a term for each."
            )
        shifted = dict(outputs)
        for name, head in self.metadata.heads.items():
            key = self.metadata.get_output_key(name)
            if key not in outputs:
                raise make_unknown_name_error(f"output for the term {name}:", key, outputs)
            shifted[key] = self._shift_output(outputs[key], head)
        return shifted

    def _split_matrix(self, outputs: Array, train: bool) -> PyTree:
        """Splits outputs of shape `[B, columns]` or `[B, members, columns]` among the heads."""
        metadata, shapes = self.metadata, self.metadata.output_shapes
        sizes = [math.prod(shape) for shape in shapes.values()]
        outputs = outputs[:, None] if outputs.ndim == 1 else outputs
        if outputs.shape[-1] != sum(sizes) or (outputs.ndim > 2 and not train):
            raise ShapeError(
                f"The model's outputs must have the shape (batch, {sum(sizes)}): each target's "
                f"prediction, then any quantiles. They have the shape {outputs.shape}."
            )
        # The element-wise losses of a columnar run broadcast over the members. Nothing else does.
        if outputs.ndim > 2 and (not metadata.is_columnar or metadata.config.function_paths):
            outputs = outputs.mean(axis=1)
        blocks = jnp.split(outputs, np.cumsum(sizes)[:-1], axis=-1)
        head_outputs = {
            name: block.reshape(*block.shape[:-1], *shape)
            for (name, shape), block in zip(shapes.items(), blocks, strict=True)
        }
        if len(shapes) == 1 and not any(term.output for term in metadata.config.terms.values()):
            return next(iter(head_outputs.values()))
        owners = metadata.output_owners
        return {metadata.get_output_key(name): head_outputs[owners[name]] for name in owners}

    def _shift_shared_output(self, output: PyTree) -> PyTree:
        """Shifts the model's only output, for which all the heads must agree."""
        heads = self.metadata.heads
        if not heads:
            return output
        variants = {(h.target, h.loss["link"], str(h.loss["output_scale"])) for h in heads.values()}
        if len(variants) > 1:
            raise ShapeError(
                f"The terms {list(heads)} differ in their target, link or scale, so the model "
                "must return a mapping with an output for each. It returns one array."
            )
        return self._shift_output(output, next(iter(heads.values())))

    def _shift_output(self, output: Array, head: FittedHead) -> Array:
        if not isinstance(split_unit(output)[0], Array):
            raise ShapeError(
                f"The model must return an array or a mapping, not a {type(output).__name__}."
            )
        if is_quantity(output):  # it is the prediction itself, so this inverts `output_scale`
            unit = self.metadata.config.data.get_unit(head.target)
            if unit is None or not head.is_additive:
                raise ConfigError("A model that returns units needs data.unit and link=identity.")
            output = convert_to_unit(output, parse_unit(unit), "The model's output")
            output = output[:, None] if output.ndim == 1 else output
            return output / np.array(head.loss["output_scale"], np.float32, ndmin=output.ndim)
        is_columnar = self.metadata.is_columnar
        if output.ndim == 1 and (is_columnar or head.target_shape):
            output = output[:, None]
        has_wrong_columns = is_columnar and output.shape[-1] != head.column_count
        if has_wrong_columns or len(head.shift) not in (1, output.shape[-1]):
            raise ShapeError(
                f"The model's output has the shape {output.shape}, but each example's must have "
                f"the shape {head.get_output_shape()}."
            )
        if not any(head.shift):
            return output
        return output + np.array(head.shift, np.float32, ndmin=output.ndim)
