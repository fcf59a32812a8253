import subprocess
import sys
from pathlib import Path

import pytest

from edgejscc.bench.roofline import BOARDS, Board, estimate_seconds
from edgejscc.bundle import Bundle
from edgejscc.bundle.manifest import LayerCost
from edgejscc.bundle.pack import pack_component
from edgejscc.enums import Component

BOARD = Board("", {"fp32": 100.0, "int8": 1000.0}, 200.0, 40.0, "")


def test_layer_time_is_maximum_of_compute_and_memory_time():
    compute_bound, memory_bound = (
        LayerCost("dense", "a", 500, 1, 0),
        LayerCost("other", "", 0, 3, 10),
    )
    assert estimate_seconds([compute_bound], 10, BOARD) == 100
    assert estimate_seconds([memory_bound], 10, BOARD) == 4
    assert estimate_seconds([compute_bound, memory_bound], 10, BOARD, "int8", ["a"]) == 10 + 4
    assert (
        estimate_seconds([LayerCost("depthwise", "a", 500, 1, 0)], 10, BOARD, "int8", ["a"]) == 50
    )


def test_orin_peaks_match_published_dense_tops():
    peaks = [board.peaks["int8"] / 1e12 for board in BOARDS["jetson"]]
    assert peaks == pytest.approx([33, 38, 85, 20, 7], abs=0.5)


@pytest.mark.parametrize("component", list(Component))
def test_layer_costs_sum_to_pytorch_count(component, edge_bundle):
    manifest = Bundle(edge_bundle).manifest
    layers, cost = manifest.layers[component], manifest.costs[component]
    # Inference rewrites change the counts slightly.
    assert sum(layer.macs_per_pixel for layer in layers) == pytest.approx(cost.macs_per_pixel, 0.05)
    assert sum(layer.weights for layer in layers) == pytest.approx(cost.parameters, 0.05)
    assert {layer.kind for layer in layers} == {"dense", "depthwise", "other"}
    assert any(layer.region.startswith(component) for layer in layers)


def test_roofline_error_script_reports_ratio(edge_bundle, tmp_path):
    script = Path(__file__).parents[2] / "bench" / "roofline_error.py"
    onboard = pack_component(edge_bundle, "onboard", tmp_path / "a.pack").path
    arguments = [sys.executable, script, onboard, "--size", "128x128", "--runs", "1"]
    lines = subprocess.check_output(arguments, text=True).splitlines()
    estimate, measured, ratio = map(float, lines[-1].split()[-3:])
    assert "GFLOP/s" in lines[0] and ratio == pytest.approx(measured / estimate, 0.2)
