"""Read the tensors of a `torch.save` archive, in any pickle protocol, without running its code.

PyTorch's weights-only loader supports only protocol 2, and rejects most configuration objects.
Here each global in the pickle resolves to a class that only records its arguments, so the file
cannot import or call anything. Tensors are then rebuilt from those records and the raw bytes.
"""

from __future__ import annotations

import pickle
import sys
import zipfile
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from edgejscc.errors import InputError, summarize_error

# Nested dicts whose leaves are tensors.
TensorTree = dict[str, Any]
_MAX_DEPTH = 8
_STORAGE_DTYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "ShortStorage": torch.int16,
}


class _Record:
    """The arguments, items and state with which the pickle would have constructed an object."""

    global_name: ClassVar[str]
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    state: Any

    def __new__(cls, *arguments: Any, **_: Any) -> Any:
        record = super().__new__(cls)
        record.arguments, record.entries, record.state = arguments, {}, None
        return record

    def __call__(self, *arguments: Any, **_: Any) -> Any:
        return type(self)(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.entries[len(self.entries)] = value

    add = append


class _RecordingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Record]:
        return type("Record", (_Record,), {"global_name": name})

    def persistent_load(self, storage_id: Any) -> Any:
        return storage_id


def _get_entries(value: Any) -> dict[Any, Any]:
    """Return the items of a dict or a sequence, or else the attributes of an object."""
    if isinstance(value, _Record):
        return value.entries or (value.state if isinstance(value.state, dict) else {})
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}


class _ArchiveReader:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive = archive
        self.root = archive.namelist()[0].partition("/")[0]
        self.storages: dict[str, Tensor] = {}
        self.subtrees: dict[int, TensorTree] = {}
        for entry in archive.infolist():
            if not entry.CRC:  # `torch.serialization.set_crc32_options(False)` writes 0
                del entry.CRC

    def has_entry(self, name: str) -> bool:
        return f"{self.root}/{name}" in self.archive.namelist()

    def read_entry(self, name: str) -> bytes:
        return self.archive.read(f"{self.root}/{name}")

    def read_content(self) -> TensorTree:
        if self.has_entry("byteorder") and self.read_entry("byteorder") != sys.byteorder.encode():
            raise ValueError(f"its byte order is not {sys.byteorder}-endian")
        with self.archive.open(f"{self.root}/data.pkl") as file:
            return self.build_tree(_RecordingUnpickler(file, encoding="latin1").load())

    def build_tensor(self, value: Any) -> Tensor | None:
        name = value.global_name if isinstance(value, _Record) else ""
        if name.startswith("_rebuild_parameter"):
            return self.build_tensor(value.arguments[0])
        if name.startswith("_rebuild_from_type"):  # a subclass, or a tensor with attributes
            return self.build_tensor(value.arguments[0](*value.arguments[2]))
        if not name.startswith("_rebuild_tensor"):
            return None
        (_, storage_class, key, *_), offset, shape, strides = value.arguments[:4]
        if name == "_rebuild_tensor_v3":  # the newer dtypes have no storage class
            dtype = vars(torch)[value.arguments[6].global_name]
        else:
            dtype = _STORAGE_DTYPES[storage_class.global_name]
        if not isinstance(dtype, torch.dtype):
            raise ValueError("a tensor has an invalid dtype")
        if 0 in shape:
            return torch.empty(shape, dtype=dtype)
        if key not in self.storages:
            content = bytearray(self.read_entry(f"data/{key}"))
            self.storages[key] = torch.frombuffer(content, dtype=dtype)
        return self.storages[key].as_strided(shape, strides, offset)

    def build_module_state(self, attributes: dict[Any, Any], depth: int) -> TensorTree:
        """Return the `state_dict` of a pickled `nn.Module` that has these `attributes`."""
        excluded = attributes.get("_non_persistent_buffers_set", ())
        if isinstance(excluded, _Record):  # before protocol 4, a set is a call
            excluded = excluded.arguments[0]
        state = {
            name: tensor
            for group in ("_parameters", "_buffers")
            for name, value in _get_entries(attributes.get(group)).items()
            if name not in excluded and (tensor := self.build_tensor(value)) is not None
        }
        for name, child in _get_entries(attributes["_modules"]).items():
            state |= {f"{name}.{key}": t for key, t in self.build_tree(child, depth).items()}
        return state

    def build_tree(self, value: Any, depth: int = 0) -> TensorTree:
        entries = _get_entries(value)
        if not entries or "param_groups" in entries or depth > _MAX_DEPTH:
            return {}
        if id(value) in self.subtrees:
            return self.subtrees[id(value)]
        self.subtrees[id(value)], tree = {}, {}  # the empty entry terminates a reference cycle
        if "_modules" in entries:
            tree = self.build_module_state(entries, depth)
        else:
            for key, item in entries.items():
                if (tensor := self.build_tensor(item)) is not None:
                    tree[str(key)] = tensor
                elif subtree := self.build_tree(item, depth + 1):
                    tree[str(key)] = subtree
        self.subtrees[id(value)] = tree
        return tree


def read_tensor_tree(path: Path) -> TensorTree:
    """Return the CPU tensors in `path`, nested as in the file. Optimizer states are skipped.

    A pickled module becomes its state dict, and a list becomes a dict with the keys "0", "1", ...

    Raises:
        InputError: If the file is corrupt or is TorchScript.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            reader = _ArchiveReader(archive)
            if not reader.has_entry("constants.pkl"):
                return reader.read_content()
    except Exception as error:  # a malformed pickle can raise any exception type
        raise InputError(
            f"{path} is corrupt or is not a checkpoint: {summarize_error(error)}"
        ) from error
    raise InputError(
        f"{path} is TorchScript, which contains code. If you trust it, convert it with the "
        "PyTorch that saved it: torch.save(torch.jit.load(FILE, 'cpu').state_dict(), 'weights.pt')"
    )
