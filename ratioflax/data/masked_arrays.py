"""NumPy masked arrays in a batch: the targets' masks become `where`, and others are rejected."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from ratioflax.errors import ConfigError, ShapeError
from ratioflax.parallel.batch_layout import SHARED_WHERE_KEY
from ratioflax.utils.shapes import append_unit_axes
from ratioflax.utils.units import attach_unit, split_unit

type _Mask = NDArray[np.bool_]
type TargetMasks = _Mask | Mapping[str, _Mask]
"""True for the unmasked elements of the targets, as one array or by target name."""


def reject_masked_elements(tree: object, key: str) -> None:
    """Raises `ConfigError` if an array in `tree`, the batch's entry `key`, has masked elements."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, np.ma.MaskedArray) and (count := np.count_nonzero(leaf.mask)):
            remedy = (
                "Pass one masked array, as from np.ma.stack, and not a sequence of them."
                if key == "targets"
                else "Only the mask of `targets` acts as `where`. Replace the masked elements with "
                "array.filled(value), and exclude any unusable examples with `where`."
            )
            raise ConfigError(
                f"`{key}` contains a NumPy masked array with {count} of {leaf.size} elements "
                f"masked, whose mask would be ignored. {remedy}"
            )


def split_target_masks(targets: object) -> tuple[object, TargetMasks | None]:
    """Returns `targets` without masks, and their inverted masks, or `None` if they have none.

    A masked array has a mask even if nothing is masked, so that all batches have one structure.
    """
    if type(targets) is np.ndarray:
        return targets, None
    if isinstance(targets, Mapping):
        pairs: dict[str, Any] = {name: split_target_masks(x) for name, x in targets.items()}
        masks = {name: mask for name, (_, mask) in pairs.items() if mask is not None}
        return {name: values for name, (values, _) in pairs.items()}, masks or None
    array: object
    array, unit = split_unit(targets)
    if not isinstance(array, np.ma.MaskedArray):
        return targets, None
    return attach_unit(np.asarray(array), unit), np.broadcast_to(~array.mask, array.shape)


def merge_target_masks(batch: Mapping[str, Any], masks: TargetMasks) -> dict[str, object]:
    """Returns the entries of a normalised batch that change when `masks` join its `where`.

    If the result is a mapping by target, a mask for all terms is kept as `SHARED_WHERE_KEY`, since
    only such a mask excludes examples from function terms and batch statistics.
    """
    where = batch.get("where")
    if not isinstance(masks, Mapping):
        if not isinstance(where, Mapping):
            return {"where": _intersect_masks(masks, where)}
        combined = {name: _intersect_masks(masks, x) for name, x in where.items()}
        return {"where": combined, SHARED_WHERE_KEY: masks}
    entries: dict[str, object] = {}
    if where is not None and not isinstance(where, Mapping):
        entries[SHARED_WHERE_KEY], where = where, dict.fromkeys(batch["targets"], where)
    where = where or {}
    combined = {name: _intersect_masks(mask, where.get(name)) for name, mask in masks.items()}
    return entries | {"where": {**where, **combined}}


def _intersect_masks(mask: _Mask, where: Any) -> object:
    if where is None:
        return mask
    if any(a != b and 1 not in (a, b) for a, b in zip(mask.shape, where.shape, strict=False)):
        raise ShapeError(
            f"`where` of shape {where.shape} doesn't align from axis 0 with masked targets of "
            f"shape {mask.shape}."
        )
    rank = max(mask.ndim, where.ndim)
    return append_unit_axes(where != 0, rank) & append_unit_axes(mask, rank)
