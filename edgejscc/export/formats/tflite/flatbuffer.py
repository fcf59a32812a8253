"""Serialize a graph of `Tensor`s as a TFLite flatbuffer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from edgejscc.export.formats.tflite.tensors import (
    QuantizationParameters,
    Tensor,
    UntranslatableError,
    apply_operator,
    make_indices,
)

VectorOffsets = dict[tuple[str, bytes], int]
_SCHEMA_VERSION = 3
_OPTION_TABLES = {
    **dict.fromkeys(("MEAN", "REDUCE_MAX", "REDUCE_MIN", "SUM"), "ReducerOptions"),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), "Pool2DOptions"),
    "ADD": "AddOptions",
    "BATCH_MATMUL": "BatchMatMulOptions",
    "CONCATENATION": "ConcatenationOptions",
    "CONV_2D": "Conv2DOptions",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions",
    "DIV": "DivOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "GATHER": "GatherOptions",
    "GELU": "GeluOptions",
    "LEAKY_RELU": "LeakyReluOptions",
    "MUL": "MulOptions",
    "RESIZE_BILINEAR": "ResizeBilinearOptions",
    "RESIZE_NEAREST_NEIGHBOR": "ResizeNearestNeighborOptions",
    "SOFTMAX": "SoftmaxOptions",
    "SUB": "SubOptions",
    "TRANSPOSE_CONV": "TransposeConvOptions",
}


def _sort_topologically(inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> dict[Tensor, int]:
    """Assign indices to the inputs and the outputs' ancestors, sources before consumers."""
    indices = {tensor: index for index, tensor in enumerate(inputs)}
    pending = list(outputs)
    while pending:
        if missing := [source for source in pending[-1].sources if source not in indices]:
            pending += reversed(missing)
        else:
            for tensor in (*pending[-1].unused_outputs, pending.pop()):
                indices.setdefault(tensor, len(indices))
    return indices


@dataclass
class _QuantizationTable:
    """Replaces the schema's table to deduplicate equal vectors, which shrinks INT8 files."""

    quantization: QuantizationParameters
    vectors: VectorOffsets

    def _add_vector(self, builder: Any, array: NDArray[Any]) -> int:
        if (key := (array.dtype.str, array.tobytes())) not in self.vectors:
            self.vectors[key] = builder.CreateNumpyVector(array)
        return self.vectors[key]

    def Pack(self, builder: Any) -> Any:
        scales = self._add_vector(builder, np.array(self.quantization.scales, np.float32))
        zero_points = self._add_vector(
            builder, np.full(len(self.quantization.scales), self.quantization.zero_point, np.int64)
        )
        schema.QuantizationParametersStart(builder)
        schema.QuantizationParametersAddScale(builder, scales)
        schema.QuantizationParametersAddZeroPoint(builder, zero_points)
        schema.QuantizationParametersAddQuantizedDimension(builder, self.quantization.axis)
        return schema.QuantizationParametersEnd(builder)


def _make_tensor_entry(
    tensor: Tensor, name: str, buffers: dict[bytes, int], vectors: VectorOffsets
) -> Any:
    content = b"" if tensor.data is None else tensor.data.tobytes()
    entry = schema.TensorT(
        shape=list(tensor.shape),
        type=getattr(schema.TensorType, tensor.dtype.name.upper()),
        buffer=buffers.setdefault(content, len(buffers)),
        name=name,
        hasRank=True,
    )
    if tensor.quantization and tensor.dtype.kind == "i":
        entry.quantization = _QuantizationTable(tensor.quantization, vectors)  # type: ignore[assignment]
    return entry


def _make_operator_entry(
    result: Tensor, indices: Mapping[Tensor, int], codes: dict[int, int]
) -> Any:
    name = str(result.operator)
    if not hasattr(schema.BuiltinOperator, name):
        raise UntranslatableError(name)
    entry = schema.OperatorT(
        opcodeIndex=codes.setdefault(getattr(schema.BuiltinOperator, name), len(codes)),
        inputs=[indices[source] for source in result.sources],
        outputs=[indices[output] for output in (*result.unused_outputs, result)],
    )
    if table := _OPTION_TABLES.get(name):
        entry.builtinOptionsType = getattr(schema.BuiltinOptions, table)
        entry.builtinOptions = getattr(schema, f"{table}T")(**result.options)
    return entry


def _make_outputs_distinct(outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Give each output a separate computed tensor, since a tensor has only one name."""
    result: dict[str, Tensor] = {}
    for name, x in outputs.items():
        is_distinct = x.operator and x not in result.values()
        result[name] = (
            x if is_distinct else apply_operator("RESHAPE", [x, make_indices(x.shape)], x.shape)
        )
    return result


def serialize_model(inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> bytes:
    """Return the file's bytes. The keys become tensor names and `serving_default` names."""
    outputs = _make_outputs_distinct(outputs)
    indices = _sort_topologically(inputs.values(), outputs.values())
    names = {tensor: name for name, tensor in (*inputs.items(), *outputs.items())}
    buffers: dict[bytes, int] = {b"": 0}
    codes: dict[int, int] = {}
    vectors: VectorOffsets = {}
    graph = schema.SubGraphT(
        tensors=[
            _make_tensor_entry(x, names.get(x, str(index)), buffers, vectors)
            for x, index in indices.items()
        ],
        inputs=[indices[tensor] for tensor in inputs.values()],
        outputs=[indices[tensor] for tensor in outputs.values()],
        operators=[
            _make_operator_entry(tensor, indices, codes) for tensor in indices if tensor.operator
        ],
        name="main",
    )
    signature = schema.SignatureDefT(
        inputs=[schema.TensorMapT(name, indices[tensor]) for name, tensor in inputs.items()],
        outputs=[schema.TensorMapT(name, indices[tensor]) for name, tensor in outputs.items()],
        signatureKey="serving_default",
    )
    model = schema.ModelT(
        version=_SCHEMA_VERSION,
        operatorCodes=[
            # The older field holds codes up to 127, which also means "see the newer field".
            schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code)
            for code in codes
        ],
        subgraphs=[graph],
        description="edgejscc",
        buffers=[schema.BufferT(np.frombuffer(b, np.uint8) if b else None) for b in buffers],
        signatureDefs=[signature],
    )
    builder = flatbuffers.Builder(sum(map(len, buffers)))
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
