"""Moves INT8 configurations behind the floating-point ones that are faster for a bundle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from edgejscc.bundle import Manifest
from edgejscc.bundle.coverage import compute_mac_fractions
from edgejscc.enums import Component, Device, Precision
from edgejscc.runtime.backends.cpu import describe_cpu

if TYPE_CHECKING:
    from edgejscc.runtime.execution import ExecutionConfig

# Without latencies from this kind of CPU, INT8 must cover this fraction of the MACs. Below it, the
# conversions at the region boundaries cost about what the regions save.
MIN_INT8_MAC_FRACTION = 0.25


def _is_slower(
    manifest: Manifest, component: Component, int8: ExecutionConfig, other: ExecutionConfig
) -> bool:
    """Return whether `int8` is known or expected to be slower than the floating-point `other`."""
    variant, record = int8.get_variant(manifest), int8.get_accuracy_record(manifest)
    if variant is None:
        return False
    fraction = compute_mac_fractions(manifest, variant).get(component, 1.0)
    latencies_ms = variant.info.latencies_ms.get(component, {})
    is_measured = latencies_ms.keys() >= {str(int8), str(other)}
    if fraction and is_measured and record and record.device == f"{Device.CPU} {describe_cpu()}":
        return latencies_ms[str(int8)] > latencies_ms[str(other)]
    return fraction < MIN_INT8_MAC_FRACTION


def demote_slow_executions(
    manifest: Manifest, component: Component, executions: Sequence[ExecutionConfig]
) -> list[ExecutionConfig]:
    """Return `executions` with each INT8 one on the CPU after every faster FP32 or bf16 one."""
    floating_point = [
        (index, execution)
        for index, execution in enumerate(executions)
        if execution.device == Device.CPU and execution.graph_precision == Precision.FP32
    ]

    def get_rank(execution: ExecutionConfig) -> float:
        ranks: list[float] = [executions.index(execution)]
        if (execution.device, execution.precision) == (Device.CPU, Precision.INT8):
            ranks += [
                index + 0.5
                for index, other in floating_point
                if _is_slower(manifest, component, execution, other)
            ]
        return max(ranks)

    return sorted(executions, key=get_rank)
