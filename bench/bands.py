"""Compare a three-band codec on multiband scenes with JPEG 2000 at the channel's capacity.

    python bench/bands.py BUNDLE... --data sentinel2/ [--pattern '*_11.tif'] [-o bands.json]

The PSNR's peak is each scene's range. JPEG 2000 is OpenJPEG's raw codestream of all bands, as they
are and after a Karhunen-Loeve transform (KLT) whose matrix is not charged.
"""

import argparse
import warnings
from fractions import Fraction
from pathlib import Path

import numpy as np
import rasterio
from result_files import write_result

from edgejscc.evaluation.baselines.schemes import compute_capacity
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.runtime.pair import open_pair
from edgejscc.runtime.sources import read_source
from edgejscc.tables import Column, Table
from edgejscc.workflows.transmit import transmit

COLUMNS = (
    Column("system", "System"),
    Column("cbr", "CBR"),
    Column("snr_db", "SNR dB", "g"),
    Column("psnr_db", "PSNR dB", ".2f"),
    Column("rmse", "RMSE", ".1f"),
)
POINTS = ((Fraction(1, 6), 10), (Fraction(1, 12), 10), (Fraction(1, 6), 1))
SEARCH_STEPS = 8


def code_jpeg2000(planes, percent):
    """Return the size in bytes and the reconstruction of C x H x W int16 `planes`."""
    bands, height, width = planes.shape
    options = {"codec": "J2K", "quality": percent, "resolutions": 5, "ycc": "NO"}
    with rasterio.MemoryFile(ext=".j2k") as memory:
        with memory.open("JP2OpenJPEG", width, height, bands, dtype="int16", **options) as file:
            file.write(planes)
        with memory.open() as file:
            return len(memory), file.read()


def compress_to_budget(pixels, byte_budget, use_klt):
    """Return the reconstruction of H x W x C `pixels` from the largest codestream that fits."""
    means = pixels.mean(axis=(0, 1))
    centered, basis = pixels - means, np.eye(len(means))
    if use_klt:
        basis = np.linalg.eigh(np.cov(centered.reshape(-1, len(means)).T))[1]
    components = (centered @ basis).transpose(2, 0, 1)
    scale = 2**14 / np.abs(components).max()
    planes = np.rint(scale * components).astype(np.int16)
    nominal_percent = 100 * byte_budget / planes.nbytes
    low, high, decoded = 0.7 * nominal_percent, 1.3 * nominal_percent, None
    for _ in range(SEARCH_STEPS):
        size, candidate = code_jpeg2000(planes, percent := (low + high) / 2)
        low, high, decoded = (
            (percent, high, candidate) if size <= byte_budget else (low, percent, decoded)
        )
    if decoded is None:
        raise SystemExit(f"No JPEG 2000 codestream fits {byte_budget:.0f} bytes.")
    return decoded.transpose(1, 2, 0) / scale @ basis.T + means


def summarize_errors(pairs):
    """Return the mean PSNR and RMSE of (source, reconstruction) `pairs`."""
    scores = [
        (compute_psnr(x, y, float(np.ptp(x))), np.sqrt(np.square(x - y.astype(float)).mean()))
        for x, y in pairs
    ]
    return dict(zip(("psnr_db", "rmse"), np.mean(scores, axis=0).round(3).tolist(), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundles", nargs="+")
    parser.add_argument("--data", type=Path, required=True, help="scenes with no masked samples")
    parser.add_argument("--pattern", default="*.tif")
    parser.add_argument("-o", "--output", type=Path, help="the result file for the docs")
    options = parser.parse_args()
    warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
    pairs = [open_pair(bundle, "onnxruntime", "fp32") for bundle in options.bundles]
    files = sorted(options.data.glob(options.pattern))
    images, rows = [read_source(path, pairs[0][0].manifest).pixels for path in files], []
    for cbr, snr_db in POINTS:
        results = {
            pair[0].manifest.model: [
                transmit(*pair, image, snr_db, cbr, seed=seed).decoded
                for seed, image in enumerate(images)
            ]
            for pair in pairs
        }
        bytes_per_sample = float(cbr) * compute_capacity(snr_db) / 8
        for name, use_klt in ("JPEG 2000", False), ("KLT + JPEG 2000", True):
            results[f"{name} at capacity"] = [
                compress_to_budget(image, bytes_per_sample * image.size, use_klt)
                for image in images
            ]
        for system, decoded in results.items():
            scores = summarize_errors(zip(images, decoded, strict=True))
            rows.append({"system": system, "cbr": str(cbr), "snr_db": snr_db} | scores)
            print(rows[-1], flush=True)
    if options.output:
        size = " x ".join(map(str, images[0].shape))
        note = (
            f"Means over {len(images)} scenes of {size}, in FP32, with one AWGN realization each."
        )
        write_result(options.output, Table("Multiband scenes", COLUMNS, rows, [note]))


if __name__ == "__main__":
    main()
