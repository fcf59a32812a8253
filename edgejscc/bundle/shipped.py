"""The bundles that are installed with the package, and that `Bundle` opens by model name.

Each is a ZIP archive of the bundle's files. To avoid storing the weights twice, a tensor that is
also in the model's weights file is zeroed in the archive, and `TENSOR_OFFSETS_FILE` has its offset.
"""

from __future__ import annotations

import json
import os
from collections.abc import Container, Mapping
from pathlib import Path

from edgejscc.bundle.archive import MAX_PACK_BYTES, read_entry, write_archive

SHIPPED_BUNDLE_NAME = "starjscc-edge"
WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "models" / "weights"
SHIPPED_ARCHIVE = WEIGHTS_DIRECTORY / f"{SHIPPED_BUNDLE_NAME}.bundle.zip"
TENSOR_OFFSETS_FILE = "tensor-offsets.json"
# A smaller tensor costs more as an offset than as data.
_MIN_TENSOR_BYTES = 1024


def is_shipped_name(path: Path) -> bool:
    """Return whether `path` names the shipped bundle. An existing file or directory never does."""
    return str(path) == SHIPPED_BUNDLE_NAME and not os.path.lexists(path)


def _read_float32_tensors(names: Container[str] | None = None) -> dict[str, bytes]:
    """Return each large FP16 tensor of the weights file by name, as little-endian FP32.

    If `names` is given, only those tensors are converted.
    """
    import numpy as np

    content = (WEIGHTS_DIRECTORY / f"{SHIPPED_BUNDLE_NAME}.safetensors").read_bytes()
    # The safetensors layout: the header's length in 8 bytes, the JSON header, the data.
    data_offset = 8 + int.from_bytes(content[:8], "little")
    data, tensors = memoryview(content)[data_offset:], {}
    for name, entry in json.loads(content[8:data_offset]).items():
        is_requested = names is None or name in names
        if is_requested and name != "__metadata__" and entry["dtype"] == "F16":
            values = np.frombuffer(data[slice(*entry["data_offsets"])], "<f2")
            tensors[name] = values.astype("<f4").tobytes()
    return {name: tensor for name, tensor in tensors.items() if len(tensor) >= _MIN_TENSOR_BYTES}


def read_shipped_file(name: str) -> bytes:
    """Return the shipped bundle's file `name`, byte for byte as it was exported."""
    content = read_entry(SHIPPED_ARCHIVE, name, MAX_PACK_BYTES)
    offsets = json.loads(read_entry(SHIPPED_ARCHIVE, TENSOR_OFFSETS_FILE, MAX_PACK_BYTES))[name]
    if not offsets:
        return content
    restored = bytearray(content)
    for tensor_name, tensor in _read_float32_tensors(offsets).items():
        offset = offsets[tensor_name]
        restored[offset : offset + len(tensor)] = tensor
    return bytes(restored)


def write_shipped_archive(path: Path, contents: Mapping[str, bytes]) -> None:
    """Write a bundle's files, given by name, in the format that `read_shipped_file` reads."""
    tensors = _read_float32_tensors()
    entries: dict[str, bytes] = {}
    offsets: dict[str, dict[str, int]] = {}
    for name, content in contents.items():
        stripped, offsets[name] = bytearray(content), {}
        for tensor_name, tensor in tensors.items():
            if (offset := stripped.find(tensor)) >= 0:
                stripped[offset : offset + len(tensor)] = bytes(len(tensor))
                offsets[name][tensor_name] = offset
        entries[name] = bytes(stripped)
    write_archive(path, entries | {TENSOR_OFFSETS_FILE: json.dumps(offsets).encode()})
