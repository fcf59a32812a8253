"""An external ONNX file: its validation, the role of each input, and its execution."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from edgejscc.errors import InputError, summarize_error
from edgejscc.graphs import count_graph_macs
from edgejscc.runtime.backends import onnxruntime
from edgejscc.tasks.base import Arrays

MIN_OPSET = 11
_STANDARD_DOMAINS = ("", "ai.onnx")


def get_dimensions(port: onnx.ValueInfoProto) -> list[int | None]:
    """Return a graph input's or output's shape, with None for each dynamic dimension."""
    return [max(0, dim.dim_value) or None for dim in port.type.tensor_type.shape.dim]


def describe_ports(model: onnx.ModelProto) -> dict[str, Any]:
    """Return a component's entry in `Manifest.interface`. All ports must be float32."""

    def describe_port(port: onnx.ValueInfoProto) -> dict[str, Any]:
        shape = [dim.dim_param or dim.dim_value for dim in port.type.tensor_type.shape.dim]
        return {"dtype": "float32", "shape": shape}

    return {
        "inputs": {port.name: describe_port(port) for port in model.graph.input},
        "outputs": {port.name: describe_port(port) for port in model.graph.output},
    }


def _load_model(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise InputError(f"{path} does not exist, or is not a file.")
    try:
        model = onnx.load(path, format="protobuf")
        onnx.checker.check_model(model)
    except Exception as error:  # protobuf and onnx raise many exception types
        raise InputError(f"{path} is not a valid ONNX model: {summarize_error(error)}") from error
    if custom := [node for node in model.graph.node if node.domain not in _STANDARD_DOMAINS]:
        raise InputError(
            f"{path} uses the operator {custom[0].domain}::{custom[0].op_type}, which is not "
            "standard ONNX. Export it with standard operators, before any graph optimizer."
        )
    versions = (entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS)
    if (opset := max(versions, default=0)) < MIN_OPSET:
        raise InputError(f"{path} has opset {opset}. Export it at opset {MIN_OPSET} or later.")
    return model


class ExternalGraph:
    """An encoder or decoder with one output, which runs in ONNX Runtime.

    Args:
        constant_values: Values for inputs by name. Names that this graph lacks are ignored.

    Attributes:
        tensor_input: The input for the image or the code.
        snr_input: The input for the SNR in dB, or None.
        constant_inputs: The other inputs, each with its value.
    """

    def __init__(self, path: Path, constant_values: Mapping[str, float]) -> None:
        self.path, self.model = path, _load_model(path)
        graph = self.model.graph
        constants = {tensor.name for tensor in graph.initializer}
        ports = [port for port in graph.input if port.name not in constants]
        self.constant_inputs = [
            (port, constant_values[port.name]) for port in ports if port.name in constant_values
        ]
        free_ports = [port for port in ports if port.name not in constant_values]
        # The tensor sorts first: it is not a scalar, and it has the highest rank.
        free_ports.sort(
            key=lambda port: (set(get_dimensions(port)) <= {1}, -len(get_dimensions(port)))
        )
        if not 1 <= len(free_ports) <= 2:
            raise InputError(
                f"{path} has the inputs {[port.name for port in free_ports]}; expected a tensor "
                "and at most an SNR. Set each other input with `held` NAME=VALUE."
            )
        if len(graph.output) != 1:
            raise InputError(
                f"{path} has {len(graph.output)} outputs, and only one can be imported. For a mask "
                "or other side information, export the PyTorch model with an adapter."
            )
        self.tensor_input = free_ports[0]
        self.snr_input = free_ports[1] if len(free_ports) == 2 else None
        for port in self.tensor_input, graph.output[0]:
            if port.type.tensor_type.elem_type != TensorProto.FLOAT:
                raise InputError(f"'{port.name}' in {path} is not float32. Export it in FP32.")
        if get_dimensions(self.tensor_input)[:1] not in ([1], [None]):
            raise InputError(f"{path} does not accept one image. Export it with a batch of 1.")

    def _make_inputs(self, tensor: NDArray[Any], snr_db: float) -> Arrays:
        inputs = {self.tensor_input.name: np.ascontiguousarray(tensor, np.float32)}
        for port, value in [*self.constant_inputs, (self.snr_input, snr_db)]:
            if port is None:
                continue
            dtype = helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
            shape = [length or 1 for length in get_dimensions(port)]
            inputs[port.name] = np.full(shape, value, dtype)
        return inputs

    def _run(self, model: onnx.ModelProto, tensor: NDArray[Any], snr_db: float) -> Arrays:
        library = onnxruntime.import_backend_module()
        options = library.SessionOptions()
        options.log_severity_level = 4  # fatal only: the exception below has the message
        try:
            session = library.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"]
            )
            results = session.run(None, self._make_inputs(tensor, snr_db))
        except Exception as error:  # ONNX Runtime raises many exception types
            raise InputError(
                f"{self.path} fails on an input of shape {list(tensor.shape)}. Check the order of "
                f"the files, `bands` and `stride`. {' '.join(str(error).split())[:300]}"
            ) from error
        return {port.name: array for port, array in zip(model.graph.output, results, strict=True)}

    def run(self, tensor: NDArray[Any], snr_db: float) -> NDArray[np.float32]:
        """Return the output for a native image or code. `snr_db` is used if it is an input."""
        (result,) = self._run(self.model, tensor, snr_db).values()
        return result

    def count_parameters(self) -> int:
        """Return the number of float32 values in the initializers."""
        tensors = self.model.graph.initializer
        return sum(math.prod(item.dims) for item in tensors if item.data_type == TensorProto.FLOAT)

    def count_macs(self, tensor: NDArray[Any]) -> int:
        """Return the MACs of the convolutions and dense layers, for the input `tensor`."""
        return count_graph_macs(self.model, lambda probe: self._run(probe, tensor, snr_db=0))
