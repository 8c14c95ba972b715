"""What looks wrong with the data, in plain words, each with its remedy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from featstats_pl.base.arrays import Array, Float64
from featstats_pl.base.errors import counted, first_few
from featstats_pl.output.result import StoredResult
from featstats_pl.stats import marks
from featstats_pl.stats.moments import Moments
from featstats_pl.stats.profile import EXTREMES, Profile
from featstats_pl.stats.utterances import CLIPPED_SHARE, TRAITS, is_silent

FLOOR_SHARE = 0.005  # of frames. At the caiman preset's floor this many add over 6 to a variance of about 10
LEAST_SHARE = 0.005  # of utterances, for clipping and for narrowband audio
UNUSUAL_DEVIATIONS = 6.0
APART_DEVIATIONS, APART_TIMES_USUAL = 0.75, 4.0
PICTURED = 3  # examples of each finding
_FEWEST_FOR_UNUSUAL = 20
_FEWEST_FRAMES_APART = 200
_LEAST_SPREAD = 0.15  # of the features' own deviation, so that a corpus of near copies raises nothing
_TRAIT_WORDS = {"level": ("quiet", "loud"), "tilt": ("dull", "bright"), "variation": ("steady", "changeable")}


@dataclass(frozen=True)
class Finding:
    title: str
    detail: str
    remedy: str
    examples: list[str] = field(default_factory=list)  # ids
    kind: str = ""  # names its list
    selects: Callable[[Array], Array] | None = None  # from utterances' rows, those behind it
    list_file: str = ""
    command: str = ""  # that leaves them out

    def in_lines(self) -> list[str]:
        examples = f" Examples: {', '.join(self.examples[:PICTURED])}." if self.examples else ""
        listed = [f"All are listed in {self.list_file}.{' To leave them out:' * bool(self.command)}"]
        lines = [f"{self.title}. {self.detail} {self.remedy}{examples}", *listed * bool(self.list_file), self.command]
        return list(filter(None, lines))


class Unusual(NamedTuple):
    deviations: float
    id: str
    how: str


def _constant_bins(result: StoredResult) -> Iterator[Finding]:
    if result.tally.moments and len(bins := np.flatnonzero(result.std <= 1e-7 * abs(result.mean))):
        yield Finding(
            "Constant bins",
            f"Bins {first_few(bins, 10)} never change, so normalising them divides by zero.",
            "Lower n_mels or raise n_fft if their mel filters are empty; otherwise drop them, or floor the variance.",
        )


def _digital_silence(result: StoredResult) -> Iterator[Finding]:
    tally, profile = result.tally, result.tally.get(Profile)
    if profile and result.axis and (share := profile.flat_frames / tally.frames) >= FLOOR_SHARE:
        yield Finding(
            "Digital silence",
            f"{share:.1%} of the frames lie at the log floor. They lower the means and raise the variances, "
            "and dither lifts them in training, which then sees very different values.",
            "Trim or remove the silence, or raise frontend.log_floor to the dither's level, in training too.",
            tally.marks.examples.get(marks.SILENT, []),
            "silence",
            is_silent,
        )


def _of_utterances(result: StoredResult, label: str) -> str | None:
    count, total = result.tally.marks.count(label), result.utterances
    return (
        f"{count:,} of {total:,} utterances ({count / total:.1%})" if count and count >= LEAST_SHARE * total else None
    )


def _narrowband(result: StoredResult) -> Iterator[Finding]:
    if how_many := _of_utterances(result, marks.NARROWBAND):
        yield Finding(
            "Narrowband audio",
            f"{how_many} hold almost nothing above 4 kHz, like telephone speech, which distorts the upper bins.",
            "Remove them, or keep them on purpose if the model will meet such audio.",
            result.tally.marks.examples[marks.NARROWBAND],
            "narrowband",
            lambda rows: rows["narrowband"],
        )


def _clipping(result: StoredResult) -> Iterator[Finding]:
    if how_many := _of_utterances(result, marks.CLIPPED):
        yield Finding(
            "Clipping",
            f"{how_many} have over {CLIPPED_SHARE:.1%} of their samples at full scale.",
            "Listen to them, and convert them again from the originals with less gain, or remove them.",
            result.tally.marks.examples[marks.CLIPPED],
            "clipping",
            lambda rows: rows["clipping"] > CLIPPED_SHARE,
        )


def _mixed_rates(result: StoredResult) -> Iterator[Finding]:
    rates = sorted(result.tally.marks.under(marks.RATE).items(), key=lambda pair: -pair[1])
    if len(rates) > 1:
        examples = [name for rate, _ in rates[1:] for name in result.tally.marks.examples[marks.RATE + rate]]
        yield Finding(
            "Mixed sample rates",
            f"The audio has {first_few(counted(count, 'utterance') + f' at {rate} Hz' for rate, count in rates)}.",
            "Check that this is meant, and that training resamples as frontend.resampler does.",
            examples[: marks.EXAMPLES],
            "rates",
            lambda rows: rows["sample_rate"] != int(rates[0][0]),
        )


def _usual_traits(result: StoredResult) -> tuple[Float64, Float64] | None:
    """(centre, spread), each [traits], of all but the outermost utterances, which would otherwise hide one another."""
    profile, trimmed = result.tally.get(Profile), min(EXTREMES, result.utterances // 10)
    if profile is None or result.utterances < _FEWEST_FOR_UNUSUAL:
        return None
    values = np.array([[value for value, _ in extremes] for extremes in profile.extremes]).T - profile.traits.mean
    outer = np.concatenate([values[:trimmed], values[-trimmed:]])
    rest = profile.traits.count - len(outer)
    centre = -outer.sum(axis=0) / rest
    spread = np.sqrt(np.maximum((profile.traits.m2 - (outer**2).sum(axis=0)) / rest - centre**2, 0))
    return profile.traits.mean + centre, np.maximum(spread, max(_LEAST_SPREAD * float(np.median(result.std)), 1e-30))


def unusualness(result: StoredResult) -> Callable[[Array], Float64]:
    """For utterances' rows, how many deviations each lies from the rest in its farthest trait. NaN among too few."""
    centre, spread = _usual_traits(result) or (np.full(len(TRAITS), np.nan),) * 2
    return lambda rows: (abs(np.stack([rows[trait] for trait in TRAITS], axis=1) - centre) / spread).max(axis=1)


