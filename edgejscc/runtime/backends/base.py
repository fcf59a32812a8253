"""`InferenceSession`, the base class of every backend, and the graph metadata that they read."""

from __future__ import annotations

import os
import platform
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from edgejscc.enums import Backend, Device, GraphFormat, Precision
from edgejscc.runtime.backends.cpu import describe_cpu, get_cpu_features

if TYPE_CHECKING:
    from edgejscc.runtime.execution import ExecutionConfig

Arrays = Mapping[str, NDArray[Any]]

# Metadata keys of an INT8 graph.
# JSON (input, output) tensor names of the Q/DQ pairs that only integer-only kernels require.
OPTIONAL_QDQ_KEY = "optional_roundings"
# The same, plus the pairs before depthwise layers and multiplications, which are faster in bf16.
OPTIONAL_BF16_QDQ_KEY = "optional_in_bf16"
# JSON (input, output, block size) of each chain of nodes that is equivalent to a DepthToSpace.
SHUFFLES_KEY = "shuffles"
# Present if no weight outside depthwise layers exceeds MAX_UNSATURATED_WEIGHT.
SEVEN_BIT_WEIGHTS = "seven_bit_weights"
# Two products of this weight and a uint8 activation fit in an int16 sum.
MAX_UNSATURATED_WEIGHT = 64


class InferenceSession(ABC):
    """One graph loaded in one backend. As a context manager, it closes on exit.

    A subclass sets the class attributes and implements `import_backend_module`, `_load` and `run`.

    Attributes:
        graph_format: The format of the graphs that the backend loads.
        extra: The extra of edgejscc that installs the backend.
        packages: Import names, of which at least one must be installed.
        proxy_backend: The backend that measures accuracy at export, if not this one.
        supports_packed_pixels: Whether the backend converts uint8 pixels faster than NumPy.
        packed_pixels: Whether the tensor `image` is 1 x H x W x C uint8 in this session.
            Otherwise it is 1 x C x H x W float32 in [0, 1].
    """

    graph_format: ClassVar[GraphFormat]
    extra: ClassVar[str]
    packages: ClassVar[tuple[str, ...]]
    proxy_backend: ClassVar[Backend | None] = None
    supports_packed_pixels: ClassVar[bool] = False

    def __init__(
        self,
        graph: bytes,
        execution: ExecutionConfig,
        *,
        threads: int | None = None,
        packed_pixels: bool = False,
        fp32_residual_path: bool = False,
    ) -> None:
        """Load a graph.

        Args:
            graph: The serialized graph, in `graph_format`.
            execution: The compute precision and the device.
            threads: The number of CPU threads, or None for all usable cores.
            packed_pixels: Request a uint8 `image` tensor. The attribute reports the outcome.
            fp32_residual_path: Keep residual sums in FP32 where the backend computes in bf16.
        """
        self.execution = execution
        self.threads = threads
        self.packed_pixels = packed_pixels and self.supports_packed_pixels
        self.fp32_residual_path = fp32_residual_path
        self._load(graph)

    def __enter__(self) -> InferenceSession:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def _load(self, graph: bytes) -> None:
        """Load `graph`, and clear `packed_pixels` if it has no tensor named `image`."""

    @abstractmethod
    def run(self, inputs: Arrays) -> Arrays:
        """Run the graph on named arrays, ignoring names that it has no input for.

        Returns:
            The outputs by name. They may be buffers that the next run overwrites.
        """

    def prepare(self, inputs: Arrays) -> None:  # noqa: B027
        """Compile for the shapes of `inputs` before the first run, if the backend compiles."""

    def close(self) -> None:  # noqa: B027
        """Release the device resources, if any. The session must not run afterwards."""

    @staticmethod
    @abstractmethod
    def import_backend_module() -> ModuleType:
        """Import the backend's library, or raise `InputError` with the install command."""

    @classmethod
    def is_installed(cls) -> bool:
        """Return whether one of `packages` is installed, without importing it."""
        return any(find_spec(package) for package in cls.packages)

    @classmethod
    def get_unavailable_reason(cls, precision: Precision, device: Device) -> str | None:
        """Return why the installed backend cannot use `precision` on `device`, or None."""
        return None

    @classmethod
    def get_version(cls) -> str:
        """Return the version of the backend's top-level package."""
        package_name = cls.import_backend_module().__name__.partition(".")[0]
        return str(getattr(sys.modules[package_name], "__version__", "unknown"))

    @classmethod
    def describe_device(cls, device: Device) -> str:
        """Return a name that is equal for processors on which the backend uses equal kernels."""
        if device == Device.CPU:
            return describe_cpu()
        # The driver names each GPU on the first line of its file.
        paths = sorted(Path("/proc/driver/nvidia/gpus").glob("*/information"))
        names = [" ".join(path.read_text().partition("\n")[0].split()[1:]) for path in paths]
        return ", ".join(names) or f"on {platform.node()}"

    @classmethod
    def describe_compute_precision(cls, precision: Precision, device: Device) -> str:
        """Return the number formats in which this machine executes a `precision` graph."""
        if precision == Precision.FP16 and device == Device.CPU:
            return Precision.FP16 if "asimdhp" in get_cpu_features() else Precision.FP32
        return "int8 + fp32" if precision == Precision.INT8 else precision


def make_conditioning_inputs(snr_db: float, cbr: float) -> dict[str, NDArray[Any]]:
    """Return the graph inputs `snr_db` and `cbr`, each float32 of shape (1,)."""
    return {"snr_db": np.array([snr_db], np.float32), "cbr": np.array([cbr], np.float32)}


def count_usable_cores() -> int:
    """Return the number of cores in this process's CPU affinity mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
