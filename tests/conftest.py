import pytest
import running  # noqa: F401  (starts nothing; sets the environment)
import torch
from samples import speech, write_clips, write_tar

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def clips():
    """Eleven clips of different lengths, in speech/."""
    return write_clips("speech", [speech(number) for number in range(11)])


@pytest.fixture
def shards():
    """The same clips in shards of 7, 1 and 3. Clip n has a transcript of 10 n characters."""
    clips = [speech(number) for number in range(11)]
    for shard, numbers in enumerate((range(7), [7], range(8, 11))):
        write_tar(f"shard-{shard}.tar", {f"u{n}": (clips[n], "x" * 10 * n) for n in numbers})
    return clips
