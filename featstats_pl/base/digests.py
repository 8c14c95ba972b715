"""Short, stable fingerprints."""

import hashlib
import json
from typing import Any


def digest(*values: Any) -> str:
    """Of anything that JSON can hold."""
    text = json.dumps(values, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=10).hexdigest()
