"""Open augmentation, a source's own settings, targets, and the mark on a repeated utterance."""

import json
import random
from pathlib import Path

import lightning
import numpy as np
import pytest
import scipy.signal
import torch
from running import Running, cli, fit, rank_environments, stats, together
from samples import RATE, encoded, speech, write, write_tar
from training_runs import QUIET, configure, data_module, marks, names, short_clips, write_archives, write_manifest

from featstats_pl import FeatstatsError


def served(*overrides):
    """Each utterance's samples, by its transcript."""
    return {
        text: samples[:length].numpy()
        for batch in data_module("data.waveforms=true", *overrides).train_dataloader()
        for samples, length, text in zip(batch.features, batch.lengths, batch.transcripts, strict=True)
    }


class RandomGain:
    def __call__(self, waveform):
        return waveform * torch.rand(()) * np.random.rand() * random.random()


def test_a_transforms_draws_follow_the_utterance_and_leave_the_users_generators_alone():
    augment = {"transforms": [{"class_path": "test_training_labels.RandomGain", "p": 0.5}], "crop": {"seconds": 0.2}}
    configure(write_manifest("a", 24), batch_size=3, augment=augment)
    state = torch.get_rng_state()
    batches = list(map(marks, data_module().train_dataloader()))
    assert torch.equal(state, torch.get_rng_state())
    assert batches == list(map(marks, data_module("data.num_workers=2").train_dataloader()))
    plain, changed = served("data.augment.crop=null", "data.augment.transforms=[]"), served("data.augment.crop=null")
    gains = {round(float(abs(changed[name]).max() / abs(plain[name]).max()), 6) for name in plain}
    assert 1 in gains and 6 < len(gains) < 20
    assert "Switched off: crop, transforms" in fit().ok().said


@pytest.mark.parametrize(
    ("class_path", "words"),
    [("torch.nn.Softmax2d", "raised ValueError on"), ("torchaudio.transforms.Spectrogram", r"floats \[1, samples\]")],
)
def test_a_transform_that_does_not_fit_is_named(class_path, words):
    configure(write_manifest("a", 2), augment={"transforms": [{"class_path": class_path}]})
    with pytest.raises(FeatstatsError, match=words):
        served()


def test_crops_are_stretches_of_the_utterance_and_fill_batches_by_their_own_length():
    configure(write_manifest("a", 20), batch_duration=0.5, augment={"crop": {"seconds": 0.1}})
    assert len(data_module().train_dataloader()) == 4
    whole = served("data.augment.crop=null")
    starts = {whole[name].tobytes().index(crop.tobytes()) for name, crop in served().items() if len(crop) == 1600}
    assert len(starts) > 17


def test_speed_takes_the_given_rates_only():
    configure(write_manifest("a", 20), augment={"speed": {"rates": [0.5, 1.25]}})
    clips = short_clips("a", 20)
    assert {round(len(clips[name]) / len(samples), 2) for name, samples in served().items()} == {0.5, 1.25}


def test_reverb_is_a_convolution_with_a_room_from_any_source():
    room = np.zeros(800, np.float32)
    room[[30, 100, 700]] = 0.125, 0.5, -0.25
    write_tar("rooms.tar", {"room": (room, "")})
    configure(write_manifest("a", 3), augment={"reverb": {"path": "rooms.tar", "p": 1}})
    dry = served("data.augment.reverb=null")
    for name, wet in served().items():
        expected = scipy.signal.convolve(dry[name].astype(float), room)[100:][: len(wet)]
        np.testing.assert_allclose(wet, expected * np.linalg.norm(dry[name]) / np.linalg.norm(expected), atol=2e-4)


