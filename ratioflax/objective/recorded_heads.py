"""`RecordedHeads`: what a trained state records about its outputs and its inputs."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from ratioflax.data.batches import Batch
from ratioflax.data.frames import ColumnNames, parse_column_names
from ratioflax.errors import ConfigError
from ratioflax.objective.core import Objective, attach_heads, get_output_heads
from ratioflax.objective.output_heads import OutputHead, OutputHeads
from ratioflax.utils.pytrees import is_traced

_RECORD_HINT = "To change what the outputs mean, call rf.record_heads(state, loss)."


@dataclass(frozen=True, eq=False, repr=False)
class RecordedHeads:
    """The pytree metadata of a trained state, which compares by value.

    Attributes:
        heads: The head of each loss term that the state was trained on.
        has_scale: For each head, whether training had a `scale`. It is `None` if that is unknown.
        column_names: The columns of the data frames among the training inputs, if there were any.
        problem: Why the heads can't be used to predict, if they can't.
    """

    heads: tuple[OutputHead, ...]
    has_scale: tuple[bool, ...] | None = None
    column_names: ColumnNames | None = None
    problem: str | None = None

    def resolve_objective(self, objective: Objective) -> Objective:
        """Returns the objective for inference through these heads.

        A loss with the identity link and an `output_scale` of 1 takes the head of its output. Any
        other that differs from it raises `ConfigError`, once a call of the model has shown that.
        """
        if self.problem is not None:
            raise ConfigError(self.problem)
        loss_heads = get_output_heads(objective)
        if [head.to_config() for head in self.heads] == _get_concrete_configs(loss_heads):
            return objective
        conflicts, adopting_terms = list(loss_heads.conflicts), []
        for head in loss_heads.heads:
            if self._should_adopt(head):
                adopting_terms.append(head.name)
            for recorded in self.heads:
                has_same_link = head.is_plain() or recorded.has_same_link(head)
                if not has_same_link or recorded.has_other_levels(head):
                    remedy = "Pass None, or a loss with the default link and output_scale."
                    remedy = "Pass None, or a loss with those levels." if has_same_link else remedy
                    message = f"{_describe_difference(recorded, head)} {remedy} {_RECORD_HINT}"
                    conflicts.append((recorded.selector.output, head.selector.output, message))
        recorded_outputs = {head.selector.output for head in self.heads}
        new_heads = [
            head for head in loss_heads.heads if head.selector.output not in recorded_outputs
        ]
        heads = OutputHeads((*self.heads, *new_heads), tuple(conflicts))
        return attach_heads(objective, heads, tuple(adopting_terms))

    def _should_adopt(self, loss_head: OutputHead) -> bool:
        """Returns whether the term of `loss_head` must score these heads' predictions."""
        if any(x.name == loss_head.name and x.is_equivalent(loss_head) for x in self.heads):
            return False  # it is a term that the state was trained on
        has_other_kind = any(type(x.kind) is not type(loss_head.kind) for x in self.heads)
        return loss_head.is_plain() or has_other_kind

    def require_same_heads(self, objective: Objective) -> None:
        """Raises `ConfigError` if training on `objective` would change what the outputs mean."""
        hint = (
            "A traced step can't change the state's structure, so first call "
            "state = rf.record_heads(state, loss)."
        )
        loss_heads = get_output_heads(objective).heads
        for head in loss_heads:
            names = head.selector.output, ""  # an unnamed loss reads the model's only output
            candidates = [x for x in self.heads if not names[0] or x.selector.output in names]
            if not candidates:
                raise ConfigError(f"The state has no head for the output {names[0]!r}. {hint}")
            if not any(x.has_same_link(head) and x.has_same_kind(head) for x in candidates):
                raise ConfigError(f"{_describe_difference(candidates[0], head)} {hint}")

    def require_same_scale(self, batch: Batch, hint: str = "A scale may be 1.") -> None:
        """Raises `ConfigError` unless `batch` has a `scale` for the same heads as training had."""
        targets = batch.get("targets")
        for head, had_scale in zip(self.heads, self.has_scale or (), strict=False):
            if isinstance(targets, Mapping) and head.selector.target not in targets:
                continue
            if _has_scale(head, batch) != had_scale:
                for_target = f" for {head.selector.target!r}" if len(self.heads) > 1 else ""
                raise ConfigError(
                    f"The training data have {'a' if had_scale else 'no'} `scale`{for_target}, "
                    f"but these data have {'none' if had_scale else 'one'}, so the predictions "
                    f"would differ in meaning. Pass `scale` to both or to neither. {hint}"
                )

    def has_same_links(self, other: "RecordedHeads") -> bool:
        """Returns whether both can predict, and have the same links and scales."""
        if self.problem or other.problem or len(self.heads) != len(other.heads):
            return False
        return all(map(OutputHead.has_same_link, self.heads, other.heads))

    def with_scale_from(self, batch: Batch) -> Self:
        """Returns a copy that records which heads have a `scale` in `batch`."""
        return replace(self, has_scale=tuple(_has_scale(head, batch) for head in self.heads))

    def to_config(self) -> dict[str, Any]:
        """Returns JSON data, which checkpoints store."""
        heads = [head.to_config() for head in self.heads]
        return {"heads": heads, "has_scale": self.has_scale, "column_names": self.column_names}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Inverts `to_config`."""
        heads = tuple(map(OutputHead.from_config, config["heads"]))
        has_scale = None if config["has_scale"] is None else tuple(config["has_scale"])
        return cls(heads, has_scale, parse_column_names(config["column_names"]))

    @cached_property
    def _key(self) -> str:
        return json.dumps([self.to_config(), self.problem])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RecordedHeads) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        heads = ", ".join(f"{x.name or 'head'}({x.describe()})" for x in self.heads)
        return f"RecordedHeads({heads}, has_scale={self.has_scale}, columns={self.column_names})"


def _get_concrete_configs(heads: OutputHeads) -> list[dict[str, Any]] | None:
    return None if is_traced(heads) else [head.to_config() for head in heads.heads]


def _has_scale(head: OutputHead, batch: Batch) -> bool:
    return head.selector.select_for_target(batch.get("scale")) is not None


def _describe_difference(recorded: OutputHead, loss_head: OutputHead) -> str:
    subject = f"The term {loss_head.name!r}" if loss_head.name else "This loss"
    return f"{subject} has {loss_head.describe()}, but the state has {recorded.describe()}."
