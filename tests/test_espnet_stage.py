"""ESPnet's train/ and valid/, against what soundfile, librosa and SentencePiece say of the same data."""

import logging
from pathlib import Path

import librosa
import numpy as np
import pytest
from running import cli, fit, visible_files, write_config
from samples import RATE, encoded, speech, write, write_tar

import featstats_pl
from featstats_pl import FeatstatsError

TEXTS = ["the cat  sat", "<noise> on a mat", "", "naïve café"]
CHARACTERS, WORDS = [12, 10, 0, 10], [3, 4, 0, 2]


def data_folder(folder, clips, texts=None):
    """The ids are not sorted. Returns them."""
    ids = [f"{folder}{9 - number}" for number in range(len(clips))]
    for name, clip in zip(ids, clips, strict=True):
        write(f"{folder}/{name}.flac", clip if isinstance(clip, bytes) else encoded(clip))
    Path(folder, "wav.scp").write_text("".join(f"{name} {folder}/{name}.flac\n" for name in ids))
    if texts:
        lines = sorted(f"{name} {text}\n" for name, text in zip(ids, texts, strict=True))
        Path(folder, "text").write_text("".join(lines), encoding="utf-8")
    return ids


@pytest.fixture(autouse=True)
def recipe():
    data_folder("train", [speech(number) for number in range(4)], TEXTS)
    data_folder("dev", [speech(4), speech(5)], TEXTS[:2])
    Path("tokens.txt").write_text("<blank>\n<unk>\n<space>\na\n<noise>\n<sos/eos>\n")
    data = {"val_sources": ["dev"], "num_workers": 0}
    write_config("train", frontend="espnet", data=data, output={"formats": ["espnet_stage"]})


def run(*overrides):
    return featstats_pl.fit("stats.yaml", overrides)


def pairs(name):
    return [tuple(line.split(" ")) for line in Path("out", name).read_text().splitlines()]


def shapes(folder, values):
    """None stands for an utterance that is left out."""
    return [(f"{folder}{9 - number}", str(value)) for number, value in enumerate(values) if value is not None]


@pytest.mark.parametrize(("kind", "counts"), [("char", CHARACTERS), ("word", WORDS)])
def test_both_folders_hold_what_training_reads(kind, counts):
    run(f"output.token_type={kind}", "output.token_list=tokens.txt")
    for split, folder, numbers in (("train", "train", range(4)), ("valid", "dev", (4, 5))):
        tokens = counts[: len(numbers)]
        assert pairs(f"{split}/speech_shape") == shapes(folder, [len(speech(number)) for number in numbers])
        assert pairs(f"{split}/text_shape") == shapes(folder, tokens)
        assert pairs(f"{split}/text_shape.{kind}") == shapes(folder, [f"{count},6" for count in tokens])
    options = {"sr": RATE, "n_fft": 512, "hop_length": 128, "n_mels": 80, "pad_mode": "reflect"}
    mels = np.hstack([librosa.feature.melspectrogram(y=speech(number), **options) for number in range(4)])
    stored = np.load("out/train/feats_stats.npz")
    assert stored["count"] == mels.shape[1]
    np.testing.assert_allclose(stored["sum"] / stored["count"], np.log(mels.clip(1e-10)).mean(axis=1), atol=1e-4)


def test_a_sentencepiece_model_is_enough_for_bpe():
    sentencepiece = pytest.importorskip("sentencepiece")
    Path("bpe").mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_prefix="bpe/bpe", vocab_size=30, model_type="bpe", minloglevel=2
    )
    counts = [len(sentencepiece.SentencePieceProcessor("bpe/bpe.model").encode_as_pieces(text)) for text in TEXTS]
    run("data.tokenizer=bpe/bpe.model")
    assert pairs("train/text_shape.bpe") == shapes("train", [f"{count},30" for count in counts])
    Path("tokens.txt").rename("bpe/tokens.txt")
    run("data.tokenizer=bpe/bpe.model")
    assert pairs("valid/text_shape.bpe") == shapes("dev", [f"{count},6" for count in counts[:2]])


def test_segments_keep_their_order_and_shapes_have_the_front_ends_rate_and_the_channels():
    data_folder("train", [encoded(np.stack([speech(0)] * 2, axis=1)), encoded(speech(1), rate=22050)])
    Path("train/segments").write_text("d train9 0.5 1\nc train8 0.2 0.4\nb train9 0 0.25\na train8 0 -1\n")
    run("frontend.channel=0")
    whole = len(librosa.resample(speech(1), orig_sr=22050, target_sr=RATE))
    assert pairs("train/speech_shape") == [("d", "8000,2"), ("c", "3200"), ("b", "4000,2"), ("a", str(whole))]


def test_stored_features_have_frames_and_a_width():
    import kaldiio

    for folder in ("train", "dev"):
        Path(folder, "wav.scp").unlink()
        matrices = {"b": np.ones((7, 3), np.float32), "a": np.ones((2, 3), np.float32), "c": np.ones((4, 3))}
        matrices["c"] *= np.nan if folder == "train" else 1
        kaldiio.save_ark(f"{folder}/feats.ark", matrices, scp=f"{folder}/feats.scp")
    run("frontend=null", "data.on_error=skip")
    assert pairs("train/speech_shape") == [("b", "7,3"), ("a", "2,3")]
    assert pairs("valid/speech_shape") == [("b", "7,3"), ("a", "2,3"), ("c", "4,3")]


