"""Finding, by trial runs, how to call a user's module and how to read what it returns."""

import inspect
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from featstats_pl.base.errors import ConfigError
from featstats_pl.frontends.base import UNNAMED

_LENGTHS_NAME = re.compile(r"(^|_)len(gth)?s?$", re.IGNORECASE)
_WHAT_TO_RETURN = (
    "Return the features alone if every frame counts, or else (features, their number of frames) or "
    "(features, a mask with 0 or 1 for each frame). A module that you cannot edit needs a small one around it."
)
_SPARE_FRAMES = 2  # by which a module's own formula for its lengths may overshoot
_RESERVED_FOLDERS = ("parts", "refused", "findings")
_LONG_TRIAL_SECONDS = 20


class Returned(NamedTuple):
    features: Tensor
    second: Any  # what came with them, if anything


class Call(NamedTuple):
    """The module gets the waveform and perhaps its length: so many of those by position, and the rest by name."""

    batched: bool
    positional: int
    keywords: tuple[str, ...]

    def __str__(self) -> str:
        values = ("[1, samples]" if self.batched else "[samples]", "lengths")
        names = [""] * self.positional + [f"{name}=" for name in self.keywords]
        return ", ".join(name + value for name, value in zip(names, values, strict=False))

    @property
    def gives_lengths(self) -> bool:
        return self.positional + len(self.keywords) > 1

    def run(self, module: torch.nn.Module, waveform: Tensor) -> dict[str, Returned]:
        """By output. The module may overwrite what it gets."""
        values = [(waveform[None] if self.batched else waveform).clone()]
        if self.gives_lengths:
            values.append(torch.full((1,), len(waveform), device=waveform.device))
        named = dict(zip(self.keywords, values[self.positional :], strict=True))
        with torch.no_grad():
            output = module(*values[: self.positional], **named)
        if isinstance(output, Mapping):
            _check_names(list(output))
            return {name: _returned(value) for name, value in output.items()}
        return {UNNAMED: _returned(output)}


class ModuleOutput(NamedTuple):
    time_axis: int
    width: int
    counts_by: Literal["lengths", "mask"] | None

    def frames(self, features: Tensor) -> Tensor:
        """[frames, D], with those that do not count."""
        if not features.numel():
            return features.new_empty((0, self.width))
        features = features.movedim(self.time_axis, 0)
        features = features.reshape(len(features), -1).contiguous()
        if features.shape[1] != self.width:
            raise ValueError(f"its frames have {features.shape[1]} values, but had {self.width} in the trial run")
        return features.float() if features.is_floating_point() and features.element_size() < 4 else features

    def counted(self, second: Any, frames: Tensor) -> Tensor | None:
        """bool [frames] on their device, or None if all count."""
        if not self.counts_by:
            return None
        if not len(frames):
            return frames.new_empty(0, dtype=torch.bool)
        given = torch.as_tensor(second, device=frames.device)
        if self.counts_by == "lengths":
            return torch.arange(1, len(frames) + 1, device=frames.device) <= given.reshape(())
        if given.numel() != len(frames):
            raise ValueError(f"its mask is {list(given.shape)}, but it has {len(frames)} frames")
        if not _is_zero_or_one(given):
            raise ConfigError(f"returns a mask with values other than 0 and 1. {_WHAT_TO_RETURN}")
        return given.reshape(-1).bool()


class ModuleLayout(NamedTuple):
    call: Call
    outputs: dict[str, ModuleOutput]
    trial: dict[str, Returned]  # of a second of noise

    @property
    def selects_frames(self) -> bool:
        return any(output.counts_by for output in self.outputs.values())


class _Unfit(ValueError):
    """What a module returned, where that is not features."""


def _returned(value: Any) -> Returned:
    features, second = (*value, None, None)[:2] if isinstance(value, tuple | list) else (value, None)
    if not isinstance(features, Tensor):
        raise _Unfit(f"{type(features).__name__} in place of a tensor")
    if isinstance(value, tuple | list) and any(isinstance(more, Tensor) for more in value[2:]):
        raise ConfigError(f"returns {len(value)} values, so it is not clear which frames count. {_WHAT_TO_RETURN}")
    return Returned(features, second)


def _check_names(names: list[Any]) -> None:
    """Each becomes a folder, perhaps on a file system that ignores case."""
    if not names:
        raise _Unfit("an empty dict")
    taken = set(_RESERVED_FOLDERS)
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]{0,59}", name) or name.casefold() in taken:
            raise ConfigError(
                f"has an output named {name!r}, which cannot be its folder's name. Use up to 60 letters, digits, '_' "
                f"and '-'. Names must differ by more than case, and {', '.join(_RESERVED_FOLDERS)} are taken."
            )
        taken.add(name.casefold())


