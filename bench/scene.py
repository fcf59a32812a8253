"""Measure the memory and speed of `encode` and `decode` on square GeoTIFFs of several sizes.

    python bench/scene.py bundles/starjscc-edge [--sides 3472 10980] [--bands 13] [-o scene.json]

The efficiency is the inference time of the tiles, divided by the time from opening the input to
having the output on disk, or by that of the complete process. The temporary files take 1.3 GB,
or 9 GB with 13 bands. Other band counts than 3 have 16-bit samples.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import rasterio
from result_files import write_result

from edgejscc.bench.machine import get_machine_name
from edgejscc.imaging.patterns import load_sample_photo
from edgejscc.runtime.pair import open_pair
from edgejscc.tables import Column, Table

COLUMNS = (
    Column("command", "Command"),
    Column("size", "Width and height", ",d"),
    Column("peak_mb", "Peak memory (MB)", ".0f"),
    Column("seconds", "Time (s)", ".1f"),
    Column("efficiency", "Efficiency", ".0%"),
    Column("efficiency_with_startup", "With start-up", ".0%"),
)
# A child process inherits its parent's peak memory, so a small launcher starts each command.
LAUNCHER = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
child = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(child.stderr if child.returncode else 0)
"""


def measure_command(*arguments):
    """Run `edgejscc ARGUMENTS`, and return its duration in seconds and its peak memory in MB."""
    command = [sys.executable, "-m", "edgejscc", *map(str, arguments)]
    launcher = [sys.executable, "-c", LAUNCHER, *command]
    seconds, peak_kib = subprocess.run(launcher, stdout=subprocess.PIPE, check=True).stdout.split()
    return float(seconds), int(peak_kib) * 1024e-6


def make_samples(bands):
    photo = load_sample_photo("astronaut")
    gains = np.arange(4, 4 + bands, dtype=np.uint16)
    return photo if bands == 3 else photo[..., np.arange(bands) % 3] * gains


def write_scene(path, size, bands, compression):
    block = make_samples(bands).transpose(2, 0, 1)
    grid = {"crs": "EPSG:32632", "transform": rasterio.Affine(10, 0, 600_000, 0, -10, 5_300_000)}
    layout = {"tiled": True, "blockxsize": 512, "blockysize": 512, "compress": compression}
    with rasterio.open(
        path, "w", "GTiff", size, size, bands, dtype=block.dtype, **grid, **layout
    ) as file:
        for _, window in file.block_windows():
            file.write(block[:, : window.height, : window.width], window=window)


def measure_inference_seconds(encoder, decoder, size, bands, command):
    """Return the warm in-memory time of one of the scene's tiles, times the tile count."""
    scene = encoder.make_scene(make_samples(bands))
    header = encoder.make_header((size, size, bands), metadata=scene.metadata)
    mosaic = np.tile(make_samples(bands), (4, 4, 1))
    tile = mosaic[: header.tiling.height, : header.tiling.width].copy()
    frame = encoder.encode(tile)
    function, argument = (encoder.encode, tile) if command == "encode" else (decoder.decode, frame)
    durations = []
    for _ in range(17 if bands <= 3 else 5):
        start_time = time.perf_counter()
        function(argument)
        durations.append(time.perf_counter() - start_time)
    return statistics.mean(durations[2:]) * header.tile_count


def measure_scene(options, pair, size, directory):
    """Yield the table's rows for `encode` and `decode` on a scene of `size` x `size` pixels."""
    scene, recording, output = (directory / name for name in ("in.tif", "sent", "out.tif"))
    report_path = directory / "report.json"
    arguments = ["--json", report_path, "--precision", options.precision]
    arguments += ["--threads", options.threads] if options.threads else []
    write_scene(scene, size, options.bands, options.compress)
    for command, source, target in (("encode", scene, recording), ("decode", recording, output)):
        # Inference is timed before and after the command, to cancel drift in the machine's speed.
        seconds_before = measure_inference_seconds(*pair, size, options.bands, command)
        seconds, peak_mb = measure_command(
            command, options.bundle, source, "-o", target, *arguments
        )
        inference_seconds = (
            seconds_before + measure_inference_seconds(*pair, size, options.bands, command)
        ) / 2
        processing_seconds = json.loads(report_path.read_text())[f"{command}_ms"] / 1000
        yield {
            "size": size,
            "command": command,
            "peak_mb": round(peak_mb),
            "seconds": round(seconds, 2),
            "ns_per_pixel": round(1e9 * seconds / size**2),
            "efficiency": round(inference_seconds / processing_seconds, 2),
            "efficiency_with_startup": round(inference_seconds / seconds, 2),
        }
    with rasterio.open(scene) as expected, rasterio.open(output) as actual:
        if (expected.crs, expected.transform) != (actual.crs, actual.transform):
            sys.exit("The georeferencing changed.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle")
    parser.add_argument("--sides", type=int, nargs="+", default=[3472, 10_980], help="in pixels")
    parser.add_argument("--bands", type=int, default=3)
    parser.add_argument("--compress", default="none", help="such as deflate")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("-o", "--output", type=Path, help="the result file for the docs")
    options = parser.parse_args()
    encoder, decoder = pair = open_pair(options.bundle, "auto", options.precision, options.threads)
    note = f"Measured on {get_machine_name()}. Encoder: {encoder.route}; decoder: {decoder.route}."
    print(note)
    rows = []
    for size in options.sides:
        with tempfile.TemporaryDirectory() as directory:
            for row in measure_scene(options, pair, size, Path(directory)):
                print(json.dumps(row), flush=True)
                rows.append(row)
    if options.output:
        write_result(options.output, Table("Large scenes", COLUMNS, rows, [note]))


if __name__ == "__main__":
    main()
