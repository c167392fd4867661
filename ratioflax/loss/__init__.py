"""`Loss`, with its links, units and configs, and the code that evaluates it."""

from ratioflax.loss.core import Loss
from ratioflax.loss.factory import LossLike, get_loss, wrap_loss
from ratioflax.loss.functions import is_elementwise_function

__all__ = ["Loss", "LossLike", "get_loss", "is_elementwise_function", "wrap_loss"]