def _calls(module: torch.nn.Module) -> list[Call]:
    """The ways that fit its signature, the plainest first. A decorator may want names where the signature does not."""
    try:
        signature = inspect.signature(module.forward)
    except ValueError:  # TorchScript
        signature = inspect.signature(lambda *arguments: None)
    parameters = [p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    # The likeliest waveform comes first: it is required, and not named as lengths are.
    parameters.sort(key=lambda p: (p.default is not p.empty, bool(_LENGTHS_NAME.search(p.name))))
    waveform = [p.name for p in parameters[:1]]
    lengths = [p.name for p in parameters[1:] if p.default is p.empty or _LENGTHS_NAME.search(p.name)][:1]
    forms: list[tuple[int, list[str]]] = [(1, [])]
    if len(parameters) < 2 or parameters[1].default is signature.empty:
        forms.append((2, []))
    forms += [(0, waveform)] * len(waveform) + [(1, lengths), (0, waveform + lengths)] * len(lengths)
    calls = []
    for positional, keywords in forms:
        try:
            signature.bind(*range(positional), **dict.fromkeys(keywords))
        except TypeError:
            continue
        calls += [Call(batched, positional, tuple(keywords)) for batched in (True, False)]
    if not calls:
        raise ConfigError(f"must need only a waveform and perhaps its lengths, but its forward takes {signature}.")
    return calls


def _as_tensor(value: Any) -> Tensor:
    """Empty for what is not numbers."""
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        return torch.empty(0)


def _is_zero_or_one(values: Tensor) -> bool:
    return values.dtype == torch.bool or bool(((values == 0) | (values == 1)).all())


def _counts_by(short: Returned, long: Returned) -> Literal["lengths", "mask"] | None:
    """Lengths are one whole number that grows with the audio, which a loss or a sample rate is not."""
    few, many = _as_tensor(short.second), _as_tensor(long.second)
    if (many.numel() > 1 or (many.dtype == torch.bool and many.ndim)) and _is_zero_or_one(many):
        return "mask"
    return "lengths" if few.numel() == many.numel() == 1 and few % 1 == many % 1 == 0 and few < many else None


def _output(name: str, short: Returned, long: Returned, padded: bool) -> ModuleOutput:
    """With `padded`, an output whose shape does not grow is told by the axis that fits its lengths or mask."""
    counts_by, shape = _counts_by(short, long), long.features.shape
    axes = [axis for axis, size in enumerate(short.features.shape) if shape[axis] > size]
    if padded and counts_by and not axes:
        second = _as_tensor(long.second)
        axes = [
            axis
            for axis, size in enumerate(shape)
            if (size == second.numel() if counts_by == "mask" else size >= int(second))
        ]
    if len(axes) != 1:
        shapes = f"{list(short.features.shape)} for 1 s and {list(shape)} for {_LONG_TRIAL_SECONDS if padded else 2} s"
        raise _Unfit(f"'{name}' as {shapes}" if name else shapes)
    output = ModuleOutput(axes[0], shape.numel() // shape[axes[0]], counts_by)
    if long.second is not None:
        _check_second(long, output)
    return output


def _check_second(returned: Returned, output: ModuleOutput) -> None:
    """What we cannot read may be the module's way of marking its padding, so it is never passed over."""
    second = _as_tensor(returned.second)
    frames = returned.features.shape[output.time_axis]
    if output.counts_by == "lengths" and int(second) <= frames + _SPARE_FRAMES:
        return
    if output.counts_by == "mask" and second.numel() == frames:
        return
    if output.counts_by == "mask" and second.numel() == returned.features.numel():
        raise ConfigError("returns a mask of single values. Return one of whole frames, such as mask.all(dim).")
    what = f"a tensor {list(second.shape)}" if second.numel() > 1 else repr(returned.second)[:40]
    raise ConfigError(f"returns {what} beside {frames} frames, which does not say which count. {_WHAT_TO_RETURN}")


def _check_no_mask_is_an_output(returned: dict[str, Returned]) -> None:
    if len(returned) < 2 or any(one.second is not None for one in returned.values()):
        return
    for name, one in returned.items():
        if "mask" in name.lower() and _is_zero_or_one(one.features):
            raise ConfigError(
                f"returns '{name}' as an output of its own, so it would mask nothing. Pair it with its features, as in "
                "{'mel': (features, mask)}, or rename it if you want its statistics."
            )


def _try(module: torch.nn.Module, call: Call, noise: Tensor) -> ModuleLayout:
    half = noise[: len(noise) // 2]
    short, again, long = (call.run(module, waveform) for waveform in (half, half, noise))
    padded = any(
        one.second is not None and one.features.shape == long[name].features.shape for name, one in short.items()
    )
    if padded:
        long = call.run(module, noise.repeat(_LONG_TRIAL_SECONDS // 2))
    outputs = {name: _output(name, short[name], long[name], padded) for name in short}
    _check_no_mask_is_an_output(long)
    for name, output in outputs.items():
        first, second = short[name], again[name]
        same = first.features.shape == second.features.shape
        same = same and torch.allclose(first.features, second.features, equal_nan=True)
        if not same or (output.counts_by and not torch.equal(_as_tensor(first.second), _as_tensor(second.second))):
            raise ConfigError(
                "gives random values in eval mode. Switch its dither and augmentation off with frontend.init_args."
            )
    return ModuleLayout(call, outputs, short)


def find_layout(module: torch.nn.Module, sample_rate: int) -> ModuleLayout:
    """Raises a `ConfigError` whose message follows the module's name."""
    noise = torch.randn(2 * sample_rate, generator=torch.Generator().manual_seed(0), dtype=torch.float32) / 10
    found: ModuleLayout | None = None
    refusal: ConfigError | None = None
    problems: dict[str, Call] = {}
    for call in _calls(module):
        # One that works is bettered only by a module that tells its true lengths when it is given the waveform's.
        if found and (found.selects_frames or found.call.gives_lengths or not call.gives_lengths):
            continue
        try:
            layout = _try(module, call, noise)
        except ConfigError as error:
            if not found:  # given the waveform's length, it may yet return lengths that we can read
                refusal = refusal or error
        except _Unfit as error:
            problems.setdefault(f"gave {error}", call)
        except Exception as error:
            problems.setdefault(f"raised {type(error).__name__}: {error}", call)
        else:
            found = layout if not found or layout.selects_frames else found
    if refusal and not (found and found.selects_frames):
        raise refusal
    if not found:
        listed = "; ".join(f"for {call} it {problem}" for problem, call in problems.items())
        raise ConfigError(f"must map a waveform to features with one time axis, but {listed}.")
    return found
