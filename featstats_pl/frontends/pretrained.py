"""Loading a library's model, and running it as that library does."""

import copy
import warnings
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from featstats_pl.base.compat import full_float32
from featstats_pl.base.errors import ConfigError, FeatstatsError, first_few
from featstats_pl.base.imports import optional
from featstats_pl.cluster.failure import first_line
from featstats_pl.config.frontend import EncoderOptions
from featstats_pl.frontends.base import UNNAMED, FeatureBatch, FrontEnd, packed
from featstats_pl.frontends.whole_utterances import ERRORS_OF_A_MODULE, SHORT_SECONDS, WholeUtterances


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


def quiet_library(name: str) -> ModuleType:
    """transformers or diffusers."""
    library = optional(name, "frontend.model")
    library.utils.logging.set_verbosity_error()
    library.utils.logging.disable_progress_bar()
    return library


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Each library has its own errors for a missing, damaged or forbidden file."""
    try:
        yield
    except FeatstatsError:
        raise
    except Exception as error:
        raise ConfigError(f"frontend.model: cannot load '{name}': {first_line(error)}") from None


def _missing_weights(report: dict[str, Any]) -> list[str]:
    """Of those that we use. Older transformers call a weight norm missing that torch has loaded by its old names."""
    renamed = {
        key.replace(".weight_g", ".parametrizations.weight.original0").replace(
            ".weight_v", ".parametrizations.weight.original1"
        )
        for key in report["unexpected_keys"]
    }
    missing = set(report["missing_keys"]) - renamed
    return sorted(key for key in missing if "decoder" not in key and "masked_spec_embed" not in key)


def from_pretrained(model_class: Any, name: str, **options: Any) -> Any:
    """In float32, and never with weights left random."""
    with loading(name), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # between the libraries, and nothing that a user can mend
        model, report = model_class.from_pretrained(
            name, torch_dtype=torch.float32, output_loading_info=True, **options
        )
    if missing := _missing_weights(report):
        raise ConfigError(f"frontend.model: {name} lacks weights, which would be random: {first_few(missing)}.")
    if any(key.endswith("masked_spec_embed") for key in report["missing_keys"]):
        for key, weight in model.named_parameters():
            if key.endswith("masked_spec_embed"):
                weight.data.zero_()  # never used, but left random it would change the weights' digest each run
    return model


def freeze(model: torch.nn.Module) -> None:
    """Take the weights' digest first: working out a weight norm may round differently on another machine."""
    model.eval().requires_grad_(False)
    for part in [part for part in model.modules() if parametrize.is_parametrized(part, "weight")]:
        parametrize.remove_parametrizations(part, "weight")  # or every call would work out its weight norm
        part._load_state_dict_pre_hooks.clear()  # the weight norm's cannot be pickled for a spawned worker


def with_input_of_model(options: EncoderOptions, sample_rate: int, channels: int) -> EncoderOptions:
    """Audio at another rate would give plausible values that mean nothing."""
    own = {"sample_rate": sample_rate, "channels": channels}
    for key in options.model_fields_set & own.keys():
        if getattr(options, key) not in (None, own[key]):
            raise ConfigError(
                f"frontend.{key} is {getattr(options, key)}, but {options.model} takes {own[key]}. "
                "Leave the key out: the audio is converted for the model."
            )
    return options.model_copy(update=own)


class LibraryModel(WholeUtterances):
    """Calls the library's own code on each utterance alone, since padding would change the values."""

    options: EncoderOptions
    large = True

    def __init__(self, options: EncoderOptions, model: torch.nn.Module) -> None:
        super().__init__(options, options.model, model)
        freeze(model)
        silence = torch.zeros(options.channel_count, round(SHORT_SECONDS * options.sample_rate), dtype=torch.float32)
        with loading(self.name):
            trial = self._run(silence, None)
        self._no_frames = {name: frames[:0].clone() for name, frames in trial.items()}
        self.outputs = tuple(trial)

    @abstractmethod
    def _encode(self, waveform: Tensor, context: Any) -> dict[str, Tensor]:
        """[channels, samples] to each output's [frames, D]."""

    def _run(self, waveform: Tensor, context: Any) -> dict[str, Tensor]:
        # In training, the script around us may have lowered torch's precision.
        with torch.no_grad(), full_float32(), torch.autocast("cpu", enabled=False):  # noqa: SIM117
            with arithmetic(self.options.precision, waveform.device):
                found = self._encode(waveform, context)
        return {name: (one.float() if one.is_floating_point() else one).contiguous() for name, one in found.items()}

    def features_of_batch(self, samples: Tensor, sizes: list[int], contexts: list[Any]) -> FeatureBatch:
        utterances = []
        for waveform, context in zip(map(self.waveform, samples.split(sizes)), contexts, strict=True):
            try:
                utterances.append(self._run(waveform, context))
            except ERRORS_OF_A_MODULE as error:
                self.raise_unless_too_short(error, waveform)
                utterances.append(self._no_frames)
        return {name: packed([frames[name] for frames in utterances]) for name in self.outputs}

    def at_full_precision(self) -> FrontEnd:
        other = copy.copy(self)
        other.options = self.options.model_copy(update={"precision": "float32"})
        return other

    def width(self, output: str = UNNAMED) -> int:
        return self._no_frames[output].shape[1]
