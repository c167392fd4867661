"""Scaling of numeric columns to scores of about unit variance, with extrapolation."""

from statistics import NormalDist
from typing import Annotated, Literal, Self

import numpy as np
import pydantic

from ratioflax.tabular.columns import Floats, Mask

_MAX_EXTRAPOLATION_WIDTHS = 3  # How far the trend is followed, in widths of the training range.
_RANK_WEIGHT = 0.25
_KNOT_QUANTILES = [0, *(NormalDist().cdf(z) for z in np.linspace(-3, 3, 31)), 1]


class StoredModel(pydantic.BaseModel):
    """A frozen model that is stored in `run.json`. A field's alias, if any, is its stored key."""

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", serialize_by_alias=True, validate_by_name=True
    )


class Scale(StoredModel):
    """An increasing, piecewise linear map from values to scores.

    Attributes:
        knots: Values from the training rows, in increasing order.
        scores: The score of each knot.
        has_missing_indicator: Whether a second input is 1 for missing cells.
        trend: How scores are extrapolated beyond the knots. Format 1 stores none, and is flat.
    """

    knots: tuple[float, ...]
    scores: tuple[float, ...]
    has_missing_indicator: Annotated[bool, pydantic.Field(alias="flags_missing")]
    trend: Literal["flat", "linear", "log"] = "flat"

    @classmethod
    def fit_values(cls, values: Floats, *, has_true_zero: bool = True) -> Self:
        """Fits a blend of rank, which is robust to skew and outliers, and standardised value.

        Args:
            values: The training values, NaN where missing.
            has_true_zero: False for dates, whose logarithm is meaningless.
        """
        finite = np.sort(values[np.isfinite(values)])
        knots = np.unique(np.quantile(finite, _KNOT_QUANTILES, method="nearest"))
        ranks = (finite.searchsorted(knots, "left") + finite.searchsorted(knots, "right")) / 2
        z_scores = _standardize_knots(knots, finite, has_true_zero)
        scores = _RANK_WEIGHT * 12**0.5 * ranks / len(finite) + (1 - _RANK_WEIGHT) * z_scores
        scores -= np.interp(finite, knots, scores).mean()
        is_positive = has_true_zero and knots[0] > 0
        return cls(
            knots=tuple(knots),
            scores=tuple(scores),
            has_missing_indicator=bool(np.isnan(values).any()),
            trend="flat" if len(knots) == 1 else "log" if is_positive else "linear",
        )

    @property
    def trend_scores(self) -> tuple[float, float, float, float]:
        """The scores of the first knot, of its anchor, of the last knot, and of its anchor."""
        low_anchor, high_anchor = self._find_anchor_indices()
        return self.scores[0], self.scores[low_anchor], self.scores[-1], self.scores[high_anchor]

    def is_out_of_range(self, values: Floats) -> Mask:
        """Returns the mask of the values outside the training range."""
        return (values < self.knots[0]) | (values > self.knots[-1])

    def encode_values(self, values: Floats) -> list[Floats]:
        """Returns the scores, 0 where missing, then the missing indicator if there is one."""
        is_missing = np.isnan(values)
        scores = np.where(is_missing, 0, np.interp(values, self.knots, self.scores))
        if self.trend != "flat":
            is_outside = self.is_out_of_range(values)
            scores[is_outside] = self._extrapolate_scores(values[is_outside])
        return [scores, is_missing.astype(float)] if self.has_missing_indicator else [scores]

    def _extrapolate_scores(self, values: Floats) -> Floats:
        """Returns scores on the line through the nearer end knot and its anchor."""
        knots, scores = self._map_to_trend_axis(np.array(self.knots)), np.array(self.scores)
        is_below = values < self.knots[0]
        end, anchor = np.where(is_below, 0, -1), np.where(is_below, *self._find_anchor_indices())
        slope = (scores[end] - scores[anchor]) / (knots[end] - knots[anchor])
        limit = _MAX_EXTRAPOLATION_WIDTHS * np.ptp(knots)
        distances: Floats = np.clip(self._map_to_trend_axis(values) - knots[end], -limit, limit)
        return np.asarray(scores[end] + slope * distances)

    def _find_anchor_indices(self) -> tuple[int, int]:
        """Returns the anchor of each end knot: the nearest knot at least half the range away."""
        knots = self._map_to_trend_axis(np.array(self.knots))
        midpoint = knots[0] + np.ptp(knots) / 2
        low_anchor = max(1, int(knots.searchsorted(midpoint, "left")))
        return low_anchor, min(len(knots) - 1, int(knots.searchsorted(midpoint, "right"))) - 1

    def _map_to_trend_axis(self, values: Floats) -> Floats:
        """Returns the coordinates of `values` on the axis along which the trend is linear."""
        if self.trend != "log":
            return values
        # Zero and negative values have no logarithm, so they use its tangent at the first knot.
        with np.errstate(all="ignore"):
            ratios = values / self.knots[0]
            return np.where(values > 0, np.log(ratios), ratios - 1)


def _standardize_knots(knots: Floats, values: Floats, has_true_zero: bool) -> Floats:
    """Returns the knots' distances from the median in standard deviations, saturating at 6.

    Positive or skewed non-negative values are taken on the log scale, where a power law is linear.
    """
    if has_true_zero and knots[0] > 0:
        knots, values = np.log(knots), np.log(values)
    elif has_true_zero and knots[0] == 0 and values.mean() > np.median(values):
        first_decile = np.quantile(values[values > 0], 0.1)
        knots, values = np.log1p(knots / first_decile), np.log1p(values / first_decile)
    low, median, high = np.quantile(values, [0.05, 0.5, 0.95])
    with np.errstate(over="ignore"):
        std = values.std()
    # An outlier inflates `std`, which would compress all other scores, so quantiles bound it.
    z_scores = (knots - median) / (min(std, (high - low) / 2) or std or 1)
    return np.asarray(z_scores / np.hypot(1, z_scores / 6))
