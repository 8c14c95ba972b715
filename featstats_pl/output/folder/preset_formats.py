"""Which formats go with a result's preset."""

import logging
from collections import deque
from collections.abc import Iterable

from featstats_pl.config.presets import PRESETS
from featstats_pl.output.folder.ownership import Ownership
from featstats_pl.output.formats.table import FORMATS
from featstats_pl.output.formats.writers import Refused
from featstats_pl.output.result import StoredResult

log = logging.getLogger(__name__)


def _preset(result: StoredResult) -> str | None:
    name = (result.frontend or {}).get("preset")
    return name if name in PRESETS else None


def _own_format(result: StoredResult) -> str | None:
    name = _preset(result)
    return next(iter(PRESETS[name].formats), None) if name else None


def has_default_formats(result: StoredResult) -> bool:
    """Whether nobody chose them. A merge of corpora has no config to say so."""
    if result.config:
        return result.config.get("output", {}).get("formats") is None
    return result.formats == ["caiman", _own_format(result)]


def with_own_format(result: StoredResult, owner: Ownership) -> list[str]:
    """Its default formats, with that of its preset's toolkit. Nobody asked for that one, so it never stops a run."""
    own = _own_format(result)
    if own in (None, "caiman") or "caiman" not in result.formats or result.part:
        return result.formats
    assert own is not None
    others = [name for name in result.formats if name != own]
    try:
        files = FORMATS[own](result.moments, result.groups)
        for content in files.values():
            deque(content, maxlen=0)  # a long file is refused only while it is made
        owner.refuse_clashes(files)
    except Refused as refusal:
        log.warning("The preset's own format, %s, is left out: %s.", own, str(refusal).rstrip("."))
        return others
    return [*others, own]


def mismatches(result: StoredResult, formats: Iterable[str]) -> dict[str, str]:
    """A row for the summary, if any of these formats is read by models with another preset than the result's."""
    preset = _preset(result)
    usual = {name: other for other, row in PRESETS.items() for name in row.formats}
    found = [f"{name} goes with the preset {usual[name]}" for name in formats if usual.get(name, preset) != preset]
    if not preset or not found:
        return {}
    return {"Mismatch": f"the format {'; '.join(found)}, but these statistics are for a model that uses {preset}"}
