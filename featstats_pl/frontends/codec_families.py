"""Each family of codecs and VAEs: where its class is, and how audio becomes its latents and codes.

Audio is [1, channels, samples], latents are [1, D, frames], and codes are [1, all codebooks, frames].
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Family(NamedTuple):
    library: str
    class_name: str
    latents: Callable[[Any, Tensor], Tensor]  # before quantisation; of a VAE, the posterior's mean
    codes: Callable[[Any, Tensor], Tensor] | None = None
    posterior: Callable[[Any, Tensor], Any] | None = None  # of a VAE


def _codes(model: Any, audio: Tensor) -> Any:
    return model.encode(audio, return_dict=True).audio_codes


def _input_of_quantizer(model: Any, audio: Tensor) -> Any:
    """For a model whose way there differs between versions: `encode`, with a quantizer that changes nothing."""
    model.quantizer.encode = lambda latents, *_, **__: latents.transpose(0, 1)  # as it gives its codes
    try:
        return _codes(model, audio)
    finally:
        del model.quantizer.encode


def _output_of_encoder(model: Any, audio: Tensor) -> Any:
    return model.encoder(audio)


def _encodec_chunks(model: Any, audio: Tensor) -> Iterator[Tensor]:
    """The latents of each of the model's own chunks. Its `encode` pads the last one, and fails on some lengths."""
    length = model.config.chunk_length or audio.shape[2]
    for start in range(0, audio.shape[2], model.config.chunk_stride or length):
        chunk = audio[:, :, start : start + length]
        if model.config.normalize:
            chunk = chunk / (chunk.mean(1).square().mean().sqrt() + 1e-8)
        yield model.encoder(chunk)


def _encodec_latents(model: Any, audio: Tensor) -> Tensor:
    return torch.cat(list(_encodec_chunks(model, audio)), 2)


def _encodec_codes(model: Any, audio: Tensor) -> Tensor:
    return torch.cat([model.quantizer.encode(one) for one in _encodec_chunks(model, audio)], 2).transpose(0, 1)


def _posterior(model: Any, audio: Tensor) -> Any:
    return model.encode(audio).latent_dist


def _mean_of_posterior(model: Any, audio: Tensor) -> Any:
    return _posterior(model, audio).mode()


# By the `model_type` or `_class_name` in a model's config.json.
FAMILIES = {
    "mimi": Family("transformers", "MimiModel", _input_of_quantizer, _codes),
    "encodec": Family("transformers", "EncodecModel", _encodec_latents, _encodec_codes),
    "dac": Family("transformers", "DacModel", _output_of_encoder, _codes),
    "xcodec": Family("transformers", "XcodecModel", _input_of_quantizer, _codes),
    "AutoencoderOobleck": Family("diffusers", "AutoencoderOobleck", _mean_of_posterior, posterior=_posterior),
}
