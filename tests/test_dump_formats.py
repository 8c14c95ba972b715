"""Dumps that train: their formats, the room that they take, and what is written again."""

import os
from pathlib import Path

import numpy as np
import pytest
import webdataset
from running import cli, fit, stats, visible_files, write_config
from samples import write
from test_sources import json_lines

from featstats_pl import AudioDataModule, FeatstatsError
from featstats_pl.cluster.layout import RankLayout
from featstats_pl.config.load import load_config
from featstats_pl.passes.dump import joining, pieces
from featstats_pl.passes.dump.shards import Dump
from featstats_pl.passes.fit import run_job
from featstats_pl.passes.job import Job

FORMATS = ["npy", "text", "webdataset"]
IDS = ["a.b/c.wav", "../up", "é ü", "x" * 300, "twice", "twice", "mask", "__meta__"]


def codes(number, width=1, frames=40):
    return np.random.default_rng(number).integers(0, 500, (frames + number, width)).astype(np.int32)


def listed(arrays, **more):
    """In rows.jsonl. `arrays` are by number, and `more` are functions of it."""
    os.makedirs("codes", exist_ok=True)
    for number, array in arrays.items():
        if not os.path.exists(f"codes/{number}.npy"):
            np.save(f"codes/{number}.npy", array)
    rows = ({"path": f"codes/{n}.npy", **{name: of(n) for name, of in more.items()}} for n in arrays)
    return write("rows.jsonl", json_lines(rows))


def configure(source, form, shards, **sections):
    data = {"num_workers": 0, "on_error": "skip", "max_bad_share": 0.9}
    write_config(source, **{"frontend": None, **sections}, data=data, dump={"format": form, "shards": shards})


def dump(*overrides, **how):
    run_job(Job(load_config("stats.yaml", overrides), dumping=True, **how), RankLayout())


def samples(folder="out"):
    return list(webdataset.WebDataset(sorted(map(str, Path(folder).glob("*.tar"))), shardshuffle=False).decode())


def read_back(form):
    """By the readers of other tools."""
    if form == "webdataset":
        return [sample["npy"] for sample in samples()]
    if form == "text":
        lines = [line for path in sorted(Path("out").glob("*.km")) for line in path.read_text().splitlines()]
        return [np.array(line.split(), int).reshape(-1, 1) for line in lines]
    frames = np.concatenate([np.load(path) for path in sorted(Path("out").glob("*.npy"))])
    lengths = [int(word) for path in sorted(Path("out").glob("*.len")) for word in path.read_text().split()]
    return np.split(frames, np.cumsum(lengths)[:-1])


def assert_holds(form, arrays):
    for found, array in zip(read_back(form), arrays, strict=True):
        assert found.dtype.kind == array.dtype.kind
        np.testing.assert_array_equal(found, array)


def trained_on(*sources, frontend=None, fields=()):
    data = {"sources": list(sources), "num_workers": 0, "batch_size": 100, "fields": list(fields)}
    (batch,) = AudioDataModule({"data": data, "frontend": frontend, "output": {"dir": "index"}}).train_dataloader()
    labels = [[batch.fields[name][row] for name in fields] for row in range(len(batch.ids))]
    values = [one[:length].tolist() for one, length in zip(batch.features, batch.lengths, strict=True)]
    rows = zip(batch.ids, batch.transcripts, values, labels, strict=True)
    return batch.features.dtype, sorted(rows, key=lambda one: one[:2])


