"""`create_state`: initialises the training state from a model and an optimiser."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx
from jax import Array

from ratioflax.data.batches import load_batch, normalize_batch, take_examples
from ratioflax.errors import ConfigError
from ratioflax.models.interface import CallMode, ModelCall, Module, Variables
from ratioflax.models.linen import initialize_variables
from ratioflax.models.nnx import NNXModel, get_path_aliases, reject_fixed_batch_statistics
from ratioflax.models.parameter_paths import find_frozen_paths
from ratioflax.parallel.partitioning import (
    AxisRules,
    AxisRulesLike,
    Partitioning,
    get_linen_annotations,
    get_nnx_annotations,
    is_partitioned_box,
    normalize_axis_rules,
)
from ratioflax.parallel.sharding_strategy import Mesh, ShardingStrategy
from ratioflax.training.state import (
    TrainState,
    get_trainable_params,
    reject_overwritten_collection,
    reset_average,
)
from ratioflax.training.state_transfer import copy_aliased_leaves, shard_state


def create_state(
    model: Module | Callable[[], nnx.Module],
    optimizer: optax.GradientTransformation,
    sample_inputs: object = None,
    seed: int = 0,
    *,
    call: ModelCall | None = None,
    frozen: str | Iterable[str] = (),
    ema: float | None = None,
    mesh: Mesh | None = None,
    shard_parameters: bool = False,
    rules: AxisRulesLike | None = None,
) -> TrainState:
    """Initialises the training state of a Linen or an NNX model.

    The model is called as `model(inputs)`. If its signature has `train`, `training`,
    `is_training`, `deterministic`, `inference` or `use_running_average`, that is set for the mode.

    Args:
        model: A Linen model, an NNX model, which isn't modified, or a function that returns an NNX
            model. With a mesh, a Linen model or a function is initialised directly in shards.
        optimizer: Any Optax optimiser.
        sample_inputs: Inputs of shape `[N, ...]` with N ≥ 1, to initialise a Linen model from.
        seed: Seeds a Linen model's initialisation, and any model's dropout.
        call: `call(model, inputs, train)` returns the outputs, for a model with another signature.
            It gets the NNX model, or the bound Linen one.
        frozen: `fnmatch` patterns on paths such as `backbone/dense/kernel`. What they match gets
            no gradient, optimiser state or weight decay, and its BatchNorm keeps its statistics.
            A shared NNX variable matches under any of its paths.
        ema: The decay of an exponential moving average of the parameters, such as 0.999.
            Evaluation, prediction, `state.model` and export then use the average. With BatchNorm,
            each step runs one more forward pass, for the statistics of the average.
        mesh: The mesh to create the state on. Flax's `with_partitioning` and
            `with_logical_partitioning` shard a parameter, and its optimiser state with it.
        shard_parameters: Shards the other parameters and their optimiser state (FSDP) over the
            mesh's `fsdp` axis, or else over its data axis.
        rules: The mesh axes for each logical axis, such as `{"embed": "model"}`, or Flax's list of
            pairs. By default, those of an enclosing `linen.logical_axis_rules`.

    Returns:
        The state at step 0.

    Raises:
        ConfigError: If a pattern matches nothing, an NNX BatchNorm that isn't frozen has
            `use_running_average=True`, or the model is from Equinox or has Flax's FP8 layers.

    Examples:
        >>> import optax
        >>> from flax import linen
        >>> x = jnp.ones((1, 4))
        >>> state = rf.create_state(linen.Dense(1), optax.adam(0.01), x, frozen="bias")
        >>> state.params["kernel"].shape, set(state.frozen)
        ((4, 1), {'bias'})
    """
    if ema is not None and not 0 < ema < 1:
        raise ConfigError(f"ema is a decay between 0 and 1, such as 0.999, but got {ema!r}.")
    strategy = ShardingStrategy(mesh, shard_parameters)
    if rules is None:
        axis_rules = normalize_axis_rules(linen.get_logical_axis_rules())
    else:
        axis_rules = normalize_axis_rules(rules, mesh)
    init_key, step_key = jax.random.split(jax.random.key(seed))
    if isinstance(model, linen.Module):
        initial = _initialize_linen(model, sample_inputs, init_key, call, strategy, axis_rules)
    elif isinstance(model, nnx.Module):
        initial = _initialize_nnx(model, strategy, axis_rules)
    else:
        initial = _initialize_from_factory(model, strategy, axis_rules)
    reject_overwritten_collection(initial.variables)
    frozen_paths = find_frozen_paths(frozen, initial.variables, get_path_aliases(initial.apply_fn))
    if initial.nnx_module is not None:
        reject_fixed_batch_statistics(initial.nnx_module, frozen_paths)
    variables = dict(initial.variables)
    state = TrainState(
        step=jnp.zeros((), jnp.int32),
        apply_fn=initial.apply_fn,
        params=variables.pop("params", {}),
        tx=optimizer,
        opt_state=None,
        variables=variables,
        key=jax.random.key_data(step_key),
        call=call,
        frozen=frozen_paths,
        ema=ema,
        partitioning=None if initial.partitioning == Partitioning() else initial.partitioning,
    )
    if frozen_paths and not jax.tree.leaves(get_trainable_params(state)):
        raise ConfigError(f"frozen={frozen!r} matches every parameter, so nothing would train.")
    state = reset_average(reset_optimizer_state(state, strategy))
    return copy_aliased_leaves(shard_state(state, strategy))


def reset_optimizer_state(state: TrainState, strategy: ShardingStrategy) -> TrainState:
    """Reinitialises the optimiser state, with each moment sharded as its parameter is."""
    params = get_trainable_params(state)
    if strategy.mesh is None:
        return copy_aliased_leaves(state.replace(opt_state=state.tx.init(params)))
    params_by_path = dict(jax.tree.leaves_with_path(params))

    def get_sharding(path: tuple[object, ...], leaf: Array) -> object:
        candidates = (params_by_path.get(path[start:]) for start in range(len(path) + 1))
        param = next((x for x in candidates if x is not None and x.shape == leaf.shape), leaf)
        return strategy.get_shardings(param)

    shardings = jax.tree.map_with_path(get_sharding, jax.eval_shape(state.tx.init, params))
    return state.replace(opt_state=jax.jit(state.tx.init, out_shardings=shardings)(params))


class _InitializedModel(NamedTuple):
    """A model's structure, its initial variables, and how they are sharded."""

    apply_fn: Callable[..., object]
    variables: Variables
    partitioning: Partitioning
    nnx_module: nnx.Module | None = None


