"""The exceptions and the warning that ratioflax raises, including the registry's `ConfigError`."""

from ratioflax_registry.errors import ConfigError, make_unknown_name_error, require_known_names

__all__ = [
    "ConfigError",
    "DataError",
    "DomainError",
    "ShapeError",
    "TrainingError",
    "TrainingWarning",
    "make_unknown_name_error",
    "require_known_names",
]


class TrainingWarning(UserWarning):
    """Training completed, but the result may be unreliable."""


class ShapeError(ValueError, AssertionError):
    """Incompatible array shapes. It is also an `AssertionError`, as chex's shape errors are."""


class DomainError(ValueError):
    """Predictions, targets or weights for which the loss is not defined."""


class DataError(ValueError):
    """A table or a saved run that is malformed or unreadable."""


class TrainingError(RuntimeError):
    """Training can't continue, for example because every step is non-finite."""