@pytest.mark.parametrize("form", FORMATS)
def test_parts_and_ranks_give_the_same_shards_of_integers_with_their_counts(form):
    arrays = {n: codes(n, 1 if form == "text" else 3) for n in range(21)}
    configure(listed(arrays), form, 3, stats={"tokens": {"column": "all"}})
    write("codes/9.npy", b"damaged")
    fit("output.dir=whole", command="dump", ranks=2 if form == "webdataset" else 1).ok()
    for part in (2, 0, 1):
        dump(part=(part, 3))
    cli("merge", "out", "--output", "out").ok()
    arrays[9] = arrays[9][:0]
    assert_holds(form, [array for array in arrays.values() if len(array) or form != "webdataset"])
    shards = {name: data for name, data in visible_files("whole").items() if name[0].isdigit()}
    assert len(shards) >= 3 and shards.items() <= visible_files().items()
    assert stats("out/codebook0")["tokens"] == stats("whole/codebook0")["tokens"]
    assert Path("out/dict.km.txt").exists() == (form == "text")
    write_config("out", frontend=None, data={"num_workers": 0}, stats={"tokens": {}}, output={"dir": "back"})
    fit().ok()
    assert stats("back")["tokens"] == stats("whole/codebook0")["tokens"]


def test_training_gets_from_the_shards_what_it_gets_from_the_manifest():
    arrays = {n: codes(n, 2)[:40] for n in range(len(IDS))}  # equal shapes, which show no axis
    fields = {"spk_id": str, "extra": lambda n: {"n": [n, 0.5]} if n else None, "n_frames": lambda n: 7}
    rows = listed(arrays, id=IDS.__getitem__, sentence="line\n{}".format, **fields)
    source = {"path": rows, "feature_axis": -1, "columns": {"mask": "none"}}
    configure(source, "webdataset", 2)
    dump()
    assert [sample["json"]["id"] for sample in samples()] == IDS
    assert len({sample["__key__"] for sample in samples()}) == len(IDS)
    names = [*fields, "speaker"]
    assert trained_on("out/*.tar", fields=names) == trained_on(source, fields=names)


def test_the_fields_of_each_kind_of_manifest_are_kept(clips, shards):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    for name, value in {"wav.scp": "speech/u00.flac", "text": "kaldi", "utt2spk": "s", "utt2lang": "de"}.items():
        write(f"kaldi/{name}", f"k {value}\n")
    segment = {"audio_filepath": "speech/u01.flac", "offset": 0.5, "duration": 0.5, "lang": "fr"}
    write("nemo.jsonl", json_lines([segment]))
    file = {"type": "file", "channels": [0], "source": "speech/u02.flac"}
    cut = {"id": "c", "start": 0, "duration": 1, "channel": 0, "type": "MonoCut", "custom": {"lang": "it"}}
    cut |= {"recording": {"id": "r", "sources": [file], "sampling_rate": 16000}, "supervisions": [{"text": "cut"}]}
    write("cuts.jsonl", json_lines([cut]))
    audio = {"bytes": Path("speech/u03.flac").read_bytes(), "path": "p.flac"}
    parquet.write_table(arrow.Table.from_pylist([{"audio": audio, "lang": "es", "noisy": audio}]), "rows.parquet")
    sources = ["kaldi", "nemo.jsonl", "cuts.jsonl", "rows.parquet", "shard-1.tar"]
    write_config(*sources, data={"num_workers": 0}, dump={"format": "webdataset"})
    dump()
    records = [sample["json"] for sample in samples()]
    assert [record.get("lang") for record in records] == ["de", "fr", "it", "es", None]
    assert not {"audio", "bytes", "noisy", "recording", "audio_filepath"} & {name for one in records for name in one}
    assert records[-1]["duration"] == len(shards[7]) / 16000
    ours = trained_on("out", fields=["lang", "speaker"])
    theirs = trained_on(*sources, frontend="caiman", fields=["lang", "speaker"])
    for one, other in zip(ours[1], theirs[1], strict=True):
        assert (one[:2], one[3], len(one[2])) == (other[:2], other[3], len(other[2]))


