"""Measures link version 2 through `simulated_radio.py`, and updates a result file.

    python bench/modem.py fec detection noise speed memory
    python bench/modem.py quality --bundle bundles/starjscc-edge --data KODAK
    python bench/modem.py amplifier --bundle bundles/starjscc-edge --data PHOTOS --images 4
    python bench/modem.py classifier --bundle bundles/cam-eurosat-edge --data EUROSAT/val

Times are CPU times of one thread.
"""

import argparse
import dataclasses
import functools
import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from fractions import Fraction
from pathlib import Path

import numpy as np
from result_files import RESULTS_DIRECTORY, write_result
from scipy.signal import welch
from simulated_radio import draw_impaired_radio

from edgejscc import Frame
from edgejscc.imaging.io import find_images, read_image
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.link import fec
from edgejscc.link.channels import awgn
from edgejscc.link.impairments import amplify, amplify_symbols
from edgejscc.link.modem.demodulator import ChannelTrackingError, Demodulator
from edgejscc.link.modem.description import FrameDescription
from edgejscc.link.modem.framing import build_frame, plan_frame
from edgejscc.link.modem.modulator import modulate, reduce_peaks, shape_symbols
from edgejscc.runtime.pair import open_pair
from edgejscc.tables import Column, Table

KODAK_SYMBOLS = 512 * 768 * 3 // 6
CHUNK_SAMPLES = 1 << 17
AMPLIFIER_COLUMNS = (
    Column("peak_limit_db", "Peak limit (dB)"),
    Column("papr_db", "PAPR (dB)", ".1f"),
    Column("rapp_back_off_db", "Amplifier back-off (dB)"),
    Column("psnr_db", "PSNR (dB)", ".2f"),
    Column("out_of_band_db", "Out-of-band power (dB)", ".0f"),
)
CLASSIFIER_COLUMNS = (
    Column("snr_db", "SNR (dB)"),
    Column("images", "Images", ","),
    Column("ideal_accuracy", "Ideal accuracy", ".1%"),
    Column("accuracy", "With the link", ".1%"),
    Column("lost_frames", "Lost frames"),
    Column("payload_symbols", "Payload symbols", ","),
    Column("frame_symbols", "Transmitted symbols", ","),
)


def describe_frame(symbol_count):
    """A Kodak image's header fields: only the lengths affect the link."""
    return FrameDescription(
        "0123456789abcdef", (512, 768, 3), (512, 768, 0), Fraction(1, 6), 10, (symbol_count,)
    )


def generate_noise(count, rng):
    return awgn(np.zeros(count, np.complex64), 0, rng)


def build_symbols(payload, min_snr_db=-5, frame_number=1):
    layout = plan_frame(describe_frame(payload.size), min_snr_db, frame_number)
    return np.concatenate(list(build_frame(layout, [payload])))


def build_waveform(payload, min_snr_db=-5, frame_number=1):
    return np.concatenate(list(modulate([build_symbols(payload, min_snr_db, frame_number)], 4)))


def receive_tile(samples, samples_per_symbol, profiles=()):
    """Return the first frame's only tile, or None."""
    for frame in Demodulator([samples], samples_per_symbol, profiles):
        try:
            return next(frame.tiles)
        except ChannelTrackingError:
            break
    return None


def measure_fec(options, rng):
    rows = []
    for bit_count, snr_db, trials in (40, -5, 5000), (450, -5, 8000), (450, 10, 200):
        symbol_count = fec.get_symbol_count(bit_count, -5)
        failures, seconds = 0, np.zeros(2)
        for _ in range(trials):
            bits = rng.integers(0, 2, bit_count)
            start = time.process_time()
            symbols = fec.encode_bits(bits, symbol_count)
            seconds[0] += time.process_time() - start
            received = awgn(symbols, snr_db, rng)
            start = time.process_time()
            decoded = fec.decode_bits(received, bit_count)
            seconds[1] += time.process_time() - start
            failures += not np.array_equal(decoded, bits)
        encode_ms, decode_ms = seconds / trials * 1e3
        rows.append(
            {"bits": bit_count, "symbols": symbol_count, "snr_db": snr_db, "trials": trials}
            | {"failures": failures, "encode_ms": encode_ms, "decode_ms": decode_ms}
        )
    return rows


