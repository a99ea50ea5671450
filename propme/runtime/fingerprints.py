"""Fingerprints of values and signatures of files, which detect that an input has changed."""

import hashlib
import json
from pathlib import Path
from typing import Any


def compute_fingerprint(*parts: Any) -> str:
    """Return the first 16 hex digits of a SHA-256 over `parts`, which are bytes or JSON-like values."""
    digest = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True, default=str).encode()
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()[:16]


def get_file_signature(path: Path) -> tuple[int, int]:
    """Return the size and modification time (ns) of `path`, which detect a change without reading the file."""
    stat_result = path.stat()
    return stat_result.st_size, stat_result.st_mtime_ns
