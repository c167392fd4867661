"""The optimiser's step for any class of state, including one that overrides `apply_gradients`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import optax

from ratioflax.errors import ConfigError
from ratioflax.models.parameter_paths import merge_frozen
from ratioflax.training.state import FlaxState, Params, TrainState, apply_update, unadapt_state
from ratioflax.utils.pytrees import cast_tree_like, flatten_tree
from ratioflax_registry.signatures import get_signature


def reject_dynamic_scale(state: FlaxState) -> None:
    """Raises `ConfigError` for Flax's loss scaling, without which float16 gradients underflow."""
    if getattr(state, "dynamic_scale", None) is not None:
        raise ConfigError(
            f"{type(state).__name__}.dynamic_scale is set, but ratioflax doesn't apply loss "
            "scaling, so float16 gradients would underflow. Compute in bfloat16 or float32 with "
            "dynamic_scale=None, or call the loss in a training step of your own."
        )


def run_optimizer_step[State: FlaxState](
    adapted: TrainState, original: State, grads: Params, **extra_args: object
) -> State:
    """Applies `grads` to `adapted`, and returns the result in the class of `original`."""
    state_class = type(original)
    if state_class.apply_gradients in (FlaxState.apply_gradients, TrainState.apply_gradients):
        return unadapt_state(apply_update(adapted, grads, **extra_args), original)
    state = unadapt_state(adapted, original)
    try:
        get_signature(state.apply_gradients).bind(grads=grads)
    except TypeError as error:
        raise ConfigError(
            f"{state_class.__name__}.apply_gradients is called with grads=... alone: {error}. Give "
            "its other parameters defaults. The state already has the new batch statistics."
        ) from None
    optimizer = optax.with_extra_args_support(state.tx)
    update = functools.partial(optimizer.update, **extra_args)
    tx = optax.GradientTransformationExtraArgs(optimizer.init, update)
    if adapted.frozen:  # an override expects the structure of `params`
        grads = merge_frozen(grads, jax.tree.map(jnp.zeros_like, state.params), adapted.frozen)
    updated = dataclasses.replace(state, tx=tx).apply_gradients(grads=grads)  # type: ignore[no-untyped-call]
    if flatten_tree(dataclasses.replace(updated, tx=state.tx))[1] != flatten_tree(state)[1]:
        raise ConfigError(
            f"{state_class.__name__}.apply_gradients changes the state's pytree structure. "
            "Initialise every field, such as an average, when the state is created."
        )
    result: State = cast_tree_like(updated, state)
    return result