def _initialize_linen(
    model: linen.Module,
    sample_inputs: object,
    key: Array,
    call: ModelCall | None,
    strategy: ShardingStrategy,
    rules: AxisRules,
) -> _InitializedModel:
    if sample_inputs is None:
        raise ConfigError("A Linen model needs sample_inputs, such as x[:1], to be initialised.")

    @jax.jit
    def initialize_boxed(key: Array, inputs: object) -> Variables:
        return initialize_variables(model, inputs, CallMode(False, call=call, key=key))

    def unbox_variables(variables: Variables) -> Variables:
        def unbox_node(node: object) -> object:
            return node.value if isinstance(node, linen.Partitioned) else node

        return dict(jax.tree.map(unbox_node, variables, is_leaf=is_partitioned_box))

    sample = load_batch(take_examples(normalize_batch({"inputs": sample_inputs}), slice(1)))
    arguments = jax.device_get(key), sample["inputs"]
    shapes = initialize_boxed.eval_shape(*arguments)
    partitioning = Partitioning(get_linen_annotations(shapes), rules)
    shardings = strategy.get_shardings(unbox_variables(shapes), partitioning)
    initialize = jax.jit(lambda *x: unbox_variables(initialize_boxed(*x)), out_shardings=shardings)
    return _InitializedModel(model.apply, initialize(*arguments), partitioning)


def _initialize_nnx(
    model: nnx.Module, strategy: ShardingStrategy, rules: AxisRules
) -> _InitializedModel:
    apply_fn, variables = NNXModel.from_module(model)
    partitioning = Partitioning(get_nnx_annotations(model), rules)
    # A step may donate the variables, so the user's model must not share them.
    variables = jax.tree.map(jnp.copy, strategy.shard_tree(variables, partitioning))
    return _InitializedModel(apply_fn, variables, partitioning, model)


def _is_equinox(model: object) -> bool:
    return any(base.__module__.partition(".")[0] == "equinox" for base in type(model).__mro__)


def _initialize_from_factory(
    factory: object, strategy: ShardingStrategy, rules: AxisRules
) -> _InitializedModel:
    def build_model() -> nnx.Module:
        with nnx.use_eager_sharding(False):  # the rules and the mesh are applied below
            model = factory() if callable(factory) and not _is_equinox(factory) else factory
        if _is_equinox(model):
            raise ConfigError(
                f"{type(model).__name__} is an Equinox module, and create_state takes only Flax's "
                "NNX and Linen models. Port it, or call the loss in a training step of your own."
            )
        if not isinstance(model, nnx.Module):
            raise ConfigError(
                "The model must be an NNX or Linen module, or a function that returns an NNX "
                f"module, but got {model!r}."
            )
        return model

    if strategy.mesh is None:
        return _initialize_nnx(build_model(), strategy, rules)
    traced: list[_InitializedModel] = []

    @jax.jit
    def build_variables() -> Variables:
        model = build_model()
        apply_fn, variables = NNXModel.from_module(model)
        partitioning = Partitioning(get_nnx_annotations(model), rules)
        traced.append(_InitializedModel(apply_fn, {}, partitioning, model))
        return variables

    shapes = build_variables.eval_shape()
    shardings = strategy.get_shardings(shapes, traced[0].partitioning)
    return traced[0]._replace(variables=jax.jit(build_variables, out_shardings=shardings)())
