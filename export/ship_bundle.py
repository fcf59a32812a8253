"""Regenerate the bundle that the package ships, after a change to its weights or to the exporter.

Usage: python export/ship_bundle.py [BUNDLE]

Without BUNDLE, an export of the shipped model in FP32 and INT8 ONNX, the script exports it.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from edgejscc.bundle import Bundle
from edgejscc.bundle.shipped import SHIPPED_ARCHIVE, SHIPPED_BUNDLE_NAME, write_shipped_archive
from edgejscc.bundle.writer import InMemoryBundle
from edgejscc.files import atomic_path


def export_bundle() -> InMemoryBundle:
    from edgejscc.workflows.export import ExportOptions, export

    with tempfile.TemporaryDirectory() as directory:
        options = ExportOptions(precision="int8")
        result = export(SHIPPED_BUNDLE_NAME, Path(directory, "bundle"), options)
        return InMemoryBundle.from_bundle(result.bundle)


def main() -> None:
    bundle = InMemoryBundle.from_bundle(Bundle(sys.argv[1])) if sys.argv[1:] else export_bundle()
    # Latencies describe the exporting machine, and must not rank the backends on a user's.
    for variant in bundle.manifest.variants:
        if variant.info.latencies_ms:
            bundle.put_variant(variant.with_info(latencies_ms={}))
    with atomic_path(SHIPPED_ARCHIVE) as temporary_path:
        write_shipped_archive(temporary_path, bundle.build_files())
    print(f"Wrote {SHIPPED_ARCHIVE} ({SHIPPED_ARCHIVE.stat().st_size / 1e6:.2f} MB)")


if __name__ == "__main__":
    main()
