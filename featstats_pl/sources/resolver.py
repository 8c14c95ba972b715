"""Paths inside a manifest or a list, made absolute."""

import filecmp
import os
from collections.abc import Iterator

from featstats_pl.config.source import SourceConfig
from featstats_pl.io.fetch import Command, looks_like_command
from featstats_pl.io.remote import is_url
from featstats_pl.io.text import raw_lines
from featstats_pl.sources.entry import BadLine
from featstats_pl.sources.paths import is_companion

_CHECKED_FOR_CONFLICT = 1000


class Resolver:
    """For one manifest. Without a root it tries the working directory, the manifest's folder and its `subfolders`."""

    def __init__(self, manifest: str, source: SourceConfig, subfolders: tuple[str, ...] = ()) -> None:
        self.manifest = manifest
        self.source = source
        self.root = source.root
        self.own_place = manifest if is_url(manifest) else os.path.abspath(manifest)
        here = os.getcwd()
        beside = os.path.dirname(self.own_place.partition("?")[0] if is_url(manifest) else self.own_place)
        if self.root:
            bases = [self.root if is_url(self.root) else os.path.abspath(self.root)]
        elif not os.path.isdir(beside):
            bases = [beside]
        else:
            bases = [here] if os.path.samefile(here, beside) else [here, beside]
            bases += filter(os.path.isdir, (os.path.join(beside, name) for name in subfolders))
        self._bases = [os.path.join(base, "") for base in bases]
        self._base = self._bases[0]
        self._checks_left = _CHECKED_FOR_CONFLICT if len(bases) > 1 else 0

    def __call__(self, path: str, line: int) -> str:
        """Where the manifest's format allows a command."""
        return self.command(path, line) if looks_like_command(path) else self.file(path, line)

    def command(self, text: str, line: int) -> Command:
        return Command(text, self.source, f"{self.manifest}:{line}")

    def file(self, path: str, line: int) -> str:
        if (first := path[:1]) in "/~." or ":" in path:
            path = os.path.expanduser(path) if first == "~" else path
            if path[:1] == "/" or is_url(path):
                return path
        elif not self._checks_left:
            return self._base + path
        if self._checks_left:
            self._look_for(path, line)
        return self._base + path.removeprefix("./")

    def exists(self, path: str) -> bool:
        return any(os.path.exists(os.path.join(base, os.path.expanduser(path))) for base in self._bases)

    def as_spelled(self, name: str, text: str) -> str:
        """With the spaces that stand before it in the line `text`, if they are part of a file's name."""
        if f" {name}" not in text:
            return name
        before = text[: text.find(f" {name}") + 1]
        spaced = before[len(before.rstrip(" ")) :] + name
        return spaced if self.exists(spaced) else name

    def _look_for(self, path: str, line: int) -> None:
        holders = [base for base in self._bases if os.path.exists(base + path)]
        if len(holders) == 1 or (holders and self._base not in holders):
            self._base = holders[0]
        for other in holders[1:]:
            first, second = holders[0] + path, other + path
            if not os.path.samefile(first, second) and not filecmp.cmp(first, second, shallow=False):
                raise BadLine(self.manifest, line, f"{path} could be {first} or {second}. Set the source's root")
        self._checks_left -= bool(holders)


def names_in(list_file: str, resolve: Resolver | None = None) -> Iterator[tuple[int, str]]:
    """(line, path as written) for a text list."""
    for line, text in raw_lines(list_file):
        path = text.strip()
        path = path[1:-1] if len(path) > 2 and path[0] == path[-1] == '"' else path
        if path and not is_companion(path):
            yield line, resolve.as_spelled(path, text) if resolve else path


def listed_in(list_file: str, source: SourceConfig) -> list[str]:
    resolve = Resolver(list_file, source)
    return [resolve(path, line) for line, path in names_in(list_file, resolve)]
