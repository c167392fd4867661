"""Evaluation of an element-wise loss on unitless arrays: its mask, domain and terms."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ratioflax.loss.curve import Curve
from ratioflax.loss.evaluation.derivatives import call_with_separate_jvp
from ratioflax.loss.links import LINKS, LinkName
from ratioflax.loss.reduction import Axis, Terms, compute_normalizing_factor
from ratioflax_registry.properties import Sign
from ratioflax_registry.ratio import Ratio

_MIN_FUSED_SIZE = 1 << 16  # below this, a second kernel costs no more than its launch

type Conditions = dict[str, tuple[Array, ArrayLike]]
"""Each array that has a domain, by name, with its required `Sign`."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Operands:
    """All inputs of one loss call. Every leaf is a scalar or has the rank of `outputs`.

    Attributes:
        example_scale: The call's `scale`.
        weight_scale: A factor on the weights, which cancels in a mean.
    """

    curve: Curve
    link: LinkName = field(metadata={"static": True})
    offset: Array | None
    output_scale: Array
    outputs: Array
    targets: Array
    where: Array | None
    weights: Array | None
    example_scale: Array | None
    weight_scale: Array | None = None

    @property
    def total_scale(self) -> Array:
        """The factor on the link's value."""
        scale = self.example_scale
        return self.output_scale if scale is None else self.output_scale * scale

    def compute_predictions(self) -> Array:
        """Returns the outputs in the targets' scale."""
        return self.total_scale * LINKS[self.link].apply(self.outputs)

    def compute_ratio(self) -> Ratio:
        """Returns the ratio of the predictions to the targets."""
        targets = jnp.broadcast_to(self.targets, self.outputs.shape)
        if log := LINKS[self.link].log:
            return Ratio.of_log(log(self.outputs), self.total_scale, targets, self.offset)
        return Ratio.of(self.compute_predictions(), targets, self.offset)

    def replace_masked(self) -> Self:
        """Returns a copy in which each masked element is an exact prediction of weight 0."""
        if self.where is None:
            return self
        one, scale = jnp.ones((), self.outputs.dtype), self.example_scale
        exact_target = jax.lax.stop_gradient(self.output_scale * LINKS[self.link].apply(one))
        return replace(
            self,
            outputs=jnp.where(self.where, self.outputs, one),
            targets=jnp.where(self.where, self.targets, exact_target),
            weights=jnp.where(self.where, one if self.weights is None else self.weights, 0),
            example_scale=None if scale is None else jnp.where(self.where, scale, 1),
        )

    def normalize_weights(self, axis: Axis) -> Self:
        """Sets `weight_scale` so that the weights' sum along `axis` can't overflow or underflow."""
        if self.weights is None:
            return self
        weights = self.weights if self.where is None else jnp.where(self.where, self.weights, 0)
        factor = compute_normalizing_factor(weights, axis if weights.ndim else None)
        return replace(self, weight_scale=factor)

    def get_conditions(self) -> Conditions:
        """Returns the element-wise conditions of the domain. Call `replace_masked` first."""
        domain, offset = self.curve.domain, 0 if self.offset is None else self.offset
        conditions: Conditions = {"target": (self.targets + offset, domain.target)}
        if self.link == "identity":
            conditions["prediction"] = self.compute_predictions() + offset, domain.prediction
        else:
            conditions["output"] = self.outputs, Sign.ANY
        if self.weights is not None:
            conditions["weight"] = self.weights, Sign.NON_NEGATIVE
        if self.example_scale is not None:
            conditions["scale"] = self.example_scale, Sign.POSITIVE
        return conditions

    def has_valid_hyperparameters(self) -> Array:
        """Returns whether the hyperparameters are in range. Traced ones are only checked here."""
        valid: Array = (self.output_scale > 0) & self.curve.has_valid_hyperparameters()
        return valid if self.offset is None else valid & (self.offset >= 0)

    def is_in_domain(self) -> Array:
        """Returns whether each element is in the loss's domain. Call `replace_masked` first."""
        checks = [has_sign(*condition) for condition in self.get_conditions().values()]
        return functools.reduce(operator.and_, checks, self.has_valid_hyperparameters())

    def compute_unreduced(self) -> Array:
        """Returns the result of a call without a reduction: the element-wise w ℓ."""
        return self.compute_terms()[0]

    def compute_terms(self) -> Terms:
        """Returns the element-wise w ℓ and w. Outside the domain, value and gradient are NaN."""
        if self.outputs.size < _MIN_FUSED_SIZE:
            return self._compute_terms()
        # The barrier moves the weights to a separate kernel, so that the gradient, which depends
        # on their sum, can be fused with the value.
        where, weights = jax.lax.optimization_barrier((self.where, self.weights))
        _, weights = replace(self, where=where, weights=weights)._compute_terms()
        return call_with_separate_jvp(lambda operands: operands._compute_terms()[0], self), weights

    def _compute_terms(self) -> Terms:
        masked = self.replace_masked()
        valid = masked.is_in_domain()
        # A flat region of the loss would drop a NaN gradient, so its input and output both set one.
        ratio = masked.guard_gradients(valid).compute_ratio()
        if self.where is None or all(entry.is_built_in for entry in self.curve.entries):
            losses = self.curve(ratio)
        else:  # a user's function, or its derivative, may not be finite at an exact prediction
            ratio = ratio.replace_where(~self.where, jax.lax.stop_gradient(ratio))
            losses = jnp.where(self.where, self.curve(ratio), 0)
        return self.apply_weights(losses, masked.weights, valid)

    def guard_gradients(self, valid: Array) -> Self:
        """Returns equal operands whose gradients are NaN where not `valid`."""
        outputs, targets = (_guard_gradient(x, valid) for x in (self.outputs, self.targets))
        return replace(self, outputs=outputs, targets=targets)

    def apply_weights(self, losses: Array, weights: Array | None, valid: Array) -> Terms:
        """Returns w ℓ, which is NaN where not `valid`, and w."""
        if weights is None:
            return _replace_invalid_with_nan(losses, valid), None
        if self.weight_scale is not None:
            weights = weights * self.weight_scale
        return _replace_invalid_with_nan(losses * weights, valid), weights


def has_sign(x: Array, sign: ArrayLike) -> Array:
    """Returns whether each element of a NumPy or JAX array is finite and has the `Sign`."""
    limits = jnp.finfo(x.dtype)
    lower_bound = (sign == Sign.POSITIVE) * limits.tiny + (sign == Sign.ANY) * limits.min
    valid: Array = (x >= lower_bound) & (x <= limits.max)
    return valid


def _attach_nan_jvp(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    """Defines the derivative of `function(x, valid)` in `x` as 1 where valid, and NaN elsewhere."""
    guarded = jax.custom_jvp(function)
    guarded.defjvps(
        lambda dx, _, x, valid: dx * jnp.where(valid, 1, jnp.nan).astype(dx.dtype), None
    )
    return guarded


_guard_gradient = _attach_nan_jvp(lambda x, valid: jnp.broadcast_arrays(x, valid)[0])
_replace_invalid_with_nan = _attach_nan_jvp(lambda x, valid: jnp.where(valid, x, jnp.nan))
