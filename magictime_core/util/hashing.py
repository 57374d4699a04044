"""Hashes: cache keys, made from everything that a result depends on, and checksums of files."""

import hashlib
import json
from pathlib import Path


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


def sha256(*files: Path) -> str:
    """Of the files' contents, one after another."""
    hashed = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                hashed.update(block)
    return hashed.hexdigest()
