"""The rows of a CSV, TSV or `a|b` list, as a program or a spreadsheet saves it, and lines of token ids."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from statistics import mode
from typing import NamedTuple

from featstats_pl.base import limits
from featstats_pl.base.errors import FeatstatsError, first_few
from featstats_pl.io.text import lines, raw_lines
from featstats_pl.sources.addresses import is_address, needs_no_front_end
from featstats_pl.sources.entry import BadLine, Request
from featstats_pl.sources.paths import has_suffix
from featstats_pl.sources.resolver import Resolver
from featstats_pl.sources.rows.json_records import Record, shared_out
from featstats_pl.sources.rows.roles import ABSENT, NAME_THE_SPAN, Roles, column_name, payload_names

_DELIMITERS = "\t|;,"
_LINES_LOOKED_AT = 30
_MOST_LINES_IN_A_CELL = 100  # of a TSV, where an open quote may also be plain text
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_WAV2LETTER = re.compile(r"\S+ +(\S+) +\d+(\.\d*)?( |$)")
_WAV2LETTER_COLUMNS = ["id", "audio", "milliseconds", "text"]
_TOKENS = re.compile(r"(?:([^\s|]*[^\d\s|]\d*|\d+(?=[|\t]\d+ ))[\s|]+)?(\d[\d\s]*)")
TOKEN_SUFFIXES = (".km", ".km.gz")


class TableLayout(NamedTuple):
    delimiter: str
    header: list[str] | None
    first_line: int  # of data
    quoting: bool  # whether every quote is closed. Common Voice opens some that it never closes
    examples: list[list[str]]  # the first rows, if there is no header


def _cells(text: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return text.strip().split(None, len(_WAV2LETTER_COLUMNS) - 1)
    cells = [cell.strip() for cell in text.split(delimiter)]
    if '"' not in text or delimiter == "|":
        return cells
    return [cell[1:-1].replace('""', '"').strip() if _QUOTED.fullmatch(cell) else cell for cell in cells]


def _names(text: str, delimiter: str, *, strict: bool = False) -> list[str]:
    """The cells of one row by CSV's rules, or none if it breaks them."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_CHARACTERS))
    try:
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True, strict=strict))
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _filled(cells: list[str] | None) -> int:
    return sum(map(bool, cells or ()))


def is_wav2letter(text: str) -> bool:
    match = _WAV2LETTER.match(text)
    return bool(match and is_address(match[1]) and not re.search("[\t|;,]", text[: match.end()]))


def find_layout(path: str, request: Request) -> TableLayout | None:
    """The header is the line that names the audio column; what stands above it is a title. None if it is no table."""
    given = request.source.payload_column
    names = set(payload_names(request))
    head = list(islice(((line, text) for line, text in raw_lines(path) if text.strip(" \t,;|")), _LINES_LOOKED_AT))
    if head and is_wav2letter(head[0][1].strip()):
        return TableLayout(" ", _WAV2LETTER_COLUMNS, head[0][0], False, [])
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
    if data is None and "|" not in text and not (given and given.isdigit()):
        return None
    splitting = [one for one in _DELIMITERS if one in text]
    with_address = [one for one in splitting if any(map(is_address, _names(text, one)))]
    delimiter = (with_address or (splitting if data is None and "|" not in text else []) or ["|"])[0]
    quoting = delimiter in ",;" or text.startswith('"')
    if data and _filled(above := _names(head[data - 1][1], delimiter)) > 1:
        if given and given.isdigit():
            return TableLayout(delimiter, above, head[data][0], quoting, [])
        problem = f"no column is named {given}" if given else "no column has a usual name for the audio"
        raise BadLine(
            path, head[data - 1][0], f"{problem}. Set columns: {{audio: NAME}} to one of: {first_few(above, 30)}"
        )
    # A quoted cell of the first row may hold a tab or a line break, so the other rows show the width.
    width = mode(row.count(delimiter) + 1 for _, row in reversed(head))
    if quoting:
        examples = [_names(row, delimiter) for _, row in head]
    else:
        examples = [cells for _, cells, _ in _plain(iter(head), delimiter, width)]
    return TableLayout(delimiter, None, head[0][0], quoting, examples)


def has_columns(path: str, request: Request) -> bool:
    """Whether it is a table of several columns. fairseq's list of files and their samples is none."""
    try:
        layout = find_layout(path, request)
    except BadLine:  # whose names are unusual
        return True
    if layout is None or layout.header:
        return layout is not None and _filled(layout.header) > 1
    first = layout.examples[0]
    return _filled(first) > 2 or (_filled(first) == 2 and not first[1].isdigit())


def _refuse_unnamed_spans(layout: TableLayout, path: str) -> None:
    """Two neighbouring columns of numbers, some with decimals, of which the first is always the smaller."""
    for at in range(len(layout.examples[0]) - 1):
        pairs = [row[at : at + 2] for row in layout.examples if len(row) > at + 1]
        cells = [cell for pair in pairs for cell in pair]
        numeric = all(re.fullmatch(r"\d+(\.\d*)?", cell) for cell in cells) and "." in "".join(cells)
        if numeric and all(float(start) < float(end) for start, end in pairs):
            raise FeatstatsError(f"{path}: columns {at + 1} and {at + 2} may be a start and an end. {NAME_THE_SPAN}")


