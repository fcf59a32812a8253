"""The overwrite policy of all commands.

- An input, a file of a bundle and another program's recording are never replaced.
- A path that the user named may be replaced.
- Any other path was derived by the command, and replaces different content only with `force`.
"""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from edgejscc.errors import InputError, OutputExistsError

MANIFEST_FILE = "manifest.json"
META_SUFFIX, DATA_SUFFIX = ".sigmf-meta", ".sigmf-data"
ARCHIVE_SUFFIXES = (".sigmf", ".sigmf.gz", ".sigmf.xz", ".sigmf.zip")
RECORDER_NAME = "edgejscc"
_MAX_JSON_BYTES = 4 * 2**20
_CHUNK_BYTES = 2**20

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

active_guard: ContextVar[OutputGuard | None] = ContextVar("active_guard", default=None)


class OutputGuard:
    """Applies the rule for one command. The constructor checks `named_outputs`.

    Args:
        inputs: Every file that the command reads. Symbolic and hard links to them count too.
        named_outputs: The output files whose complete names the user specified.
        force: Whether a derived path may replace different content.
        reports: Named files that are written after the guarded block, such as `--json`.
            No guarded write may use their paths.

    `None` entries are ignored, so that optional arguments can be passed as they are.
    """

    def __init__(
        self,
        inputs: Iterable[Path | None] = (),
        named_outputs: Iterable[Path | None] = (),
        force: bool = False,
        reports: Iterable[Path | None] = (),
    ) -> None:
        self._inputs = {_get_file_id(path): path for path in inputs if path}
        self._force = force
        self._reports: set[str] = set()
        self._named: set[str] = set()
        for paths, entries in (reports, self._reports), (named_outputs, self._named):
            for path in filter(None, paths):
                self._check_protected(path)
                _check_writable(path)
                if (entry := _resolve_entry(path)) in self._named:
                    raise InputError(f"{path} is named for another output too. Rename one.")
                entries.add(entry)

    def check_not_input(self, target: Path) -> None:
        """Raise `InputError` if `target` is an input, or a link to one."""
        if source := self._inputs.get(_get_file_id(target)):
            link = "" if source == target else f" ({source})"
            raise InputError(f"{target} is an input{link}. Choose another output name.")

    def check_target(self, target: Path, replacement: Path | None = None) -> None:
        """Raise `InputError` unless the file `replacement` may be moved to `target`.

        Without `replacement`, the new content counts as different. The error is an
        `OutputExistsError` if `force` would allow the write.
        """
        self._check_protected(target)
        if self._force or not os.path.lexists(target) or _resolve_entry(target) in self._named:
            return
        if not (replacement and _has_same_content(target, replacement)):
            raise OutputExistsError(
                f"{target} exists with different content. "
                "Choose another output with `output`, or pass `force` to replace it."
            )

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make every write of this thread through `edgejscc.files` pass `check_target`."""
        token = active_guard.set(self)
        try:
            yield
        finally:
            active_guard.reset(token)

    def wrap(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        """Return `function` with this guard active in whichever thread calls it."""

        @functools.wraps(function)
        def call_guarded(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            with self.activate():
                return function(*args, **kwargs)

        return call_guarded

    def _check_protected(self, target: Path) -> None:
        if os.path.isdir(target):  # noqa: PTH112 (Path.is_dir raises EACCES before Python 3.14)
            raise InputError(f"Cannot write {target}: it is a directory. Specify a file name.")
        self.check_not_input(target)
        if _resolve_entry(target) in self._reports:
            raise InputError(f"{target} is named for another output too. Rename one.")
        for path in {target, Path(os.path.realpath(target))} if os.path.lexists(target) else ():
            if _is_bundle_file(path):
                raise InputError(f"{target} is a bundle's file. Choose another output name.")
            if _is_external_recording(path):
                raise InputError(
                    f"{target} belongs to another program's recording, or to a corrupt one, and "
                    "is never replaced. Choose another output name, or move it away."
                )


def get_archive_suffix(path: Path) -> str | None:
    """Return the item of `ARCHIVE_SUFFIXES` with which `path` ends, in any case, or None."""
    return next(filter(path.name.lower().endswith, ARCHIVE_SUFFIXES), None)


def find_dataset_metadata(path: Path) -> Path | None:
    """Return the SigMF metadata file of the same base name whose `core:dataset` is `path`."""
    suffix = META_SUFFIX.upper() if path.suffix.isupper() else META_SUFFIX
    for meta_path in path.parent / (path.stem + suffix), path.parent / (path.name + suffix):
        if _read_json_object(meta_path, "global").get("core:dataset") == path.name:
            return meta_path
    return None


def _get_file_id(path: Path) -> tuple[int, int] | str:
    """Return the device and inode, common to all links, or the real path of a missing file."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)


def _resolve_entry(path: Path) -> str:
    """Return the directory entry that a rename to `path` replaces. A final symlink is kept."""
    return str(Path(os.path.realpath(path.parent), path.name))


def _check_writable(target: Path) -> None:
    directory = next(filter(os.path.exists, target.absolute().parents))
    if directory.is_dir() and os.access(directory, os.W_OK | os.X_OK):
        return
    if not (os.access(target, os.W_OK) and (target.is_fifo() or target.is_char_device())):
        raise InputError(f"Cannot write {target}: {directory} is not a writable directory.")


def _has_same_content(first: Path, second: Path) -> bool:
    if not first.is_file() or first.stat().st_size != second.stat().st_size:
        return False
    with first.open("rb") as first_file, second.open("rb") as second_file:
        chunks = iter(lambda: first_file.read(_CHUNK_BYTES), b"")
        return all(chunk == second_file.read(_CHUNK_BYTES) for chunk in chunks)


def _read_json_object(path: Path, key: str) -> dict[str, Any]:
    """Return the object under `key` in a JSON file, or {} if it cannot be read."""
    try:
        if not path.is_file():
            return {}
        with path.open("rb") as file:
            return dict(json.loads(file.read(_MAX_JSON_BYTES))[key])
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return {}


def _is_bundle_file(path: Path) -> bool:
    records = _read_json_object(path.parent / MANIFEST_FILE, "files")
    has_hashes = any(isinstance(record, dict) and "sha256" in record for record in records.values())
    return has_hashes and path.name in (MANIFEST_FILE, *records)


def _is_external_recording(path: Path) -> bool:
    """Whether `path` is part of a SigMF recording whose metadata names no edgejscc recorder."""
    if not path.is_file() or not path.stat().st_size:
        return False
    if get_archive_suffix(path):
        return True
    meta_path: Path | None = path
    if path.suffix.lower() == DATA_SUFFIX:
        meta_path = path.with_suffix(META_SUFFIX.upper() if path.suffix.isupper() else META_SUFFIX)
    elif path.suffix.lower() != META_SUFFIX:
        meta_path = find_dataset_metadata(path)
    if meta_path is None:
        return False
    return _read_json_object(meta_path, "global").get("core:recorder") != RECORDER_NAME
