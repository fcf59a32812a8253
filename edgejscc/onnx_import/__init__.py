"""Convert an external ONNX encoder and decoder to a bundle's graphs, without PyTorch."""

from edgejscc.errors import import_optional

import_optional("onnx", "import")
import_optional("onnx_ir", "import")
