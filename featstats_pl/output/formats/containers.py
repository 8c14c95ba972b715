"""A file of statistics to its named fields. The content says what it is, since teams rename these files."""

import io
import json
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from featstats_pl.base import limits
from featstats_pl.base.errors import BadItem
from featstats_pl.io.text import open_text
from featstats_pl.io.torch_files import load_tensors
from featstats_pl.output.formats.readers import Fields

_NNET_VECTOR = re.compile(r"(<AddShift>|<Rescale>)[^\[]{0,200}\[([^\[\]]*)\]")
_KALDI_TABLE = re.compile(rb"\S+ +(\0B[DF]M |\[)")


def _as_float64(value: Any) -> Any:
    return value.astype(np.float64) if isinstance(value, np.ndarray) else value


def _torch_fields(data: bytes, stem: str) -> Fields:
    value = load_tensors(data)
    return {name: _as_float64(one) for name, one in (value if isinstance(value, dict) else {stem: value}).items()}


def _safetensors_fields(data: bytes) -> Fields:
    import safetensors.numpy

    with suppress(KeyError):  # a type that NumPy lacks, such as bfloat16
        return {name: _as_float64(array) for name, array in safetensors.numpy.load(data).items()}
    import safetensors.torch  # takes seconds

    return {name: tensor.double().numpy() for name, tensor in safetensors.torch.load(data).items()}


def _kaldi_fields(data: bytes) -> Fields:
    from featstats_pl.io.blob import Blob
    from featstats_pl.sources.stores.kaldi_matrix import load_matrix

    return {"kaldi matrix": load_matrix(Blob(data), (0, None, None))}


def _text_fields(text: str) -> Fields:
    if text.startswith("{"):
        return dict(json.loads(text))
    if text.startswith("[") and text.find("]") == len(text) - 1:
        return _kaldi_fields(text.encode())
    vectors = _NNET_VECTOR.findall(text)
    if len(dict(vectors)) < len(vectors):
        raise ValueError("it holds several sets of statistics")
    return {tag: values.split() for tag, values in vectors}


def _fields(path: Path, data: bytes) -> Fields:
    if data.startswith(b"PK") and all(name.endswith(".npy") for name in zipfile.ZipFile(io.BytesIO(data)).namelist()):
        return dict(np.load(io.BytesIO(data), allow_pickle=False))
    if data[4:9] == b"\0\0\0\0{":
        return _safetensors_fields(data)
    if data.startswith((b"PK", b"\x80")):
        return _torch_fields(data, path.stem)
    if data.startswith(b"\0B"):
        return _kaldi_fields(data)
    if _KALDI_TABLE.match(data) and not data.startswith((b"{", b"\xef\xbb\xbf")):
        raise ValueError("it is a Kaldi table with a matrix for each key. Add those up with Kaldi's matrix-sum")
    with open_text(str(path)) as file:
        return _text_fields(file.read(limits.SIDECAR_BYTES).strip())


def fields_of(path: Path) -> Fields:
    """From JSON, .npz, safetensors, torch.save, a Kaldi matrix or nnet text. Raises OSError or ValueError.

    A bare tensor is named after its file.
    """
    with path.open("rb") as file:
        data = file.read(limits.SIDECAR_BYTES + 1)
    if len(data) > limits.SIDECAR_BYTES:
        raise ValueError(f"it is over {limits.SIDECAR_BYTES >> 20} MiB, which no file of statistics is")
    try:
        return _fields(path, data)
    except (json.JSONDecodeError, BadItem) as error:
        raise ValueError(f"it is truncated or damaged ({error})") from None
    except (ValueError, ImportError):
        raise
    except Exception as error:  # each library has errors of its own
        raise ValueError(f"it is truncated or damaged ({type(error).__name__}: {error})") from None