def test_text_refuses_what_is_not_one_id_for_each_frame(clips):
    configure(listed({n: codes(n, 2) for n in range(3)}), "text", 1)
    with pytest.raises(FeatstatsError, match="2 codebooks"):
        dump()
    dump("stats.tokens.column=1")
    assert_holds("text", [codes(n, 2)[:, 1:] for n in range(3)])
    np.save("codes/1.npy", codes(1, 2) / 2)
    with pytest.raises(FeatstatsError, match="real numbers"):
        dump("data.sources.0={path: codes/1.npy, feature_axis: -1}", "output.dir=other")
    with pytest.raises(FeatstatsError, match="the front end gives values"):
        dump("data.sources=speech", "frontend=kaldi", "output.dir=other")


def test_shards_of_another_format_or_number_are_refused_until_they_are_removed():
    configure(listed({n: codes(n) for n in range(4)}), "webdataset", 2)
    dump()
    for override in ("dump.shards=3", "dump.format=npy", "dump.format=text"):
        with pytest.raises(FeatstatsError, match=r"holds 0_2\.tar, 1_2\.tar"):
            dump(override)
    for path in Path("out").glob("*.tar"):
        path.unlink()
    write("out/of_my_own_0_1.km", "1 2\n")
    dump("dump.format=npy")
    assert_holds("npy", list(map(codes, range(4))))


def rewritten_by(change):
    def times():
        shards = {path: path.stat() for path in Path("out").glob("?_?.*") if path.suffix != ".kept-1"}
        return {path.name[0]: (status.st_mtime_ns, status.st_ctime_ns) for path, status in shards.items()}

    before = times()
    change()
    dump()
    return {int(number) for number, now in times().items() if now != before[number]}


@pytest.mark.parametrize("form", FORMATS)
def test_only_the_shards_that_change_are_written(form):
    arrays, texts = {n: codes(n) for n in range(0, 80, 2)}, {}
    configure(listed(arrays), form, 4)
    dump()
    arrays[50] = codes(1)
    assert rewritten_by(lambda: np.save("codes/50.npy", arrays[50])) == {2}
    texts[22] = "mended"
    assert rewritten_by(lambda: listed(arrays, text=texts.get)) == ({1} if form == "webdataset" else set())
    arrays[80] = codes(80)  # fairseq's boundaries go from 10, 20 and 30 to 10, 20 and 31
    assert rewritten_by(lambda: listed(arrays, text=texts.get)) == ({3} if form == "webdataset" else {2, 3})
    arrays = dict(sorted((arrays | {n: codes(n) for n in (19, 21, 23)}).items()))
    assert rewritten_by(lambda: listed(arrays, text=texts.get)) == ({0, 1} if form == "webdataset" else {0, 1, 2, 3})
    assert_holds(form, arrays.values())


def test_a_shard_that_grows_too_large_is_shared_out_among_its_neighbours_alone():
    configure(listed({n: codes(n) for n in range(16)}), "webdataset", 8)
    dump()
    assert rewritten_by(lambda: listed({n: codes(n) for n in range(30)})) == {5, 6, 7}
    assert_holds("webdataset", list(map(codes, range(30))))
    assert rewritten_by(lambda: None) == set()


class Disk:
    """Looks at the output folder whenever something is made safe on it, and can be full at such a moment."""

    def __init__(self, monkeypatch):
        self.peak, self.full_after, self._sync = 0, np.inf, os.fsync
        monkeypatch.setattr(os, "fsync", self.sync)

    def used(self):
        files = [path.stat() for path in Path("out").rglob("*") if path.is_file()]
        return sum(file.st_size for file in files)

    def sync(self, descriptor):
        self.peak = max(self.peak, self.used())
        self.full_after -= 1
        if self.full_after < 0:
            raise OSError(28, os.strerror(28))


