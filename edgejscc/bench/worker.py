"""Times one component in a separate process, which isolates its cold start and peak memory."""

from __future__ import annotations

import functools
import json
import re
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgejscc.bench import machine
from edgejscc.bundle import Manifest
from edgejscc.enums import Component, Device
from edgejscc.errors import EdgeJsccError
from edgejscc.link.frame import Frame, Header
from edgejscc.records import from_json, to_json
from edgejscc.runtime.encoder import Encoder
from edgejscc.runtime.execution import ExecutionConfig
from edgejscc.runtime.pair import open_component
from edgejscc.runtime.variable_rate import get_tile_format, validate_budget

WARM_UP_RUNS = 2
MIN_RUNS = 10


@dataclass(frozen=True)
class BenchJob:
    """One measurement: exactly `runs` runs, or else at least `seconds` and `MIN_RUNS` runs."""

    bundle: str
    component: Component
    execution: ExecutionConfig
    size: tuple[int, int]
    threads: int | None
    runs: int | None
    seconds: float


@dataclass(frozen=True)
class Timings:
    """A job's result, in seconds. The `_time` fields use the system-wide monotonic clock."""

    first_result_time: float
    start_time: float
    end_time: float
    latencies: tuple[float, ...]
    peak_memory_mb: float
    gpu_memory_in_use_mb: float | None
    notes: tuple[str, ...]


def _read_peak_memory_mb() -> float:
    if sys.platform == "linux":  # where getrusage inherits the parent's peak
        (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return int(peak_kib) * 1024e-6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def _make_noise_frame(manifest: Manifest, header: Header, rng: np.random.Generator) -> Frame:
    """Return a frame whose code is noise. Any side information is valid."""
    if not manifest.model_info.variable_rate:
        values = rng.standard_normal(2 * header.symbol_count, np.float32) * np.float32(0.5**0.5)
        return Frame(header, values.view(np.complex64))
    tile_format, count = get_tile_format(manifest, header), header.symbols_per_tile
    validate_budget(manifest, header, tile_format)
    size = (n // manifest.code_stride for n in (header.tiling.height, header.tiling.width))
    code = rng.standard_normal((1, manifest.code_channels, *size), np.float32)
    symbols = tile_format.pack(code, tile_format.make_example(count), count)
    return Frame(header, np.tile(symbols, header.tile_count))


def load_component(job: BenchJob) -> tuple[Callable[[], object], list[str]]:
    """Return a call of `encode` or `decode` on noise at the default CBR, and the load's notes."""
    component = open_component(job.bundle, job.component, job.execution, job.threads)
    shape, rng = (*job.size, component.manifest.bands), np.random.default_rng(0)
    if isinstance(component, Encoder):
        image = rng.integers(0, 256, shape, np.uint8)
        return functools.partial(component.encode, image, warn=False), component.notes
    frame = _make_noise_frame(component.manifest, component.make_header(shape), rng)
    return functools.partial(component.decode, frame), component.notes


def run_job(job: BenchJob) -> Timings:
    """Load the component, warm it up and time it, in this process."""
    run_once, notes = load_component(job)
    run_once()
    first_result_time = time.monotonic()
    for _ in range(WARM_UP_RUNS):
        run_once()
    min_runs, min_seconds = (job.runs, 0.0) if job.runs else (MIN_RUNS, job.seconds)
    latencies: list[float] = []
    start_time = time.monotonic()
    while len(latencies) < min_runs or time.monotonic() - start_time < min_seconds:
        run_start_time = time.perf_counter()
        run_once()
        latencies.append(time.perf_counter() - run_start_time)
    return Timings(
        first_result_time,
        start_time,
        time.monotonic(),
        tuple(latencies),
        _read_peak_memory_mb(),
        machine.read_gpu_memory_mb() if job.execution.device == Device.CUDA else None,
        tuple(notes),
    )


if __name__ == "__main__":
    try:
        # On a separate line, since backends also write to standard output.
        print("\n" + json.dumps(to_json(run_job(from_json(BenchJob, json.loads(sys.argv[1]))))))
    except EdgeJsccError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
