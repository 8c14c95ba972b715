"""Short, stable fingerprints."""

import hashlib
import inspect
import json
import os
from collections.abc import Mapping
from typing import Any


def digest(*values: Any) -> str:
    """Of anything that JSON can hold."""
    text = json.dumps(values, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=10).hexdigest()


def hash64(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=8).digest(), "little")


def code_stamp(code: Any, init_args: Mapping[str, Any]) -> str:
    """Changes with the file that defines the user's class or function, and with any file that its arguments name."""
    try:
        source = inspect.getsource(inspect.getmodule(code) or code)
    except (OSError, TypeError):
        source = None
    files = [os.stat(value) for value in init_args.values() if isinstance(value, str) and os.path.isfile(value)]
    return digest(source, [(file.st_size, file.st_mtime_ns) for file in files])
