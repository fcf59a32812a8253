"""Compare an exported detector with PyTorch: AP50 under the same noise, and decoder latency.

    python bench/detector.py BUNDLE [--data LABELED_IMAGES] [--checkpoint FILE]

Everything runs on one thread. Times are medians on one image, and means in the pass over --data,
where they include a backend's preparation for each new image size.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from edgejscc import Decoder, Encoder, models
from edgejscc.bundle import Bundle
from edgejscc.enums import Component, Device
from edgejscc.evaluation.evaluator import Stopwatch, subsample_evenly
from edgejscc.export.validation import run_torch_component
from edgejscc.imaging.pixels import to_planar
from edgejscc.link.channels import awgn
from edgejscc.link.frame import Frame
from edgejscc.runtime.component import make_cbr_input
from edgejscc.runtime.execution import ExecutionOptions, select_executions
from edgejscc.runtime.sources import read_source
from edgejscc.tasks.base import Arrays
from edgejscc.tasks.detection.boxes import Boxes
from edgejscc.tasks.detection.metric import DetectionMatcher
from edgejscc.tasks.detection.model import Detector
from edgejscc.tasks.detection.synthetic import make_speckled_scene
from edgejscc.tasks.registry import create_task

SNRS_DB = (10, -10)
EAGER = "PyTorch"


def open_pairs(bundle: Bundle) -> Iterator[tuple[str, tuple[Encoder, Decoder]]]:
    for execution in select_executions(
        bundle.manifest, Component.DECODER, ExecutionOptions(device=Device.CPU)
    ):
        options = execution.backend, execution.precision, 1, execution.device
        yield (
            f"{execution.backend} {execution.precision}",
            (Encoder(bundle, *options), Decoder(bundle, *options)),
        )


def encode_with_pytorch(model: Detector, image: np.ndarray, symbols: int) -> Arrays:
    padding = [(0, -size % model.config.stride) for size in image.shape[:2]]
    padded = np.pad(image, [*padding, (0, 0)], "edge")
    conditioning = {"snr_db": np.float32([0]), "cbr": make_cbr_input(symbols, padded.size)}
    return conditioning | run_torch_component(
        model, "encoder", {"image": to_planar(padded), **conditioning}
    )


def decode_with_pytorch(model: Detector, received: Arrays, size: tuple[int, ...]) -> Boxes:
    outputs = run_torch_component(model, "decoder", received)
    boxes = Boxes.from_outputs(outputs["boxes"][0], outputs["scores"][0])
    return boxes.filter_and_suppress(*size, model.config.oriented)


def compare_accuracy(model: Detector, bundle: Bundle, data: Path, limit: int | None) -> None:
    """Each configuration runs both components. Only an image's first decode time is reported."""
    pairs = dict(open_pairs(bundle))
    metrics = defaultdict(partial(DetectionMatcher, len(model.config.classes)))
    stopwatches = defaultdict(Stopwatch)
    items, _ = create_task(bundle.manifest).list_dataset(data)
    for seed, (path, objects) in enumerate(subsample_evenly(items, limit)):
        image = read_source(path, bundle.manifest).pixels
        size = image.shape[:2]
        ground_truth = objects.clip_to_image(*size, model.config.oriented)
        frames = {name: encoder.encode(image) for name, (encoder, _) in pairs.items()}
        zeros = 0 * next(iter(frames.values())).symbols
        decoder_inputs = encode_with_pytorch(model, image, len(zeros))
        for snr_db in SNRS_DB:
            noise, code = (
                awgn(zeros, snr_db, np.random.default_rng(seed)),
                decoder_inputs["code"].copy(),
            )
            code.reshape(-1)[: 2 * len(noise)] += noise.view(np.float32)
            with stopwatches[EAGER, snr_db].measure():
                boxes = decode_with_pytorch(model, decoder_inputs | {"code": code}, size)
            metrics[EAGER, snr_db].add(boxes, ground_truth)
            for name, frame in frames.items():
                with stopwatches[name, snr_db].measure():
                    result = pairs[name][1].decode(Frame(frame.header, frame.symbols + noise))
                metrics[name, snr_db].add(result.candidates, ground_truth)
    for name in EAGER, *pairs:
        scores = (
            f"{metrics[name, snr].compute_mean_precision():.2f} at {snr} dB" for snr in SNRS_DB
        )
        mean_ms = stopwatches[name, SNRS_DB[0]].mean_ms
        print(f"{name}: AP50 {', '.join(scores)}; {mean_ms:.1f} ms with NMS")


def measure_median_ms(run: Callable[[], object], run_count: int) -> float:
    seconds = []
    for _ in range(3 + run_count):
        start_time = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start_time)
    return 1000 * statistics.median(seconds[3:])


def decode_without_nms(decoder: Decoder, frame: Frame) -> object:
    return next(decoder.run_tiles(frame.header, [frame.symbols]))


def compare_speed(model: Detector, bundle: Bundle, size: list[int], run_count: int) -> None:
    image = make_speckled_scene(*size, seed=0)[0].repeat(model.config.bands, axis=2)
    frame = Encoder(bundle, precision="fp32", threads=1).encode(image)
    decoder_inputs = encode_with_pytorch(model, image, frame.symbols.size)
    calls = {
        EAGER: (
            partial(run_torch_component, model, "decoder", decoder_inputs),
            partial(decode_with_pytorch, model, decoder_inputs, image.shape[:2]),
        )
    }
    for name, (_, decoder) in open_pairs(bundle):
        calls[name] = partial(decode_without_nms, decoder, frame), partial(decoder.decode, frame)
    times = {
        name: [measure_median_ms(call, run_count) for call in values]
        for name, values in calls.items()
    }
    print(f"Decoder at {size[1]}x{size[0]}, without and with NMS")
    for name, values in times.items():
        ratios = zip(values, times[EAGER], strict=True)
        print(f"  {name}:", ", ".join(f"{ms:.2f} ms ({eager / ms:.2f}x)" for ms, eager in ratios))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Bundle)
    parser.add_argument("--data", type=Path, help="images of one tile each, to compare AP on")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--size", type=int, nargs=2, default=[336, 504], metavar=("H", "W"))
    parser.add_argument("--runs", type=int, default=30)
    options = parser.parse_args(arguments)
    model = models.load(options.bundle.manifest.model, options.checkpoint)
    compare_speed(model, options.bundle, options.size, options.runs)
    if options.data:
        compare_accuracy(model, options.bundle, options.data, options.limit)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
