"""Convert a run's weights to the FP16 format of the files in edgejscc/models/weights.

    python export/ship.py MODEL CHECKPOINT OUTPUT [--calib IMAGES] [--max-drop DROP]

With --calib, the INT8 regions and scales are selected on those images and stored in OUTPUT. The
search targets 70 % of --max-drop. Each later export checks them against its own limit. A
variable-rate model's PSNR estimate is fitted on the same images.
"""

import argparse
import tempfile
from pathlib import Path

import torch

from edgejscc import models
from edgejscc.cli import console
from edgejscc.models.checkpoint import save_checkpoint
from edgejscc.workflows.export import ExportOptions, export


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--calib", type=Path)
    parser.add_argument("--max-drop", type=float, default=0.1)
    arguments = parser.parse_args()
    model = models.load(arguments.model, arguments.checkpoint)
    # Round to FP16 first, so that calibration uses the weights that are stored.
    model.half().float()
    if arguments.calib:
        options = ExportOptions(
            precision="int8", calib=arguments.calib, max_drop=arguments.max_drop
        )
        with tempfile.TemporaryDirectory() as directory, console.show_progress(print):
            result = export(model, directory, options)
        variant = result.variant
        config = variant.info.quantization
        print(f"{len(config.regions)} of {len(config.sensitivity)} regions: {variant.quality}")
        model.provenance.int8_scales = dict(config.scales)
        model.provenance.psnr_coefficients = result.bundle.manifest.psnr_coefficients
    save_checkpoint(model, arguments.output, torch.float16)


if __name__ == "__main__":
    main()
