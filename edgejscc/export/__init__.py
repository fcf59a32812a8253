"""Converts a PyTorch model to validated ONNX, TensorRT and TFLite graphs."""

from edgejscc.errors import import_optional

for _module in ("torch", "onnx", "onnx_ir", "onnxscript", "onnxsim"):
    import_optional(_module, "export")
