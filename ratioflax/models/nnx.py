"""The `ModelAdapter` for NNX modules."""

import functools
import types
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.tree_util import PyTreeDef

from ratioflax.errors import ConfigError
from ratioflax.models.batch_norm import call_batch_norm
from ratioflax.models.interface import CallMode, ModelResult, Variables
from ratioflax.models.modes import activate_mode, call_model, check_layer_mode, make_rng_streams
from ratioflax.models.parameter_paths import PathAliases


class AuxiliaryLoss(nnx.Intermediate[object]):
    """The NNX variable type whose sown values are added to the loss and logged as `loss/auxiliary`.

    It is the counterpart of Linen's `losses` collection, for a penalty that only the model can
    compute, such as the load-balancing loss of a mixture of experts. Sow a scalar, or a value per
    example of shape `[B]`.

    Examples:
        >>> import optax
        >>> from flax import nnx
        >>> class Penalized(nnx.Linear):
        ...     def __call__(self, x):
        ...         self.sow(rf.AuxiliaryLoss, "penalty", 0.5 * jnp.mean(x**2))
        ...         return super().__call__(x)
        >>> state = rf.create_state(Penalized(1, 1, rngs=nnx.Rngs(0)), optax.sgd(0.1))
        >>> batch = {"inputs": jnp.ones((2, 1)), "targets": jnp.ones(2)}
        >>> _, metrics = rf.make_train_step("huber")(state, batch)
        >>> float(metrics["loss/auxiliary"])
        0.5
    """


_COLLECTION_FILTERS: dict[str, nnx.filterlib.Filter] = {
    "params": nnx.Param,
    "batch_stats": nnx.BatchStat,
    "other": nnx.Not(nnx.Any(nnx.RngState, nnx.Intermediate)),
}
# An attribute of the BatchNorm layers of `state.model`, whose evaluation mode the user didn't set.
_EVAL_MARKER = "_set_to_evaluate_by_ratioflax"


@dataclass(frozen=True)
class NNXModel:
    """A `ModelAdapter` for an NNX module, which takes the variables as dicts of arrays.

    Dicts cross a `jit` boundary several times faster than NNX's containers.

    Attributes:
        graphs: The graph definitions in evaluation mode and in training mode.
        structures: The tree structure of each collection, and then of the scratch variables.
        scratch: The shapes of the variables that every call reinitialises: the RNG streams, which
            derive from the call's key, and any `AuxiliaryLoss` that the constructor declares.
        aliases: The other paths of the variables that several attributes share.
    """

    graphs: tuple[nnx.GraphDef[nnx.Module], nnx.GraphDef[nnx.Module]]
    structures: tuple[PyTreeDef, ...]
    scratch: tuple[jax.ShapeDtypeStruct, ...]
    aliases: PathAliases

    @classmethod
    def from_module(cls, model: nnx.Module) -> tuple[Self, Variables]:
        """Returns the adapter and the variables of `model`, without modifying it."""
        model = nnx.clone(model)
        nnx.pop(model, _is_sown_variable)
        for _, layer in _iterate_layers(model, nnx.BatchNorm):
            setattr(layer, _EVAL_MARKER, True)
        model.eval()
        eval_graph = nnx.graphdef(model)
        model.train()
        train_graph, *states = nnx.split(model, *_COLLECTION_FILTERS.values(), ...)
        structures = tuple(map(jax.tree.structure, states))
        scratch = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jax.tree.leaves(states[-1])]
        adapter = cls((eval_graph, train_graph), structures, tuple(scratch), _find_aliases(model))
        return adapter, _get_variables(model)

    def apply_model(self, variables: Variables, inputs: object, mode: CallMode) -> ModelResult:
        """Calls the model on `inputs`."""
        model = self.build_module(variables, make_rng_streams(mode.key)["dropout"], mode.training)
        _intercept_layers(model, mode.frozen)
        call: Any = nnx.capture(mode.call or call_model, AuxiliaryLoss, nnx.Intermediate)
        with activate_mode(mode):
            outputs, sown_losses, intermediates = call(model, inputs, mode.training)
        losses = nnx.merge_state(nnx.state(model, AuxiliaryLoss), sown_losses)
        sown = {"losses": losses, "intermediates": intermediates}
        state = {name: tree for name, tree in _get_variables(model).items() if name != "params"}
        return ModelResult(outputs, state, {k: nnx.to_pure_dict(v) for k, v in sown.items() if v})

    def build_module(self, variables: Variables, key: Array, training: bool = False) -> nnx.Module:
        """Returns a new NNX module with `variables`, whose RNG streams derive from `key`."""
        scratch = [
            jax.random.split(jax.random.fold_in(key, i), x.shape)
            if jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
            else jnp.zeros(x.shape, x.dtype)
            for i, x in enumerate(self.scratch)
        ]
        leaves = [*(jax.tree.leaves(variables.get(name)) for name in _COLLECTION_FILTERS), scratch]
        states = [tree.unflatten(x) for tree, x in zip(self.structures, leaves, strict=True)]
        return nnx.merge(self.graphs[training], *states, copy=True)

    def __call__(
        self,
        variables: Variables,
        inputs: object,
        *,
        train: bool = False,
        rngs: Mapping[str, Array] | None = None,
        mutable: bool | Collection[str] = False,
    ) -> object:
        """Calls the model with the signature of Linen's `apply`, as a state's `apply_fn`."""
        mode = CallMode(train, key=rngs["params"] if rngs else None)
        result = self.apply_model(variables, inputs, mode)
        return (result.outputs, {**result.variables, **result.sown}) if mutable else result.outputs


