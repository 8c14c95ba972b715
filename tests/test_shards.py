"""Archives, clean and as people really have them."""

import bz2
import gzip
import io
import lzma
import os
import tarfile
import zipfile

import numpy as np
import pytest
from reading import assert_reads, plan_of, read_source, samples_of
from samples import encoded, speech, tar_bytes, write

from featstats_pl.base.errors import BadItem, ConfigError
from featstats_pl.sources.archives import webdataset
from featstats_pl.sources.shard import NeededLabels

CLIPS = [speech(number)[:4000] for number in range(3)]
A, B, C = map(encoded, CLIPS)
PLAIN = [("a.flac", A), ("a.txt", b"one\n"), ("b.flac", B), ("b.txt", b"two"), ("c.flac", C), ("c.txt", b"three")]
LONG = "deep/" * 25


def zip_bytes(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members:
            archive.writestr(name, content)
    return file.getvalue()


PACKINGS = {
    "tar": tar_bytes,
    "gnu tar": lambda members: tar_bytes(members, tarfile.GNU_FORMAT),
    "ustar": lambda members: tar_bytes(members, tarfile.USTAR_FORMAT),
    "gzip": lambda members: gzip.compress(tar_bytes(members)),
    "gzip in members": lambda members: b"".join(
        map(gzip.compress, (tar_bytes(members)[:999], tar_bytes(members)[999:]))
    ),
    "joined tars": lambda members: tar_bytes(members[:3]) + tar_bytes(members[3:]),
    "bzip2": lambda members: bz2.compress(tar_bytes(members)),
    "xz": lambda members: lzma.compress(tar_bytes(members)),
    "zip": zip_bytes,
}
LAYOUTS = {
    "plain": PLAIN,
    "unsorted": [PLAIN[n] for n in (3, 0, 2, 5, 4, 1)],
    "long names": [(LONG + name, content) for name, content in PLAIN],
    "dotted keys": [(f"./x.{name[0]}.é{name[1:].upper()}", content) for name, content in PLAIN],
    "two-part suffixes": [(name.replace(".flac", ".audio.flac"), content) for name, content in PLAIN],
    "two-part transcripts": [(name.replace(".txt", ".normalized.txt"), content) for name, content in PLAIN],
    "two-part everything": [(name.replace(".txt", ".en.txt").replace(".flac", ".mic.flac"), c) for name, c in PLAIN],
    "dotted keys, two-part transcripts": [("x.1" + name.replace(".txt", ".en.txt"), c) for name, c in PLAIN],
    "keys that extend others": [(name.replace("b.", "a.2.").replace("c.", "a.2.3."), c) for name, c in PLAIN],
    "one key throughout": [("0" + name[1:], content) for name, content in PLAIN],
    "a text beside a json": [("a.json", b'{"text": "no"}'), *PLAIN, ("c.json", b"{broken"), ("c.old.txt", b"\xe9")],
    "companions": [("._a.flac", b"fork"), ("__MACOSX/b.flac", b"fork"), *PLAIN, ("README", b"")],
    "json": [(n.replace("txt", "json"), b'{"text": "%s"}' % c.strip() if "txt" in n else c) for n, c in PLAIN],
    "windows text": [(n, (c.decode().strip() + "\r\n").encode("utf-16") if "txt" in n else c) for n, c in PLAIN],
}


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("packing", PACKINGS)
def test_each_clip_gets_its_own_transcript(packing, layout):
    items = assert_reads(write("a.tar", PACKINGS[packing](LAYOUTS[layout])), CLIPS)
    assert [item.text for item in items] == ["one", "two", "three"]
    shard = shard_of("a.tar")
    for position, text in enumerate(["one", "two", "three"]):
        for item in shard.items(NeededLabels(text=True), [position]):
            assert (item.position, item.id, item.text) == (position, items[position].id, text)
            np.testing.assert_array_equal(samples_of(item.open()), CLIPS[position])
        assert item.position == position


def shard_of(path, **options):
    return plan_of(path, **options)[0].shards[0]


def verdicts(shard, wanted, positions=None):
    """By id: the number of samples, or why the item is bad."""
    found = {}
    for item in shard.items(wanted, positions):
        try:
            found[item.id] = len(samples_of(item.open()))
        except BadItem as error:
            found[item.id] = str(error)
    return found


@pytest.mark.parametrize("positions", [None, range(5)])
@pytest.mark.parametrize(
    "wanted", [NeededLabels(), NeededLabels(text=True), NeededLabels(text_length=True), NeededLabels(fields=("x",))]
)
@pytest.mark.parametrize("packing", ["tar", "gzip", "zip"])
def test_an_item_is_judged_alike_whatever_is_wanted(packing, wanted, positions):
    members = [("a.flac", A), ("a.txt", "café".encode("latin-1")), ("b.flac", A), ("b.json", b"{broken")]
    members += [("c.flac", A), ("c.json", b"{broken"), ("d.flac", A), ("e.flac", A)]
    members += [("c.txt", b"fine"), ("d.en.txt", b"\xe9t\xe9")]
    assert verdicts(shard_of(write("a.tar", PACKINGS[packing](members))), wanted, positions) == {
        "a": "a.txt is not valid UTF-8 or UTF-16 text",
        "b": "b.json is not valid JSON",
        "c": 4000,
        "d": "d.en.txt is not valid UTF-8 or UTF-16 text",
        "e": 4000,
    }


def test_the_pass_reads_a_stream_once_and_still_names_a_late_broken_transcript(monkeypatch):
    monkeypatch.setattr(webdataset, "MOST_WAITING_BYTES", 1)
    shard = shard_of("pipe:echo >> runs; cat a.tar", type="webdataset", allow_pipes=True)
    write("a.tar", tar_bytes(PLAIN[::2]))
    assert len(verdicts(shard, NeededLabels())) == 3 and os.path.getsize("runs") == 1
    write("a.tar", tar_bytes([*PLAIN[::2], ("a.txt", b"\xe9t\xe9")]))
    with pytest.raises(BadItem, match=r"a\.txt is not valid"):
        verdicts(shard, NeededLabels())


@pytest.mark.parametrize("packing", ["tar", "gzip"])
def test_fields_and_groups_come_from_the_json(packing):
    records = [("a.json", b'{"speaker_id": 7, "snr": 1.5}'), ("b.meta.json", b'{"speaker": "x"}')]
    shard = shard_of(write("a.tar", PACKINGS[packing](PLAIN + records)))
    for positions in (None, range(3)):
        items = list(shard.items(NeededLabels(field="speaker", fields=("speaker", "snr")), positions))
        assert [item.fields for item in items] == [{"speaker": "7", "snr": 1.5}, {"speaker": "x"}, {}]
        assert [item.group for item in items] == ["7", "x", None]


PAIRS = [
    (f"u{n}.{ending}", content)
    for n in range(2)
    for ending, content in (("clean.flac", (A, B)[n]), ("noisy.flac", C), ("en.txt", b"%d" % n))
]


@pytest.mark.parametrize("column", ["clean.flac", "clean", ".CLEAN.flac"])
def test_column_picks_among_a_samples_audio_members(column):
    items = assert_reads(write("a.tar", tar_bytes(PAIRS)), CLIPS[:2], column=column)
    assert [(item.id, item.text) for item in items] == [("u0", "0"), ("u1", "1")]
    with pytest.raises(ConfigError, match=r"samples without it: u0\.noisy\. .*\?"):
        read_source(write("a.tar", tar_bytes(PAIRS[1:])), column=column)
    assert_reads("a.tar", CLIPS[1:2], column=column + "?")
    with pytest.raises(ConfigError, match=r"one of: noisy\.flac, clean\.flac"):
        read_source("a.tar", column="dirty.flac")


@pytest.mark.parametrize("packing", ["tar", "gzip", "zip"])
@pytest.mark.parametrize(
    "names",
    [
        "a.clean.flac a.noisy.flac",
        "a.flac a.wav",
        "a.flac a.reverb.flac",
        "x.1.mix.wav x.1.s1.wav",
        "a.16k.flac a.48k.flac b.16k.flac b.48k.flac",
        "a.clean.16k.flac a.noisy.16k.flac b.clean.16k.flac b.noisy.16k.flac",
    ],
)
def test_several_audio_members_need_a_column(packing, names):
    path = write("a.tar", PACKINGS[packing]([(name, A) for name in names.split()]))
    for positions in (None, [0]):
        with pytest.raises(ConfigError, match="Set the source's column"):
            verdicts(shard_of(path), NeededLabels(), positions)
    assert len(read_source(path, column="*")) == len(names.split())


@pytest.mark.parametrize(
    "names",
    ["a.1.flac a.2.flac b.1.flac b.2.flac a.txt", "talk.v1.000.flac talk.v1.001.flac", "a.1.mic.flac a.2.mic.flac"],
)
def test_numbered_members_are_utterances_of_their_own(names):
    path = write("a.tar", tar_bytes([(name, A if "flac" in name else b"") for name in names.split()]))
    assert len(read_source(path)) == names.count("flac")


def test_a_stream_whose_transcripts_all_come_last_is_not_held_in_memory(monkeypatch):
    monkeypatch.setattr(webdataset, "MOST_WAITING_BYTES", 1)
    items = assert_reads(write("a.tgz", PACKINGS["gzip"](PLAIN[::2] + PLAIN[1::2])), CLIPS)
    assert [item.text for item in items] == ["one", "two", "three"]


@pytest.mark.parametrize("packing", ["tar", "gzip"])
def test_links_count_as_what_they_point_to(packing):
    links = [
        ("d/hard.flac", (tarfile.LNKTYPE, "a.flac")),
        ("d/hard.txt", (tarfile.LNKTYPE, "a.txt")),
        ("d/soft.flac", (tarfile.SYMTYPE, "../c.flac")),
    ]
    path = write("a.tar", PACKINGS[packing](PLAIN[:2] + links + PLAIN[2:]))
    items = assert_reads(path, [CLIPS[n] for n in (0, 0, 2, 1, 2)])
    assert [item.text for item in items] == ["one", "one", None, "two", "three"]
    write("outside.flac", A)
    with pytest.raises(BadItem, match="not in the shard"):
        read_source(write("a.tar", PACKINGS[packing]([("d.flac", (tarfile.SYMTYPE, "outside.flac"))])))


@pytest.mark.parametrize("packing", ["tar", "gzip", "bzip2", "xz", "zip"])
def test_no_cut_passes_for_whole(packing):
    data = PACKINGS[packing](PLAIN)
    end = len(data.rstrip(b"\0")) + 511 if packing == "tar" else len(data) - 1
    for size in {*range(0, end + 1, 512), *range(1, end, 997), end}:
        with pytest.raises(BadItem):
            read_source(write("a.tar", data[:size]))


def test_a_damaged_header_or_checksum_is_refused():
    data = tar_bytes(PLAIN)
    at = data.index(b"b.flac")
    flipped_checksum = bytearray(gzip.compress(data))
    flipped_checksum[-6] ^= 1
    for damaged in (
        data[:at] + b"X" + data[at + 1 :],
        data[:at] + bytes(512) + data[at + 512 :],
        data[:at] + bytes(8 << 20),
        bytes(flipped_checksum),
        zip_bytes(PLAIN[:2]) + zip_bytes(PLAIN[2:]),
    ):
        with pytest.raises(BadItem):
            read_source(write("a.tar", damaged))


def test_member_size_is_limited_and_nothing_is_extracted():
    huge = tarfile.TarInfo("a.flac")
    huge.size = 1 << 40
    with pytest.raises(BadItem, match="GiB"):
        read_source(write("a.tgz", gzip.compress(huge.tobuf(tarfile.GNU_FORMAT) + bytes(2048))))
    assert_reads(write("a.tgz", gzip.compress(tar_bytes([("../../escape.flac", A)]))), CLIPS[:1])
    assert os.listdir() == ["a.tgz"] and not os.path.exists("../../escape.flac")


def test_a_shard_without_audio_is_not_taken_for_empty():
    with pytest.raises(BadItem, match=r"no audio.*\.npy"):
        read_source(write("a.tar", tar_bytes([("a.npy", b"")])))


def test_a_piped_shard_needs_permission_and_its_command_must_succeed():
    write("a.tar", tar_bytes(PLAIN))
    with pytest.raises(ConfigError, match="allow_pipes"):
        read_source("pipe:cat a.tar")
    assert_reads("pipe:cat a.tar", CLIPS, allow_pipes=True)
    with pytest.raises(BadItem, match="status 7"):
        read_source("pipe:cat a.tar; exit 7", type="webdataset", allow_pipes=True)


def test_a_text_list_names_shards():
    write("data/shards/a.tar", tar_bytes(PLAIN[:4]))
    write("data/shards/b.tar", tar_bytes(PLAIN[4:]))
    assert_reads(write("data/data.list", "shards/a.tar\r\n\r\nshards/b.tar\r\n"), CLIPS)
    assert_reads(write("moved.txt", "a.tar\nb.tar"), CLIPS, root="data/shards")
    with pytest.raises(ConfigError, match="allow_pipes"):
        read_source(write("pipes.txt", "pipe:cat data/shards/a.tar"))
