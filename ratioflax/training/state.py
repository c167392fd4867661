"""`TrainState`, and the adapter through which the library reads a plain Flax `TrainState`."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self, override

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization, struct
from flax.training import train_state
from jax import Array

from ratioflax.errors import ConfigError
from ratioflax.models.interface import ModelAdapter, ModelCall, Variables
from ratioflax.models.linen import LinenModel
from ratioflax.models.nnx import NNXModel
from ratioflax.models.parameter_paths import drop_frozen, merge_frozen
from ratioflax.objective.recorded_heads import RecordedHeads
from ratioflax.parallel.partitioning import Partitioning
from ratioflax.training import averaging
from ratioflax.utils.pytrees import cast_tree_like, is_prng_key

FlaxState = train_state.TrainState

Params = Any
"""A pytree of parameters, or of their gradients."""

_KEY_FIELDS = ("key", "rng", "dropout_key", "dropout_rng")
_OVERWRITTEN_COLLECTION = "_overwrite_with_gradient"


class TrainState(FlaxState):
    """Flax's `TrainState` for a Linen or NNX model, as returned by `create_state`.

    `replace` keeps the average consistent, unless it is passed `average` too. New `params` or
    `variables` restart it, or update it if they come with `step=state.step + 1`.

    Attributes:
        params: All the parameters, including frozen ones, as nested dicts of arrays.
        variables: The model's other collections, such as `batch_stats`.
        key: The PRNG key data from which each step's key is derived.
        average: The parameters to evaluate with, where those aren't `params`: the exponential
            moving average of `ema`, or a schedule-free optimiser's evaluation parameters.
        average_statistics: The `batch_stats` that belong to `average`, except the frozen ones.
        call: As passed to `create_state`.
        frozen: The paths of the parameters and statistics that training doesn't update.
        ema: As passed to `create_state`.
        partitioning: The model's sharding annotations and the `rules`, if there are any.
        heads: How the outputs become predictions, once training or `record_heads` has recorded it.

    Examples:
        >>> import optax
        >>> from flax import linen
        >>> state = rf.create_state(linen.Dense(1), optax.sgd(0.1), jnp.ones((1, 4)))
        >>> state.model(jnp.ones((8, 4))).shape
        (8, 1)
        >>> int(state.apply_gradients(grads=state.params).step)
        1
    """

    variables: Variables
    key: Array
    average: Params | None = None
    average_statistics: Variables | None = None
    call: ModelCall | None = struct.field(pytree_node=False, default=None)
    frozen: frozenset[str] = struct.field(pytree_node=False, default=frozenset())
    ema: float | None = struct.field(pytree_node=False, default=None)
    partitioning: Partitioning | None = struct.field(pytree_node=False, default=None)
    heads: RecordedHeads | None = struct.field(pytree_node=False, default=None)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)  # type: ignore[no-untyped-call]
        del cls.replace  # Flax defines it on each subclass, which would hide `_replace_fields`

    @property
    def model(self) -> Any:
        """The trained model in evaluation mode: a new NNX module, or the bound Linen one."""
        variables = collect_variables(self, training=False)
        return get_model_adapter(self).build_module(variables, get_step_key(self))

    @override
    def apply_gradients(self, *, grads: Params, **changes: object) -> Self:
        """Takes one optimiser step as Flax's method does, and respects `frozen` and `ema`.

        Args:
            grads: Gradients with the structure and shapes of `params`.
            **changes: Other fields to replace, such as the `variables` of the forward pass.

        Returns:
            The updated state.
        """
        variables = changes.pop("variables", None)
        return apply_update(self, drop_frozen(grads, self.frozen), variables).replace(**changes)

    def _collect_variables(self) -> Variables:
        """Returns all the collections that the model is applied to."""
        return {"params": self.params, **self.variables}


def _replace_fields[State: TrainState](state: State, /, **changes: Any) -> State:
    """Returns `state` with the `changes`, and with an average that is consistent with them."""
    if "average" in changes and changes["average"] is None:
        changes["average_statistics"] = None
    new_state = dataclasses.replace(state, **changes)
    if "average" in changes or not changes.keys() & {"params", "variables", "ema", "tx"}:
        return new_state
    leaves = jax.tree.leaves((new_state.params, new_state.variables))
    if not new_state.params or not all(isinstance(x, Array | np.ndarray) for x in leaves):
        return new_state  # a template, such as a tree of shardings
    if state.average is None or (state.ema is None) != (new_state.ema is None):
        return reset_average(new_state) if changes.keys() & {"ema", "tx"} else new_state
    fields, params = {}, get_trainable_params(new_state)
    if "params" in changes:
        fields["average"] = _widen_dtypes(params)
    if "variables" in changes and "average_statistics" not in changes:
        fields["average_statistics"] = copy_trainable_statistics(new_state)
    if "params" in changes and "opt_state" not in changes and np.ndim(state.step) == 0:
        arguments = params, state.opt_state, state.step == 0
        fields["opt_state"] = averaging.restart_schedule_free_states(*arguments)
    restarted = dataclasses.replace(new_state, **fields)
    if "step" not in changes or np.ndim(state.step) or _get_shapes(restarted) != _get_shapes(state):
        return restarted
    updated = _update_average(state, new_state, fields.get("average_statistics"))
    select = functools.partial(jnp.where, new_state.step == state.step + 1)
    fields = {k: jax.tree.map(select, getattr(updated, k), v) for k, v in fields.items()}
    return dataclasses.replace(new_state, **fields)


def _get_shapes(state: TrainState) -> list[object]:
    return [(path, np.shape(leaf)) for path, leaf in jax.tree.leaves_with_path(state)]


TrainState.replace = _replace_fields  # type: ignore[method-assign,assignment]


class _AdaptedFlaxState(TrainState):
    """A plain Flax state's fields, under the names that `TrainState` has for them."""

    @override
    def _collect_variables(self) -> Variables:
        # Many programs store the whole result of `init` as a plain state's parameters.
        is_wrapped = isinstance(self.params, Mapping) and set(self.params) == {"params"}
        return {"params": self.params["params"] if is_wrapped else self.params, **self.variables}


