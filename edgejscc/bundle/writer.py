"""Write a bundle atomically, without overwriting a file that its manifest does not list."""

from __future__ import annotations

import dataclasses
import io
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgejscc.bundle.manifest import (
    FILE_NAME_PATTERN,
    MANIFEST_FILE,
    FileRecord,
    Manifest,
    Variant,
    format_known_answer_key,
)
from edgejscc.bundle.reader import PENDING_SUFFIX, Bundle, get_pending_name
from edgejscc.errors import InputError
from edgejscc.files import lock_directory, sync_directory, write_durably
from edgejscc.records import to_json

if TYPE_CHECKING:
    from numpy.typing import NDArray

logger = logging.getLogger(__name__)

# The size of a known answer, in code positions, for a model with dynamic shapes.
_KNOWN_ANSWER_POSITIONS = (6, 10)
# A file that lists the old bundle's files that an update deletes, one name per line.
_OBSOLETE_LIST = f"obsolete.{'0' * 16}{PENDING_SUFFIX}"
_PENDING_NAME = re.compile(rf".+\.[0-9a-f]{{16}}{re.escape(PENDING_SUFFIX)}")
_locked_bundle: ContextVar[Path | None] = ContextVar("locked_bundle", default=None)


@contextmanager
def lock_bundle(directory: Path) -> Iterator[None]:
    """Exclude other writers of the bundle in `directory`. Reentrant.

    Hold it from reading the bundle until `write_bundle` returns, so that no update is lost.
    """
    if _locked_bundle.get() == directory:
        yield
        return
    _check_is_directory(directory)
    is_new = not directory.exists()
    log_waiting = partial(logger.info, "Waiting for another process that writes %s", directory)
    with ExitStack() as stack:
        with _report_write_errors(directory):
            stack.enter_context(lock_directory(directory, log_waiting))
        token = _locked_bundle.set(directory)
        try:
            yield
        finally:
            _locked_bundle.reset(token)
            if is_new:
                with suppress(OSError):  # fails unless nothing was written
                    directory.rmdir()


@contextmanager
def _report_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {directory}: {error.strerror or error}.") from error


def _check_is_directory(directory: Path) -> None:
    if os.path.lexists(directory) and not directory.is_dir():
        raise InputError(
            f"{directory} is a file, and a bundle is a directory. Choose another with `output`."
        )


def open_existing_bundle(directory: Path) -> Bundle | None:
    """Return the bundle in `directory`, or None if the directory is missing or empty.

    Raises:
        InputError: If the path exists and has other content.
    """
    _check_is_directory(directory)
    if not directory.exists() or all(_PENDING_NAME.fullmatch(p.name) for p in directory.iterdir()):
        return None
    try:
        return Bundle(directory)
    except InputError as error:
        raise InputError(
            f"{directory} exists and is not a readable bundle, so it was left unchanged. "
            "Choose a new or empty directory with `output`, or delete it."
        ) from error


def require_same_pair(existing: Bundle, manifest: Manifest) -> None:
    """Raise an `InputError` unless `existing` has the pair id of `manifest`."""
    if existing.manifest.pair_id != manifest.pair_id:
        raise InputError(
            f"{existing.path} holds other weights (pair {existing.manifest.pair_id}), "
            "which its recordings need. Choose another directory with `output`, or pass `replace`."
        )


def get_known_answer_size(stride: int, tile: tuple[int, int] | None) -> tuple[int, int]:
    """Return the (height, width) in pixels of the known answer's image."""
    rows, columns = _KNOWN_ANSWER_POSITIONS
    return tile or (rows * stride, columns * stride)


def serialize_known_answer(
    image: NDArray[Any],
    snr_db: float,
    cbr: Fraction,
    symbols: NDArray[Any],
    outputs: Mapping[str, NDArray[Any]],
) -> bytes:
    """Return the .npz file for `InMemoryBundle.put_known_answer`.

    Args:
        image: The encoder's input, H x W x C uint8.
        snr_db: The SNR that both components were conditioned on.
        cbr: The CBR that both components were conditioned on.
        symbols: The encoder's output, complex64 with unit power.
        outputs: The decoder's output for noiseless symbols: "decoded" for an image, and
            "output.NAME" for each output of a task model.
    """
    import numpy as np  # `pack` imports this module and needs no NumPy

    arrays: dict[str, Any] = {"symbols": symbols, **outputs}
    file = io.BytesIO()
    np.savez(file, image=image, snr_db=snr_db, cbr=cbr.as_integer_ratio(), **arrays)
    return file.getvalue()


