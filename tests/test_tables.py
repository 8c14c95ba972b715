"""The `table` source: each corpus's own layout, and the same table as people save it."""

import json

import numpy as np
import pytest
from reading import assert_reads, plan_of, read_source
from samples import encoded, write
from test_sources import CLIPS, FEATURES, TALK, json_lines

from featstats_pl.base.errors import FeatstatsError
from featstats_pl.sources.shard import NeededLabels


def clips_in(folder, suffix="wav"):
    return [write(f"{folder}/{n}.{suffix}", encoded(clip, suffix.upper())) for n, clip in enumerate(CLIPS)]


def labels(items):
    return [(item.text, item.group) for item in items]


def test_common_voice_has_its_clips_in_a_folder_and_quotes_that_never_close():
    clips_in("cv/clips", "flac")
    texts = ['"Never closed', "", 'He said "no", twice']
    rows = "".join(f"c{n}\t{n}.flac\t{text}\t2\t\n" for n, text in enumerate(texts))
    path = write("cv/train.tsv", "client_id\tpath\tsentence\tup_votes\tsegment\n" + rows)
    assert labels(assert_reads(path, CLIPS, field="speaker")) == list(zip(texts, ["c0", "c1", "c2"], strict=True))


def test_lj_speech_names_its_clips_without_a_suffix():
    clips_in("LJ/wavs")
    write("LJ/metadata.csv", "".join(f'{n}|"In 1{n}, he|"In ten, he\n' for n in range(3)))
    for path, options in (("LJ/metadata.csv", {}), ("LJ", {"type": "table"})):
        items = assert_reads(path, CLIPS, **options)
        assert [(item.id, item.text) for item in items] == [(str(n), '"In ten, he') for n in range(3)]


@pytest.mark.parametrize(
    "row",
    [
        "{path}|7|a, b",
        "{path}|a, b|7",
        " {path} | 7 | a, b ",
        "{path}|7|a, b|",
        "{path}\t7\ta, b",
        '"{path}"|"7"|"a, b"',
        '{path},7,"a, b"',
    ],
)
@pytest.mark.parametrize("kind", [None, "files"])
def test_a_tts_list_has_its_text_and_speaker_in_either_order(row, kind):
    path = write("train.txt", "\n".join(row.format(path=path) for path in clips_in("wavs")))
    assert labels(assert_reads(path, CLIPS, type=kind, field="speaker")) == [("a, b", "7")] * 3


def test_speechbrain_counts_samples_and_has_a_placeholder_for_its_folder():
    from speechbrain.dataio.dataio import load_data_csv, read_audio

    write("data/talk.wav", encoded(TALK, "WAV"))
    spans = [(4001, 9000), (100, 300), (190000, 190000)]
    rows = "".join(f"u{a}, 1.0, $data_root/talk.wav, {a}, {b}, s\n" for a, b in spans)
    path = write("train.csv", "ID, duration, wav, start, stop, spk_id\n" + rows)
    theirs = load_data_csv(path, {"data_root": "data"}).values()
    expected = [
        read_audio({"file": row["wav"], "start": int(row["start"]), "stop": int(row["stop"])}) for row in theirs
    ]
    assert assert_reads(path, expected, root="data", field="speaker")[0].group == "s"
    with pytest.raises(FeatstatsError, match=r"train.csv:2: .* root .* \$data_root"):
        plan_of(path)
    by_id = {f"u{n}": {"wav": f"{{data_root}}/{n}.wav", "words": "a"} for n in range(3)}
    clips_in("data")
    assert assert_reads(write("train.json", json.dumps(by_id, indent=2)), CLIPS, root="data")[2].id == "u2"


def test_wenet_rounds_its_times_down():
    write("talk.wav", encoded(TALK, "WAV"))
    spans = [(2.01, 4.02), (0.50004, 1.0)]
    records = [{"key": f"u{a}", "wav": "talk.wav", "txt": "é", "start": a, "end": b} for a, b in spans]
    path = write("data.list", json_lines([*records, {"key": "all", "wav": "talk.wav", "txt": ""}]))
    items = assert_reads(path, [*(TALK[int(a * 16000) : int(b * 16000)] for a, b in spans), TALK])
    assert [item.text for item in items] == ["é", "é", ""]


def test_hugging_face_metadata_gives_any_column_as_a_label():
    clips_in("set/data")
    path = write("set/metadata.jsonl", json_lines({"file_name": f"data/{n}.wav", "Age": n} for n in range(3)))
    items = assert_reads(path, CLIPS, wanted=NeededLabels(field="age", fields=("Age", "absent")))
    assert [(item.group, item.fields) for item in items] == [(str(n), {"Age": n}) for n in range(3)]


