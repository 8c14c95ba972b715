"""The scripts that teams use today, each on all cores: python -m benchmarks.peers NAME SETTING FOLDER OUT.json"""

import json
import os
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np

CORES = len(os.sched_getaffinity(0))
Sums = tuple[int, np.ndarray, np.ndarray]  # frames, sums [D], sums of squares [D]


def dali_features(audio):
    """CAIMAN-ASR's graph, as [bins, frames]."""
    from nvidia.dali import fn

    audio = fn.preemphasis_filter(fn.cat(np.zeros(240, np.float32), audio), preemph_coeff=0.97)
    power = fn.spectrogram(audio, nfft=512, window_length=400, window_step=160, center_windows=False)
    mels = fn.mel_filter_bank(power, sample_rate=16000, nfilter=80, normalize=True)
    return fn.to_decibels(mels, multiplier=np.log(10), reference=1.0, cutoff_db=np.log(1e-20))


def dali(files: list[str], batch_size: int, sum_in_graph: bool) -> Iterator[Sums]:
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=batch_size, num_threads=CORES, device_id=None)
    def graph():
        audio, _ = fn.decoders.audio(
            fn.readers.file(files=files)[0], dtype=types.FLOAT, downmix=True, sample_rate=16000
        )
        features = dali_features(audio)
        if not sum_in_graph:
            return features
        return features.shape(), fn.reductions.mean(features, axes=[1]), fn.reductions.mean_square(features, axes=[1])

    pipeline = graph()
    pipeline.build()
    for first in range(0, len(files), batch_size):
        outputs = pipeline.run()
        for index in range(min(batch_size, len(files) - first)):
            values = [output.at(index) for output in outputs]
            if sum_in_graph:
                frames = int(values[0][1])
                yield frames, frames * values[1].astype("f8"), frames * values[2].astype("f8")
            else:
                yield values[0].shape[1], values[0].sum(axis=1), np.einsum("dt,dt->d", values[0], values[0])


def _rnnt(device: str = "cpu", center: bool = True):
    import torch
    import torchaudio

    mel = torchaudio.transforms.MelSpectrogram(16000, n_fft=400, n_mels=80, hop_length=160, center=center).to(device)

    def features(samples):
        scaled = mel(samples).transpose(-1, -2) * 32767.0**2
        logs = torch.where(scaled > np.e, scaled.log(), scaled)
        return torch.where(logs <= np.e, logs / np.e, logs)

    return features


def _kaldi():
    from torchaudio.compliance.kaldi import fbank

    return lambda samples: fbank(samples[None] * 32768, num_mel_bins=80, dither=0.0, energy_floor=0.0)


def _lhotse():
    from lhotse import Fbank

    extractor = Fbank()
    return lambda samples: extractor.extract(samples[None], 16000)


def in_workers(make_frontend, files: list[str], batch_size: int, extra_workers: int) -> Iterator[Sums]:
    """Workers decode, compute and sum, so that only sums travel."""
    import soundfile
    import torch

    frontend = make_frontend()

    def summed(paths: list[str]) -> list[Sums]:
        features = (frontend(torch.from_numpy(soundfile.read(path, dtype="float32")[0])) for path in paths)
        return [(len(one), one.sum(0).numpy(), one.square().sum(0).numpy()) for one in features]

    for batch in torch.utils.data.DataLoader(files, batch_size, num_workers=CORES + extra_workers, collate_fn=summed):
        yield from batch


def on_gpu(files: list[str], batch_size: int, spare_cores: int) -> Iterator[Sums]:
    """Workers decode and pad. The GPU computes and sums, and the host waits for it only at the end."""
    import soundfile
    import torch

    def padded(paths: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        # Each clip is mirrored at its own ends, so that the batch's padding reaches no frame that counts.
        clips = [np.pad(soundfile.read(path, dtype="float32")[0], 200, "reflect") for path in paths]
        frames = torch.tensor([(len(clip) - 400) // 160 + 1 for clip in clips])
        return torch.nn.utils.rnn.pad_sequence([torch.from_numpy(clip) for clip in clips], batch_first=True), frames

    workers = max(1, CORES - spare_cores)
    batches = iter(
        torch.utils.data.DataLoader(files, batch_size, num_workers=workers, collate_fn=padded, pin_memory=True)
    )
    frontend = _rnnt("cuda", center=False)
    count = 0
    sums = torch.zeros(2, 80, dtype=torch.float64, device="cuda")
    for samples, frames in batches:
        features = frontend(samples.cuda(non_blocking=True)).double()
        counted = torch.arange(features.shape[1], device="cuda") < frames.cuda(non_blocking=True)[:, None]
        features *= counted[:, :, None]
        sums += torch.stack([features.sum((0, 1)), features.square().sum((0, 1))])
        count += int(frames.sum())
    yield count, *sums.cpu().numpy()


def wenet(files: list[str]) -> Iterator[Sums]:
    """WeNet's steps, in one process. Unlike WeNet, it builds the resampler only once."""
    import soundfile
    import torch
    import torchaudio

    frontend, resampler = _kaldi(), cache(lambda rate: torchaudio.transforms.Resample(rate, 16000))
    for path in files:
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
        features = frontend(resampler(rate)(torch.from_numpy(samples)[:, 0]))
        yield len(features), features.sum(0).numpy(), features.square().sum(0).numpy()


def numpy_sum(files: list[str]) -> Iterator[Sums]:
    """The yardstick for stored features: one float64 sum, and no variance."""
    from safetensors.numpy import load_file

    for path in files:
        values = np.load(path) if path.endswith(".npy") else load_file(path)["audio_z"]
        yield len(values), values.sum(axis=0, dtype=np.float64), 0.0


_LOADER_SETTINGS = [(32, 0), (32, 1), (8, 0)]
# name: (the script, the settings to try)
PEERS = {
    "dali": (dali, [(size, in_graph) for size in (4, 16, 64) for in_graph in (True, False)]),
    "torchaudio": (partial(in_workers, _rnnt), _LOADER_SETTINGS),
    "kaldi.fbank": (partial(in_workers, _kaldi), _LOADER_SETTINGS),
    "lhotse": (partial(in_workers, _lhotse), _LOADER_SETTINGS),
    "torchaudio on the GPU": (on_gpu, [(16, 1), (64, 1), (32, 4)]),
    "wenet": (wenet, [()]),
    "numpy": (numpy_sum, [()]),
}


def main(name: str, setting: str, folder: str, out: str) -> None:
    script, settings = PEERS[name]
    frames, sums, squares = 0, np.zeros(80), np.zeros(80)
    for count, more, more_squares in script(sorted(map(str, Path(folder).iterdir())), *settings[int(setting)]):
        frames, sums, squares = frames + count, sums + more, squares + more_squares
    mean = sums / frames
    result = {"frames": frames, "mean": mean.tolist(), "var": (squares / frames - mean**2).tolist()}
    Path(out).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
