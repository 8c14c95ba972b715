"""The report's charts, as Matplotlib figures. Names from the data stay out of them, and in the page as text."""

import io
from collections import Counter
from typing import Any

import matplotlib.image
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from featstats_pl.base.arrays import Array, Float64
from featstats_pl.output.formats.tokens import Usage
from featstats_pl.output.result import StoredResult
from featstats_pl.stats.histogram import Histogram
from featstats_pl.stats.min_and_max import MinAndMax
from featstats_pl.stats.moments import Moments
from featstats_pl.stats.profile import STEPS_PER_OCTAVE

COLOURS = ("#1f6fb2", "#d9730d", "#2a9d6f", "#c23b4b", "#7d5bb5", "#8a6246", "#d062b0", "#6b7280")
_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 9,
    "legend.frameon": False,
}
_HZ_TICKS = (100, 250, 500, 1000, 2000, 4000, 7000, 12000, 20000)
_HEAT_ROWS = 120


def style() -> Any:
    """Whatever the user's matplotlibrc says."""
    return matplotlib.style.context(["default", _STYLE])


def as_png(axes: Axes) -> bytes:
    figure = axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(file := io.BytesIO(), format="png", dpi=130, pil_kwargs={"compress_level": 1})
    return file.getvalue()


def spectrogram(deviations: Array) -> bytes:
    """A PNG of [columns, bins]. All share one scale, so that a quiet or loud utterance looks it."""
    image = deviations.T.astype(np.float32)
    matplotlib.image.imsave(file := io.BytesIO(), image, vmin=-3, vmax=3, cmap="magma", origin="lower", format="png")
    return file.getvalue()


def _axes(x_label: str, y_label: str, height: float = 3.0) -> Axes:
    figure = Figure(figsize=(8.8, height))
    figure.subplots_adjust(left=0.08, right=0.985, bottom=0.5 / height, top=1 - 0.3 / height)
    return figure.add_subplot(xlabel=x_label, ylabel=y_label)


def _over_bins(result: StoredResult, y_label: str, height: float = 3.0) -> Axes:
    """Bins evenly spaced, labelled with their frequencies where those are known."""
    axes = _axes("Frequency (Hz)" if result.axis else "Bin", y_label, height)
    axes.set_xlim(-0.5, len(result.mean) - 0.5)
    if result.axis:
        hz = result.axis["hz"]
        ticks = [tick for tick in _HZ_TICKS if hz[0] <= tick <= hz[-1]]
        axes.set_xticks(np.interp(ticks, hz, np.arange(len(hz))), [f"{tick:,}" for tick in ticks])
    return axes


def _legend(axes: Axes) -> None:
    axes.legend(loc="lower left", bbox_to_anchor=(0, 0.98), ncols=6, borderaxespad=0)


def _band(axes: Axes, result: StoredResult, colour: str, name: str) -> None:
    bins, mean, std = np.arange(len(result.mean)), result.mean, result.std
    axes.plot(bins, mean, color=colour, label=f"{name}mean", marker="." if len(bins) < 16 else None)
    axes.fill_between(bins, mean - std, mean + std, color=colour, alpha=0.2, linewidth=0, label="± deviation")


def moments(result: StoredResult, other: StoredResult | None) -> Axes:
    axes = _over_bins(result, "Value")
    _band(axes, result, COLOURS[0], "")
    if result.tally.get(MinAndMax):
        axes.plot(result.max, color=COLOURS[-1], linewidth=0.8, linestyle=":", label="min and max")
        axes.plot(result.min, color=COLOURS[-1], linewidth=0.8, linestyle=":")
    if other:
        _band(axes, other, COLOURS[1], "other ")
    _legend(axes)
    return axes


def shift(result: StoredResult, means: Float64, ratios: Float64) -> Axes:
    axes = _over_bins(result, "In the other's deviations", 2.4)
    axes.axhline(0, color="black", linewidth=0.6)
    axes.plot(means, color=COLOURS[0], label="shift of the mean")
    axes.plot(ratios - 1, color=COLOURS[1], label="change of the deviation")
    _legend(axes)
    return axes


