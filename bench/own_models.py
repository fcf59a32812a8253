"""Kaira's codecs through their adapters, against a plain export in ONNX Runtime.

    export/adapters/install_kaira.sh build/kaira
    export PYTHONPATH=build/kaira
    python bench/own_models.py train deepjscc PHOTOS WORK [--seconds 80]
    python bench/own_models.py export deepjscc WORK [--calib PHOTOS] [--size 256x384]
    python bench/own_models.py time deepjscc WORK [--threads 2]

Kaira ships no weights, and the accuracy gate says little about random ones, so `train` fits them
briefly. With --calib, `export` adds INT8. The plain export is the two bare networks at a fixed
size. The bundle's time also covers the power constraint and the conversion of pixels both ways.
"""

import argparse
import json
import runpy
import time
from pathlib import Path

import numpy as np

from edgejscc.cli.options import parse_size
from edgejscc.imaging.io import find_images, read_image
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.imaging.patterns import load_sample_photo

ADAPTERS = Path(__file__).parents[1] / "export" / "adapters"
BATCH, MAX_PHOTOS = 8, 64


def train(options: argparse.Namespace) -> None:
    import torch

    from edgejscc.models.adapters import load_adapter

    codec = load_adapter(str(options.adapter), random_weights=True).train()
    rng, crop = np.random.default_rng(0), options.crop
    files = find_images(options.photos)
    photos = [read_image(files[i])[::2, ::2] for i in rng.permutation(len(files))[:MAX_PHOTOS]]
    optimizer = torch.optim.Adam(codec.parameters(), fused=True)
    started, step_count = time.process_time(), 0

    def get_progress() -> float:
        elapsed = time.process_time() - started
        return step_count / options.steps if options.steps else elapsed / options.seconds

    while (progress := get_progress()) < 1:
        crops = []
        for index in rng.integers(len(photos), size=BATCH):
            top, left = rng.integers(np.array(photos[index].shape[:2]) - crop + 1)
            crops.append(photos[index][top : top + crop, left : left + crop])
        image = torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2) / 255
        snr_db = torch.empty(BATCH).uniform_(*codec.config.snr_db_range)
        decoded = codec(image, snr_db, torch.ones(BATCH), torch.randn(codec.get_code_shape(image)))
        optimizer.param_groups[0]["lr"] = 1.5e-3 * min(20 * progress, 1, 2 * (1 - progress))
        optimizer.zero_grad()
        (decoded - image).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(codec.parameters(), 0.1)
        optimizer.step()
        step_count += 1
    options.work.mkdir(parents=True, exist_ok=True)
    components = {"encoder": codec.encoder, "decoder": codec.decoder}
    state = {name: component.foreign.module.state_dict() for name, component in components.items()}
    torch.save(state, options.weights)
    print(f"Wrote {options.weights} after {step_count} steps of {BATCH} {crop}x{crop} crops")


def export(options: argparse.Namespace) -> None:
    import torch

    from edgejscc import models
    from edgejscc.export.trace import silence_exporter
    from edgejscc.models.adapters import load_weights
    from edgejscc.workflows.export import ExportOptions, export

    settings = ExportOptions(precision="int8" if options.calib else "fp32", calib=options.calib)
    export(models.load(str(options.adapter), options.weights), options.bundle, settings)
    adapter = runpy.run_path(str(options.adapter))["build"]()
    load_weights(adapter.get_root_module().eval(), options.weights)
    tensor = torch.rand(1, 3, *options.size)
    for component in "encoder", "decoder":
        has_snr_input = "snr_db" in adapter.get_requested_arguments(component)
        inputs = (tensor, torch.full((1, 1), 10.0)) if has_snr_input else (tensor,)
        module = getattr(adapter, component)
        with silence_exporter(), torch.no_grad():
            torch.onnx.export(module, inputs, f"{options.bundle}.{component}.onnx", verbose=False)
            tensor = module(*inputs)


def measure_min_ms(runs: int, function, *arguments) -> float:
    times = []
    for _ in range(1 + runs):
        started = time.perf_counter()
        function(*arguments)
        times.append(time.perf_counter() - started)
    return round(1000 * min(times[1:]), 2)


def measure(options: argparse.Namespace) -> None:
    from edgejscc.runtime.backends.onnxruntime import import_backend_module
    from edgejscc.runtime.pair import open_pair

    ort, plain_times_ms = import_backend_module(), []
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = options.threads
    for component in "encoder", "decoder":
        session = ort.InferenceSession(f"{options.bundle}.{component}.onnx", settings)
        ports = session.get_inputs()
        inputs = {p.name: np.random.default_rng(0).random(p.shape, np.float32) for p in ports}
        plain_times_ms.append(measure_min_ms(options.runs, session.run, None, inputs))
        height, width = session.get_outputs()[0].shape[2:]
        del session  # its threads would keep spinning
    print(json.dumps({"route": "plain export, onnxruntime fp32", "ms": plain_times_ms}))
    image = np.pad(load_sample_photo("coffee"), [(0, height), (0, width), (0, 0)], "symmetric")
    image = image[:height, :width].copy()
    for execution in options.routes.split(","):
        backend, _, precision = execution.partition(":")
        encoder, decoder = open_pair(options.bundle, backend, precision or "auto", options.threads)
        frame, quality = encoder.encode(image), encoder.route.get_accuracy_record(encoder.manifest)
        times_ms = [measure_min_ms(options.runs, encoder.encode, image)]
        times_ms.append(measure_min_ms(options.runs, decoder.decode, frame))
        row = {
            "route": str(encoder.route),
            "ms": times_ms,
            "speedup": round(sum(plain_times_ms) / sum(times_ms), 2),
        }
        row["gate_loss_db"] = quality and quality.mean_drop
        row["noiseless_psnr"] = round(compute_psnr(image, decoder.decode(frame)), 2)
        print(json.dumps(row))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(required=True)
    for name, function in ("train", train), ("export", export), ("time", measure):
        step = subparsers.add_parser(name)
        step.set_defaults(function=function)
        step.add_argument("model", choices=["deepjscc", "adaptive"])
        if function is train:
            step.add_argument("photos", type=Path)
            step.add_argument("--steps", type=int, help="instead of --seconds")
            step.add_argument("--crop", type=int, default=32)
            step.add_argument("--seconds", type=float, default=80, help="CPU seconds")
        elif function is export:
            step.add_argument("--calib", type=Path)
            step.add_argument("--size", type=parse_size, default="256x384")
        else:
            step.add_argument("--threads", type=int, default=2)
            step.add_argument("--runs", type=int, default=7)
            step.add_argument("--routes", default="auto,onnxruntime:fp32")
        step.add_argument("work", type=Path)
    options = parser.parse_args(arguments)
    options.adapter = ADAPTERS / f"kaira_{options.model}.py"
    options.bundle = options.work / options.model
    options.weights = options.bundle.with_suffix(".pt")
    options.function(options)


if __name__ == "__main__":
    main()
