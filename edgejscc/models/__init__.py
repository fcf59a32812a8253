"""The trainable PyTorch models."""

from edgejscc.errors import import_optional

import_optional("torch", "export")
import_optional("safetensors", "export")

from edgejscc.models.registry import CODEC_NAMES, NAMES, build, load  # noqa: E402

__all__ = ["CODEC_NAMES", "NAMES", "build", "load"]
