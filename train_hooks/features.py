"""The front end as part of the model."""

import json
import logging
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

from featstats_pl.base.errors import FeatstatsError
from featstats_pl.config.frontend import LogMelOptions
from featstats_pl.frontends.exact_module import ExactModule
from featstats_pl.frontends.framing import Framing
from featstats_pl.frontends.mel_maths import MelMaths
from featstats_pl.frontends.steps import FrameSpan
from train_hooks.lengths import frame_counts
from train_hooks.normalize import Normalize
from train_hooks.waveform_checks import check_lengths, check_unpadded, check_waveforms

log = logging.getLogger("featstats_pl")

# These do not change what becomes of one channel at the right rate, in eval mode.
_BESIDE_THE_POINT = {"preset", "channel", "channels", "resampler", "dither"}


def _padded_alone(waveforms: Tensor, lengths: Tensor, framing: Framing, size: int) -> Tensor:
    """[B, size]: each row as `Framing.cut` pads that utterance. `lengths` is [B, 1]."""
    ends = (lengths + framing.zeros).clamp_min(1)
    places = (torch.arange(size, device=waveforms.device) - 1).clamp_min(0)[None] - framing.left
    if framing.padding == "reflect":
        sources = torch.minimum(places.abs(), 2 * (ends - 1) - places)
    elif framing.padding == "mirror":
        sources = places % (2 * ends)
        sources = torch.minimum(sources, 2 * ends - 1 - sources)
    else:
        sources = torch.minimum(places, ends - 1)
    sources = sources - framing.zeros
    real = (sources >= 0) & (sources < lengths)
    samples = torch.where(real, nn.functional.pad(waveforms, (0, 1)).gather(1, sources * real), 0)
    if framing.padding == "zeros":
        return samples * framing.fade ** (places - ends + 1).clamp_min(0).to(samples.dtype)
    return samples


