"""The command line. This module imports nothing heavy, so that --help is instant."""

import argparse
import math
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from featstats_pl.base.errors import ConfigError
from featstats_pl.base.version import __version__

if TYPE_CHECKING:
    from featstats_pl.cluster.watchdog import Watchdog


class _RaisingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        raise ConfigError(message)


def _part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"'{text}' is not K/N with K from 0 to N-1, as in 0/8")
    return int(match[1]), int(match[2])


def _local(text: str) -> str:
    """As a path, a URL would name a folder `s3:` here, and lose the `//` by which its secrets are found."""
    if re.match(r"\w+://", text):
        raise argparse.ArgumentTypeError("this takes a local path, not a URL. Copy the files with your store's tool")
    return text


def _path(text: str) -> Path:
    return Path(_local(text))


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _limit(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"'{text}' is not a number of deviations from 0 up, as in 0.05")


def _add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, and all else to standard error")


def _parser() -> argparse.ArgumentParser:
    parser = _RaisingParser(
        "featstats", description="Exact feature statistics over a training set.", allow_abbrev=False
    )
    _add_json(parser)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, *, folder: bool = False, config: bool = False) -> Any:
        sub = commands.add_parser(
            name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.", allow_abbrev=False
        )
        _add_json(sub)
        if folder:
            sub.add_argument("folder", type=_path, metavar="DIR", help="an output folder, or another toolkit's file")
        if config:
            words = "the data, or a config key to replace, as in data.max_duration=20"
            sub.add_argument("words", nargs="*", metavar="PATH|key=value", help=words)
            sub.add_argument("--config", metavar="FILE", help="a YAML config, or an output folder whose run to repeat")
            sub.add_argument("--preset", metavar="NAME", help="the front end, such as caiman, kaldi or whisper")
        return sub

    for name, purpose in (
        ("fit", "compute the statistics"),
        ("dump", "write the features as ordered shards, with their statistics"),
        ("kmeans", "fit k-means centroids to the frames"),
    ):
        sub = command(name, purpose, config=True)
        sub.add_argument("--output", type=_local, metavar="DIR", help="where the result goes; by default stats")
        sub.add_argument("--part", type=_part, metavar="K/N", help="do part K (from 0) of N, for job arrays")
        sub.add_argument("--recompute", action="store_true", help="read everything again, ignoring saved progress")
        sub.add_argument("--dry-run", action="store_true", help="check the config and a few items; write nothing")
        sub.add_argument("--print-config", action="store_true", help="print the resolved config and stop")
    sub = command("merge", "combine corpora, or the parts found in each DIR")
    sub.add_argument("folders", nargs="+", type=_path, metavar="DIR", help="output folders")
    sub.add_argument("--output", required=True, type=_path, metavar="DIR", help="where the result goes")
    sub.add_argument("--formats", type=_names, metavar="a,b", help="by default, those of the first DIR")
    sub = command("export", "write more formats from a result, or convert another toolkit's statistics", folder=True)
    sub.add_argument("--formats", required=True, type=_names, metavar="a,b", help="such as kaldi,wenet")
    sub.add_argument("--output", type=_path, metavar="DIR", help="where they go; by default beside the input")
    command("check", "say whether the statistics in DIR still fit this config and data", folder=True, config=True)
    sub = command("compare", "say how far the statistics in A lie from those in B, in B's deviations")
    sub.add_argument("first", type=_path, metavar="A", help="an output folder, or another toolkit's file")
    sub.add_argument("second", type=_path, metavar="B", help="the same, to measure against")
    sub.add_argument("--max-shift", type=_limit, metavar="X", help="exit 1 if a bin's mean shifts by more")
    sub.add_argument("--max-spread-shift", type=_limit, metavar="X", help="exit 1 if a bin's deviation does")
    sub = command("report", "write report.html", folder=True)
    sub.add_argument("--against", type=_path, metavar="DIR", help="overlay another result, or another toolkit's file")
    return parser


def _parsed(words: list[str]) -> argparse.Namespace:
    parser = _parser()
    arguments, rest = parser.parse_known_args(words)
    if rest and (not hasattr(arguments, "words") or any(word.startswith("-") for word in rest)):
        flags = [word.partition("=")[0] for word in rest if word.startswith("-")]  # their values may be secret
        parser.error(f"unrecognized arguments: {' '.join(flags or rest)}")
    if rest:  # argparse leaves over the words that follow an option
        arguments.words += rest
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    """Runs as the whole process: a failure ends it."""
    words = list(sys.argv[1:] if argv is None else argv)
    as_json = "--json" in takewhile(lambda word: word != "--", words)  # also where the words cannot be parsed
    arguments: argparse.Namespace | ConfigError
    try:
        arguments = _parsed(words)
    except ConfigError as misuse:
        arguments = misuse

    def command(watchdog: "Watchdog") -> dict[str, Any]:
        if isinstance(arguments, ConfigError):
            raise arguments
        from featstats_pl.commands.actions import COMMANDS

        arguments.json = as_json
        return COMMANDS[arguments.command](arguments, watchdog)

    from featstats_pl.commands.supervision import supervise

    supervise(command, as_json=as_json)
    return 0
