"""The mathematical properties and the domain of a loss function."""

from dataclasses import dataclass, fields
from enum import IntEnum
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Properties:
    """The properties of ℓ(r) for r > 0, at a loss's hyperparameters.

    A distance loss is treated as a function of r at a fixed target, and a per-sample loss as a
    function of all the sample's predictions. With traced or scheduled hyperparameters, a property
    is true only if it is true for every value.

    Attributes:
        differentiable: The derivative is continuous.
        symmetric: ℓ(r) = ℓ(1/r).
        bounded: ℓ has an upper bound, so no outlier can dominate.
        convex_in_ratio: ℓ is convex in the prediction.
        convex_in_log: ℓ is convex in log r, which the exp link optimises.
        lipschitz_in_ratio: The derivative with respect to r is bounded.
        lipschitz_in_log: The derivative with respect to log r is bounded.
        ratio_based: ℓ depends only on r, unlike a distance or deviance loss.
        even: ℓ is a distance loss that is equal for the errors e and −e.
        estimates: The statistic that a model trained with ℓ predicts, as display text.
        per_sample: ℓ has one value for each sample, and not one for each element.
        estimates_mean: That statistic is the conditional mean. A run on a table then calibrates
            its predictions to the total of the training targets.

    Examples:
        >>> properties = rf.get_loss("gamma_deviance").properties
        >>> properties.convex_in_log, properties.symmetric, properties.estimates_mean
        (True, False, True)
    """

    differentiable: bool = False
    symmetric: bool = False
    bounded: bool = False
    convex_in_ratio: bool = False
    convex_in_log: bool = False
    lipschitz_in_ratio: bool = False
    lipschitz_in_log: bool = False
    ratio_based: bool = True
    even: bool = False
    estimates: str = "no named statistic"
    per_sample: bool = False
    estimates_mean: bool = False


BOOLEAN_PROPERTY_NAMES = tuple(field.name for field in fields(Properties) if field.type is bool)


class Sign(IntEnum):
    """The finite values that a loss accepts, ordered from the weakest constraint to the strictest.

    Examples:
        >>> max(rf.Sign.ANY, rf.Sign.NON_NEGATIVE).name
        'NON_NEGATIVE'
    """

    ANY = 0
    NON_NEGATIVE = 1
    POSITIVE = 2


class Domain(NamedTuple):
    """The predictions and targets that a loss accepts.

    Attributes:
        prediction: The `Sign` that prediction + offset must have.
        target: The `Sign` that target + offset must have.

    Examples:
        >>> rf.Domain(target=rf.Sign.NON_NEGATIVE).prediction.name
        'POSITIVE'
    """

    prediction: Any = Sign.POSITIVE
    target: Any = Sign.POSITIVE
