"""The coverage, loss and speedup of bundles that were exported with `--precision int8 --calib`.

    python bench/calibration.py IMAGES BUNDLE... [--json bench/results/calibration.json]

IMAGES must not overlap the calibration images. The loss is the accuracy gate's, on a crop of each.
The speedup is encode plus decode of the first image's crop on one thread, in CPU time: the fastest
INT8 backend over the fastest floating-point one, on the same bundle.
"""

import argparse
from pathlib import Path

from result_files import write_result

from edgejscc.bundle import Bundle
from edgejscc.bundle.coverage import compute_mac_fractions
from edgejscc.cli.console import print_table
from edgejscc.enums import Backend, Component, Precision
from edgejscc.evaluation.gate import GATE_CROP, AccuracyGate
from edgejscc.export.latency import measure_latencies_ms
from edgejscc.imaging.io import find_images
from edgejscc.runtime.backends.cpu import describe_cpu
from edgejscc.runtime.execution import ExecutionConfig
from edgejscc.tables import Column, Table

EXECUTIONS = [ExecutionConfig(b, Precision.INT8) for b in (Backend.OPENVINO, Backend.ONNXRUNTIME)]
COLUMNS = [
    Column("model", "Model"),
    Column("regions", "Regions in INT8"),
    *(Column(f"{name}_percent", f"% of {name} MACs", ".0f") for name in Component),
    Column("backend", "Backend"),
    Column("mean_drop", "Mean loss, dB", ".3f"),
    Column("worst_drop", "Worst loss, dB", ".3f"),
    Column("speedup", "Speedup", ".2f"),
]


def measure_bundle(bundle: Bundle, files: list[Path]) -> dict[str, object]:
    """Return the table row of `bundle`, for its fastest INT8 backend."""
    variant = EXECUTIONS[0].get_variant(bundle.manifest)
    gate = AccuracyGate.from_files(bundle, files, variant.tile, GATE_CROP, max_drop=0)
    latencies_ms = measure_latencies_ms(bundle, EXECUTIONS, gate.samples[0].source.pixels)
    totals_ms = {
        name: sum(times[name] for times in latencies_ms.values())
        for name in latencies_ms[Component.ENCODER]
    }
    fastest = min(EXECUTIONS, key=lambda execution: totals_ms[str(execution)])
    baseline_ms = min(totals_ms[name] for name in totals_ms.keys() - set(map(str, EXECUTIONS)))
    record, config = gate.measure(bundle, fastest), variant.info.quantization
    fractions = compute_mac_fractions(bundle.manifest, variant)
    return {
        "model": bundle.manifest.label,
        "regions": f"{len(config.regions)} of {len(config.sensitivity)}",
        **{f"{name}_percent": 100 * fraction for name, fraction in fractions.items()},
        "backend": str(fastest.backend),
        "mean_drop": record.mean_drop,
        "worst_drop": record.worst_drop,
        "speedup": baseline_ms / totals_ms[str(fastest)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", type=Path)
    parser.add_argument("bundles", type=Bundle, nargs="+")
    parser.add_argument("--limit", type=int, default=8, help="the number of images")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    files = find_images(arguments.images)[: arguments.limit]
    rows = [measure_bundle(bundle, files) for bundle in arguments.bundles]
    title = f"Calibrated INT8 on crops of {len(files)} other images"
    table = Table(title, COLUMNS, rows, [f"On {describe_cpu()}."])
    print_table(table)
    if arguments.json:
        write_result(arguments.json, table)


if __name__ == "__main__":
    main()
