"""Estimates of time, energy and memory for a board, from a roofline model of each layer."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from edgejscc.bench.report import BenchRow, RowKind
from edgejscc.bundle import Manifest
from edgejscc.bundle.manifest import LayerCost
from edgejscc.enums import Component, GraphFormat, Precision, TaskType
from edgejscc.errors import InputError
from edgejscc.imaging.tiling import Tiling
from edgejscc.runtime.graph_inputs import get_input_shapes

Range = tuple[float, float]
_BYTES_PER_VALUE = {Precision.FP32: 4, Precision.FP16: 2, Precision.INT8: 1}
ESTIMATE_NOTE = (
    "ESTIMATES are not measurements, and no board has checked them. A range starts at the board's "
    "nominal peak, which no program reaches, and ends at assumptions that docs/bench.md lists. "
    "Energy is the whole module's, for the network and the work outside it. Memory assumes an "
    "engine that is built for this size. A precision that the bundle lacks is assumed to cover "
    "every block."
)
# Assumptions for the end of each range. None has been measured on a board.
MIN_PEAK_FRACTION = 1 / 3
MAX_LAYER_OVERHEAD_SECONDS = 20e-6
# The cycles of a board's CPU for one cycle of the x86-64 core that measured HOST_CYCLES_PER_VALUE.
MAX_CYCLE_RATIO = 2
# The fraction of its power budget that a busy module draws at least.
MIN_POWER_FRACTION = 0.5
# The live activations, as a multiple of the largest layer's inputs and outputs.
MAX_ACTIVATION_RATIO = 3
# The work outside the network for each source value at CBR 1/6, between an uncompressed image or a
# PNG and a recording. bench/host_work.py measures it.
HOST_CYCLES_PER_VALUE = {Component.ENCODER: (34, 42), Component.DECODER: (108, 125)}


@dataclass(frozen=True)
class Board:
    """The nominal peak performance of a board.

    Attributes:
        peaks: Operations per second by precision. A MAC is two operations.
        depthwise_peak: The same for depthwise layers, which cannot use matrix units.
        source: The origin of these figures, for reports.
        formats: The formats that the board runs, in order of preference.
        cpu_hz: The clock of one CPU core, or None to estimate only the network.
        watts: The power mode's budget, or None if the board has none.
        runtime_mb: The assumed range of the memory of Python and the backend's libraries.
    """

    name: str
    peaks: Mapping[Precision, float]
    depthwise_peak: float
    bytes_per_s: float
    source: str
    formats: tuple[GraphFormat, ...] = (GraphFormat.ONNX, GraphFormat.TFLITE)
    cpu_hz: float | None = None
    watts: float | None = None
    runtime_mb: tuple[float, float] = (60, 150)


def _make_orin(
    name: str, watts: int, cuda_cores: int, ghz: float, gb_per_s: float, cpu_ghz: float
) -> Board:
    """Dense throughput of the GPU, without the DLA.

    128 CUDA cores and their 4 tensor cores do 256 FP32, 2048 FP16 or 4096 INT8 operations a cycle.
    """
    fp32 = 2 * cuda_cores * ghz * 1e9
    peaks = {Precision.FP32: fp32, Precision.FP16: 8 * fp32, Precision.INT8: 16 * fp32}
    source = (
        f"nominal specification at {watts} W, {cuda_cores} CUDA cores at {ghz:g} GHz "
        f"({peaks[Precision.INT8] / 1e12:.0f} dense INT8 TOPS), {gb_per_s:g} GB/s, "
        f"CPU at {cpu_ghz:g} GHz"
    )
    formats = (GraphFormat.TENSORRT, GraphFormat.ONNX)
    board = Board(name, peaks, 2 * fp32, gb_per_s * 1e9, source, formats)
    return replace(board, cpu_hz=cpu_ghz * 1e9, watts=watts, runtime_mb=(300, 1000))


def _make_raspberry_pi(
    name: str, core: str, ghz: float, per_cycle: tuple[int, int], memory_mts: int
) -> Board:
    """Four cores with (FP32, INT8) operations `per_cycle`, and a 32-bit memory bus."""
    fp32, int8 = (4 * ghz * 1e9 * operations for operations in per_cycle)
    source = (
        f"Raspberry Pi's specification, 4 {core} at {ghz:g} GHz, 32-bit memory at {memory_mts} "
        f"MT/s; assumes {per_cycle[0]} FP32 or {per_cycle[1]} INT8 operations per core and cycle"
    )
    peaks = {Precision.FP32: fp32, Precision.INT8: int8}
    return Board(name, peaks, 2 * fp32, 4e6 * memory_mts, source, cpu_hz=ghz * 1e9)


BOARDS = {
    "jetson": (
        _make_orin("Orin Nano 8GB Super", 25, 1024, 1.02, 102, 1.728),
        _make_orin("Orin NX 16GB Super", 40, 1024, 1.173, 102, 1.984),
        _make_orin("AGX Orin 64GB", 60, 2048, 1.3, 204.8, 2.2),
        _make_orin("Orin Nano 8GB at 15 W", 15, 1024, 0.625, 68, 1.51),
        _make_orin("Orin Nano 8GB at 7 W", 7, 512, 0.408, 68, 0.96),
    ),
    "rpi": (
        _make_raspberry_pi("Raspberry Pi 4", "Cortex-A72", 1.8, (8, 16), 3200),
        _make_raspberry_pi("Raspberry Pi 5", "Cortex-A76", 2.4, (16, 64), 4267),
    ),
}


def estimate_seconds(
    layers: Iterable[LayerCost],
    pixels: int,
    board: Board,
    precision: Precision = Precision.FP32,
    regions: Collection[str] = (),
) -> float:
    """Return the time for an image of `pixels`, with `regions` in `precision` and the rest FP32."""
    total = 0.0
    for layer in layers:
        layer_precision = precision if layer.region in regions else Precision.FP32
        peak = board.peaks[layer_precision]
        if layer.kind == "depthwise":
            peak = min(peak, board.depthwise_peak)
        byte_count = (layer.values_per_pixel * pixels + layer.weights) * _BYTES_PER_VALUE[
            layer_precision
        ]
        total += max(2 * layer.macs_per_pixel * pixels / peak, byte_count / board.bytes_per_s)
    return total


def _estimate_memory_mb(
    manifest: Manifest,
    component: Component,
    tile: tuple[int, int],
    board: Board,
    value_sizes: Sequence[int],
) -> Range:
    """Return the process's memory. `value_sizes` has the bytes per value of each layer."""
    layers = list(zip(manifest.layers[component], value_sizes, strict=True))
    pixels = math.prod(tile)
    weights = sum(layer.weights * size for layer, size in layers)
    activations = pixels * max(layer.values_per_pixel * size for layer, size in layers)
    # The image and the code in float32, each in NumPy, in pinned memory and on the device.
    code_values = math.prod(get_input_shapes(manifest, Component.DECODER, tile)["code"])
    buffers = 3 * 4 * (manifest.bands * pixels + code_values)
    low, high = (weights + buffers + ratio * activations for ratio in (1, MAX_ACTIVATION_RATIO))
    return board.runtime_mb[0] + low / 1e6, board.runtime_mb[1] + high / 1e6


