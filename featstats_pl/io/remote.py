"""s3://, gs://, hf:// and http(s):// through fsspec. A broken stream continues at the byte where it broke."""

import asyncio
import io
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple, TypeVar

from featstats_pl.base.compat import make_fsspec_survive_forks
from featstats_pl.base.digests import digest
from featstats_pl.base.errors import ConfigError, FeatstatsError, Unreadable
from featstats_pl.base.imports import optional
from featstats_pl.base.redaction.harmless import MASKED
from featstats_pl.base.redaction.secrets import redact, redact_message
from featstats_pl.base.redaction.urls import parsed

T = TypeVar("T")

RETRY_WAITS = (0.1, 0.5, 1.0, 3.0, 10.0)  # seconds, for failures in a row
MOST_RECONNECTS = 200  # for one file, even if each gets further
LONGEST_RETRY_AFTER = 300  # seconds
_CHANGED = "it changed on the server while it was being read"
_BLOCK_BYTES = 8 << 20
_HTTP_BLOCK_BYTES = 256 << 10  # small, since the stream runs on between two blocks
_LIBRARIES = {"s3": "s3fs", "gs": "gcsfs", "hf": "huggingface_hub", "http": "aiohttp", "https": "aiohttp"}


def is_url(place: str) -> bool:
    return "://" in place[:12]


def _is_http(url: str) -> bool:
    return url.startswith("http")


async def _wait_as_asked(response: Any) -> None:
    """Honours Retry-After, in seconds or as a date. It runs inside the request, since fsspec repeats some at once."""
    asked = response.headers.get("Retry-After", "").strip()
    if response.status >= 400 and asked:
        with suppress(ValueError, OverflowError):
            seconds = mktime_tz(date) - time.time() if (date := parsedate_tz(asked)) else float(asked)
            await asyncio.sleep(min(seconds, LONGEST_RETRY_AFTER) if seconds > 0 else 0)


def _file_system(url: str) -> Any:
    import fsspec

    make_fsspec_survive_forks()
    scheme = url.partition("://")[0]
    if scheme not in _LIBRARIES:
        raise ConfigError(f"{redact(url)}: only {', '.join(f'{name}://' for name in _LIBRARIES)} can be read.")
    if MASKED.match(url.partition("://")[2]):
        raise ConfigError(f"{redact(url)} is a URL as results record it, with a part left out. Give the whole URL.")
    library = optional(_LIBRARIES[scheme], f"Reading {scheme}://")
    if not _is_http(url):
        if re.match(r"\w+://[^/]*[:@]", url):
            raise ConfigError(f"{redact(url)}: give credentials through the environment, not in the URL.")
        return library.HfFileSystem() if scheme == "hf" else fsspec.filesystem(scheme)
    timeout = library.ClientTimeout(total=None, sock_connect=30, sock_read=60)
    client = {
        "timeout": timeout,
        "raise_for_status": _wait_as_asked,
        "trust_env": True,
        "requote_redirect_url": False,
        "auto_decompress": False,
        "headers": {"Accept-Encoding": "identity"},
    }
    # A signed URL breaks if it is quoted again, whether it is given or redirected to.
    return fsspec.filesystem(scheme, client_kwargs=client, encoded="?" in url)


def _is_final(error: BaseException) -> bool:
    """Whether the server said no. fsspec reports a lost connection as a missing file, with the cause attached."""
    cause = error.__cause__ or error
    of_hub = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(status := getattr(cause, "status", None) or of_hub, int):
        return 400 <= status < 500 and status not in (408, 429)
    return isinstance(error, PermissionError) or (isinstance(error, FileNotFoundError) and _said_by_server(cause))


def _said_by_server(cause: BaseException) -> bool:
    return isinstance(cause, FileNotFoundError) or hasattr(cause, "response")


def _with_retries(action: Callable[[], T], url: str) -> T:
    waits = list(RETRY_WAITS)
    while True:
        try:
            return action()
        except FeatstatsError:
            raise
        except Exception as error:  # each back end has errors of its own
            if _is_final(error) or not waits:
                cause = error.__cause__ or error
                said = redact_message(str(cause).replace(url, redact(url)))
                tries = "" if _is_final(error) else f" in {len(RETRY_WAITS) + 1} tries"
                raise Unreadable(f"cannot be fetched{tries}: {type(cause).__name__} {said}".strip()) from None
            time.sleep(waits.pop(0))


class RemoteInfo(NamedTuple):
    size: int | None
    version: str | None


def _version(details: Any) -> str | None:
    names = ("ETag", "etag", "generation", "Last-Modified", "LastModified", "blob_id", "xet_hash")
    return next((str(details[name]) for name in names if details.get(name)), None)


def info(url: str) -> RemoteInfo:
    details = _with_retries(lambda: _file_system(url).info(url), url)
    return RemoteInfo(details.get("size"), _version(details))


def identity(url: str) -> str:
    """The same when a signed URL is signed again."""
    scheme, _, rest = url.partition("://")
    address, selectors, others = parsed(rest)
    return digest(f"{scheme}://{address}", selectors, *others)


