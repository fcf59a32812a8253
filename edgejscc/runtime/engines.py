"""Builds, tests and times a bundle's TensorRT engines on the machine that will run them."""

from __future__ import annotations

import hashlib
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgejscc.bundle import Bundle, Manifest, Variant
from edgejscc.bundle.reader import open_bundle
from edgejscc.bundle.writer import get_known_answer_size
from edgejscc.enums import AUTO, Backend, Component, Device, GraphFormat, Precision
from edgejscc.errors import EdgeJsccError, InputError
from edgejscc.imaging.patterns import make_test_pattern
from edgejscc.imaging.tiling import DEFAULT_IMAGE_SIZE, MAX_SINGLE_TILE
from edgejscc.runtime.backends import tensorrt
from edgejscc.runtime.backends.base import Arrays
from edgejscc.runtime.backends.cuda_buffers import Cuda
from edgejscc.runtime.backends.disk_cache import get_timing_entry
from edgejscc.runtime.backends.tensorrt_builder import OptimizationProfile, Profiles, build_engine
from edgejscc.runtime.backends.tensorrt_latency import EngineLatency, read_latency, write_latency
from edgejscc.runtime.encoder import Encoder
from edgejscc.runtime.execution import ExecutionConfig
from edgejscc.runtime.graph_inputs import get_input_shapes, make_graph_inputs, measure_median_ms
from edgejscc.runtime.pair import open_component
from edgejscc.runtime.selftest import run_self_test
from edgejscc.tasks.base import compute_relative_error

logger = logging.getLogger(__name__)
Size = tuple[int, int]
# The smallest `largest`, in pixels, unless the known answer's image is larger.
MIN_LARGEST_LENGTH = 128
# The height and width in pixels of an image whose power sum overflows FP16.
FP16_OVERFLOW_SIZE = 320
TIMING_SECONDS = 0.3
# A replay runs the same kernels, whose sums may differ only in their order.
MAX_REPLAY_ERROR = 0.01


class EngineBuildResult(NamedTuple):
    """A tested engine. `seconds` is None if it was cached, and `error` is the relative error."""

    component: Component
    precision: Precision
    path: Path
    seconds: float | None
    error: float
    latency: EngineLatency

    def __str__(self) -> str:
        action = "reused" if self.seconds is None else f"built in {self.seconds:.0f} s"
        test = f"passed its self-test (relative error {self.error:.1g})"
        height, width = self.latency.size
        timing = f"{self.latency.median_ms:.3g} ms for {height}x{width}"
        if not self.latency.uses_cuda_graph:
            timing += " without a CUDA graph, whose capture was refused"
        name = f"{self.precision} {self.component}"
        return f"The {name} was {action}, {test} and takes {timing}: {self.path}"


class TileSizes(NamedTuple):
    """The (H, W) in pixels that an engine is tuned for, and the largest that it accepts."""

    optimal: Size
    largest: Size


def resolve_tile_sizes(
    manifest: Manifest, size: Size | None = None, largest: Size | None = None
) -> TileSizes:
    """Validate the arguments of `build_engines`, and apply their defaults."""
    min_length = max(MIN_LARGEST_LENGTH, *get_known_answer_size(manifest.stride, None))
    max_size = largest or (MAX_SINGLE_TILE, MAX_SINGLE_TILE)
    if not min_length <= min(max_size) <= max(max_size) <= MAX_SINGLE_TILE:
        raise InputError(
            f"The height and width of `largest` must be {min_length} to {MAX_SINGLE_TILE}, "
            f"not {max_size[0]}x{max_size[1]}."
        )
    if size and (size[0] > max_size[0] or size[1] > max_size[1]):
        raise InputError(f"`size` must fit in {max_size[0]}x{max_size[1]}, the largest tile.")
    height, width = map(min, size or DEFAULT_IMAGE_SIZE, max_size)
    return TileSizes(manifest.fixed_size or (height, width), max_size)


def make_optimization_profiles(
    manifest: Manifest, component: Component, sizes: TileSizes
) -> Profiles:
    """Return the range of shapes of each input of `component`, for every tile up to the largest."""
    shapes = [get_input_shapes(manifest, component, size) for size in ((1, 1), *sizes)]
    return {name: OptimizationProfile(*(item[name] for item in shapes)) for name in shapes[0]}


def _validate_fp16_power(encoder: Encoder, largest: Size) -> None:
    """TensorRT 8.6 may compute the power sum in FP16, and the known answer cannot overflow it."""
    manifest = encoder.manifest
    height, width = (min(length, FP16_OVERFLOW_SIZE) for length in largest)
    pattern = make_test_pattern(height, width, manifest.bands)
    frame = encoder.encode(pattern, cbr=manifest.cbr_range[1], warn=False)
    power = float(np.mean(np.abs(frame.symbols) ** 2))
    if not abs(power - 1) < 0.01:
        raise EdgeJsccError(
            f"The fp16 engine's symbol power is {power:.3g}, expected 1. Use int8 or fp32."
        )


