"""Times a variant beside the FP32 graphs, so that automatic selection can skip a slower one."""

from __future__ import annotations

import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray

from edgejscc.bundle import Bundle
from edgejscc.enums import Backend, Component, Precision
from edgejscc.runtime.execution import ExecutionConfig
from edgejscc.runtime.pair import open_pair

_ROUND_COUNT = 5
_FLOATING_POINT_EXECUTIONS = (
    ExecutionConfig(Backend.OPENVINO, Precision.BF16),
    ExecutionConfig(Backend.OPENVINO, Precision.FP32),
    ExecutionConfig(Backend.ONNXRUNTIME, Precision.FP32),
)


def _prepare_calls(
    bundle: Bundle, execution: ExecutionConfig, image: NDArray[Any]
) -> dict[Component, Callable[[], object]]:
    encoder, decoder = open_pair(bundle, **execution._asdict(), threads=1)
    frame = encoder.encode(image, warn=False)
    return {
        Component.ENCODER: lambda: encoder.encode(image, warn=False),
        Component.DECODER: lambda: decoder.decode_result(frame),
    }


def measure_latencies_ms(
    bundle: Bundle, executions: Sequence[ExecutionConfig], image: NDArray[Any]
) -> dict[str, dict[str, float]]:
    """Return the CPU time on one thread, by component and then by execution configuration.

    Args:
        bundle: Has the FP32 ONNX graphs, and those of `executions`.
        executions: Timed in turn with the floating-point configurations that this machine has.
        image: The H x W x C uint8 input.
    """
    baselines = [item for item in _FLOATING_POINT_EXECUTIONS if not item.get_unavailable_reason()]
    calls = {
        (component, str(execution)): call
        for execution in (*executions, *baselines)
        for component, call in _prepare_calls(bundle, execution, image).items()
        if component not in bundle.manifest.fp32_only
    }
    rounds = [
        {key: timeit.timeit(call, timer=time.process_time, number=1) for key, call in calls.items()}
        for _ in range(_ROUND_COUNT)
    ]
    latencies_ms: dict[str, dict[str, float]] = {}
    for component, name in calls:
        seconds = min(times[component, name] for times in rounds)
        latencies_ms.setdefault(str(component), {})[name] = round(1000 * seconds, 3)
    return latencies_ms
