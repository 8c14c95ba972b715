"""A neural codec's codes, or the latents of a codec or VAE, as the front end."""

import json
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from featstats_pl.base.arrays import Float32
from featstats_pl.base.errors import ConfigError, counted
from featstats_pl.base.imports import optional
from featstats_pl.config.frontend import EncoderOptions
from featstats_pl.frontends.base import UNNAMED, Chunk
from featstats_pl.frontends.codec_families import FAMILIES, Family
from featstats_pl.frontends.encoders import wrong_family
from featstats_pl.frontends.pretrained import LibraryModel, from_pretrained, loading, quiet_library, with_input_of_model

# Of a model's config, what changes its values and no weight.
_SETTINGS = ("normalize", "chunk_length_s", "overlap", "pad_mode", "use_causal_conv", "sliding_window")


class Codec(LibraryModel):
    def __init__(self, options: EncoderOptions, family: Family, model: Any) -> None:
        config = model.config
        rate = getattr(config, "sample_rate", None) or config.sampling_rate
        options = with_input_of_model(options, rate, getattr(config, "audio_channels", 1))
        for name in [name for name, _ in model.named_children() if "decoder" in name]:
            setattr(model, name, None)
        self._family = family
        self._settings = {key: getattr(config, key) for key in _SETTINGS if hasattr(config, key)}
        super().__init__(options, model)
        if options.gives_codes:
            if self.width() < (options.codebooks or 0):
                has = counted(self.width(), "codebook")
                raise ConfigError(f"frontend.codebooks is {options.codebooks}, but {self.name} has {has}.")
            self.options = options.model_copy(update={"codebooks": self.width()})
            self.codebook_sizes = (config.codebook_size,) * self.width()

    def chunks(self, blocks: Iterable[Float32]) -> Iterator[Chunk]:
        """A draw from the posterior is seeded by the audio, so that it is the same on any rank and in any run."""
        for samples, _ in super().chunks(blocks):
            yield Chunk(samples, zlib.crc32(samples.tobytes()) if self.options.posterior == "sample" else None)

    def _encode(self, waveform: Tensor, context: Any) -> dict[str, Tensor]:
        family = self._family
        if family.codes and self.options.gives_codes:
            values = family.codes(self.module, waveform[None])[:, : self.options.codebooks]
        elif family.posterior and context is not None:
            values = family.posterior(self.module, waveform[None]).sample(torch.Generator().manual_seed(context))
        else:
            values = family.latents(self.module, waveform[None])
        return {UNNAMED: values[0].T}

    def to(self, device: torch.device) -> None:
        super().to(device)
        for part in self.module.modules():
            if "_embed" in vars(part):  # Mimi caches its codebooks in a plain attribute, which would stay behind
                vars(part)["_embed"] = None

    def __getstate__(self) -> dict[str, Any]:
        """X-Codec's first call leaves hooks that cannot be pickled for a spawned worker. The next call renews them."""
        for model in self.module.modules() if "module" in vars(self) else ():
            if vars(model).pop("_output_capturing_hooks_installed", False):
                for part in model.modules():
                    part._forward_hooks.clear()
        return vars(self)

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), **self._settings}


def _config_file(name: str, subfolder: str) -> Path:
    if os.path.exists(name):
        return Path(name, subfolder, "config.json")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise FileNotFoundError("there is no such folder.")
    hub = optional("huggingface_hub", "frontend.model", "huggingface-hub")
    return Path(hub.hf_hub_download(name, "config.json", subfolder=subfolder or None))


def _kind_in(name: str, subfolder: str) -> str:
    config = json.loads(_config_file(name, subfolder).read_bytes())
    return str(config.get("model_type") or config.get("_class_name") or "nameless")


def _kind_and_place(name: str) -> tuple[str, dict[str, str]]:
    """Without transformers or diffusers, since it tells which is needed. A diffusers pipeline has its VAE in vae/."""
    with loading(name):
        try:
            return _kind_in(name, ""), {}
        except Exception:
            with suppress(Exception):
                return _kind_in(name, "vae"), {"subfolder": "vae"}
            raise


def _check_output(options: EncoderOptions, family: Family) -> None:
    name = options.model
    if options.gives_codes and not family.codes:
        raise ConfigError(f"frontend.output: {name} is a VAE, which has no codes. Set frontend.output: latents.")
    if family.codes and not options.gives_codes and not options.output:
        raise ConfigError(f"frontend.output: {name} is a codec. Say what it should give: codes or latents.")
    if options.posterior == "sample" and not family.posterior:
        raise ConfigError(f"frontend.posterior: {name} is no VAE, so there is nothing to draw. Leave the key out.")


def load_codec(options: EncoderOptions) -> Codec:
    kind, place = _kind_and_place(options.model)
    if kind not in FAMILIES:
        raise wrong_family(options.model, kind)
    family = FAMILIES[kind]
    _check_output(options, family)
    library = quiet_library(family.library)
    with loading(options.model):
        if not hasattr(library, family.class_name):
            raise ConfigError(
                f"frontend.model: {family.library} {library.__version__} has no {family.class_name}. "
                f"Get a later one with: pip install --upgrade {family.library}"
            )
    model = from_pretrained(getattr(library, family.class_name), options.model, **place)
    return Codec(options.model_copy(update={"output": "codes" if options.gives_codes else "latents"}), family, model)
