"""The `doctor` command: checks the installed packages and backends, and self-tests a bundle."""

from __future__ import annotations

import json
import logging
import re
import signal
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import edgejscc
from edgejscc.bench import machine
from edgejscc.bench.processes import build_module_command
from edgejscc.bundle import Bundle
from edgejscc.enums import Backend, GraphFormat
from edgejscc.records import from_json
from edgejscc.runtime.backends import BACKENDS
from edgejscc.runtime.backends.cpu import get_cpu_features
from edgejscc.workflows.backend_check import Finding, Status, make_installation_problem

logger = logging.getLogger(__name__)
BACKEND_TIMEOUT_SECONDS = 900
_REPORTED_PACKAGES = re.compile(
    r"numpy|pillow|msgspec|typer|rich|torch|onnx|onnx-ir|onnxscript|onnxsim|safetensors|openvino"
    r"|rasterio|onnxruntime.*|ai-edge-litert|tflite-runtime|tensorrt.*|cuda-(bindings|python)"
)
# Each of these installs the directory `onnxruntime`.
_ONNXRUNTIME_PACKAGES = re.compile(
    r"onnxruntime(-(gpu|openvino|directml|qnn|rocm|migraphx|training))?"
)
_EXPORT_PACKAGES = ("torch", "onnx", "onnxscript", "onnxsim", "safetensors")


@dataclass(frozen=True)
class DoctorReport:
    """The machine's properties, the package versions and the findings. The fields are JSON keys."""

    system: dict[str, str]
    packages: dict[str, str]
    findings: tuple[Finding, ...]

    @property
    def problem_count(self) -> int:
        return sum(finding.status == Status.PROBLEM for finding in self.findings)


def get_package_versions() -> dict[str, str]:
    """Return the version of each installed package that affects results, by name."""
    versions: dict[str, str] = {}
    for package in metadata.distributions():
        name = (package.name or "").lower().replace("_", "-")
        if _REPORTED_PACKAGES.fullmatch(name):
            versions.setdefault(name, package.version)
    return dict(sorted(versions.items()))


def _check_packages(packages: Mapping[str, str]) -> Iterator[Finding]:
    conflicting = [name for name in packages if _ONNXRUNTIME_PACKAGES.fullmatch(name)]
    if len(conflicting) > 1:
        yield Finding(
            Status.PROBLEM,
            Backend.ONNXRUNTIME,
            f"{' and '.join(conflicting)} install into the same directory and overwrite each other",
            f"Run: pip uninstall -y {' '.join(conflicting)}; then install only one of them.",
        )
    needs_old_numpy = "tflite-runtime" in packages and "ai-edge-litert" not in packages
    if needs_old_numpy and not packages.get("numpy", "1.").startswith("1."):
        hint = "Replace it with ai-edge-litert, or run: pip install 'numpy<2'"
        yield Finding(
            Status.PROBLEM, Backend.LITERT, "tflite-runtime does not work with NumPy 2", hint
        )
    if missing := [name for name in _EXPORT_PACKAGES if name not in packages]:
        hint = 'A board needs none of them. Otherwise, in the checkout: pip install ".[export]"'
        yield Finding(Status.NOTE, "export", f"export and train lack {', '.join(missing)}", hint)


def _report_missing_backend(backend: Backend) -> Finding:
    hint = f'To add it, run in the checkout: pip install ".[{BACKENDS[backend].extra}]"'
    if backend == Backend.TENSORRT and machine.detect_board() == "jetson":
        hint = "JetPack provides it: create the environment with 'venv --system-site-packages'."
    elif backend == Backend.TENSORRT:
        hint = "It needs an NVIDIA GPU. See docs/boards.md, or install the 'tensorrt-rtx' extra."
    return Finding(Status.NOTE, backend, "not installed", hint)


def _run_backend_check(backend: Backend, bundle: Bundle | None) -> Iterator[Finding]:
    command = build_module_command("edgejscc.workflows.backend_check", backend)
    if bundle:
        command.append(str(bundle.path))
    try:
        process = subprocess.run(command, capture_output=True, timeout=BACKEND_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        yield make_installation_problem(backend, f"timed out after {BACKEND_TIMEOUT_SECONDS} s")
        return
    for line in process.stdout.splitlines():
        if line.startswith(b'{"status"'):
            yield from_json(Finding, json.loads(line))
    if process.returncode:
        last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = signal.strsignal(-process.returncode) if process.returncode < 0 else last_line
        yield make_installation_problem(backend, f"crashed: {cause}")


def _report_no_usable_backend(bundle: Bundle | None) -> Finding:
    formats = (
        {variant.format for variant in bundle.manifest.variants} if bundle else {GraphFormat.ONNX}
    )
    candidates = (backend for backend in BACKENDS if BACKENDS[backend].graph_format in formats)
    hint = _report_missing_backend(next(candidates, Backend.ONNXRUNTIME)).remedy
    text = "no installed backend runs this bundle" if bundle else "no installed backend works"
    return Finding(Status.PROBLEM, "engines", text, hint)


def diagnose_installation(path: str | Path | None = None) -> DoctorReport:
    """Check the packages, and each installed backend in a subprocess.

    Args:
        path: A bundle or a pack, whose components then run their self-tests on each backend.

    Raises:
        InputError: If the bundle is invalid, or a file does not match its hash.
    """
    bundle = None if path is None else Bundle(path)
    packages = get_package_versions()
    findings = list(_check_packages(packages))
    if bundle:
        bundle.verify()
        manifest = bundle.manifest
        variants = ", ".join(variant.name for variant in manifest.variants)
        text = f"{manifest.label}, pair {manifest.pair_id}, {variants}; every hash matches"
        findings.append(Finding(Status.OK, "bundle", text))
    backend_findings: list[Finding] = []
    for backend, session_class in BACKENDS.items():
        logger.info("Checking %s", backend)
        if session_class.is_installed():
            backend_findings += _run_backend_check(backend, bundle)
        else:
            backend_findings.append(_report_missing_backend(backend))
    subjects = {finding.subject for finding in backend_findings if finding.status != Status.NOTE}
    if bundle:  # only a self-test counts, and its subject is more than a backend's name
        subjects -= BACKENDS.keys()
    if not subjects:
        backend_findings.append(_report_no_usable_backend(bundle))
    system = {"edgejscc": edgejscc.__version__, **machine.describe_machine()}
    if features := get_cpu_features():
        system["cpu_features"] = " ".join(features)
    return DoctorReport(system, packages, (*findings, *backend_findings))
