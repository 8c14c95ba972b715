"""LibriSpeech, TED-LIUM 3 and MuST-C, from their usual folders, cut as torchaudio's recipes cut them."""

import logging
import os
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from featstats_pl.base.errors import FeatstatsError
from featstats_pl.io.text import lines
from featstats_pl.io.yaml_files import flat_records
from featstats_pl.sources.entry import BadLine, Entry, Request, number, string
from featstats_pl.sources.manifests.kaldi import pairs
from featstats_pl.sources.paths import walk

log = logging.getLogger(__name__)

_RATE = 16000
_LIBRISPEECH_SUBSET = re.compile(r"(train|dev|test)-[\w-]+")


def _corpus_folder(path: str, *names: str) -> Path:
    """`path` is the corpus's own folder, or the one that holds it."""
    return next((Path(path, name) for name in names if Path(path, name).is_dir()), Path(path)).absolute()


def _folders_in(folder: Path) -> dict[str, Path]:
    children = sorted(folder.iterdir()) if folder.is_dir() else []
    return {child.name: child for child in children if child.is_dir() and not child.name.startswith(".")}


def _chosen(present: dict[str, Path], asked: list[str] | None, corpus: str, what: str = "subset") -> list[Path]:
    names = asked or [name for name in present if name.startswith("train")]
    missing = [name for name in names if name not in present]
    if missing or not names:
        lacks = f"{what} {', '.join(missing)}" if missing else f"training {what}"
        raise FeatstatsError(f"{corpus} has no {lacks}. Present: {', '.join(present) or 'none'}.")
    if not asked:
        log.info("%s: using %s.", corpus, ", ".join(names))
    return [present[name] for name in names]


def _set_samples(entry: Entry, start: int, stop: int) -> Entry:
    entry.start, entry.end, entry.duration = start / _RATE, stop / _RATE, (stop - start) / _RATE
    return entry


def librispeech_entries(path: str, request: Request) -> Iterator[Entry]:
    root = _corpus_folder(path, "LibriSpeech")
    present, asked = _folders_in(root), request.source.subsets
    if _LIBRISPEECH_SUBSET.fullmatch(root.name) and all(name.isdigit() for name in present):
        present, asked = {root.name: root}, asked or [root.name]
    for subset in _chosen(present, asked, f"LibriSpeech in {path}"):
        for chapter, found in groupby(walk(str(subset), (".flac", ".trans.txt")), os.path.dirname):
            texts: dict[str, tuple[str | None, str, int]] = {}
            for file in found:
                if file.endswith(".txt"):
                    texts |= {name: (text, file, line) for line, name, text in pairs(file, checked=False)}
                else:
                    texts.setdefault(Path(file).stem, (None, "", 0))
            speaker = os.path.basename(os.path.dirname(chapter))
            fields = {"speaker": speaker, "chapter": os.path.basename(chapter), "subset": subset.name}
            # A transcript without its audio stays in, so that a half-extracted corpus is noticed.
            for name, text in sorted(texts.items()):
                entry = Entry(name, f"{chapter}/{name}.flac", group=request.wanted.group_in(fields))
                entry.set_text(*text)
                entry.fields = request.wanted.fields_in(fields)
                if os.path.exists(entry.path):
                    entry.size = os.path.getsize(entry.path)
                yield entry


def _talk_entries(stm: str, subset: Path, request: Request) -> Iterator[Entry]:
    for line, text in lines(stm):
        if text.startswith(";;"):
            continue
        words = text.split(None, 6)
        if len(words) < 5:
            raise BadLine(stm, line, "expected talk, channel, speaker, start, end, label and text")
        start, end = (int(number(word, "a time", stm, line) * _RATE) for word in words[3:5])
        if end < start:
            raise BadLine(stm, line, "the segment ends before it starts")
        entry = Entry(
            f"{Path(stm).stem}:{line}", str(subset / "sph" / f"{Path(stm).stem}.sph"), text="".join(words[6:])
        )
        labels = {"speaker": words[2], "talk": words[0]}
        entry.group, entry.fields = request.wanted.group_in(labels), request.wanted.fields_in(labels)
        yield _set_samples(entry, start, end)


def tedlium_entries(path: str, request: Request) -> Iterator[Entry]:
    root = _corpus_folder(path, "TEDLIUM_release-3")
    places = {"train": root / "data", "dev": root / "legacy/dev", "test": root / "legacy/test"}
    present = {name: folder for name, folder in places.items() if (folder / "stm").is_dir()}
    for subset in _chosen(present, request.source.subsets, f"TED-LIUM 3 in {path}"):
        for stm in walk(str(subset / "stm"), (".stm",)):
            yield from _talk_entries(stm, subset, request)


def _language_pair(path: str, asked: str | None) -> Path:
    root = Path(path).absolute()
    if (root / "data").is_dir() and re.fullmatch(r"en-\w+", root.name):
        present = {root.name: root}
    else:
        present = {name: folder for name, folder in _folders_in(root).items() if re.fullmatch(r"en-\w+", name)}
    if not present and (root / "data").is_dir():
        return root
    pair = asked or (next(iter(present)) if len(present) == 1 else "en-de")
    if not asked and len(present) > 1 and pair in present:
        log.info("MuST-C in %s: using the pair %s. Set pair for another.", path, pair)
    return _chosen(present, [pair], f"MuST-C in {path}", "pair")[0]


def mustc_entries(path: str, request: Request) -> Iterator[Entry]:
    present = _folders_in(_language_pair(path, request.source.pair) / "data")
    for subset in _chosen(present, request.source.subsets, f"MuST-C in {path}"):
        manifest, transcripts = (str(subset / "txt" / f"{subset.name}.{suffix}") for suffix in ("yaml", "en"))
        needed = request.wanted.any_text
        texts = (
            lines(transcripts, keep_blank=True, checked=False) if needed or os.path.exists(transcripts) else iter(())
        )
        folder = str(subset / "wav")
        for line, record in flat_records(manifest):
            talk = string(record.get("wav"), "wav", manifest, line)
            start, length = (
                int(number(record.get(key), key, manifest, line) * _RATE) for key in ("offset", "duration")
            )
            entry = Entry(f"{talk}@{record['offset']}", f"{folder}/{talk}", group=request.wanted.group_in(record))
            entry.fields = request.wanted.fields_in(record)
            text_line, text = next(texts, (0, None))
            if text is None and needed:
                raise BadLine(manifest, line, f"{transcripts} has no line for this entry")
            entry.set_text(text, transcripts, text_line)
            yield _set_samples(entry, start, start + length)
        if needed and any(text for _, text in texts):
            raise FeatstatsError(f"{transcripts} has more lines than {manifest} has entries.")
