"""Inspection of a jaxpr before it is compiled."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, subjaxprs


def get_largest_array_bytes(jaxpr: Jaxpr) -> int:
    """Returns the size in bytes of the largest array that any equation of `jaxpr` outputs."""
    return max((x.size * x.dtype.itemsize for x in _iterate_outputs(jaxpr)), default=0)


def has_low_precision(jaxpr: Jaxpr) -> bool:
    """Returns whether any equation of `jaxpr` outputs floats of fewer than 32 bits."""
    dtypes = (x.dtype for x in _iterate_outputs(jaxpr))
    return any(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 for dtype in dtypes)


def has_convolution(jaxpr: Jaxpr) -> bool:
    """Returns whether any equation of `jaxpr` is a convolution."""
    convolution = jax.lax.conv_general_dilated_p
    return any(equation.primitive is convolution for equation in _iterate_equations(jaxpr))


def _iterate_outputs(jaxpr: Jaxpr) -> Iterator[jax.core.ShapedArray]:
    avals = (output.aval for equation in _iterate_equations(jaxpr) for output in equation.outvars)
    return (aval for aval in avals if isinstance(aval, jax.core.ShapedArray))


def _iterate_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yields the equations of `jaxpr`, including those inside its loops and calls."""
    yield from jaxpr.eqns
    for subjaxpr in subjaxprs(jaxpr):
        yield from _iterate_equations(subjaxpr)
