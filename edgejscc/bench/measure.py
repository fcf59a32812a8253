"""Local measurement: a worker process runs the component while this one reads the sensors."""

from __future__ import annotations

import json
import statistics
import subprocess
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from edgejscc.bench import machine
from edgejscc.bench.processes import build_module_command
from edgejscc.bench.report import BenchReport, BenchRow, RowKind
from edgejscc.bench.worker import BenchJob, Timings
from edgejscc.bundle import Manifest
from edgejscc.enums import Device
from edgejscc.errors import EdgeJsccError, InputError
from edgejscc.records import from_json, to_json
from edgejscc.runtime.backends.base import count_usable_cores

SENSOR_INTERVAL_SECONDS = 0.1
MIN_RUNS_FOR_P99 = 100
P99_NOTE = (
    f"With under {MIN_RUNS_FOR_P99} runs, p99 is close to the maximum; `runs` sets the count."
)


def _run_worker(job: BenchJob) -> tuple[float, Timings, list[machine.SensorReading]]:
    """Return the worker's launch time, its timings, and the readings during its timed runs."""
    sensors, readings = machine.Sensors(), {}
    arguments = build_module_command("edgejscc.bench.worker", json.dumps(to_json(job)))
    launch_time = time.monotonic()
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as worker:
        try:
            while True:
                try:
                    stdout, stderr = worker.communicate(timeout=SENSOR_INTERVAL_SECONDS)
                    break
                except subprocess.TimeoutExpired:
                    readings[time.monotonic()] = sensors.read()
        finally:
            worker.kill()
    if worker.returncode:
        message = stderr.decode(errors="replace").strip().rpartition("\n")[2]
        if worker.returncode < 0 or not message:
            message = (
                f"The {job.component} exited with status {worker.returncode}. Try a smaller `size`."
            )
        error_class = InputError if worker.returncode == InputError.exit_code else EdgeJsccError
        raise error_class(message)
    line = next(line for line in stdout.splitlines() if line.startswith(b'{"first_result_time"'))
    timings = from_json(Timings, json.loads(line))
    timed_readings = [
        reading
        for timestamp, reading in readings.items()
        if timings.start_time <= timestamp <= timings.end_time
    ]
    return launch_time, timings, timed_readings


def _summarize_readings(readings: Sequence[machine.SensorReading]) -> dict[str, Any]:
    summaries: dict[str, Any] = {}
    for name in machine.SensorReading._fields:
        if values := [v for reading in readings if (v := getattr(reading, name)) is not None]:
            summaries[name] = max(values) if name == "celsius" else statistics.fmean(values)
    return summaries


def measure_component(manifest: Manifest, job: BenchJob) -> BenchReport:
    """Run `job` in a worker process, and return a report with one row."""
    execution = job.execution
    uses_gpu = execution.device == Device.CUDA
    gpu_memory_before = machine.read_gpu_memory_mb() if uses_gpu else None
    launch_time, timings, readings = _run_worker(job)
    runs = len(timings.latencies)
    images_per_s = runs / (timings.end_time - timings.start_time)
    measurements = _summarize_readings(readings)
    if "watts" in measurements:
        measurements["joules_per_image"] = measurements["watts"] / images_per_s
    if gpu_memory_before is not None and timings.gpu_memory_in_use_mb is not None:
        measurements["gpu_memory_mb"] = timings.gpu_memory_in_use_mb - gpu_memory_before
    for percent in (50, 95, 99):
        measurements[f"p{percent}_ms"] = 1e3 * float(np.percentile(timings.latencies, percent))
    measurements |= {
        "images_per_s": images_per_s,
        "cold_start_ms": 1e3 * (timings.first_result_time - launch_time),
        "peak_memory_mb": timings.peak_memory_mb,
    }
    macs = manifest.costs[job.component].count_macs(*job.size)
    row = BenchRow.from_manifest(
        manifest,
        job.component,
        job.size,
        execution.get_variant(manifest),
        kind=RowKind.MEASURED,
        machine=(uses_gpu and machine.get_gpu_name()) or machine.get_machine_name(),
        threads=job.threads or execution.select_thread_count(macs) or count_usable_cores(),
        runs=runs,
        **execution._asdict(),
        **{name: float(f"{value:.5g}") for name, value in measurements.items()},
    )
    notes = (*timings.notes, P99_NOTE) if runs < MIN_RUNS_FOR_P99 else timings.notes
    return BenchReport((row,), notes=notes)
