"""Each toolkit's row in docs/formats.md, run as it is written on files laid out as that toolkit lays them out."""

import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import test_sources
import torch
import yaml
from running import ROOT, fit, stats, write_config
from samples import assert_moments, encoded, speech, tar_bytes, write, write_tar
from test_frontends import ORACLES
from test_sources import CLIPS, FEATURES, json_lines
from test_toolkit_manifests import tarred_set

from featstats_pl.output.formats.table import FORMATS

ROWS = {
    cells[0]: cells[2:]
    for line in re.findall(r"^\| (.*) \|$", (ROOT / "docs/formats.md").read_text(), re.MULTILINE)[1:]
    if len(cells := [cell.strip() for cell in line.split("|")]) == 6  # the page has a narrower table too
}
STEREO = np.stack([speech(3)[:8000], speech(4)[:8000]], 1)


def wavs(folder, rate=16000):
    return [write(f"{folder}/u{n}.wav", encoded(clip, "WAV", rate)) for n, clip in enumerate(CLIPS)]


def script(folder, paths):
    write(f"{folder}/text", "".join(f"u{n} 你好\n" for n in range(len(paths))))
    write(f"{folder}/wav.scp", "".join(f"u{n} {path}\n" for n, path in enumerate(paths)))
    return folder


def shard(path):
    return write_tar(path, {f"u{n}": (clip, "text") for n, clip in enumerate(CLIPS)})


def rnnt():
    for make in (test_sources.librispeech, test_sources.tedlium, test_sources.mustc):
        make()
    return ["c/LibriSpeech", "c/TEDLIUM_release-3", "c/en-fr"], CLIPS * 3


def wenet():
    paths = [*wavs("wav"), write("wav/two.wav", encoded(STEREO, "WAV"))]
    raw = json_lines({"key": f"r{n}", "wav": path, "txt": "你好"} for n, path in enumerate(paths))
    members = [
        (f"u{n}.{suffix}", data)
        for n in range(3)
        for suffix, data in (("txt", b"a"), ("wav", Path(paths[n]).read_bytes()))
    ]
    shards = write("shards/shards_000000000.tar", tar_bytes(members))
    sources = [script("data/train", paths[:3]), write("raw/data.list", raw), write("shard/data.list", shards)]
    return [{"path": path, "repeat": 1} for path in sources], [*CLIPS * 3, STEREO[:, 0]]


def espnet():
    channels = [write(f"dump/raw/data/u-CH{n}.flac", encoded(STEREO[:, n])) for n in range(2)]
    return [script("dump/raw/train", [*wavs("dump/raw/data"), " ".join(channels)])], [*CLIPS, STEREO[:, 0]]


def funasr():
    records = (
        {"key": path, "source": path, "source_len": 50, "target": "你好", "target_len": 2} for path in wavs("wav")
    )
    return [write("train.jsonl", json_lines(records)), script("data", wavs("other"))], CLIPS * 2


def speech_to_text():
    with zipfile.ZipFile("flac.zip", "w") as archive:
        for number, clip in enumerate([*CLIPS, STEREO]):
            archive.writestr(f"u{number}.flac", encoded(clip))
    rows = (
        f"{one.filename}\tflac.zip:{one.header_offset + 30 + len(one.filename)}:{one.file_size}\t8000\tHallo\tspk.1\n"
        for one in archive.infolist()
    )
    return [write("train_st.tsv", "id\taudio\tn_frames\ttgt_text\tspeaker\n" + "".join(rows))], [*CLIPS, STEREO.mean(1)]


def speechbrain():
    wavs("corpus")
    records = {f"u{n}": {"wav": f"{{data_root}}/u{n}.wav", "length": 0.5, "words": "A B"} for n in range(3)}
    rows = "".join(f"v{n},0.5,$data_root/u{n}.wav,19-198,A B\n" for n in range(3))
    paths = (
        write("train.json", json.dumps(records, indent=2)),
        write("train.csv", "ID,duration,wav,spk_id,wrd\n" + rows),
    )
    return [{"path": path, "root": "corpus", "repeat": 1} for path in paths], CLIPS * 2


LAYOUTS = {  # (sources, the audio or features that the toolkit would take from them)
    "CAIMAN-ASR, JSON manifests": lambda: ([test_sources.caiman()], CLIPS),
    "CAIMAN-ASR, shards": lambda: ([shard("train-000.tar")], CLIPS),
    "torchaudio RNN-T": rnnt,
    "Kaldi": lambda: ([test_sources.kaldi_features()], FEATURES),
    "WeNet": wenet,
    "ESPnet": espnet,
    "FunASR": funasr,
    "NeMo": lambda: (["set", test_sources.nemo()], tarred_set() + CLIPS),
    "fairseq speech-to-text": speech_to_text,
    "fairseq HuBERT, RepCodec": lambda: ([test_sources.fairseq()], CLIPS),
    "Lhotse": lambda: ([test_sources.lhotse()], CLIPS),
    "Lhotse, stored features": lambda: ([test_sources.lhotse_features("numpy_hdf5")], FEATURES),
    "SpeechBrain": speechbrain,
    "Whisper on a Hugging Face data set": lambda: ([test_sources.parquet()], CLIPS),
    "Matcha-TTS": lambda: ([write("ljs_train.txt", "".join(f"{p}|A, b.\n" for p in wavs("LJ/wavs", 22050)))], CLIPS),
    "Vocos": lambda: ([write("filelist.train", "\n".join(wavs("audio", 24000)))], CLIPS),
}


def speechbrains_fbank(samples):
    from speechbrain.lobes.features import Fbank

    return Fbank()(torch.from_numpy(samples)[None])[0].numpy()


@pytest.mark.parametrize("toolkit", ROWS)
def test_a_row_gives_the_toolkits_statistics_in_its_format(toolkit):
    types, presets, options, formats = (re.findall(r"`([^`]+)`", cell) for cell in ROWS[toolkit])
    sources, data = LAYOUTS[toolkit]()
    frontend = {"preset": presets[0], **(yaml.safe_load("\n".join(options)) or {})} if presets else None
    oracle = ORACLES[presets[0]] if presets else np.asarray
    if toolkit == "SpeechBrain":
        if not hasattr(torch.amp, "custom_fwd"):
            pytest.skip("SpeechBrain's Fbank does not run on this torch")
        frontend, oracle = {"class_path": "speechbrain.lobes.features.Fbank"}, speechbrains_fbank
    write_config(*sources, frontend=frontend, data={"num_workers": 0}, output={"formats": formats})
    fit(command="fit" if formats else "dump").ok()
    assert_moments(stats(), [oracle(one) for one in data])
    read_as = {source["type"] for source in stats()["inputs"]["sources"]}
    assert read_as == set(types)
    assert Path("out", FORMATS[formats[0]].file if formats else "0_1.npy").exists()
