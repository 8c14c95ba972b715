"""Any container, any column role, audio or arrays."""

import csv
import gzip
import io
import json
import os
import time
import unicodedata
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import kaldiio
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from reading import assert_reads, plan_of, read_source
from running import fit, stats, write_config
from samples import assert_caiman, caiman_features, encoded, tar_bytes, write
from test_sources import CLIPS, FEATURES, SEGMENTS, SPANS, TALK, json_lines
from test_stored_arrays import SAVERS

from featstats_pl import AudioDataModule
from featstats_pl.base.errors import BadItem, ConfigError, FeatstatsError
from featstats_pl.data.reader import Reader
from featstats_pl.data.task import Task
from featstats_pl.migrations.trust import is_unchanged

TOKENS = [np.random.default_rng(n).integers(0, 500, (20 + n, 1)) for n in range(3)]


def delimited(name, rows, delimiter=","):
    writer = csv.DictWriter(file := io.StringIO(), list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return write(name, file.getvalue())


def parquet(rows, name="a.parquet"):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name, row_group_size=2)
    return name


def tar(rows):
    members = []
    for number, row in enumerate(rows):
        members.append((f"u{number}{Path(row['path']).suffix}", Path(row["path"]).read_bytes()))
        members.append((f"u{number}.json", json.dumps(row).encode()))
    return write("a.tar", tar_bytes(members))


def renamed(rows, name, cell=lambda path: path):
    return [{name: cell(row["path"])} | {key: row[key] for key in row if key != "path"} for row in rows]


# Each saves rows whose `path` names a file.
CONTAINERS = {
    "csv": lambda rows: delimited("a.csv", rows),
    "tsv": lambda rows: delimited("a.tsv", rows, "\t"),
    "json lines": lambda rows: write("a.jsonl", json_lines(rows)),
    "nemo's names": lambda rows: write("a.json", json_lines(renamed(rows, "audio_filepath"))),
    "json array": lambda rows: write("a.json", json.dumps(rows)),
    "json under a key": lambda rows: write("a.json", json.dumps({"version": "1.0", "tags": [{}], "data": rows})),
    "json in the audio's cell": lambda rows: write("a.json", json_lines({"audio": row} for row in rows)),
    "no suffix": lambda rows: delimited("manifest", rows),
    "parquet of paths": parquet,
    "parquet of bytes": lambda rows: parquet(renamed(rows, "data", lambda path: Path(path).read_bytes())),
    "parquet named tar": lambda rows: parquet(rows, "a.tar"),
    "tar": tar,
}
everywhere = pytest.mark.parametrize("save", CONTAINERS.values(), ids=CONTAINERS)


def talk_rows(start="start_time", end="end_time"):
    write("talk.flac", encoded(TALK))
    return [{"path": "talk.flac", start: first, end: last} for first, last in SPANS]


@everywhere
def test_times_choose_a_segment(save):
    assert_reads(save(talk_rows()), SEGMENTS)
    assert_reads(save(talk_rows()), [TALK] * 4, columns={"offset": "none"})
    assert_reads(save(talk_rows("from", "to")), SEGMENTS, columns={"offset": "from", "end": "to"})
    with pytest.raises(ConfigError, match="no column 'form'"):
        read_source(save(talk_rows("from", "to")), columns={"offset": "form", "end": "to"})
    with pytest.raises(FeatstatsError, match="start_ms is not in seconds"):
        read_source(save(talk_rows("start_ms", "end_ms")))


@everywhere
def test_times_may_say_where_a_cut_clip_came_from(save):
    paths = [write(f"{n}.flac", encoded(clip)) for n, clip in enumerate(CLIPS)]
    rows = [
        {"path": path, "begin_time": at, "end_time": at + 0.5} for path, at in zip(paths, (0, 0.2, 90), strict=True)
    ]
    assert_reads(save(rows), CLIPS)
    with pytest.raises(BadItem, match="offset: none"):
        read_source(save([{"path": paths[0], "begin_time": 90, "end_time": 95}]))