def reject_overwritten_collection(variables: object) -> None:
    """Raises `ConfigError` for the collection that Flax's FP8 layers update by their gradient."""
    if isinstance(variables, Mapping) and _OVERWRITTEN_COLLECTION in variables:
        raise ConfigError(
            f"The model has the collection {_OVERWRITTEN_COLLECTION!r}, as Flax's FP8 layers do, "
            "and ratioflax doesn't update it. Use the default dot_general with dtype=jnp.bfloat16, "
            "or call the loss in a training step of your own."
        )


def _restore_state_dict(template: TrainState, state_dict: dict[str, Any]) -> TrainState:
    """Restores as `flax.serialization` does, also from a dict without `average_statistics`."""
    fields = dict(vars(template))
    if "average_statistics" not in state_dict:
        fields["average_statistics"], state_dict = None, state_dict | {"average_statistics": None}
    # The subclass still has Flax's own functions.
    return TrainState(
        **vars(serialization.from_state_dict(_AdaptedFlaxState(**fields), state_dict))
    )


serialization.register_serialization_state(
    TrainState,
    lambda state: serialization.to_state_dict(_AdaptedFlaxState(**vars(state))),
    _restore_state_dict,
    override=True,
)


def adapt_state(state: FlaxState) -> TrainState:
    """Returns any Flax state as a `TrainState`, with its `batch_stats` and its key field if any."""
    if isinstance(state, TrainState):
        return state
    reject_overwritten_collection(state.params)
    statistics = getattr(state, "batch_stats", None)
    keys = (getattr(state, name, None) for name in _KEY_FIELDS)
    return _AdaptedFlaxState(
        step=state.step,
        apply_fn=state.apply_fn,
        params=state.params,
        tx=state.tx,
        opt_state=state.opt_state,
        variables={} if statistics is None else {"batch_stats": statistics},
        key=next((key for key in keys if key is not None), None),  # type: ignore[arg-type]
    )


def unadapt_state[State: FlaxState](adapted: TrainState, original: State) -> State:
    """Inverts `adapt_state`: returns the values of `adapted` in the class of `original`."""
    if not isinstance(adapted, _AdaptedFlaxState):
        return adapted  # type: ignore[return-value]
    fields = {"step": adapted.step, "params": adapted.params, "opt_state": adapted.opt_state}
    return original.replace(**fields, **adapted.variables)


def get_model_adapter(state: TrainState) -> ModelAdapter:
    """Returns the state's model, behind the interface that Linen and NNX share."""
    return state.apply_fn if isinstance(state.apply_fn, NNXModel) else LinenModel(state.apply_fn)


def get_trainable_params(state: TrainState) -> Params:
    """Returns the parameters that have a gradient, with `None` for the frozen ones."""
    return drop_frozen(state.params, state.frozen)


def merge_trainable_params(state: TrainState, trainable: Params) -> Params:
    """Returns `trainable` together with the state's frozen parameters."""
    return merge_frozen(trainable, state.params, state.frozen)


