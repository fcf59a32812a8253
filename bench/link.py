"""Measure the PSNR loss from pilots, 8-bit samples, packet loss, fading and tile borders.

    python bench/link.py bundles/starjscc-edge KODAK_DIRECTORY [--images 24] [-o link.json]

Each loss is relative to AWGN with a known SNR and no link layer, at CBR 1/6 and 10 dB.
"""

import argparse
import dataclasses
import io
from collections import defaultdict
from pathlib import Path

import numpy as np
from result_files import write_result

from edgejscc import Frame
from edgejscc.imaging.io import find_images, read_image
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.imaging.tiling import SCENE_OVERLAP, Tiling
from edgejscc.link.channels import awgn, parse_channel
from edgejscc.link.iq import Quantizer, SampleFormat
from edgejscc.link.modem.demodulator import Demodulator
from edgejscc.link.modem.framing import build_frame
from edgejscc.link.simulate import simulate_reception
from edgejscc.link.transceiver import plan_layout, to_received_frame
from edgejscc.rate import ceil_divide
from edgejscc.runtime.pair import open_pair
from edgejscc.tables import Column, Table

SNR_DB, CBR = 10, "1/6"
# (channel spec, whether it uses the link layer). The first is the baseline.
CASES = [
    ("awgn", False),
    ("gain=-23,phase=117", True),
    ("gain=-23,phase=117,offset=0.002", True),
    ("loss=5%", True),
    ("loss=5%", False),
    ("loss=20%", True),
    ("loss=20%", False),
    ("cut=50%", True),
    ("rician=10", True),
    ("rayleigh", True),
    ("rayleigh", False),
    ("rayleigh,block=256", True),
]
MIN_SNR_DB = -5
CI8_CASE = "phase=117, as ci8 at both ends"
COLUMNS = (
    Column("channel", "Channel"),
    Column("psnr_db", "PSNR (dB)", ".2f"),
    Column("loss_db", "Loss (dB)", ".2f"),
    Column("stripe_loss_db", "Worst 8 rows (dB)", ".2f"),
)


def simulate_and_decode(decoder, frame, spec, link, seed):
    received, _ = simulate_reception(frame, parse_channel(spec), SNR_DB, seed, link)
    return decoder.decode_received(received).value


def simulate_ci8_and_decode(decoder, frame, seed):
    """Quantize before the channel, and again after a gain control that restores the back-off."""

    def quantize(symbols):
        sample_format = SampleFormat.from_name("ci8")
        return sample_format.read(io.BytesIO(Quantizer(sample_format)(symbols).data), symbols.size)

    layout = plan_layout(frame.header, MIN_SNR_DB, 1)
    samples = np.concatenate(list(build_frame(layout, [frame.symbols])))
    rotated = quantize(samples) * np.complex64(np.exp(1j * np.radians(117)))
    noisy = awgn(rotated, SNR_DB, np.random.default_rng(seed))
    demodulated = next(iter(Demodulator([quantize(noisy / noisy.std())])))
    received = to_received_frame(demodulated, frame.header)
    return decoder.decode_received(received).value


def compute_max_stripe_loss(image, decoded, baseline):
    """Return the largest PSNR loss against `baseline` in any stripe of 8 rows, in dB."""
    stripes = [slice(top, top + 8) for top in range(0, len(image), 8)]
    return max(
        compute_psnr(image[rows], baseline[rows]) - compute_psnr(image[rows], decoded[rows])
        for rows in stripes
    )


def measure_seam_energies(encoder, decoder, image, seed):
    """Split `image` into 2 x 2 tiles, and sum `compute_border_energies` over both borders."""
    height, width, _ = image.shape
    stride = encoder.manifest.stride
    tile_size = (ceil_divide(size + SCENE_OVERLAP, 2 * stride) * stride for size in (height, width))
    header = encoder.make_header(image.shape, SNR_DB, CBR)
    header = dataclasses.replace(header, tiling=Tiling(*tile_size, SCENE_OVERLAP))
    frame = Frame(header, np.concatenate(list(encoder.encode_tiles(image, header))))
    error = simulate_and_decode(decoder, frame, "awgn", False, seed).astype(float) - image
    vertical = compute_border_energies(error, width // 2)
    return vertical + compute_border_energies(error.swapaxes(0, 1), height // 2)


def compute_border_energies(error, border):
    """Return 2 x 2 mean squares: (at column `border`, 24 pixels away) by (error, its gradient)."""
    pairs = [error[:, column - 1 : column + 1] for column in (border, border - 24, border + 24)]
    energies = [(np.mean(pair**2), np.mean(np.diff(pair, axis=1) ** 2)) for pair in pairs]
    return np.array([energies[0], np.mean(energies[1:], axis=0)])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle")
    parser.add_argument("data")
    parser.add_argument("--images", type=int, default=24)
    parser.add_argument("--threads", type=int)
    parser.add_argument("-o", "--output", type=Path, help="the result file for the docs")
    options = parser.parse_args()
    encoder, decoder = open_pair(options.bundle, threads=options.threads)
    paths = find_images(options.data)[: options.images]
    scores, seam_energies = defaultdict(list), 0
    for seed, path in enumerate(paths):
        image = read_image(path)
        frame, decoded_images = encoder.encode(image, SNR_DB, CBR), {}
        for spec, link in CASES:
            name = spec if link else f"{spec}, no link"
            decoded_images[name] = simulate_and_decode(decoder, frame, spec, link, seed)
        decoded_images[CI8_CASE] = simulate_ci8_and_decode(decoder, frame, seed)
        baseline = next(iter(decoded_images.values()))
        for name, decoded in decoded_images.items():
            stripe_loss_db = compute_max_stripe_loss(image, decoded, baseline)
            scores[name].append((compute_psnr(image, decoded), stripe_loss_db))
        seam_energies += measure_seam_energies(encoder, decoder, image, seed)

    overhead = plan_layout(frame.header, MIN_SNR_DB, 1).symbol_count / frame.header.symbol_count - 1
    error_db, gradient_db = 10 * np.log10(seam_energies[0] / seam_energies[1])
    notes = [
        f"{decoder.manifest.label} on {len(paths)} images, with {decoder.route}. "
        f"Synchronization, pilots and padding add {overhead:.2%} to the symbols.",
        f"At tile borders, relative to 24 pixels away, the error changes by {error_db:+.2f} dB "
        f"and its gradient by {gradient_db:+.2f} dB.",
    ]
    means = {name: np.mean(values, axis=0).tolist() for name, values in scores.items()}
    baseline_db, _ = next(iter(means.values()))
    print(notes[0])
    print(f"{'channel':42} PSNR   loss  worst 8 rows")
    rows = []
    for name, (psnr_db, stripe_loss_db) in means.items():
        values = name, psnr_db, baseline_db - psnr_db, stripe_loss_db
        print("{:42} {:5.2f} {:5.2f} {:5.2f}".format(*values))
        rows.append({column.key: value for column, value in zip(COLUMNS, values, strict=True)})
    print(notes[1])
    if options.output:
        write_result(options.output, Table("PSNR loss by channel", COLUMNS, rows, notes))


if __name__ == "__main__":
    main()
