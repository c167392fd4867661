"""`ConfigError`, and the error message for an unknown name."""

import difflib
from collections.abc import Collection, Iterable


class ConfigError(ValueError):
    """An unknown name or key, or a hyperparameter or config field outside its valid range.

    Examples:
        >>> rf.get_loss("lprr")  # doctest: +IGNORE_EXCEPTION_DETAIL
        Traceback (most recent call last):
        ConfigError: Unknown loss 'lprr'. Did you mean 'lpre'?
    """


def make_unknown_name_error(category: str, name: object, valid_names: Iterable[str]) -> ConfigError:
    """Returns an error that suggests the `valid_names` closest to `name`, or else lists all."""
    by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    if matches := difflib.get_close_matches(str(name).lower(), by_lowercase, n=3):
        hint = f"Did you mean {' or '.join(repr(by_lowercase[match]) for match in matches)}?"
    elif by_lowercase:
        hint = f"Choose from: {', '.join(by_lowercase.values())}."
    else:
        hint = "There are none."
    return ConfigError(f"Unknown {category} {name!r}. {hint}")


def require_known_names(category: str, names: Iterable[str], valid_names: Collection[str]) -> None:
    """Raises `ConfigError` for the first of `names` that isn't in `valid_names`."""
    for name in names:
        if name not in valid_names:
            raise make_unknown_name_error(category, name, valid_names)
