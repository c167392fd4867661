"""`MetricSpec`: a metric, and how its values are reduced."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, Protocol, get_args, runtime_checkable

from ratioflax.errors import ConfigError, make_unknown_name_error
from ratioflax.loss import LossLike
from ratioflax.metrics.reductions import MetricReduction
from ratioflax.objective.context import Context, ContextFunction


@runtime_checkable
class CustomMetric(Protocol):
    """A metric that is computed from sums over examples, such as R²."""

    def compute_totals(self, context: Context) -> Any:
        """Returns a pytree of arrays that add up over any partition of the examples."""

    def compute_result(self, totals: Any) -> Any:
        """Returns a number or an array, from the totals over all examples in NumPy's float64."""


@dataclass(frozen=True)
class MetricSpec:
    """A metric with options, such as the RMSE for each lead time.

    Attributes:
        metric: The name of a built-in metric, anything that `get_loss` accepts, or a function of
            a `Context` that returns an array of shape `[B, ...]` or a scalar.
        keep_axes: The axes of the targets, or of a function's values, that aren't reduced. The
            result is an array with these axes, in ascending order.
        per_sample: Whether to compute the metric for each example, and then reduce over examples.
        reduction: `"mean"` for Σ w v / Σ w, `"sum"` for Σ w v, or `"max"` or `"min"` over the
            values v that are unmasked and have a nonzero weight w.
        factor: The factor of `within_factor`, if it differs from that of `evaluate`.

    Raises:
        ConfigError: If an option is invalid, or doesn't apply to `metric`.

    Examples:
        >>> import optax
        >>> from flax import linen
        >>> data = {"inputs": jnp.zeros((8, 4)), "targets": jnp.ones((8, 1)) * jnp.array([3, 4])}
        >>> state = rf.create_state(linen.Dense(2), optax.sgd(0.1), data["inputs"])
        >>> metrics = {"by_lead": rf.MetricSpec("rmse", keep_axes=(1,))}
        >>> rf.evaluate(state, "huber", data, metrics=metrics)["by_lead"].tolist()
        [3.0, 4.0]
    """

    metric: LossLike | ContextFunction
    _: KW_ONLY
    keep_axes: Sequence[int] = ()
    per_sample: bool = False
    reduction: MetricReduction = "mean"
    factor: float | None = None

    def __post_init__(self) -> None:
        value: Any = self.keep_axes
        axes = tuple(value) if isinstance(value, Sequence) else (value,)
        are_integers = all(isinstance(x, Integral) and not isinstance(x, bool) for x in axes)
        if not are_integers or len(set(axes)) < len(axes) or 0 in axes:
            raise ConfigError(
                f"keep_axes must be distinct axes other than the batch axis 0, but got {value!r}."
            )
        object.__setattr__(self, "keep_axes", tuple(map(int, axes)))
        if self.reduction not in get_args(MetricReduction):
            raise make_unknown_name_error("reduction", self.reduction, get_args(MetricReduction))
        if not isinstance(self.per_sample, bool):
            raise ConfigError(f"per_sample must be a boolean, but got {self.per_sample!r}.")
        if self.factor is not None and self.metric != "within_factor":
            raise ConfigError(f"factor is for the metric within_factor, not {self.metric!r:.80}.")
        if isinstance(self.metric, MetricSpec | CustomMetric):
            raise ConfigError(
                f"A {type(self.metric).__name__} defines its own reduction. Pass it in `metrics` "
                "without a MetricSpec around it."
            )


type MetricLike = LossLike | ContextFunction | MetricSpec | CustomMetric
"""A loss, the name of a loss or of a built-in metric, a function of the context, and so on."""
