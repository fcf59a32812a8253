"""The `verify` command: builds, self-tests, scores and times every GPU path, beside baselines."""

from __future__ import annotations

import dataclasses
import json
import logging
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import edgejscc
from edgejscc.bench import machine
from edgejscc.bench.processes import build_module_command
from edgejscc.bench.verification import GraphSource, Outcome, VerificationReport, VerificationRow
from edgejscc.bundle import Bundle, Manifest
from edgejscc.enums import Backend, Component, Device, Precision, TaskType
from edgejscc.errors import InputError
from edgejscc.records import from_json, to_json
from edgejscc.runtime.engines import resolve_tile_sizes
from edgejscc.runtime.execution import EXECUTION_PRIORITY
from edgejscc.runtime.pair import has_reference_graphs
from edgejscc.tables import write_json
from edgejscc.tasks.registry import create_task
from edgejscc.workflows.bench import MAX_SECONDS
from edgejscc.workflows.doctor import get_package_versions
from edgejscc.workflows.gpu_check import PYTORCH, Check, CheckSettings

logger = logging.getLogger(__name__)
# A build takes minutes on a board.
CHECK_TIMEOUT_SECONDS = 3600
_GRAPH_BASELINES = (
    (Backend.TENSORRT, Precision.FP16),
    (Backend.TENSORRT, Precision.FP32),
    (Backend.ONNXRUNTIME, Precision.FP32),
)


def _send_request(request: dict[str, Any]) -> dict[str, Any]:
    """Return the response of `gpu_check.handle_request` in a subprocess, or {"error": cause}."""
    try:
        process = subprocess.run(
            build_module_command("edgejscc.workflows.gpu_check"),
            input=json.dumps(request).encode(),
            capture_output=True,
            timeout=CHECK_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"The check timed out after {CHECK_TIMEOUT_SECONDS} s."}
    for line in process.stdout.splitlines():
        if line.startswith(b'{"response"'):
            return dict(json.loads(line)["response"])
    last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    cause = signal.strsignal(-process.returncode) if process.returncode < 0 else last_line
    return {"error": f"The check crashed: {cause}"}


def _run_check(check: Check) -> list[VerificationRow]:
    logger.info("Checking %s, %s %s", check.source, check.backend, check.precision)
    response = _send_request({"check": to_json(check)})
    if "rows" in response:
        return [from_json(VerificationRow, row) for row in response["rows"]]
    return [
        check.make_row(component, Outcome.FAILED, message=response["error"])
        for component in check.settings.components
    ]


def _iterate_bundle_checks(manifest: Manifest, settings: CheckSettings) -> Iterator[Check]:
    for execution in EXECUTION_PRIORITY:
        if execution.device == Device.CUDA and (variant := execution.get_variant(manifest)):
            components = tuple(
                component
                for component in settings.components
                if component in variant.graphs and execution.can_run(manifest, component)
            )
            own_settings = dataclasses.replace(settings, components=components)
            yield Check(GraphSource.BUNDLE, execution.backend, execution.precision, own_settings)


def _explain_missing_scores(manifest: Manifest, has_images: bool) -> str | None:
    """Return why the accuracy gate cannot run, or None if it can."""
    if not has_reference_graphs(manifest):
        return (
            "Nothing was scored or compared with baselines, which need the FP32 graphs on the CPU. "
            "Pass the whole bundle, not a pack, and install the 'onnxruntime' extra."
        )
    if has_images or (manifest.output == TaskType.RECONSTRUCTION and find_spec("skimage")):
        return None
    return "Nothing was scored. Pass `images`, a directory of images like those that will be sent."


def verify_gpu(
    bundle: str | Path,
    output: Path,
    image_paths: Sequence[Path] = (),
    size: tuple[int, int] | None = None,
    seconds: float = 1.0,
    model: str | None = None,
    checkpoint: Path | None = None,
) -> VerificationReport:
    """Check each GPU path of `bundle` and each baseline in a subprocess, and write the result.

    Args:
        bundle: The path of a bundle, or of a pack, which is neither scored nor compared.
        output: The JSON file. It is written after each check, so it survives an interruption.
        image_paths: The images to score on. An image codec's default is the sample photographs.
        size: The (H, W) in pixels that is timed. The default is 512x768, or the model's fixed size.
        seconds: The minimum duration of each timing.
        model: The name or adapter of the PyTorch model. The default is the manifest's name.
        checkpoint: Its weights, unless they are the shipped ones.

    Raises:
        InputError: If an argument is invalid, or the bundle has no graph that a GPU runs.
    """
    opened = Bundle(bundle)
    opened.verify()
    manifest = opened.manifest
    size = resolve_tile_sizes(manifest, size).optimal
    if not 0 <= seconds <= MAX_SECONDS:
        raise InputError(f"`seconds` must be 0 to {MAX_SECONDS}, not {seconds}.")
    system = {"edgejscc": edgejscc.__version__, **machine.describe_machine()}
    report = VerificationReport(
        manifest.label, manifest.pair_id, size, system, get_package_versions()
    )
    if note := _explain_missing_scores(manifest, bool(image_paths)):
        report = dataclasses.replace(report, notes=(note,))

    def run_checks(checks: Sequence[Check]) -> None:
        nonlocal report
        for check in checks:
            report = dataclasses.replace(report, rows=(*report.rows, *_run_check(check)))
            write_json(output, report.to_json())

    with tempfile.TemporaryDirectory() as directory:
        settings = CheckSettings(
            bundle=str(opened.path),
            components=tuple(Component),
            size=size,
            seconds=seconds,
            is_scored=note is None,
            images=tuple(map(str, image_paths[: create_task(manifest).max_gate_samples])),
            model=model,
            checkpoint=str(checkpoint) if checkpoint else None,
            export_directory=directory,
        )
        if not (checks := list(_iterate_bundle_checks(manifest, settings))):
            raise InputError(
                f"{opened.path} has no graph for a GPU. Export with `format=tensorrt`."
            )
        run_checks(checks)
        if all(row.outcome == Outcome.SKIPPED for row in report.rows):
            note = "No GPU path can run on this machine. Run 'edgejscc doctor'."
            report = dataclasses.replace(report, notes=(note,))
        elif has_reference_graphs(manifest):
            precisions = Precision.FP16, Precision.FP32
            run_checks([Check(GraphSource.MODEL, PYTORCH, item, settings) for item in precisions])
            logger.info("Exporting with torch.onnx.export")
            source = GraphSource.PLAIN_EXPORT
            if error := _send_request({"export": to_json(settings)}).get("error"):
                source = GraphSource.FP32_GRAPH
                note = f"The bundle's onnx-fp32 graphs replace the plain export. {error}"
                report = dataclasses.replace(report, notes=(*report.notes, note))
            run_checks([Check(source, *baseline, settings) for baseline in _GRAPH_BASELINES])
    report = dataclasses.replace(report, is_complete=True)
    write_json(output, report.to_json())
    return report
