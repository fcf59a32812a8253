"""The figures of `starjscc-adaptive` that depend on its weights, in one table.

    python bench/adaptive.py bundles/starjscc-adaptive --reference bundles/starjscc-edge \\
        --images KODAK --patterns CHARTS -o bench/results/adaptive.json

Whole images go through the exported bundles and AWGN, with one noise realization each.
"""

from __future__ import annotations

import argparse
import dataclasses
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from result_files import format_markdown, write_result

from edgejscc.bench.machine import get_machine_name
from edgejscc.errors import InputError
from edgejscc.evaluation.evaluator import subsample_evenly
from edgejscc.evaluation.systems import CodecPair
from edgejscc.imaging.io import find_images, read_image
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.link.channels import awgn
from edgejscc.link.frame import Frame
from edgejscc.runtime.pair import open_pair
from edgejscc.runtime.variable_rate import unpack_tile
from edgejscc.tables import Column, Table
from edgejscc.tasks.result import DecodeResult

POINTS = (("1/12", 10), ("1/6", 10), ("1/6", 1), ("1/12", 19))
CHANNEL_SNRS_DB = (-5, 0, 5, 10, 17, 25, 100)
TARGET_PSNRS_DB = (28, 32, 36)
ROI_FRACTION = 0.2
Images = Sequence[NDArray[np.uint8]]
Rows = Iterator[tuple[str, str]]


def receive(pair: CodecPair, frame: Frame, snr_db: float, seed: int) -> DecodeResult[Any]:
    symbols = awgn(frame.symbols, snr_db, np.random.default_rng(seed))
    return pair[1].decode_result(dataclasses.replace(frame, symbols=symbols), snr_db)


def measure_points(pair: CodecPair, images: Images) -> Rows:
    """Yield the mean PSNR at each of `POINTS`, and the error of the decoder's estimate."""
    errors = []
    for cbr, snr_db in POINTS:
        psnrs = []
        for seed, image in enumerate(images):
            result = receive(pair, pair[0].encode(image, snr_db, cbr), snr_db, seed)
            psnrs.append(compute_psnr(image, result.value))
            errors.append(abs(result.estimated_psnr_db - psnrs[-1]))
        yield f"PSNR at CBR {cbr} and {snr_db} dB", f"{np.mean(psnrs):.2f} dB"
    yield "Mean error of the ground's estimate, at those points", f"{np.mean(errors):.2f} dB"


def measure_mismatch(pair: CodecPair, images: Images) -> Rows:
    """Yield the mean PSNR of frames that assume 10 dB, on better and worse channels."""
    psnrs, errors = np.zeros((2, len(images), len(CHANNEL_SNRS_DB)))
    for row, image in enumerate(images):
        frame = pair[0].encode(image, 10, "1/12")
        for column, snr_db in enumerate(CHANNEL_SNRS_DB):
            result = receive(pair, frame, snr_db, row)
            psnrs[row, column] = compute_psnr(image, result.value)
            errors[row, column] = abs(result.estimated_psnr_db - psnrs[row, column])
    channels = ", ".join(map(str, CHANNEL_SNRS_DB))
    yield (
        f"PSNR at CBR 1/12, assuming 10 dB, on channels of {channels} dB ({len(images)} images)",
        ", ".join(f"{psnr:.1f}" for psnr in psnrs.mean(axis=0)) + " dB",
    )
    drop = (np.maximum.accumulate(psnrs, axis=1) - psnrs).max()
    yield "Largest fall of one of those images on a better channel", f"{drop:.2f} dB"
    yield "Mean error of the ground's estimate, on those channels", f"{errors.mean():.2f} dB"


def measure_roi(pair: CodecPair, images: Images) -> Rows:
    """Yield the PSNR change inside and outside a centered region of interest."""
    changes = []
    for seed, image in enumerate(images):
        margins = [round(length * (1 - math.sqrt(ROI_FRACTION)) / 2) for length in image.shape[:2]]
        roi = np.zeros(image.shape[:2], bool)
        roi[margins[0] : -margins[0], margins[1] : -margins[1]] = True
        plain, focused = (
            receive(pair, pair[0].encode(image, 10, "1/20", roi=mask), 10, seed).value
            for mask in (None, roi)
        )
        changes.append(
            [
                compute_psnr(image[None, part], focused[None, part])
                - compute_psnr(image[None, part], plain[None, part])
                for part in (roi, ~roi)
            ]
        )
    inside, outside = np.mean(changes, axis=0)
    yield (
        "`--roi` on the central fifth, at CBR 1/20 and 10 dB",
        f"{inside:+.2f} dB inside, {outside:+.2f} dB outside",
    )


