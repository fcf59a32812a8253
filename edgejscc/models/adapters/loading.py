"""Convert an adapter, in a file or in memory, to a verified `Codec` with loaded weights."""

from __future__ import annotations

import ast
import copy
import dataclasses
import hashlib
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from edgejscc.bundle.manifest import FILE_NAME_PATTERN
from edgejscc.errors import InputError, emit_warnings
from edgejscc.models.adapters.adapter import Adapter
from edgejscc.models.adapters.codec import AdaptedCodec, ExternalCodec
from edgejscc.models.adapters.compatibility import use_eager_replacements
from edgejscc.models.adapters.diagnosis import describe_layout, diagnose_adapter, measure_layout
from edgejscc.models.adapters.external import ForceCpuMode, wrap_external_errors
from edgejscc.models.adapters.forward_check import check_forward
from edgejscc.models.adapters.rate_map import RateMapCodec
from edgejscc.models.base import Provenance
from edgejscc.models.checkpoint import load_strictly, read_checkpoint
from edgejscc.models.state_dicts import PROFILER_BUFFERS

_SPEC_PATTERN = re.compile(
    r"(?P<file>.+\.py)(:(?P<function>[^:(]*)(?P<arguments>\(.*)?)?", re.IGNORECASE
)


def is_adapter(name: str) -> bool:
    """Return whether a model name has the form FILE.py or FILE.py:FUNCTION."""
    return _SPEC_PATTERN.fullmatch(name) is not None


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"The adapter {path} does not exist, or is not a file.")
    path = path.resolve()
    # As for a script, the adapter can import modules from its directory.
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    module = ModuleType("adapter_" + hashlib.sha256(bytes(path)).hexdigest()[:8])
    module.__file__, sys.modules[module.__name__] = str(path), module
    with wrap_external_errors(f"Importing {path.name}"):
        exec(compile(importlib.util.decode_source(path.read_bytes()), path, "exec"), vars(module))
    return module


def _parse_keywords(text: str) -> dict[str, Any]:
    """Parse "(NAME=LITERAL, ...)" without evaluating code."""
    try:
        call: Any = ast.parse(f"function{text}", mode="eval").body
        if call.args or not isinstance(call.func, ast.Name):
            raise ValueError(text)
        return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (AttributeError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(
            f"Invalid adapter arguments {text}. Expected keywords with literal values, such as "
            "build(channels=32, tile=(256, 256))."
        ) from error


def load_adapter(
    spec: str, checkpoint: str | Path | None = None, random_weights: bool = False
) -> ExternalCodec:
    """Execute an adapter file and pass its `Adapter` to `adapt`, with the other arguments.

    Args:
        spec: "FILE.py:FUNCTION", where the function returns an `Adapter`. The default is `build`.
            It may have literal keyword arguments, as in "FILE.py:build(channels=32)".
    """
    match = _SPEC_PATTERN.fullmatch(spec)
    if match is None:
        raise InputError(f"Invalid adapter '{spec}'. Expected FILE.py:FUNCTION.")
    path, function = Path(match["file"]), match["function"] or "build"
    keywords = _parse_keywords(match["arguments"] or "()")
    # Seeded, so that exports of the same untrained model can share a bundle.
    with torch.random.fork_rng(devices=[]), ForceCpuMode(), use_eager_replacements():
        torch.manual_seed(0)
        build = getattr(_import_file(path), function, None)
        if not callable(build):
            raise InputError(f"{path} has no function '{function}'.")
        with wrap_external_errors(f"{function}() in {path.name}"):
            adapter = build(**keywords)
    if not isinstance(adapter, Adapter):
        raise InputError(
            f"{function}() in {path} returned {type(adapter).__name__}. "
            "It must return an edgejscc.models.adapters.Adapter."
        )
    name = adapter.name or re.sub(r"[^A-Za-z0-9]+", "-", path.stem).strip("-")[:100]
    return adapt(dataclasses.replace(adapter, name=name), checkpoint, random_weights)


def _get_weights_source(
    adapter: Adapter, checkpoint: str | Path | None, random_weights: bool
) -> str:
    if checkpoint is not None:
        return "checkpoint"
    if not (adapter.trained or random_weights):
        raise InputError(
            "The adapter's model has no weights loaded. Pass `checkpoint`, or declare trained=True "
            "if the modules are already trained. `random_weights` exports an untrained model."
        )
    return "random" if random_weights else "adapter"


def _load_checkpoint(root_module: nn.Module, path: Path, ignored_buffers: tuple[str, ...]) -> None:
    suffixes = tuple(f".{name}" for name in (*ignored_buffers, *PROFILER_BUFFERS))
    for key, buffer in list(root_module.named_buffers(remove_duplicate=False)):
        if f".{key}".endswith(suffixes):
            parent_name, _, name = key.rpartition(".")
            root_module.get_submodule(parent_name).register_buffer(name, buffer, persistent=False)
    state = read_checkpoint(path).state
    state = {key: tensor for key, tensor in state.items() if not f".{key}".endswith(suffixes)}
    load_strictly(root_module, state, path)


@torch.no_grad()
def adapt(
    adapter: Adapter, checkpoint: str | Path | None = None, random_weights: bool = False
) -> ExternalCodec:
    """Return a verified copy of the adapter's model, for `workflows.export.export`.

    The result's `notes` has the measured CBR and any warnings. The warnings are also issued as
    `EdgeJsccWarning`.

    Args:
        checkpoint: A safetensors or `torch.save` file that matches `adapter.model`. FILE:KEY
            selects one of several state dicts in it.
        random_weights: Accept an untrained model, which every report then labels.

    Raises:
        InputError: If the weights do not load, or the model contradicts the adapter.
    """
    source = _get_weights_source(adapter, checkpoint, random_weights)
    name = adapter.name or "adapted"
    if not FILE_NAME_PATTERN.fullmatch(name):
        raise InputError(f"The name '{name}' may contain only letters, digits, '.', '_' and '-'.")
    with wrap_external_errors("Copying the model"), ForceCpuMode():
        adapter = copy.deepcopy(adapter)
    root_module = adapter.get_root_module()
    for module in root_module, adapter.encoder, adapter.decoder:
        module.cpu().float().eval()
    if checkpoint is not None:
        required = {*adapter.encoder.parameters(), *adapter.decoder.parameters()}
        if not required.issubset(root_module.parameters()):
            raise InputError(
                "The adapter's encoder or decoder has weights outside its model, which the "
                "checkpoint would leave random. Pass submodules of that model."
            )
        _load_checkpoint(root_module, Path(checkpoint), tuple(adapter.ignored_buffers))
    if adapter.after_loading:
        with wrap_external_errors("The adapter's after_loading"), ForceCpuMode():
            adapter.after_loading(root_module)
    codec: ExternalCodec
    if adapter.rate_levels:
        codec = RateMapCodec(name, adapter).eval()
        codec.provenance = Provenance(source)
        warnings = codec.diagnose(adapter)
    else:
        codec = AdaptedCodec(name, adapter, measure_layout(adapter)).eval()
        codec.provenance, codec.notes = Provenance(source), describe_layout(codec.layout)
        warnings = diagnose_adapter(adapter, codec)
    codec.notes += warnings
    if adapter.forward:
        codec.notes.append(check_forward(adapter, codec))
    emit_warnings(warnings, stacklevel=3)  # one frame is `torch.no_grad`
    return codec
