"""Opening a place: a file, a URL, or a command that the user has allowed."""

import errno
import io
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, Protocol

from featstats_pl.base import limits
from featstats_pl.base.errors import BadItem, ConfigError, Unreadable
from featstats_pl.base.redaction.commands import ShellText
from featstats_pl.base.redaction.secrets import redact, redact_stderr
from featstats_pl.io.blob import READ_WHOLE_BYTES, Blob
from featstats_pl.io.remote import RemoteFile, is_url
from featstats_pl.io.spool import Spool, in_temporary_folder


class PipeSetting(Protocol):
    """As a source's config has it."""

    @property
    def allow_pipes(self) -> bool: ...


class Command(ShellText):
    """A place that is run. Making one is the `allow_pipes` guard; any other text is a name, however it looks."""

    def __new__(cls, text: str, source: PipeSetting, where: str) -> "Command":
        if not source.allow_pipes:
            shown = where.replace(text, redact(ShellText(text)))
            raise ConfigError(f"{shown} is a shell command. If you trust it, set allow_pipes: true on this source.")
        return super().__new__(cls, text)

    def __reduce__(self) -> Any:
        return str.__new__, (Command, str(self))


def is_command(place: str) -> bool:
    return isinstance(place, Command)


def looks_like_command(text: str) -> bool:
    return text.endswith("|") or text.startswith("pipe:")


def _check_room() -> None:
    """A command fails too if it cannot write its own temporary files, or its messages."""
    with in_temporary_folder():
        if not shutil.disk_usage(tempfile.gettempdir()).free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextmanager
def _output_of(place: Command) -> Iterator[IO[bytes]]:
    command = ["bash", "-o", "pipefail", "-c", place.removeprefix("pipe:").removesuffix("|")]
    with in_temporary_folder():
        messages = tempfile.TemporaryFile()  # noqa: SIM115
    with (
        messages,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=messages) as process,
    ):
        assert process.stdout is not None

        def check_status() -> None:
            if status := process.wait():
                _check_room()
                messages.seek(max(0, messages.seek(0, os.SEEK_END) - (1 << 16)))
                # Shortened only afterwards, since a secret that is cut in two is not recognised.
                said = redact_stderr(messages.read().decode(errors="replace"), place)[-300:]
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
        if isinstance(place, Command):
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
    spill = Spool()
    while data:
        spill.append(data)
        if spill.size > limits.MEMBER_BYTES:
            raise BadItem(f"it gives over {limits.MEMBER_BYTES >> 30} GiB")
        data = stream.read(READ_WHOLE_BYTES)
    return spill.blob()


def fetch(place: str) -> Blob:
    """All of its bytes."""
    if not is_command(place) and not is_url(place):
        return Blob.from_path(place)
    with open_place(place) as stream:
        blob = _spilled(stream)
    blob.piped = is_command(place)
    return blob
