"""The files of SigMF recordings, in a directory or in an archive. Nothing is extracted to disk."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from edgejscc.errors import InputError, summarize_error
from edgejscc.output_guard import get_archive_suffix

MAX_ARCHIVE_MEMBERS = 100_000


class StorageError(InputError):
    """A file of a recording cannot be read. The message names the file."""


class Storage(ABC):
    """Files that are addressed by relative POSIX paths."""

    @abstractmethod
    def get_file(self, name: str) -> Path:
        """Return the file on disk that contains the file `name`."""

    @abstractmethod
    def get_size(self, name: str) -> int | None:
        """Return the size of the regular file `name` in bytes, or None if there is none."""

    @abstractmethod
    def open(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Open the file `name` for reading and seeking. Raises `StorageError` on failure."""

    @abstractmethod
    def convert_errors(self, name: str) -> AbstractContextManager[None]:
        """Raise `StorageError` for a failure to read the file `name` within the block."""


class Directory(Storage):
    """The files in the directory `path`."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def get_file(self, name: str) -> Path:
        return self._path / name

    def get_size(self, name: str) -> int | None:
        with self.convert_errors(name):
            return path.stat().st_size if (path := self.get_file(name)).is_file() else None

    def open(self, name: str) -> IO[bytes]:
        with self.convert_errors(name):
            return self.get_file(name).open("rb")

    @contextmanager
    def convert_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"Cannot read {self.get_file(name)}: {error.strerror}.") from error


class Archive(Storage):
    """The members of the ZIP file, or the plain or compressed tar file, at `path`.

    Attributes:
        sizes: The size in bytes of each regular file. Links and paths that leave the archive's
            root are omitted.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._is_zip = path, get_archive_suffix(path) == ".sigmf.zip"
        self._members: dict[str, Any] = {}
        self.sizes: dict[str, int] = {}
        with self.convert_errors(), self._open_archive() as archive:
            for index, member in enumerate(archive.infolist() if self._is_zip else archive):
                if index == MAX_ARCHIVE_MEMBERS:
                    raise StorageError(f"{path} has over {index} members. Extract it first.")
                if self._is_zip:
                    name, size, is_file = member.filename, member.file_size, not member.is_dir()
                else:
                    name, size, is_file = member.name, member.size, member.isfile()
                member_path = PurePosixPath(name.lstrip("/"))
                if is_file and ".." not in member_path.parts:
                    self._members[str(member_path)], self.sizes[str(member_path)] = member, size

    def get_file(self, name: str) -> Path:
        return self._path

    def get_size(self, name: str) -> int | None:
        return self.sizes.get(name)

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with ExitStack() as stack:
            with self.convert_errors():
                archive = stack.enter_context(self._open_archive())
                open_member = archive.open if self._is_zip else archive.extractfile
                file = stack.enter_context(open_member(self._members[name]))
            yield file

    @contextmanager
    def convert_errors(self, name: str = "") -> Iterator[None]:
        import lzma
        import tarfile
        import zipfile
        import zlib

        format_errors = tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError
        try:
            yield
        # zipfile raises RuntimeError for encryption and for an unsupported compression method.
        except (*format_errors, OSError, EOFError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or summarize_error(error).rstrip(".:")
            raise StorageError(
                f"Cannot read the archive {self._path}: {cause}. Copy it again."
            ) from error

    def _open_archive(self) -> Any:
        import tarfile
        import zipfile

        return zipfile.ZipFile(self._path) if self._is_zip else tarfile.open(self._path)


def find_archive(path: Path) -> Path | None:
    """Return the SigMF archive that is `path`, or of which `path` denotes a member, or None."""
    candidates = filter(get_archive_suffix, (path, *path.parents))
    return next(filter(os.path.isfile, candidates), None)
