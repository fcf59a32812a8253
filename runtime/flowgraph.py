#!/usr/bin/python3
"""A GNU Radio 3.10 link from the encoder to the decoder, with cf32 samples in and out.

    edgejscc encode onboard.pack IMAGES --symbol-rate 250e3 --sample-rate 1e6 -o - \\
        | /usr/bin/python3 runtime/flowgraph.py --input waveform --output waveform --clock 50 \\
        | edgejscc decode ground.pack - --symbol-rate 250e3 --sample-rate 1e6 -o received

A waveform, at 4 samples per symbol, passes GNU Radio's channel model. With `--input symbols`, GNU
Radio does the pulse shaping first. With `--output symbols`, it does the matched filtering and the
timing recovery afterwards. For real radios, replace `make_channel` with a sink and a source.
"""

import argparse
import cmath
import math
import os
import sys

from gnuradio import blocks, channels, digital, filter, gr

SAMPLES_PER_SYMBOL = 4
ROLL_OFF = 0.25
PULSE_SYMBOLS = 16
# Zeros after the last frame, which flush the filters.
TAIL_SYMBOLS = 3 * PULSE_SYMBOLS
# Near-Gaussian symbols make the timing error detector noisy, so its loop is narrow.
TIMING_LOOP_BANDWIDTH = 1e-3


def make_pulse_taps():
    """Return a unit-energy root raised cosine, so the noise power per sample is that per symbol."""
    length = PULSE_SYMBOLS * SAMPLES_PER_SYMBOL + 1
    taps = filter.firdes.root_raised_cosine(1, SAMPLES_PER_SYMBOL, 1, ROLL_OFF, length)
    norm = math.hypot(*taps)
    return [tap / norm for tap in taps]


def make_transmitter(signal, back_off_db):
    """Return the block that converts the input to a waveform with unit energy per symbol."""
    if signal == "symbols":
        return filter.interp_fir_filter_ccf(SAMPLES_PER_SYMBOL, make_pulse_taps())
    return blocks.multiply_const_cc(10 ** (back_off_db / 20) / math.sqrt(SAMPLES_PER_SYMBOL))


def make_channel(snr_db, gain, cycles_per_symbol, clock_ppm, seed):
    # The model's resampler and taps run 3 samples early. A delay puts the symbols back on the grid.
    return blocks.delay(gr.sizeof_gr_complex, 3), channels.channel_model(
        noise_voltage=abs(gain) * 10 ** (-snr_db / 20),
        frequency_offset=cycles_per_symbol / SAMPLES_PER_SYMBOL,
        epsilon=1 + clock_ppm * 1e-6,
        taps=[gain],
        noise_seed=seed,
    )


def make_receiver(gain, recover_timing):
    """Return the blocks that convert the waveform, of amplitude `gain`, to symbols."""
    if not recover_timing:
        return [filter.fir_filter_ccf(SAMPLES_PER_SYMBOL, make_pulse_taps())]
    # The detector's gain is proportional to the signal power, so the filter normalizes that.
    taps = [tap / abs(gain) for tap in make_pulse_taps()]
    synchronizer = digital.symbol_sync_cc(
        digital.TED_GARDNER,
        SAMPLES_PER_SYMBOL,
        TIMING_LOOP_BANDWIDTH,
        damping_factor=1.0,
        ted_gain=0.77 / SAMPLES_PER_SYMBOL,  # per sample of timing error, at this roll-off
        max_deviation=1e-3 * SAMPLES_PER_SYMBOL,
    )
    return [filter.fir_filter_ccf(1, taps), synchronizer]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--input", choices=["symbols", "waveform"], default="symbols")
    parser.add_argument("--output", choices=["symbols", "waveform"], default="symbols")
    parser.add_argument("--back-off", type=float, default=12, help="of a waveform input, in dB")
    parser.add_argument("--clock", type=float, default=0, help="sample clock offset, in ppm")
    parser.add_argument("--snr", type=float, default=10, help="per symbol, in dB")
    parser.add_argument("--gain", type=float, default=-17, help="in dB")
    parser.add_argument("--phase", type=float, default=115, help="in degrees")
    parser.add_argument("--offset", type=float, default=2e-4, help="in cycles per symbol")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    gain = cmath.rect(10 ** (options.gain / 20), math.radians(options.phase))
    recover_timing = options.input == "waveform" or options.clock != 0
    tail_length = TAIL_SYMBOLS * (SAMPLES_PER_SYMBOL if options.input == "waveform" else 1)

    # GNU Radio logs to standard output, which must contain only samples.
    output_descriptor = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    read_descriptor, write_descriptor = os.pipe()
    graph = gr.top_block("edgejscc link")
    graph.connect(
        blocks.file_descriptor_source(gr.sizeof_gr_complex, read_descriptor),
        make_transmitter(options.input, options.back_off),
        *make_channel(options.snr, gain, options.offset, options.clock, options.seed),
        *(make_receiver(gain, recover_timing) if options.output == "symbols" else []),
        blocks.file_descriptor_sink(gr.sizeof_gr_complex, output_descriptor),
    )
    graph.start()
    with os.fdopen(write_descriptor, "wb") as samples:
        while chunk := sys.stdin.buffer.read1():
            samples.write(chunk)
            samples.flush()
        samples.write(bytes(tail_length * gr.sizeof_gr_complex))
    graph.wait()


if __name__ == "__main__":
    main()
