"""The CPU work outside the network, for `HOST_CYCLES_PER_VALUE` in `edgejscc/bench/roofline.py`.

    python bench/host_work.py bundles/starjscc-edge -o bench/results/host_work.json

It runs `encode` and `decode` on a directory, with a network that returns its first outputs again.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import re
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image
from result_files import write_result

from edgejscc import cli
from edgejscc.bench.machine import get_machine_name
from edgejscc.imaging.patterns import load_sample_photo
from edgejscc.runtime.backends.onnxruntime import OnnxRuntimeSession
from edgejscc.tables import Column, Table

IMAGE_COUNT = 17
REPEAT_COUNT = 3
COLUMNS = (
    Column("command", "Command"),
    Column("file", "Image file"),
    Column("cpu_ms", "CPU ms", ".1f"),
    Column("cycles_per_value", "Cycles per source value", ".0f"),
)


def measure_command_seconds(*arguments: object) -> float:
    """Return the lowest CPU time of `edgejscc ARGUMENTS` in this process."""
    options = ["--backend=onnxruntime", "--precision=fp32", "--threads=1", "--force"]
    durations = []
    for _ in range(REPEAT_COUNT):
        start_time = time.process_time()
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                cli.main([*map(str, arguments), *options])
        except SystemExit as exited:
            if exited.code:
                raise
        durations.append(time.process_time() - start_time)
    return min(durations)


def measure_image_seconds(bundle: Path, photo: Image.Image, suffix: str) -> np.ndarray:
    """Return the time that one more image adds to `encode` and to `decode`."""
    totals = []
    for count in (1, IMAGE_COUNT):
        with tempfile.TemporaryDirectory() as root:
            for index in range(count):
                Path(root, "images").mkdir(exist_ok=True)
                photo.save(Path(root, "images", f"{index}{suffix}"))
            encode = "encode", bundle, f"{root}/images", "-o", f"{root}/sent/"
            decode = "decode", bundle, f"{root}/sent", "-o", f"{root}/out/", "--suffix", suffix
            totals.append([measure_command_seconds(*command) for command in (encode, decode)])
    return np.diff(totals, axis=0)[0] / (IMAGE_COUNT - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle", type=Path)
    parser.add_argument("-o", "--output", type=Path, help="the result file")
    arguments = parser.parse_args()
    pixels = np.pad(load_sample_photo("astronaut"), [(0, 0), (0, 256), (0, 0)], "reflect")
    mhz = float(re.findall(r"cpu MHz\s*: (\S+)", Path("/proc/cpuinfo").read_text())[0])
    run_network, outputs, rows = OnnxRuntimeSession.run, {}, []

    def run_once_per_graph(session, inputs):
        if (key := tuple(inputs)) not in outputs:
            outputs[key] = run_network(session, inputs)
        return outputs[key]

    with mock.patch.object(OnnxRuntimeSession, "run", run_once_per_graph):
        for suffix, name in (".tif", "uncompressed TIFF"), (".png", "PNG"):
            durations = measure_image_seconds(arguments.bundle, Image.fromarray(pixels), suffix)
            for command, seconds in zip(("encode", "decode"), durations.tolist(), strict=True):
                costs = 1e3 * seconds, 1e6 * mhz * seconds / pixels.size
                keys = (column.key for column in COLUMNS)
                rows.append(dict(zip(keys, (command, name, *costs), strict=True)))
                print(rows[-1])
    note = f"One 512x768 photograph at CBR 1/6, on {get_machine_name()} at a nominal {mhz:.0f} MHz."
    if arguments.output:
        write_result(arguments.output, Table("Work outside the network", COLUMNS, rows, [note]))


if __name__ == "__main__":
    main()
