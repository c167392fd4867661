"""Domain checks on the device, and the error that locates the first invalid element."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ratioflax.errors import ConfigError, DomainError
from ratioflax.loss.evaluation.elementwise import Operands, has_sign
from ratioflax.loss.evaluation.per_sample import SampleOperands
from ratioflax_registry.properties import Sign

# The values that have a domain. Causes are checked before their effects.
_ORDER = ("scale", "target", "weight", "reference", "magnitude", "spread", "prediction", "output")

_SIGN_DESCRIPTIONS = ("finite", "finite and non-negative", "finite and positive")
_HINTS = {
    "target": "Set an offset that makes them positive, mask them with `where`, or use a loss "
    "that accepts them, such as smape or poisson_deviance for zeros.",
    "prediction": 'Use link="exp" (or "softplus") for a model whose outputs can be negative; '
    "or set an offset, or mask them with `where`.",
}
_DIVISOR_DESCRIPTIONS = {
    "reference": "have a reference that isn't finite and positive",
    "magnitude": "have targets that are all 0",
    "spread": "have targets that are all equal",
}


class Violation(NamedTuple):
    """The elements of an array of `shape` that don't have the required `sign`."""

    invalid_count: int
    first_index: int  # into the flattened array
    first_value: float
    sign: int
    shape: Sequence[int]


def raise_first_violation(
    violations: dict[str, Violation], loss_name: str, has_offset: bool
) -> None:
    """Raises `DomainError` for the first of `violations` in causal order, if there is any."""
    if not violations:
        return
    name = min(violations, key=_ORDER.index)
    count, flat_index, value, sign, shape = violations[name]
    indices = tuple(map(int, np.unravel_index(flat_index, shape)))
    index = indices[0] if len(indices) == 1 else indices
    if name in _DIVISOR_DESCRIPTIONS:
        hint = "Correct them"
        if value == 0:
            hint = "Set an `offset`, the magnitude below which absolute error matters"
        raise DomainError(
            f"{loss_name} can't divide by {value:g}: {count} of {math.prod(shape)} samples "
            f"{_DIVISOR_DESCRIPTIONS[name]}. The first is the sample at index {index or 0}. "
            f"{hint}, or mask those samples with `where`."
        )
    hint = "Correct them, or mask them with `where`."
    if math.isfinite(value):
        hint = _HINTS.get(name, hint)
    if has_offset and name in ("target", "prediction"):
        name += " + offset"
    raise DomainError(
        f"{loss_name} needs every {name} to be {_SIGN_DESCRIPTIONS[sign]}, but {count} of "
        f"{math.prod(shape)} {'is' if count == 1 else 'are'} not. The first is {value:g}, at "
        f"index {index}. {hint}"
    )


def check_domain(operands: Operands, loss_name: str) -> None:
    """Raises `DomainError` for the first condition that concrete `operands` violate.

    A NaN among the outputs or targets is accepted, and propagates as through any formula.
    """
    has_valid_hyperparameters, results = jax.device_get(_find_violations(operands))
    if not has_valid_hyperparameters:
        dtype = operands.outputs.dtype
        raise ConfigError(f"A hyperparameter of {loss_name} is outside its range in {dtype}.")
    invalid = {name: fields for name, fields in results.items() if fields[0]}
    violations = {name: Violation(*(x.tolist() for x in invalid[name])) for name in invalid}
    raise_first_violation(violations, loss_name, operands.offset is not None)


@jax.jit
def _find_violations(operands: Operands) -> tuple[Array, dict[str, tuple[Array, ...]]]:
    """Returns whether the hyperparameters are valid, and each condition's `Violation` fields."""
    conditions = operands.replace_masked().get_conditions()
    if isinstance(operands, SampleOperands):
        proxies = operands.compute_divisor_proxies()
        conditions |= {name: (proxy, Sign.POSITIVE) for name, proxy in proxies.items()}
    results: dict[str, tuple[Array, ...]] = {}
    for name, (x, sign) in conditions.items():
        invalid = ~has_sign(x, sign)
        if name not in ("weight", "scale", "reference"):
            invalid &= ~jnp.isnan(x)
        indices = jnp.arange(invalid.size).reshape(invalid.shape)
        first_index = jnp.where(invalid, indices, invalid.size).min(initial=invalid.size)
        first_value = jnp.where(indices == first_index, x, 0).sum()
        shape = jnp.array(invalid.shape, int)
        results[name] = invalid.sum(), first_index, first_value, jnp.max(sign), shape
    return operands.has_valid_hyperparameters().all(), results
