"""Adapters, which wrap an unmodified external PyTorch model as a `Codec`."""

from edgejscc.models.adapters.adapter import Adapter
from edgejscc.models.adapters.compatibility import use_eager_replacements
from edgejscc.models.adapters.loading import adapt, is_adapter, load_adapter
from edgejscc.models.adapters.scan import compute_linear_scan, compute_selective_scan
from edgejscc.models.adapters.side_information import strongest
from edgejscc.models.checkpoint import load_weights

__all__ = [
    "Adapter",
    "adapt",
    "compute_linear_scan",
    "compute_selective_scan",
    "is_adapter",
    "load_adapter",
    "load_weights",
    "strongest",
    "use_eager_replacements",
]