@everywhere
def test_a_short_duration_is_a_span_or_is_refused(save):
    path = save([{"path": write("talk.flac", encoded(TALK)), "duration": 2.0}])
    with pytest.raises(ConfigError, match="duration: none"):
        read_source(path, columns={"speaker": "none"})
    assert_reads(path, [TALK[:32000]], columns={"end": "duration"})
    assert_reads(path, [TALK], columns={"duration": "none"})


@everywhere
def test_channels_texts_and_speakers(save):
    write("call.wav", encoded(np.stack(CLIPS[:2], 1), "WAV"))
    names = [unicodedata.normalize(form, "José") for form in ("NFC", "NFD")]
    rows = [{"path": "call.wav", "channel": n, "said": 'a "b"\n\tc', "who": names[n]} for n in range(2)]
    items = assert_reads(save(rows), CLIPS[:2], columns={"text": "said", "speaker": "who"}, field="speaker")
    assert [(item.text, item.group) for item in items] == [('a "b"\n\tc', names[0])] * 2


def padded_rows(name, cell):
    rows = []
    for number, values in enumerate(FEATURES):
        np.save(f"{number}.npy", np.pad(values, ((0, 40 - len(values)), (0, 0))).T[None])
        rows.append({"path": f"{number}.npy", name: cell(len(values))})
    return rows


def ones_first(count):
    return [1] * count + [0] * (40 - count)


@everywhere
def test_padding_is_left_out(save):
    options = {"stored": True, "feature_axis": 1}
    path = save(padded_rows("padding_mask", ones_first))
    assert_reads(path, FEATURES, **options)
    assert len(read_source(path, columns={"mask": "none"}, **options)[0][1]) == 40
    with pytest.raises(ConfigError, match="feature_axis"):
        read_source(path, stored=True)
    for name, role, cell in (
        ("padding_mask", "padding", lambda count: [1 - one for one in ones_first(count)]),
        ("length", "frames", int),
    ):
        path = save(padded_rows(name, cell))
        with pytest.raises(ConfigError, match=f"{name} .* {role}: NAME"):
            read_source(path, **options)
        assert_reads(path, FEATURES, columns={role: name}, **options)


@pytest.mark.parametrize("kind", SAVERS)
def test_a_mask_in_the_arrays_own_file(kind):
    os.mkdir("z")
    for row in padded_rows("mask", ones_first):
        arrays = {"z": np.ascontiguousarray(np.load(row["path"])), "mask": np.array([row["mask"]], bool)}
        SAVERS[kind](f"z/{row['path'][0]}.{kind}", arrays)
    assert_reads("z", FEATURES, stored=True, feature_axis=1)


def content(path, **options):
    """(what the cache is asked by, the digest)."""
    time.sleep(0.03)
    plan, wanted = plan_of(path, **options)
    reader = Reader(None, {}, False, wanted)
    task = Task(plan.shards[0])
    return reader.stamp(task), reader.digest(task, None)


def test_a_mask_in_the_json_beside_an_array_is_part_of_the_input():
    for row in padded_rows("padding_mask", ones_first):
        write(row["path"].replace("npy", "json"), json.dumps(row))
    for path in (".", "*.npy", write("list.txt", "0.npy\n1.npy\n2.npy")):
        assert_reads(path, FEATURES, stored=True, feature_axis=1)
    before = content(".", stored=True, feature_axis=1)
    write("0.json", json.dumps({"padding_mask": ones_first(9)}))
    assert not set(before) & set(content(".", stored=True, feature_axis=1))
    write("0.json", json.dumps({"padding_mask": [1] * 7}))
    with pytest.raises(ConfigError, match=r"0\.npy: padding_mask has shape \[7\]"):
        read_source(".", stored=True, feature_axis=1)


def ark(values, **options):
    arrays = [one[:, 0].astype("i4") if one.dtype.kind == "i" else one for one in values]
    kaldiio.save_ark("a.ark", {f"u{n}": one for n, one in enumerate(arrays)}, **options)
    return "a.ark"


