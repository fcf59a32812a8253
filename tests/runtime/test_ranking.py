"""Automatic selection skips INT8 where floating point is faster."""

from dataclasses import replace

import pytest

from edgejscc.bundle import Bundle
from edgejscc.bundle.coverage import compute_mac_fractions
from edgejscc.enums import Backend, Component, Device, Precision
from edgejscc.runtime.environment import get_environment
from edgejscc.runtime.execution import ExecutionConfig, ExecutionOptions, select_executions

INT8 = ExecutionConfig(Backend.ONNXRUNTIME, Precision.INT8)
FP32 = ExecutionConfig(Backend.ONNXRUNTIME, Precision.FP32)


def select_first(manifest, component, precision=None):
    options = ExecutionOptions(Backend.ONNXRUNTIME, precision, Device.CPU)
    return next(select_executions(manifest, component, options))


@pytest.fixture
def make_manifest(edge_int8):
    """Return a function that edits the INT8 variant, as if it had been measured on `device`."""
    manifest = Bundle(edge_int8).manifest

    def edit_variant(device, **info):
        variant = INT8.get_variant(manifest).with_info(**info)
        variant = replace(
            variant, quality=tuple(replace(r, device=device) for r in variant.quality)
        )
        return replace(manifest, variants=(FP32.get_variant(manifest), variant))

    return edit_variant


def test_auto_skips_int8_for_the_component_that_measured_slower_on_this_cpu(make_manifest):
    latencies_ms = {
        "encoder": {str(INT8): 2.0, str(FP32): 1.0},
        "decoder": {str(INT8): 1.0, str(FP32): 2.0},
    }
    manifest = make_manifest(get_environment(INT8).device, latencies_ms=latencies_ms)
    assert [select_first(manifest, component) for component in Component] == [FP32, INT8]
    assert select_first(manifest, Component.ENCODER, Precision.INT8) == INT8
    assert select_first(make_manifest("cpu other", latencies_ms=latencies_ms), "encoder") == INT8


def test_auto_skips_int8_that_covers_few_macs_on_another_cpu(make_manifest):
    config = INT8.get_variant(make_manifest(None)).info.quantization
    encoder_regions = [name for name in config.regions if name.startswith("encoder")]
    manifest = make_manifest("cpu other", quantization=config.exclude_regions(encoder_regions[1:]))
    fractions = compute_mac_fractions(manifest, INT8.get_variant(manifest))
    assert fractions == pytest.approx({"encoder": 0.155, "decoder": 0.945}, abs=0.01)
    assert [select_first(manifest, component) for component in Component] == [FP32, INT8]
