"""The backend registry. Each backend is one subclass of `base.InferenceSession`."""

from __future__ import annotations

from edgejscc.enums import Backend
from edgejscc.runtime.backends.base import InferenceSession
from edgejscc.runtime.backends.litert import LiteRtSession
from edgejscc.runtime.backends.onnxruntime import OnnxRuntimeSession
from edgejscc.runtime.backends.openvino import OpenVinoSession
from edgejscc.runtime.backends.tensorrt import TensorRtSession

BACKENDS: dict[Backend, type[InferenceSession]] = {
    Backend.ONNXRUNTIME: OnnxRuntimeSession,
    Backend.OPENVINO: OpenVinoSession,
    Backend.LITERT: LiteRtSession,
    Backend.TENSORRT: TensorRtSession,
}
