"""Compiled kernels: kept for later runs, and right whatever state the cache is in."""

import os
import shutil
from pathlib import Path

import pytest
from running import start_python
from samples import write

from featstats_pl.kernels import jit

PROGRAM = """
import logging
import os
import resource

from toy.helper import doubled
from toy.jit import compiled, seconds_compiling

@compiled
def kernel(x):
    return doubled(x) + 1

logging.basicConfig(format="%(message)s", level=logging.INFO)
if "FULL" in os.environ:
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
assert seconds_compiling() == 0
print("value", kernel(10))
seconds = seconds_compiling()
assert kernel(10) and seconds_compiling() == seconds > 0
"""
HELPER = """
from toy.jit import inner

@inner
def doubled(x):
    return x * 2
"""


@pytest.fixture(autouse=True)
def toy_kernels():
    write("program.py", PROGRAM)
    write("toy/helper.py", HELPER)
    shutil.copy(jit.__file__, "toy")


def run(**env):
    return start_python("-B", "program.py", env={"NUMBA_CACHE_DIR": "", **env}).wait().ok().said


def test_a_kernel_is_reused_until_a_helper_in_another_file_changes():
    assert run() == "Compiling the kernels for this CPU. Later runs reuse them.\nvalue 21\n"
    assert run() == "value 21\n"
    write("toy/helper.py", HELPER.replace("2", "3"))
    assert "value 31" in run()


def test_a_full_disk_or_a_cache_that_is_cut_short_only_costs_time():
    said = run(FULL="1")
    assert "value 21" in said and "NUMBA_CACHE_DIR" in said
    (index,) = Path("__pycache__").glob("*.nbi")
    index.write_bytes(index.read_bytes()[:30])
    said = run()
    assert "value 21" in said and "NUMBA_CACHE_DIR" in said


def test_a_read_only_package_uses_the_home_folder_or_names_the_remedy():
    blocked = os.path.abspath(write("__pycache__", "a file, so that not even root can write below it"))
    assert "value 21" in run(XDG_CACHE_HOME=os.path.abspath("home"))
    assert list(Path("home").rglob("*.nbc"))
    said = run(HOME=blocked, XDG_CACHE_HOME=blocked)
    assert "value 21" in said and "NUMBA_CACHE_DIR" in said
