"""The user's own module as the front end."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from featstats_pl.base.arrays import Float32
from featstats_pl.base.errors import ConfigError
from featstats_pl.base.imports import user_instance
from featstats_pl.config.frontend import ModuleOptions
from featstats_pl.frontends import probe
from featstats_pl.frontends.base import UNNAMED, FeatureBatch, PackedFrames, packed
from featstats_pl.frontends.module_layout import find_layout
from featstats_pl.frontends.whole_utterances import ERRORS_OF_A_MODULE, WholeUtterances, private_copy


class _Frames(NamedTuple):
    values: Tensor  # [frames, D]
    counted: Tensor | None  # bool [frames]; None if all count
    counted_steps: Tensor | None = None  # the same along the time axis alone


def _only_counted(parts: list[_Frames]) -> PackedFrames:
    """The host must learn how many frames count, so it waits for the device: once for the batch."""
    frames = packed([part.values for part in parts])
    masks = [part.counted for part in parts if part.counted is not None]
    if not masks:
        return frames
    counted = torch.cat(masks).cpu()
    rows = counted.nonzero()[:, 0].to(frames.values.device)
    return PackedFrames(frames.values.index_select(0, rows), [int(one.sum()) for one in counted.split(frames.lengths)])


class UserModule(WholeUtterances):
    """Trial runs on the CPU find how to call it, and what it returns."""

    options: ModuleOptions
    _applies_masks = True

    def __init__(self, options: ModuleOptions, module: torch.nn.Module | None = None) -> None:
        name = options.class_path
        given = user_instance(name, options.init_args, "frontend.class_path") if module is None else module
        if not isinstance(given, torch.nn.Module):
            raise ConfigError(f"frontend.class_path: {name} is not a torch.nn.Module.")
        module = given if module is None else private_copy(module, name)
        module.eval()
        for parameter in module.parameters():
            parameter.requires_grad_(False)
        own_rate = getattr(module, "sample_rate", None)
        if isinstance(own_rate, int) and "sample_rate" not in options.model_fields_set:
            options = options.model_copy(update={"sample_rate": own_rate})
        super().__init__(options, name, module)
        try:
            self._layout = find_layout(module, options)
            trials = [self._trial(signal) for signal in probe.signals(options.sample_rate, options.channel_count)]
            self._refuse_masks_of_padding(trials + self._trials_of_odd_sizes())
        except ConfigError as error:
            raise ConfigError(f"frontend.class_path: {name} {error}") from None
        self.outputs = tuple(self._layout.outputs)
        self._probe = {name: [x for trial in trials for x in _summary(trial.get(name))] for name in self.outputs}
        self.selects_frames = self._layout.selects_frames

    def _run(self, waveform: Tensor) -> dict[str, _Frames]:
        returned, found = self._layout.call.run(self.module, waveform), {}
        if returned.keys() != self._layout.outputs.keys():
            raise ValueError(
                f"its outputs are {list(returned)}, but were {list(self._layout.outputs)} in the trial run"
            )
        for name, output in self._layout.outputs.items():
            features, second = returned[name]
            values = output.frames(features)
            if not output.counts_by or (output.counts_by == "mask" and not self._applies_masks):
                found[name] = _Frames(values, None)
            else:
                steps = output.counted_steps(second, features)
                found[name] = _Frames(values, output.for_each_frame(steps, features), steps)
        return found

    def _trial(self, signal: Float32) -> dict[str, _Frames]:
        """Nothing if it raises: it need not cope with our signals."""
        try:
            return self._run(self.waveform(torch.from_numpy(signal)))
        except ConfigError:
            raise
        except Exception:
            return {}

    def _trials_of_odd_sizes(self) -> list[dict[str, _Frames]]:
        """To bring out its padding: on sizes that are, and are not, multiples of usual hops."""
        if not self._layout.selects_frames:
            return []
        rate = self.options.sample_rate
        signal = probe.signals(rate, self.options.channel_count)[-1]
        sizes = (rate, 1 << rate.bit_length() - 1, *(rate // 2 + step * (rate // 150 + 1) for step in range(6)))
        return [self._trial(signal[:size]) for size in sizes]

    def _refuse_masks_of_padding(self, trials: list[dict[str, _Frames]]) -> None:
        for name, output in self._layout.outputs.items():
            masks = [trial[name].counted_steps for trial in trials if trial]
            if output.counts_by == "mask" and _mark_padding([mask for mask in masks if mask is not None]):
                raise ConfigError(
                    "returns a mask that marks the padding, but true or 1 must mean that a frame counts. "
                    "Return mask == 0 in its place."
                )

    def features_of_batch(self, samples: Tensor, sizes: list[int], contexts: list[Any]) -> FeatureBatch:
        utterances = [self._of_utterance(self.waveform(chunk)) for chunk in samples.split(sizes)]
        return {name: _only_counted([frames[name] for frames in utterances]) for name in self.outputs}

    def _of_utterance(self, waveform: Tensor) -> dict[str, _Frames]:
        try:
            return self._run(waveform)
        except ConfigError as error:
            raise ConfigError(f"frontend.class_path: {self.options.class_path} {error}") from None
        except ERRORS_OF_A_MODULE as error:
            self.raise_unless_too_short(error, waveform)
            return {name: _Frames(waveform.new_empty((0, self.width(name))), None) for name in self.outputs}

    def for_training(self) -> "UserModule":
        """Without its masked frames, an output would no longer line up with the audio or with other outputs."""
        other = copy.copy(self)
        other._applies_masks = False
        return other

    def width(self, output: str = UNNAMED) -> int:
        return self._layout.outputs[output].width

    def probe(self) -> dict[str, list[float]]:
        return self._probe


def _mark_padding(masks: list[Tensor]) -> bool:
    """True only at the end, and false for a stretch that depends on the audio, which a fixed warm-up would not."""
    only_ends = all(not mask[:1].any() and bool((mask[1:] >= mask[:-1]).all()) for mask in masks)
    return only_ends and any(mask.any() for mask in masks) and len({int((~mask).sum()) for mask in masks}) > 1


def _summary(frames: _Frames | None) -> probe.Summary:
    """Of the frames that count or, if none does, of all: an edit must show even where a mask dislikes our signals."""
    if frames is None:
        return probe.Summary()
    counted = frames.values if frames.counted is None else frames.values[frames.counted]
    return probe.summary((counted if len(counted) else frames.values).double().numpy(), len(counted))
