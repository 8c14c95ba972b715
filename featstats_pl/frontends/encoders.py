"""A layer of a Hugging Face speech encoder as the front end."""

import copy
import inspect
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu

from featstats_pl.base.arrays import Float32
from featstats_pl.base.errors import ConfigError
from featstats_pl.base.streams import joined, reblocked
from featstats_pl.config.frontend import EncoderOptions, LogMelOptions
from featstats_pl.frontends.base import UNNAMED, Chunk, FeatureBatch, FrontEnd, packed, weights_digest
from featstats_pl.frontends.codec_families import FAMILIES
from featstats_pl.frontends.logmel import LogMel
from featstats_pl.frontends.padded_groups import PaddedGroup, padded_groups
from featstats_pl.frontends.pretrained import arithmetic, freeze, from_pretrained, loading, quiet_library
from featstats_pl.frontends.transfers import uploaded

FAIRSEQ_CHUNK_SAMPLES = 1_600_000
# A group needs about the memory of one such chunk. Beyond so much padding, another call of the model costs less.
_GROUP_SAMPLES, _PADDING_SAMPLES = 1 << 21, 1 << 17


def _padding_mask(lengths: list[int], size: int, device: torch.device) -> Tensor | None:
    """bool [B, size], true beyond each length. None if there is no padding."""
    if min(lengths) == size:
        return None
    (counts,) = uploaded([np.array(lengths, np.int64)], device)
    return torch.arange(size, device=device) >= counts[:, None]


class _Encoder(FrontEnd):
    """Runs the model's parts itself: its own forward lets padding into the real frames, and waits for the device."""

    options: EncoderOptions
    large = True
    # Whether utterances share a call of the model. That keeps a GPU busy, but on a CPU the padding only costs time.
    batched = False
    samples_per_step: int  # of what `_inputs` gives
    longest: int  # in those steps

    def __init__(self, options: EncoderOptions, model: Any, blocks: Any) -> None:
        self.options, self.model, self._blocks = options, model, blocks
        self._weights = weights_digest(model)
        freeze(model)
        self._output_after = options.output_after
        self.outputs = tuple(self._output_after.values())
        self._block_parameters = set(inspect.signature(blocks[0].forward).parameters)

    @abstractmethod
    def _inputs(self, samples: Tensor, sizes: list[int], contexts: list[Any]) -> tuple[Tensor, ...]:
        """What the model takes of each chunk, [steps, ...]."""

    @abstractmethod
    def _embed(self, inputs: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor | None, list[int]]:
        """Zero-padded inputs to (what the first block takes, [B, T, D]; its padding mask; the frames that count)."""

    def features_of_batch(self, samples: Tensor, sizes: list[int], contexts: list[Any]) -> FeatureBatch:
        inputs = self._inputs(samples, sizes, contexts)
        found: dict[str, dict[int, Tensor]] = {name: {} for name in self.outputs}
        with arithmetic(self.options.precision, samples.device):
            for members, size in self._groups([len(one) for one in inputs]):
                padded = samples.new_zeros((len(members), size, *inputs[0].shape[1:]))
                for row, place in enumerate(members):
                    padded[row, : len(inputs[place])] = inputs[place]
                hidden, padding, frames = self._embed(padded, [len(inputs[place]) for place in members])
                for name, states in self._through_blocks(hidden, padding):
                    found[name].update((place, states[row, : frames[row]]) for row, place in enumerate(members))
        return {name: packed([parts[place] for place in range(len(sizes))]) for name, parts in found.items()}

    def _groups(self, lengths: list[int]) -> list[PaddedGroup]:
        if not self.batched:
            return [PaddedGroup([place], length) for place, length in enumerate(lengths)]
        capacity, most_padding = _GROUP_SAMPLES // self.samples_per_step, _PADDING_SAMPLES // self.samples_per_step
        return padded_groups(lengths, longest=self.longest, capacity=capacity, most_padding=most_padding)

    def _through_blocks(self, hidden: Tensor, padding: Tensor | None) -> Iterator[tuple[str, Tensor]]:
        """(output, its float32 [B, T, D])."""
        is_wavlm, mask = "position_bias" in self._block_parameters, None
        if padding is not None and is_wavlm:
            mask = ~padding
        elif padding is not None:
            # Older torch's autocast does not give a mask the queries' type.
            dtype = torch.bfloat16 if self.options.precision == "bfloat16" else hidden.dtype
            bias = hidden.new_zeros(padding.shape, dtype=dtype).masked_fill_(padding, -torch.inf)
            mask = bias[:, None, None].expand(-1, 1, padding.shape[1], -1)
        # Older transformers require this argument, and return a tuple from every block.
        extra: dict[str, Any] = dict.fromkeys({"layer_head_mask"} & self._block_parameters)
        for number, block in enumerate(self._blocks, 1):
            result = block(hidden, attention_mask=mask, **extra)
            hidden = result[0] if isinstance(result, tuple) else result
            if is_wavlm:
                extra["position_bias"] = result[1]
            if number in self._output_after:
                yield self._output_after[number], hidden.float()

    def to(self, device: torch.device) -> None:
        super().to(device)
        self.model.to(device)
        self.batched = device.type != "cpu"

    def at_full_precision(self) -> FrontEnd:
        other = copy.copy(self)
        other.options = self.options.model_copy(update={"precision": "float32"})
        return other

    def without_weights(self) -> FrontEnd:
        other = copy.copy(self)
        del other.model, other._blocks
        return other

    def width(self, output: str = UNNAMED) -> int:
        return int(self.model.config.hidden_size)

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "weights": self._weights}


