"""Checkpoint files: safetensors with the model's metadata, or a PyTorch state dict."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from edgejscc.errors import InputError, summarize_error
from edgejscc.files import write_atomically
from edgejscc.models.base import PAIR_ID_VERSION, Codec
from edgejscc.models.quantization import get_quantized_state
from edgejscc.models.state_dicts import State, select_state, split_checkpoint_key
from edgejscc.models.torch_archive import read_tensor_tree

FORMAT_VERSION = 1
# The key segments that DataParallel and torch.compile insert, at any depth of a model.
_WRAPPER_NAMES = ("module", "_orig_mod")
_LFS_POINTER = b"version https://git-lfs"
_LEGACY_MAGIC_NUMBER = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's content. A file from another program has only `state`."""

    state: dict[str, Tensor]
    model: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    int8_scales: dict[str, float] = field(default_factory=dict)
    pair_id_version: int = 1
    psnr_coefficients: tuple[float, ...] = ()


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, Any]) -> None:
    """Atomically write a safetensors file with `metadata`, which holds JSON values."""
    cpu_tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    text = json.dumps({"format_version": FORMAT_VERSION, **metadata})
    write_atomically(path, save(cpu_tensors, metadata={"edgejscc": text}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the metadata of a safetensors file, or raise `InputError`."""
    try:
        with safe_open(path, framework="pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            metadata = json.loads((file.metadata() or {}).get("edgejscc", "{}"))
    except (SafetensorError, OSError, ValueError) as error:
        raise InputError(
            f"{path} is damaged or is not safetensors: {summarize_error(error)}"
        ) from error
    is_newer_format = metadata.get("format_version", 0) > FORMAT_VERSION
    if is_newer_format or metadata.get("pair_id_version", 1) > PAIR_ID_VERSION:
        raise InputError(f"{path} was written by a newer edgejscc. Upgrade to read it.")
    return tensors, metadata


def save_checkpoint(model: Codec, path: Path, dtype: torch.dtype = torch.float32) -> None:
    """Write the weights of `model` as `dtype`, with the metadata that `models.load` reads."""
    state, learned_scales = get_quantized_state(model)
    metadata = {
        "model": model.name,
        "config": dataclasses.asdict(model.config),
        "int8_scales": learned_scales or model.provenance.int8_scales,
        "pair_id_version": model.provenance.pair_id_version,
        "psnr_coefficients": model.provenance.psnr_coefficients,
    }
    # Integers keep their dtype, because BatchNorm's batch count would overflow FP16.
    converted = {
        k: value.to(dtype) if value.is_floating_point() else value for k, value in state.items()
    }
    write_tensors(path, converted, metadata)


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a safetensors or PyTorch checkpoint without executing pickled code.

    Args:
        path: The file, or FILE:KEY to select one of several state dicts in it.

    Raises:
        InputError: If the file is missing, corrupt, ambiguous or in an unsupported format.
    """
    path, key = split_checkpoint_key(path)
    if not path.is_file():
        raise InputError(f"The checkpoint {path} does not exist, or is not a file.")
    with path.open("rb") as file:
        signature = file.read(len(_LFS_POINTER))
    if signature == _LFS_POINTER:
        raise InputError(f"{path} is a Git LFS pointer, and not the weights. Run 'git lfs pull'.")
    if _LEGACY_MAGIC_NUMBER in signature:
        raise InputError(
            f"{path} has the format of PyTorch before 1.6, which PyTorch no longer reads safely. "
            "If you trust it, convert it: "
            "torch.save(torch.load(FILE, 'cpu', weights_only=False), 'weights.pt')"
        )
    # A safetensors file starts with a 64-bit length and a JSON object, regardless of its suffix.
    if signature[5:9] != b"\0\0\0{":
        return Checkpoint(select_state(read_tensor_tree(path), path, key))
    state, metadata = read_tensors(path)
    return Checkpoint(
        select_state(state, path, key),
        metadata.get("model"),
        metadata.get("config", {}),
        metadata.get("int8_scales", {}),
        metadata.get("pair_id_version", 1),
        tuple(metadata.get("psnr_coefficients", ())),
    )


def _strip_wrappers(key: str) -> str:
    *parents, leaf = key.split(".")
    return ".".join([*(part for part in parents if part not in _WRAPPER_NAMES), leaf])


def _find_key_prefix(actual: Collection[str], expected: Collection[str], path: Path) -> str:
    """Return the prefix of the `expected` keys in `actual`, such as Lightning's "model."."""
    prefixes = {key[: match.end()] for key in actual for match in re.finditer(r"\.", key)}
    match_counts = {
        prefix: sum(prefix + key in actual for key in expected)
        for prefix in ["", *sorted(prefixes)]
        if prefix.count(".") <= 3
    }
    max_count = max(match_counts.values())
    best = [prefix for prefix, count in match_counts.items() if count == max_count]
    if best[0] and len(best) > 1 and max_count == len(expected):
        raise InputError(
            f"{path} holds several models that match, under '{best[0]}' and '{best[1]}'. "
            f"Select one by appending its key to the file name, as in {path}:{best[0][:-1]}"
        )
    return best[0]


def _match_keys(expected: Mapping[str, Tensor], state: Mapping[str, Tensor], path: Path) -> State:
    """Return `state` with its keys renamed to those of `expected`."""
    model_keys = {_strip_wrappers(key): key for key in expected}
    stripped = {_strip_wrappers(key): tensor for key, tensor in state.items()}
    # Stripped keys collide if a layer is itself named "module".
    if len(model_keys) < len(expected) or len(stripped) < len(state):
        model_keys, stripped = {key: key for key in expected}, dict(state)
    prefix = _find_key_prefix(stripped, model_keys, path)
    unprefixed = {
        key.removeprefix(prefix): t for key, t in stripped.items() if key.startswith(prefix)
    }
    matched = {model_keys.get(key, key): tensor for key, tensor in unprefixed.items()}
    # Safetensors stores a tied tensor under only one of its keys.
    by_id = {id(expected[key]): tensor for key, tensor in matched.items() if key in expected}
    tied = {key: by_id[id(tensor)] for key, tensor in expected.items() if id(tensor) in by_id}
    return tied | matched


def load_weights(model: nn.Module, path: str | Path) -> None:
    """Load a checkpoint into `model`, ignoring wrapper prefixes such as "module." in its keys.

    Args:
        model: Any PyTorch module.
        path: A safetensors file or a PyTorch checkpoint.

    Raises:
        InputError: If the file is unreadable, or a tensor is missing, unexpected or invalid.
    """
    load_strictly(model, read_checkpoint(Path(path)).state, Path(path))


def load_strictly(model: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    """Load all of `state`, or raise an `InputError` that names `path` and the mismatched keys."""
    expected = model.state_dict(keep_vars=True)
    state = _match_keys(expected, state, path)
    errors = {
        "missing": [key for key in expected if key not in state],
        "unexpected": [key for key in state if key not in expected],
        "of another shape": [
            f"{key} is {list(state[key].shape)}, not {list(value.shape)}"
            for key, value in expected.items()
            if key in state and state[key].shape != value.shape
        ],
        # An attention mask may legitimately contain -inf.
        "not finite": [
            key
            for key, value in state.items()
            if not value.isfinite().all() and not (key in expected and expected[key].isinf().any())
        ],
    }
    summary = "; ".join(
        f"{len(keys)} {category} ({', '.join(keys[:3])}{', ...' if len(keys) > 3 else ''})"
        for category, keys in errors.items()
        if keys
    )
    if summary:
        raise InputError(f"The tensors of {path} do not fit the model: {summary}. Check `model`.")
    model.load_state_dict(state)
