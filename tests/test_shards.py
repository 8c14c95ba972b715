"""Archives, clean and as people really have them."""

import bz2
import gzip
import io
import lzma
import os
import tarfile
import zipfile

import pytest
from reading import assert_reads, read_source
from samples import encoded, speech, tar_bytes, write

from featstats_pl.errors import BadItem, ConfigError
from featstats_pl.sources import webdataset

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
    "companions": [("._a.flac", b"fork"), ("__MACOSX/b.flac", b"fork"), *PLAIN, ("README", b"")],
    "json": [(n.replace("txt", "json"), b'{"text": "%s"}' % c.strip() if "txt" in n else c) for n, c in PLAIN],
    "windows text": [(n, (c.decode().strip() + "\r\n").encode("utf-16") if "txt" in n else c) for n, c in PLAIN],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("packing", PACKINGS)
def test_each_clip_gets_its_own_transcript(packing, layout):
    items = assert_reads(write("a.tar", PACKINGS[packing](LAYOUTS[layout])), CLIPS)
    assert [item.text for item in items] == ["one", "two", "three"]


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