@pytest.mark.parametrize(("form", "shards"), [("npy", 1), ("npy", 8), ("webdataset", 8)])
def test_no_second_copy_is_on_disk_even_if_the_order_changes(form, shards, monkeypatch):
    arrays = {n: codes(n, 10, 1000).astype(np.float32) for n in range(64)}
    configure(listed(arrays), form, shards)
    disk = Disk(monkeypatch)
    dump()
    assert disk.peak < 1.3 * disk.used()
    if shards > 1:
        arrays = {n: arrays[n] for n in np.random.default_rng(0).permutation(64).tolist()[:60]}
        before = disk.used()
        listed({n: arrays[n] for n in arrays})
        dump()
        dump(recompute=True)
        assert disk.peak < 1.3 * before
    assert_holds(form, arrays.values())


@pytest.mark.parametrize("form", FORMATS)
def test_a_dump_that_keeps_failing_while_it_is_joined_computes_nothing_again(form, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 3000)
    monkeypatch.setattr(joining, "_FEWEST_EXTRA_BYTES", 4000)
    arrays = {n: codes(n, frames=500) for n in range(24)}
    configure(listed({n: arrays[n] for n in range(4, 24)}), form, 2)
    dump()
    arrays = {n: arrays[n] for n in (*range(4), *range(23, 3, -1))}
    listed(arrays)
    disk, join, computed = Disk(monkeypatch), Dump.join, []

    def join_on_a_full_disk(*arguments):
        disk.full_after = room
        computed.append(len(started))
        return join(*arguments)

    started, start = [], pieces.PieceWriter.__init__
    monkeypatch.setattr(pieces.PieceWriter, "__init__", lambda *arguments: started.append(start(*arguments)))
    monkeypatch.setattr(Dump, "join", join_on_a_full_disk)
    for room in (2, 7, 15):  # noqa: B007
        with pytest.raises(FeatstatsError, match="No space left"):
            dump()
        assert not list(Path("out").glob("?_2.*"))
        disk.full_after = np.inf
    room = np.inf
    dump()
    assert_holds(form, arrays.values())
    assert len(set(computed)) == 1


@pytest.mark.parametrize("form", FORMATS)
def test_a_dump_that_lacks_a_shard_is_not_read_as_whole(form):
    configure(listed({n: codes(n) for n in range(6)}), form, 3)
    suffix = {"npy": "npy", "text": "km", "webdataset": "tar"}[form]
    for part in (0, 2):
        dump(part=(part, 3))
    dump("output.dir=whole")
    Path(f"whole/1_3.{suffix}").unlink()
    for source in ("out", f"out/*.{suffix}", "whole"):
        with pytest.raises(FeatstatsError, match=rf"lacks 1_3\.{suffix}"):
            trained_on(source)
    assert len(trained_on(f"out/[02]_3.{suffix}")[1]) == 4
    dump(part=(1, 3))
    assert len(trained_on(f"out/*.{suffix}")[1]) == 6


@pytest.mark.parametrize(("form", "source"), [("npy", "out"), ("text", "out"), ("webdataset", "out/*.tar")])
def test_over_ten_shards_are_read_back_in_their_order(form, source):
    arrays = {number: codes(number) for number in range(12)}
    configure({"path": str(listed(arrays)), "feature_axis": -1}, form, 12)
    dump()
    configure(source, "text", 1)
    dump("output.dir=labels")
    lines = Path("labels/0_1.km").read_text().splitlines()
    assert [len(line.split()) for line in lines] == list(map(len, arrays.values()))


def test_shards_without_a_sample_read_back():
    configure(listed({n: codes(n)[: 9 * (n > 1)] for n in range(4)}), "webdataset", 2)
    dump()
    assert [values for _, _, values, _ in trained_on("out")[1]] == [codes(n)[:9].tolist() for n in (2, 3)]


def test_an_edited_shard_is_kept_and_written_again():
    configure(listed({n: codes(n) for n in range(12)}), "text", 3)
    dump()
    assert rewritten_by(lambda: write("out/1_3.km", "1 2 3\n")) == {1}
    assert_holds("text", list(map(codes, range(12))))
    assert Path("out/1_3.km.kept-1").read_text() == "1 2 3\n"
