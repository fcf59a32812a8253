"""Checks one GPU path or baseline. `verify` runs it as a subprocess, since a backend may crash."""

from __future__ import annotations

import dataclasses
import json
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from edgejscc.bench.verification import GraphSource, Outcome, VerificationRow
from edgejscc.bench.worker import BenchJob, load_component
from edgejscc.bundle import AccuracyRecord, Bundle, Variant
from edgejscc.enums import Backend, Component, Device, Precision
from edgejscc.errors import EdgeJsccError, InputError, summarize_error
from edgejscc.evaluation.gate import GATE_CROP, AccuracyGate
from edgejscc.records import from_json, to_json
from edgejscc.runtime.backends.base import Arrays
from edgejscc.runtime.backends.tensorrt_builder import has_fp16_flag
from edgejscc.runtime.engines import build_engines
from edgejscc.runtime.execution import ExecutionConfig, open_session
from edgejscc.runtime.graph_inputs import make_graph_inputs, measure_median_ms
from edgejscc.runtime.pair import get_reference_execution, open_component
from edgejscc.runtime.qualification import get_rejection_reason
from edgejscc.runtime.selftest import TOLERANCES, run_self_test
from edgejscc.tasks.base import compute_relative_error
from edgejscc.tasks.registry import create_task
from edgejscc.workflows import gpu_baselines

if TYPE_CHECKING:
    from edgejscc.models.base import Codec

PYTORCH = "pytorch"
# The (H, W) in pixels on which the PyTorch model is compared with the bundle.
_PROBE_SIZE = (128, 128)
# A baseline may be as inexact as our least exact precision.
MAX_BASELINE_ERROR = TOLERANCES[Precision.INT8]


class CheckSkippedError(EdgeJsccError):
    """The check cannot run on this machine, which is not a failure."""


@dataclass(frozen=True)
class CheckSettings:
    """What all checks of one run share.

    Attributes:
        size: The (H, W) in pixels that is timed.
        seconds: The minimum duration of each timing.
        is_scored: Whether the accuracy gate runs, on `images` or else on the sample photographs.
        model: The name or adapter of the PyTorch model, or None for the manifest's name.
        export_directory: Holds the plain exports, which the first baseline to need them writes.
    """

    bundle: str
    components: tuple[Component, ...]
    size: tuple[int, int]
    seconds: float
    is_scored: bool
    images: tuple[str, ...]
    model: str | None
    checkpoint: str | None
    export_directory: str


@dataclass(frozen=True)
class Check:
    """One row for each component. `backend` is a `Backend` or `PYTORCH`."""

    source: GraphSource
    backend: str
    precision: Precision
    settings: CheckSettings

    def make_row(self, component: Component, outcome: Outcome, **values: Any) -> VerificationRow:
        """Return the row of `component`, with the fields in `values`."""
        names = self.source, self.backend, self.precision
        return VerificationRow(*names, component, outcome, **values)

    @property
    def execution(self) -> ExecutionConfig:
        """The execution configuration, for any backend but `PYTORCH`."""
        return ExecutionConfig(Backend(self.backend), self.precision, Device.CUDA)


def _check_bundle_component(check: Check, bundle: Bundle, component: Component) -> VerificationRow:
    """Build, self-test and time `component`, as `encode` and `decode` run it."""
    execution, settings, uses_cuda_graph = check.execution, check.settings, None
    if execution.backend == Backend.TENSORRT:
        (result,) = build_engines(bundle, execution.precision, [component])
        uses_cuda_graph = result.latency.uses_cuda_graph
    error = run_self_test(open_component(bundle, component, execution))
    reason = None
    if execution.precision != Precision.FP32:
        reason = get_rejection_reason(bundle, component, execution)
    inputs = make_graph_inputs(bundle.manifest, component, settings.size)
    graph_name = cast(Variant, execution.get_variant(bundle.manifest)).graphs[component]
    with open_session(bundle.read(graph_name), execution) as session:
        network_ms = measure_median_ms(lambda: session.run(inputs), settings.seconds)
    job = BenchJob(settings.bundle, component, execution, settings.size, None, None, 0)
    return check.make_row(
        component,
        Outcome.FAILED if reason else Outcome.PASSED,
        relative_error=error,
        network_ms=network_ms,
        end_to_end_ms=measure_median_ms(load_component(job)[0], settings.seconds),
        uses_cuda_graph=uses_cuda_graph,
        message=reason or "",
    )


def _measure_accuracy(check: Check, bundle: Bundle) -> AccuracyRecord:
    variant = cast(Variant, check.execution.get_variant(bundle.manifest))
    files = list(map(Path, check.settings.images)) or None
    max_drop = create_task(bundle.manifest).default_max_drop
    gate = AccuracyGate.from_files(bundle, files, variant.tile, GATE_CROP, max_drop)
    return gate.measure(bundle, check.execution)


def _load_model(settings: CheckSettings, bundle: Bundle) -> Codec:
    """Return the PyTorch model with the bundle's weights, or raise `CheckSkippedError`."""
    if not find_spec("torch"):
        raise CheckSkippedError("PyTorch is not installed.")
    from edgejscc import models
    from edgejscc.models.adapters import is_adapter

    hint = "Pass the bundle's `model` and `checkpoint`."
    # Loading an adapter executes its file, so only the user may name one.
    if settings.model is None and is_adapter(bundle.manifest.model):
        raise CheckSkippedError(hint)
    try:
        model = models.load(settings.model or bundle.manifest.model, settings.checkpoint)
    except InputError as error:
        raise CheckSkippedError(f"{hint} {error}") from error
    inputs = make_graph_inputs(bundle.manifest, Component.ENCODER, _PROBE_SIZE)
    expected = _run_reference(bundle, Component.ENCODER, inputs)["code"]
    with gpu_baselines.load_in_pytorch(model.encoder, Precision.FP32, inputs, "cpu") as run_once:
        if not compute_relative_error(run_once()[0], expected) <= TOLERANCES[Precision.FP32]:
            raise CheckSkippedError(f"The model's outputs differ from the bundle's. {hint}")
    return model


