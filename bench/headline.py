"""The README's figures, for `speed.py --headline`.

Each bundle runs at its defaults, beside a plain export of the same weights. The competitors of
one comparison are interleaved, and all times are wall-clock times.
"""

import dataclasses
import functools
import io
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import by_hand
import numpy as np
import pillow_heif
from PIL import Image

from edgejscc import models
from edgejscc.bundle import Bundle
from edgejscc.export.trace import get_input_names, make_example_inputs
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.imaging.pixels import from_planar, to_planar
from edgejscc.link.channels import awgn
from edgejscc.link.iq import DEFAULT_SAMPLE_FORMAT, Quantizer
from edgejscc.link.modem.demodulator import Demodulator
from edgejscc.link.modem.framing import build_frame
from edgejscc.link.transceiver import plan_layout, to_received_frame
from edgejscc.runtime.backends import BACKENDS, onnxruntime, openvino
from edgejscc.runtime.backends.base import count_usable_cores
from edgejscc.runtime.backends.cpu import describe_cpu
from edgejscc.runtime.pair import open_pair, open_reference_pair
from edgejscc.tables import Column, Table
from edgejscc.workflows.encode import encode_to_recording
from edgejscc.workflows.encode_job import EncodeSettings

SNR_DB = 10.0
# Lets a backend's idle threads stop spinning, so that they do not slow the next one.
PAUSE_SECONDS = 0.1
STREAM_REPEAT_COUNT = 2
HOST_REPEAT_COUNT = 21
X265_QP = 27
COLUMNS = (
    Column("model", "Model"),
    Column("measurement", "Measurement"),
    Column("ms", "edgejscc ms", ".1f"),
    Column("baseline", "Baseline"),
    Column("baseline_ms", "Baseline ms", ".1f"),
    Column("speedup", "Speedup", ".2f"),
    Column("loss_db", "Loss dB", ".2f"),
)


def measure_ms(
    jobs: dict[str, Callable],
    arguments: list,
    summarize=statistics.median,
    pause_seconds=PAUSE_SECONDS,
) -> dict:
    """Return each job's summarized time in ms over `arguments`."""
    durations = {name: [] for name in jobs}
    for argument in arguments:
        for name, job in jobs.items():
            time.sleep(pause_seconds)
            start_time = time.perf_counter()
            job(argument)
            durations[name].append(1000 * (time.perf_counter() - start_time))
    return {name: summarize(values) for name, values in durations.items()}


def load_single_threaded(backend: str, path: Path) -> Callable:
    if backend == "OpenVINO":
        config = {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
        graph = openvino.import_backend_module().Core().compile_model(path, "CPU", config)
        request = graph.create_infer_request()
        return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]
    module = onnxruntime.import_backend_module()
    options = module.SessionOptions()
    options.intra_op_num_threads = 1
    session = module.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


def open_plain_codec(model, paths: dict, load: Callable, image) -> Callable:
    """Return a warmed-up round trip of the plain graphs. It allocates no variable rate."""
    runs, feeds = {}, {}
    for component, path in paths.items():
        tensors = make_example_inputs(model, component, *image.shape[:2])
        names = get_input_names(component, model)
        feeds[component] = {name: x.numpy() for name, x in zip(names, tensors, strict=True)}
        runs[component] = load(path)

    def run_round_trip(image):
        code = runs["encoder"](feeds["encoder"] | {"image": to_planar(image)})
        return from_planar(runs["decoder"](feeds["decoder"] | {"code": code}))

    run_round_trip(image)
    return run_round_trip


def make_round_trip(pair, image) -> Callable:
    """Return a warmed-up round trip of an `Encoder` and a `Decoder`."""

    def run_round_trip(image):
        return pair[1].decode(pair[0].encode(image, SNR_DB))

    run_round_trip(image)
    return run_round_trip


def run_stream(codecs: list[Callable], images: list) -> None:
    """Divide `images` among `codecs`, each of which runs in its own thread."""

    def run_partition(index: int) -> None:
        for image in images[index :: len(codecs)]:
            codecs[index](image)

    with ThreadPoolExecutor(len(codecs)) as pool:
        list(pool.map(run_partition, range(len(codecs))))


def measure_psnr(pair, images: list) -> float:
    scores = []
    for seed, image in enumerate(images):
        frame = pair[0].encode(image, SNR_DB)
        noisy = awgn(frame.symbols, SNR_DB, np.random.default_rng(seed))
        decoded = pair[1].decode(dataclasses.replace(frame, symbols=noisy))
        scores.append(compute_psnr(image, decoded))
    return statistics.mean(scores)


