"""Each bundle's SNR margins, as entries of `SHIPPED_MARGINS` in `runtime/conditioning.py`.

    python bench/snr_margins.py bundles/starjscc-edge bundles/starjscc --photos PHOTOS \\
        -o bench/results/snr_margins.json

Use training photographs, never Kodak.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from result_files import write_result

from edgejscc.bundle import Bundle
from edgejscc.evaluation.evaluator import subsample_evenly
from edgejscc.evaluation.snr_margins import load_crops, measure_snr_margins
from edgejscc.imaging.io import find_images
from edgejscc.tables import Column, Table

COLUMNS = (Column("model", "Model"), Column("margins", "Assumed SNR: margin"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundles", nargs="+", type=Path)
    parser.add_argument("--photos", type=Path, required=True, help="a directory of photographs")
    parser.add_argument("--photo-count", type=int, default=8)
    parser.add_argument("-o", "--output", type=Path, help="the result file")
    arguments = parser.parse_args()
    files = subsample_evenly(find_images(arguments.photos), arguments.photo_count)
    rows = []
    for bundle in map(Bundle, arguments.bundles):
        margins = measure_snr_margins(bundle, load_crops(bundle, files))
        print(f'{bundle.manifest.model} "{bundle.manifest.pair_id}": {margins},', flush=True)
        text = ", ".join(f"{snr_db:g}: {margin_db:g}" for snr_db, margin_db in margins)
        rows.append({"model": bundle.manifest.model, "margins": text})
    if arguments.output:
        write_result(arguments.output, Table("SNR margins in dB", COLUMNS, rows))


if __name__ == "__main__":
    main()
