"""The shapes of a graph's inputs for an image size, and synthetic values for timing."""

from __future__ import annotations

import re
import statistics
import time
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from edgejscc.bundle import Manifest
from edgejscc.enums import Component
from edgejscc.imaging.patterns import make_test_pattern
from edgejscc.imaging.pixels import to_planar
from edgejscc.rate import ceil_divide
from edgejscc.runtime.backends.base import Arrays, make_conditioning_inputs

# The second run captures a CUDA graph, and the third is its first replay.
WARM_UP_RUNS = 3
MIN_RUNS = 5


def get_input_shapes(
    manifest: Manifest, component: Component, size: tuple[int, int]
) -> dict[str, tuple[int, ...]]:
    """Return each input's shape by name, for a tile of (H, W) `size` padded to the stride."""
    height, width = (ceil_divide(length, manifest.stride) * manifest.stride for length in size)
    shapes = {}
    for name, port in manifest.interface[component]["inputs"].items():
        shape = list(port["shape"])
        for axis, dimension in enumerate(shape):
            if isinstance(dimension, int) and dimension > 0:
                continue
            # An exported dimension is written as "H/8". An imported one may have any name.
            match = re.fullmatch(r"[HW]/([1-9][0-9]*)", str(dimension))
            stride = int(match[1]) if match else manifest.code_stride if name == "code" else 1
            shape[axis] = {2: height // stride, 3: width // stride}.get(axis, 1)
        shapes[name] = tuple(shape)
    return shapes


def make_graph_inputs(manifest: Manifest, component: Component, size: tuple[int, int]) -> Arrays:
    """Return float32 inputs for a tile of (H, W) `size`, at the default CBR and the middle SNR.

    The image is the test pattern, the code is noise of unit power, and other inputs are ones.
    """
    shapes = get_input_shapes(manifest, component, size)
    inputs = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    if component == Component.ENCODER:
        _, bands, height, width = shapes["image"]
        inputs["image"] = np.ascontiguousarray(to_planar(make_test_pattern(height, width, bands)))
    else:
        noise = np.random.default_rng(0).standard_normal(shapes["code"], np.float32)
        inputs["code"] = noise * np.float32(0.5**0.5)
    snr_db, cbr = sum(manifest.snr_db_range) / 2, float(Fraction(manifest.default_cbr))
    return inputs | make_conditioning_inputs(snr_db, cbr)


def measure_median_ms(run_once: Callable[[], object], seconds: float) -> float:
    """Return the median duration of `run_once`, over at least `seconds` and `MIN_RUNS` runs."""
    for _ in range(WARM_UP_RUNS):
        run_once()
    durations: list[float] = []
    deadline = time.monotonic() + seconds
    while len(durations) < MIN_RUNS or time.monotonic() < deadline:
        start_time = time.perf_counter()
        run_once()
        durations.append(time.perf_counter() - start_time)
    return float(f"{1e3 * statistics.median(durations):.4g}")
