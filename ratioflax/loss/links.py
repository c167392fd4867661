"""Links, which map a model's output to a prediction."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array

from ratioflax_registry.primitives import exp, log, softplus

type LinkName = Literal["identity", "exp", "softplus"]


class Link(NamedTuple):
    """A function and, if it is always positive, its logarithm without overflow or underflow."""

    apply: Callable[[Array], Array]
    log: Callable[[Array], Array] | None


def _compute_log_softplus(x: Array) -> Array:
    is_tail = x < -40  # there softplus(x) equals exp(x), even in float64
    return jnp.where(is_tail, x, log(softplus(jnp.where(is_tail, 0, x))))


LINKS: dict[LinkName, Link] = {
    "identity": Link(lambda x: x, None),
    "exp": Link(exp, lambda x: x),
    "softplus": Link(softplus, _compute_log_softplus),
}
