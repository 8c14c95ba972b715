"""A layer of one of torchaudio.pipelines' speech encoders as the front end."""

import os
import re
import sys
from contextlib import redirect_stdout
from typing import Any

from torch import Tensor

from featstats_pl.base.errors import ConfigError, suggest
from featstats_pl.base.imports import optional
from featstats_pl.config.frontend import EncoderOptions
from featstats_pl.frontends.pretrained import LibraryModel, loading, with_input_of_model

_PREFIX = "torchaudio.pipelines."


def names_a_pipeline(name: str) -> bool:
    """In full, or bare as in HUBERT_BASE, unless a folder is called so."""
    is_bare = re.fullmatch(r"[A-Z][A-Z\d]*(_[A-Z\d]+)+", name) and not os.path.exists(name)
    return name.startswith(_PREFIX) or bool(is_bare)


class TorchaudioEncoder(LibraryModel):
    """Gives what the model's `extract_features` does."""

    def __init__(self, options: EncoderOptions) -> None:
        pipelines = optional("torchaudio.pipelines", "frontend.model")
        bundles = {name: one for name, one in vars(pipelines).items() if isinstance(one, pipelines.Wav2Vec2Bundle)}
        name = options.model.removeprefix(_PREFIX)
        if name not in bundles:
            raise ConfigError(
                f"frontend.model: {name} is no folder, and no speech encoder of torchaudio.pipelines. "
                + suggest(name, bundles)
            )
        if not options.layers:
            raise ConfigError(f"frontend.layer: {name} is a speech encoder. Say which of its layers you want, from 1.")
        options = with_input_of_model(options, int(bundles[name].sample_rate), 1)
        with loading(options.model), redirect_stdout(sys.stderr):  # torch announces a download
            model = bundles[name].get_model()
        transformer = getattr(model, "model", model).encoder.transformer  # one that normalises is wrapped
        if options.layers[-1] > len(transformer.layers):
            raise ConfigError(f"frontend.layer is {options.layer}, but {name} has {len(transformer.layers)} layers.")
        transformer.layers = transformer.layers[: options.layers[-1]]
        super().__init__(options, model)

    def _encode(self, waveform: Tensor, context: Any) -> dict[str, Tensor]:
        model: Any = self.module
        states, _ = model.extract_features(waveform)
        return {name: states[layer - 1][0] for layer, name in self.options.output_after.items()}
