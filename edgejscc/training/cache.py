"""A tensor cache in the run's directory, so that a frozen backbone runs once per image."""

from __future__ import annotations

import hashlib
import json
import logging
import math
import shutil
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgejscc.errors import InputError
from edgejscc.files import atomic_path

logger = logging.getLogger(__name__)

_LENGTH_BYTES = 8


class TensorCache:
    """A memory-mapped sequence of bf16 tensors of any shapes. bf16 represents 0..255 exactly.

    The file holds the values, then the shapes as JSON, then the JSON's length in bytes.
    """

    def __init__(self, path: Path) -> None:
        content = np.memmap(path, np.uint8, "r")
        end = len(content) - _LENGTH_BYTES
        start = end - int.from_bytes(content[end:].tobytes(), "little")
        self._shapes = json.loads(content[start:end].tobytes())
        self._starts = [0, *accumulate(map(math.prod, self._shapes))]
        self._values = np.asarray(content[:start]).view(np.int16)

    def __len__(self) -> int:
        return len(self._shapes)

    def __getitem__(self, index: int) -> Tensor:
        values = self._values[self._starts[index] : self._starts[index + 1]].copy()
        return torch.from_numpy(values).view(torch.bfloat16).reshape(self._shapes[index])


def load_or_build_cache(
    directory: Path, files: Sequence[Path], key: Any, make_entries: Callable[[], Iterable[Tensor]]
) -> TensorCache:
    """Open the cache for `files` and `key`, and build it first if it does not exist.

    Args:
        directory: The directory of the cache file.
        files: The source file of each entry. A changed size or time invalidates the cache.
        key: A JSON value with all other inputs that determine the entries.
        make_entries: Yields the tensors.

    Raises:
        InputError: If the disk has too little free space.
    """
    file_stats = [(str(path), (stat := path.stat()).st_size, stat.st_mtime_ns) for path in files]
    digest = hashlib.sha256(json.dumps([key, file_stats]).encode()).hexdigest()[:16]
    path = directory / f"cache-{digest}.bin"
    if not path.exists():
        shapes: list[list[int]] = []
        with atomic_path(path) as temporary_path, temporary_path.open("wb") as file:
            for tensor in make_entries():
                if not shapes:
                    _check_disk_space(directory, 2 * tensor.numel() * len(files))
                shapes.append(list(tensor.shape))
                if len(shapes) % math.ceil(len(files) / 10) == 0 and len(shapes) <= len(files):
                    logger.info(f"Caching entry {len(shapes)} of {len(files)}")
                file.write(tensor.bfloat16().cpu().contiguous().view(torch.int16).numpy().data)
            index = json.dumps(shapes).encode()
            file.write(index + len(index).to_bytes(_LENGTH_BYTES, "little"))
    return TensorCache(path)


def _check_disk_space(directory: Path, required_bytes: int) -> None:
    if required_bytes > (free_bytes := shutil.disk_usage(directory).free):
        raise InputError(
            f"The cache requires about {required_bytes / 1e9:.1f} GB, but {directory} has "
            f"{free_bytes / 1e9:.1f} GB free. Choose another disk with `output`, a smaller input "
            "size or a later backbone stage."
        )