def get_evaluation_params(state: TrainState) -> Params:
    """Returns the parameters for evaluation, prediction and export."""
    if state.average is None:
        return state.params
    return merge_trainable_params(state, cast_tree_like(state.average, get_trainable_params(state)))


def get_evaluation_state[State: TrainState](state: State) -> State:
    """Returns the state without an average, whose values replace its parameters and statistics."""
    if state.average is None:
        return state
    variables = dict(state.variables)
    if state.average_statistics is not None:
        statistics = state.average_statistics, variables["batch_stats"]
        variables["batch_stats"] = merge_frozen(*statistics, state.frozen)
    params = get_evaluation_params(state)
    return state.replace(params=params, variables=variables, average=None)


def collect_variables(state: TrainState, *, training: bool) -> Variables:
    """Returns all the collections that the model is applied to, in training or in evaluation."""
    return (state if training else get_evaluation_state(state))._collect_variables()


def get_step_key(state: TrainState) -> Array:
    """Returns the PRNG key of the current step. A plain state without a key has the seed 0."""
    key = jax.random.key(0) if state.key is None else state.key
    key = key if is_prng_key(key) else jax.random.wrap_key_data(key)
    return jax.random.fold_in(key, state.step)


def apply_update[State: TrainState](
    state: State, grads: Params, variables: Any = None, **extra_args: object
) -> State:
    """Returns the state after one optimiser step, which gets `extra_args` if it accepts them.

    `variables`, if any, replace the state's. Their statistics are averaged as the parameters are,
    which approximates the statistics of the average where no batch is available to measure them.
    """
    params = get_trainable_params(state)
    optimizer = optax.with_extra_args_support(state.tx)
    updates, opt_state = optimizer.update(grads, state.opt_state, params, **extra_args)
    new_state = dataclasses.replace(
        state,
        step=state.step + 1,
        params=merge_trainable_params(state, optax.apply_updates(params, updates)),
        opt_state=cast_tree_like(opt_state, state.opt_state),
        variables=state.variables if variables is None else variables,
    )
    if state.average is None:
        return new_state
    statistics = None if variables is None else copy_trainable_statistics(new_state)
    return _update_average(state, new_state, statistics)


def get_ema_rates(old_state: TrainState, new_state: TrainState) -> Params:
    """Returns each parameter's weight in the average after a step, or `None` without `ema`."""
    if not new_state.ema:
        return None
    arguments = old_state.average, new_state.step, old_state.opt_state, new_state.opt_state
    return averaging.compute_ema_rates(new_state.ema, *arguments)


def _update_average[State: TrainState](
    old_state: State, new_state: State, statistics: Variables | None
) -> State:
    """Returns `new_state` with its parameters, and `statistics` if any, added to the average."""

    def interpolate_leaf(old: Array, new: Array, rate: Array) -> Array:
        return old + rate * (new - old)

    average, rates = _get_unaveraged_params(new_state), get_ema_rates(old_state, new_state)
    if rates is not None:
        average = jax.tree.map(interpolate_leaf, old_state.average, average, rates)
    new_state = new_state.replace(average=cast_tree_like(average, old_state.average))
    if statistics is None or (old_statistics := old_state.average_statistics) is None:
        return new_state
    if rates is not None:
        interpolate = functools.partial(interpolate_leaf, rate=optax.tree.max(rates))
        statistics = jax.tree.map(interpolate, old_statistics, statistics)
    return new_state.replace(average_statistics=cast_tree_like(statistics, old_statistics))


def reset_average[State: TrainState](state: State) -> State:
    """Restarts the state's average from its parameters and statistics, if it uses one."""
    params = get_trainable_params(state)
    if state.ema is None and not averaging.find_schedule_free_states(params, state.opt_state):
        return state.replace(average=None)
    average = _widen_dtypes(_get_unaveraged_params(state))
    return state.replace(average=average, average_statistics=copy_trainable_statistics(state))


def copy_trainable_statistics(state: TrainState) -> Variables | None:
    """Returns a copy of the `batch_stats` that aren't frozen, or `None` if there are none."""
    statistics = drop_frozen(state.variables.get("batch_stats", {}), state.frozen)
    return jax.tree.map(jnp.copy, statistics) if jax.tree.leaves(statistics) else None


def _widen_dtypes(params: Params) -> Params:
    """Returns a copy in float32 or wider, since small updates would round away in bfloat16."""
    return jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x, jnp.float32)), params)


def _get_unaveraged_params(state: TrainState) -> Params:
    """Returns the trainable parameters as they would be evaluated without `ema`."""
    return averaging.compute_schedule_free_params(get_trainable_params(state), state.opt_state)
