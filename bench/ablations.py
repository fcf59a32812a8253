"""The block and attention ablations of the STARJSCC paper, each trained with the same budget.

    python bench/ablations.py PHOTOS KODAK -o bench/results/ablations.json

The defaults train a reduced model on 32x32 crops for a few seconds per run. For the paper's size:

    python bench/ablations.py DIV2K KODAK --config '{}' --size 256 --batch-size 4 --steps 80000 \\
        --lr 1e-3 --training-images 800 --patches 1
"""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from result_files import format_markdown, write_result

from edgejscc import models
from edgejscc.evaluation.evaluator import subsample_evenly
from edgejscc.imaging.io import find_images, read_image, write_image
from edgejscc.models.base import Codec
from edgejscc.tables import Column, Table
from edgejscc.training.losses import compute_mse
from edgejscc.training.run_directory import WEIGHTS_FILE
from edgejscc.training.settings import ReconstructionSettings
from edgejscc.workflows.train import train

REDUCED_CONFIG = {"widths": [16, 48, 96], "depths": [1, 1, 1], "expansion": 2}
VARIANTS: dict[str, dict[str, Any]] = {
    "Star Block, CSA + SNR": {},
    "MobileNet block": {"block": "mobilenet"},
    "EfficientNet block": {"block": "efficientnet"},
    "SE + SNR": {"attention": "se"},
    "CBAM + SNR": {"attention": "cbam"},
    "CSA, no SNR": {"snr_input": False},
    "SE, no SNR": {"attention": "se", "snr_input": False},
    "CBAM, no SNR": {"attention": "cbam", "snr_input": False},
}
# The (SNR in dB, CBR) of the paper's Tables 1 and 2, by column key.
OPERATING_POINTS = {"block_psnr_db": (9.0, 1 / 12), "attention_psnr_db": (13.0, 1 / 6)}
COLUMNS = (
    Column("variant", "Variant"),
    Column("parameter_count", "Parameters", ","),
    Column("block_psnr_db", "PSNR at 1/12, 9 dB", ".2f"),
    Column("attention_psnr_db", "PSNR at 1/6, 13 dB", ".2f"),
    Column("seed_range_db", "Range over seeds", ".2f"),
)
# Each training image is reduced to one patch of this many crop sizes, which keeps loading fast.
TRAINING_PATCH_FACTOR = 4


def sample_patches(paths: Sequence[Path], size: int, count: int) -> list[NDArray[np.uint8]]:
    """Return `count` patches of at most `size` x `size` from each image, at seeded positions."""
    rng, patches = np.random.default_rng(0), []
    for image in map(read_image, paths):
        for _ in range(count):
            top, left = (rng.integers(max(0, length - size) + 1) for length in image.shape[:2])
            patches.append(image[top : top + size, left : left + size].copy())
    return patches


@torch.no_grad()
def measure_psnr(model: Codec, images: torch.Tensor, snr_db: float, cbr: float) -> float:
    """Return the mean PSNR in dB of B x 3 x H x W `images`. Every call has the same noise."""
    generator, errors = torch.Generator().manual_seed(0), []
    for batch in images.split(max(1, 2**16 // images[0, 0].numel())):
        noise = torch.randn(model.get_code_shape(batch), generator=generator)
        conditioning = (torch.full((len(batch),), value) for value in (snr_db, cbr))
        decoded = (model(batch, *conditioning, noise).clamp(0, 1) * 255).round() / 255
        errors.append(compute_mse(batch, decoded))
    return float(-10 * torch.cat(errors).clamp_min(1e-10).log10().mean())


def run_variant(
    variant: str, arguments: argparse.Namespace, directory: Path, test_images: torch.Tensor
) -> dict[str, Any]:
    """Train `variant` once per seed on the images in `directory`, and return its row."""
    psnrs_db = np.empty((arguments.seeds, len(OPERATING_POINTS)))
    for seed in range(arguments.seeds):
        settings = ReconstructionSettings(
            "starjscc",
            directory / "train",
            directory / "run",
            steps=arguments.steps,
            from_scratch=True,
            config=arguments.config | VARIANTS[variant],
            validation=directory / "validation",
            learning_rate=arguments.lr,
            seed=seed,
            crops=(arguments.size,),
            batch_pixels=arguments.batch_size * arguments.size**2,
            mismatch_fraction=0,
            synthetic_fraction=0,
            force=True,
        )
        train(settings)
        model = models.load("starjscc", settings.output / WEIGHTS_FILE)
        psnrs_db[seed] = [measure_psnr(model, test_images, *p) for p in OPERATING_POINTS.values()]
    return {
        "variant": variant,
        "parameter_count": sum(parameter.numel() for parameter in model.parameters()),
        **dict(zip(OPERATING_POINTS, psnrs_db.mean(axis=0).tolist(), strict=True)),
        "seed_range_db": float(np.ptp(psnrs_db, axis=0).max()) if arguments.seeds > 1 else None,
        "psnrs_db_by_seed": psnrs_db.tolist(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path, help="the training images")
    parser.add_argument("test_images", type=Path)
    parser.add_argument("--config", type=json.loads, default=REDUCED_CONFIG, help="as JSON")
    parser.add_argument("--size", type=int, default=32, help="of training crops and test patches")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--lr", type=float, default=4e-3)
    parser.add_argument("--seeds", type=int, default=2, help="the number of runs per variant")
    parser.add_argument("--training-images", type=int, default=128)
    parser.add_argument("--patches", type=int, default=8, help="per test image")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("-o", "--output", type=Path, help="the result file")
    arguments = parser.parse_args()
    size, start_time = arguments.size, time.process_time()
    test_paths = find_images(arguments.test_images)
    patches = np.stack(sample_patches(test_paths, size, arguments.patches))
    test_images = torch.from_numpy(patches).permute(0, 3, 1, 2) / 255
    paths, rows = subsample_evenly(find_images(arguments.photos), arguments.training_images), []
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for index, patch in enumerate(sample_patches(paths, TRAINING_PATCH_FACTOR * size, 1)):
            write_image(directory / "train" / f"{index}.png", patch)
        # `train` requires a validation image. Its score selects nothing.
        write_image(directory / "validation" / "0.png", patch[:size, :size])
        for variant in arguments.variants:
            rows.append(run_variant(variant, arguments, directory, test_images))
            print(rows[-1], flush=True)
    torch.manual_seed(0)
    untrained = models.build("starjscc", **arguments.config).eval()
    initial_psnrs_db = [measure_psnr(untrained, test_images, *p) for p in OPERATING_POINTS.values()]
    notes = [
        f"Each variant is the mean of {arguments.seeds} runs of {arguments.steps} steps, with "
        f"{arguments.batch_size} crops of {size}x{size} from {len(paths)} photographs.",
        f"The model's settings are `{json.dumps(arguments.config)}`.",
        f"PSNR is in dB, in PyTorch over AWGN, on {len(patches)} patches of that size from the "
        f"{len(test_paths)} images in `{arguments.test_images.name}`.",
        "The range over seeds is the larger one of the two columns.",
        "Before training, the first row scores {:.2f} and {:.2f}.".format(*initial_psnrs_db),
    ]
    table = Table("STARJSCC ablations", COLUMNS, rows, notes)
    print(format_markdown(table))
    if arguments.output:
        write_result(arguments.output, table, cpu_seconds=time.process_time() - start_time)


if __name__ == "__main__":
    main()
