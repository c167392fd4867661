"""Rejects a function that mixes elements, unless it was registered as a per-sample loss.

Such a function would read masked elements, and only a slice of a sample in a block or on a device.
The check computes no values. It traces the function on a shape of large primes, which no other
array in the function is likely to have. An operation that removes one of those axes, or runs along
one, mixes elements. A constant that differs for a second such shape depends on the array's size.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from ratioflax_registry.errors import ConfigError
from ratioflax_registry.ratio import Ratio

_PRIMES = (101, 103, 107, 109, 113, 127, 131, 137, 139)

# Shape-preserving primitives, each with the name of the parameter that lists its axes.
_AXIS_PARAMETERS = {
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"], "axis"),
    "sort": "dimension",
    "rev": "dimensions",
}
_WINDOW_PRIMITIVES = ("conv_general_dilated", "fft", "reduce_window", "reduce_window_sum")


def require_elementwise(name: str, function: Callable[[Ratio], Array], rank: int) -> None:
    """Raises `ConfigError` unless `function` is element-wise on arrays of rank `rank`."""
    shape = _PRIMES[: max(rank, 1)]
    try:
        traced, resized = (trace_loss(function, s) for s in (shape, _PRIMES[1 : len(shape) + 1]))
    except Exception as error:
        error.add_note(f"Without per_sample=True, {name} must accept any shape, such as {shape}.")
        raise
    if (
        traced.out_avals[0].shape != shape
        or _is_mixing_elements(dce_jaxpr(traced.jaxpr, [True])[0], math.prod(shape))
        or list(iterate_constants(traced)) != list(iterate_constants(resized))
    ):
        raise ConfigError(
            f"{name} mixes elements, or depends on their index or count, so its value would depend "
            "on the mask and the sharding. Register it with register_loss(per_sample=True), and "
            "average with its second argument: "
            "`def loss(r, mean): return mean(r.log**2) - mean(r.log)**2`."
        )


def trace_loss(function: Callable[[Ratio], Array], shape: tuple[int, ...]) -> Any:
    """Returns the closed jaxpr of `function`, for float32 predictions and targets of `shape`."""
    probe = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.make_jaxpr(lambda x, y: function(Ratio.of(x, y)))(probe, probe)


def iterate_constants(traced: Any) -> Iterator[bytes | None]:
    """Yields the bytes of each constant in a closed jaxpr, or `None` for one that is traced."""
    values = list(getattr(traced, "consts", ()))
    for equation in traced.eqns:
        values += [x.val for x in equation.invars if isinstance(x, core.Literal)]
        for parameter in jax.tree.leaves(list(equation.params.values())):
            if hasattr(parameter, "eqns"):
                yield from iterate_constants(parameter)
    for value in values:
        yield None if isinstance(value, jax.core.Tracer) else np.asarray(value).tobytes()


def _get_shape(variable: core.Var | core.Literal) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())


def _is_mixing_elements(jaxpr: core.Jaxpr, probe_size: int) -> bool:
    def has_probe_axes(variable: core.Var | core.Literal) -> bool:
        return math.prod(_get_shape(variable)) % probe_size == 0

    def is_probe_axis(shape: tuple[int, ...], axis: int) -> bool:
        return math.gcd(shape[axis], probe_size) > 1

    for equation in jaxpr.eqns:
        primitive, parameters = equation.primitive.name, equation.params
        if any(_is_mixing_elements(x, probe_size) for x in core.jaxprs_in_params(parameters)):
            return True
        if primitive == "iota" and is_probe_axis(parameters["shape"], parameters["dimension"]):
            return True
        input_shapes = [_get_shape(x) for x in equation.invars if has_probe_axes(x)]
        if not input_shapes:
            continue
        if primitive in _WINDOW_PRIMITIVES or not any(map(has_probe_axes, equation.outvars)):
            return True
        if primitive in _AXIS_PARAMETERS:
            axes = np.atleast_1d(parameters[_AXIS_PARAMETERS[primitive]])
            if any(is_probe_axis(input_shapes[0], axis) for axis in axes):
                return True
    return False
