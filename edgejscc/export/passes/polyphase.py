"""Removes the zero taps from the polyphase form of a transposed convolution.

`passes/modules.py` pads the kernels of all phases to one size, which gives a single INT8 layer.
In floating point, one convolution per phase is faster: 25 taps instead of 36 for a 5x5 kernel.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgejscc.graphs import (
    GraphPass,
    add_constant,
    get_constant,
    get_input,
    get_name,
    insert_node,
    is_dense_convolution,
    replace_value,
)

# Above this fraction of remaining taps, concatenating the phases costs what the split saves.
_MAX_TAP_FRACTION = 0.8


class _Phase(NamedTuple):
    kernel: NDArray[Any]
    pads: list[int]


def _trim_kernel(kernel: NDArray[Any], pads: list[int]) -> _Phase | None:
    """Crop the zero border of `kernel`. Return None if no non-negative padding is equivalent."""
    rows, columns = np.nonzero(kernel.any(axis=(0, 1)))
    if not rows.size:
        return None
    top, left, bottom, right = rows.min(), columns.min(), rows.max() + 1, columns.max() + 1
    borders = (top, left, kernel.shape[2] - bottom, kernel.shape[3] - right)
    pads = [int(pad - border) for pad, border in zip(pads, borders, strict=True)]
    return _Phase(kernel[:, :, top:bottom, left:right], pads) if min(pads) >= 0 else None


def _split_convolution(graph: ir.Graph, node: ir.Node, phase_count: int) -> None:
    kernel, bias = get_constant(node, 1), get_constant(node, 2)
    if kernel is None or (bias is None and len(node.inputs) > 2):
        return
    pads = list(node.attributes.get_ints("pads", [0] * 4))
    phases = [phase for k in np.split(kernel, phase_count) if (phase := _trim_kernel(k, pads))]
    tap_count = sum(phase.kernel.size for phase in phases)
    if len(phases) < phase_count or tap_count > _MAX_TAP_FRACTION * kernel.size:
        return
    output_name, outputs = get_name(node.outputs[0]), []
    for index, phase in enumerate(phases):
        name = f"{output_name}.phase{index}"
        inputs = [get_input(node), add_constant(graph, f"{name}.0", phase.kernel)]
        if bias is not None:
            inputs.append(add_constant(graph, f"{name}.1", np.split(bias, phase_count)[index]))
        outputs.append(insert_node(node, "Conv", inputs, name, pads=phase.pads))
    replace_value(node.outputs[0], insert_node(node, "Concat", outputs, output_name, axis=1))


class SplitPolyphaseConvolutions(GraphPass):
    """Split each floating-point convolution that feeds a DepthToSpace into one per phase."""

    def rewrite(self, model: ir.Model) -> None:
        """Apply the pass to `model` in place."""
        for shuffle in [node for node in model.graph if node.op_type == "DepthToSpace"]:
            producer = get_input(shuffle).producer()
            if producer is not None and is_dense_convolution(producer):
                block_size = shuffle.attributes["blocksize"].as_int()
                _split_convolution(model.graph, producer, block_size**2)
