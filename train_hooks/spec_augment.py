"""SpecAugment as CAIMAN configures it. torchaudio's knows no lengths or least widths, and would mask the padding."""

from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

from featstats_pl.config.augment import SpecAugmentConfig
from featstats_pl.config.load import ConfigLike, load_config
from featstats_pl.config.section import validated
from train_hooks.lengths import frame_counts


def _bands(size: int, extents: Tensor, counts: Tensor, most: int, narrowest: Tensor, widest: Tensor) -> Tensor:
    """bool [B, size]: `counts` random bands, at most `most`, inside each row's extent. The tensors are [B, 1]."""
    draws = torch.rand(2, len(extents), most, device=extents.device)
    widths = (narrowest + draws[0] * (torch.maximum(widest, narrowest) - narrowest + 1)).floor().minimum(extents)
    starts = (draws[1] * (extents - widths + 1)).floor()
    widths = widths * (torch.arange(most, device=extents.device) < counts)
    places = torch.arange(size, device=extents.device)[:, None]
    return ((places >= starts[:, None]) & (places < (starts + widths)[:, None])).any(dim=2)


class SpecAugment(nn.Module):
    """Zeroes random bands of normalised features, in training mode only.

    Takes the keys of `data.augment.spec_augment`. A time setting below 1 is a share of the utterance's length.

    Example:
        >>> import torch
        >>> from train_hooks import SpecAugment
        >>> augment = SpecAugment(freq_masks=1, min_freq=20, max_freq=20, time_masks=0)
        >>> int(augment(torch.ones(1, 100, 80), torch.tensor([100]))[0, 0].sum())  # the bins that are left
        60
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.settings = validated(SpecAugmentConfig, settings)

    @classmethod
    def from_config(cls, config: ConfigLike) -> Self:
        """Masks nothing if the config has no `data.augment.spec_augment`."""
        settings = load_config(config).data.augment.spec_augment
        return cls(**settings.model_dump()) if settings else cls(freq_masks=0, time_masks=0)

    def forward(self, features: Tensor, lengths: Tensor | None = None) -> Tensor:
        """features [B, T, D] and lengths [B], to the same shape."""
        if not self.training:
            return features
        (rows, steps, bins), settings = features.shape, self.settings
        ones = torch.ones(rows, 1, device=features.device, dtype=torch.float32)
        frames = ones * steps if lengths is None else frame_counts(features, lengths).to(ones)[:, None]

        def in_frames(setting: float) -> Tensor:
            return (frames * setting).round() if setting < 1 else ones * setting

        most = int(settings.time_masks if settings.time_masks >= 1 else settings.time_masks * steps + 1)
        in_time = _bands(
            steps,
            frames,
            in_frames(settings.time_masks),
            most,
            in_frames(settings.min_time),
            in_frames(settings.max_time),
        )
        count, narrowest, widest = (
            ones * value for value in (settings.freq_masks, settings.min_freq, settings.max_freq)
        )
        in_frequency = _bands(bins, ones * bins, count, settings.freq_masks, narrowest, widest)
        return features.masked_fill(in_time[:, :, None] | in_frequency[:, None, :], 0)
