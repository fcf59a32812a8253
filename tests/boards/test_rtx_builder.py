"""The graphs parse and build in a real builder, TensorRT-RTX's, which needs no GPU for that.

CI builds starjscc-edge. EDGEJSCC_TEST_ALL_MODELS=1 builds every model.
"""

import json
import os
import subprocess
import sys
from fractions import Fraction

import pytest

from edgejscc import models
from edgejscc.export.formats import FORMATS, TracedModel
from edgejscc.export.manifest import build_manifest
from edgejscc.quantization.config import get_region_points, make_config_from_scales
from edgejscc.quantization.regions import group_points_by_region
from edgejscc.runtime.engines import make_optimization_profiles, resolve_tile_sizes

IN_CI = ("starjscc-edge",)
BUILD = """
import json, pathlib, sys
from edgejscc import EdgeJsccError
from edgejscc.runtime.backends.tensorrt_builder import build_engine
timings = b""
for path, precision, profiles in json.load(sys.stdin):
    try:
        graph = pathlib.Path(path).read_bytes()
        engine, timings = build_engine(graph, precision, profiles, timings)
        print("built", len(engine))
    except EdgeJsccError as error:
        print("failed", path, repr(error))
"""


def build_graphs(rtx, jobs):
    process = subprocess.run(
        [sys.executable, "-c", BUILD],
        input=json.dumps(jobs),
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(rtx), *sys.path])},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.splitlines()


@pytest.mark.parametrize("name", models.NAMES)
def test_graphs_build_in_every_precision(name, tool, traced, tmp_path):
    rtx = tool("rtx")
    if name not in IN_CI and not os.environ.get("EDGEJSCC_TEST_ALL_MODELS"):
        pytest.skip("slow: set EDGEJSCC_TEST_ALL_MODELS=1")
    model, annotated = traced(name)
    manifest = build_manifest(model, Fraction(model.config.cbr_range[1]))
    # Quantize every region, the most that a search can select. The builder accepts any scales.
    regions = [
        points for graph in annotated.values() for points in group_points_by_region(graph).values()
    ]
    scales = {point.name: 0.05 for points in regions for point in points}
    config = make_config_from_scales(
        "", scales | dict(model.provenance.int8_scales), annotated.values()
    )
    jobs, source = [], TracedModel(model, annotated, model.tile)
    for component in sorted(annotated.keys() - model.fp32_only):
        for precision in ("fp32", "fp16", "int8"):
            path = tmp_path / f"{component}.{precision}.onnx"
            path.write_bytes(FORMATS["tensorrt"].convert(source, component, precision, config))
            is_quantized = precision == "int8" and bool(
                get_region_points(annotated[component], config)
            )
            assert (b"QuantizeLinear" in path.read_bytes()) == is_quantized
            profiles = make_optimization_profiles(manifest, component, resolve_tile_sizes(manifest))
            jobs.append((str(path), precision, profiles))
    lines = build_graphs(rtx, jobs)
    assert [line.split()[0] for line in lines] == ["built"] * len(jobs), lines


def test_builder_rejects_unknown_operator(tool, edge_bundle, tmp_path):
    graph = (edge_bundle / "encoder.onnx").read_bytes()
    (tmp_path / "invalid.onnx").write_bytes(graph.replace(b"Floor", b"Flour"))
    (line,) = build_graphs(tool("rtx"), [(str(tmp_path / "invalid.onnx"), "fp32", {})])
    assert line.startswith("failed") and "cannot read the graph" in line
