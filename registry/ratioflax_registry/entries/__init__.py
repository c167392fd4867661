"""The built-in losses, in one module for each family.

A function's name is the loss's public name, and its docstring is the description in the catalogue.
Declarations that several losses have in common are constants, passed to a decorator positionally.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Unpack

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from ratioflax_registry.lookup import Declarations, register_loss

_PAPER = "Helgerth and Christmann, Ratio-based Loss Functions (arXiv 2605.05808)"


class EntryDecorator:
    """`register_loss`, with default declarations for a group of built-in losses."""

    def __init__(self, **defaults: Unpack[Declarations]) -> None:
        self._defaults = defaults

    def __call__[F: Callable[..., Array]](
        self, *shared: Declarations, **declarations: Unpack[Declarations]
    ) -> Callable[[F], F]:
        """Returns a decorator. `declarations` override `shared`, which overrides the defaults."""
        return register_loss(**reduce(operator.or_, [self._defaults, *shared, declarations]))


register_built_in = EntryDecorator()
register_loss_from_paper = EntryDecorator(source=_PAPER, provenance="reconstructed")


def describe_quantile(level: ArrayLike, symbol: str) -> str:
    """Returns text such as "the 0.9-quantile", with `symbol` if `level` is an array or NaN."""
    is_known_scalar = np.ndim(level) == 0 and not np.isnan(np.asarray(level))
    return f"the {format(level, 'g') if is_known_scalar else symbol}-quantile"


MEAN_ESTIMATOR = Declarations(estimates="the mean", estimates_mean=True, differentiable=True)
QUANTILE_ESTIMATOR = Declarations(
    defaults={"q": 0.5}, estimates=lambda q: describe_quantile(q, "q")
)