def reject_fixed_batch_statistics(model: nnx.Module, frozen: Collection[str]) -> None:
    """Raises `ConfigError` if training would override a BatchNorm's `use_running_average=True`."""
    for path, layer in _iterate_layers(model, nnx.BatchNorm):
        is_fixed = layer.use_running_average and not hasattr(layer, _EVAL_MARKER)
        if is_fixed and _join_path(path, "mean") not in frozen:
            raise ConfigError(
                f"The BatchNorm layer {path!r} has use_running_average=True. To keep its "
                f"statistics, pass frozen=[{_join_path(path, '*')!r}] or a pattern that covers it. "
                "To train them, call model.train() first."
            )


def get_path_aliases(apply_fn: object) -> PathAliases:
    """Returns the aliases of a state's model. A Linen variable has only one path."""
    return apply_fn.aliases if isinstance(apply_fn, NNXModel) else ()


def _find_aliases(model: nnx.Module) -> PathAliases:
    """Returns every other path of each shared variable, except those around a reference cycle."""
    other_paths = {first: others for first, *others in nnx.find_duplicates(model)}

    def list_paths(keys: tuple[Any, ...]) -> list[tuple[Any, ...]]:
        if not keys:
            return [()]
        references = [keys, *(x for x in other_paths.get(keys, ()) if x[: len(keys)] != keys)]
        return [(*parent, x[-1]) for x in references for parent in list_paths(x[:-1])]

    variables = nnx.to_flat_state(nnx.state(model)) if other_paths else ()
    pairs = ((alias, keys) for keys, _ in variables for alias in list_paths(keys)[1:])
    return tuple(("/".join(map(str, alias)), "/".join(map(str, keys))) for alias, keys in pairs)


def _join_path(layer_path: str, name: str) -> str:
    return f"{layer_path}/{name}".removeprefix("/")


def _iterate_layers[T](model: nnx.Module, layer_class: type[T]) -> Iterator[tuple[str, T]]:
    """Yields the path and the module of every instance of `layer_class` in `model`."""
    for keys, module in nnx.iter_modules(model):
        if isinstance(module, layer_class):
            yield "/".join(map(str, keys)), module


def _is_sown_variable(path: object, variable: object) -> bool:
    """Returns whether `variable` was sown by an earlier call, not declared by the constructor."""
    if isinstance(variable, AuxiliaryLoss):
        return isinstance(variable.get_value(), tuple)
    return isinstance(variable, nnx.Intermediate)


def _get_variables(model: nnx.Module) -> Variables:
    """Returns `params` and the other non-empty collections of `model`, as dicts of arrays."""
    states = nnx.state(model, *_COLLECTION_FILTERS.values())
    collections = zip(_COLLECTION_FILTERS, map(nnx.to_pure_dict, states), strict=True)
    return {name: tree for name, tree in collections if tree or name == "params"}


def _intercept_layers(model: nnx.Module, frozen: Collection[str]) -> None:
    """Replaces the classes of a temporary `model`'s layers, since NNX has no interceptors."""
    for path, layer in _iterate_layers(model, nnx.Module):
        for flax_class in (nnx.BatchNorm, nnx.Dropout, nnx.MultiHeadAttention):
            if isinstance(layer, flax_class):
                is_frozen = _join_path(path, "mean") in frozen
                subclass = _make_intercepting_class(type(layer), flax_class, is_frozen)
                object.__setattr__(layer, "__class__", subclass)


@functools.cache
def _make_intercepting_class(layer_class: type, flax_class: type[Any], is_frozen: bool) -> type:
    """Returns a subclass of `layer_class` that intercepts Flax's `__call__`, below any override."""

    def call_layer(layer: nnx.Module, *args: Any, **kwargs: Any) -> object:
        method = functools.partial(flax_class.__call__, layer)
        if not is_frozen:
            check_layer_mode(layer, method, *args, **kwargs)
        if isinstance(layer, nnx.BatchNorm):
            return call_batch_norm(layer, method, is_frozen, *args, **kwargs)
        return method(*args, **kwargs)

    name = layer_class.__name__
    base = types.new_class(name, (flax_class,), {}, lambda body: body.update(__call__=call_layer))
    return base if layer_class is flax_class else types.new_class(name, (layer_class, base))
