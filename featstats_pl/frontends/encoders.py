"""A layer of a Hugging Face speech encoder as the front end."""

import copy
import inspect
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu
from torch.nn.utils import parametrize

from featstats_pl.base.arrays import Float32
from featstats_pl.base.compat import full_float32
from featstats_pl.base.errors import ConfigError, first_few
from featstats_pl.base.imports import optional
from featstats_pl.base.streams import joined, reblocked
from featstats_pl.config.frontend import EncoderOptions, LogMelOptions
from featstats_pl.frontends.base import UNNAMED, Chunk, FeatureBatch, FrontEnd, packed, weights_digest
from featstats_pl.frontends.logmel import LogMel
from featstats_pl.frontends.padded_groups import PaddedGroup, padded_groups
from featstats_pl.frontends.transfers import uploaded

FAIRSEQ_CHUNK_SAMPLES = 1_600_000
# A group needs about the memory of one such chunk. Beyond so much padding, another call of the model costs less.
_GROUP_SAMPLES, _PADDING_SAMPLES = 1 << 21, 1 << 17


@contextmanager
def arithmetic(precision: str, device: torch.device) -> Iterator[None]:
    """Switches on what `frontend.precision` asks for, and back off afterwards. Only CUDA has TF32."""
    with ExitStack() as stack:
        if precision == "bfloat16":
            stack.enter_context(torch.autocast(device.type, torch.bfloat16))
        elif precision == "tf32" and device.type == "cuda":
            stack.enter_context(full_float32())  # for putting the switches back
            torch.set_float32_matmul_precision("high")
            torch.backends.cudnn.allow_tf32 = True
        yield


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
        self.options, self.model, self._blocks = options, model.eval().requires_grad_(False), blocks
        self._weights = weights_digest(model)
        for part in [part for part in model.modules() if parametrize.is_parametrized(part, "weight")]:
            parametrize.remove_parametrizations(part, "weight")  # or every call would work out its weight norm
        named = isinstance(options.layer, list)
        self._output_after = {layer: f"layer{layer}" if named else UNNAMED for layer in options.layers}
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
            bias = hidden.new_zeros(padding.shape).masked_fill_(padding, -torch.inf)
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
        with ExitStack() as hooks:
            for part in embedding.modules():
                if padding is not None and isinstance(part, torch.nn.Conv1d):
                    hooks.enter_context(
                        part.register_forward_pre_hook(lambda _, given: given[0].masked_fill(padding[:, None], 0))
                    )
            positions: Tensor = embedding(hidden)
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


def _missing_weights(report: dict[str, Any]) -> list[str]:
    """Of those that we use. Older transformers call a weight norm missing that torch has loaded by its old names."""
    renamed = {
        key.replace(".weight_g", ".parametrizations.weight.original0").replace(
            ".weight_v", ".parametrizations.weight.original1"
        )
        for key in report["unexpected_keys"]
    }
    unused = {"masked_spec_embed", "decoder"}
    return sorted(key for key in set(report["missing_keys"]) - renamed if not unused & set(key.split(".")))


def load_encoder(options: EncoderOptions) -> FrontEnd:
    transformers = optional("transformers", "frontend.model")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name = options.model
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type not in ENCODERS:
            raise ConfigError(
                f"frontend.model: {name} is a {config.model_type} model. Use one of {', '.join(ENCODERS)}."
            )
        if options.layers[-1] > config.num_hidden_layers:
            raise ConfigError(f"frontend.layer is {options.layer}, but {name} has {config.num_hidden_layers} layers.")
        model, report = transformers.AutoModel.from_pretrained(
            name, torch_dtype=torch.float32, output_loading_info=True
        )
    except (OSError, ValueError) as error:
        raise ConfigError(f"frontend.model: cannot load '{name}': {str(error).splitlines()[0]}") from None
    missing = _missing_weights(report)
    if missing:
        raise ConfigError(f"frontend.model: {name} lacks weights, which would be random: {first_few(missing)}.")
    if any(key.endswith("masked_spec_embed") for key in report["missing_keys"]):
        model.masked_spec_embed.data.zero_()  # never used, but left random it would change the weights' digest each run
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