class WaveformEncoder(_Encoder):
    """wav2vec 2.0 and its kin."""

    samples_per_step, longest = 1, FAIRSEQ_CHUNK_SAMPLES

    def __init__(self, options: EncoderOptions, model: Any, preprocessor: Any) -> None:
        model.encoder.layers = model.encoder.layers[: options.layers[-1]]
        model.adapter = None
        if getattr(model.config, "do_stable_layer_norm", False) and model.config.model_type != "data2vec-audio":
            model.encoder.layer_norm = torch.nn.Identity()  # in these models it follows the last block
        super().__init__(options, model, model.encoder.layers)
        self.normalize = bool(getattr(preprocessor, "do_normalize", False))
        self.shortest = 1
        for kernel, stride in zip(model.config.conv_kernel[::-1], model.config.conv_stride[::-1], strict=True):
            self.shortest = (self.shortest - 1) * stride + kernel

    def chunks(self, blocks: Iterable[Float32]) -> Iterator[Chunk]:
        if self.normalize:
            whole = joined(blocks)
            blocks = [(whole - whole.mean()) / np.sqrt(whole.var() + 1e-7)] if len(whole) else []
        return (Chunk(chunk) for chunk in reblocked(blocks, FAIRSEQ_CHUNK_SAMPLES) if len(chunk) >= self.shortest)

    def _inputs(self, samples: Tensor, sizes: list[int], contexts: list[Any]) -> tuple[Tensor, ...]:
        return tuple(samples.split(sizes))

    def _embed(self, inputs: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor | None, list[int]]:
        hidden = inputs[:, None]
        for layer in self.model.feature_extractor.conv_layers:
            lengths = [(length - layer.conv.kernel_size[0]) // layer.conv.stride[0] + 1 for length in lengths]
            if self.batched and isinstance(getattr(layer, "layer_norm", None), torch.nn.GroupNorm):
                hidden = layer.conv(hidden)
                for row, length in enumerate(lengths):  # this norm is over time, so it must see no padding
                    hidden[row, :, :length] = layer.layer_norm(hidden[row : row + 1, :, :length])[0]
                hidden = layer.activation(hidden)
            else:
                hidden = layer(hidden)
        projected = self.model.feature_projection(hidden.transpose(1, 2))
        hidden = projected[0] if isinstance(projected, tuple) else projected
        padding = _padding_mask(lengths, hidden.shape[1], hidden.device)
        return self.model.encoder.layer_norm(hidden + self._positions(hidden, padding)), padding, lengths

    def _positions(self, hidden: Tensor, padding: Tensor | None) -> Tensor:
        """Each convolution must find zeros beyond the utterance. data2vec has several, and HuBERT may norm first."""
        embedding = self.model.encoder.pos_conv_embed
        # Never in bfloat16 on the CPU: with AMX, oneDNN gets a convolution with narrow groups wholly wrong.
        with torch.autocast("cpu", enabled=False), ExitStack() as hooks:
            for part in embedding.modules():
                if padding is not None and isinstance(part, torch.nn.Conv1d):
                    hooks.enter_context(
                        part.register_forward_pre_hook(lambda _, given: given[0].masked_fill(padding[:, None], 0))
                    )
            positions: Tensor = embedding(hidden.to(self.model.dtype))
        return positions

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "normalize": self.normalize}


