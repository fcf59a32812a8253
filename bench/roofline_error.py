"""Compare the roofline estimate with measured latency on this machine's CPU.

python bench/roofline_error.py bundles/starjscc-edge bundles/starjscc

The peaks come from an FP32 matrix product and a memory copy on one core, and each component runs
in FP32 on one thread. Nothing is fitted.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import argparse
import timeit

import numpy as np

from edgejscc.bench import machine, roofline
from edgejscc.bundle import Bundle
from edgejscc.cli.console import print_table
from edgejscc.cli.options import parse_size
from edgejscc.tables import Column, Table
from edgejscc.workflows.bench import BenchOptions, bench

COLUMNS = [
    Column("model", "Model"),
    Column("part", "Component"),
    Column("backend", "Backend"),
    Column("estimate", "Estimate ms", ".1f"),
    Column("p50_ms", "Measured p50 ms", ".1f"),
    Column("ratio", "Measured / estimate", ".2f"),
]


def measure_core_peaks() -> roofline.Board:
    order, block = 1536, np.ones(2**25, np.float32)
    matrix, other, copy = *np.ones((2, order, order), np.float32), np.empty_like(block)
    flops = 2 * order**3 / min(timeit.repeat(lambda: matrix @ other, number=1, repeat=5))
    copy_seconds = min(timeit.repeat(lambda: np.copyto(copy, block), number=1, repeat=5))
    bytes_per_s = 2 * block.nbytes / copy_seconds
    source = f"{flops / 1e9:.0f} GFLOP/s and {bytes_per_s / 1e9:.0f} GB/s on one core"
    return roofline.Board(machine.get_machine_name(), {"fp32": flops}, flops, bytes_per_s, source)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", type=Bundle, nargs="+")
    parser.add_argument("--size", type=parse_size, default="512x768")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    board, rows = measure_core_peaks(), []
    options = BenchOptions(precision="fp32", threads=1, size=arguments.size, runs=arguments.runs)
    for bundle in arguments.bundles:
        for row in bench([bundle], options).rows:
            if row.kind == "measured":
                size = parse_size(row.size)
                estimate_ms = roofline.estimate_latency(
                    bundle.manifest, row.part, size, board, "fp32"
                ).estimated_ms
                rows.append(
                    vars(row) | {"estimate": estimate_ms, "ratio": row.p50_ms / estimate_ms}
                )
    print_table(Table(f"Roofline on {board.name}: {board.source}", COLUMNS, rows))


if __name__ == "__main__":
    main()
