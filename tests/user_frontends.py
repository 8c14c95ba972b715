"""Users' front ends that take keywords, pad, mask frames or give several outputs."""

import functools

import torch
from torch.nn.functional import pad


def levels(audio):
    """[1, samples] to [1, 4, frames]."""
    return audio.unfold(1, 400, 160).unflatten(2, (4, 100)).square().mean(3).add(1e-8).log().transpose(1, 2)


def padded(audio, multiple=16):
    features = levels(audio)
    return pad(features, (0, -features.shape[2] % multiple), value=torch.nan)


def frames_of(lengths):
    return (lengths - 400) // 160 + 1


def loud(audio):
    return levels(audio).mean(1) > -9


class Giving(torch.nn.Module):
    """Returns what `function` makes of [1, samples]."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, audio):
        return self.function(audio)


class Keywords(torch.nn.Module):
    def forward(self, *, length, input_signal):
        return padded(input_signal), frames_of(length)


class KeywordLengths(torch.nn.Module):
    def forward(self, audio, *, sizes):
        return padded(audio), frames_of(sizes)


class OptionalLengths(torch.nn.Module):
    def forward(self, audio, gain=1.0, lengths=None):
        return padded(audio * gain), None if lengths is None else frames_of(lengths)


def _keywords_only(forward):
    @functools.wraps(forward)
    def checked(self, *arguments, **keywords):
        if arguments:
            raise TypeError("All arguments must be passed by kwargs only for typed methods")
        return forward(self, **keywords)

    return checked


class LikeNemo(torch.nn.Module):
    """Its signature allows positions, and its decorator does not."""

    @_keywords_only
    def forward(self, input_signal, length):
        return padded(input_signal), frames_of(length)


class ThreeArguments(torch.nn.Module):
    def forward(self, audio, lengths, speaker):
        return levels(audio)


class Speech(torch.nn.Module):
    def __init__(self, **settings):
        super().__init__()

    def forward(self, audio):
        return {"bands": levels(audio), "level": (levels(audio).mean(1), loud(audio))}


class Spectrum(torch.nn.Module):
    """Raises on any device for audio that is very short, or `refused` samples long."""

    def __init__(self, refused=None, movable=True):
        super().__init__()
        self.refused = refused
        if movable:
            self.register_buffer("window", torch.hann_window(400))
        else:
            self.window = torch.hann_window(400)

    def forward(self, audio):
        if audio.shape[1] == self.refused:
            raise ValueError("not this one")
        return torch.stft(audio, 400, 160, window=self.window, return_complex=True).abs().add(1e-3).log()


class TwoSpectra(Spectrum):
    def forward(self, audio):
        spectrum = super().forward(audio)
        return {"all": spectrum, "low": spectrum[:, :7]}