def measure_detection(options, rng):
    """A frame counts as decoded if its actual SNR is within 2 dB of the channel's."""
    rows = []
    for symbol_count, trials in (KODAK_SYMBOLS, 100), (4096, 500):
        payload = generate_noise(symbol_count, rng)
        waveform, snrs_db = build_waveform(payload), []
        for _ in range(trials):
            tile = receive_tile(draw_impaired_radio(-5, rng).record(waveform, rng), 4)
            if tile is not None:
                gain = np.vdot(payload, tile.symbols).real / np.vdot(payload, payload).real
                snrs_db.append(-10 * np.log10(np.mean(np.abs(tile.symbols / gain - payload) ** 2)))
        rows.append(
            {"payload_symbols": symbol_count, "trials": trials, "found": len(snrs_db)}
            | {"decoded": int(np.sum(np.array(snrs_db) > -7)), "mean_snr_db": np.mean(snrs_db)}
        )
    return rows


def measure_noise(options, rng):
    profiles = [describe_frame(192)]
    chunks = (generate_noise(10**5, rng) for _ in range(1000))
    result = {"frames_in_1e8_samples": sum(1 for _ in Demodulator(chunks, 4, profiles))}
    for min_snr_db in 0, -20:
        layout = plan_frame(profiles[0], min_snr_db, None)
        length = layout.symbol_count
        result[f"frames_in_1000_recordings_of_{length}_symbols"] = sum(
            1
            for _ in range(1000)
            for _ in Demodulator([generate_noise(length, rng)], None, profiles, layout)
        )
    return result


def generate_capture(rng, seconds):
    """Return chunks that repeat one impaired recording of a frame, for `seconds` at 100 ksym/s."""
    waveform = build_waveform(generate_noise(KODAK_SYMBOLS, rng))
    recording = draw_impaired_radio(10, rng, delay=0.4).record(waveform, rng)
    chunks = np.split(recording, range(CHUNK_SAMPLES, recording.size, CHUNK_SAMPLES))
    return chunks * round(seconds * 400e3 / recording.size)


def measure_speed(options, rng):
    result = {}
    noise = [generate_noise(CHUNK_SAMPLES, rng) for _ in range(60)]
    for name, chunks in ("frames", generate_capture(rng, 20)), ("noise", noise):
        start = time.process_time()
        for frame in Demodulator(chunks, 4):
            list(frame.tiles)
        seconds = time.process_time() - start
        result[f"{name}_msym_per_s"] = sum(chunk.size for chunk in chunks) / 4e6 / seconds
    return result


def measure_memory(options, rng):
    """Resident memory after each frame of a ten-minute capture. Linux only."""
    megabytes = []
    for frame in Demodulator(generate_capture(rng, 600), 4):
        list(frame.tiles)
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        megabytes.append(pages * resource.getpagesize() / 1e6)
    by_minute = [part.max() for part in np.array_split(np.array(megabytes), 10)]
    return {"frames": len(megabytes), "max_resident_mb_by_minute": by_minute}


def encode_images(options):
    """Yield each image's payload at CBR 1/6 and 10 dB, and a function that scores a tile."""
    encoder, decoder = open_pair(options.bundle, threads=1)
    for path in find_images(options.data)[: options.images]:
        image = read_image(path)[:768, :768]
        frame = encoder.encode(image, 10, "1/6")

        def score_tile(symbols, snr_db, image=image, header=frame.header):
            return compute_psnr(image, decoder.decode(Frame(header, symbols), snr_db))

        yield frame.symbols, score_tile