def compare_with_plain_export(bundle: Bundle, pair, images: list, cache_directory: Path) -> list:
    """Return rows for one image, and for a stream with all cores or one core for each image."""
    first, core_count = images[0], count_usable_cores()
    directory = cache_directory / f"{bundle.manifest.pair_id}-{first.shape[0]}x{first.shape[1]}"
    directory.mkdir(parents=True, exist_ok=True)
    model = models.load(bundle.manifest.model)
    paths = by_hand.export_plain_onnx(model, first.shape[:2], directory)
    loaders = {"OpenVINO": by_hand.load_in_openvino, "ONNX Runtime": by_hand.load_in_onnxruntime}
    codecs = {name: open_plain_codec(model, paths, load, first) for name, load in loaders.items()}
    codecs["edgejscc"] = make_round_trip(pair, first)
    latencies = measure_ms(codecs, images)
    backend = min(loaders, key=latencies.get)

    load = functools.partial(load_single_threaded, backend)
    workers = {name: [codecs[name]] for name in (backend, "edgejscc")}
    workers["plain per core"], workers["edgejscc per core"] = [], []
    for _ in range(core_count):
        workers["plain per core"].append(open_plain_codec(model, paths, load, first))
        single_threaded_pair = open_pair(bundle, threads=1, device="cpu")
        workers["edgejscc per core"].append(make_round_trip(single_threaded_pair, first))
    stream = [images[index % len(images)] for index in range(2 * core_count)]
    jobs = {name: functools.partial(run_stream, group) for name, group in workers.items()}
    totals = measure_ms(jobs, [stream] * STREAM_REPEAT_COUNT, min)
    periods = {name: total / len(stream) for name, total in totals.items()}
    plain_period = min(periods[backend], periods["plain per core"])

    loss_db = measure_psnr(open_reference_pair(bundle), images) - measure_psnr(pair, images)
    comparisons = {
        "One image": (latencies["edgejscc"], latencies[backend]),
        "Stream, one pair": (periods["edgejscc"], plain_period),
        "Stream, one pair per core": (periods["edgejscc per core"], plain_period),
    }
    return [
        {"measurement": name, "ms": ms, "baseline": f"plain export in {backend}"}
        | {"baseline_ms": baseline_ms, "speedup": baseline_ms / ms, "loss_db": loss_db}
        for name, (ms, baseline_ms) in comparisons.items()
    ]


def encode_with_x265(image) -> None:
    parameters = {"preset": "ultrafast", "x265:qp": X265_QP}
    size = image.shape[1], image.shape[0]
    pillow_heif.encode(
        "RGB", size, image.tobytes(), io.BytesIO(), chroma=444, enc_params=parameters
    )


def compare_with_x265(encoder, images: list) -> dict:
    encode_with_x265(images[0])
    jobs = {"edgejscc": encoder.encode, "x265": encode_with_x265}
    ms, x265_ms = measure_ms(jobs, images).values()
    row = {"measurement": "Encoder", "ms": ms, "baseline": "x265 ultrafast"}
    return row | {"baseline_ms": x265_ms, "speedup": x265_ms / ms}


def measure_host_work(pair, image, directory: Path) -> list[dict]:
    """Time the work around networks that return their first outputs again."""
    (encoder, decoder), quantize = pair, Quantizer(DEFAULT_SAMPLE_FORMAT)
    frame, settings = encoder.encode(image), EncodeSettings(DEFAULT_SAMPLE_FORMAT)
    layout = plan_layout(frame.header, encoder.manifest.snr_db_range[0], 1)
    samples = np.concatenate(list(build_frame(layout, frame.split_tiles())))
    samples = awgn(samples, SNR_DB, np.random.default_rng(0))
    Image.fromarray(image).save(path := directory / "image.tif")

    def encode_array(index: int) -> None:
        frame = encoder.encode(image)
        layout = plan_layout(frame.header, encoder.manifest.snr_db_range[0], index)
        for chunk in build_frame(layout, frame.split_tiles()):
            quantize(chunk)

    def decode_samples(_: int) -> None:
        for received in Demodulator([samples], first_layout=layout):
            decoder.decode_received(to_received_frame(received, frame.header))

    jobs = {
        "array to I/Q": encode_array,
        "TIFF to recording": lambda i: encode_to_recording(
            encoder, path, directory / str(i), settings
        ),
        "I/Q to array": decode_samples,
    }
    rows, outputs, session_class = [], {}, BACKENDS[encoder.route.backend]
    run_network = session_class.run

    def run_once_per_session(session, inputs):
        if session not in outputs:
            outputs[session] = run_network(session, inputs)
        return outputs[session]

    with mock.patch.object(session_class, "run", run_once_per_session):
        for name, job in jobs.items():
            (ms,) = measure_ms({name: job}, range(HOST_REPEAT_COUNT), pause_seconds=0).values()
            rows.append({"measurement": f"Outside the network, {name}", "ms": ms})
    return rows


def measure_headline(bundles: list[Bundle], images: list, cache_directory: Path) -> Table:
    """Return the table for `images` of one size. `cache_directory` keeps the plain exports."""
    rows, notes = [], []
    for bundle in bundles:
        pair, model = open_pair(bundle, device="cpu"), bundle.manifest.model
        model_rows = compare_with_plain_export(bundle, pair, images, cache_directory)
        model_rows.append(compare_with_x265(pair[0], images))
        with tempfile.TemporaryDirectory() as directory:
            model_rows += measure_host_work(pair, images[0], Path(directory))
        empty_row = dict.fromkeys(column.key for column in COLUMNS)
        rows += [empty_row | row | {"model": model} for row in model_rows]
        notes.append(f"{model} encodes in {pair[0].route}, and decodes in {pair[1].route}.")
    height, width, _ = images[0].shape
    conditions = (
        f"{len(images)} images of {width}x{height} at {SNR_DB:g} dB and the default CBR, on "
        f"{count_usable_cores()} cores of {describe_cpu()}."
    )
    return Table("Time per image", COLUMNS, rows, [conditions, *notes])
