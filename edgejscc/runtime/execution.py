"""Selects the backend, precision and device that execute a bundle's graphs."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from edgejscc.bundle import AccuracyRecord, Manifest, Variant
from edgejscc.enums import AUTO, Backend, Component, Device, GraphFormat, Precision
from edgejscc.errors import InputError, format_install_hint
from edgejscc.runtime.backends import BACKENDS
from edgejscc.runtime.backends.base import InferenceSession
from edgejscc.runtime.backends.tensorrt_latency import read_latency
from edgejscc.runtime.ranking import demote_slow_executions

MAX_THREADS = 1024
# About 1 ms on an x86-64 core. Other architectures have not been measured.
_MIN_MULTITHREADED_MACS = 80e6 if platform.machine() == "x86_64" else 0


class ExecutionConfig(NamedTuple):
    """The backend, compute precision and device that execute a graph."""

    backend: Backend
    precision: Precision
    device: Device = Device.CPU

    def __str__(self) -> str:
        return f"{self.backend} {self.precision} on {self.device}"

    @property
    def graph_precision(self) -> Precision:
        """The precision of the stored graph. bf16 executes the FP32 graph."""
        return Precision.FP32 if self.precision == Precision.BF16 else self.precision

    @property
    def variant_name(self) -> str:
        """The name of the variant that this configuration executes, such as `onnx-int8`."""
        return f"{BACKENDS[self.backend].graph_format}-{self.graph_precision}"

    def select_thread_count(self, macs: int) -> int | None:
        """Return 1 if synchronization would dominate a run of `macs`, or None for all cores."""
        return 1 if self.device == Device.CPU and macs < _MIN_MULTITHREADED_MACS else None

    def get_variant(self, manifest: Manifest) -> Variant | None:
        """Return the variant that this configuration executes, if the bundle has it."""
        return manifest.get_variant(self.variant_name)

    def can_run(self, manifest: Manifest, component: Component) -> bool:
        """Return whether the model allows `component` to run in this precision."""
        return _is_precision_allowed(manifest, component, self.precision)

    def get_accuracy_record(self, manifest: Manifest) -> AccuracyRecord | None:
        """Return the accuracy gate's result for this backend or its proxy, if there is one."""
        variant = self.get_variant(manifest)
        records = manifest.get_scores(variant) if variant else ()
        key = (BACKENDS[self.backend].proxy_backend or self.backend, self.precision)
        return next((r for r in records if (r.backend, r.precision) == key), None)

    def get_unavailable_reason(self) -> str | None:
        """Return why this machine cannot use this configuration, or None if it can."""
        session_class = BACKENDS[self.backend]
        if not session_class.is_installed():
            return format_install_hint(session_class.packages[0], session_class.extra)
        return session_class.get_unavailable_reason(self.precision, self.device)


# Fastest first. On a CPU, FP16 graphs save only storage, so they come after FP32.
EXECUTION_PRIORITY = (
    ExecutionConfig(Backend.TENSORRT, Precision.INT8, Device.CUDA),
    ExecutionConfig(Backend.TENSORRT, Precision.FP16, Device.CUDA),
    ExecutionConfig(Backend.TENSORRT, Precision.FP32, Device.CUDA),
    ExecutionConfig(Backend.ONNXRUNTIME, Precision.FP16, Device.CUDA),
    ExecutionConfig(Backend.ONNXRUNTIME, Precision.FP32, Device.CUDA),
    ExecutionConfig(Backend.OPENVINO, Precision.INT8),
    ExecutionConfig(Backend.OPENVINO, Precision.BF16),
    ExecutionConfig(Backend.ONNXRUNTIME, Precision.INT8),
    ExecutionConfig(Backend.LITERT, Precision.INT8),
    ExecutionConfig(Backend.OPENVINO, Precision.FP32),
    ExecutionConfig(Backend.ONNXRUNTIME, Precision.FP32),
    ExecutionConfig(Backend.LITERT, Precision.FP32),
    ExecutionConfig(Backend.OPENVINO, Precision.FP16),
    ExecutionConfig(Backend.ONNXRUNTIME, Precision.FP16),
    ExecutionConfig(Backend.LITERT, Precision.FP16),
)


@dataclass(frozen=True)
class ExecutionOptions:
    """The user's constraints on the execution configuration. None selects automatically."""

    backend: Backend | None = None
    precision: Precision | None = None
    device: Device | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.threads is not None and self.threads not in range(1, MAX_THREADS + 1):
            raise InputError(f"`threads` must be 1 to {MAX_THREADS}, not {self.threads!r}.")

    @staticmethod
    def parse(
        backend: str | None = AUTO,
        precision: str | None = AUTO,
        threads: int | None = None,
        device: str | None = AUTO,
    ) -> ExecutionOptions:
        """Convert the arguments of `Encoder`, in its order. Raises `InputError` if invalid."""
        return ExecutionOptions(
            Backend.parse_auto(backend, "backend"),
            Precision.parse_auto(precision, "precision"),
            Device.parse_auto(device, "device"),
            threads,
        )

    def is_match(self, execution: ExecutionConfig) -> bool:
        """Return whether `execution` satisfies every constraint."""
        return (
            self.backend in (None, execution.backend)
            and self.precision in (None, execution.precision)
            and self.device in (None, execution.device)
        )


def open_session(graph: bytes, execution: ExecutionConfig, **options: Any) -> InferenceSession:
    """Load `graph` in the backend of `execution`, with the keywords of `InferenceSession`."""
    return BACKENDS[execution.backend](graph, execution, **options)


