"""The properties of this machine that determine an execution configuration's arithmetic."""

from __future__ import annotations

from typing import NamedTuple

from edgejscc.runtime.backends import BACKENDS
from edgejscc.runtime.execution import ExecutionConfig


class Environment(NamedTuple):
    """The fields that an `AccuracyRecord` stores under the same names."""

    device: str
    compute_precision: str
    engine_version: str


def get_environment(execution: ExecutionConfig) -> Environment:
    """Return the environment of `execution`, which must be available on this machine."""
    session_class = BACKENDS[execution.backend]
    return Environment(
        f"{execution.device} {session_class.describe_device(execution.device)}",
        str(session_class.describe_compute_precision(execution.precision, execution.device)),
        session_class.get_version(),
    )
