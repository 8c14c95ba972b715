"""How a manifest names audio or an array. Every kind of manifest takes the same forms:

a.zip:OFFSET:SIZE     a span of bytes, as fairseq writes it
a.tar:NAME            a member of a tar or zip
a.ark:OFFSET          audio, or a matrix with an optional [rows,columns], in a Kaldi archive
a.h5:KEY              an array in an HDF5, npz, torch or safetensors file
"""

import posixpath
import re

from featstats_pl.base.errors import ConfigError
from featstats_pl.config.presets import PRESETS
from featstats_pl.io.fetch import looks_like_command
from featstats_pl.io.text import printable
from featstats_pl.sources.entry import BadLine, Entry
from featstats_pl.sources.paths import AUDIO_SUFFIXES, HEADERLESS_SUFFIXES
from featstats_pl.sources.resolver import Resolver

ARRAY_SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".safetensors", ".h5", ".hdf5", ".llc")
_SUFFIXES = (*AUDIO_SUFFIXES, *HEADERLESS_SUFFIXES, *ARRAY_SUFFIXES)
_IN_ARCHIVE = re.compile(r"(.+?\.(?:zip|tar|tgz|tar\.(?:gz|bz2|xz))):(?:(\d{1,18}):(\d{1,18})|(.+))", re.IGNORECASE)
_WAVE_ARCHIVE = re.compile(r"(.+\.ark):(\d{1,18})")
_NAMED_ARRAY = re.compile(r"(.+?\.(?:npz|pth?|safetensors|h5|hdf5)):(?!\d+\[)(.+)", re.IGNORECASE)
_MATRIX = re.compile(r"(.+?)(?::(\d{1,18}))?(?:\[(?:(\d+):(\d+)|:)?(?:,(?:(\d+):(\d+)|:))?\])?", re.DOTALL)


def needs_front_end(what: str) -> ConfigError:
    return ConfigError(
        f"{printable(what)} holds audio. Add a frontend: give --preset NAME, or frontend: {{preset: NAME}} in the "
        f"config. The presets are: {', '.join(PRESETS)}. If its rows also hold arrays, the source's column names them."
    )


def needs_no_front_end(what: str) -> ConfigError:
    return ConfigError(f"{printable(what)} holds stored features. Leave frontend out, and give no --preset.")


def is_address(text: str) -> bool:
    """Whether it plainly names audio or an array."""
    return text.lower().endswith(_SUFFIXES) or is_inside_a_file(text)


def is_inside_a_file(text: str) -> bool:
    return ":" in text and any(form.match(text) for form in (_IN_ARCHIVE, _WAVE_ARCHIVE, _NAMED_ARRAY))


def _in_archive(name: str, store: str, written: str, resolve: Resolver, line: int) -> Entry | None:
    if looks_like_command(written) or not (match := _IN_ARCHIVE.fullmatch(written)):
        return None
    member = posixpath.normpath(match[4]) if match[4] else (int(match[2]), int(match[3]))
    return Entry(name, resolve.file(match[1], line), store, member=member, line=line)


def audio_entry(name: str, written: str | list[str], resolve: Resolver, line: int) -> Entry:
    """A list is a file for each channel."""
    if isinstance(written, list):
        first, *others = (resolve.file(path, line) for path in written)
        return Entry(name, first, other_channels=others or None, line=line)
    if ":" not in written and "|" not in written:  # nearly always, and long manifests wait for this
        entry = Entry(name, resolve.file(written, line))
        entry.line = line
        return entry
    if match := _WAVE_ARCHIVE.fullmatch(written):
        return Entry(name, f"{resolve.file(match[1], line)}:{match[2]}", "wave_archive", line=line)
    return _in_archive(name, "audio", written, resolve, line) or Entry(name, resolve(written, line), line=line)


def array_entry(name: str, written: str, resolve: Resolver, line: int) -> Entry:
    if written.lower().endswith(AUDIO_SUFFIXES) and not looks_like_command(written):
        raise needs_front_end(resolve.manifest)
    if entry := _in_archive(name, "array", written, resolve, line):
        entry.key = resolve.source.key
        return entry
    if not looks_like_command(written) and (match := _NAMED_ARRAY.fullmatch(written)):
        return Entry(name, resolve.file(match[1], line), "array", match[2], line=line)
    if written.lower().endswith(ARRAY_SUFFIXES):
        return Entry(name, resolve(written, line), "array", resolve.source.key, line=line)
    match = _MATRIX.fullmatch(written)
    assert match is not None
    rows, columns = (match[n] and (int(match[n]), int(match[n + 1])) for n in (3, 5))
    if any(ends and ends[0] > ends[1] for ends in (rows, columns)):
        raise BadLine(resolve.manifest, line, "the range ends before it starts")
    return Entry(name, resolve(match[1], line), "kaldi_matrix", (int(match[2] or 0), rows, columns), line=line)
