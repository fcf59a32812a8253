"""The latencies that `edgejscc build` measured, by which automatic selection ranks engines."""

from __future__ import annotations

import json
from dataclasses import dataclass

from edgejscc.records import from_json, to_json
from edgejscc.runtime.backends.tensorrt import get_cache_entry

_SUFFIX = ".latency"


@dataclass(frozen=True)
class EngineLatency:
    """The median time of one run with its copies, for a tile of (H, W) `size` on `gpu`.

    `gpu` includes the SM count, and so differs between a Jetson's power modes.
    """

    median_ms: float
    size: tuple[int, int]
    gpu: str
    uses_cuda_graph: bool


def read_latency(graph_sha256: str) -> EngineLatency | None:
    """Return the latency of the graph's engine, or None unless one passed its tests here."""
    content = get_cache_entry(graph_sha256, _SUFFIX).read()
    if content is None or not get_cache_entry(graph_sha256).path.exists():
        return None
    return from_json(EngineLatency, json.loads(content))


def write_latency(graph_sha256: str, latency: EngineLatency) -> None:
    """Record the latency of the graph's cached engine."""
    get_cache_entry(graph_sha256, _SUFFIX).write(json.dumps(to_json(latency)).encode())
