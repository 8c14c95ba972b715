"""Do the files that models read hold the statistics of the result beside them?"""

import struct
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from featstats_pl.base.errors import FeatstatsError
from featstats_pl.output.formats.containers import fields_of
from featstats_pl.output.formats.readers import Fields
from featstats_pl.output.formats.table import FORMATS
from featstats_pl.output.reference import FOREIGN
from featstats_pl.output.result import STATS_FILE, StoredResult

_ROUNDING = 1e-6  # of float32, and of the way through stats.json


def _kaldi_table(data: bytes) -> Fields:
    """As `writers.kaldi` lays it out."""
    matrices = {}
    start = 0
    while start < len(data):
        key_end = data.index(b" \0BDM ", start)
        _, rows, _, columns = struct.unpack_from("<bibi", data, key_end + 6)
        matrix = np.frombuffer(data, "<f8", abs(rows * columns), key_end + 16)
        matrices[data[start:key_end].decode()] = matrix
        start = key_end + 16 + matrix.nbytes
    return matrices


def _numbers(path: Path) -> Fields:
    fields = _kaldi_table(path.read_bytes()) if path.suffix == ".ark" else fields_of(path)
    return {name: value for name, value in fields.items() if not isinstance(value, dict)}


def _holds(path: Path, content: bytes) -> bool:
    """Whether it has the numbers that `content` has. The bytes differ between versions of torch and NumPy."""
    if path.read_bytes() == content:
        return True
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, path.name).write_bytes(content)
        expected = _numbers(Path(scratch, path.name))
    found = _numbers(path)
    expected.pop("frames", None)  # our own note in SpeechBrain's file, which no model reads
    for name, values in expected.items():
        ours = np.asarray(values, np.float64)
        theirs = np.asarray(found.get(name, np.nan), np.float64)
        if ours.shape != theirs.shape or not np.allclose(theirs, ours, rtol=_ROUNDING, atol=0):
            return False
    return True


def format_problems(name: str, result: StoredResult, folder: Path, prefix: str = "") -> Iterator[str]:
    """For one format, and a result without named outputs, whose files' names start with `prefix`."""
    row = FORMATS[name]
    present = [file for file in row.files if (folder / prefix / file).exists()]
    if not present and name not in result.formats:
        return
    try:
        files = row(result.moments, result.groups)
        expected = {file: one if isinstance(one, bytes) else b"".join(one) for file, one in files.items()}
    except FeatstatsError:  # so whatever is there is not of this result
        expected = {}
    for file in row.files:
        if file in present:
            try:
                if file not in expected or not _holds(folder / prefix / file, expected[file]):
                    yield f"{prefix}{file} does not hold the statistics of {STATS_FILE}"
            except (OSError, ValueError, TypeError, struct.error) as error:
                yield f"{prefix}{file} cannot be read as statistics: {error}"
        elif file in expected:
            yield f"{prefix}{file} is missing"


def _espnet_stage_problems(result: StoredResult, folder: Path) -> Iterator[str]:
    """ESPnet trains on the ids in the shape files, so a short one would silently cost it data."""
    yield from format_problems("espnet", replace(result, formats=["espnet"]), folder, "train/")
    for name in ("train/speech_shape", "valid/speech_shape"):
        if not (folder / name).is_file():
            yield f"{name} is missing"
        elif name.startswith("train/") and (folder / name).read_bytes().count(b"\n") != result.utterances:
            yield f"{name} does not list the {result.utterances:,} utterances of {STATS_FILE}"


def file_problems(result: StoredResult, folder: Path) -> Iterator[str]:
    """For every format that lies in the result's folder or that it lists, and for each of its named outputs."""
    if result.command == FOREIGN:  # it was read from these very files
        return
    if "espnet_stage" in result.formats:
        yield from _espnet_stage_problems(result, folder)
    for prefix, output in result.by_folder.items():
        for name in FORMATS:
            yield from format_problems(name, output, folder, prefix)
