"""Compiles a graph for recurring input shapes, since backends fuse more with static shapes."""

from __future__ import annotations

import functools
import time
from collections import defaultdict
from collections.abc import Callable

from edgejscc.runtime.backends.base import Arrays

# Each specialized graph holds its own buffers.
MAX_SPECIALIZED_GRAPHS = 2
# The number of input shapes whose time on the dynamic graph is tracked.
MAX_TRACKED_SHAPES = 1024
Shapes = tuple[tuple[int, ...], ...]
RunFunction = Callable[[Arrays], Arrays]


class ShapeSpecializationCache:
    """Runs each input on a graph compiled for its shapes, or on one with dynamic shapes.

    The first shapes are specialized at once. Others are specialized when their total time on the
    dynamic graph reaches the time spent compiling.

    Args:
        input_names: The graph's inputs.
        compile_graph: Compiles for shapes in the order of `input_names`; None means dynamic.
    """

    def __init__(
        self, input_names: list[str], compile_graph: Callable[[Shapes | None], RunFunction]
    ) -> None:
        self._input_names = input_names
        self._compile_graph = compile_graph
        self._specialized: dict[Shapes, RunFunction] = {}
        self._dynamic_seconds: dict[Shapes, float] = defaultdict(float)
        self._compile_seconds = 0.0

    def run(self, inputs: Arrays) -> Arrays:
        """Run the graph on the arrays of `inputs` that `input_names` lists."""
        inputs = {name: inputs[name] for name in self._input_names}
        shapes = tuple(array.shape for array in inputs.values())
        if shapes in self._specialized:
            return self._specialized[shapes](inputs)
        if self._dynamic_seconds[shapes] >= self._compile_seconds:
            return self._specialize(shapes)(inputs)
        run_dynamic = self._dynamic_graph  # the first access compiles, which must not be timed
        start_time = time.perf_counter()
        outputs = run_dynamic(inputs)
        self._dynamic_seconds[shapes] += time.perf_counter() - start_time
        if len(self._dynamic_seconds) > MAX_TRACKED_SHAPES:
            del self._dynamic_seconds[next(iter(self._dynamic_seconds))]
        return outputs

    def prepare(self, inputs: Arrays) -> None:
        """Compile for the shapes of `inputs`, unless a graph has been compiled already."""
        if not self._specialized:
            self._specialize(tuple(inputs[name].shape for name in self._input_names))

    @functools.cached_property
    def _dynamic_graph(self) -> RunFunction:
        return self._compile_graph(None)

    def _specialize(self, shapes: Shapes) -> RunFunction:
        if len(self._specialized) == MAX_SPECIALIZED_GRAPHS:
            del self._specialized[next(iter(self._specialized))]
        start_time = time.perf_counter()
        self._specialized[shapes] = self._compile_graph(shapes)
        self._dynamic_seconds.clear()
        # Cumulative, so that shapes that evict each other are recompiled less and less often.
        self._compile_seconds += time.perf_counter() - start_time
        return self._specialized[shapes]