def names_of(layout: TableLayout, path: str, request: Request) -> list[str]:
    """Without a header, by what they hold: the file, then its text and perhaps a speaker's number, in either order."""
    if layout.header:
        return layout.header
    if not (request.source.columns and request.source.columns.offset):
        _refuse_unnamed_spans(layout, path)
    width = len(layout.examples[0])
    columns = [[row[at] for row in layout.examples if len(row) > at] for at in range(width)]
    names = [f"column {at + 1}" for at in range(width)]
    audio = next((at for at in range(width) if is_address(columns[at][0])), 0)
    names[audio] = "audio"
    others = [at for at in range(width) if at != audio]
    texts = [at for at in others if not all(re.fullmatch(r"[\d.,]*", cell) for cell in columns[at])]
    speakers = [at for at in others if width > 2 and all(map(str.isdigit, columns[at]))]
    if texts:
        # FLEURS spells each sentence again, with bars between its words.
        sentences = [at for at in texts if any(" " in cell and " |" not in cell for cell in columns[at])]
        names[(sentences or texts)[-1]] = "text"
    if texts and len(speakers) == 1:
        names[speakers[0]] = "speaker"
    return names


def _quoted(numbered: Iterator[tuple[int, str]], path: str, delimiter: str) -> Iterator[tuple[int, list[str], str]]:
    taken: list[tuple[int, str]] = []

    def texts() -> Iterator[str]:
        for line, text in numbered:
            taken.append((line, text))
            yield text.rstrip(" ") + "\n"

    try:
        for cells in csv.reader(texts(), delimiter=delimiter, skipinitialspace=True, strict=True):
            yield taken[0][0], [cell.strip() for cell in cells], taken[0][1]
            taken.clear()
    except csv.Error as error:
        raise BadLine(path, taken[0][0], f"a quote is not closed, or text follows it ({error})") from None


def _plain(numbered: Iterator[tuple[int, str]], delimiter: str, width: int) -> Iterator[tuple[int, list[str], str]]:
    """A quote spans tabs or lines only where the row is not whole otherwise."""
    ahead: list[tuple[int, str]] = []
    while one := (ahead.pop(0) if ahead else next(numbered, None)):
        line, text = one
        cells = _cells(text, delimiter)
        if delimiter == "\t" and '\t"' in f"\t{text}":
            texts = [text]
            while "".join(texts).count('"') % 2 and len(texts) < _MOST_LINES_IN_A_CELL:
                ahead += islice(numbered, max(0, len(texts) - len(ahead)))
                if len(ahead) < len(texts) or len(cells) == ahead[len(texts) - 1][1].count("\t") + 1 == width:
                    break
                texts.append(ahead[len(texts) - 1][1])
            if len(cells) != width or len(texts) > 1:
                whole = _names("\n".join(texts), delimiter, strict=True)
                if len(whole) == width:
                    cells = whole
                    del ahead[: len(texts) - 1]
        yield line, cells, text


def delimited_rows(
    layout: TableLayout, names: list[str], roles: Roles, resolve: Resolver, request: Request
) -> Iterator[tuple[int, Record]]:
    """Cells lose the spaces around them. Leaves out empty rows, and the header where files were joined."""
    path = resolve.manifest
    width = len(names)
    needed = [column for column in (roles.audio, roles.offset, roles.end, roles.channel) if column != ABSENT]
    fewest = 1 + max(map(names.index, needed), default=0)
    numbered = (one for one in raw_lines(path) if one[0] >= layout.first_line)
    found = _quoted(numbered, path, layout.delimiter) if layout.quoting else _plain(numbered, layout.delimiter, width)
    for line, cells, text in shared_out(found, request.share):
        if not any(cells) or cells == layout.header:
            continue
        if len(cells) > width and not layout.header and names[-1] == "text":
            cells[width - 1 :] = [layout.delimiter.join(cells[width - 1 :])]
        if len(cells) < fewest or any(cells[width:]):
            raise BadLine(path, line, f"the row has {len(cells)} cells, and the table has {width} columns")
        row = dict(zip(names, cells, strict=False))
        if row.get(roles.audio) and layout.delimiter != " ":
            row[roles.audio] = resolve.as_spelled(row[roles.audio], text)
        yield line, row


def holds_tokens(path: str, request: Request) -> bool:
    match = _TOKENS.fullmatch(next(lines(path), (0, ""))[1]) if request.stored else None
    has_several = match and len(match[2].split()) > 1 and not is_address(match[1] or "")
    return bool(has_several) or has_suffix(path, TOKEN_SUFFIXES)


def token_rows(path: str, request: Request) -> Iterator[tuple[int, Record]]:
    """A line of ids for each utterance, which may start with the utterance's name."""
    if not request.stored:
        raise needs_no_front_end(path)
    id_column = request.source.columns and request.source.columns.id
    head = [text.split()[0] for _, text in islice(lines(path), _LINES_LOOKED_AT)]
    rises = len(head) > 2 and all(map(str.isdigit, head)) and all(int(a) < int(b) for a, b in pairwise(head))
    if rises and not id_column and not has_suffix(path, TOKEN_SUFFIXES):
        raise FeatstatsError(f"{path}: each line's first number may be its id. Set columns: {{id: 1}} or {{id: none}}.")
    for line, text in lines(path, request.share):
        match = _TOKENS.fullmatch(text)
        if not match:
            raise BadLine(path, line, "expected whole numbers, which may follow a name")
        words = list(chain(filter(None, [match[1]]), match[2].split()))
        name = words.pop(0) if match[1] or id_column == "1" else None
        yield line, {"id": name, "tokens": list(map(int, words))}
