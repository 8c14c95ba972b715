"""The base of every config section."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from featstats_pl.errors import suggest


class Section(BaseModel):
    """Frozen, and an unknown key is an error that gives the likely one."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if given is None:
            return {}
        if not isinstance(given, dict):
            return given
        for key, value in given.items():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {suggest(str(key), cls.model_fields)}")
            if isinstance(value, bool) and "bool" not in str(cls.model_fields[key].annotation):
                raise ValueError(f"'{key}' cannot be {str(value).lower()}. Quote the value if it is text.")
        return given
