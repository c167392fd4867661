"""Selection of a model's training or evaluation mode, and detection of layers in the wrong one."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, cast

import jax
from flax import linen, nnx
from jax import Array

from ratioflax.errors import ConfigError
from ratioflax.models.interface import CallMode, LayerCall, Module
from ratioflax_registry.signatures import get_signature

_MODE_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "inference": False,
    "use_running_average": False,
}
"""The conventional names of a model's mode argument or attribute, and their values in training."""

# Unlike a `ContextVar`, this is in the cache key of a `jit` or `remat` inside a model.
_mode_context = jax.make_user_context(None)

activate_mode: Callable[[CallMode], AbstractContextManager[None]] = _mode_context
"""Makes `get_current_mode` return the given mode within a `with` block."""


def get_current_mode() -> CallMode | None:
    """Returns the mode of the model call that is being traced, or `None` outside any."""
    return cast(CallMode | None, _mode_context.value)


def make_rng_streams(key: Array | None) -> dict[str, Array]:
    """Returns Linen's RNG streams. Linen falls back on `params` for any other stream name."""
    key = jax.random.key(0) if key is None else key
    return {"params": key, "dropout": jax.random.fold_in(key, 1)}


def get_mode_arguments(function: Callable[..., object], training: bool) -> dict[str, object]:
    """Returns the keyword arguments that select the mode of `function`, from its signature."""
    parameters = get_signature(function).parameters
    return {name: value == training for name, value in _MODE_FLAGS.items() if name in parameters}


def set_eval_mode(module: linen.Module) -> linen.Module:
    """Returns `module` with its boolean mode attributes, if it has any, set for evaluation."""
    attributes = vars(module)
    flags = {k: not value for k, value in _MODE_FLAGS.items() if type(attributes.get(k)) is bool}
    return module.clone(**flags) if flags else module  # type: ignore[arg-type]


def call_model(model: Any, inputs: object, train: bool) -> object:
    """Returns `model(inputs)`, passing the mode argument and NNX's `rngs` if it takes them.

    This is the default `call` of `create_state`. A user-defined `call` may use it too.
    """
    options = get_mode_arguments(model.__call__, train)
    mode = get_current_mode() or CallMode(train)
    parameters = get_signature(model.__call__).parameters
    # If no mode argument is recognised, any extra parameter may be one under another name.
    has_unknown_flag = not options and len(parameters.keys() - {"rngs"}) > 1
    if isinstance(model, nnx.Module) and "rngs" in parameters:
        options["rngs"] = nnx.Rngs(make_rng_streams(mode.key)["params"])
    mode = replace(mode, expects_eval=not train, expects_training=train and has_unknown_flag)
    with activate_mode(mode):
        return model(inputs, **options)


def check_layer_mode(layer: Module, method: LayerCall, /, *args: object, **kwargs: object) -> None:
    """Raises `ConfigError` if `method(*args, **kwargs)` would run `layer` in the wrong mode.

    Args:
        layer: One of Flax's Dropout, attention or BatchNorm layers.
        method: Its bound `__call__`.
        *args: The positional arguments of the call.
        **kwargs: The keyword arguments of the call.
    """
    mode = get_current_mode()
    is_dropout = not isinstance(layer, linen.BatchNorm | nnx.BatchNorm)
    dropout_rate = getattr(layer, "rate", getattr(layer, "dropout_rate", 0))
    if mode is None or (is_dropout and dropout_rate == 0):
        return
    flag = "deterministic" if is_dropout else "use_running_average"
    argument = get_signature(method).bind(*args, **kwargs).arguments.get(flag)
    is_eval = getattr(layer, flag) if argument is None else argument
    if is_eval is False and mode.expects_eval:
        problem = "is in training mode while the model is evaluated"
    elif is_eval is True and mode.expects_training and is_dropout:
        problem = "is switched off while the model is trained"
    else:
        return
    raise ConfigError(
        f"A {type(layer).__name__} layer with {flag}={is_eval} {problem}. Pass create_state a "
        "function that sets the mode, such as "
        "call=lambda model, inputs, train: model(inputs, is_test=not train). If this is intended, "
        "pass call=lambda model, inputs, train: model(inputs). A wrapper around `apply` must "
        "instead take an argument `train`."
    )