def distribution(result: StoredResult, histogram: Histogram) -> Axes:
    levels = np.linspace(histogram.low.min(), histogram.high.max(), _HEAT_ROWS + 1)
    levels = levels if levels[0] < levels[-1] else np.linspace(levels[0] - 1, levels[0] + 1, _HEAT_ROWS + 1)
    below = np.pad(histogram.counts.cumsum(axis=1), ((0, 0), (1, 0)))
    edges = histogram.edges().clip(histogram.low[:, None], histogram.high[:, None] + (levels[1] - levels[0]) * 1e-6)
    cuts = np.concatenate([[-np.inf], levels[1:-1], [np.inf]])
    shares = np.diff([np.interp(cuts, x, y / max(y[-1], 1), 0) for x, y in zip(edges, below, strict=True)]).T
    axes = _over_bins(result, "Value")
    extent = (-0.5, len(edges) - 0.5, levels[0], levels[-1])
    scale = LogNorm(1e-5, max(shares.max(), 1e-4), clip=True)
    image = axes.imshow(shares, "Blues", scale, aspect="auto", origin="lower", extent=extent, interpolation="nearest")
    axes.grid(False)
    assert axes.figure is not None
    axes.figure.colorbar(image, ax=axes, label="Share of frames", pad=0.015, fraction=0.09, format="%g")
    return axes


def lengths(counts: Counter[int], seconds_per_frame: float) -> Axes:
    steps = np.arange(min(counts) - 1, max(counts) + 3)
    axes = _axes("Seconds" if seconds_per_frame else "Frames", "Utterances", 2.2)
    edges = 2 ** (steps / STEPS_PER_OCTAVE) * (seconds_per_frame or 1)
    axes.stairs([counts[step] for step in steps[:-1].tolist()], edges, fill=True, color=COLOURS[0])
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    return axes


def curves(result: StoredResult, parts: list[Moments]) -> Axes:
    axes = _over_bins(result, "Mean", 2.6)
    for part, colour in zip(parts, COLOURS, strict=False):
        axes.plot(part.mean, color=colour, linewidth=1.2)
    axes.plot(result.mean, color="black", linewidth=1, linestyle="--", label="all data")
    _legend(axes)
    return axes


def error_bars(result: StoredResult, sample: dict[str, Any]) -> Axes:
    axes = _over_bins(result, "Error, in deviations", 2.4)
    bins = np.arange(len(result.mean))
    for offset, key, colour, name in (
        (-0.15, "mean_error", COLOURS[0], "mean"),
        (0.15, "std_error", COLOURS[1], "deviation"),
    ):
        axes.errorbar(bins + offset, 0 * bins, sample[key], fmt="none", ecolor=colour, label=name)
    axes.hlines(
        [-sample["tolerance"], sample["tolerance"]], -0.5, len(bins), "black", "--", label="tolerance", linewidth=0.8
    )
    _legend(axes)
    return axes


def token_ranks(counts: Counter[int]) -> Axes:
    axes = _axes("Rank", "Count")
    axes.loglog(
        np.arange(1, len(counts) + 1), sorted(counts.values(), reverse=True), color=COLOURS[0], marker=".", markersize=3
    )
    return axes


def codebooks(uses: list[Usage]) -> Axes:
    axes = _axes("Codebook", "Entries")
    numbers = np.arange(len(uses))
    axes.bar(numbers, [use.size for use in uses], color=COLOURS[-1], alpha=0.25, label="size")
    axes.bar(numbers, [use.used for use in uses], color=COLOURS[0], label="used")
    axes.plot(numbers, [use.perplexity for use in uses], color=COLOURS[1], marker="o", label="perplexity")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _legend(axes)
    return axes


def token_usage(counts: Counter[int], size: int) -> Axes:
    axes = _axes("Share of the codebook, most frequent first", "Share of all tokens", 2.6)
    covered = np.cumsum([0, *sorted(counts.values(), reverse=True)]) / counts.total()
    axes.plot(
        np.append(np.arange(len(covered)) / size, 1), np.append(covered, 1), color=COLOURS[0], label="this corpus"
    )
    axes.plot([0, 1], [0, 1], color=COLOURS[-1], linestyle="--", linewidth=0.8, label="even use")
    _legend(axes)
    return axes
