"""Copy photographs into the train, held-out and calibration directories of the codec recipe.

    python export/prepare_data.py OUTPUT --photos DIRECTORY... [--calibration DIRECTORY...]

Every 15th photograph is held out. Every eighth training photograph from the --calibration
directories is also copied for INT8 calibration.
"""

import argparse
import shutil
from pathlib import Path

from edgejscc.imaging.io import find_images


def copy_photos(paths: list[Path], directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for path in paths:
        shutil.copyfile(path, directory / f"{path.parent.name}-{path.name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--photos", type=Path, nargs="+", required=True)
    parser.add_argument(
        "--calibration",
        type=Path,
        nargs="+",
        help="those of --photos that resemble a camera's images (default: all)",
    )
    options = parser.parse_args()
    directories = [directory.resolve() for directory in options.photos]
    calibration_directories = [path.resolve() for path in options.calibration or directories]
    if not set(calibration_directories) <= set(directories):
        parser.error("each --calibration directory must also be in --photos")
    photos = sorted({path for directory in directories for path in find_images(directory)})
    if len({(path.parent.name, path.name) for path in photos}) < len(photos):
        parser.error("two photographs have the same file name and directory name")
    held_out = photos[7::15]
    training = sorted(set(photos) - set(held_out))
    candidates = [
        path for path in training if any(map(path.is_relative_to, calibration_directories))
    ]
    copy_photos(training, options.output / "train")
    copy_photos(held_out, options.output / "held-out")
    copy_photos(candidates[::8], options.output / "calibration")


if __name__ == "__main__":
    main()
