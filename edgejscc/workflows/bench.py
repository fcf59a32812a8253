"""The `bench` command: measures on this machine or over SSH, or else estimates."""

from __future__ import annotations

import dataclasses
import importlib.util
import logging
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from edgejscc.bench import machine, roofline
from edgejscc.bench.measure import P99_NOTE, measure_component
from edgejscc.bench.remote import RemoteHost
from edgejscc.bench.report import BenchReport, BenchRow
from edgejscc.bench.worker import BenchJob
from edgejscc.bundle import Bundle, Manifest
from edgejscc.bundle.manifest import MANIFEST_FILE
from edgejscc.bundle.pack import write_pack
from edgejscc.bundle.reader import open_bundle
from edgejscc.bundle.shipped import SHIPPED_BUNDLE_NAME
from edgejscc.enums import AUTO, Backend, Choice, Component, Device, GraphFormat, Precision
from edgejscc.errors import EdgeJsccError, InputError, emit_warnings
from edgejscc.imaging.tiling import DEFAULT_IMAGE_SIZE
from edgejscc.runtime.engines import build_engines
from edgejscc.runtime.execution import (
    ExecutionConfig,
    ExecutionOptions,
    resolve_options,
    select_executions,
)

logger = logging.getLogger(__name__)
DEFAULT_DIRECTORY = Path("bundles")
DEFAULT_MODEL = "starjscc"
MAX_IMAGE_LENGTH = 16_384
MAX_RUNS = 1_000_000
MAX_SECONDS = 3600


class BenchTarget(Choice):
    """The values of `BenchOptions.device`: a processor or a family of boards."""

    CPU = "cpu"
    CUDA = "cuda"
    JETSON = "jetson"
    RPI = "rpi"


@dataclass(frozen=True)
class BenchOptions:
    """The settings of `bench`. Invalid values raise `InputError`.

    Attributes:
        device: "cpu", "cuda", "jetson" or "rpi".
        backend: One backend, or "auto" for every usable one.
        precision: One precision, which is measured together with FP32, or "auto" for all.
        threads: The number of CPU threads, or None for the runtime's default.
        size: The image's (H, W) in pixels. A model with a fixed size uses that instead.
        runs: The exact number of timed runs, or None to run for `seconds`.
        seconds: The minimum duration of each measurement.
    """

    device: str = BenchTarget.CPU
    backend: str = AUTO
    precision: str = AUTO
    threads: int | None = None
    size: tuple[int, int] = DEFAULT_IMAGE_SIZE
    runs: int | None = None
    seconds: float = 2.0

    def __post_init__(self) -> None:
        self.to_execution_options()
        if self.runs is not None and not 1 <= self.runs <= MAX_RUNS:
            raise InputError(f"`runs` must be 1 to {MAX_RUNS}, not {self.runs}.")
        if not 0 <= self.seconds <= MAX_SECONDS:
            raise InputError(f"`seconds` must be 0 to {MAX_SECONDS}, not {self.seconds}.")
        if not 0 < min(self.size) <= max(self.size) <= MAX_IMAGE_LENGTH:
            raise InputError(f"`size` must be 1 to {MAX_IMAGE_LENGTH} pixels, not {self.size}.")

    def to_execution_options(self) -> ExecutionOptions:
        """Return the constraints on execution. A Jetson can use either processor."""
        target = BenchTarget.parse(self.device, "device")
        device = {BenchTarget.JETSON: None, BenchTarget.RPI: Device.CPU}.get(target, target)
        return ExecutionOptions.parse(self.backend, self.precision, self.threads, device)

    def to_arguments(self) -> list[str]:
        """Return the command-line options for `bench` on a remote host."""
        values = dataclasses.asdict(self) | {"size": f"{self.size[0]}x{self.size[1]}"}
        return [f"--{name}={value}" for name, value in values.items() if value is not None]


def bench(
    bundles: Sequence[Bundle | str | Path] = (),
    options: BenchOptions | None = None,
    host: RemoteHost | None = None,
) -> BenchReport:
    """Report the costs, latency and memory of each component of `bundles`.

    Latency is estimated if `options.device` is not this machine and there is no `host`. Notes on
    failed or degraded measurements are also issued as `EdgeJsccWarning`s.

    Args:
        bundles: Bundles or packs. The default is those in ./bundles, or else the shipped
            starjscc-edge. To measure a GPU, starjscc is exported instead, if torch is installed.
        options: The settings, or None for the defaults.
        host: The machine to measure on, through SSH.
    """
    options = options or BenchOptions()
    is_measured = bool(host) or _is_local_target(options.device)
    uses_gpu = is_measured and options.device in (BenchTarget.CUDA, BenchTarget.JETSON)
    opened_bundles = list(map(open_bundle, bundles or _find_or_export_bundles(uses_gpu)))
    reports = []
    for bundle in opened_bundles:
        bundle.verify()
        size = bundle.manifest.fixed_size or options.size
        bundle_options = dataclasses.replace(options, size=size)
        if host:
            reports.append(_measure_remotely(bundle, bundle_options, host))
        elif is_measured:
            reports += _measure_locally(bundle, bundle_options)
        else:
            reports.append(_estimate_on_boards(bundle, bundle_options))
        reports.append(_count_submodule_costs(bundle.manifest, size))
    report = BenchReport.merge(reports)
    if is_measured:
        emit_warnings(note for note in report.notes if note != P99_NOTE)
    return report


