"""The bundle: a manifest, the graphs that it lists, and a known answer for self-tests."""

from edgejscc.bundle.manifest import AccuracyRecord, Manifest, ModuleCost, Variant
from edgejscc.bundle.reader import Bundle

__all__ = ["AccuracyRecord", "Bundle", "Manifest", "ModuleCost", "Variant"]
