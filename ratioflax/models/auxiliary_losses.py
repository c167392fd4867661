"""Summation of the auxiliary losses that a model sows."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ratioflax.data.batches import count_examples
from ratioflax.models.interface import ModelResult
from ratioflax.utils.shapes import Shape, convert_chex_errors


def sum_auxiliary_losses(
    result: ModelResult, apply_model: Callable[[object], ModelResult], inputs: object
) -> Array | None:
    """Returns the sum of the losses sown in `result = apply_model(inputs)`, or `None` if none.

    The sum has the shape `[B]` if any loss has a value per example, and is otherwise a scalar.

    Raises:
        ShapeError: If a loss depends on the batch size `B` and has another shape than `[B]`.
    """
    losses = jax.tree.leaves(result.sown.get("losses"))
    if not any(map(np.ndim, losses)):
        return jnp.asarray(sum(losses)) if losses else None
    # An axis may be the batch axis or the layer axis of a scan. Only the batch axis grows when
    # the model is traced on a batch of twice the size.
    doubled_inputs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((2 * x.shape[0], *x.shape[1:]), x.dtype), inputs
    )
    doubled_losses = jax.eval_shape(lambda x: apply_model(x).sown["losses"], doubled_inputs)
    total = jnp.zeros(())
    for loss, doubled_loss in zip(losses, jax.tree.leaves(doubled_losses), strict=True):
        if doubled_loss.shape == np.shape(loss):
            total += jnp.sum(loss)
        else:
            _assert_per_example(np.shape(loss), doubled_loss, count_examples(doubled_inputs))
            total += loss
    return total


def _assert_per_example(shape: Shape, doubled_loss: Array, doubled_batch_size: int) -> None:
    problem = f"The model sowed a loss of shape {shape}, which could be reduced by a sum or a mean."
    with convert_chex_errors(lambda: f"{problem} Sow a scalar, or one value per example."):
        chex.assert_shape(doubled_loss, (doubled_batch_size,))
