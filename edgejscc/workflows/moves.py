"""File moves that never replace a file, and never take a file that has changed."""

from __future__ import annotations

import errno
import itertools
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from edgejscc.files import atomic_path


class FileVersion(NamedTuple):
    """Differs after a file is rewritten or replaced, even with the same size and `mtime_ns`."""

    mtime_ns: int
    size: int
    inode: int
    ctime_ns: int

    def matches_after_rename(self, other: FileVersion) -> bool:
        """Compare all but `ctime_ns`, which a rename changes."""
        return self._replace(ctime_ns=other.ctime_ns) == other


def get_file_version(path: Path, follow_symlinks: bool = True) -> FileVersion | None:
    """Return the current version of `path`, or None if it cannot be accessed."""
    try:
        status = path.stat(follow_symlinks=follow_symlinks)
    except OSError:
        return None
    return FileVersion(status.st_mtime_ns, status.st_size, status.st_ino, status.st_ctime_ns)


def move_to_unused_name(source: Path, target: Path) -> Path:
    """Rename `source` to `target`, or to the first unused `STEM-N.SUFFIX`, and return the new path.

    Both must be on one file system.
    """
    numbered = (target.with_stem(f"{target.stem}-{number}") for number in itertools.count(2))
    candidates = itertools.chain([target], numbered)
    while True:
        candidate = next(candidates)
        try:
            _rename_exclusively(source, candidate)
        except FileExistsError:
            continue
        return candidate


def _rename_exclusively(source: Path, target: Path) -> None:
    """Rename a file that no other process writes. Raises FileExistsError if `target` exists."""
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        # FAT has no hard links, and Linux denies one to another user's file. Reserve the name.
        target.touch(exist_ok=False)
        try:
            source.replace(target)
        except OSError:
            target.unlink()
            raise
    else:
        source.unlink()


def move_if_unchanged(path: Path, version: FileVersion, directory: Path) -> Path | None:
    """Move `path` into `directory` if it still has `version`, and return the new path or None.

    The file is first renamed within its own directory and compared again, so a replacement that
    arrives at any moment stays at `path`. A kill can leave it as `moving-*`, to be sent again.
    """
    entry_version = get_file_version(path, follow_symlinks=False)
    if entry_version is None or get_file_version(path) != version:
        return None
    claimed = path.rename(path.with_name(f"moving-{os.urandom(6).hex()}{path.suffix}"))
    try:
        claimed_version = get_file_version(claimed, follow_symlinks=False)
        if not (claimed_version and entry_version.matches_after_rename(claimed_version)):
            return None
        try:
            return move_to_unused_name(claimed, directory / path.name)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
        target = _copy_to_unused_name(claimed, directory / path.name)
        claimed.unlink()
        return target
    finally:
        if os.path.lexists(claimed):
            move_to_unused_name(claimed, path)


def _copy_to_unused_name(source: Path, target: Path) -> Path:
    staged = target.with_name(f".{source.name}")
    try:
        with atomic_path(staged) as temporary_path:
            shutil.copy2(source, temporary_path)
        return move_to_unused_name(staged, target)
    finally:
        staged.unlink(missing_ok=True)