def _rows(counts: Tensor, steps: int, stride: int) -> FrameSpan:
    """For `steps` frames of each utterance, of which `counts` [B, 1] are real. A frame of padding stands alone."""
    starts = torch.arange(counts.shape[0], device=counts.device)[:, None] * steps
    places = starts + torch.arange(steps, device=counts.device)
    real = places < starts + counts
    first, last = torch.where(real, starts, places), torch.where(real, starts + counts - 1, places)
    wanted = starts + torch.arange((steps + stride - 1) // stride, device=counts.device) * stride
    return FrameSpan(first.flatten(), last.flatten(), wanted.flatten())


def _at_least(size: Any, least: int) -> Any:
    """Under torch.jit.trace a size is a tensor, and `max` would keep the branch that the example took."""
    if isinstance(size, Tensor):
        return size.clamp_min(least)
    return torch.sym_max(size, least)


def _without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    try:
        return torch.autocast(device.type, enabled=False)
    except RuntimeError:  # a device that has none
        return nullcontext()


class Features(ExactModule):
    """A preset and then `Normalize`, on a padded batch of waveforms, on any device. It gives what the loader would.

    `frontend` is a preset's name or a config's `frontend` section, whose `dither` is added in training mode. The
    statistics then come from `StatsCallback` or a checkpoint. Made without it, it takes both from a checkpoint.

    Example:
        >>> import torch
        >>> from train_hooks import Features
        >>> features, lengths = Features.from_dir("stats")(torch.zeros(2, 16000), torch.tensor([16000, 8000]))
        >>> features.shape[-1], lengths.tolist()
        (80, [100, 50])
    """

    recipe: Tensor  # the options, as JSON in uint8, so that any format of checkpoint can hold them
    maths: MelMaths | None
    in_checkpoints = ("recipe",)

    def __init__(self, frontend: str | Mapping[str, Any] | LogMelOptions | None = None) -> None:
        super().__init__()
        self.recipe = torch.empty(0, dtype=torch.uint8)
        self.register_module("maths", None)
        self.normalize = Normalize()
        self.dither = 0.0
        if frontend is not None:
            given = {"preset": frontend} if isinstance(frontend, str) else dict(frontend)
            if "preset" not in given:
                raise ValueError("Features runs presets only. Call an encoder or your own module, and then Normalize.")
            options = LogMelOptions.model_validate(given)
            self._adopt(options)
            self.dither = options.dither

    @classmethod
    def from_dir(cls, folder: str | os.PathLike[str], *, group: str | None = None, dither: float = 0.0) -> Self:
        """With the preset that an output folder records, and its statistics, or those of one of its groups."""
        from featstats_pl.output.reference import load_statistics  # a shipped model does without

        recorded = load_statistics(folder).frontend
        if not recorded or "preset" not in recorded:
            raise FeatstatsError(
                f"{folder} records no preset, and Features runs only those. For another toolkit's statistics, make "
                "Features(preset) and set its `normalize` to Normalize.from_dir(...)."
            )
        features = cls({**recorded, "dither": dither})
        features.normalize = Normalize.from_dir(folder, group=group)
        return features

    @property
    def options(self) -> LogMelOptions:
        """The front end's, such as the `sample_rate` that waveforms must have."""
        return self._ready_maths().options

    def _ready_maths(self) -> MelMaths:
        if self.maths is None:
            raise RuntimeError("Features has no front end. Give it one, or use Features.from_dir or a checkpoint.")
        return self.maths

    def _adopt(self, options: LogMelOptions) -> None:
        text = json.dumps(options.recorded()).encode()
        self.recipe = torch.tensor(list(text), dtype=torch.uint8, device=self.recipe.device)
        self.maths = MelMaths(options).to(self.recipe.device, self.normalize.mean.dtype)

    def forward(self, waveforms: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Samples in [-1, 1], [B, N], and their lengths [B], to float32 features [B, T, D] and their lengths [B].

        What lies beyond a waveform's length does not matter. One that is too short for a frame gets length 0.
        """
        maths = self._ready_maths()
        check_waveforms(waveforms)
        if lengths is None:
            check_unpadded(waveforms)
            lengths = torch.full(waveforms.shape[:1], waveforms.shape[1], device=waveforms.device)
        else:
            check_lengths(lengths, waveforms)
        lengths = frame_counts(waveforms[..., None], lengths).long()
        with _without_autocast(waveforms.device):
            waveforms = waveforms.to(maths.window.dtype)
            if self.training and self.dither:
                waveforms = waveforms + self.dither / maths.options.scale * torch.randn_like(waveforms)
            features, counts = self._unnormalized(maths, waveforms, lengths[:, None])
            return self.normalize(features, counts), counts

    @staticmethod
    def _unnormalized(maths: MelMaths, waveforms: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        framing, stride = maths.framing, maths.steps.stride
        counts = framing.frames_of(lengths).clamp_min(0) * (lengths + framing.zeros >= framing.shortest)
        # At least two rows, since torch.export treats sizes of 0 and 1 as cases of their own.
        steps = _at_least(framing.frames_of(waveforms.shape[1]), 2 * stride)
        samples = _padded_alone(waveforms, lengths, framing, 1 + framing.length + (steps - 1) * framing.hop)
        frames = samples.unfold(1, 1 + framing.length, framing.hop).clone(memory_format=torch.contiguous_format)
        values = maths(frames.flatten(0, 1), _rows(counts, steps, stride) if maths.needs_rows else None)
        shape = (waveforms.shape[0], (steps + stride - 1) // stride, values.shape[1])
        return values.reshape(shape), (counts[:, 0] + stride - 1) // stride

    def __prepare_scriptable__(self) -> None:
        """torch.jit.script calls this first, and would otherwise fail deep in its compiler."""
        raise RuntimeError(
            "Features reaches TorchScript by tracing. Put torch.jit.trace(features.eval(), (waveforms, lengths)) in "
            "its place, which takes any batch size and length, and then script your model."
        )

    def extra_repr(self) -> str:
        return "" if self.maths is None else f"{self.options.preset}, {self.options.sample_rate} Hz"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """The checkpoint's front end wins, as its statistics do: the weights were trained on both."""
        saved = state_dict.get(prefix + "recipe")
        if saved is not None and len(saved):
            options = LogMelOptions.model_validate(json.loads(bytes(saved.byte().tolist())))
            own = dict(options if self.maths is None else self.options)
            changed = [name for name, value in options if value != own[name] and name not in _BESIDE_THE_POINT]
            if changed:
                log.warning("Features takes the checkpoint's front end, which differs in %s.", ", ".join(changed))
            self._adopt(options)
            state_dict[prefix + "recipe"] = self.recipe
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