def glob(pattern: str) -> list[str]:
    """The files that match, and those inside the folders that do."""
    scheme = pattern.partition("://")[0]

    def files() -> set[str]:
        system = _file_system(pattern)
        if _is_http(pattern):
            return set(system.glob(pattern))
        system.invalidate_cache()
        found = system.glob(pattern, detail=True)
        folders = {path for path, details in found.items() if details["type"] == "directory"}
        inside = [] if pattern.endswith("/**") else [path for folder in folders for path in system.find(folder)]
        return {path for path in (*found, *inside) if path not in folders and not path.endswith("/")}

    return sorted(path if is_url(path) else f"{scheme}://{path}" for path in _with_retries(files, pattern))


def forget_listings(url: str) -> None:
    """fsspec keeps them, with their ETags, for as long as the process lives."""
    _file_system(url).invalidate_cache()


def list_folder(url: str) -> None:
    """Fill fsspec's cache, so that `info` needs no request for each file of this folder."""
    if not _is_http(url):
        with suppress(Unreadable):
            _with_retries(lambda: _file_system(url).ls(url), url)


def _request_for(url: str) -> tuple[str, dict[str, str]]:
    """(address, headers). The Hub's files are read over HTTP, which shows when one changes, as its client does not."""
    if not url.startswith("hf://"):
        return url, {}
    address = _file_system(url).url(url)
    return address, optional("huggingface_hub.utils", "Reading hf://").build_hf_headers()


class RemoteFile(io.RawIOBase):
    """Gives each byte once and in order, or raises `Unreadable`."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._position = 0
        self._block = b""
        self._block_start = 0
        self._reconnects = 0
        self._response: Any = None  # over HTTP, the open stream
        self._streamed = 0  # the position of its next byte
        self._address, self._headers = _with_retries(lambda: _request_for(url), url)
        options = {"headers": self._headers} if self._headers else {}
        details = _with_retries(lambda: _file_system(self._address).info(self._address, **options), url)
        self._size: int | None = details.get("size")
        self.version = _version(details)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._size is not None

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size or 0)[whence])
        return self._position

    def _block_from_store(self) -> bytes:
        system = _file_system(self._url)
        stop = min(self._position + _BLOCK_BYTES, self._size or 0)
        try:
            block: bytes = system.cat_file(self._url, start=self._position, end=stop)
        finally:  # asked after each block, as not every client can hold a read to one version
            system.invalidate_cache(self._url)
            if _version(system.info(self._url)) != self.version:
                raise Unreadable(_CHANGED)
        if len(block) != stop - self._position:
            raise ConnectionError("the server did not give the bytes asked for")
        return block

    async def _connect(self, system: Any) -> None:
        headers = self._headers | ({"Range": f"bytes={self._position}-"} if self._position else {})
        session = await system.set_session()
        self._response = response = await session.get(system.encode_url(self._address), headers=headers)
        response.raise_for_status()
        if self.version and _version(response.headers) not in (None, self.version):
            raise Unreadable(_CHANGED)
        start = re.match(r"bytes (\d+)", response.headers.get("Content-Range", "")) if response.status == 206 else None
        self._streamed = int(start[1]) if start else 0
        while to_discard := self._position - self._streamed:  # some servers ignore the range
            data = await response.content.read(min(to_discard, _BLOCK_BYTES)) if to_discard > 0 else b""
            if not data:
                raise ConnectionError("the server did not give the bytes asked for")
            self._streamed += len(data)

    async def _receive(self, system: Any, block: bytearray) -> None:
        """On a break, aiohttp drops what nobody has read yet. Reading as it arrives lets a flaky link get further."""
        if self._response is None:
            await self._connect(system)
        while wanted := min(_HTTP_BLOCK_BYTES, _BLOCK_BYTES) - len(block):
            data = await self._response.content.read(wanted)
            if not data:
                break
            block += data
            self._streamed += len(data)
        if not block and self._size is not None:
            raise ConnectionError(f"the stream ended after {self._position:,} of {self._size:,} bytes")

    def _block_from_stream(self) -> bytes:
        from fsspec.asyn import sync

        if self._streamed != self._position:
            self._disconnect()
        system = _file_system(self._address)
        self._loop = system.loop
        block = bytearray()
        try:
            sync(self._loop, self._receive, system, block)
        except Exception:
            self._disconnect()
            self._reconnects += 1
            if self._reconnects > MOST_RECONNECTS:
                raise Unreadable(f"cannot be fetched: the connection broke {MOST_RECONNECTS} times") from None
            if not block:
                raise
        return bytes(block)

    def readinto(self, buffer: Any) -> int:
        if self._size is not None and self._position >= self._size:
            return 0
        if not 0 <= self._position - self._block_start < len(self._block):
            read = self._block_from_stream if _is_http(self._address) else self._block_from_store
            self._block = _with_retries(read, self._url)
            self._block_start = self._position
        start = self._position - self._block_start
        data = self._block[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _disconnect(self) -> None:
        if self._response is not None:
            with suppress(RuntimeError):  # the loop has ended
                self._loop.call_soon_threadsafe(self._response.close)
            self._response = None

    def close(self) -> None:
        self._disconnect()
        self._block = b""
        super().close()