def _is_precision_allowed(manifest: Manifest, component: Component, precision: Precision) -> bool:
    """A component in `fp32_only` runs in FP32, and in bf16 if the accuracy gate measured that."""
    if component not in manifest.fp32_only or precision == Precision.FP32:
        return True
    return precision == Precision.BF16 and any(
        variant.info.bf16_covers_all_components for variant in manifest.variants
    )


def resolve_options(
    manifest: Manifest, component: Component, options: ExecutionOptions
) -> ExecutionOptions:
    """Return a pair's `options` for one component, relaxed if it has only an FP32 ONNX graph."""
    if component not in manifest.fp32_only:
        return options
    backend, precision = options.backend, options.precision
    if backend and BACKENDS[backend].graph_format != GraphFormat.ONNX:
        backend = None
    if precision and not _is_precision_allowed(manifest, component, precision):
        precision = Precision.FP32
    device = Device.CPU if options.device == Device.CPU else None
    return ExecutionOptions(backend, precision, device, options.threads)


def _filter_executions(
    manifest: Manifest, component: Component, options: ExecutionOptions
) -> list[ExecutionConfig]:
    """Return the configurations that match `options` and have a graph, or raise `InputError`."""
    matches = list(filter(options.is_match, EXECUTION_PRIORITY))
    if not matches:
        raise InputError(
            f"No backend supports `backend={options.backend or AUTO}` with "
            f"`precision={options.precision or AUTO}` and `device={options.device or AUTO}`. "
            "Set one of them to auto."
        )
    variant_names = {variant.name for variant in manifest.variants if component in variant.graphs}
    if not variant_names:
        raise InputError(f"This pack holds no {component}. Use the pack of the other side.")
    executions = [
        execution
        for execution in matches
        if execution.variant_name in variant_names and execution.can_run(manifest, component)
    ]
    if not executions:
        raise _make_missing_graph_error(manifest, component, options)
    return executions


def _make_missing_graph_error(
    manifest: Manifest, component: Component, options: ExecutionOptions
) -> InputError:
    if component in manifest.fp32_only:
        return InputError(
            f"This model's {component} exists as FP32 ONNX only. Leave its options at auto."
        )
    backend = options.backend or Backend.ONNXRUNTIME
    graph_format = BACKENDS[backend].graph_format
    precision = ExecutionConfig(backend, options.precision or Precision.FP32).graph_precision
    return InputError(
        f"The bundle has no {graph_format} {precision} {component}. Add it with 'edgejscc export "
        f"--model {manifest.model} --format {graph_format} --precision {precision}'."
    )


def _has_failed_gate(manifest: Manifest, execution: ExecutionConfig) -> bool:
    record = execution.get_accuracy_record(manifest)
    return record is not None and not record.passed


def _is_accepted(manifest: Manifest, component: Component, execution: ExecutionConfig) -> bool:
    """Return whether automatic selection may use the precision of `execution`."""
    if execution.precision == Precision.FP32:
        return True
    if record := execution.get_accuracy_record(manifest):
        return record.passed
    # A pack without an FP32 graph needs no record: its precision was specified when it was made.
    return not any(
        variant.precision == Precision.FP32 and component in variant.graphs
        for variant in manifest.variants
    )


def _rank_engines(
    manifest: Manifest, component: Component, executions: list[ExecutionConfig]
) -> list[ExecutionConfig]:
    """Move the TensorRT engines that passed `edgejscc build` here to the front, fastest first."""
    engines = [execution for execution in executions if execution.backend == Backend.TENSORRT]
    if len(engines) < 2 or engines[0].get_unavailable_reason():
        return executions
    latencies = {}
    for execution in engines:
        graph_name = cast(Variant, execution.get_variant(manifest)).graphs[component]
        record = manifest.files.get(graph_name)
        if record and (latency := read_latency(record.sha256)):
            latencies[execution] = latency
    ranked = list(latencies)
    # Times for different tile sizes or power modes are not comparable.
    if len({(latency.size, latency.gpu) for latency in latencies.values()}) == 1:
        ranked.sort(key=lambda execution: latencies[execution].median_ms)
    return [*ranked, *(execution for execution in executions if execution not in latencies)]


def select_executions(
    manifest: Manifest, component: Component, options: ExecutionOptions
) -> Iterator[ExecutionConfig]:
    """Yield the configurations that this machine can use for `component`, fastest first.

    A reduced precision must have passed the accuracy gate, unless `options` specifies it. In that
    case, the backends that failed the gate come last. Availability is checked lazily, since the
    check may import the backend.

    Raises:
        InputError: If there is no such configuration.
    """
    executions = _filter_executions(manifest, component, options)
    executions = _rank_engines(manifest, component, executions)
    executions = demote_slow_executions(manifest, component, executions)
    executions.sort(key=lambda execution: _has_failed_gate(manifest, execution))
    reasons: dict[Backend, str] = {}
    has_yielded = False
    for execution in executions:
        if not (options.precision or _is_accepted(manifest, component, execution)):
            reasons.setdefault(
                execution.backend,
                f"{execution.precision} has not passed the accuracy gate; to use it anyway, set "
                f"`precision={execution.precision}`",
            )
        elif reason := execution.get_unavailable_reason():
            reasons[execution.backend] = reason
        else:
            has_yielded = True
            yield execution
    if not has_yielded:
        # Report ONNX Runtime if it is a candidate, since it is the smallest installation.
        backend = Backend.ONNXRUNTIME if Backend.ONNXRUNTIME in reasons else next(iter(reasons))
        raise InputError(f"Cannot run the bundle with {backend}: {reasons[backend]}")
