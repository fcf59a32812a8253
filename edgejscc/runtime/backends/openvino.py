"""OpenVINO on the CPU, which can also run an FP32 graph in bf16."""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any

from edgejscc.enums import Device, GraphFormat, Precision
from edgejscc.errors import import_optional
from edgejscc.runtime.backends import openvino_rewrites as rewrites
from edgejscc.runtime.backends.base import (
    OPTIONAL_BF16_QDQ_KEY,
    OPTIONAL_QDQ_KEY,
    Arrays,
    InferenceSession,
)
from edgejscc.runtime.backends.cpu import can_saturate_int8
from edgejscc.runtime.backends.openvino_bf16 import convert_to_bf16
from edgejscc.runtime.backends.shape_cache import RunFunction, Shapes, ShapeSpecializationCache

# Kernels that a compiled graph caches. OpenVINO's default of 5000 adds megabytes per image size.
KERNEL_CACHE_CAPACITY = 16


@functools.cache
def import_backend_module() -> ModuleType:
    """Import `openvino` with its telemetry disabled."""
    # Importing OpenVINO sends a usage report, unless its telemetry package cannot be imported.
    should_block = "openvino_telemetry" not in sys.modules
    if should_block:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        return import_optional("openvino", OpenVinoSession.extra)
    finally:
        if should_block:
            del sys.modules["openvino_telemetry"]


@functools.cache
def _get_core() -> Any:
    return import_backend_module().Core()


def _has_bf16() -> bool:
    return "BF16" in _get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _pack_pixels(model: Any) -> Any:
    """Make `image` 1 x H x W x C uint8. The conversion then fuses with the first or last layer."""
    ov = import_backend_module()
    ops = ov.opset13
    processor = ov.preprocess.PrePostProcessor(model)
    if any("image" in port.names for port in model.inputs):
        image = processor.input("image")
        image.tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC"))
        image.preprocess().convert_element_type(ov.Type.f32).scale(255.0)
    else:
        image = processor.output("image")
        image.tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC"))

        @ov.utils.decorators.custom_preprocess_function  # type: ignore[untyped-decorator]
        def scale_to_8_bits(port: Any) -> Any:
            scaled = ops.multiply(port, ops.constant(255, ov.Type.f32))
            return ops.clamp(ops.round(scaled, "half_to_even"), 0, 255)

        image.postprocess().convert_layout(ov.Layout("NHWC")).custom(scale_to_8_bits)
    image.model().set_layout(ov.Layout("NCHW"))
    return processor.build()


class OpenVinoSession(InferenceSession):
    """Runs an ONNX graph, rewritten for OpenVINO and specialized for recurring shapes."""

    graph_format = GraphFormat.ONNX
    extra = "openvino"
    packages = ("openvino",)
    supports_packed_pixels = True
    import_backend_module = staticmethod(import_backend_module)

    @classmethod
    def get_unavailable_reason(cls, precision: Precision, device: Device) -> str | None:
        if precision == Precision.BF16 and not _has_bf16():
            return "this CPU has no bf16 instructions"
        return None

    @classmethod
    def describe_compute_precision(cls, precision: Precision, device: Device) -> str:
        if precision == Precision.INT8:
            weights = " (7-bit weights)" if can_saturate_int8() else ""
            return f"int8{weights} + {Precision.BF16 if _has_bf16() else Precision.FP32}"
        return Precision.FP32 if precision == Precision.FP16 else precision

    def _load(self, graph: bytes) -> None:
        ov, precision = import_backend_module(), self.execution.precision
        model = _get_core().read_model(graph)
        # An INT8 graph runs its floating-point operators in bf16, if the CPU supports it.
        uses_bf16 = precision in (Precision.BF16, Precision.INT8) and _has_bf16()
        is_all_bf16 = uses_bf16 and not self.fp32_residual_path
        rewrites.restore_shuffles(ov, model)
        # OpenVINO's integer convolutions can output floats, which is faster and more accurate.
        rewrites.remove_qdq_pairs(model, OPTIONAL_QDQ_KEY)
        if is_all_bf16:
            rewrites.remove_qdq_pairs(model, OPTIONAL_BF16_QDQ_KEY)
            rewrites.skip_rate_mask(model)
        if precision == Precision.INT8:
            if can_saturate_int8():
                rewrites.reduce_weight_range(ov, model)
            rewrites.restore_pointwise_layers(ov, model)
            rewrites.replace_squares_with_power(ov, model)
        if uses_bf16 and not is_all_bf16:
            convert_to_bf16(ov, model)
        self.packed_pixels &= any("image" in port.names for port in (*model.inputs, *model.outputs))
        self._model = _pack_pixels(model) if self.packed_pixels else model
        self._config = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "bf16" if is_all_bf16 else "f32",
            "INFERENCE_NUM_THREADS": self.threads or 0,
            # A pinned thread stalls while another process, such as a modem, uses its core.
            "ENABLE_CPU_PINNING": False,
            "CPU_RUNTIME_CACHE_CAPACITY": str(KERNEL_CACHE_CAPACITY),
        }
        self._input_names = [port.any_name for port in self._model.inputs]
        self._output_names = [port.any_name for port in self._model.outputs]
        self._shape_cache = ShapeSpecializationCache(self._input_names, self._compile)

    def run(self, inputs: Arrays) -> Arrays:
        return self._shape_cache.run(inputs)

    def prepare(self, inputs: Arrays) -> None:
        self._shape_cache.prepare(inputs)

    def _compile(self, shapes: Shapes | None) -> RunFunction:
        model, output_names = self._model.clone(), self._output_names
        if shapes:
            model.reshape(dict(zip(self._input_names, map(list, shapes), strict=True)))
        request = _get_core().compile_model(model, "CPU", self._config).create_infer_request()

        def run(inputs: Arrays) -> Arrays:
            outputs = request.infer(inputs, share_inputs=True, share_outputs=True)
            return dict(zip(output_names, outputs.to_tuple(), strict=True))

        return run
