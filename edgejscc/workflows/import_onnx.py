"""The `import` command: build a bundle from an ONNX encoder and decoder, without PyTorch."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgejscc.bundle import Bundle, Variant
from edgejscc.bundle.conventions import ModelConventions
from edgejscc.bundle.manifest import CONVENTIONS, FILE_NAME_PATTERN, create_manifest
from edgejscc.bundle.writer import (
    InMemoryBundle,
    get_known_answer_size,
    lock_bundle,
    open_existing_bundle,
    require_same_pair,
    serialize_known_answer,
    write_bundle,
)
from edgejscc.enums import Backend, Component, GraphFormat, Precision, TaskType
from edgejscc.errors import EdgeJsccError, InputError, emit_warnings
from edgejscc.evaluation.gate import (
    GATE_CROP,
    REFERENCE_EXECUTION,
    AccuracyGate,
    open_exact_pair,
    split_calibration_images,
)
from edgejscc.evaluation.snr_margins import record_snr_margins
from edgejscc.imaging.patterns import make_test_pattern
from edgejscc.imaging.pixels import from_planar, to_planar
from edgejscc.onnx_import.codec import ExternalCodec, get_fixed_size
from edgejscc.onnx_import.graph import ExternalGraph, describe_ports
from edgejscc.onnx_import.wrapper import wrap_decoder, wrap_encoder
from edgejscc.runtime.execution import ExecutionConfig
from edgejscc.runtime.qualification import record_errors
from edgejscc.runtime.selftest import run_self_test
from edgejscc.tasks.registry import create_task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImportResult:
    """The written bundle, and the measurements and warnings of its diagnosis."""

    bundle: Bundle
    notes: list[str]


def import_pair(
    encoder: str | Path,
    decoder: str | Path,
    output: str | Path,
    *,
    held: Mapping[str, float] = {},
    calib: Path | None = None,
    replace: bool = False,
    **conventions: Any,
) -> ImportResult:
    """Verify two ONNX files against their declared conventions, and write them as a bundle.

    Args:
        encoder: The encoder's ONNX file.
        decoder: The decoder's ONNX file.
        output: The bundle directory. Its name becomes the model's name.
        held: Constant values for graph inputs, by name.
        calib: Images for the SNR margins and the accuracy gate of OpenVINO's bf16.
        replace: Overwrite a bundle that has another pair id.
        **conventions: The fields of `ModelConventions`.

    Raises:
        InputError: If a file is invalid or contradicts `conventions`. Nothing is written.
    """
    directory, paths = Path(output), (Path(encoder), Path(decoder))
    existing = open_existing_bundle(directory)
    if any(path.resolve().parent == directory.resolve() for path in paths):
        raise InputError(
            f"{directory} contains the files to import. Choose another directory with `output`."
        )
    logger.info("Checking the graphs")
    graphs = [ExternalGraph(path, held) for path in paths]
    constant_names = {port.name for graph in graphs for port, _ in graph.constant_inputs}
    if unknown := set(held) - constant_names:
        raise InputError(f"`held` names the input '{min(unknown)}', which neither graph has.")
    if size := get_fixed_size(graphs[0], conventions.get("bands", ModelConventions.bands)):
        conventions["tile"] = size
    codec = ExternalCodec(graphs[0], graphs[1], ModelConventions(**conventions))
    warnings = codec.diagnose()
    bundle = _build_bundle(codec, directory, codec.conventions.get_details(held=dict(held)))
    if existing and not replace:
        require_same_pair(existing, bundle.manifest)
    _verify_wrapping(bundle)
    if calib is None:
        record_snr_margins(bundle, None)
    else:
        max_samples = create_task(bundle.manifest).max_gate_samples
        gate_files = split_calibration_images(calib, max_samples).gate_images
        record_snr_margins(bundle, gate_files)
        warnings += _measure_bf16(bundle, gate_files)
    with lock_bundle(directory):
        if not replace and (existing := open_existing_bundle(directory)):
            require_same_pair(existing, bundle.manifest)
        result = ImportResult(write_bundle(bundle), codec.describe() + warnings)
    emit_warnings(warnings)
    return result


def _verify_wrapping(bundle: InMemoryBundle) -> None:
    for component in open_exact_pair(bundle, REFERENCE_EXECUTION):
        try:
            run_self_test(component)
        except EdgeJsccError as error:
            raise EdgeJsccError(
                f"The imported {component.component} does not match the original, so nothing "
                f"was written. Check that the graph is deterministic. {error}"
            ) from error


def _measure_bf16(bundle: InMemoryBundle, files: list[Path]) -> list[str]:
    """Add the accuracy record of OpenVINO's bf16, or return a warning if it is unavailable."""
    execution = ExecutionConfig(Backend.OPENVINO, Precision.BF16)
    if reason := execution.get_unavailable_reason():
        return [f"bf16 was not measured: {reason}"]
    task, (variant,) = create_task(bundle.manifest), bundle.manifest.variants
    samples = task.load_calibration_samples(files, variant.tile or GATE_CROP)
    record = AccuracyGate(bundle, samples, task.default_max_drop).measure(bundle, execution)
    record = record_errors(bundle, execution, record)
    bundle.put_variant(dataclasses.replace(variant, quality=(record,)))
    return []


def _build_bundle(codec: ExternalCodec, directory: Path, details: dict[str, Any]) -> InMemoryBundle:
    conventions, name = codec.conventions, directory.resolve().name
    models = {Component.ENCODER: wrap_encoder(codec), Component.DECODER: wrap_decoder(codec)}
    # The pair id hashes the original graphs, so it is independent of the wrapper's version.
    digest = hashlib.sha256(json.dumps([CONVENTIONS, details], sort_keys=True).encode())
    for graph in codec.encoder, codec.decoder:
        digest.update(graph.model.graph.SerializeToString(deterministic=True))
    manifest = create_manifest(
        model=name if FILE_NAME_PATTERN.fullmatch(name) else "imported",
        pair_id=digest.hexdigest()[:16],
        weights="imported",
        output=TaskType.RECONSTRUCTION,
        bands=conventions.bands,
        stride=conventions.effective_stride,
        code_channels=codec.code_channels,
        default_cbr=str(codec.cbr),
        cbr_range=(str(codec.cbr), str(codec.cbr)),
        snr_db_range=conventions.snr_db_range,
        interface={component: describe_ports(model) for component, model in models.items()},
        costs=codec.measure_costs(),
        details=details,
    )
    files: dict[str, str] = {component: f"{component}.onnx" for component in Component}
    contents = {files[component]: model.SerializeToString() for component, model in models.items()}
    bundle = InMemoryBundle(directory, manifest)
    bundle.put_variant(Variant(GraphFormat.ONNX, Precision.FP32, files, conventions.tile), contents)
    bundle.put_known_answer(conventions.tile, _build_known_answer(codec))
    return bundle


def _build_known_answer(codec: ExternalCodec) -> bytes:
    """Use the original graphs and NumPy, so that the self-test also verifies the wrappers."""
    conventions = codec.conventions
    height, width = get_known_answer_size(conventions.effective_stride, conventions.tile)
    image = make_test_pattern(height, width, conventions.bands)
    code = codec.encode(to_planar(image))
    values = code.reshape(2, -1).T.ravel() if conventions.iq == "halves" else code.ravel()
    symbols = np.pad(values, (0, values.size % 2)).view(np.complex64)
    symbols /= np.sqrt(np.mean(np.abs(symbols) ** 2))
    decoded = from_planar(codec.decode(code).astype(np.float32))
    return serialize_known_answer(image, codec.snr_db, codec.cbr, symbols, {"decoded": decoded})
