"""Kinds of value that several config sections take."""

import os
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
)

from featstats_pl.config.section import Section


def as_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def comma_separated(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else as_list(value)


def check_order(section: Section, low: str, high: str) -> None:
    lowest, highest = getattr(section, low), getattr(section, high)
    if lowest is not None and highest is not None and lowest > highest:
        raise ValueError(f"{low} ({lowest:g}) is above {high} ({highest:g}).")


def _as_text(value: Any) -> Any:
    return str(value) if type(value) is int or isinstance(value, os.PathLike) else value


def _refuse_url(place: str) -> str:
    if "://" in place:
        raise ValueError("this takes a local path, not a URL.")
    return place


Text = Annotated[str, BeforeValidator(_as_text), Field(min_length=1, pattern=r"^[^\x00]*$")]
Place = Annotated[Text, AfterValidator(os.path.expanduser)]
LocalPlace = Annotated[Place, AfterValidator(_refuse_url)]
Names = Annotated[list[Text], BeforeValidator(comma_separated)]
Share = Annotated[float, Field(ge=0, le=1)]
Arguments = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)]
