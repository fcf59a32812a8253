"""A pack's container: a flat ZIP file. Entries are read into memory, and never extracted."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from edgejscc.bundle.manifest import FILE_NAME_PATTERN

MAX_ENTRIES = 256
MAX_PACK_BYTES = 2**31
# Weights compress by 3x at most. This limit rejects decompression bombs.
MAX_EXPANSION, EXPANSION_ALLOWANCE_BYTES = 50, 16 * 2**20
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)


class BadArchiveError(OSError):
    """A corrupt or unsafe archive. `strerror` has the cause."""

    def __init__(self, cause: object) -> None:
        super().__init__(0, str(cause) or "it is truncated")


def _validate_entries(entries: list[zipfile.ZipInfo], archive_bytes: int) -> None:
    for entry in entries:
        if not FILE_NAME_PATTERN.fullmatch(entry.orig_filename):
            raise BadArchiveError(f"{entry.orig_filename[:100]!r} is not a plain file name")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise BadArchiveError(f"{entry.filename} has an unsupported compression method")
    if len({entry.filename for entry in entries}) < len(entries) or len(entries) > MAX_ENTRIES:
        raise BadArchiveError(f"it has duplicate names or over {MAX_ENTRIES} entries")
    uncompressed_bytes = sum(entry.file_size for entry in entries)
    if uncompressed_bytes > min(
        MAX_PACK_BYTES, EXPANSION_ALLOWANCE_BYTES + MAX_EXPANSION * archive_bytes
    ):
        raise BadArchiveError(f"its uncompressed size is {uncompressed_bytes / 1e6:.0f} MB")


def read_entry(path: Path, name: str, max_bytes: int) -> bytes:
    """Return at most `max_bytes` of the entry `name`. Raises OSError for any corruption."""
    try:
        with zipfile.ZipFile(path) as archive:
            _validate_entries(archive.infolist(), path.stat().st_size)
            if name not in archive.namelist():
                raise BadArchiveError("the pack has no such entry")
            with archive.open(name) as file:
                return file.read(max(0, min(max_bytes, archive.getinfo(name).file_size)))
    except _ZIP_ERRORS as error:
        raise BadArchiveError(error) from error


def write_archive(path: Path, contents: Mapping[str, bytes]) -> None:
    """Write `contents` by name. Entries have a fixed date, so the file is reproducible."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in contents.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
