"""Atomic file writes, directory locks and file digests."""

from __future__ import annotations

import functools
import hashlib
import os
import platform
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from edgejscc.errors import InputError
from edgejscc.output_guard import active_guard

# A directory lock is local to one host, so a host removes only its own temporary directories.
_TEMPORARY_PREFIX = f".{zlib.crc32(os.fsencode(platform.node())):08x}-"
_TEMPORARY_SUFFIX = ".partial"
_CHUNK_BYTES = 2**20


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the file's content, in hexadecimal."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def write_durably(path: Path, content: bytes) -> None:
    """Write `content` to `path` and fsync it. The write is not atomic."""
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def sync_directory(directory: Path) -> None:
    """Flush the directory's entries, on file systems that support it."""
    with suppress(OSError), _open_directory(directory) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _open_directory(directory: Path) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY | getattr(os, "O_DIRECTORY", 0))
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _acquire_lock(descriptor: int, blocking: bool) -> None:
    """Raise `BlockingIOError` if another process has the lock, or `OSError` if unsupported."""
    if sys.platform == "win32":
        raise OSError("Windows has no directory locks")
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))


@contextmanager
def lock_directory(directory: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Create `directory` if it is missing, and hold an exclusive lock on it. Not reentrant.

    `on_wait` is called before blocking on another holder. The lock ends with its process. Where
    the file system has no locks, the block runs unlocked.
    """
    while True:
        directory.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                descriptor = stack.enter_context(_open_directory(directory))
                try:
                    _acquire_lock(descriptor, blocking=False)
                except BlockingIOError:
                    on_wait()
                    _acquire_lock(descriptor, blocking=True)
                # The previous holder may have removed the directory.
                if not os.path.samestat(os.fstat(descriptor), directory.stat()):
                    continue
            except FileNotFoundError:
                continue
            except OSError:
                pass
            yield
            return


@functools.lru_cache(maxsize=1024)
def _remove_stale_directories(parent: Path) -> None:
    """Remove the temporary directories of killed processes. The cache limits this to one scan."""
    for path in parent.glob(f"{_TEMPORARY_PREFIX}*{_TEMPORARY_SUFFIX}"):
        with suppress(OSError), _open_directory(path) as descriptor:
            _acquire_lock(descriptor, blocking=False)
            shutil.rmtree(path)


@contextmanager
def _create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Yield a hidden directory, locked while in use to distinguish it from stale ones."""
    _remove_stale_directories(parent.absolute())
    directory = parent / f"{_TEMPORARY_PREFIX}{os.urandom(6).hex()}{_TEMPORARY_SUFFIX}"
    try:
        with lock_directory(directory):
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _commit_files(moves: dict[Path, Path]) -> None:
    """Rename each key to its value. An interrupt takes effect after the last rename."""
    try:
        for source, target in moves.items():
            source.replace(target)
    except KeyboardInterrupt:
        for source in filter(Path.exists, moves):
            source.replace(moves[source])
        raise


@contextmanager
def atomic_paths(*targets: Path) -> Iterator[list[Path]]:
    """Yield a temporary path for each target, and rename them in order if the block succeeds.

    The `targets` must have one parent. If the active `OutputGuard` rejects one, none is written.
    """
    directory, guard = targets[0].parent, active_guard.get()
    try:
        for target in targets:
            if target.exists() and not target.is_file():
                file_type = "a directory" if target.is_dir() else "a device or pipe"
                raise InputError(f"Cannot write {target}: it is {file_type}. Specify a file name.")
        with _create_temporary_directory(directory) as temporary:
            # The suffix is kept, because writers choose the format by it.
            moves = {
                temporary / f".{index}{path.suffix}": path for index, path in enumerate(targets)
            }
            yield list(moves)
            for source in moves:
                with source.open("rb+") as file:
                    os.fsync(file.fileno())
            with lock_directory(directory) if guard else nullcontext():
                if guard:
                    for source, target in moves.items():
                        guard.check_target(target, source)
                _commit_files(moves)
    except OSError as error:
        raise InputError(f"Cannot write {targets[0]}: {error.strerror or error}.") from error


@contextmanager
def atomic_path(target: str | Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `target` if the block succeeds."""
    with atomic_paths(Path(target)) as (temporary,):
        yield temporary


def write_atomically(target: str | Path, content: str | bytes) -> None:
    """Write `content` atomically. Text is UTF-8, with "?" for the surrogates in file names."""
    with atomic_path(target) as temporary:
        temporary.write_bytes(
            content.encode(errors="replace") if isinstance(content, str) else content
        )
