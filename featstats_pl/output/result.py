"""A finished result, or a finished part of one: statistics, provenance and coverage."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from typing_extensions import Self

from featstats_pl.base.arrays import Float64
from featstats_pl.base.errors import FeatstatsError
from featstats_pl.io.staging import PRIVATE, finish_interrupted
from featstats_pl.output.details import DETAILS_FILE, Details
from featstats_pl.output.encoding import decode
from featstats_pl.stats.covariance import Covariance
from featstats_pl.stats.min_and_max import MinAndMax
from featstats_pl.stats.moments import Moments
from featstats_pl.stats.tally import Tally

FORMAT_VERSION = 3
STATS_FILE = "stats.json"
_PUBLISHED = f"{PRIVATE}/published"
_FIRST_KEYS = ("utterances", "frames", "skipped", "filtered", "seconds", "mean", "var", "min", "max")


def holds_result(folder: Path) -> bool:
    """Whether its stats.json is ours, even if damaged. Other tools write files of that name too."""
    try:
        with open(folder / STATS_FILE, "rb") as file:
            start = file.read(1 << 16)
    except OSError:
        return False
    if b'"format_version"' in start and (b'"frames"' in start or b'"frontend"' in start):
        return True
    try:
        json.loads(start)
    except (ValueError, RecursionError):
        return (folder / PRIVATE).is_dir()
    return False


def note_published(folder: Path) -> None:
    """On an empty folder, since a run that changes nothing leaves the times of all files alone."""
    with suppress(FileNotFoundError):
        (folder / _PUBLISHED).rmdir()
    (folder / _PUBLISHED).mkdir()


def time_published(folder: Path) -> int:
    """When a run last ended with the result that is there, in nanoseconds."""
    return max(path.stat().st_mtime_ns for path in (folder / STATS_FILE, folder / _PUBLISHED) if path.exists())


@dataclass(eq=False, repr=False)
class StoredResult:
    """What stats.json holds. Users get it as a `Result`, which can also save itself."""

    tally: Tally
    frontend: dict[str, Any] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)
    axis: dict[str, Any] | None = None
    part: list[int] | None = None  # [K, N]
    sample: dict[str, Any] | None = None
    formats: list[str] = field(default_factory=list)
    command: str = "fit"
    versions: dict[str, str] = field(default_factory=dict)
    probe: dict[str, list[float]] | None = None  # what the user's front-end module gives for fixed signals
    code: dict[str, str] = field(default_factory=dict)  # digests of the user's own, by the config key that names it
    times_seen: dict[str, float] | None = None  # how much each source's frames weigh in a mixture or a sample
    config: dict[str, Any] | None = None
    working_directory: str | None = None
    details: Details | None = None  # in a file of its own

    @classmethod
    def of_moments(cls, moments: Moments, **provenance: Any) -> Self:
        """For statistics that were not counted here."""
        tally = Tally(frames=moments.count)
        tally.moments = moments
        return cls(tally, **provenance)

    @property
    def moments(self) -> Moments:
        if self.tally.moments is None:
            if names := ", ".join(self.tally.outputs):
                raise FeatstatsError(f"This result has the outputs {names}. Choose one, as in result.outputs[NAME].")
            raise FeatstatsError(
                f"This result holds {'token counts' if self.tally.frames else 'no frames'}, not means and variances."
            )
        return self.tally.moments

    @property
    def mean(self) -> Float64:
        """float64 [D]."""
        return self.moments.mean

    @property
    def var(self) -> Float64:
        """The population variance, float64 [D]."""
        return self.moments.var

    @property
    def std(self) -> Float64:
        """float64 [D]."""
        return self.moments.std

    def _bounds(self) -> tuple[Float64, Float64]:
        _ = self.moments  # raises for named outputs and for token counts
        found = self.tally.get(MinAndMax)
        if not (found and found.bounds):
            raise FeatstatsError(
                "The minimum and maximum are not known: these statistics come, wholly or in part, from an earlier "
                "release or from another toolkit. Run fit with --recompute."
            )
        return found.bounds

    @property
    def min(self) -> Float64:
        """Each bin's least value in any counted frame, float64 [D]."""
        return self._bounds()[0]

    @property
    def max(self) -> Float64:
        """Each bin's greatest value in any counted frame, float64 [D]."""
        return self._bounds()[1]

    @property
    def scaling_factor(self) -> float:
        """1 over the deviation of all values together, by which latent diffusion multiplies a VAE's latents."""
        std = float(self.moments.over_all_bins().std[0])
        return 1 / std if std else float("inf")

    @property
    def covariance(self) -> Float64:
        """Of the population, float64 [D, D]."""
        if not (found := self.tally.get(Covariance)):
            raise FeatstatsError("This result holds no covariance. Set stats.covariance: true.")
        return found.matrix

    @property
    def groups(self) -> dict[str, Moments]:
        """By the value of `stats.group_by`: `frames`, and `mean`, `var` and `std` as float64 [D]."""
        return self.tally.groups

    @property
    def outputs(self) -> dict[str, Self]:
        """A whole result for each named output of the front end."""
        errors = (sample := dict(self.sample or {})).pop("outputs", {})
        return {
            name: replace(
                self,
                tally=self.tally.of_output(name),
                settings={**self.settings, "output": name},
                sample={**sample, **errors.get(name, {})} or None,
            )
            for name in self.tally.outputs
        }

    @property
    def output(self) -> str | None:
        """Which of a front end's named outputs this is."""
        return self.settings.get("output")

    @property
    def by_folder(self) -> dict[str, Self]:
        """The results that hold statistics, by what their files' names start with."""
        return {f"{name}/": one for name, one in self.outputs.items()} or {"": self}

    @property
    def frames(self) -> int:
        return self.tally.frames

    @property
    def utterances(self) -> int:
        """Those that gave a frame."""
        return self.tally.utterances

    def __repr__(self) -> str:
        return f"Result({self.utterances:,} utterances, {self.frames:,} frames)"

    def record(self) -> dict[str, Any]:
        counted = self.tally.record()
        first = {key: counted.pop(key) for key in _FIRST_KEYS}
        return {
            "format_version": FORMAT_VERSION,
            **first,
            **{name: getattr(self, name) for name in _PROVENANCE},
            **counted,
        }

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """From an output folder, or its stats.json."""
        path = Path(folder) if Path(folder).is_file() else Path(folder, STATS_FILE)
        finish_interrupted(path.parent)
        finish_interrupted(path.absolute().parent.parent)  # a named output's folder is written with the one above
        try:
            record = decode(path.read_text(encoding="utf-8-sig"))
            if record["format_version"] > FORMAT_VERSION:
                raise FeatstatsError(
                    f"{path} has format version {record['format_version']}. Upgrade featstats_pl to read it."
                )
            if record["format_version"] < FORMAT_VERSION:
                from featstats_pl.migrations.records import upgraded_result

                record = upgraded_result(record, path)
            details = Details(((rows, 0),)) if (rows := path.absolute().parent / DETAILS_FILE).exists() else None
            return cls(Tally.from_record(record), details=details, **{name: record[name] for name in _PROVENANCE})
        except FileNotFoundError:
            hints = {
                "refused": f"Use {folder}/refused.",
                "parts": f"Join its parts with: featstats merge {folder} --output {folder}",
            }
            hint = next(
                (hint for name, hint in hints.items() if Path(folder, name).is_dir()), "Run `featstats fit` first."
            )
            raise FeatstatsError(f"{folder} holds no {STATS_FILE}. {hint}") from None
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise FeatstatsError(
                f"{path} is damaged, or is not our result ({type(error).__name__}: {error})."
            ) from None


_PROVENANCE = [one.name for one in fields(StoredResult) if one.name not in ("tally", "details")]
