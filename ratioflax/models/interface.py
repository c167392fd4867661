"""The interface through which training calls a Linen module, an NNX module or an `apply_fn`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from flax import linen, nnx
from jax import Array

type Variables = Mapping[str, Any]
"""A model's collections, such as `params` and `batch_stats`, as nested dicts of arrays."""

type Module = nnx.Module | linen.Module

type ModelCall = Callable[[Any, Any, bool], object]
"""`call(model, inputs, train)` returns the outputs of an NNX module or a bound Linen module."""

type LayerCall = Callable[..., Array]
"""The `__call__` of one of Flax's layers, bound to the layer."""


class ModelResult(NamedTuple):
    """The result of calling a model on a batch.

    Attributes:
        outputs: The model's return value.
        variables: Its collections other than `params`, after the call.
        sown: The values that it sowed, by collection.
    """

    outputs: object
    variables: Variables
    sown: Variables


@dataclass(frozen=True, eq=False)
class ExampleMask:
    """A boolean array of shape `[B]`, false for masked examples. It is traced, so `==` is `is`."""

    array: Array

    @classmethod
    def from_variables(cls, mask: Array | None, variables: Variables) -> Self | None:
        """Wraps `mask` only if there are `batch_stats`, since each one retraces inner `jit`s."""
        return cls(mask) if mask is not None and "batch_stats" in variables else None


@dataclass(frozen=True)
class CallMode:
    """The options of one call of a model, which the layers inside it can read too.

    Attributes:
        training: Whether the model is in training mode rather than evaluation mode.
        example_mask: The examples that enter BatchNorm statistics, or `None` for all.
        frozen: The paths of the parameters and statistics that must not change.
        expects_eval: Whether a layer in training mode is an error.
        expects_training: Whether a deterministic dropout layer is an error.
        call: The user's function that calls the model, or `None` for `call_model`.
        key: The PRNG key of this call.
    """

    training: bool
    example_mask: ExampleMask | None = None
    frozen: frozenset[str] = frozenset()
    expects_eval: bool = False
    expects_training: bool = False
    call: ModelCall | None = field(default=None, compare=False)
    key: Array | None = field(default=None, compare=False)


class ModelAdapter(Protocol):
    """The static structure of a model, which is hashable and contains no arrays."""

    def apply_model(self, variables: Variables, inputs: object, mode: CallMode) -> ModelResult:
        """Calls the model on `inputs`."""

    def build_module(self, variables: Variables, key: Array) -> Module:
        """Returns the user's Linen or NNX module with `variables`, in evaluation mode."""
