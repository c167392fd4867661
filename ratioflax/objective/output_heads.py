"""Output heads: the one place where a model's output becomes a prediction."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ratioflax.data.batches import Batch
from ratioflax.errors import ConfigError
from ratioflax.loss import Loss, get_loss
from ratioflax.loss.config import OUTPUT_SCALE_RANGE
from ratioflax.loss.hyperparameters import serialize_hyperparameter, validate_hyperparameter
from ratioflax.loss.links import LinkName
from ratioflax.objective.head_kinds import HeadKind, Point, get_head_kind, parse_kind_config
from ratioflax.objective.selectors import Selector, check_target_names
from ratioflax.utils.arrays import Values
from ratioflax.utils.pytrees import is_traced
from ratioflax.utils.units import convert_to_unit, split_unit

_LINK_LOSS = get_loss("mape")  # any loss applies a link and a scale
_SCALE_TOLERANCE = 1e-5
_FORMATTER: Any = {"all": "{:.7g}".format}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class OutputHead:
    """What one output means: its prediction is `scale · output_scale · link(output)`, of a kind.

    Attributes:
        name: The name of the loss term that defines it.
        selector: The names of the output and of its target.
        link: The name of the link.
        output_scale: The factor on the link, in the targets' unit.
        kind: Whether the values are points or quantiles.
        hides_link: Whether a config chose `link`, so that the user's functions must not see it.
        hides_scale: The same for `output_scale`. With the identity link, the config's model then
            adds a shift too.
    """

    name: str = field(metadata={"static": True})
    selector: Selector = field(metadata={"static": True})
    link: LinkName = field(metadata={"static": True})
    output_scale: Any
    kind: HeadKind
    hides_link: bool = field(default=False, metadata={"static": True})
    hides_scale: bool = field(default=False, metadata={"static": True})

    @classmethod
    def from_loss(cls, name: str, selector: Selector, loss: Loss, *hidden_choices: bool) -> Self:
        """Returns the head that the term `name` trains."""
        return cls(
            name, selector, loss.link, loss.output_scale, get_head_kind(loss), *hidden_choices
        )

    @property
    def link_loss(self) -> Loss:
        """A loss with the head's link and `output_scale`, and an arbitrary formula."""
        return replace(_LINK_LOSS, link=self.link, output_scale=self.output_scale)

    def predict(self, output: Array, scale: Values | None) -> Array:
        """Returns the predictions for an output of shape `[B, ...]` and a `scale` of `[B]`."""
        return self.kind.finalize_values(self.link_loss.predict(output, scale))

    def match_targets(self, targets: Array) -> Self:
        """Returns the head, as a point head if its kind doesn't fit these aligned targets."""
        return self if self.kind.fits_targets(targets.shape) else replace(self, kind=Point())

    def with_batch(self, batch: Batch) -> Self:
        """Returns the head for the shape of its targets in a training batch, if that has them."""
        targets = self.selector.select_for_target(batch.get("targets"))
        if targets is None:
            return self
        return replace(self, kind=self.kind.with_target_shape(targets.shape))

    def expose_output(self, output: Array) -> Array:
        """Returns the output that would make the same prediction without the hidden choices."""
        if not (self.hides_link or self.hides_scale):
            return output
        loss = self.link_loss if self.hides_scale else replace(self.link_loss, output_scale=1.0)
        if self.hides_link or self.link == "identity":
            return loss.predict(output)
        if self.link == "exp":
            return output + jnp.log(loss.predict(jnp.zeros_like(output)))
        predictions = loss.predict(output)
        return predictions + jnp.log(-jnp.expm1(-predictions))  # the inverse of softplus

    def is_plain(self) -> bool:
        """Returns whether the link is the identity and `output_scale` is 1."""
        mantissa, unit = split_unit(self.output_scale)
        is_known = unit is None and not is_traced(mantissa)
        return self.link == "identity" and is_known and bool(np.all(mantissa == 1))

    def has_same_link(self, other: "OutputHead") -> bool:
        """Returns whether the links are equal, and the scales too unless one is traced."""
        if self.link != other.link or is_traced(self.output_scale, other.output_scale):
            return self.link == other.link
        (scale, unit), other_unit = split_unit(self.output_scale), split_unit(other.output_scale)[1]
        if (unit is None) != (other_unit is None):
            return False
        if unit is not None and other_unit is not None and not unit.has_same_dim(other_unit):
            return False
        other_scale = convert_to_unit(other.output_scale, unit, "output_scale")
        pairs = zip(np.shape(scale)[::-1], np.shape(other_scale)[::-1], strict=False)
        is_comparable = all(a == b or 1 in (a, b) for a, b in pairs)
        return is_comparable and np.allclose(other_scale, scale, rtol=_SCALE_TOLERANCE, atol=0)

    def is_equivalent(self, other: "OutputHead") -> bool:
        """Returns whether the heads have the same output, link, scale and kind."""
        is_same_output = self.selector == other.selector
        return is_same_output and self.has_same_kind(other) and self.has_same_link(other)

    def has_same_kind(self, other: "OutputHead") -> bool:
        """Returns whether the kinds are of one class, and have the same levels unless traced."""
        return type(self.kind) is type(other.kind) and not self.has_other_levels(other)

    def has_other_levels(self, other: "OutputHead") -> bool:
        """Returns whether neither head is a point head, and their kinds differ."""
        kinds = self.kind, other.kind
        if is_traced(kinds) or any(isinstance(kind, Point) for kind in kinds):
            return False
        first, second = (kind.to_config() | {"point_ranks": None} for kind in kinds)
        return first != second

    def describe(self) -> str:
        """Returns the link, `output_scale` and any levels, for an error message."""
        mantissa, unit = split_unit(self.output_scale)
        if is_traced(self):
            return f"link={self.link!r}"
        scale = np.array2string(
            np.asarray(mantissa), separator=", ", threshold=6, formatter=_FORMATTER
        )
        text = f"link={self.link!r}, output_scale={scale}" + ("" if unit is None else f" {unit}")
        levels = self.kind.to_config().get("levels")
        return text if levels is None else f"{text}, q={levels}"

    def to_config(self) -> dict[str, Any]:
        """Returns JSON data, which checkpoints store."""
        return {
            "name": self.name,
            "output": self.selector.output,
            "target": self.selector.target,
            "link": self.link,
            "output_scale": serialize_hyperparameter(self.output_scale, "output_scale"),
            "hides_link": self.hides_link,
            "hides_scale": self.hides_scale,
            **self.kind.to_config(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Inverts `to_config`."""
        scale = validate_hyperparameter(config["output_scale"], OUTPUT_SCALE_RANGE, "output_scale")
        selector, kind = Selector(config["output"], config["target"]), parse_kind_config(config)
        hidden = config["hides_link"], config["hides_scale"]
        return cls(config["name"], selector, config["link"], scale, kind, *hidden)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class OutputHeads:
    """The heads of a model. Of several that read the same output, the first applies.

    Only a call of the model shows which those are: if it returns one array, all of them.

    Attributes:
        heads: The heads.
        conflicts: Two output names and an error message, for each pair of heads that disagree.
    """

    heads: tuple[OutputHead, ...]
    conflicts: tuple[tuple[str, str, str], ...] = field(default=(), metadata={"static": True})

    def check_conflicts(self, outputs: object) -> None:
        """Raises `ConfigError` if two heads make different predictions from the same output."""
        for first, second, message in self.conflicts:
            if first == second or not isinstance(outputs, Mapping):
                raise ConfigError(message)

    def check_scale(self, scale: object) -> None:
        """Raises `ConfigError` for a `scale` that no head would apply."""
        if scale is not None and not self.heads:
            raise ConfigError(
                "`scale` multiplies the prediction of a loss's head, but the objective has only "
                "function terms. Omit it, and multiply the outputs by it if that is intended."
            )
        check_target_names([x.selector for x in self.heads], {"scale": scale}, None, False)

    def find_head(self, output_name: str, outputs: object) -> OutputHead:
        """Returns the head that applies to an output that some head reads."""
        is_mapping = isinstance(outputs, Mapping)
        return next(x for x in self.heads if not is_mapping or x.selector.output == output_name)

    def predict(self, outputs: Any, scale: Any = None) -> Any:
        """Returns the predictions, in the structure of `outputs`. Other entries are unchanged."""
        self.check_conflicts(outputs)
        predictions = {
            head.selector.output: head.predict(output, head.selector.select_for_target(scale))
            for head, output in self._pair_with_outputs(outputs)
        }
        return _replace_entries(outputs, predictions)

    def expose_outputs(self, outputs: Any) -> Any:
        """Returns the outputs as the user's functions see them, by `OutputHead.expose_output`."""
        pairs = self._pair_with_outputs(outputs)
        return _replace_entries(outputs, {x.selector.output: x.expose_output(y) for x, y in pairs})

    def _pair_with_outputs(self, outputs: object) -> list[tuple[OutputHead, Array]]:
        pairs = [(head, head.selector.get_output(outputs)) for head in self.heads]
        return [(x, y) for x, y in pairs if self.find_head(x.selector.output, outputs) is x]


def _replace_entries(outputs: object, entries: dict[str, Array]) -> Any:
    if isinstance(outputs, Mapping):
        return {**outputs, **entries}
    return next(iter(entries.values()), outputs)
