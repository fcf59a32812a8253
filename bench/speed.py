"""Compare the quality, latency and size of exported bundles with baselines, in one run.

    python bench/speed.py KODAK --bundles bundles/starjscc bundles/starjscc-edge [--calib PHOTOS]

Every variant in the bundles is run; export TFLite ones with the images' size as --tile. --calib
adds the stock INT8 quantizers. NNCF and litert-torch are included if they are installed.
The images cycle through the accuracy gate's operating points, with the same noise for all codecs,
and the codecs are interleaved on each image. Times are medians, from uint8 image to symbols and
from symbols to uint8 image. "--json bench/results/speed.json" writes the table of the docs.
--headline measures only the README's figures: see `headline.py`.
"""

import argparse
import dataclasses
import functools
import statistics
import time
from collections import Counter
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import by_hand
import numpy as np
from result_files import write_result

from edgejscc import models
from edgejscc.bundle import Bundle
from edgejscc.cli.console import print_table
from edgejscc.enums import Component
from edgejscc.evaluation.gate import make_operating_points
from edgejscc.imaging.io import find_images, read_image
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.imaging.pixels import to_planar
from edgejscc.link.channels import awgn
from edgejscc.runtime.backends import openvino
from edgejscc.runtime.backends.base import count_usable_cores
from edgejscc.runtime.backends.cpu import describe_cpu
from edgejscc.runtime.execution import EXECUTION_PRIORITY
from edgejscc.runtime.pair import open_pair
from edgejscc.tables import Column, Table

# Lets a backend's idle threads stop spinning, so that they do not slow the next one.
PAUSE_SECONDS = 0.1
CALIBRATION_IMAGES = 6
PLAIN = "plain export"
LOADERS = {
    "onnxruntime": by_hand.load_in_onnxruntime,
    "openvino": by_hand.load_in_openvino,
    "litert": by_hand.load_in_litert,
}
COLUMNS = (
    Column("model", "Model"),
    Column("engine", "Backend"),
    Column("route", "Export"),
    Column("psnr", "PSNR", ".2f"),
    Column("encode_ms", "Encode ms", ".0f"),
    Column("decode_ms", "Decode ms", ".0f"),
    Column("x_own_engine", "x plain, same backend", ".2f"),
    Column("x_onnxruntime", "x plain ORT", ".2f"),
    Column("x_openvino", "x plain OpenVINO", ".2f"),
    Column("megabytes", "MB", ".1f"),
    Column("share_of_peak", "Of peak", ".0%"),
)


class Key(NamedTuple):
    model: str
    backend: str
    method: str
    precision: str | None = None


class BundleCodec:
    def __init__(self, bundle: Bundle, execution) -> None:
        self.encoder, self.decoder = open_pair(
            bundle, execution.backend, execution.precision, device="cpu"
        )
        names = self.encoder.variant.graphs.values()
        self.bytes = sum(bundle.manifest.files[name].bytes for name in names)

    def encode(self, image, snr_db, cbr):
        self.frame = self.encoder.encode(image, snr_db, cbr)
        return self.frame.symbols

    def decode(self, symbols):
        return self.decoder.decode(dataclasses.replace(self.frame, symbols=symbols))


def measure_call(call, *arguments):
    time.sleep(PAUSE_SECONDS)
    started = time.perf_counter()
    result = call(*arguments)
    return result, 1000 * (time.perf_counter() - started)


def measure_peak_macs(precision: str) -> float:
    """Return the MACs per second of a large 1x1 convolution (a matrix product) in OpenVINO."""
    ov, channels, size = openvino.import_backend_module(), 1024, 64
    ops, rng = ov.opset13, np.random.default_rng(0)
    shape = [1, channels, size, size]
    x = source = ops.parameter(shape, ov.Type.f32)
    for _ in range(8):
        weight = ops.constant(rng.normal(0, 0.03, (channels, channels, 1, 1)).astype(np.float32))
        if precision == "int8":
            x = ops.fake_quantize(x, *np.float32([0, 4, 0, 4]), 256)
            weight = ops.fake_quantize(weight, *np.float32([-0.2, 0.2, -0.2, 0.2]), 255)
        x = ops.convolution(x, weight, [1, 1], [0, 0], [0, 0], [1, 1])
    hint = {"INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32"}
    request = ov.Core().compile_model(ov.Model([x], [source]), "CPU", hint).create_infer_request()
    values = rng.random(shape, np.float32)
    return (
        8
        * channels**2
        * size**2
        / min(measure_call(request.infer, values)[1] / 1000 for _ in range(5))
    )


