"""The rows of a CSV, TSV or `a|b` list, as a program or a spreadsheet saves it."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from featstats_pl.base.errors import first_few
from featstats_pl.config.source import SourceConfig
from featstats_pl.io.text import Share, raw_lines
from featstats_pl.sources.addresses import is_address
from featstats_pl.sources.entry import BadLine

AUDIO_COLUMNS = (
    *("audio_filepath", "audio_path", "audio_file", "audio_filename", "wav", "wav_path", "wav_file", "wav_filename"),
    *("audio", "path", "file_name", "filename", "file_path", "filepath", "file", "feats", "features", "feat", "source"),
)
_DELIMITERS = "\t|;,"
_LINES_LOOKED_AT = 30
_QUOTED = re.compile(r'"(?:[^"]|"")*"')


class TableLayout(NamedTuple):
    delimiter: str
    header: list[str] | None
    first_line: int  # of data
    quoting: bool  # whether a quote may span delimiters and lines. Common Voice opens some that it never closes
    examples: list[list[str]]  # the first rows, if there is no header


def column_name(text: str) -> str:
    """As names are compared: "File Name" is file_name."""
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def _cells(text: str, delimiter: str) -> list[str]:
    cells = [cell.strip() for cell in text.split(delimiter)]
    if '"' not in text or delimiter == "|":
        return cells
    return [cell[1:-1].replace('""', '"').strip() if _QUOTED.fullmatch(cell) else cell for cell in cells]


def _names(text: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []


def _filled(cells: list[str] | None) -> int:
    return sum(map(bool, cells or ()))


def find_layout(path: str, source: SourceConfig) -> TableLayout | None:
    """The header is the line that names the audio column; what stands above it is a title. None if it is no table."""
    given = source.columns.audio if source.columns else None
    names = {column_name(given)} if given and not given.isdigit() else set(AUDIO_COLUMNS)
    head = list(islice(((line, text) for line, text in raw_lines(path) if text.strip(" \t,;|")), _LINES_LOOKED_AT))
    best: TableLayout | None = None
    data = None
    for at, (line, text) in enumerate(head):
        split = {delimiter: _names(text, delimiter) for delimiter in _DELIMITERS}
        for delimiter, cells in split.items():
            is_header = not names.isdisjoint(map(column_name, cells)) and not any(map(is_address, cells))
            if is_header and (best is None or _filled(cells) > _filled(best.header)):
                best = TableLayout(delimiter, cells, line + 1, delimiter in ",;" or text.startswith('"'), [])
        if any(is_address(cell) for cells in split.values() for cell in cells):
            data = at
            break
    if best is not None or not head:
        return best
    text = head[data or 0][1]
    if data is None and "|" not in text:
        return None
    delimiter = next((one for one in _DELIMITERS if one in text and any(map(is_address, _names(text, one)))), "|")
    quoting = delimiter in ",;" or text.startswith('"')
    if data and _filled(above := _names(head[data - 1][1], delimiter)) > 1:
        if given and given.isdigit():
            return TableLayout(delimiter, above, head[data][0], quoting, [])
        problem = f"no column is named {given}" if given else "no column has a usual name for the audio"
        raise BadLine(
            path, head[data - 1][0], f"{problem}. Set columns: {{audio: NAME}} to one of: {first_few(above, 30)}"
        )
    split_row = _names if quoting else _cells
    return TableLayout(delimiter, None, head[0][0], quoting, [split_row(row, delimiter) for _, row in head])


def has_header(path: str, source: SourceConfig) -> bool:
    """Whether it is a table of several named columns."""
    try:
        layout = find_layout(path, source)
    except BadLine:  # whose names are unusual
        return True
    return layout is not None and _filled(layout.header) > 1


def _quoted_rows(path: str, layout: TableLayout) -> Iterator[tuple[int, list[str]]]:
    texts = (text.rstrip(" ") + "\n" for line, text in raw_lines(path) if line >= layout.first_line)
    reader = csv.reader(texts, delimiter=layout.delimiter, skipinitialspace=True, strict=True)
    line = layout.first_line
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = layout.first_line + reader.line_num
    except csv.Error as error:
        raise BadLine(path, line, f"a quote is not closed, or text follows it ({error})") from None


def rows(path: str, layout: TableLayout, share: Share) -> Iterator[tuple[int, list[str]]]:
    """(line, cells without the spaces around them). Leaves out empty rows, and the header where files were joined."""
    if layout.quoting:
        found = iter(()) if share.index else _quoted_rows(path, layout)  # which cannot be shared out
    else:
        numbered = raw_lines(path, share)
        found = ((line, _cells(text, layout.delimiter)) for line, text in numbered if line >= layout.first_line)
    return ((line, cells) for line, cells in found if any(cells) and cells != layout.header)