class WhisperEncoder(_Encoder):
    """As RepCodec runs it: no padding to 30 s, and no final layer norm. Longer audio goes in 30 s at a time."""

    def __init__(self, options: EncoderOptions, model: Any, preprocessor: Any) -> None:
        encoder = model.get_encoder()
        encoder.layers = encoder.layers[: options.layers[-1]]
        super().__init__(options, encoder, encoder.layers)
        self.mel = LogMel(LogMelOptions.model_validate({"preset": "whisper", "n_mels": model.config.num_mel_bins}))
        self.samples_per_step, self.longest = self.mel.options.hop_length, 2 * encoder.embed_positions.num_embeddings

    def chunks(self, blocks: Iterable[Float32]) -> Iterator[Chunk]:
        for stretch in reblocked(blocks, self.longest * self.samples_per_step):
            if len(stretch) >= 2 * self.samples_per_step:
                yield from self.mel.chunks([stretch])

    def _inputs(self, samples: Tensor, sizes: list[int], contexts: list[Any]) -> tuple[Tensor, ...]:
        mels = self.mel.features_of_batch(samples, sizes, contexts)[UNNAMED]
        return tuple(mels.values.split(mels.lengths))

    def _embed(self, inputs: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor | None, list[int]]:
        hidden = gelu(self.model.conv1(inputs.transpose(1, 2)))
        padding = _padding_mask(lengths, inputs.shape[1], inputs.device)
        if padding is not None:
            hidden, padding = hidden.masked_fill_(padding[:, None], 0), padding[:, ::2]
        hidden = gelu(self.model.conv2(hidden)).transpose(1, 2)
        return hidden + self.model.embed_positions.weight[: hidden.shape[1]], padding, [size // 2 for size in lengths]

    def to(self, device: torch.device) -> None:
        super().to(device)
        self.mel.to(device)


ENCODERS: dict[str, type[WaveformEncoder | WhisperEncoder]] = {
    "wav2vec2": WaveformEncoder,
    "hubert": WaveformEncoder,
    "data2vec-audio": WaveformEncoder,
    "wavlm": WaveformEncoder,
    "whisper": WhisperEncoder,
}


def wrong_family(name: str, kind: str) -> ConfigError:
    """For a model that is not what the presence or absence of `frontend.layer` promised."""
    if kind in ENCODERS:
        return ConfigError(f"frontend.layer: {name} is a speech encoder. Say which of its layers you want, from 1.")
    if kind in FAMILIES:
        return ConfigError(f"frontend.layer: {name} is a codec. Leave layer out, and set output: codes or latents.")
    return ConfigError(
        f"frontend.model: {name} is a {kind} model, of a family that featstats does not know. Use one of "
        f"{', '.join([*ENCODERS, *FAMILIES])}, or wrap it in a module of your own and give frontend.class_path."
    )


def load_encoder(options: EncoderOptions) -> FrontEnd:
    transformers = quiet_library("transformers")
    name = options.model
    with loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type not in ENCODERS:
        raise wrong_family(name, config.model_type)
    if options.layers[-1] > config.num_hidden_layers:
        raise ConfigError(f"frontend.layer is {options.layer}, but {name} has {config.num_hidden_layers} layers.")
    model = from_pretrained(transformers.AutoModel, name)
    try:
        preprocessor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
    except OSError:
        if config.model_type != "whisper":
            raise ConfigError(
                f"frontend.model: {name} has no readable preprocessor_config.json, which says whether waveforms are "
                "normalised. Save one in the model's folder, as it was trained: "
                "transformers.Wav2Vec2FeatureExtractor(do_normalize=...).save_pretrained(folder)."
            ) from None
        preprocessor = None
    if "sample_rate" not in options.model_fields_set:
        options = options.model_copy(update={"sample_rate": getattr(preprocessor, "sampling_rate", 16000)})
    return ENCODERS[config.model_type](options, model, preprocessor)
