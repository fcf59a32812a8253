"""Read a bundle or a pack. Every file is verified against its hash, and none is executed."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path

from edgejscc.bundle.archive import read_entry
from edgejscc.bundle.manifest import FORMAT_VERSION, MANIFEST_FILE, FileRecord, Manifest
from edgejscc.bundle.shipped import SHIPPED_BUNDLE_NAME, is_shipped_name, read_shipped_file
from edgejscc.errors import InputError
from edgejscc.records import from_json, is_newer

MAX_MANIFEST_BYTES = 4 * 2**20
PENDING_SUFFIX = ".pending"
_ZIP_SIGNATURE = b"PK\x03\x04"


def get_pending_name(name: str, record: FileRecord) -> str:
    """Return the name under which a file is stored until the new manifest is committed."""
    return f"{name}.{record.sha256[:16]}{PENDING_SUFFIX}"


class Bundle:
    """A bundle directory or a pack file, and its validated `manifest`.

    The `path` "starjscc-edge" opens the shipped bundle, unless a file or directory has that name.

    Raises:
        InputError: If `path` is neither, is corrupt, or has a newer format version.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._is_shipped = is_shipped_name(self.path)
        if self.path.is_file():
            self._check_signature()
        elif not (self._is_shipped or (self.path / MANIFEST_FILE).is_file()):
            cause = f"it has no {MANIFEST_FILE}" if self.path.exists() else "it does not exist"
            exported = "bundles" / self.path
            is_name = (exported / MANIFEST_FILE).is_file()
            hint = f"Pass its directory, {exported}" if is_name else "Run 'edgejscc export'"
            if not is_name and str(self.path) != SHIPPED_BUNDLE_NAME:
                hint += f", or pass {SHIPPED_BUNDLE_NAME} for the shipped bundle"
            raise InputError(f"{self.path} is not a bundle: {cause}. {hint}.")
        try:
            content = json.loads(self._read_bytes(MANIFEST_FILE, MAX_MANIFEST_BYTES))
            is_unsupported = is_newer(content, "format_version", FORMAT_VERSION)
            if not is_unsupported:
                self.manifest = from_json(Manifest, content)
        except OSError as error:
            raise self._make_error(f"{MANIFEST_FILE} cannot be read ({error.strerror})") from error
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise self._make_error(f"{MANIFEST_FILE} is not valid ({error})") from error
        if is_unsupported:
            raise InputError(f"{self.path} was written by a newer edgejscc. Upgrade to read it.")

    def read(self, name: str) -> bytes:
        """Return a listed file's content. Raises `InputError` unless it matches its hash."""
        record = self.manifest.files.get(name)
        if record is None:
            raise self._make_error(f"{MANIFEST_FILE} has no hash for {name}")
        try:
            content = self._read_listed_file(name, record)
        except OSError as error:
            raise self._make_error(f"{name} cannot be read ({error.strerror})") from error
        if FileRecord.from_content(content) != record:
            raise self._make_error(f"{name} does not match its hash")
        return content

    def verify(self) -> None:
        """Raise an `InputError` if any listed file or graph is missing or corrupt."""
        graphs = (name for variant in self.manifest.variants for name in variant.graphs.values())
        for name in dict.fromkeys([*self.manifest.files, *graphs]):
            self.read(name)

    def _check_signature(self) -> None:
        try:
            with self.path.open("rb") as file:
                signature = file.read(len(_ZIP_SIGNATURE))
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error
        if signature != _ZIP_SIGNATURE:
            raise InputError(
                f"{self.path} is not a bundle: it is a file, but not a pack. "
                "Pass a bundle's directory, or a file from 'edgejscc pack'."
            )

    def _read_listed_file(self, name: str, record: FileRecord) -> bytes:
        # An update that is in progress, or was killed, has not renamed every file yet.
        pending_name = get_pending_name(name, record)
        if self.path.is_dir() and record.sha256.isalnum():
            with suppress(FileNotFoundError):
                return self._read_bytes(pending_name, record.bytes + 1)
        return self._read_bytes(name, record.bytes + 1)

    def _read_bytes(self, name: str, max_bytes: int) -> bytes:
        if self._is_shipped:
            return read_shipped_file(name)
        if self.path.is_file():
            return read_entry(self.path, name, max_bytes)
        path = self.path / name
        with path.open("rb") as file:
            return file.read(max(0, min(max_bytes, path.stat().st_size)))

    def _make_error(self, cause: str) -> InputError:
        remedy = "Reinstall edgejscc" if self._is_shipped else "Copy or export it again"
        return InputError(f"The bundle {self.path} is corrupt: {cause}. {remedy}.")


def open_bundle(bundle: Bundle | str | Path) -> Bundle:
    """Open the bundle at a path, or return an open one unchanged."""
    return bundle if isinstance(bundle, Bundle) else Bundle(bundle)