def lists(values):
    return [{"codes": (one[:, 0] if one.shape[1] == 1 else one).tolist(), "text": "a"} for one in values]


def pickled(values):
    os.makedirs("z", exist_ok=True)
    for number, row in enumerate(lists(values)):
        torch.save(row["codes"], f"z/{number}.pt")
    return "z"


def npy_files(values):
    for number, one in enumerate(values):
        np.save(f"{number}.npy", one)
    return [{"path": f"{number}.npy"} for number in range(len(values))]


HOLDING_ARRAYS = {
    "csv": lambda values: delimited("a.csv", lists(values)),
    "json lines": lambda values: write("a.jsonl", json_lines(lists(values))),
    "parquet": lambda values: parquet(lists(values)),
    "tar": lambda values: tar(npy_files(values)),
    "ark": ark,
    "scp": lambda values: ark(values, scp="feats.scp") and "feats.scp",
    "pt": pickled,
}


@pytest.mark.parametrize("values", [FEATURES, TOKENS], ids=["features", "tokens"])
@pytest.mark.parametrize("save", HOLDING_ARRAYS.values(), ids=HOLDING_ARRAYS)
def test_a_container_may_hold_arrays_and_other_values_show(save, values):
    assert_reads(save(values), values, stored=True)
    before = content(save(values), stored=True)
    assert not set(before) & set(content(save([one[::-1].copy() for one in values]), stored=True))


@pytest.mark.parametrize("options", [{"text": True}, *({"compression_method": method} for method in (2, 3, 5))])
def test_an_ark_of_any_coding_is_walked_to_its_end(options):
    found = read_source(ark(FEATURES, **options), stored=True)
    for (item, ours), (key, theirs) in zip(found, kaldiio.load_ark("a.ark"), strict=True):
        assert item.id == key
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
    os.truncate("a.ark", os.path.getsize("a.ark") - 9)
    with pytest.raises(FeatstatsError, match="truncated"):
        plan_of("a.ark", stored=True)


@pytest.mark.parametrize("options", [{}, {"text": True}])
def test_an_ark_of_tokens(options):
    assert_reads(ark(TOKENS, **options), TOKENS, stored=True)


def test_a_row_that_lists_other_files_is_still_the_row():
    talk_rows()
    for cell in ("talk.flac", {"path": "talk.flac"}):
        row = {"references": [{"path": "other.wav"}], "audio": cell, "segment": {"start": 5, "end": 7.5}}
        assert_reads(write("a.json", json_lines([row] * 2)), SEGMENTS[:1] * 2)


def test_a_suffix_may_mislead_or_be_absent():
    os.rename(ark(FEATURES), "feats")
    assert_reads("feats", FEATURES, stored=True)
    assert_reads(write("shard", gzip.compress(Path(tar(talk_rows())).read_bytes())), SEGMENTS)
    assert_reads(delimited("a.json", talk_rows()), SEGMENTS)
    assert_reads(write("a.tsv", json_lines(talk_rows())), SEGMENTS)


def test_an_ark_of_audio():
    kaldiio.save_ark("a.ark", {f"u{n}": (16000, (clip * 32768).astype("i2")) for n, clip in enumerate(CLIPS)})
    assert_reads("a.ark", CLIPS)


@pytest.mark.parametrize(("name", "line"), [("a.km", "{1}"), ("text", "u{0} {1}"), ("a.txt", "{0}|{1}")])
def test_lines_of_token_ids(name, line):
    lines = [line.format(n, " ".join(map(str, one[:, 0]))) for n, one in enumerate(TOKENS)]
    assert_reads(write(name, "\n".join(lines)), TOKENS, stored=True)


def test_arrays_beside_audio_are_counted_only_if_named():
    rows = [{"data": encoded(clip), **row} for clip, row in zip(CLIPS, lists(TOKENS), strict=True)]
    members = [(f"u{n}.flac", encoded(clip)) for n, clip in enumerate(CLIPS)]
    members += [(f"u{n}.npy", Path(row["path"]).read_bytes()) for n, row in enumerate(npy_files(TOKENS))]
    for path, column in ((parquet(rows), "codes"), (write("a.tar", tar_bytes(members)), "npy")):
        assert_reads(path, CLIPS)
        assert_reads(path, TOKENS, stored=True, column=column)
        with pytest.raises(ConfigError, match="column"):
            plan_of(path, stored=True)


