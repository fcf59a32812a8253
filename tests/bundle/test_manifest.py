"""The typed views of a manifest's stored details."""

import dataclasses
import json
from pathlib import Path

import pytest

from edgejscc.bundle import Bundle
from edgejscc.bundle.manifest import ModelInfo, QuantizationConfig, RegionSensitivity, Variant
from edgejscc.records import to_json
from edgejscc.workflows.inspect import make_sensitivity_table

RELEASE = Path(__file__).parents[1] / "released/0.4.0"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bundle", ModelInfo()),
        ("imported", ModelInfo(requires_full_code=True)),
        ("classifier", ModelInfo(class_names=("field", "sea"))),
        ("detector", ModelInfo(class_names=("field", "sea"), has_oriented_boxes=True)),
    ],
)
def test_model_info_reads_released_details(name, expected):
    manifest = Bundle(RELEASE / name).manifest
    assert manifest.model_info == expected
    stored = json.loads((RELEASE / name / "manifest.json").read_text())
    for key in "details", "interface":
        assert json.dumps(to_json(manifest)[key]) == json.dumps(stored[key])


def test_with_info_writes_stored_keys_and_keeps_unknown_keys():
    config = QuantizationConfig("0" * 16, ("a",), {"a.input": 0.5})
    variant = Variant("onnx", "int8", {}, details={"parity_error": 0.1, "unknown": 1})
    changed = variant.with_info(quantization=config, parity_error=0.2, fp32_residual_path=True)
    assert list(changed.details) == ["parity_error", "unknown", "plan", "exact_main_path"]
    assert (changed.info.quantization, changed.info.parity_error) == (config, 0.2)
    assert variant.info.quantization is None


def test_variant_rejects_invalid_quantization_config():
    with pytest.raises(ValueError, match=r"quantization\.regions"):
        Variant("onnx", "int8", {}, details={"plan": {"pair_id": "0", "regions": 3}})


def test_sensitivity_table_marks_quantized_regions():
    sensitivity = {"a": RegionSensitivity(0.1, 2.0), "b": RegionSensitivity(0.9, 1.0, 5.0)}
    config = QuantizationConfig("0" * 16, ("a",), sensitivity=sensitivity)
    variant = Variant("onnx", "int8", {}).with_info(quantization=config)
    manifest = dataclasses.replace(Bundle(RELEASE / "bundle").manifest, variants=(variant,))
    rows = make_sensitivity_table(manifest).rows
    assert [row.pop("mac_percent") for row in rows] == [None, None]  # not recorded above
    assert rows == [
        {"region": "a", "precision": "int8", "drop": 0.1, "saved_ms": 2.0, "vivid_drop": 0.0},
        {"region": "b", "precision": "float", "drop": 0.9, "saved_ms": 1.0, "vivid_drop": 5.0},
    ]
