"""Opening a place: a file, a URL, or a command that the user has allowed."""

import io
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from featstats_pl import limits
from featstats_pl.audio.blob import READ_WHOLE_BYTES, Blob
from featstats_pl.errors import BadItem, Unreadable
from featstats_pl.sources.remote import RemoteFile, is_url


def is_command(place: str) -> bool:
    return place.endswith("|") or place.startswith("pipe:")


@contextmanager
def _output_of(place: str) -> Iterator[IO[bytes]]:
    command = ["bash", "-o", "pipefail", "-c", place.removeprefix("pipe:").removesuffix("|")]
    with (
        tempfile.TemporaryFile() as messages,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=messages) as process,
    ):
        assert process.stdout is not None

        def check_status() -> None:
            if status := process.wait():
                messages.seek(max(0, messages.seek(0, os.SEEK_END) - 300))
                said = " ".join(messages.read().decode(errors="replace").split())
                raise Unreadable(f"its command ended with status {status}{': ' if said else ''}{said}")

        try:
            yield process.stdout
            check_status()
        except BadItem:
            if not process.stdout.read(1):  # a command that failed explains output that is cut short
                check_status()
            raise
        finally:
            process.kill()


@contextmanager
def open_place(place: str) -> Iterator[IO[bytes]]:
    """A buffered binary stream. Failures to read become `Unreadable`."""
    try:
        if is_command(place):
            with _output_of(place) as output:
                yield output
        else:
            with io.BufferedReader(RemoteFile(place), 1 << 16) if is_url(place) else open(place, "rb") as file:
                yield file
    except OSError as error:
        raise Unreadable.from_os_error(error, place) from None


def _spilled(stream: IO[bytes]) -> Blob:
    """Long output or a long download goes through a nameless temporary file."""
    data = stream.read(READ_WHOLE_BYTES)
    if len(data) < READ_WHOLE_BYTES:
        return Blob(data)
    with tempfile.TemporaryFile() as spill:
        while data:
            spill.write(data)
            if spill.tell() > limits.MEMBER_BYTES:
                raise BadItem(f"it gives over {limits.MEMBER_BYTES >> 30} GiB")
            data = stream.read(READ_WHOLE_BYTES)
        spill.flush()
        return Blob.from_descriptor(spill.fileno(), 0, spill.tell())


def fetch(place: str) -> Blob:
    """All of its bytes."""
    if not is_command(place) and not is_url(place):
        return Blob.from_path(place)
    with open_place(place) as stream:
        blob = _spilled(stream)
    blob.piped = is_command(place)
    return blob
