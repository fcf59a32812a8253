"""Export the CAM paper's classifier on an InternImage with random weights: time, memory, parity.

python bench/internimage_export.py BUNDLE [--backbone internimage_xl] [--input-size 224]
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import torch

from edgejscc import models
from edgejscc.cli.console import show_progress
from edgejscc.models.internimage import SIZES, InternImage
from edgejscc.workflows.export import export


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--backbone", choices=SIZES, default="internimage_xl")
    parser.add_argument("--input-size", type=int, default=224)
    parser.add_argument("--feature-stride", type=int, default=32)
    settings = vars(parser.parse_args(arguments))
    bundle = settings.pop("bundle")
    torch.manual_seed(0)
    with tempfile.NamedTemporaryFile(suffix=".pth") as file:
        state = InternImage(SIZES[settings["backbone"]]).state_dict()
        # The initial layer scales of 1e-5 would hide the blocks from the parity check.
        state |= {key: torch.full_like(item, 0.1) for key, item in state.items() if "gamma" in key}
        torch.save(state, file.name)
        del state
        classes = list("abcdefghij")
        model = models.build("cam", classes=classes, backbone_weights=file.name, **settings)
    started = time.process_time()
    with show_progress(print):
        exported = export(model.eval(), bundle)
    manifest = exported.bundle.manifest
    print(f"parameters onboard  {manifest.costs['encoder'].parameters:,}")
    print(f"encoder.onnx        {manifest.files['encoder.onnx'].bytes / 1e9:.2f} GB")
    print(f"parity error        {exported.variant.info.parity_error}")
    print(f"CPU time            {time.process_time() - started:.0f} s")
    print(f"peak memory         {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")


if __name__ == "__main__":
    main()