def _get_plain_export_path(settings: CheckSettings, component: Component) -> Path:
    return Path(settings.export_directory, f"{component}.onnx")


def write_plain_exports(settings: CheckSettings) -> None:
    """Export each component into `settings.export_directory`, or raise `CheckSkippedError`."""
    bundle = Bundle(settings.bundle)
    model = _load_model(settings, bundle)
    for component in settings.components:
        inputs = make_graph_inputs(bundle.manifest, component, settings.size)
        path = _get_plain_export_path(settings, component)
        gpu_baselines.write_plain_export(model, component, inputs, path)


def _read_fp32_graph(bundle: Bundle, component: Component) -> bytes:
    variant = cast(Variant, get_reference_execution().get_variant(bundle.manifest))
    return bundle.read(variant.graphs[component])


def _run_reference(bundle: Bundle, component: Component, inputs: Arrays) -> Arrays:
    with open_session(_read_fp32_graph(bundle, component), get_reference_execution()) as session:
        return {name: array.copy() for name, array in session.run(inputs).items()}


def _load_baseline(
    check: Check, bundle: Bundle, component: Component, inputs: Arrays, output_names: list[str]
) -> AbstractContextManager[gpu_baselines.BaselineFunction]:
    if check.backend == PYTORCH:
        model = _load_model(check.settings, bundle)
        if not (device := gpu_baselines.find_torch_gpu()):
            raise CheckSkippedError("This PyTorch cannot use CUDA.")
        module = model.get_submodule(component)
        return gpu_baselines.load_in_pytorch(module, check.precision, inputs, device)
    if check.source == GraphSource.PLAIN_EXPORT:
        graph = _get_plain_export_path(check.settings, component).read_bytes()
    else:
        graph = _read_fp32_graph(bundle, component)
    if check.backend == Backend.ONNXRUNTIME:
        return gpu_baselines.load_in_onnxruntime(graph, inputs)
    if check.precision == Precision.FP16 and not has_fp16_flag():
        raise CheckSkippedError("This TensorRT has no FP16 flag for an FP32 graph.")
    return gpu_baselines.load_in_tensorrt(graph, check.precision, inputs, output_names)


def _check_baseline_component(
    check: Check, bundle: Bundle, component: Component
) -> VerificationRow:
    """Time a baseline, and compare its outputs with the FP32 graph's on the CPU."""
    inputs = make_graph_inputs(bundle.manifest, component, check.settings.size)
    expected = _run_reference(bundle, component, inputs)
    with _load_baseline(check, bundle, component, inputs, list(expected)) as run_once:
        network_ms = measure_median_ms(run_once, check.settings.seconds)
        pairs = zip(run_once(), expected.values(), strict=True)
        errors = [compute_relative_error(*pair) for pair in pairs]
    # A detector sorts its boxes by score, so rounding can permute all outputs but the scores.
    error = float(np.min(errors))
    if error <= MAX_BASELINE_ERROR:
        values = {"relative_error": error, "network_ms": network_ms}
        return check.make_row(component, Outcome.PASSED, **values)
    return check.make_row(
        component,
        Outcome.FAILED,
        relative_error=error if math.isfinite(error) else None,
        network_ms=network_ms,
        message=f"The {component}'s output is wrong, with a relative error of {error:.2g}.",
    )


def _iterate_rows(
    check: Check, bundle: Bundle, measure: Callable[[Check, Bundle, Component], VerificationRow]
) -> Iterator[VerificationRow]:
    for component in check.settings.components:
        try:
            if check.backend != PYTORCH and (reason := check.execution.get_unavailable_reason()):
                raise CheckSkippedError(reason)
            yield measure(check, bundle, component)
        except Exception as error:  # each backend has its own exception types
            outcome = Outcome.SKIPPED if isinstance(error, CheckSkippedError) else Outcome.FAILED
            yield check.make_row(component, outcome, message=summarize_error(error))


def run_check(check: Check) -> list[VerificationRow]:
    """Return the rows of `check`. An exception of a backend becomes a failed row."""
    bundle = Bundle(check.settings.bundle)
    if check.source != GraphSource.BUNDLE:
        return list(_iterate_rows(check, bundle, _check_baseline_component))
    rows = list(_iterate_rows(check, bundle, _check_bundle_component))
    if not check.settings.is_scored or any(row.network_ms is None for row in rows):
        return rows
    changes: dict[str, Any] = {}
    try:
        changes["accuracy"] = record = _measure_accuracy(check, bundle)
        if not record.passed:
            raise EdgeJsccError(f"It loses {record.mean_drop:.2f} {record.unit} against FP32.")
    except EdgeJsccError as error:
        changes |= {"outcome": Outcome.FAILED, "message": summarize_error(error)}
    return [dataclasses.replace(row, **changes) for row in rows]


def handle_request(request: dict[str, Any]) -> dict[str, Any]:
    """Run `{"check": Check}` or `{"export": CheckSettings}`, and return a JSON response."""
    if "check" in request:
        return {"rows": to_json(run_check(from_json(Check, request["check"])))}
    try:
        write_plain_exports(from_json(CheckSettings, request["export"]))
    except Exception as error:  # torch.onnx has its own exception types
        return {"error": summarize_error(error)}
    return {}


if __name__ == "__main__":
    # On a separate line, since backends also write to standard output.
    print("\n" + json.dumps({"response": handle_request(json.load(sys.stdin))}), flush=True)
