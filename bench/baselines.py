"""The digital links' curves on Kodak, which depend on no weights, with BPG's published ones.

    python bench/baselines.py KODAK -o bench/results/kodak_digital.json

It takes some minutes on one core. `bench/quality.py` plots the curves in that file.
"""

from __future__ import annotations

import argparse
import logging
from collections.abc import Sequence
from fractions import Fraction
from importlib.metadata import version
from pathlib import Path

from result_files import format_markdown, write_result

from edgejscc.evaluation import summary
from edgejscc.evaluation.baselines.codecs import CODECS
from edgejscc.evaluation.baselines.schemes import load_thresholds, select_scheme
from edgejscc.evaluation.baselines.system import DigitalSystem
from edgejscc.evaluation.config import EvaluationConfig
from edgejscc.evaluation.systems import evaluate_systems
from edgejscc.imaging.io import find_images, read_image
from edgejscc.imaging.rasters import SourceImage
from edgejscc.tables import Column, Table
from edgejscc.tasks.base import DatasetItem
from edgejscc.tasks.reconstruction.metric import METRICS

# The PSNR in dB at each SNR, by CBR and link name.
Curves = dict[str, dict[str, list[float]]]
MIN_DB, MAX_DB, ASSUMED_DB = 0, 25, 7.0
TABLE_SNRS_DB = (1, 4, 7, 10, 13)
# BPG 0.9.8 (x265, 8-bit YCbCr 4:4:4) at capacity, interpolated from CompressAI's Kodak results.
PUBLISHED_BPG = {
    "1/12": (30.93, 32.84, 34.58, 36.27, 37.72),
    "1/6": (34.11, 36.56, 38.77, 40.74, 42.38),
}


def make_snr_grid(max_snr_db: int) -> tuple[float, ...]:
    """Return integer SNRs, and a point at and just below each threshold, to plot sharp steps."""
    edges = (round(s.threshold_db - gap, 2) for s in load_thresholds().schemes for gap in (0, 0.01))
    inside = {edge for edge in edges if MIN_DB <= edge <= max_snr_db}
    return tuple(sorted(inside | set(map(float, range(MIN_DB, max_snr_db + 1)))))


def make_table(snrs_db: Sequence[float], curves: Curves) -> Table:
    """Return the PSNR of each curve at `TABLE_SNRS_DB`, after the published BPG rows."""
    snr_columns = [Column(str(snr_db), f"{snr_db} dB", ".2f") for snr_db in TABLE_SNRS_DB]
    indices, rows = [snrs_db.index(snr_db) for snr_db in TABLE_SNRS_DB], []
    for cbr, published in PUBLISHED_BPG.items():
        measured = {name: [curve[i] for i in indices] for name, curve in curves[cbr].items()}
        for name, values in ({"BPG at capacity, published": published} | measured).items():
            cells = {column.key: value for column, value in zip(snr_columns, values, strict=True)}
            rows.append({"cbr": cbr, "link": name} | cells)
    return Table("PSNR in dB", [Column("cbr", "CBR"), Column("link", "Link"), *snr_columns], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kodak", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--max-snr", type=int, default=MAX_DB, help="in dB")
    arguments = parser.parse_args()
    if arguments.max_snr < max(TABLE_SNRS_DB):
        parser.error(f"--max-snr must be at least {max(TABLE_SNRS_DB)}, not {arguments.max_snr}")
    config = EvaluationConfig(
        make_snr_grid(arguments.max_snr), tuple(map(Fraction, PUBLISHED_BPG)), (ASSUMED_DB,)
    )
    baselines = [DigitalSystem(codec, config) for codec in CODECS]
    items = [DatasetItem(path) for path in find_images(arguments.kodak)]
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    evaluate_systems(
        baselines, items, lambda path: SourceImage(read_image(path), 255, {}, []), config
    )
    measurements = [measurement for system in baselines for measurement in system.measurements]
    curves: Curves = {cbr: {} for cbr in PUBLISHED_BPG}
    for row in summary.summarize_measurements(measurements, METRICS, config.channel):
        name = row["system"] + ("" if row["assumed_snr_db"] is None else ", fixed")
        curves[row["cbr"]].setdefault(name, []).append(round(row["psnr_db"], 2))
    table = make_table(config.snrs_db, curves)
    write_result(
        arguments.output,
        table,
        images=len(items),
        versions={name: version(name) for name in ("pillow", "pillow-heif")},
        fixed_for_snr_db=ASSUMED_DB,
        fixed_scheme=str(select_scheme(ASSUMED_DB)),
        snr_db=config.snrs_db,
        psnr_db=curves,
    )
    print(format_markdown(table))


if __name__ == "__main__":
    main()
