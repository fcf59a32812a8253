"""The encoder and decoder on a real GPU, and the sensors of a real Jetson. Elsewhere these skip."""

import numpy as np
import pytest

from edgejscc import Decoder, Encoder
from edgejscc.bench import machine
from edgejscc.runtime.engines import build_engines
from edgejscc.runtime.execution import ExecutionConfig
from edgejscc.runtime.selftest import TOLERANCES, run_self_test
from edgejscc.tasks.base import compute_relative_error

TENSORRT, PROVIDER = (
    ExecutionConfig("tensorrt", "fp16", "cuda"),
    ExecutionConfig("onnxruntime", "fp32", "cuda"),
)


@pytest.mark.parametrize("execution", [TENSORRT, PROVIDER], ids=str)
def test_gpu_output_matches_cpu(execution, request, photo):
    if reason := execution.get_unavailable_reason():
        pytest.skip(f"needs {execution}: {reason}")
    bundle = request.getfixturevalue("board_bundle")
    if execution == TENSORRT:
        build_engines(bundle)
    options = {**execution._asdict(), "bundle": bundle}
    encoder, tolerance = Encoder(**options), TOLERANCES[execution.precision]
    assert max(run_self_test(encoder), run_self_test(Decoder(**options))) <= tolerance
    reference = Encoder(bundle, "onnxruntime", "fp32", device="cpu")
    largest = np.tile(photo, (11, 8, 1))[:2048]
    runs = [(photo, 0, "1/12"), (photo, 20, "1/4"), (photo, 5, "1/20"), (largest, 10, "1/4")]
    for run in runs:
        actual, expected = encoder.encode(*run).symbols, reference.encode(*run).symbols
        assert compute_relative_error(actual, expected) <= tolerance


@pytest.mark.skipif(machine.detect_board() != "jetson", reason="needs a Jetson")
def test_jetson_sensors_and_configuration_are_readable():
    assert {"jetpack", "power_mode", "power_rails"} <= machine.describe_machine().keys()
    reading = machine.Sensors().read()
    assert None not in reading and 1 < reading.watts < 150
