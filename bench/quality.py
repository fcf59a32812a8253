"""The shipped models' PSNR at the target points on each data set, and their curves on Kodak.

    python bench/quality.py bundles/starjscc-adaptive bundles/starjscc-edge bundles/starjscc \\
        --kodak KODAK --eurosat EUROSAT/val --photos PHOTOS_2K --vhr10 VHR10 --sar SSDD \\
        --figure docs/images/curves.svg \\
        -o bench/results/quality.json

Each image gets one noise realization, which is that of `edgejscc eval --draws 1`.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

from PIL import Image
from result_files import RESULTS_DIRECTORY, format_markdown, write_result

from edgejscc.bench.machine import get_machine_name
from edgejscc.bundle import Bundle
from edgejscc.evaluation import charts, summary
from edgejscc.evaluation.config import EvaluationConfig
from edgejscc.evaluation.evaluator import Evaluator, subsample_evenly
from edgejscc.evaluation.results import Chart, Curve
from edgejscc.evaluation.systems import CodecPair
from edgejscc.files import write_atomically
from edgejscc.imaging.io import find_images
from edgejscc.runtime.environment import get_environment
from edgejscc.runtime.pair import open_pair
from edgejscc.runtime.sources import read_source
from edgejscc.tables import Column, Table
from edgejscc.tasks.base import OperatingPoint, Sample
from edgejscc.tasks.reconstruction.metric import METRICS, PsnrMetric

DIGITAL = json.loads((RESULTS_DIRECTORY / "kodak_digital.json").read_text())
FIXED_DB = DIGITAL["fixed_for_snr_db"]
LOW_CBR, HIGH_CBR = Fraction(1, 12), Fraction(1, 6)
CONFIG = EvaluationConfig(
    (1.0, 4.0, 7.0, 10.0, 13.0, 19.0, 25.0), (LOW_CBR, HIGH_CBR), (FIXED_DB,), trial_count=1
)
TARGETS = {
    "psnr_db": OperatingPoint(HIGH_CBR, 10.0),
    "low_snr_psnr_db": OperatingPoint(HIGH_CBR, 1.0),
    "low_cbr_psnr_db": OperatingPoint(LOW_CBR, 10.0),
}
COLUMNS = (
    Column("model", "Model"),
    Column("data", "Data"),
    Column("images", "Images", "d"),
    *(Column(key, f"CBR {p.cbr}, SNR {p.snr_db:g} dB", ".2f") for key, p in TARGETS.items()),
)
# The channel SNRs of each curve, by assumed SNR. The later models get fewer.
FIRST_MODEL_CURVES = {None: (1, 4, 10, 13, 19, 25), FIXED_DB: (1, 4, FIXED_DB, 10, 13, 19, 25)}
LATER_MODEL_CURVES = {None: (1, 10, 19, 25)}


def measure_psnr(
    pair: CodecPair, files: Sequence[Path], points: Sequence[OperatingPoint]
) -> dict[OperatingPoint, float | None]:
    """Return the mean PSNR of `files` in dB at each point."""
    evaluator = Evaluator(*pair, points, PsnrMetric)
    for index, path in enumerate(files):
        sample = Sample(read_source(path, pair[0].manifest))
        evaluator.update(sample, CONFIG.make_noise_seeds(index))
    psnrs_db = [scores["psnr_db"] for (scores,) in evaluator.compute()]
    return dict(zip(points, psnrs_db, strict=True))


def list_datasets(arguments: argparse.Namespace) -> dict[str, Sequence[Path]]:
    """Return the files of each data set, by its title."""
    datasets: dict[str, Sequence[Path]] = {"Kodak": find_images(arguments.kodak)}
    if arguments.eurosat:
        datasets["EuroSAT validation, 64x64"] = subsample_evenly(find_images(arguments.eurosat), 60)
    for directory in arguments.photos:
        files = sorted(find_images(directory), key=read_max_dimension)[-arguments.photo_count :]
        lengths = dict.fromkeys(str(read_max_dimension(files[index])) for index in (0, -1))
        datasets[f"Photos, {' to '.join(lengths)} pixels long ({directory.name})"] = files
    if arguments.vhr10:
        records = json.loads((arguments.vhr10 / "val.json").read_text())["images"]
        scenes = [arguments.vhr10 / "images" / record["file_name"] for record in records]
        datasets["VHR-10 validation scenes"] = subsample_evenly(scenes, arguments.scene_count)
    if arguments.sar:
        scenes = find_images(arguments.sar)
        datasets["SAR scenes"] = subsample_evenly(scenes, arguments.scene_count)
    return datasets


def read_max_dimension(path: Path) -> int:
    with Image.open(path) as image:
        return max(image.size)


def make_figure(curve_rows: Sequence[summary.Row]) -> Chart:
    """Return the models' curves together with the stored curves of the digital links."""
    chart, x = summary.make_chart(curve_rows, METRICS[0]), DIGITAL["snr_db"]
    fixed_label = f"HEVC + LDPC, {DIGITAL['fixed_scheme']} for {FIXED_DB:g} dB"
    for cbr, curves in DIGITAL["psnr_db"].items():
        chart.panels[f"CBR {cbr}"] += [
            Curve("HEVC at capacity (a bound)", "bound", x, curves["HEVC at capacity"], style=":"),
            Curve("HEVC + LDPC, best scheme at each SNR", "LDPC", x, curves["HEVC + LDPC"]),
            Curve(fixed_label, "LDPC", x, curves["HEVC + LDPC, fixed"], style="--"),
        ]
    return chart._replace(y_label="PSNR on Kodak, dB")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundles", nargs="+", type=Path, help="the main model first")
    parser.add_argument("--kodak", type=Path, required=True)
    parser.add_argument("--eurosat", type=Path, help="the validation directory")
    parser.add_argument("--photos", type=Path, nargs="+", default=[], help="directories of photos")
    parser.add_argument("--vhr10", type=Path, help="the directory with val.json and images/")
    parser.add_argument("--sar", type=Path, help="a directory of radar images")
    parser.add_argument("--photo-count", type=int, default=2, help="the largest of each directory")
    parser.add_argument("--scene-count", type=int, default=6)
    parser.add_argument("--figure", type=Path, help="a .svg or .png file")
    parser.add_argument("-o", "--output", type=Path, help="the result file")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--threads", type=int, default=1)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    figure_format = arguments.figure and charts.get_chart_format(arguments.figure)
    datasets, rows, curve_rows, executions = list_datasets(arguments), [], [], {}
    for bundle in list(map(Bundle, arguments.bundles)):
        pair = open_pair(bundle, precision=arguments.precision, threads=arguments.threads)
        model = bundle.manifest.label
        for execution in (component.route for component in pair):
            precision = get_environment(execution).compute_precision
            executions.setdefault(f"{execution.backend}, {precision}", {})[model] = None
        for name, files in datasets.items():
            print(f"{model} on {name}", file=sys.stderr)
            if name == "Kodak" and figure_format:
                curves = LATER_MODEL_CURVES if curve_rows else FIRST_MODEL_CURVES
                grid = CONFIG.list_points()
                points = [p for p in grid if p.snr_db in curves.get(p.assumed_snr_db, ())]
                psnrs_db = measure_psnr(pair, files, points)
                curve_rows += [
                    point._asdict() | {"system": model, "cbr": str(point.cbr), "psnr_db": psnr_db}
                    for point, psnr_db in psnrs_db.items()
                ]
            else:
                psnrs_db = measure_psnr(pair, files, list(TARGETS.values()))
            row = {"model": model, "data": name, "images": len(files)}
            rows.append(row | {key: psnrs_db[point] for key, point in TARGETS.items()})
    notes = [f"Measured on {get_machine_name()}."]
    notes += [f"{' and '.join(models)}: {execution}." for execution, models in executions.items()]
    table = Table("Mean PSNR in dB", COLUMNS, rows, notes)
    print(format_markdown(table))
    if arguments.output:
        write_result(arguments.output, table, curves=curve_rows)
    if figure_format:
        figure = charts.render_chart(make_figure(curve_rows), figure_format)
        write_atomically(arguments.figure, figure)
    print(f"{time.process_time():.0f} core-seconds", file=sys.stderr)


if __name__ == "__main__":
    main()
