"""The on-disk cache of TensorRT engines, their timings and known-answer test results.

An engine is executable code, so each entry is bound to its key by a digest.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgejscc.files import write_atomically

_MAGIC = b"edgejscc engine 1\n"
_DIGEST_BYTES = hashlib.sha256().digest_size
_staged_entries: dict[Path, bytes] = {}


def get_cache_directory() -> Path:
    """Return $EDGEJSCC_CACHE, or else `edgejscc` in the user's cache directory."""
    if directory := os.environ.get("EDGEJSCC_CACHE"):
        return Path(directory)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "edgejscc")


class CacheEntry:
    """The cache file for one key.

    It ends in a SHA-256 digest of the key and the content, so a file that is truncated, modified
    or copied from another key is a cache miss.
    """

    def __init__(self, suffix: str, *key: str) -> None:
        self._key = hashlib.sha256(json.dumps(key).encode())
        self.path = get_cache_directory() / f"{self._key.hexdigest()[:32]}{suffix}"

    def _compute_digest(self, content: bytes) -> bytes:
        digest = self._key.copy()
        digest.update(content)
        return digest.digest()

    def read(self) -> bytes | None:
        """Return the content, or None if the file is missing or invalid."""
        if self.path in _staged_entries:
            return _staged_entries[self.path]
        try:
            stored = self.path.read_bytes()
        except OSError:
            return None
        content = stored[len(_MAGIC) : -_DIGEST_BYTES]
        is_intact = stored.startswith(_MAGIC) and stored.endswith(self._compute_digest(content))
        return content if is_intact else None

    def write(self, content: bytes) -> None:
        """Replace the file atomically."""
        write_atomically(self.path, _MAGIC + content + self._compute_digest(content))

    @contextmanager
    def stage(self, content: bytes) -> Iterator[None]:
        """Make `read` return `content` within the block, and write it if the block succeeds."""
        _staged_entries[self.path] = content
        try:
            yield
        finally:
            del _staged_entries[self.path]
        self.write(content)


def get_timing_entry(version: str, gpu: str) -> CacheEntry:
    """Return the entry for the timing cache of one TensorRT `version` and GPU name."""
    return CacheEntry(".timing", version, gpu)