def test_segments_nested_in_recordings_and_their_subsets():
    segments = [
        {"begin_time": row["start_time"], "end_time": row["end_time"], "subsets": ["{XL}"]} for row in talk_rows()
    ]
    recordings = [{"path": "talk.flac", "duration": 12, "segments": some} for some in (segments[:3], [], segments[3:])]
    assert_reads(write("a.json", json.dumps({"audios": recordings}, indent=1)), SEGMENTS)
    assert_reads(parquet(recordings), SEGMENTS, type="table")
    with pytest.raises(ConfigError, match="type: table"):
        read_source("a.parquet")
    segments[3]["subsets"] = ["{TEST}"]
    with pytest.raises(ConfigError, match=r"TEST\. Set the source's subsets"):
        plan_of(write("a.json", json.dumps({"audios": recordings})))
    assert_reads("a.json", SEGMENTS[:3], subsets=["XL"])
    with pytest.raises(FeatstatsError, match="segments may choose part"):
        plan_of(write("a.json", json_lines([{"path": "talk.flac", "segments": [{"at": 1}, {"at": 2}]}])))


def test_several_lists_under_keys_need_a_choice():
    write("a.json", json.dumps({"train": talk_rows()[:3], "test": talk_rows()[3:]}))
    with pytest.raises(ConfigError, match="subsets to some of: train, test"):
        plan_of("a.json")
    assert_reads("a.json", SEGMENTS[3:], subsets=["test"])
    with pytest.raises(FeatstatsError, match="not valid JSON"):
        plan_of(write("a.json", json.dumps({"data": talk_rows()})[:-9]))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", '7\t{0}\t"So," we said\tso we said\ts o | w e |\t8000\n'),
        ("a.lst", "u7 {0} 500.0 so we said\n"),
    ],
)
def test_lists_without_a_header(name, text):
    paths = [write(f"{n}.flac", encoded(clip)) for n, clip in enumerate(CLIPS)]
    assert assert_reads(write(name, "".join(map(text.format, paths))), CLIPS)[2].text == "so we said"


def test_odd_names_and_a_long_cell():
    write(" a.wav", encoded(CLIPS[0], "WAV")), write("a.wav", encoded(CLIPS[1], "WAV"))
    write("c.aiff", encoded(CLIPS[2], "AIFF", subtype="FLOAT"))
    assert_reads(write("a.csv", f"path,text\n a.wav,{'x' * 200_000}\na.wav,y\nc,z\n"), CLIPS)
    assert_reads(write("a.txt", " a.wav\na.wav\n"), CLIPS[:2])
    assert_reads(write("clip", encoded(CLIPS[0])), CLIPS[:1])


@pytest.mark.parametrize("name", ["a.json", "a.txt", "a.csv", "a.tsv", "wav.scp"])
def test_an_empty_manifest_is_named(name):
    with pytest.raises(FeatstatsError, match=f"{name} .*no utterances"):
        plan_of(write(name, "\n"))


@pytest.mark.parametrize("copy", ["d/flac/a.flac.wav", "d/flac/a.WAV", "d/wav/a.wav"])
def test_a_converted_copy_counts_once(copy):
    write("d/flac/a.flac", encoded(CLIPS[0])), write("d/flac/notes.md", "")
    write(copy, encoded(CLIPS[0], "WAV"))
    for path in ("d", "d/*/*"):
        assert_reads(path, CLIPS[:1])
        assert plan_of(path)[0].passed_over == {"that are copies in another format": 1, ".md": 1}
    write(copy, encoded(TALK, "WAV"))
    assert len(read_source("d")) == 2
    write(copy, encoded(CLIPS[0][::2], "WAV", rate=8000))
    with pytest.raises(ConfigError, match="may be a converted copy"):
        plan_of("d")


