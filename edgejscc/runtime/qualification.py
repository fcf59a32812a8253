"""The known-answer test that automatic selection requires for a reduced precision.

It applies where this machine's arithmetic differs from what the accuracy gate measured.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import json
import math
from collections.abc import Mapping
from typing import cast

import numpy as np

from edgejscc import __version__
from edgejscc.bundle import AccuracyRecord, Bundle, Manifest, Variant
from edgejscc.enums import Backend, Component, GraphFormat, Precision
from edgejscc.errors import InputError
from edgejscc.records import to_json
from edgejscc.runtime.backends import tensorrt
from edgejscc.runtime.backends.disk_cache import CacheEntry
from edgejscc.runtime.environment import Environment, get_environment
from edgejscc.runtime.execution import ExecutionConfig
from edgejscc.runtime.known_answers import TEST_PATTERN_CASE, KnownAnswers, load_known_answers
from edgejscc.runtime.pair import open_component
from edgejscc.runtime.selftest import compute_error, get_tolerance
from edgejscc.tasks.registry import create_task

# The error may be this multiple of the error in the arithmetic that the gate measured.
MAX_ERROR_RATIO = 1.25
# A relative error up to this passes at any ratio. starjscc-edge in INT8 has 0.02.
NEGLIGIBLE_CODEC_ERROR = 0.01
# The same for a task model's mean. cam-eurosat-edge in INT8 has 0.02, or 0.27 if it saturates.
NEGLIGIBLE_TASK_ERROR = 0.05
_OPENVINO_BF16 = ExecutionConfig(Backend.OPENVINO, Precision.BF16)


def _get_variant(bundle: Bundle, execution: ExecutionConfig) -> Variant:
    return cast(Variant, execution.get_variant(bundle.manifest))


def measure_errors(
    bundle: Bundle, component: Component, execution: ExecutionConfig, cases: KnownAnswers
) -> dict[str, float]:
    """Return the relative error of `component` on `execution`, by case name."""
    loaded = open_component(bundle, component, execution, threads=1)
    return {name: compute_error(loaded, answer) for name, answer in cases.items()}


def record_errors(
    bundle: Bundle, execution: ExecutionConfig, record: AccuracyRecord
) -> AccuracyRecord:
    """Return `record` with the known-answer errors of `execution`, for other machines to match."""
    variant = _get_variant(bundle, execution)
    cases = load_known_answers(bundle, variant.tile)
    errors = {
        str(component): {
            name: round(error, 6)
            for name, error in measure_errors(bundle, component, execution, cases).items()
            if math.isfinite(error)
        }
        for component in map(Component, variant.graphs)
        if execution.can_run(bundle.manifest, component)
    }
    return dataclasses.replace(record, known_answer_errors=errors)


def _uses_measured_bf16(manifest: Manifest, execution: ExecutionConfig) -> bool:
    """Return whether `execution` computes in bf16, and the accuracy gate's run did too."""
    # A bundle has a bf16 record only if OpenVINO's other records also included bf16.
    return (
        execution.backend == Backend.OPENVINO
        and _OPENVINO_BF16.get_accuracy_record(manifest) is not None
        and not _OPENVINO_BF16.get_unavailable_reason()
    )


def _get_baseline_errors(
    bundle: Bundle, component: Component, execution: ExecutionConfig, cases: KnownAnswers
) -> Mapping[str, float]:
    """Return the recorded errors, or else those of the same graph in ONNX Runtime on the CPU.

    That is the run on which export accepted the graph. The result is empty if neither exists.
    """
    manifest, variant = bundle.manifest, _get_variant(bundle, execution)
    record = execution.get_accuracy_record(manifest)
    if record and component in record.known_answer_errors:
        return record.known_answer_errors[component]
    baseline = ExecutionConfig(Backend.ONNXRUNTIME, execution.precision)
    if (
        execution in (baseline, _OPENVINO_BF16)
        or variant.format == GraphFormat.TFLITE
        or baseline.get_unavailable_reason()
        or _uses_measured_bf16(manifest, execution)
    ):
        return {}
    # A TensorRT variant's graphs are ONNX too.
    onnx_bundle = copy.copy(bundle)
    onnx_variant = dataclasses.replace(variant, format=GraphFormat.ONNX)
    onnx_bundle.manifest = dataclasses.replace(manifest, variants=(onnx_variant,))
    return measure_errors(onnx_bundle, component, baseline, cases)


def _run_test(bundle: Bundle, component: Component, execution: ExecutionConfig) -> str:
    """Return the cause of the failure, or an empty string."""
    cases = load_known_answers(bundle, _get_variant(bundle, execution).tile)
    errors = measure_errors(bundle, component, execution, cases)
    baseline = _get_baseline_errors(bundle, component, execution, cases)
    pairs = np.array([(errors[name], baseline[name]) for name in errors if name in baseline])
    min_limit = NEGLIGIBLE_CODEC_ERROR
    # The error of a prediction, unlike that of an image, is stable only as a mean over the cases.
    if len(pairs) and not create_task(bundle.manifest).preserves_shape:
        pairs, min_limit = pairs.mean(axis=0, keepdims=True), NEGLIGIBLE_TASK_ERROR
    checks = [(errors[TEST_PATTERN_CASE], get_tolerance(bundle.manifest, execution.precision))]
    for error, baseline_error in pairs:
        checks.append((error, max(MAX_ERROR_RATIO * baseline_error, min_limit)))
    for error, limit in checks:
        if not error <= limit:
            return f"relative error {error:.2g} exceeds {limit:.2g}"
    return ""


def _get_cache_entry(
    bundle: Bundle, component: Component, execution: ExecutionConfig, environment: Environment
) -> CacheEntry:
    variant = _get_variant(bundle, execution)
    key = [__version__, component, execution, environment, variant, bundle.manifest.files]
    if execution.backend == Backend.TENSORRT:  # each build selects different kernels
        engine_entry = tensorrt.get_engine_entry(bundle.read(variant.graphs[component]))
        key.append(engine_entry.path.stat().st_mtime_ns)
    return CacheEntry(".known-answer", json.dumps(to_json(key)))


def get_rejection_reason(
    bundle: Bundle, component: Component, execution: ExecutionConfig
) -> str | None:
    """Return why `component` must not use the reduced-precision `execution` by default, or None.

    The test is skipped if the accuracy gate ran in this environment. Its result is cached on disk.
    """
    record = execution.get_accuracy_record(bundle.manifest)
    environment = get_environment(execution)
    if record and environment == (record.device, record.compute_precision, record.engine_version):
        return None
    entry = _get_cache_entry(bundle, component, execution, environment)
    if (cause := entry.read()) is None:
        cause = _run_test(bundle, component, execution).encode()
        with contextlib.suppress(InputError):  # with a read-only cache, each process tests again
            entry.write(cause)
    if not cause:
        return None
    return (
        f"{execution} failed the {component}'s known-answer test on this machine: {cause.decode()}"
    )