def test_a_source_has_its_own_augmentation_and_filters():
    halve = {"transforms": [{"class_path": "torchaudio.transforms.Vol", "init_args": {"gain": 0.5}}]}
    own = {"path": write_archives("b", 2, 8), "augment": {}, "max_duration": 0.4}
    lifted = {"path": write_manifest("c", 4), "max_duration": float("inf"), "augment": {"speed": {"rates": 2}}}
    configure(write_manifest("a", 12), own, lifted, augment=halve, max_duration=0.3, fields=["source"])
    limits, clips = {"a": 0.3, "b": 0.4, "c": 1}, short_clips("a", 12) | short_clips("b", 16) | short_clips("c", 4)
    kept = {name for name, clip in clips.items() if len(clip) <= limits[name[0]] * RATE}
    found = served()
    assert set(found) == kept
    for name, samples in found.items():
        if name[0] == "c":
            assert len(samples) == pytest.approx(len(clips[name]) / 2, abs=1)
        else:
            np.testing.assert_allclose(samples, clips[name] * {"a": 0.5, "b": 1}[name[0]], atol=1e-4)
    (batch,) = data_module().train_dataloader()
    assert [source[0] for source in batch.fields["source"]] == [name[0] for name in batch.transcripts]

    fit().ok()
    assert stats()["utterances"] == len(kept)
    cli("check", "out").ok()
    cli("check", "out", "data.sources.1.max_duration=1").failed(1, "changed")
    fit("data.sources.1.max_duration=1").ok()
    assert stats()["utterances"] == len(kept | set(short_clips("b", 16)))


def letters(text):
    return [ord(letter) for letter in text]


TEXTS = ["a cat", "", "the cat sat on the hat"]


def sentencepiece_model():
    sentencepiece = pytest.importorskip("sentencepiece")
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXTS * 9), model_prefix="bpe", vocab_size=14)
    return "bpe.model", sentencepiece.SentencePieceProcessor(model_file="bpe.model").encode


def hugging_face_folder():
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = {word: number for number, word in enumerate(["[CLS]", "a", "cat", "the", "sat", "on", "hat"])}
    tokenizer = Tokenizer(models.WordLevel(words, "[CLS]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", special_tokens=[("[CLS]", 0)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("words")
    return "words", lambda text: [words[word] for word in text.split()]


@pytest.mark.parametrize(
    "make",
    [
        lambda: ("test_training_labels.letters", letters),
        sentencepiece_model,
        hugging_face_folder,
        lambda: ("words/tokenizer.json", hugging_face_folder()[1]),
    ],
)
def test_targets_reach_the_training_step(make):
    class Model(lightning.LightningModule):
        def validation_step(self, batch, number):
            seen.append(batch)

    tokenizer, oracle = make()
    rows = [{"audio_filepath": write(f"{n}.flac", encoded(speech(n))), "text": text} for n, text in enumerate(TEXTS)]
    manifest, seen = write("m.jsonl", "\n".join(map(json.dumps, rows))), []
    configure(manifest, val_sources=[manifest], tokenizer=tokenizer, num_workers=1)
    lightning.Trainer(precision="bf16-true", **QUIET).validate(Model(), data_module())
    (batch,) = seen
    expected = [torch.tensor(oracle(text), dtype=torch.int64) for text in batch.transcripts]
    assert torch.equal(batch.targets, torch.nn.utils.rnn.pad_sequence(expected, batch_first=True))
    assert batch.target_lengths.tolist() == [len(row) for row in expected] and not batch.repeated.any()


@pytest.mark.parametrize(
    ("tokenizer", "words"), [("absent.model", "absent.model|sentencepiece"), ("builtins.list", None)]
)
def test_a_tokenizer_that_does_not_work_is_named(tokenizer, words):
    configure(write_manifest("a", 2), tokenizer=tokenizer)
    with pytest.raises(FeatstatsError, match=words or r"data\.tokenizer"):
        served()


def score_on_a_rank():
    torch.distributed.init_process_group("gloo")
    data = data_module()
    data.setup("test")
    found = [[names([batch])[0], bool(batch.repeated)] for batch in data.test_dataloader()]
    Path(f"rank-{torch.distributed.get_rank()}").write_text(json.dumps(found))
    torch.distributed.barrier()


def test_an_utterance_that_only_fills_a_step_is_marked():
    configure(manifest := write_manifest("a", 5), test_sources=[manifest], batch_size=1)
    together([Running(score_on_a_rank, [], env) for env in rank_environments(2)]).ok()
    found = [one for rank in range(2) for one in json.loads(Path(f"rank-{rank}").read_text())]
    assert len(found) == 6 and sorted(name for name, repeated in found if not repeated) == sorted(short_clips("a", 5))
