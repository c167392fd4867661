"""The `ModelAdapter` for Linen modules, and for the `apply_fn` of Flax's `TrainState`."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
from flax import linen
from flax.linen.module import InterceptorContext
from jax import Array

from ratioflax.errors import ConfigError
from ratioflax.models import modes
from ratioflax.models.batch_norm import call_batch_norm
from ratioflax.models.interface import CallMode, LayerCall, ModelResult, Variables
from ratioflax.utils.pytrees import cast_tree_like
from ratioflax_registry.signatures import get_signature

SOWN_COLLECTIONS = ("losses", "intermediates")
"""The collections that start empty in every call. The contents of `losses` add to the loss."""

# Only Flax's methods are intercepted. A subclass's override may take other arguments.
_BATCH_NORM_METHOD = inspect.unwrap(linen.BatchNorm.__call__)
_DROPOUT_METHODS = [
    inspect.unwrap(layer.__call__) for layer in (linen.Dropout, linen.MultiHeadDotProductAttention)
]


@dataclass(frozen=True)
class LinenModel:
    """A `ModelAdapter` for a Linen module's `apply`, or any function with that signature."""

    apply_fn: Callable[..., Any]

    def apply_model(self, variables: Variables, inputs: object, mode: CallMode) -> ModelResult:
        """Calls the model on `inputs`."""
        state = {name: tree for name, tree in variables.items() if name != "params"}
        variables = {name: tree for name, tree in variables.items() if name not in SOWN_COLLECTIONS}
        options = {"rngs": modes.make_rng_streams(mode.key), "mutable": [*state, *SOWN_COLLECTIONS]}
        with modes.activate_mode(mode), linen.intercept_methods(_intercept_layer):
            outputs, updates = self._call_apply_fn(variables, inputs, mode, options)
        sown = {name: updates[name] for name in SOWN_COLLECTIONS if name in updates}
        for name in state:
            if name in updates and name not in sown:
                state[name] = cast_tree_like(updates[name], state[name])
        return ModelResult(outputs, state, sown)

    def build_module(self, variables: Variables, key: Array) -> linen.Module:
        """Returns the module in evaluation mode, bound to `variables`."""
        module = getattr(self.apply_fn, "__self__", None)
        if not isinstance(module, linen.Module):
            raise ConfigError("This state's apply_fn is not the `apply` of a Linen module.")
        return modes.set_eval_mode(module).bind(variables)

    def _call_apply_fn(
        self, variables: Variables, inputs: object, mode: CallMode, options: dict[str, Any]
    ) -> tuple[object, Variables]:
        """Returns the outputs and the mutated collections. A wrapper gets the options it takes."""
        function = self.apply_fn
        if isinstance(function, jax.stages.Wrapped):
            function = getattr(function, "__wrapped__", function)  # `jit` hides the module
        module = getattr(function, "__self__", None)
        if isinstance(module, linen.Module) and function.__name__ == "apply":
            module = module if mode.training else modes.set_eval_mode(module)
            return module.apply(variables, inputs, method=_make_method(mode), **options)
        unwrapped = function.func if isinstance(function, functools.partial) else function
        module = getattr(unwrapped, "__self__", None)
        method = module.__call__ if isinstance(module, linen.Module) else function
        parameters = get_signature(function).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            options = {name: value for name, value in options.items() if name in parameters}
        if len(variables) == 1 and "mutable" not in parameters:
            options.pop("mutable", None)  # such a wrapper may not expect `apply` to return a pair
        mode_arguments = modes.get_mode_arguments(method, mode.training)
        expects_training = mode.training and not mode_arguments
        mode = replace(mode, expects_eval=not mode.training, expects_training=expects_training)
        with modes.activate_mode(mode):
            result = function(variables, inputs, **options, **mode_arguments)
        return result if "mutable" in options else (result, {})


def initialize_variables(module: linen.Module, inputs: object, mode: CallMode) -> Variables:
    """Returns the initial variables of `module`, without sown collections, which aren't state."""
    rngs = modes.make_rng_streams(mode.key)
    variables = module.init(rngs, inputs, method=_make_method(mode))
    return {name: tree for name, tree in variables.items() if not _is_sown(name, tree)}


def _make_method(mode: CallMode) -> Callable[..., object]:
    """Wraps the user's `call`, since Flax would evaluate its annotations."""
    return lambda module, inputs: (mode.call or modes.call_model)(module, inputs, mode.training)


def _is_sown(name: str, collection: object) -> bool:
    """Returns whether a collection contains only tuples, to which `sow` appends in every call."""
    nodes = jax.tree.leaves(collection, is_leaf=lambda node: type(node) is tuple)
    return name != "params" and all(type(node) is tuple for node in nodes)


def _reject_sown_losses(layer: linen.Module, col: str, *args: Any, **kwargs: Any) -> bool:
    """Replaces `layer.sow` where `losses` is immutable, so Flax would drop a loss silently."""
    if col == "losses":
        raise ConfigError(
            f"{type(layer).__name__} sows a loss that can't reach the objective. Around a scan or "
            "a vmap, list 'losses' in variable_axes. A wrapper around `apply` must take an "
            "argument `mutable`, and forward it."
        )
    return type(layer).sow(layer, col, *args, **kwargs)


def _intercept_layer(
    call: LayerCall, args: tuple[Any, ...], kwargs: dict[str, Any], context: InterceptorContext
) -> Array:
    """Calls a layer's method, after checking its mode, with masked statistics for BatchNorm."""
    layer, method = context.module, getattr(context.orig_method, "func", None)
    if layer.scope is not None and not layer.is_mutable_collection("losses"):
        object.__setattr__(layer, "sow", functools.partial(_reject_sown_losses, layer))
    if method is _BATCH_NORM_METHOD or method in _DROPOUT_METHODS:
        modes.check_layer_mode(layer, context.orig_method, *args, **kwargs)
    if method is _BATCH_NORM_METHOD and isinstance(layer, linen.BatchNorm):
        mode = modes.get_current_mode()
        is_frozen = mode is not None and "/".join([*layer.path, "mean"]) in mode.frozen
        return call_batch_norm(layer, call, is_frozen, *args, **kwargs)
    return call(*args, **kwargs)
