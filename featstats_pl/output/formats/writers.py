"""Each consumer's files. docs/formats.md gives their layouts."""

import io
import json
import re
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from featstats_pl.base.arrays import Array, Float32, Float64
from featstats_pl.base.errors import FeatstatsError, first_few
from featstats_pl.io.torch_saving import torch_saved
from featstats_pl.stats.moments import Moments

Files = dict[str, bytes | Iterable[bytes]]
Groups = dict[str, Moments]
VARIANCE_FLOOR = 1e-8


class Refused(FeatstatsError):
    """The result is sound, but this consumer would turn it into NaN or nonsense."""


def _finite(values: Array) -> Array:
    if not np.isfinite(values).all():
        raise Refused(f"bins {first_few(np.flatnonzero(~np.isfinite(values)), 10)} are too large for its number type")
    return values


def _float32(values: Float64) -> Float32:
    with np.errstate(over="ignore"):
        return _finite(values.astype(np.float32))


def _divisible_variance(moments: Moments) -> Float64:
    """For a consumer that divides by the deviation without a floor."""
    if len(constant := np.flatnonzero(moments.var < np.finfo(np.float32).tiny)):
        raise Refused(
            f"bins {first_few(constant, 20)} have zero variance, and its reader divides by the deviation. "
            "Look for empty mel filters or audio that is all silence"
        )
    return moments.var


def _divisible_std(moments: Moments) -> Float64:
    """For a consumer that computes in float32."""
    _float32(moments.mean)
    _float32(std := np.sqrt(_divisible_variance(moments)))
    return std


def _floored_std(moments: Moments) -> Float32:
    return _float32(np.sqrt(np.maximum(moments.var, VARIANCE_FLOOR)))


def _sums(moments: Moments) -> tuple[Float64, Float64]:
    """(sums, sums of squares)."""
    with np.errstate(over="ignore"):
        return moments.mean * moments.count, _finite((moments.var + moments.mean**2) * moments.count)


def _json(**fields: Any) -> bytes:
    return json.dumps(fields, allow_nan=False, default=np.ndarray.tolist).encode() + b"\n"


def _npz(**arrays: Any) -> bytes:
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def caiman(moments: Moments, groups: Groups) -> Files:
    return {
        "melmeans.pt": torch_saved(_float32(moments.mean)),
        "melvars.pt": torch_saved(_float32(_divisible_variance(moments))),
        "meln.pt": torch_saved(np.array([moments.count], np.float32)),
    }


def torchaudio(moments: Moments, groups: Groups) -> Files:
    return {"global_stats.json": _json(mean=moments.mean, invstddev=_divisible_variance(moments) ** -0.5)}


def safetensors(moments: Moments, groups: Groups) -> Files:
    from safetensors.numpy import save

    return {"stats.safetensors": save({"mean": _float32(moments.mean), "std": _floored_std(moments)})}


def _kaldi_matrix(moments: Moments) -> Float64:
    sums, squares = _sums(moments)
    return np.array([np.append(sums, moments.count), np.append(squares, 0)], "<f8")


def _kaldi_table(groups: Groups) -> Iterator[bytes]:
    keys = {re.sub(r"[\s\x00-\x1f\x7f-\x9f]", "_", name).encode() or b"_": name for name in groups}
    if len(keys) < len(groups):
        raise Refused(
            "two groups' names differ only in white space or control characters, which a Kaldi key cannot hold"
        )
    for key in sorted(keys):
        matrix = _kaldi_matrix(groups[keys[key]])
        yield key + b" \0BDM " + struct.pack("<bibi", 4, 2, 4, matrix.shape[1]) + matrix.tobytes()


def kaldi(moments: Moments, groups: Groups) -> Files:
    sums, squares = (" ".join(map(repr, row.tolist())) for row in _sums(moments))
    files: Files = {"cmvn.mat": f" [\n  {sums} {moments.count}\n  {squares} 0 ]\n".encode()}
    return {**files, "cmvn.ark": _kaldi_table(groups)} if groups else files


def wenet(moments: Moments, groups: Groups) -> Files:
    sums, squares = _sums(moments)
    return {"global_cmvn": _json(mean_stat=sums, var_stat=squares, frame_num=moments.count)}


def espnet(moments: Moments, groups: Groups) -> Files:
    sums, squares = _sums(moments)
    return {"feats_stats.npz": _npz(count=moments.count, sum=sums, sum_square=squares)}


def fairseq(moments: Moments, groups: Groups) -> Files:
    return {"gcmvn.npz": _npz(mean=_float32(moments.mean), std=_floored_std(moments))}


def lhotse(moments: Moments, groups: Groups) -> Files:
    std = _float32(_divisible_std(moments))
    return {"global_mvn.pt": torch_saved({"norm_means": _float32(moments.mean), "norm_stds": std})}


def speechbrain(moments: Moments, groups: Groups) -> Files:
    state = {"count": moments.count, "glob_mean": _float32(moments.mean), "glob_std": _float32(_divisible_std(moments))}
    # 1.0 needs the speakers' tables. Its own files count batches, so `frames` tells our reader that this one does not.
    speakers: dict[str, Any] = {f"spk_dict_{part}": {} for part in ("mean", "std", "count")}
    return {"normalizer.ckpt": torch_saved({**state, **speakers, "frames": moments.count})}


def matcha(moments: Moments, groups: Groups) -> Files:
    pooled = moments.over_all_bins()
    std = np.sqrt(_finite(_divisible_variance(pooled)))
    return {"data_statistics.json": _json(mel_mean=float(pooled.mean[0]), mel_std=float(std[0]))}


def funasr(moments: Moments, groups: Groups) -> Files:
    """FunASR's loader goes by lines and counts words, and fails on a blank line."""
    bins, lines = len(moments.mean), []
    for tag, values in (("<AddShift>", -moments.mean), ("<Rescale>", 1 / _divisible_std(moments))):
        lines += [f"{tag} {bins} {bins}", f"<LearnRateCoef> 0 [ {' '.join(map(repr, values.tolist()))} ]"]
    return {"am.mvn": "\n".join(["<Nnet>", f"<Splice> {bins} {bins}", "[ 0 ]", *lines, "</Nnet>\n"]).encode()}


def diffusers(moments: Moments, groups: Groups) -> Files:
    std = _divisible_std(moments)
    scaling_factor = float(1 / moments.over_all_bins().std[0])
    return {"latents_config.json": _json(latents_mean=moments.mean, latents_std=std, scaling_factor=scaling_factor)}
