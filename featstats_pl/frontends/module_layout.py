"""Finding, by trial runs, how to call a user's module and how to read what it returns."""

import inspect
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from featstats_pl.base.errors import ConfigError
from featstats_pl.config.frontend import ModuleOptions
from featstats_pl.frontends.base import UNNAMED
from featstats_pl.frontends.module_outputs import (
    WHAT_TO_RETURN,
    ModuleOutput,
    Returned,
    Unfit,
    as_numbers,
    is_zero_or_one,
    read_output,
)
from featstats_pl.frontends.probe import on_channels

_LENGTHS_NAME = re.compile(r"(^|_)len(gth)?s?$", re.IGNORECASE)
_RESERVED_FOLDERS = ("parts", "refused", "findings")
_LONG_TRIAL_SECONDS = 20


class Call(NamedTuple):
    """The module gets the waveform and perhaps its length: so many of those by position, and the rest by name."""

    leading: tuple[int, ...]  # the waveform's shape before its samples
    positional: int
    keywords: tuple[str, ...]

    def __str__(self) -> str:
        values = (f"[{', '.join([*map(str, self.leading), 'samples'])}]", "lengths")
        names = [""] * self.positional + [f"{name}=" for name in self.keywords]
        return ", ".join(name + value for name, value in zip(names, values, strict=False))

    @property
    def gives_lengths(self) -> bool:
        return self.positional + len(self.keywords) > 1

    def run(self, module: torch.nn.Module, waveform: Tensor) -> dict[str, Returned]:
        """By output, for [channels, samples]. The module may overwrite what it gets."""
        values = [waveform.reshape(*self.leading, -1).clone(memory_format=torch.contiguous_format)]
        if self.gives_lengths:
            values.append(torch.full((1,), waveform.shape[1], device=waveform.device))
        named = dict(zip(self.keywords, values[self.positional :], strict=True))
        with torch.no_grad():
            output = module(*values[: self.positional], **named)
        if isinstance(output, Mapping):
            _check_names(list(output))
            return {name: _returned(value) for name, value in output.items()}
        return {UNNAMED: _returned(output)}


class ModuleLayout(NamedTuple):
    call: Call
    outputs: dict[str, ModuleOutput]

    @property
    def selects_frames(self) -> bool:
        return any(output.counts_by for output in self.outputs.values())


def _returned(value: Any) -> Returned:
    features, second = (*value, None, None)[:2] if isinstance(value, tuple | list) else (value, None)
    if not isinstance(features, Tensor):
        raise Unfit(f"{type(features).__name__} in place of a tensor")
    if isinstance(value, tuple | list) and any(isinstance(more, Tensor) for more in value[2:]):
        raise ConfigError(f"returns {len(value)} values, so it is not clear which frames count. {WHAT_TO_RETURN}")
    return Returned(features, second)


def _check_names(names: list[Any]) -> None:
    """Each becomes a folder, perhaps on a file system that ignores case."""
    if not names:
        raise Unfit("an empty dict")
    taken = set(_RESERVED_FOLDERS)
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]{0,59}", name) or name.casefold() in taken:
            raise ConfigError(
                f"has an output named {name!r}, which cannot be its folder's name. Use up to 60 letters, digits, '_' "
                f"and '-'. Names must differ by more than case, and {', '.join(_RESERVED_FOLDERS)} are taken."
            )
        taken.add(name.casefold())


def _calls(module: torch.nn.Module, channels: int | None) -> list[Call]:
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
    fitting = []
    for positional, keywords in forms:
        try:
            signature.bind(*range(positional), **dict.fromkeys(keywords))
        except TypeError:
            continue
        fitting.append((positional, tuple(keywords)))
    if not fitting:
        raise ConfigError(f"must need only a waveform and perhaps its lengths, but its forward takes {signature}.")
    with_channels = [Call((1, channels or 1), *form) for form in fitting]
    without = [Call(leading, *form) for form in fitting for leading in ((1,), ())]
    return with_channels if channels else without + with_channels


def _check_no_mask_is_an_output(returned: dict[str, Returned]) -> None:
    if len(returned) < 2 or any(one.second is not None for one in returned.values()):
        return
    for name, one in returned.items():
        if "mask" in name.lower() and is_zero_or_one(one.features):
            raise ConfigError(
                f"returns '{name}' as an output of its own, so it would mask nothing. Pair it with its features, as in "
                "{'mel': (features, mask)}, or rename it if you want its statistics."
            )


def _try(module: torch.nn.Module, call: Call, noise: Tensor, feature_axis: int | None) -> ModuleLayout:
    half = noise[:, : noise.shape[1] // 2]
    short, again, long = (call.run(module, waveform) for waveform in (half, half, noise))
    padded = any(
        one.second is not None and one.features.shape == long[name].features.shape for name, one in short.items()
    )
    seconds = _LONG_TRIAL_SECONDS if padded else 2
    if padded:
        long = call.run(module, noise.repeat(1, seconds // 2))
    outputs = {name: read_output(name, short[name], long[name], seconds, feature_axis) for name in short}
    _check_no_mask_is_an_output(long)
    for name, output in outputs.items():
        first, second = short[name], again[name]
        same = first.features.shape == second.features.shape
        same = same and torch.allclose(first.features, second.features, equal_nan=True)
        if not same or (output.counts_by and not torch.equal(as_numbers(first.second), as_numbers(second.second))):
            raise ConfigError(
                "gives random values in eval mode. Switch its dither and augmentation off with frontend.init_args."
            )
    return ModuleLayout(call, outputs)


def find_layout(module: torch.nn.Module, options: ModuleOptions) -> ModuleLayout:
    """Raises a `ConfigError` whose message follows the module's name."""
    mono = torch.randn(2 * options.sample_rate, generator=torch.Generator().manual_seed(0), dtype=torch.float32) / 10
    noise = torch.from_numpy(on_channels(mono.numpy(), options.channel_count)).reshape(len(mono), -1).T
    found: ModuleLayout | None = None
    refusal: ConfigError | None = None
    problems: dict[str, Call] = {}
    for call in _calls(module, options.channels):
        if (found or refusal) and len(call.leading) > 1 and not options.channels:
            break  # an axis for channels that nobody asked for is the last resort
        # One that works is bettered only by a module that tells its true lengths when it is given the waveform's.
        if found and (found.selects_frames or found.call.gives_lengths or not call.gives_lengths):
            continue
        try:
            layout = _try(module, call, noise, options.feature_axis)
        except ConfigError as error:
            if not found:  # given the waveform's length, it may yet return lengths that we can read
                refusal = refusal or error
        except Unfit as error:
            problems.setdefault(f"gave {error}", call)
        except Exception as error:
            problems.setdefault(f"raised {type(error).__name__}: {error}", call)
        else:
            found = layout if not found or layout.selects_frames else found
    if refusal and not (found and found.selects_frames):
        raise refusal
    if not found:
        listed = "; ".join(f"for {call} it {problem}" for problem, call in problems.items())
        raise ConfigError(
            f"must map a waveform to features with one time axis, or to one vector, but {listed}. "
            "If it pads, return its lengths too. If it takes stereo, set frontend.channels: 2. "
            "For another shape that is the same for all audio, set frontend.feature_axis."
        )
    return found