def measure_quality(options, rng):
    rows = []
    for payload, score_tile in encode_images(options):
        tile = receive_tile(draw_impaired_radio(10, rng).record(build_waveform(payload), rng), 4)
        overhead = build_symbols(payload).size / payload.size - 1
        ideal = score_tile(awgn(payload, 10, rng), 10)
        rows.append((ideal, score_tile(*tile), tile.snr_db, overhead))
    names = ("ideal_psnr_db", "modem_psnr_db", "estimated_snr_db", "overhead")
    worst_loss_db = max(row[0] - row[1] for row in rows)
    means = dict(zip(names, np.mean(rows, axis=0), strict=True))
    return {"images": len(rows), **means, "worst_loss_db": worst_loss_db}


def measure_amplifier(options, rng):
    """PSNR with the noise 14 dB under the saturated power, where shaped QPSK has about 10 dB."""
    peak_snr_db, scores, paprs, references = 14, {}, {}, []
    for payload, score_tile in encode_images(options):
        references.append(score_tile(awgn(payload, 10, rng), 10))
        for peak_limit_db in None, 4, 5, 6:
            symbols = build_symbols(payload)
            if peak_limit_db is not None:
                symbols = np.concatenate(list(reduce_peaks([symbols], peak_limit_db)))
            powers = np.abs(shape_symbols(symbols)) ** 2
            papr_db = 10 * np.log10(powers.max() / powers.mean())
            paprs.setdefault(peak_limit_db, []).append(papr_db)
            # A linear amplifier's peak is the waveform's. Rapp's model also distorts.
            for back_off_db in None, 0, 2, 4:
                sent, snr_db = symbols, peak_snr_db - 10 * np.log10(powers.max())
                waveform = shape_symbols(symbols[:32768])
                if back_off_db is not None:
                    sent = np.concatenate(list(amplify_symbols([symbols], back_off_db)))
                    snr_db, waveform = peak_snr_db - back_off_db, amplify(waveform, back_off_db)
                frequencies, density = welch(waveform, 4, return_onesided=False)
                leakage_db = 10 * np.log10(density[abs(frequencies) > 0.7].sum() / density.sum())
                score = score_tile(*receive_tile(awgn(sent, snr_db, rng), None))
                scores.setdefault((peak_limit_db, back_off_db), []).append((score, leakage_db))
    rows = [
        {"peak_limit_db": limit, "papr_db": np.mean(paprs[limit])}
        | {"rapp_back_off_db": back_off_db, "psnr_db": np.mean(values, axis=0)[0]}
        | {"out_of_band_db": np.mean(values, axis=0)[1]}
        for (limit, back_off_db), values in scores.items()
    ]
    return {"images": len(references), "psnr_db_at_10_db": np.mean(references), "rows": rows}


def run_command(*arguments, report_path):
    """Run an edgejscc command, and return its reports. A lost frame has none."""
    command = [sys.executable, "-m", "edgejscc", *arguments, "--json", report_path, "--force"]
    report_path.unlink(missing_ok=True)
    subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, check=False)
    return json.loads(report_path.read_text())


def measure_classifier(options, rng):
    """Accuracy through the commands, with an unknown phase. A lost frame counts as an error."""
    encoder, decoder = open_pair(options.bundle, threads=1)
    paths = find_images(options.data)
    paths = [paths[index] for index in rng.permutation(len(paths))[: options.images]]
    rows = []
    for snr_db in -10, -20:
        ideal_count = 0
        for path in paths:
            frame = encoder.encode(read_image(path), snr_db)
            noisy = dataclasses.replace(frame, symbols=awgn(frame.symbols, snr_db, rng))
            ideal_count += decoder.decode(noisy, snr_db).label == path.parent.name
        with tempfile.TemporaryDirectory() as name:
            root = Path(name)
            for path in paths:
                (root / "images" / path.parent.name).mkdir(parents=True, exist_ok=True)
                shutil.copy(path, root / "images" / path.parent.name)
            run = functools.partial(run_command, report_path=root / "report.json")
            model, snr = (options.bundle, "--threads", 1), ("--snr", snr_db)
            sent, *_ = run(
                "encode", *model, root / "images", *snr, "--min-snr", snr_db, "-o", root / "sent"
            )
            channel = "--channel", f"phase={rng.uniform(0, 360):.0f}", "--seed", 0
            run("channel", root / "sent", *snr, *channel, "-o", root / "received")
            reports = run("decode", *model, root / "received", "-o", root / "results")
            outputs = [Path(report["output"]) for report in reports]
            correct_count = sum(
                json.loads(output.read_text())["label"] == output.parent.name for output in outputs
            )
        rows.append(
            {"snr_db": snr_db, "images": len(paths), "lost_frames": len(paths) - len(reports)}
            | {"ideal_accuracy": ideal_count / len(paths), "accuracy": correct_count / len(paths)}
            | {"payload_symbols": sent["symbols"], "frame_symbols": sent["air_symbols"]}
        )
    return rows


