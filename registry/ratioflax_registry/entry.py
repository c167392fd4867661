"""`Entry`, a registered loss, and its base class `Rule`, which also describes transforms."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from jax import Array
from jax.typing import ArrayLike

from ratioflax_registry.hyperparameters import Hyperparameter
from ratioflax_registry.properties import BOOLEAN_PROPERTY_NAMES, Domain, Properties

type Provenance = Literal["stated", "reconstructed", "standard"]

Divisor = Literal["magnitude", "spread", "reference"]
"""A per-sample loss's denominator: the targets' norm, their standard deviation, or `reference`."""

# Each key is a string of the one-character symbols that its value defines.
SYMBOLS = {
    "⟨": "⟨·⟩ is the weighted mean over one sample's unmasked elements",
    "∂": "∂ⱼ is the central difference along each of the axes, with the step length/n",
    "rz": "r = (prediction + offset)/(target + offset), and z = log r",
    "epy": "p is the prediction, y is the target, and e = p − y",
    "H": "H(x; δ) = x²/2 for |x| ≤ δ, and δ (|x| − δ/2) beyond",
    "w": "w = τ for r ≥ 1, and 1 − τ below",
    "ρ": "ρ(x), with knots a ≤ b < c, is H(x; a) up to b, and beyond it "
    "a (b − a/2) + a u (1 − u/(2 (c − b))), with u = min(x, c) − b",
}

_DIVISOR_CONDITIONS = {
    None: "",
    "magnitude": ", not all 0 in a sample",
    "spread": ", not all equal in a sample",
    "reference": ", and a positive reference",
}


@dataclass(frozen=True, eq=False, repr=False)
class Rule:
    """A formula with validated hyperparameters, which may wrap other loss functions.

    Attributes:
        name: Its name in a config.
        function: Maps `(ratio, *wrapped functions, **hyperparameters)` to the loss.
        hyperparameters: The range and default of each hyperparameter.
        properties: Maps `(*wrapped properties, **hyperparameters)` to the rule's properties. A
            traced or scheduled hyperparameter is passed as NaN.
        domain: Maps `(*wrapped domains, **hyperparameters)` to the rule's domain.
        degree: The exponent of the input's unit in the result's unit, or `None` if the input must
            be dimensionless. It may be a function of the hyperparameters.
        requires: Constraints between hyperparameters, as predicates keyed by their description.
    """

    name: str
    function: Callable[..., Array]
    hyperparameters: Mapping[str, Hyperparameter]
    properties: Callable[..., Properties]
    domain: Callable[..., Domain]
    degree: float | Callable[..., ArrayLike] | None
    requires: Mapping[str, Callable[..., ArrayLike]] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<{self.name}>"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Entry(Rule):
    """A named loss.

    Attributes:
        formula: ℓ as text, which may use `SYMBOLS`.
        description: The purpose of the loss.
        source: The origin of the formula.
        provenance: Whether the formula is stated in the source, reconstructed from it, or standard.
        offset: The default offset.
        per_sample: Whether `function` takes a `Mean` after the ratio, and reduces each sample.
        divisor: The denominator of a per-sample loss. A sample for which it is 0 is rejected.
        detached: Whether it uses `stop_gradient`, so that training doesn't converge to its minimum.
        uses_slopes: Whether it computes finite differences, which are slow to rematerialise.
    """

    formula: str = ""
    description: str = ""
    source: str = ""
    provenance: Provenance = "standard"
    offset: float = 0.0
    per_sample: bool = False
    divisor: Divisor | None = None
    detached: bool = False
    uses_slopes: bool = False

    @property
    def is_built_in(self) -> bool:
        """Whether the contract suites cover it. A user-defined function is checked at each call."""
        return str(getattr(self.function, "__module__", "")).startswith(f"{__package__}.")

    @property
    def symbols(self) -> list[str]:
        """The definitions in `SYMBOLS` that the formula needs."""
        formula = self.formula.replace("ρ", "ρ H")  # The definition of ρ uses H.
        tokens = set(re.findall(r"[⟨∂]|[A-Za-zρ]+", formula))
        return [definition for symbols, definition in SYMBOLS.items() if tokens & set(symbols)]

    @property
    def default_properties(self) -> Properties:
        """The properties at the default hyperparameters."""
        return self.properties(**self._get_defaults())

    def describe_fields(self) -> list[tuple[str, str]]:
        """Returns `(label, text)` pairs for `ratioflax describe` and the catalogue."""
        properties, domain = self.default_properties, self.domain(**self._get_defaults())
        signs = [("any", "non-negative", "positive")[sign] for sign in domain]
        divisor_condition = _DIVISOR_CONDITIONS[self.divisor]
        true_properties = [name for name in BOOLEAN_PROPERTY_NAMES if getattr(properties, name)]
        lines = [("formula", self.formula)]
        lines += [(name, str(spec)) for name, spec in self.hyperparameters.items()]
        if self.per_sample:
            lines.append(("axes", "the axes of one sample; default all but axis 0"))
        if self.offset:
            lines.append(("offset", f"default {self.offset:g}"))
        return [
            *lines,
            *[("requires", constraint) for constraint in self.requires],
            ("estimates", properties.estimates),
            ("properties", ", ".join(true_properties)),
            ("domain", "{} predictions, {} targets{}".format(*signs, divisor_condition)),
            ("source", f"{self.source}; {self.provenance}"),
        ]

    def _get_defaults(self) -> dict[str, float]:
        specs = self.hyperparameters.items()
        return {name: math.nan if spec.default is None else spec.default for name, spec in specs}
