"""Selectors: the selection of a loss's arguments from a model's outputs and a batch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict, cast

import chex
import jax
import numpy as np
from jax import Array

from ratioflax.data.batches import PADDING_MASK_KEY, PER_TARGET_KEYS, Batch, count_examples
from ratioflax.data.masks import get_compact_example_mask
from ratioflax.errors import ConfigError, ShapeError, require_known_names
from ratioflax.parallel.batch_layout import SHARED_WHERE_KEY
from ratioflax.utils.shapes import append_unit_axes, convert_chex_errors
from ratioflax.utils.units import split_unit


class TargetArrays(TypedDict):
    """The keyword arguments of a loss that come from a batch. Each may be a Quantity."""

    targets: Array
    where: Array | None
    weights: Array | None
    scale: Array | None
    reference: Array | None


class Selector(NamedTuple):
    """The names of an output and of its target. Both are empty for an unnamed loss."""

    output: str
    target: str

    def get_output(self, outputs: object) -> Array:
        """Returns the selected array among a model's `outputs`."""
        output = _select_entry(outputs, self.output, "output", "The model returns")
        if not isinstance(split_unit(output)[0], Array | np.ndarray):
            raise ShapeError(
                f"The model must return an array, or a dict of arrays by head, not a "
                f"{type(output).__name__}. The `call` of create_state can convert it."
            )
        return output

    def get_target_arrays(self, batch: Batch) -> TargetArrays:
        """Returns the selected arrays in `batch`, unchanged."""
        if batch.get("targets") is None:
            raise ConfigError(f"A loss needs 'targets', but the batch has only {list(batch)}.")
        targets = _select_entry(batch["targets"], self.target, "target", "The batch has")
        arrays = {key: self.select_for_target(batch.get(key)) for key in PER_TARGET_KEYS}
        if arrays["where"] is None:
            arrays["where"] = batch.get(SHARED_WHERE_KEY)
        return cast(TargetArrays, arrays | {"targets": targets})

    def select_for_target[T](self, value: T | Mapping[str, T] | None) -> T | None:
        """Returns the target's entry of a mapping by target name, and any other value unchanged."""
        return value.get(self.target) if isinstance(value, Mapping) else value

    def get_loss_arguments(self, outputs: object, batch: Batch) -> tuple[Array, TargetArrays]:
        """Returns the selected output, and its target arrays aligned with it from axis 0.

        `where` is also false for padding, and for examples that the batch masks for all heads.
        Axis 0 of `where` and of `weights` has the length 1 if they apply to every example.
        """
        output, arrays = self.get_output(outputs), self.get_target_arrays(batch)
        require_batch_axis(output, batch)

        def align_rank[T](tree: T) -> T:
            return cast(T, jax.tree.map(lambda x: append_unit_axes(x, output.ndim), tree))

        where = align_rank(arrays["where"])
        if batch.keys() & {PADDING_MASK_KEY, "weights"} or isinstance(batch.get("where"), Mapping):
            example_mask = align_rank(get_compact_example_mask(batch))
            if example_mask is not None:
                where = example_mask if where is None else example_mask & (where != 0)
        arrays["targets"], arrays["weights"] = align_rank((arrays["targets"], arrays["weights"]))
        return output, arrays | {"where": where}


def has_batch_axis(outputs: object, batch: Batch) -> bool:
    """Returns whether axis 0 of every array in `outputs` has the length of `batch`."""
    return all(np.shape(x)[:1] == (count_examples(batch),) for x in jax.tree.leaves(outputs))


def require_batch_axis(outputs: object, batch: Batch) -> None:
    """Raises `ShapeError` unless axis 0 of every array in `outputs` has the length of `batch`."""
    batch_size = count_examples(batch)
    with convert_chex_errors(
        lambda: (
            f"The model's outputs have the shape {jax.tree.map(np.shape, outputs)} and its inputs "
            f"{jax.tree.map(np.shape, batch['inputs'])}, but axis 0 of both must be the batch axis."
        )
    ):
        chex.assert_shape(jax.tree.leaves(outputs), (batch_size, ...))


def check_target_names(
    selectors: Sequence[Selector], batch: Batch, outputs: object, has_functions: bool
) -> None:
    """Raises `ConfigError` for a target name in `batch` that no term reads, most likely a typo.

    Args:
        selectors: The selectors of the objective's loss terms.
        batch: A batch, which may contain only some of its keys.
        outputs: The model's outputs, or `None` if the model hasn't been called yet.
        has_functions: Whether the objective has function terms, which may read an output's target.
    """
    if not selectors:
        return
    target_names = [selector.target for selector in selectors]
    if isinstance(targets := batch.get("targets"), Mapping):
        for selector in selectors:
            selector.get_target_arrays(batch)  # raises for a missing target, the more useful error
        for name in targets:
            may_be_output = outputs is None or (isinstance(outputs, Mapping) and name in outputs)
            if name not in target_names and not (has_functions and may_be_output):
                raise ConfigError(
                    f"No term reads the target {name!r}: the losses read {target_names}. Add a "
                    "term for it, or move it to the batch's `extras` if a function needs it."
                )
        target_names = list(targets)
    for key in PER_TARGET_KEYS:
        if isinstance(batch.get(key), Mapping):
            if target_names == [""]:
                raise ConfigError(f"A single loss takes one array as `{key}`, not a mapping.")
            require_known_names(f"target in `{key}`:", batch[key], target_names)


def _select_entry(tree: object, name: str, role: str, subject: str) -> Array:
    """Returns `tree[name]` of a mapping, or else `tree`. `role` and `subject` phrase the errors."""
    if not isinstance(tree, Mapping):
        return cast(Array, tree)
    if not name:
        arguments = ", ".join(f"{key}=loss" for key in tree)
        raise ConfigError(
            f"{subject} the {role}s {list(tree)}, but a single loss takes one array. "
            f"Name a term for each with rf.Objective({arguments})."
        )
    if name not in tree:
        raise ConfigError(
            f"There is no {role} {name!r}. {subject} the {role}s {list(tree)}: name the term "
            f"after one, or select one with rf.Term(loss, {role}=...)."
        )
    return cast(Array, tree[name])