class InMemoryBundle(Bundle):
    """A bundle that is not yet on disk. It can be executed and tested like any other."""

    def __init__(self, path: Path, manifest: Manifest, contents: Mapping[str, bytes] = {}) -> None:
        self.path, self.manifest, self.contents = path, manifest, dict(contents)

    @staticmethod
    def from_bundle(bundle: Bundle) -> InMemoryBundle:
        """Return an independent copy of `bundle` with all its files loaded."""
        names = bundle.contents if isinstance(bundle, InMemoryBundle) else bundle.manifest.files
        contents = {name: bundle.read(name) for name in names}
        return InMemoryBundle(bundle.path, bundle.manifest, contents)

    def read(self, name: str) -> bytes:
        """Return a file's content."""
        return self.contents[name]

    def put_variant(self, variant: Variant, contents: Mapping[str, bytes] = {}) -> None:
        """Add a variant and its files, replacing any variant of the same name."""
        self.contents.update(contents)
        variants = {item.name: item for item in (*self.manifest.variants, variant)}
        self.manifest = dataclasses.replace(self.manifest, variants=tuple(variants.values()))

    def put_known_answer(self, tile: tuple[int, int] | None, content: bytes) -> None:
        """Add or replace the known answer for a fixed (height, width), or for any size."""
        key = format_known_answer_key(tile)
        name = f"known-answer.{key}.npz" if tile else "known-answer.npz"
        self.contents[name] = content
        answers = {**self.manifest.known_answers, key: name}
        self.manifest = dataclasses.replace(self.manifest, known_answers=answers)

    def build_files(self) -> dict[str, bytes]:
        """Return the content of each referenced file by name, with the updated manifest last."""
        variants = self.manifest.variants
        keys = {format_known_answer_key(variant.tile) for variant in variants}
        answers = {key: name for key, name in self.manifest.known_answers.items() if key in keys}
        graph_names = (name for variant in variants for name in variant.graphs.values())
        names = sorted({*answers.values(), *graph_names})
        records = {name: FileRecord.from_content(self.contents[name]) for name in names}
        manifest = dataclasses.replace(self.manifest, known_answers=answers, files=records)
        text = json.dumps(to_json(manifest), indent=1) + "\n"
        return {**{name: self.contents[name] for name in names}, MANIFEST_FILE: text.encode()}


def write_bundle(staged_bundle: InMemoryBundle) -> Bundle:
    """Write a bundle to its `path` and reopen it. Files that no manifest lists are kept.

    New files are stored under pending names, which `Bundle` reads too, and replacing the manifest
    commits them. A kill at any point therefore leaves the complete old or the complete new bundle.
    """
    directory, contents = staged_bundle.path, staged_bundle.build_files()
    with lock_bundle(directory), _report_write_errors(directory):
        _finish_update(directory)
        existing = open_existing_bundle(directory)
        listed_names = {MANIFEST_FILE, *existing.manifest.files} if existing else set()
        changed = {
            name: data
            for name, data in contents.items()
            if not _has_content(directory / name, data)
        }
        for name in changed.keys() - listed_names:
            if os.path.lexists(directory / name):
                raise InputError(f"{directory / name} is not part of the bundle. Move it first.")
        changed[MANIFEST_FILE] = contents[MANIFEST_FILE]
        pending = {
            name: get_pending_name(name, FileRecord.from_content(changed[name])) for name in changed
        }
        try:
            for name, content in changed.items():
                write_durably(directory / pending[name], content)
            obsolete_names = listed_names - contents.keys()
            write_durably(directory / _OBSOLETE_LIST, "\n".join(obsolete_names).encode())
            sync_directory(directory)
            (directory / pending[MANIFEST_FILE]).replace(directory / MANIFEST_FILE)
            sync_directory(directory)
        finally:
            _finish_update(directory)
        return Bundle(directory)


def _has_content(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content


def _finish_update(directory: Path) -> None:
    """Complete an update whose manifest was committed, or roll back one whose manifest was not."""
    bundle = open_existing_bundle(directory)
    records = bundle.manifest.files if bundle else {}
    final_names = {get_pending_name(name, record): name for name, record in records.items()}
    if (directory / _OBSOLETE_LIST).exists():
        listed = (directory / _OBSOLETE_LIST).read_text(errors="replace").split()
        # While the manifest is pending, the list does not apply and may be truncated.
        if not any(directory.glob(f"{MANIFEST_FILE}.*{PENDING_SUFFIX}")):
            obsolete_names = set(listed) - {MANIFEST_FILE, *records}
            for name in filter(FILE_NAME_PATTERN.fullmatch, obsolete_names):
                (directory / name).unlink(missing_ok=True)
        (directory / _OBSOLETE_LIST).unlink()
    for path in list(directory.iterdir()):
        if path.name in final_names:
            path.replace(directory / final_names[path.name])
        elif _PENDING_NAME.fullmatch(path.name):
            path.unlink()
