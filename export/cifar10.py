"""Train `starjscc` on CIFAR-10 with the paper's batch size and number of epochs.

    python export/cifar10.py BATCH_DIRECTORY OUTPUT_DIRECTORY [TRAIN_OPTION...]

BATCH_DIRECTORY is cifar-10-batches-bin, the unpacked binary version of the data set. Its images are
written to OUTPUT_DIRECTORY/train and OUTPUT_DIRECTORY/test, and the run to OUTPUT_DIRECTORY/run.
Running the same command resumes it. TRAIN_OPTIONs override those of this recipe.
"""

import argparse
from pathlib import Path

import numpy as np

from edgejscc import cli
from edgejscc.imaging.io import write_image

IMAGE_SIZE, BATCH_SIZE, EPOCH_COUNT = 32, 64, 400
# A record is the label, then the red, green and blue planes.
RECORD_BYTES = 1 + 3 * IMAGE_SIZE**2


def convert_batches(paths: list[Path], output_directory: Path) -> int:
    """Write each record of the batch files `paths` as a PNG file, and return their number."""
    image_count = 0
    for path in paths:
        records = np.fromfile(path, np.uint8).reshape(-1, RECORD_BYTES)
        images = records[:, 1:].reshape(-1, 3, IMAGE_SIZE, IMAGE_SIZE).transpose(0, 2, 3, 1)
        for index, image in enumerate(images):
            if not (target := output_directory / f"{path.stem}-{index:05}.png").exists():
                write_image(target, image)
        image_count += len(images)
    return image_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("batch_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("train_options", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    output_directory = arguments.output_directory
    training_paths = sorted(arguments.batch_directory.glob("data_batch_*.bin"))
    test_paths = sorted(arguments.batch_directory.glob("test_batch.bin"))
    if not training_paths:
        parser.error(f"{arguments.batch_directory} has no data_batch_*.bin: use the binary version")
    for path in (*training_paths, *test_paths):
        if path.stat().st_size % RECORD_BYTES:
            parser.error(f"the size of {path} is not a multiple of {RECORD_BYTES} bytes")
    image_count = convert_batches(training_paths, output_directory / "train")
    convert_batches(test_paths, output_directory / "test")
    options = [
        "--model=starjscc",
        "--from-scratch",
        f"--output={output_directory / 'run'}",
        f"--crops={IMAGE_SIZE}",
        f"--batch-pixels={BATCH_SIZE * IMAGE_SIZE**2}",
        f"--steps={EPOCH_COUNT * image_count // BATCH_SIZE}",
        "--mismatch-fraction=0",
        "--synthetic-fraction=0",
    ]
    cli.main(["train", str(output_directory / "train"), *options, *arguments.train_options])


if __name__ == "__main__":
    main()
