"""Records the inputs that the runtime passes to a model's graphs, whatever their names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from edgejscc.bundle import Manifest, Variant
from edgejscc.bundle.writer import InMemoryBundle
from edgejscc.enums import Component, GraphFormat, Precision
from edgejscc.evaluation.gate import REFERENCE_EXECUTION, make_operating_points
from edgejscc.graphs import RemoveAnnotations, run_passes
from edgejscc.link.channels import Channel
from edgejscc.link.simulate import simulate_reception
from edgejscc.runtime.backends.base import Arrays, InferenceSession
from edgejscc.runtime.backends.onnxruntime import OnnxRuntimeSession
from edgejscc.runtime.component import CodecComponent
from edgejscc.runtime.decoder import Decoder
from edgejscc.runtime.encoder import Encoder


class _RecordingSession(OnnxRuntimeSession):
    """Appends a copy of the inputs of each run to `calls`."""

    def __init__(self, graph: bytes, calls: list[Arrays]) -> None:
        super().__init__(graph, REFERENCE_EXECUTION)
        self.calls = calls

    def run(self, inputs: Arrays) -> Arrays:
        self.calls.append({name: array.copy() for name, array in inputs.items()})
        return super().run(inputs)


class _RecordingComponent(CodecComponent):
    def __init__(self, bundle: InMemoryBundle) -> None:
        self.calls: list[Arrays] = []
        super().__init__(bundle, **REFERENCE_EXECUTION._asdict(), threads=1, warn=False)

    def _open_session(self, packed_pixels: bool, threads: int | None) -> InferenceSession:
        return _RecordingSession(self.bundle.read(self.variant.graphs[self.component]), self.calls)


class _RecordingEncoder(_RecordingComponent, Encoder):
    pass


class _RecordingDecoder(_RecordingComponent, Decoder):
    pass


def record_graph_inputs(
    manifest: Manifest, annotated: Mapping[Component, ir.Model], images: Sequence[NDArray[Any]]
) -> dict[Component, list[Arrays]]:
    """Send `images` through AWGN in FP32, and return the inputs of every run of each graph.

    Args:
        manifest: Gives the operating points, through which the images cycle.
        annotated: The traced graph of each component.
        images: H x W x C uint8 arrays.
    """
    graphs = {
        str(component): run_passes(graph, [RemoveAnnotations()]).SerializeToString()
        for component, graph in annotated.items()
    }
    file_names = {name: name for name in graphs}
    variant = Variant(GraphFormat.ONNX, Precision.FP32, file_names, manifest.fixed_size)
    bundle = InMemoryBundle(Path(), replace(manifest, variants=(variant,)), graphs)
    encoder, decoder = _RecordingEncoder(bundle), _RecordingDecoder(bundle)
    for seed, (image, point) in enumerate(zip(images, cycle(make_operating_points(manifest)))):
        frame = encoder.encode(image, point.snr_db, point.cbr, warn=False)
        received, _ = simulate_reception(frame, Channel(), point.snr_db, seed, None)
        decoder.decode_received(received)
    return {Component.ENCODER: encoder.calls, Component.DECODER: decoder.calls}