def measure_targets(pair: CodecPair, images: Images) -> Rows:
    """Yield the error of `target_psnr`, where the trained range of rates contains the target."""
    errors, min_cbr = [], pair[0].manifest.cbr_range[0]
    for seed, image in enumerate(images):
        target = TARGET_PSNRS_DB[seed % len(TARGET_PSNRS_DB)]
        try:
            frame = pair[0].encode(image, 10, target_psnr=target)
        except InputError:
            continue
        if str(frame.header.cbr) != min_cbr:
            errors.append(abs(compute_psnr(image, receive(pair, frame, 10, seed).value) - target))
    yield (
        f"Mean error of `--target-psnr` 28, 32 or 36 at 10 dB ({len(errors)} images within reach)",
        f"{np.mean(errors):.2f} dB",
    )


def measure_patterns(pair: CodecPair, directory: Path) -> Rows:
    """Yield the smallest advantage over an image's mean color, at CBR 1/12 and 10 dB."""
    advantages = {}
    for path in find_images(directory):
        image = read_image(path)
        decoded = receive(pair, pair[0].encode(image, 10, "1/12"), 10, 0).value
        mean_color = np.full_like(image, image.mean(axis=(0, 1)).round())
        advantages[path.stem] = compute_psnr(image, decoded) - compute_psnr(image, mean_color)
    worst = min(advantages, key=advantages.__getitem__)
    yield (
        f"Smallest PSNR above the mean color's, of {len(advantages)} charts and patterns",
        f"{advantages[worst]:+.2f} dB ({worst})",
    )


def measure_failures(pair: CodecPair, image: NDArray[np.uint8], trial_count: int) -> Rows:
    """Yield how often the side information fails at -5 dB, for a whole image and a small crop."""
    rng = np.random.default_rng(0)
    for pixels in image, image[:64, :64]:
        frame = pair[0].encode(pixels, 10, "1/64" if pixels is image else "1/12")
        failure_count = sum(
            unpack_tile(pair[0].manifest, frame.header, awgn(frame.symbols, -5, rng)) is None
            for _ in range(trial_count)
        )
        yield (
            f"Side information lost at -5 dB, {pixels.shape[1]}x{pixels.shape[0]}",
            f"{failure_count} of {trial_count} frames",
        )


def measure_encoder_time(pair: CodecPair, reference: CodecPair, image: NDArray[np.uint8]) -> Rows:
    """Yield the ratio of the median CPU times of `encode`, with the two models alternating."""
    seconds = np.zeros((25, 2))
    for run, index in np.ndindex(seconds.shape):
        start_time = time.process_time()
        (pair, reference)[index][0].encode(image, 10, "1/12")
        seconds[run, index] = time.process_time() - start_time
    own_ms, reference_ms = 1000 * np.median(seconds[5:], axis=0)
    yield (
        f"Encoding time, against {reference[0].manifest.model} ({reference[0].route})",
        f"{own_ms:.0f} ms, {own_ms / reference_ms:.2f} times",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--images", type=Path, required=True, help="photographs, such as Kodak")
    parser.add_argument("--limit", type=int, help="the number of photographs")
    parser.add_argument("--patterns", type=Path, help="charts, text and test patterns")
    parser.add_argument("--reference", type=Path, help="a bundle whose encoder to compare")
    parser.add_argument("--trials", type=int, default=3000, help="of the side information")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("-o", "--output", type=Path, help="the result file")
    arguments = parser.parse_args()
    execution = arguments.backend, arguments.precision, 1
    pair = open_pair(arguments.bundle, *execution)
    files = subsample_evenly(find_images(arguments.images), arguments.limit)
    images = [read_image(path) for path in files]
    rows = [
        *measure_points(pair, images),
        *measure_mismatch(pair, images[::4]),
        *measure_roi(pair, images),
        *measure_targets(pair, images),
        *measure_failures(pair, images[0], arguments.trials),
    ]
    if arguments.patterns:
        rows += measure_patterns(pair, arguments.patterns)
    if arguments.reference:
        rows += measure_encoder_time(pair, open_pair(arguments.reference, *execution), images[0])
    table = Table(
        f"{pair[0].manifest.label} on {len(images)} images ({arguments.images.name})",
        (Column("measurement", "Measurement"), Column("result", "Result")),
        [{"measurement": measurement, "result": result} for measurement, result in rows],
        [f"Measured on {get_machine_name()}, with {pair[0].route} and one thread."],
    )
    print(format_markdown(table))
    if arguments.output:
        write_result(arguments.output, table)


if __name__ == "__main__":
    main()
