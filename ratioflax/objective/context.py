"""`Context`: the argument of a function term or a function metric."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jax import Array

from ratioflax.data.batches import Batch


@dataclass(frozen=True)
class Context:
    """One forward pass over a batch of `B` examples: the argument of a function in an `Objective`.

    Attributes:
        outputs: The model's return value. In a run from a config, it includes any link, scale and
            shift that the config chose.
        predictions: `outputs` through the heads, in the targets' scale and unit.
        batch: The batch. A masked or padding example contains a copy of an unmasked one.
        rows: A boolean array of shape `[B]`, false for masked and padding examples. Only a
            function that reduces over examples needs it.
        params: The parameters, including frozen ones.
        step: The number of completed training steps, a scalar.
        key: A PRNG key, which differs for each step and each term.
        sown: The values that the model sowed, under `"losses"` and `"intermediates"`.
        auxiliary: The sum of the sown losses, of shape `[]` or `[B]`, or `None` if there are none.
        model: `model(inputs, key=None, train=False)` returns the outputs for any inputs at the
            current parameters, and is differentiable. In evaluation mode, examples don't affect
            each other. Without a `key`, each call draws new noise.
        compute_predictions: `compute_predictions(inputs, scale=None, key=None, train=False)` is
            `model(inputs)` through the heads. It needs `scale` if the batch has one.

    Examples:
        >>> def penalize_negatives(context: rf.Context):
        ...     return jnp.minimum(context.predictions[:, 0], 0) ** 2
        >>> list(rf.Objective(y="huber", negative=penalize_negatives).terms)
        ['y', 'negative']
    """

    outputs: Any
    predictions: Any
    batch: Batch
    rows: Array
    params: Any
    step: Array
    key: Array
    sown: Mapping[str, Any]
    auxiliary: Array | None
    model: Callable[..., Any]
    compute_predictions: Callable[..., Any] = None  # type: ignore[assignment]


type ContextFunction = Callable[[Context], Array]
"""Returns a value per example or per element, with the batch on axis 0, or a scalar."""