def test_what_is_filtered_or_skipped_is_in_no_file_on_any_ranks():
    clips = [speech(0)[:9000], encoded(speech(1))[:-3000], speech(2)[:100], speech(3), speech(4)[:8000]] * 2
    for folder in ("train", "dev"):
        data_folder(folder, clips, ["a b"] * 10)
    given = ["data.on_error=skip", "data.max_duration=1", "output.token_type=word", "output.token_list=tokens.txt"]
    run(*given)
    for split, folder in (("train", "train"), ("valid", "dev")):
        assert pairs(f"{split}/speech_shape") == shapes(folder, [9000, None, None, None, 8000] * 2)
        assert pairs(f"{split}/text_shape") == shapes(folder, [2, None, None, None, 2] * 2)
    alone = visible_files("out/train")
    said = fit(*given, "--recompute", "data.val_filters=false", "data.num_workers=1", ranks=2).ok().said
    assert "valid/ leaves out 4 skipped utterances" in said
    assert all(visible_files("out/train")[name] == alone[name] for name in alone if "shape" in name)
    assert pairs("valid/speech_shape") == shapes("dev", [9000, None, None, len(speech(3)), 8000] * 2)


def test_a_later_run_follows_changes_in_audio_and_text(caplog):
    given = ["output.token_type=word", "output.token_list=tokens.txt"]
    run(*given)
    first, cache = visible_files("out/train"), Path("out/.featstats/train.shapes")
    measured_at = cache.stat().st_mtime_ns
    with caplog.at_level(logging.INFO, "featstats_pl"):
        run(*given)
    assert "Reused saved progress" in caplog.text and cache.stat().st_mtime_ns == measured_at
    assert visible_files("out/train")["speech_shape"] == first["speech_shape"]
    data_folder("dev", [speech(4)[:5000], speech(5)], TEXTS[:2])
    Path("train/text").write_text("train9 a\ntrain8 b\ntrain7 c\ntrain6 d\n")
    run(*given)
    assert pairs("valid/speech_shape") == shapes("dev", [5000, len(speech(5))])
    assert pairs("train/text_shape") == shapes("train", [1] * 4)
    run("frontend.sample_rate=32000")
    assert pairs("valid/speech_shape") == shapes("dev", [10000, 2 * len(speech(5))])
    assert sorted(visible_files("out/train")) == ["feats_stats.npz", "speech_shape"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (["data.val_sources=[]"], "needs data.val_sources"),
        (["stats.max_utterances=2"], "lists every utterance"),
        (["stats.tolerance=0.1"], "lists every utterance"),
        (["output.token_type=char"], "needs output.token_list"),
        (["output.token_list=tokens.txt"], "needs output.token_type"),
        (["output.token_type=bpe", "output.token_list=tokens.txt"], "needs data.tokenizer"),
        (["output.token_type=word", "output.token_list=absent.txt"], "absent.txt"),
        (["output.token_type=word", "output.token_list=tokens.txt", "data.sources=[train,mute]"], "mute9 has no"),
        (["data.sources=[train,twice]"], "train9 is there twice"),
        (["data.val_sources=[spaced]"], "as one word"),
        (["data.val_sources=[shard.tar]"], "is a webdataset source"),
        (["data.val_sources=[broken]"], "broken9"),
        (["data.val_sources=[broken]", "data.on_error=skip"], "No utterance of data.val_sources"),
        (["output.dir=theirs"], "which featstats did not write"),
    ],
)
def test_what_cannot_be_right_is_refused_before_the_training_data_is_read(given, words):
    write("train/train9.flac", b"would be the error, if it were read")
    data_folder("mute", [speech(6)])
    data_folder("broken", [b"no audio"])
    write("twice/wav.scp", b"train9 mute/mute9.flac\n")
    write("spaced/a b.flac", encoded(speech(7)))
    write("theirs/valid/speech_shape", b"dev9 1\n")
    write_tar("shard.tar", {"u": (speech(8), "text")})
    with pytest.raises(FeatstatsError, match=words):
        run(*given)


def test_the_other_commands():
    fit("--part", "0/2").failed(2, "without --part")
    fit("--dry-run", "data.val_sources=[absent]").failed(1, "absent")
    run()
    cli("export", "out", "--formats", "espnet_stage").failed(2, "only `featstats fit` writes it")
    assert "espnet_stage is left out" in cli("merge", "out", "--output", "merged").ok().said
    assert featstats_pl.Result.load("merged").formats == []
    Path("out").rename("renamed")  # its train/ has the name of the source
    cli("check", "renamed").ok()
    Path("renamed").rename("out")
    np.savez("out/train/feats_stats.npz", count=1, sum=np.ones(80), sum_square=np.ones(80))
    Path("out/train/speech_shape").write_text("train9 1\n")
    Path("out/valid/speech_shape").unlink()
    reasons = "feats_stats.npz does not hold", "train/speech_shape does not list", "valid/speech_shape is missing"
    cli("check", "out").failed(1, *reasons)