def _find_or_export_bundles(uses_gpu: bool) -> list[Path]:
    paths = [path.parent for path in DEFAULT_DIRECTORY.glob(f"[!.]*/{MANIFEST_FILE}")]
    paths += DEFAULT_DIRECTORY.glob("[!.]*.pack")
    if paths:
        return sorted(paths)
    # The shipped bundle has no TensorRT graphs.
    if not (uses_gpu and importlib.util.find_spec("torch")):
        return [Path(SHIPPED_BUNDLE_NAME)]
    logger.info("Exporting %s, since %s/ has no bundle", DEFAULT_MODEL, DEFAULT_DIRECTORY)
    from edgejscc import models  # before export, since its error names the missing extra

    model = models.load(DEFAULT_MODEL)
    from edgejscc.workflows.export import ExportOptions, export

    options = ExportOptions(GraphFormat.TENSORRT, Precision.FP16)
    return [export(model, DEFAULT_DIRECTORY / DEFAULT_MODEL, options).bundle.path]


def _is_local_target(target: str) -> bool:
    if target == BenchTarget.CUDA:
        return bool(machine.get_gpu_name())
    return target in (BenchTarget.CPU, machine.detect_board())


def _list_components(manifest: Manifest) -> list[Component]:
    names = {name for variant in manifest.variants for name in variant.graphs}
    return [component for component in Component if component in names]


def _count_submodule_costs(manifest: Manifest, size: tuple[int, int]) -> BenchReport:
    prefixes = tuple(f"{component}." for component in _list_components(manifest))
    parts = [part for part in manifest.costs if part.startswith(prefixes)]
    return BenchReport(tuple(BenchRow.from_manifest(manifest, part, size, None) for part in parts))


def _list_executions(
    manifest: Manifest, component: Component, options: BenchOptions
) -> list[ExecutionConfig]:
    """Return the requested configurations, and then the FP32 counterpart of each."""
    constraints = resolve_options(manifest, component, options.to_execution_options())
    executions = list(select_executions(manifest, component, constraints))
    for reference in [execution._replace(precision=Precision.FP32) for execution in executions]:
        variant = reference.get_variant(manifest)
        if variant and component in variant.graphs and reference not in executions:
            executions.append(reference)
    return executions


def _measure_execution(
    bundle: Bundle, component: Component, execution: ExecutionConfig, options: BenchOptions
) -> BenchReport:
    if execution.backend == Backend.TENSORRT:
        build_engines(bundle, execution.precision, [component])
    logger.info("Timing the %s of %s with %s", component, bundle.manifest.model, execution)
    job = BenchJob(
        str(bundle.path),
        component,
        execution,
        options.size,
        options.threads,
        options.runs,
        options.seconds,
    )
    return measure_component(bundle.manifest, job)


def _measure_locally(bundle: Bundle, options: BenchOptions) -> Iterator[BenchReport]:
    manifest = bundle.manifest
    # Select for every component first, so that invalid options fail before any measurement.
    executions_by_component = {
        component: _list_executions(manifest, component, options)
        for component in _list_components(manifest)
    }
    is_explicit = options.backend != AUTO or options.precision != AUTO
    machines, notes = (machine.describe_machine(),), []
    for component, executions in executions_by_component.items():
        failure_count = 0
        for execution in executions:
            try:
                yield _measure_execution(bundle, component, execution, options)
            except EdgeJsccError as error:
                failure_count += 1
                if is_explicit or failure_count == len(executions):
                    raise
                notes.append(f"The {component} was not measured with {execution}: {error}")
        uses_gpu = any(execution.device == Device.CUDA for execution in executions)
        if options.device == BenchTarget.JETSON and not uses_gpu:
            notes.append(
                f"The {component} of {manifest.model} did not use the GPU. Export with "
                "`format=tensorrt`, and run 'edgejscc doctor'."
            )
    yield BenchReport((), machines, tuple(notes))


def _measure_remotely(bundle: Bundle, options: BenchOptions, host: RemoteHost) -> BenchReport:
    with tempfile.TemporaryDirectory() as directory:
        pack = write_pack(bundle, bundle.manifest.variants, Path(directory, "bench.pack"))
        logger.info("Sending %s to %s", bundle.manifest.model, host.address)
        return host.bench(pack.path, options.to_arguments())


def _estimate_on_boards(bundle: Bundle, options: BenchOptions) -> BenchReport:
    manifest = bundle.manifest
    family = BenchTarget.RPI if options.device == BenchTarget.RPI else BenchTarget.JETSON
    boards = roofline.BOARDS[family]
    if options.precision not in (AUTO, *boards[0].peaks):
        choices = ", ".join(boards[0].peaks)
        raise InputError(f"There is no {options.precision} estimate for this board. Use {choices}.")
    rows = [
        roofline.estimate_latency(manifest, component, options.size, board, precision)
        for board in boards
        for component in _list_components(manifest)
        for precision in board.peaks
        if precision == Precision.FP32
        or (options.precision in (AUTO, precision) and component not in manifest.fp32_only)
    ]
    command = ["edgejscc", "bench", str(bundle.path), "--device", options.device]
    remote_command = shlex.join([*command, "--host", "USER@BOARD"])
    hint = f"This machine is not a '{options.device}' device. To measure one: {remote_command}"
    return BenchReport(tuple(rows), notes=(roofline.ESTIMATE_NOTE, hint))
