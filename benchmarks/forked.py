"""Times of commands without their imports: python -m benchmarks.forked COMMANDS_AS_JSON

Imports take longer than a pass over an hour, and vary more. So this process imports once, and forks for each command.
"""

import ctypes
import gc
import importlib
import json
import os
import pkgutil
import resource
import runpy
import subprocess
import sys
import time
from contextlib import suppress

from benchmarks.measure import warm

_PR_SET_CHILD_SUBREAPER = 36


def _timed(commands: list[list[str]], prefix: list[str]) -> list[list[float]]:
    if not commands:
        return []
    done = subprocess.run(
        [*prefix, sys.executable, "-m", "benchmarks.forked", json.dumps(commands)], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr[-4000:])
    return json.loads(done.stdout)


def cpu_seconds(commands: list[list[str]]) -> list[float]:
    """On one core. Each command is `python -m MODULE ...`, and its time includes every process that it starts."""
    return [cpu for cpu, _ in _timed(commands, ["taskset", "-c", str(max(os.sched_getaffinity(0)))])]


def wall_seconds(commands: list[list[str]]) -> list[float]:
    """On all cores, unless a command starts with `taskset -c CORES`."""
    return [wall for _, wall in _timed(commands, [])]


def _import_everything() -> None:
    import featstats_pl

    ours = [module.name for module in pkgutil.walk_packages(featstats_pl.__path__, "featstats_pl.")]
    for name in ("av", "torchaudio", *ours):
        if not name.endswith("__main__"):
            importlib.import_module(name)
    for peer in ("lhotse", "nvidia.dali"):
        with suppress(ModuleNotFoundError):  # only the parts that run it need it
            importlib.import_module(peer)
    gc.freeze()


def _used_by_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _run_and_exit(module: str, arguments: list[str]) -> None:
    os.dup2(2, 1)
    sys.argv = [module, *arguments]
    try:
        runpy.run_module(module, run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
    os._exit(0)  # unloading torch takes as long as a short run


def _main(commands: list[list[str]]) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so that a worker counts even if it is orphaned
    _import_everything()
    seconds = []
    for command in commands:
        cores, command = (command[2], command[3:]) if command[0] == "taskset" else (None, command)
        _, _, module, *arguments = command
        warm(command)
        before, started = _used_by_children(), time.perf_counter()
        if not (child := os.fork()):
            if cores:
                os.sched_setaffinity(0, map(int, cores.split(",")))
            _run_and_exit(module, arguments)
        if os.waitpid(child, 0)[1]:
            sys.exit(f"{module} {' '.join(arguments)} failed")
        with suppress(ChildProcessError):
            while True:
                os.wait()
        seconds.append((_used_by_children() - before, time.perf_counter() - started))
    print(json.dumps(seconds))


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))
