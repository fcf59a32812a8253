"""Export a model, send a photograph at several SNRs, draw the results and print the costs.

python export/demo.py [OUTPUT_DIRECTORY]
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from edgejscc import models
from edgejscc.bundle.writer import open_existing_bundle
from edgejscc.cli import console
from edgejscc.export.manifest import compute_pair_id
from edgejscc.imaging.io import write_image
from edgejscc.imaging.patterns import load_sample_photo
from edgejscc.runtime.pair import open_pair
from edgejscc.workflows.bench import BenchOptions, bench
from edgejscc.workflows.export import ExportOptions, export
from edgejscc.workflows.transmit import transmit

MODEL, CBR, SNRS_DB = "starjscc-edge", "1/12", (-5, 1, 10)
DISPLAYED_REGION = np.s_[20:276, 100:356]


def add_caption(image: np.ndarray, text: str) -> np.ndarray:
    panel = Image.fromarray(
        np.pad(image[DISPLAYED_REGION], [(28, 0), (2, 2), (0, 0)], constant_values=255)
    )
    ImageDraw.Draw(panel).text((4, 5), text, "black", font_size=15)
    return np.asarray(panel)


def main(directory: Path) -> None:
    model, path = models.load(MODEL), directory / MODEL
    bundle = open_existing_bundle(path)
    with console.show_progress():
        if bundle is None or bundle.manifest.pair_id != compute_pair_id(model):
            bundle = export(model, path, ExportOptions(replace=True)).bundle
        encoder, decoder = open_pair(bundle)
        photo = load_sample_photo("astronaut")
        results = [
            transmit(encoder, decoder, photo, snr_db=snr_db, cbr=CBR, seed=0) for snr_db in SNRS_DB
        ]
        report = bench([bundle.path], BenchOptions(seconds=0.5))
    captions = [
        f"SNR {result.report['snr_db']} dB: PSNR {result.report['psnr_db']:.1f} dB"
        for result in results
    ]
    panels = [
        add_caption(result.decoded, text) for result, text in zip(results, captions, strict=True)
    ]
    write_image(directory / "demo.png", np.hstack([add_caption(photo, "Sent (detail)"), *panels]))
    console.print_lines([f"{MODEL} at CBR {CBR} over AWGN, on {encoder.route}", *captions])
    for table in report.make_tables():
        print()
        console.print_table(table)
    console.print_lines(["", f"Wrote {directory / 'demo.png'} and the bundle {bundle.path}"])


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "demo"))
