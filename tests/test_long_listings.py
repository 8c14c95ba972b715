"""A long listing is packed in a second process."""

import multiprocessing
import os

import pytest
from reading import plan_of
from samples import write

from featstats_pl.base.errors import FeatstatsError
from featstats_pl.sources.listing import parallel

FILES = 2500  # three batches


@pytest.fixture
def folder(monkeypatch):
    monkeypatch.setattr(parallel, "allowed_cores", lambda: 2)
    for number in range(FILES):
        write(f"speech/{number % 3}/{number}.wav", b"RIFF")
    write("speech/2/notes.md", "")
    os.symlink("../0/0.wav", "speech/2/again.wav")
    return "speech"


def test_it_lists_what_one_process_does(folder, monkeypatch):
    def listed(batches_alone):
        monkeypatch.setattr(parallel, "LONG_BATCHES", batches_alone)
        made, wanted = plan_of(folder)
        places = [item.place for shard in made.shards for item in shard.items(wanted)]
        return places, made.order, made.sketch, made.passed_over

    alone = listed(100)
    assert alone[0] == sorted(os.path.abspath(f"speech/{number % 3}/{number}.wav") for number in range(FILES))
    assert listed(1) == listed(3) == alone
    assert not multiprocessing.active_children()


def test_a_failure_of_the_reader_ends_it(folder, monkeypatch):
    monkeypatch.setattr(parallel, "LONG_BATCHES", 0)
    os.symlink("nowhere", "speech/2/zzz")
    with pytest.raises(FeatstatsError, match="is a link to nothing"):
        plan_of(folder)
    assert not multiprocessing.active_children()


def test_its_death_is_no_shorter_listing(folder, monkeypatch):
    monkeypatch.setattr(parallel, "LONG_BATCHES", 1)
    monkeypatch.setattr(parallel, "_pack_what_comes", lambda *_: os._exit(1))
    with pytest.raises(FeatstatsError, match="listing the data died"):
        plan_of(folder)