def summarize_results(results):
    """Return the table of the measurements that have one result each."""
    quality, speed, memory = results["quality"], results["speed"], results["memory"]
    megabytes = memory["max_resident_mb_by_minute"]
    texts = {
        f"PSNR at 10 dB, {quality['images']} Kodak images": (
            f"{quality['modem_psnr_db']:.2f} dB, against {quality['ideal_psnr_db']:.2f} dB over "
            f"ideal AWGN; {quality['overhead']:.2%} more symbols"
        ),
        **{
            f"Frames of {row['payload_symbols']:,} symbols decoded at -5 dB": (
                f"{row['decoded']} of {row['trials']}"
            )
            for row in results["detection"]
        },
        **{
            "Frames found in noise: " + name.removeprefix("frames_in_").replace("_", " "): str(
                count
            )
            for name, count in results["noise"].items()
        },
        "Demodulation on one core": (
            f"{speed['frames_msym_per_s']:.1f} Msym/s of frames, "
            f"{speed['noise_msym_per_s']:.1f} Msym/s of noise"
        ),
        "Resident memory over ten minutes": (
            f"{megabytes[0]:.0f} MB in the first minute, {megabytes[-1]:.0f} MB in the last"
        ),
    }
    rows = [{"measurement": name, "result": text} for name, text in texts.items()]
    columns = Column("measurement", "Measurement"), Column("result", "Result")
    return Table("Link version 2", columns, rows, [])


def write_tables(path, results):
    """Write `path` with the summary and all results, and the other tables beside it."""
    write_result(path, summarize_results(results), measurements=results)
    amplifier = results["amplifier"]
    note = f"Over AWGN at 10 dB, these images reach {amplifier['psnr_db_at_10_db']:.2f} dB."
    table = Table("Peak reduction", AMPLIFIER_COLUMNS, amplifier["rows"], [note])
    write_result(path.with_stem(f"{path.stem}-amplifier"), table)
    table = Table("Classification", CLASSIFIER_COLUMNS, results["classifier"], [])
    write_result(path.with_stem(f"{path.stem}-classifier"), table)


MEASUREMENTS = {
    "fec": measure_fec,
    "detection": measure_detection,
    "noise": measure_noise,
    "speed": measure_speed,
    "memory": measure_memory,
    "quality": measure_quality,
    "amplifier": measure_amplifier,
    "classifier": measure_classifier,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measurements", nargs="+", choices=MEASUREMENTS)
    parser.add_argument("--bundle")
    parser.add_argument("--data")
    parser.add_argument("--images", type=int)
    parser.add_argument("--output", type=Path, default=RESULTS_DIRECTORY / "modem.json")
    options = parser.parse_args()
    for name in options.measurements:
        result = MEASUREMENTS[name](options, np.random.default_rng(0))
        text = json.dumps(result, default=float)
        result = json.loads(text, parse_float=lambda value: round(float(value), 4))
        print(name, result, flush=True)
        previous = options.output if options.output.exists() else parser.get_default("output")
        results = json.loads(previous.read_text())["measurements"]
        write_tables(options.output, results | {name: result})


if __name__ == "__main__":
    main()
