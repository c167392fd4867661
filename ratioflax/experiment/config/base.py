"""The pydantic base classes of a config's sections and of `run.json`."""

from collections.abc import Mapping
from typing import Any, Self

import pydantic

JsonObject = dict[str, Any]
"""A mapping as YAML or JSON stores it."""


class ConfigModel(pydantic.BaseModel):
    """A frozen model that rejects unknown keys and infinities. A null selects the default."""

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: object) -> object:
        if not isinstance(values, Mapping):
            return values
        return {k: v for k, v in values.items() if v is not None or k not in cls.model_fields}

    def replace(self, **changes: object) -> Self:
        """Returns a copy with the fields in `changes`, which are not validated."""
        return self.model_copy(update=changes)


class StoredModel(ConfigModel, validate_by_name=True, serialize_by_alias=True):
    """A part of `run.json`. A field's stored key is its `alias`, or else its name.

    A test pins the keys, so a renamed field needs its former name as an `alias`.
    """


class NamedConfig(pydantic.BaseModel):
    """A section with a `name`, whose undeclared keys are hyperparameters or arguments.

    A string is short for `{name: STRING}`. The section serialises to the keys that were set, in
    their order, so an unset key and a null stay distinct.
    """

    model_config = pydantic.ConfigDict(frozen=True, extra="allow", coerce_numbers_to_str=True)

    _keys: tuple[str, ...] = ()

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _parse_section(
        cls, values: Any, validate: pydantic.ModelWrapValidatorHandler[Self]
    ) -> Self:
        if isinstance(values, cls):
            return values
        if hasattr(values, "to_config"):
            values = values.to_config()
        values = {"name": values} if isinstance(values, str) else values
        section = validate(values)
        section._keys = tuple(values)
        return section

    @pydantic.model_serializer
    def to_dict(self) -> JsonObject:
        """Returns the keys that were set, with their values."""
        values = dict(self)
        return {key: values[key] for key in self._keys}

    def with_defaults(self, defaults: Mapping[str, object]) -> Self:
        """Returns the section with `defaults` for the keys that it doesn't set."""
        return self.model_validate({**defaults, **self.to_dict()})

    def with_values(self, values: Mapping[str, object]) -> Self:
        """Returns the section with `values` added, replacing any that it sets."""
        return self.model_validate({**self.to_dict(), **values})
