"""Options to a front end."""

import logging

import torch

from featstats_pl.base.errors import first_few
from featstats_pl.base.threads import one_torch_thread
from featstats_pl.config.frontend import EncoderOptions, FrontEndOptions, ModuleOptions
from featstats_pl.frontends.base import FrontEnd
from featstats_pl.frontends.codec import load_codec
from featstats_pl.frontends.encoders import load_encoder
from featstats_pl.frontends.logmel import LogMel
from featstats_pl.frontends.torchaudio_encoders import TorchaudioEncoder, names_a_pipeline
from featstats_pl.frontends.user_module import UserModule

log = logging.getLogger(__name__)


@one_torch_thread()  # folding a weight norm, or a probe, rounds differently on more
def build_frontend(options: FrontEndOptions, module: torch.nn.Module | None = None) -> FrontEnd:
    """With `ModuleOptions`, a ready `module` takes the place of building one. It is copied, and left as it was."""
    if isinstance(options, EncoderOptions):
        if names_a_pipeline(options.model):
            return TorchaudioEncoder(options)
        return load_encoder(options) if options.layer else load_codec(options)
    if isinstance(options, ModuleOptions):
        return UserModule(options, module)
    frontend = LogMel(options)
    if frontend.empty_filters:
        log.warning(
            "Mel filters %s are empty: no FFT bin falls inside them, so they will be constant. "
            "Lower frontend.n_mels or raise frontend.n_fft.",
            first_few(frontend.empty_filters, 10),
        )
    return frontend