def _estimate_host_seconds(
    manifest: Manifest, component: Component, pixels: int, cpu_hz: float
) -> Range:
    low, high = HOST_CYCLES_PER_VALUE[component]
    if component == Component.DECODER and manifest.output != TaskType.RECONSTRUCTION:
        low, high = 0, low  # it writes no image
    seconds_per_cycle = pixels * manifest.bands / cpu_hz
    return low * seconds_per_cycle, MAX_CYCLE_RATIO * high * seconds_per_cycle


def _round_range(bounds: Range, factor: float = 1) -> Range:
    """Return `bounds` times `factor`, with two significant digits."""
    low, high = (float(f"{factor * bound:.2g}") for bound in bounds)
    return low, high


def estimate_latency(
    manifest: Manifest,
    component: Component,
    size: tuple[int, int],
    board: Board,
    precision: Precision,
) -> BenchRow:
    """Return the estimated row of `component` for an image of (H, W) `size` on `board`."""
    layers = manifest.layers.get(component)
    if not layers:
        raise InputError(f"The bundle of {manifest.model} lists no layers. Export it again.")
    candidates = (manifest.get_variant(f"{name}-{precision}") for name in board.formats)
    variant = next(filter(None, candidates), None)
    regions: Collection[str] = {layer.region for layer in layers if layer.region}
    if variant:
        regions = variant.info.quantization.regions if variant.info.quantization else ()
    seconds = estimate_seconds(layers, size[0] * size[1], board, precision, regions)
    tiling = Tiling.for_dynamic_shape(*size, manifest.stride)
    overhead = tiling.count(*size) * len(layers) * MAX_LAYER_OVERHEAD_SECONDS
    network = seconds, seconds / MIN_PEAK_FRACTION + overhead
    value_sizes = [
        _BYTES_PER_VALUE[precision if layer.region in regions else Precision.FP32]
        for layer in layers
    ]
    tile = tiling.height, tiling.width
    ranges = {
        "network_ms": _round_range(network, 1e3),
        "memory_mb": _round_range(
            _estimate_memory_mb(manifest, component, tile, board, value_sizes)
        ),
    }
    if board.cpu_hz:
        host = _estimate_host_seconds(manifest, component, size[0] * size[1], board.cpu_hz)
        ranges["host_ms"] = _round_range(host, 1e3)
        if board.watts:
            total = MIN_POWER_FRACTION * (network[0] + host[0]), network[1] + host[1]
            ranges["joules"] = _round_range(total, board.watts)
    return BenchRow.from_manifest(
        manifest,
        component,
        size,
        variant,
        kind=RowKind.ESTIMATE,
        machine=board.name,
        precision=precision,
        estimated_ms=float(f"{1e3 * seconds:.3g}"),
        source=board.source,
        power_budget_watts=board.watts,
        **{f"estimated_{name}_min": low for name, (low, _) in ranges.items()},
        **{f"estimated_{name}_max": high for name, (_, high) in ranges.items()},
    )
