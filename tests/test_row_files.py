"""Parquet and Arrow files."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from reading import assert_reads, read_source
from samples import write
from test_shards import CLIPS, A, B, C, shard_of, verdicts

from featstats_pl.base.errors import BadItem, ConfigError
from featstats_pl.sources.shard import NeededLabels

CONTAINERS = ["parquet", "stream", "file", "compressed file"]


def table_bytes(container, rows, group_rows=2, metadata=None):
    table = rows if isinstance(rows, pyarrow.Table) else pyarrow.Table.from_pylist(rows, metadata=metadata)
    sink = pyarrow.BufferOutputStream()
    if container == "parquet":
        pyarrow.parquet.write_table(table, sink, row_group_size=group_rows, use_dictionary=False)
    else:
        options = pyarrow.ipc.IpcWriteOptions(compression="zstd" if "compressed" in container else None)
        new = pyarrow.ipc.new_stream if container == "stream" else pyarrow.ipc.new_file
        with new(sink, table.schema, options=options) as writer:
            writer.write_table(table, group_rows)
    return sink.getvalue().to_pybytes()


ROWS = {
    "bytes and path": lambda n: {"audio": {"bytes": (A, B, C)[n], "path": f"{n}.flac"}},
    "bare bytes": lambda n: {"flac": (A, B, C)[n]},
    "floats": lambda n: {"speech": {"array": CLIPS[n], "sampling_rate": 16000}},
    "doubles": lambda n: {"audio": {"path": "gone.wav", "array": CLIPS[n].tolist(), "sampling_rate": 16000.0}},
    "integers beside a rate": lambda n: {"audio": (CLIPS[n] * 32768).astype(int).tolist(), "sample_rate": 16000},
    "one channel first": lambda n: {"audio": {"array": [CLIPS[n].tolist()], "sampling_rate": 16000}},
    "paths": lambda n: {"audio": {"bytes": None, "path": f"clips/{n}.flac"}},
    "bare paths": lambda n: {"audio": f"clips/{n}.flac"},
}


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize("container", CONTAINERS)
def test_each_way_to_hold_audio(container, kind):
    for number, data in enumerate((A, B, C)):
        write(f"set/clips/{number}.flac", data)
    rows = [{**ROWS[kind](n), "text": "é" * n, "snr": n / 2} for n in range(3)]
    items = assert_reads(write("set/a.arrow", table_bytes(container, rows)), CLIPS)
    assert [item.text for item in items] == ["", "é", "éé"]
    found = shard_of("set/a.arrow").items(NeededLabels(fields=("snr", "absent")), [2, 1])
    assert [(item.position, item.fields, item.open().sample_rate) for item in found] == [
        (1, {"snr": 0.5}, 16000),
        (2, {"snr": 1.0}, 16000),
    ]
    assert_reads(write("moved/a.arrow", table_bytes(container, rows)), CLIPS, root="set")


def test_arrays_with_two_channels_and_a_rate_in_the_metadata():
    stereo = np.stack(CLIPS[:2], axis=1)
    metadata = {"huggingface": json.dumps({"info": {"features": {"audio": {"sampling_rate": 8000}}}})}
    rows = [{"audio": {"array": array.tolist()}} for array in (stereo, stereo.T)]
    items = assert_reads(write("a.arrow", table_bytes("stream", rows, metadata=metadata)), [stereo, stereo])
    assert items[0].open().sample_rate == 8000


def test_a_row_that_is_not_sound_is_a_bad_item():
    cells = [None, {"array": [1]}, {"array": [1], "sampling_rate": 3}, {"array": [1 << 20], "sampling_rate": 8000}]
    cells.append({"path": "touch ran |"})
    found = verdicts(
        shard_of(write("a.parquet", table_bytes("parquet", [{"audio": cell} for cell in cells]))), NeededLabels()
    )
    for reason, words in zip(
        found.values(), ["no audio", "sampling_rate", "rate of 3", "16 bits", "No such"], strict=True
    ):
        assert words in reason
    with pytest.raises(ConfigError, match="All columns: number"):
        read_source(write("b.parquet", table_bytes("parquet", [{"number": 1}])))


@pytest.mark.parametrize("container", CONTAINERS)
def test_no_cut_passes_for_whole(container):
    data = table_bytes(container, [{"audio": A[:50]}] * 3, group_rows=1)
    shard = shard_of(write("a.arrow", data))
    for damaged in [data[:size] for size in range(0, len(data), 4)] + [data * 2] * (container == "stream"):
        write("a.arrow", damaged)
        with pytest.raises(BadItem):
            list(shard.items(NeededLabels()))
