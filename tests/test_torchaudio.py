"""A torchaudio that was built for another torch: presets do without it, and what needs it says how to mend it."""

import os
import sys
from pathlib import Path

import pytest
import torch
from running import ROOT, exec_cli, stats, write_config

from featstats_pl.base.errors import ConfigError, FeatstatsError
from featstats_pl.base.imports import built, optional, user_object


def write_broken_torchaudio(error):
    Path("site/torchaudio").mkdir(parents=True)
    Path("site/torchaudio/__init__.py").write_text(f"raise {error}('undefined symbol: _ZN3c104impl')")
    Path("site/torchaudio-2.0.2.dist-info").mkdir()
    Path("site/torchaudio-2.0.2.dist-info/METADATA").write_text("Name: torchaudio\nVersion: 2.0.2\n")
    Path("site/imports_torchaudio.py").write_text("import torchaudio")
    Path("site/imports_it_late.py").write_text("def build():\n    import torchaudio")


@pytest.mark.parametrize("error", ["OSError", "RuntimeError", "ImportError"])
def test_the_error_names_both_versions_and_the_remedy(error, monkeypatch):
    write_broken_torchaudio(error)
    monkeypatch.syspath_prepend("site")
    for name in [name for name in sys.modules if name.partition(".")[0] == "torchaudio"]:
        monkeypatch.delitem(sys.modules, name)
    fitting = ">=2.11" if torch.__version__ >= "2.11" else "==" + torch.__version__.partition("+")[0]
    for use in (
        lambda: user_object("torchaudio.transforms.Vol", "the.key"),
        lambda: user_object("imports_torchaudio.Mine", "the.key"),
        lambda: built({"class_path": "imports_it_late.build"}, "the.key"),
        lambda: built({"_target_": "torchaudio.transforms.Vol", "gain": 0.5}, "the.key"),
        lambda: optional("imports_torchaudio", "the.key"),
    ):
        with pytest.raises(FeatstatsError) as raised:
            use()
        for part in ("the.key", "torchaudio 2.0.2", f"torch {torch.__version__}", f'--no-deps "torchaudio{fitting}"'):
            assert part in str(raised.value)


def test_a_misspelt_name_is_not_blamed_on_the_versions():
    for name in ("torchaudio.transforms.Volume", "torchaudio.transform.Vol"):
        with pytest.raises(ConfigError, match="cannot import"):
            user_object(name, "the.key")


def test_a_presets_pass_runs_without_it(clips):
    write_broken_torchaudio("OSError")
    write_config("speech", frontend="torchaudio_rnnt")
    path = os.pathsep.join([str(Path("site").resolve()), str(ROOT)])
    exec_cli("fit", "--config", "stats.yaml", env={"PYTHONPATH": path}).ok()
    assert stats()["utterances"] == len(clips)
