"""The loss registry of `ratioflax`, which re-exports its public names."""

# Importing a module of entries registers its losses.
from .entries import distance, logarithmic, per_sample, relative, robust, two_sided

__all__ = ["distance", "logarithmic", "per_sample", "relative", "robust", "two_sided"]