SAVED_AS = {
    "commas": 'path,offset,duration,speaker,text\ntalk.wav,0.5,1.25,a,"x, ""y"""\ntalk.wav,3,0.5,b,z\n',
    "semicolons": 'Path;Offset;Duration;Spk;Text\r\ntalk.wav;0,5;1,25;a;"x, ""y"""\r\ntalk.wav;3;0,5;b;z\r\n;;;;\r\n',
    "a title": 'Audio,,,,\nsep=,\n,,,,\nFile Name,Start (s),DURATION,Speaker ID,Text\ntalk.wav,0.5,1.25,a,"x, ""y"""\n'
    "talk.wav,3,0.5,b,z",
    "tabs": 'note\tpath\tstart\tend\tspeaker\ttext\n\ttalk.wav\t0,5\t1,75\t a \t"x, ""y"""\n\ttalk.wav\t3\t3,5\tb\tz\n',
    "all quoted": '"wav"\t"start"\t"end"\t"spk"\t"text"\n"talk.wav"\t"0.5"\t"1.75"\t"a"\t"x, ""y"""\n'
    '"talk.wav"\t"3"\t"3.5"\t"b"\t"z"\n',
    "joined": 'wav|begin|end|spk|txt\ntalk.wav|.5|1.75|a|x, "y"\n\ufeffwav|begin|end|spk|txt\ntalk.wav|3|3.5|b |z\n',
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_saved_another_way_gives_the_same(form):
    write("talk.wav", encoded(TALK, "WAV"))
    items = assert_reads(write("a.csv", SAVED_AS[form]), [TALK[8000:28000], TALK[48000:56000]], field="speaker")
    assert labels(items) == [('x, "y"', "a"), ("z", "b")]
    assert [item.duration for item in items] == [1.25, 0.5]


def test_columns_are_chosen_by_name_or_number_or_turned_off():
    write("two.wav", encoded(np.stack(CLIPS[:2], 1), "WAV"))
    path = write("a.csv", "clip,side,channel,from,text,other\ntwo.wav,B,BBC,0.25,no,yes\n")
    items = assert_reads(path, [CLIPS[1][4000:]], columns={"audio": "Clip", "channel": 2, "offset": "from", "text": 6})
    assert items[0].text == "yes"
    assert read_source(path, columns={"audio": 1, "channel": "none"})[0][1].shape == (8000, 2)
    with pytest.raises(FeatstatsError, match=r"no column 'begins'. It has: clip, side"):
        plan_of(path, columns={"audio": "clip", "offset": "begins"})


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("clip,text\na.wav,x\n", r"a.csv:1: .* columns: \{audio: NAME\} to one of: clip, text"),
        ('path,text\na.wav,"x\nb.wav,y\n', "a.csv:2: a quote is not closed"),
        ("path,text,duration\na.wav,x, y,1.0\n", "a.csv:2: the row has 4 cells"),
        ("path,start,end\na.wav,1,2\nb.wav,1", "a.csv:3: the row has 2 cells"),
        ('path,offset\na.wav,"1,234"\n', "a.csv:2: .* decimals or thousands"),
        ("path,start,end\na.wav,2,1\n", "a.csv:2: the segment ends"),
        ("path,start_ms,end_ms\na.wav,2000,3000\n", "start_ms is not in seconds"),
        ("path,text,path\na.wav,x,b.wav\n", "two columns named 'path'"),
        ("path,text\n,x\n", "a.csv:2: the audio's path .* is missing"),
        ("path\na.npy\n", "holds stored features"),
        ("path\ntouch ran |\n", "a.csv:2 is a shell command"),
    ],
)
def test_what_is_unclear_is_named(content, words):
    with pytest.raises(FeatstatsError, match=words):
        plan_of(write("a.csv", content))


def test_a_table_names_stored_features_if_there_is_no_front_end():
    for number, values in enumerate(FEATURES):
        np.save(f"{number}.npy", values.T)
    assert_reads(write("a.csv", "id,feats\na,0.npy\nb,1.npy\nc,2.npy\n"), FEATURES, stored=True, feature_axis=0)
    with pytest.raises(FeatstatsError, match="--preset"):
        plan_of(write("a.csv", "id,path\na,0.wav\n"), stored=True)


@pytest.mark.parametrize("header", ["path,Start time (s),End time (s)", "path,StartTime,EndTime", "id,path,start,stop"])
def test_a_segment_in_seconds_is_read_however_its_columns_are_spelled(header):
    write("talk.wav", encoded(TALK, "WAV"))
    assert_reads(write("a.csv", f"{header}\n{'u,' * header.startswith('id')}talk.wav,0.25,0.5\n"), [TALK[4000:8000]])


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "path,segment_start,segment_end\ntalk.wav,0.25,0.5\n", "segment_start"),
        ("a.csv", "path,start,length\ntalk.wav,0.25,0.5\n", "length"),
        ("a.csv", "path,start,end_ms\ntalk.wav,0.25,500\n", "end_ms is not in seconds"),
        ("a.csv", "filename,onset,offset\ntalk.wav,0.25,0.5\n", "onset"),
        ("a.txt", "talk.wav|0.25|0.5|hi\n", "columns 2 and 3"),
        ("a.jsonl", '{"key": "u", "wav": "talk.wav", "segments": [[0, 0.5]]}\n', "segments"),
    ],
)
def test_what_may_be_a_segment_is_refused_until_columns_settles_it(name, text, cause):
    write("talk.wav", encoded(TALK, "WAV"))
    with pytest.raises(FeatstatsError, match=cause):
        read_source(write(name, text))
    assert_reads(name, [TALK], columns={"offset": "none"})


def test_speechbrains_json_may_hold_the_segment_with_the_file():
    write("talk.wav", encoded(TALK, "WAV"))
    rows = {"u": {"wav": {"file": "talk.wav", "start": 10, "stop": 8000}, "words": "hi"}}
    assert_reads(write("a.json", json.dumps(rows)), [TALK[10:8000]])


def test_a_label_after_the_sentence_is_not_the_transcript():
    assert assert_reads(write("a.txt", f"{clips_in('w')[0]}|Hello there|EN\n"), CLIPS[:1])[0].text == "Hello there"


def test_a_line_that_nemo_would_skip_is_skipped_in_a_table_too():
    rows = [{"audio_filepath": str(path), "t": "hi", "_skipme": n == 1} for n, path in enumerate(clips_in("w"))]
    assert_reads(write("a.jsonl", "\n".join(map(json.dumps, rows))), CLIPS[::2], columns={"text": "t"})