def unusual_utterances(result: StoredResult) -> list[Unusual]:
    """The farthest first."""
    profile, usual, farthest = result.tally.get(Profile), _usual_traits(result), dict[str, Unusual]()
    for trait, extremes, centre, spread in (
        zip(TRAITS, profile.extremes, *usual, strict=True) if profile and usual else ()
    ):
        for value, name in extremes:
            found = Unusual(float(abs(value - centre) / spread), name, _TRAIT_WORDS[trait][bool(value > centre)])
            farthest[name] = max(found, farthest.get(name, found))
    return sorted(farthest.values(), reverse=True)[: 2 * EXTREMES]


def _unusual(result: StoredResult) -> Iterator[Finding]:
    if far := [one for one in unusual_utterances(result) if one.deviations > UNUSUAL_DEVIATIONS]:
        deviations = unusualness(result)
        yield Finding(
            "Unusual utterances",
            f"The farthest from the rest is unusually {far[0].how}, by {far[0].deviations:.0f} deviations.",
            "Look at them, and remove any that are not what the model should learn from.",
            [one.id for one in far[: marks.EXAMPLES]],
            "unusual",
            lambda rows: deviations(rows) > UNUSUAL_DEVIATIONS,
        )


def _standing_apart(parts: dict[str, Moments]) -> dict[str, float]:
    """By how many of the usual deviations their means differ from the usual ones, over all bins. The farthest first."""
    names = [name for name, part in parts.items() if part.count >= _FEWEST_FRAMES_APART]
    if len(names) < 2:
        return {}
    usual = names if len(names) > 2 else [max(names, key=lambda name: parts[name].count)]
    usual = usual[:: 1 + len(usual) // 2000]  # of 100,000 speakers, these say enough
    mean, var = (np.median([getattr(parts[name], key) for name in usual], axis=0) for key in ("mean", "var"))
    scale = np.divide(1, var, out=np.zeros_like(var), where=var > 0) / len(var)
    distances = {name: float(np.sqrt((parts[name].mean - mean) ** 2 @ scale)) for name in names}
    least = max(APART_DEVIATIONS, APART_TIMES_USUAL * float(np.median([distances[name] for name in usual])))
    return dict(sorted(((name, far) for name, far in distances.items() if far > least), key=lambda pair: -pair[1]))


def _apart(result: StoredResult) -> Iterator[Finding]:
    sources = {name: part.moments for name, part in result.tally.sources.items() if part.moments}
    field = result.settings.get("group_by")
    groups = {} if field == "source" else result.groups
    for title, parts in (("Sources", sources), ("Speakers" if field == "speaker" else "Groups", groups)):
        if apart := _standing_apart(parts):
            listed = first_few((f"{name} by {far:.1f}" for name, far in apart.items()), 10)
            yield Finding(
                f"{title} that stand apart",
                f"The means of {len(apart):,} of {len(parts):,} lie far from the others', in deviations: {listed}.",
                "Look for another gain, channel or sample rate there. One mean and variance will fit them badly.",
            )


_CHECKS: tuple[Callable[[StoredResult], Iterator[Finding]], ...] = (
    _constant_bins,
    _digital_silence,
    _narrowband,
    _clipping,
    _mixed_rates,
    _unusual,
    _apart,
)


def findings(result: StoredResult) -> list[Finding]:
    return [finding for look in _CHECKS for finding in look(result)] if result.frames else []


def pictured_ids(result: StoredResult) -> set[str]:
    """Those that the report shows. A part also gives its examples of what only the merged whole may find too often."""
    examples = [finding.examples for finding in findings(result)]
    if result.part:
        examples += [
            result.tally.marks.examples.get(label, []) for label in (marks.SILENT, marks.NARROWBAND, marks.CLIPPED)
        ]
    unusual = [one.id for one in unusual_utterances(result)[: 2 * PICTURED]]
    return {*unusual, *(name for some in examples for name in some[:PICTURED])}