def test_a_flac_that_changes_its_format_says_so():
    first, second = encoded(TALK[:8192]), encoded(TALK[:8192], rate=8000)
    with pytest.raises(BadItem, match=r"change after 0\.51 s"):
        read_source(write("a.flac", first[:22] + b"\0\1\0\0" + first[26:] + second[second.index(b"\xff\xf8") :]))


def test_wenets_script_of_segments_beside_the_file_it_was_made_from():
    talk_rows()
    write("segments", "".join(f"s{n} talk {a} {b}\n" for n, (a, b) in enumerate(SPANS)))
    assert_reads(
        write("wav.segment.scp", "".join(f"s{n} talk.flac,{a},{b}\n" for n, (a, b) in enumerate(SPANS))), SEGMENTS
    )


def test_lhotses_cuts_over_an_ark():
    ark(FEATURES[:1], scp="feats.scp")
    for store in ("feats.scp", "a.ark:3"):
        stored = {"storage_type": "kaldiio", "storage_path": store, "storage_key": "u0", "start": 0}
        features = {"frame_shift": 0.01, "sampling_rate": 16000, **stored}
        cut = {
            "id": "a",
            "start": 0.05,
            "duration": 0.1,
            "features": features,
            "supervisions": [{"custom": {"t": "x"}}],
        }
        items = assert_reads(
            write("c.jsonl", json_lines([cut])), [FEATURES[0][5:15]], stored=True, columns={"text": "t"}
        )
        assert items[0].text == "x"


def test_a_manifest_at_a_url_has_its_files_beside_it():
    names = [CONTAINERS[name](talk_rows()) for name in ("csv", "json under a key", "json lines", "parquet of paths")]
    os.mkdir("served")
    for name in (*names, "talk.flac", write("a.txt", "talk.flac")):
        os.rename(name, f"served/{name}")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory="served")) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            for name in names[:3]:
                assert_reads(f"{url}/{name}?token=secret", SEGMENTS)
            assert_reads(f"{url}/a.txt", [TALK])
            with pytest.raises(FeatstatsError, match=r"b\.csv") as failure:
                plan_of(f"{url}/b.csv?token=secret")
            assert "secret" not in str(failure.value)
        finally:
            server.shutdown()


def test_what_an_earlier_release_made_of_masks_and_times_is_not_trusted():
    def is_trusted(path, **options):
        return is_unchanged(plan_of(path, **options)[0].shards[0], [time.time_ns() + 10**10] * 2)

    padded_rows("mask", ones_first)
    assert is_trusted("0.npy", stored=True, feature_axis=1)
    write("0.json", json.dumps({"mask": ones_first(30)}))
    assert is_trusted("0.npy", stored=True, feature_axis=1) is False
    assert is_trusted(tar(talk_rows())) is False
    assert is_trusted(tar([{"path": "talk.flac"}]))


def trained_lengths():
    loader = AudioDataModule("stats.yaml").train_dataloader()
    return sorted(int(length) for batch in loader for length in batch[1])


def test_dump_and_training_get_the_same_segments():
    write_config(parquet(talk_rows()), tar(talk_rows()), data={"num_workers": 0})
    lengths = [len(caiman_features(segment)) for segment in SEGMENTS * 2]
    fit(command="dump").ok()
    assert_caiman(stats(), SEGMENTS * 2)
    assert Path("out/0_1.len").read_text().split() == list(map(str, lengths))
    assert trained_lengths() == sorted(lengths)


def test_dump_and_training_leave_out_the_same_padding():
    paths = [CONTAINERS[name](padded_rows("mask", ones_first)) for name in ("parquet of bytes", "tar", "csv")]
    write_config(*({"path": path, "feature_axis": 1} for path in paths), frontend=None, data={"num_workers": 0})
    fit(command="dump").ok()
    np.testing.assert_array_equal(np.load("out/0_1.npy"), np.concatenate(FEATURES * 3))
    assert trained_lengths() == sorted([30, 31, 32] * 3)