def _validate_replay(session: tensorrt.TensorRtSession, inputs: Arrays) -> None:
    """Require a CUDA graph's outputs to follow its inputs, and to match a plain run's."""
    expected = {name: array.copy() for name, array in session.run(inputs).items()}

    def compute_error(outputs: Arrays) -> float:
        return float(np.max([compute_relative_error(outputs[n], expected[n]) for n in expected]))

    other_inputs = {name: array * np.float32(0.75) for name, array in inputs.items()}
    if compute_error(session.run(other_inputs)) == 0:
        raise EdgeJsccError("It failed its replay test: other inputs gave identical outputs.")
    if not (error := compute_error(session.run(inputs))) <= MAX_REPLAY_ERROR:
        raise EdgeJsccError(
            f"It failed its replay test: the outputs differ from the first run's by a relative "
            f"error of {error:.2g}."
        )


def _test_engine(
    bundle: Bundle, variant: Variant, component: Component, sizes: TileSizes, is_new: bool
) -> tuple[float, EngineLatency]:
    """Return the self-test's relative error and the latency, or raise `EdgeJsccError`."""
    execution = ExecutionConfig(Backend.TENSORRT, variant.precision, Device.CUDA)
    loaded = open_component(bundle, component, execution)
    error = run_self_test(loaded)
    can_overflow = variant.precision == Precision.FP16 and variant.tile is None
    if is_new and can_overflow and isinstance(loaded, Encoder):
        _validate_fp16_power(loaded, sizes.largest)
    del loaded  # frees its context, which holds the memory for the largest tile
    inputs = make_graph_inputs(bundle.manifest, component, sizes.optimal)
    session = tensorrt.TensorRtSession(bundle.read(variant.graphs[component]), execution)
    with session:
        _validate_replay(session, inputs)
        median_ms = measure_median_ms(lambda: session.run(inputs), TIMING_SECONDS)
        gpu = Cuda().describe_gpu()
        return error, EngineLatency(median_ms, sizes.optimal, gpu, session.uses_cuda_graph)


def _build_cached_engine(
    bundle: Bundle, variant: Variant, component: Component, sizes: TileSizes, use_cache: bool
) -> EngineBuildResult:
    graph, precision = bundle.read(variant.graphs[component]), variant.precision
    graph_sha256 = hashlib.sha256(graph).hexdigest()
    entry = tensorrt.get_cache_entry(graph_sha256)
    if use_cache and entry.read() and (latency := read_latency(graph_sha256)):
        try:
            cached_sizes = sizes._replace(optimal=latency.size)
            error, latency = _test_engine(bundle, variant, component, cached_sizes, is_new=False)
        except EdgeJsccError:  # the file is intact but unusable, as after a driver update
            entry.path.unlink()
        else:
            with suppress(InputError):  # a read-only cache keeps the earlier latency
                write_latency(graph_sha256, latency)
            return EngineBuildResult(component, precision, entry.path, None, error, latency)
    timing_entry = get_timing_entry(tensorrt.describe_library(), Cuda().describe_gpu())
    profiles = make_optimization_profiles(bundle.manifest, component, sizes)
    start_time = time.monotonic()
    build = build_engine(graph, precision, profiles, timing_entry.read() or b"")
    with entry.stage(build.engine):
        error, latency = _test_engine(bundle, variant, component, sizes, is_new=True)
    write_latency(graph_sha256, latency)
    timing_entry.write(build.timings)
    seconds = time.monotonic() - start_time
    return EngineBuildResult(component, precision, entry.path, seconds, error, latency)


def build_engines(
    bundle: Bundle | str | Path,
    precision: str = AUTO,
    components: Sequence[Component] = tuple(Component),
    size: Size | None = None,
    largest: Size | None = None,
    force: bool = False,
) -> list[EngineBuildResult]:
    """Build an engine for each TensorRT graph, and cache and time it if it passes its tests.

    Args:
        bundle: A bundle or a pack, or its path.
        precision: The variant to build, or "auto" for all.
        components: The components to build, of those that the bundle has.
        size: The (H, W) in pixels that TensorRT tunes for.
        largest: The (H, W) in pixels of the largest tile, which determines the GPU memory.
        force: Rebuild even if a cached engine passes. `size` and `largest` imply it.

    Raises:
        InputError: If a size is invalid, there is no such graph, or TensorRT is unavailable.
        EdgeJsccError: If a build or its test fails. The other engines are built first.
    """
    bundle = open_bundle(bundle)
    manifest = bundle.manifest
    requested_precision = Precision.parse_auto(precision, "precision")
    sizes = resolve_tile_sizes(manifest, size, largest)
    targets = [
        (variant, component)
        for variant in manifest.variants
        if variant.format == GraphFormat.TENSORRT
        and requested_precision in (None, variant.precision)
        for component in components
        if component in variant.graphs
    ]
    execution = ExecutionConfig(
        Backend.TENSORRT, requested_precision or Precision.FP16, Device.CUDA
    )
    if not targets:
        raise InputError(
            f"{bundle.path} has no such TensorRT graph. Add one with 'edgejscc export "
            f"--model {manifest.model} --format tensorrt --precision {execution.precision}'."
        )
    if reason := execution.get_unavailable_reason():
        raise InputError(f"Cannot build engines on this machine (see docs/boards.md): {reason}")
    use_cache = not (force or size or largest)
    results, failures = [], []
    for variant, component in targets:
        logger.info("Building the %s %s, which can take minutes", variant.precision, component)
        try:
            results.append(_build_cached_engine(bundle, variant, component, sizes, use_cache))
        except InputError:
            raise
        except EdgeJsccError as error:
            failures.append(f"The {variant.precision} {component} was not built. {error}")
    if failures:
        raise EdgeJsccError("\n".join([*failures, *map(str, results)]))
    return results