def make_calibration_feeds(sender: by_hand.BaselineCodec, manifest, size, calib: Path) -> dict:
    points, feeds = make_operating_points(manifest), {component: [] for component in Component}
    point_indices = np.linspace(0, len(points) - 1, CALIBRATION_IMAGES).round().astype(int)
    for path, index in zip(find_images(calib), point_indices, strict=False):
        image = read_image(path)[: size[0], : size[1]]
        padding = [(0, size[0] - image.shape[0]), (0, size[1] - image.shape[1]), (0, 0)]
        image = np.pad(image, padding, "symmetric")
        symbols = sender.encode(image, points[index].snr_db, points[index].cbr)
        feeds["encoder"].append({"image": to_planar(image), **sender.conditioning})
        noisy = awgn(symbols, points[index].snr_db, np.random.default_rng(index))
        feeds["decoder"].append(sender.make_decoder_inputs(noisy))
    return feeds


def open_baseline_codecs(manifest, size, calib: Path | None, cache_directory: Path) -> dict:
    directory = cache_directory / f"{manifest.pair_id}-{size[0]}x{size[1]}"
    directory.mkdir(parents=True, exist_ok=True)
    model = models.load(manifest.model)
    plain = dict.fromkeys(
        ("onnxruntime", "openvino"), by_hand.export_plain_onnx(model, size, directory)
    )
    quantizers = {("onnxruntime", "quantize_static"): by_hand.quantize_static}
    if find_spec("nncf"):
        quantizers["openvino", "NNCF"] = by_hand.quantize_with_nncf
    if find_spec("litert_torch"):
        plain["litert"] = by_hand.export_plain_tflite(model, size, directory)
        for recipe in ("dynamic_wi8_afp32", "static_wi8_ai8"):
            quantizers["litert", recipe] = functools.partial(by_hand.quantize_with_litert, recipe)
    files = {(backend, PLAIN): paths for backend, paths in plain.items()}
    if calib is not None:
        sender = by_hand.BaselineCodec(plain["openvino"], by_hand.load_in_openvino)
        feeds = make_calibration_feeds(sender, manifest, size, calib)
        for (backend, name), quantize in quantizers.items():
            files[backend, name] = {
                component: quantize(plain[backend][component], feeds[component])
                for component in Component
            }
    return {
        Key(manifest.model, backend, name): by_hand.BaselineCodec(paths, LOADERS[backend])
        for (backend, name), paths in files.items()
    }


def open_bundle_codecs(bundle: Bundle) -> dict:
    codecs = {}
    for config in reversed(EXECUTION_PRIORITY):
        backend, precision, device = config
        is_exported = config.get_variant(bundle.manifest) is not None
        if device == "cpu" and is_exported and not config.get_unavailable_reason():
            key = Key(bundle.manifest.model, backend, f"edgejscc {precision}", precision)
            codecs[key] = BundleCodec(bundle, config)
    return codecs


def transmit_image(codec, image, point, seed: int) -> tuple[float, float, float]:
    symbols, encode_ms = measure_call(codec.encode, image, point.snr_db, point.cbr)
    noisy = awgn(symbols, point.snr_db, np.random.default_rng(seed))
    decoded, decode_ms = measure_call(codec.decode, noisy)
    return compute_psnr(image, decoded), encode_ms, decode_ms


