"""Onboard example: fit a directory of images into one pass, at the highest possible CBR.

python onboard.py PACK IMAGES OUTBOX --symbols 3000000 --snr 7
"""

import argparse
import math
import sys
from fractions import Fraction
from pathlib import Path

from edgejscc import EdgeJsccError, Encoder
from edgejscc.imaging.io import find_images
from edgejscc.link.iq import SampleFormat
from edgejscc.link.transceiver import count_mask_symbols
from edgejscc.output_guard import OutputGuard
from edgejscc.runtime.selftest import run_self_test
from edgejscc.workflows.encode import encode_to_recording
from edgejscc.workflows.encode_job import EncodeSettings, open_encode_job

RATE_STEP = Fraction(1, 240)
SAMPLE_FORMAT = SampleFormat.from_name("ci16")


def find_max_cbr(encoder: Encoder, images: list[Path], symbol_limit: int) -> Fraction:
    """Return the highest CBR at which `images` fit. Opening a job does not run the encoder."""
    min_cbr, cbr = map(Fraction, encoder.manifest.cbr_range)
    while True:
        symbol_count = 0
        for image in images:
            with open_encode_job(encoder, image, EncodeSettings(SAMPLE_FORMAT, cbr=cbr)) as job:
                symbol_count += job.profile.transmitted_symbol_count
                symbol_count += count_mask_symbols(job.profile.header, job.profile.layout)
        if symbol_count <= symbol_limit:
            return cbr
        if cbr == min_cbr:
            raise EdgeJsccError(f"The images need {symbol_count} symbols at CBR {cbr}. Send fewer.")
        cbr = max(
            min_cbr, (math.ceil(cbr * symbol_limit / symbol_count / RATE_STEP) - 1) * RATE_STEP
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("pack", "images", "outbox"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--symbols", type=int, required=True, help="the pass's capacity")
    parser.add_argument("--snr", type=float, default=10, help="the expected SNR in dB")
    parser.add_argument("--force", action="store_true", help="replace recordings that differ")
    arguments = parser.parse_args()

    encoder = Encoder(arguments.pack)
    run_self_test(encoder)
    images = find_images(arguments.images)
    cbr = find_max_cbr(encoder, images, arguments.symbols)
    settings = EncodeSettings(SAMPLE_FORMAT, arguments.snr, cbr)
    guard = OutputGuard([*images, arguments.pack], force=arguments.force)
    for number, image in enumerate(images):
        name = arguments.outbox / f"{number:04d}-{image.stem}"
        with guard.activate():
            report = encode_to_recording(encoder, image, name, settings)
        print(f"{report['output']}: {report['air_symbols']} symbols at CBR {cbr}")


if __name__ == "__main__":
    try:
        main()
    except EdgeJsccError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
