"""The mean and worst PSNR over a LEO pass in which no transmitter knows the SNR.

    python bench/satellite_pass.py -o bench/results/satellite_pass.json

It runs no model: it interpolates the Kodak curves that `quality.py` and `baselines.py` measured.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import numpy as np
from result_files import RESULTS_DIRECTORY, format_markdown, write_result

from edgejscc.link.orbit import SatellitePass
from edgejscc.tables import Column, Table

CBR, ZENITH_SNR_DB = "1/12", 13.0
COLUMNS = (
    Column("link", "Link"),
    Column("mean_psnr_db", "Mean PSNR", ".2f"),
    Column("worst_psnr_db", "Worst PSNR", ".2f"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-o", "--output", type=Path, help="the result file")
    arguments = parser.parse_args()
    digital = json.loads((RESULTS_DIRECTORY / "kodak_digital.json").read_text())
    curves = json.loads((RESULTS_DIRECTORY / "quality.json").read_text())["curves"]
    orbit, assumed_db = SatellitePass(), digital["fixed_for_snr_db"]
    gains = orbit.compute_amplitude_gain(np.linspace(0, orbit.duration_seconds, 1001))
    snrs_db = ZENITH_SNR_DB + 20 * np.log10(gains)
    points = [row for row in curves if (row["cbr"], row["assumed_snr_db"]) == (CBR, assumed_db)]
    jscc_curve = np.transpose(sorted((row["snr_db"], row["psnr_db"]) for row in points))
    hevc_curves = digital["psnr_db"][CBR]
    psnrs_db = {
        f"{points[0]['system']}, assuming {assumed_db:g} dB": np.interp(snrs_db, *jscc_curve),
        f"HEVC + LDPC, set for {assumed_db:g} dB": np.interp(
            snrs_db, digital["snr_db"], hevc_curves["HEVC + LDPC, fixed"]
        ),
        "HEVC + LDPC, set for the lowest SNR of the pass": np.interp(
            [snrs_db.min()], digital["snr_db"], hevc_curves["HEVC + LDPC"]
        ),
    }
    rows = [
        {"link": link, "mean_psnr_db": float(values.mean()), "worst_psnr_db": float(values.min())}
        for link, values in psnrs_db.items()
    ]
    note = (
        f"Kodak at CBR {CBR}, in dB, over a pass at {orbit}. The SNR rises from "
        f"{snrs_db.min():.1f} to {ZENITH_SNR_DB:g} dB."
    )
    table = Table("PSNR over a pass", COLUMNS, rows, [note])
    print(format_markdown(table))
    if arguments.output:
        write_result(arguments.output, table)


if __name__ == "__main__":
    main()