def measure_codecs(codecs: dict, images: list, points: dict) -> tuple[dict, list[str]]:
    """Return (PSNR, encode ms, decode ms) per codec and image, and notes on failed baselines."""
    measurements, failures = {key: [] for key in codecs}, []
    for seed, image in [(0, images[0]), *enumerate(images)]:
        for key in list(measurements):
            point = points[key.model][seed % len(points[key.model])]
            try:
                measurements[key].append(transmit_image(codecs[key], image, point, seed))
            except RuntimeError as error:
                if key.precision or key.method == PLAIN:
                    raise
                failures.append(f"{key.model} with {key.method} does not run: {error}")
                del measurements[key]
    # The first pass compiled the graphs.
    return {key: results[1:] for key, results in measurements.items()}, failures


def compare_all_exports(arguments: argparse.Namespace, images: list) -> Table:
    shape = images[0].shape
    manifests = {bundle.manifest.model: bundle.manifest for bundle in arguments.bundles}
    codecs = {}
    for bundle in arguments.bundles:
        model_codecs = open_baseline_codecs(
            bundle.manifest, shape[:2], arguments.calib, arguments.work
        )
        model_codecs |= open_bundle_codecs(bundle)
        codecs |= sorted(
            model_codecs.items(), key=lambda item: list(LOADERS).index(item[0].backend)
        )
    points = {name: make_operating_points(manifest) for name, manifest in manifests.items()}
    measurements, failures = measure_codecs(codecs, images, points)
    peaks = {
        precision: measure_peak_macs(precision)
        for precision in ("fp32", "bf16", "int8")
        if any(precision in k for k in codecs)
    }

    rows, total_ms = [], {}
    for key, results in measurements.items():
        scores, *times = zip(*results, strict=True)
        encode_ms, decode_ms = map(statistics.median, times)
        total_ms[key] = ms = encode_ms + decode_ms
        row = {"model": key.model, "engine": key.backend, "route": key.method}
        row |= {"psnr": statistics.mean(scores), "encode_ms": encode_ms, "decode_ms": decode_ms}
        row["megabytes"] = codecs[key].bytes / 1e6
        if key.precision in peaks:
            macs = sum(
                manifests[key.model].costs[component].count_macs(*shape[:2])
                for component in Component
            )
            row["share_of_peak"] = 1000 * macs / ms / peaks[key.precision]
        rows.append(row)
    for row, (key, ms) in zip(rows, total_ms.items(), strict=True):
        baselines = {f"x_{e}": Key(rows[0]["model"], e, PLAIN) for e in ("onnxruntime", "openvino")}
        baselines["x_own_engine"] = Key(key.model, key.backend, PLAIN)
        row |= {
            name: total_ms[other] / ms for name, other in baselines.items() if other in total_ms
        }
    peak_text = ", ".join(f"{name} {peak / 1e9:.0f} GMAC/s" for name, peak in peaks.items())
    notes = [
        f"{len(images)} images of {shape[1]}x{shape[0]}, on {count_usable_cores()} cores of "
        f"{describe_cpu()}.",
        f"Plain ORT and plain OpenVINO are those of {rows[0]['model']}.",
        f"Measured peak: {peak_text}.",
        *failures,
    ]
    return Table(f"{len(images)} images of {shape[1]}x{shape[0]}", COLUMNS, rows, notes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--bundles", type=Bundle, nargs="+", required=True)
    parser.add_argument("--calib", type=Path)
    parser.add_argument("--images", type=int, default=12)
    parser.add_argument("--work", type=Path, default=Path("build/by-hand"))
    parser.add_argument("--json", type=Path)
    parser.add_argument("--headline", action="store_true")
    arguments = parser.parse_args()

    images = [read_image(path) for path in find_images(arguments.data)]
    ((shape, _),) = Counter(image.shape for image in images).most_common(1)
    matching_images = cycle(image for image in images if image.shape == shape)
    images = [next(matching_images) for _ in range(arguments.images)]
    if arguments.headline:
        from headline import measure_headline  # requires pillow-heif

        table = measure_headline(arguments.bundles, images, arguments.work)
    else:
        table = compare_all_exports(arguments, images)
    print_table(table)
    if arguments.json:
        write_result(arguments.json, table)


if __name__ == "__main__":
    main()
