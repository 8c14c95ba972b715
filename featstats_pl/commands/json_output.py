"""The one object that `--json` prints. Whatever else is written to standard output goes to standard error."""

import json
import math
import os
import sys
import threading
from typing import Any

from featstats_pl.base.redaction.secrets import redact_message

Answer = dict[str, Any]
# A program opens these paths, and the config has been redacted by its own rules.
_VERBATIM = ("files", "config")


def _strict(value: Any, *, redact: bool) -> Any:
    """A copy that every parser takes: no NaN or Infinity, and no bytes of a name that is not UTF-8."""
    if isinstance(value, dict):
        return {_strict(str(key), redact=redact): _strict(one, redact=redact) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(one, redact=redact) for one in value]
    if isinstance(value, int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    text = redact_message(str(value)) if redact else str(value)
    return text.encode(errors="backslashreplace").decode()


class JsonOutput:
    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._printing = threading.Lock()

    def take_over_stdout(self, *, prints: bool) -> None:
        """By its descriptor, so this also holds for C libraries, workers, and the ranks that we start."""
        if prints:
            self._descriptor = os.dup(1)
            os.register_at_fork(after_in_child=self._close)  # a reader waits for all that have it open
        os.dup2(2, 1)
        sys.stdout = sys.stderr

    def print(self, answer: Answer) -> None:
        """From any thread. Only the first call prints, and only on the rank that `prints`."""
        with self._printing:
            if self._descriptor is None:
                return
            text = json.dumps({key: _strict(value, redact=key not in _VERBATIM) for key, value in answer.items()})
            descriptor, self._descriptor = self._descriptor, None
            with open(descriptor, "w", encoding="ascii") as file:
                file.write(f"{text}\n")

    def _close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
