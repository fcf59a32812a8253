"""Link the images that `export --calib IMAGES` excludes from its accuracy gate, for training.

python calibration/link_training_images.py IMAGES OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path

from edgejscc.errors import InputError
from edgejscc.evaluation.gate import split_calibration_images
from edgejscc.tasks.reconstruction.task import ReconstructionTask


def link_training_images(images: Path, output_directory: Path) -> None:
    """Make `output_directory` hold one symbolic link for each distinct image outside the gate."""
    if output_directory.resolve().is_relative_to(images.resolve()):
        raise InputError(f"{output_directory} must be outside {images}.")
    paths = split_calibration_images(images, ReconstructionTask.max_gate_samples).search_images
    output_directory.mkdir(parents=True, exist_ok=True)
    existing = list(output_directory.iterdir())
    if not all(path.is_symlink() for path in existing):
        raise InputError(f"{output_directory} holds files other than links. Move them away.")
    for link in existing:
        link.unlink()
    for index, path in enumerate(paths):
        (output_directory / f"{index:06}{path.suffix}").symlink_to(path.resolve())


if __name__ == "__main__":
    try:
        link_training_images(*map(Path, sys.argv[1:]))
    except InputError as error:
        sys.exit(f"Error: {error}")
