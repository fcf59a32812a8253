import dataclasses
import subprocess
import sys
import tracemalloc
from unittest import mock

import numpy as np
import pytest

from edgejscc.errors import InputError
from edgejscc.link.channels import awgn, draw_fading_gains
from edgejscc.link.modem import acquisition, frontend
from edgejscc.link.modem.demodulator import ChannelTrackingError, Demodulator
from edgejscc.link.modem.modulator import modulate
from edgejscc.link.modem.presence import compute_false_alarm_probability


def receive_frames(samples, samples_per_symbol=None, profiles=()):
    chunks = np.split(samples, range(30_011, samples.size, 30_011))
    demodulator = Demodulator(chunks, samples_per_symbol, profiles)
    return [(frame, list(frame.tiles)) for frame in demodulator]


@pytest.fixture
def record(draw_impaired_radio, rng):
    def record_symbols(symbols, snr_db=10, **overrides):
        waveform = np.concatenate(list(modulate([symbols], 4)))
        return draw_impaired_radio(snr_db, rng, **overrides).record(waveform, rng)

    return record_symbols


@pytest.mark.parametrize(
    ("snr_db", "receive_rate"), [(10, 400e3), (10, 200e3), (10, 1024e3 / 3), (-5, 400e3), (25, 1e6)]
)
def test_all_impairments_cost_under_half_a_decibel(make_sent_frame, record, snr_db, receive_rate):
    sent = make_sent_frame(40_000, frame_number=9)
    samples = record(sent.symbols, snr_db, receive_rate=receive_rate, clock_ppm=50)
    ((frame, (tile,)),) = receive_frames(samples, receive_rate / 100e3)
    statistics = frame.statistics
    assert frame.layout == sent.layout
    assert sent.measure_snr_db(tile) > snr_db - 0.5
    assert statistics.snr_db == pytest.approx(snr_db, abs=0.8)
    assert statistics.is_spectrum_inverted
    assert statistics.clock_offset_ppm == pytest.approx(50, abs=25)
    assert abs(statistics.carrier_offset) == pytest.approx(0.1, abs=0.004)
    assert abs(statistics.doppler_rate) == pytest.approx(6e-8, rel=0.1)
    assert statistics.lost_fraction == 0


@pytest.mark.parametrize("min_snr_db", [0, -10, -15])
def test_each_level_decodes_at_its_minimum_snr(make_sent_frame, record, min_snr_db):
    sent = make_sent_frame(21_000, min_snr_db=min_snr_db)
    ((frame, (tile,)),) = receive_frames(record(sent.symbols, min_snr_db), 4)
    assert frame.layout == sent.layout
    assert sent.measure_snr_db(tile) > min_snr_db - 1


def test_unequal_tiles_and_metadata(make_sent_frame, record, rng):
    sent = make_sent_frame(3000, 0, 20_000, 777, metadata=rng.bytes(600))
    ((frame, tiles),) = receive_frames(record(sent.symbols), 4)
    assert frame.layout.description == sent.layout.description
    assert [tile.symbols.size for tile in tiles] == [3000, 0, 20_000, 777]
    assert min(sent.measure_snr_db(tiles[index], index) for index in (0, 2, 3)) > 9


@pytest.mark.parametrize("skipped_count", [1, 60_000])
def test_late_join_recovers_the_remainder(make_sent_frame, record, skipped_count):
    sent = make_sent_frame(50_000)
    samples = record(sent.symbols, delay=0)
    ((frame, (tile,)),) = receive_frames(samples[skipped_count:], 4)
    expected = max(0, skipped_count / 4 - 2060) / 51_200
    assert frame.statistics.lost_fraction == pytest.approx(expected, abs=0.02)
    assert tile.snr_db == pytest.approx(sent.measure_snr_db(tile), abs=0.5)


@pytest.mark.parametrize("slip", [1, 363, 8001, -777, -30_000])
def test_slip_loses_only_the_dropped_samples(make_sent_frame, record, slip):
    sent = make_sent_frame(70_000)
    samples = record(sent.symbols, delay=0, doppler_rate=0)
    inserted = np.zeros(max(0, -slip), np.complex64)
    samples = np.concatenate([samples[:110_000], inserted, samples[110_000 + max(0, slip) :]])
    ((frame, (tile,)),) = receive_frames(samples, 4)
    assert frame.statistics.lost_fraction < max(0, slip) / 280_000 + 0.01
    assert sent.measure_snr_db(tile) > 8


def test_truncated_and_missed_frames_are_counted(make_sent_frame, rng):
    first, second, third = (make_sent_frame(40_000, frame_number=number) for number in (1, 2, 5))
    symbols = np.concatenate([first.symbols[:25_000], second.symbols, third.symbols])
    demodulator = Demodulator([awgn(symbols, 10, rng)])
    frames = [(frame, list(frame.tiles)) for frame in demodulator]
    assert [frame.layout.frame_number for frame, _ in frames] == [1, 2, 5]
    lost_fractions = [frame.statistics.lost_fraction for frame, _ in frames]
    assert lost_fractions == pytest.approx([0.44, 0, 0], abs=0.02)
    assert (demodulator.frame_count, demodulator.missed_frame_count) == (3, 2)
    assert sum(1 for _ in Demodulator([awgn(symbols, 10, rng)])) == 3


@pytest.mark.parametrize("frame_number", [None, 1])
def test_identical_short_frames_back_to_back(make_sent_frame, record, frame_number):
    sent = make_sent_frame(192, min_snr_db=0, frame_number=frame_number)
    symbols, profiles = np.tile(sent.symbols, 70), [sent.layout.description]
    assert len(receive_frames(symbols, None, profiles)) == 70
    assert len(receive_frames(record(symbols), 4, profiles)) == 70


@pytest.mark.parametrize("snr_db", [-20, 40])
def test_headerless_frame_proves_its_profile(make_sent_frame, rng, snr_db):
    sent = make_sent_frame(784, min_snr_db=-20, frame_number=None)
    expected = sent.layout.description
    changes = {"pair_id": "f" * 16}, {"shape": (768, 512, 3)}, {"cbr": expected.cbr / 2}
    others = [dataclasses.replace(expected, **change) for change in changes]
    samples = awgn(sent.symbols * np.complex64(1j), snr_db, rng)
    ((frame, (tile,)),) = receive_frames(samples, None, [*others, expected])
    assert frame.layout.description == expected
    assert sent.measure_snr_db(tile) > snr_db - 2
    demodulator = Demodulator([samples], None, others)
    assert not list(demodulator)
    assert demodulator.undecoded_sync_count == 1


@pytest.mark.parametrize(("count", "erased_count"), [(2000, 512), (20_000, 4096)])
def test_first_layout_replaces_a_lost_preamble(make_sent_frame, rng, count, erased_count):
    sent, other = make_sent_frame(count), make_sent_frame(count, frame_number=2)
    samples = awgn(sent.symbols * np.exp(0.01j * np.arange(sent.symbols.size)), 10, rng)
    samples[:erased_count] = 0
    assert not list(Demodulator([samples]))
    assert not list(Demodulator([samples], first_layout=other.layout))
    ((tile,),) = (list(frame.tiles) for frame in Demodulator([samples], first_layout=sent.layout))
    assert sent.measure_snr_db(tile) > 6


def test_strong_adjacent_carrier_is_rejected(make_sent_frame, record):
    sent = make_sent_frame(20_000)
    samples = record(sent.symbols, receive_rate=1e6, use_8_bits=False)
    samples += 30 * np.exp(0.6j * np.pi * np.arange(samples.size))
    ((_, (tile,)),) = receive_frames(samples, 10)
    assert sent.measure_snr_db(tile) > 9.5


def test_erasures_bursts_and_fades_give_an_honest_snr(make_sent_frame, rng):
    sent = make_sent_frame(100_000)
    gains = np.repeat(draw_fading_gains(40, 1, rng), 4001)[: sent.symbols.size]
    samples = awgn(sent.symbols * gains, 15, rng)
    samples[10_000:13_000], samples[30_000:30_500] = 0, np.nan
    samples[50_000:50_300] = awgn(samples[50_000:50_300], -30, rng)
    ((frame, (tile,)),) = receive_frames(samples)
    assert 0.035 < frame.statistics.lost_fraction < 0.07
    assert tile.snr_db == pytest.approx(sent.measure_snr_db(tile), abs=1)
    assert tile.snr_db > 8


def test_fast_fading_is_an_error(make_sent_frame, rng):
    symbols = make_sent_frame(20_000).symbols
    gains = draw_fading_gains(symbols.size, 0, rng)
    assert not receive_frames(awgn(symbols * gains, 10, rng))
    gains[:2048] = 1
    with pytest.raises(ChannelTrackingError, match="too fast"):
        receive_frames(awgn(symbols * gains, 10, rng))


@pytest.mark.parametrize("samples_per_symbol", [None, 4])
def test_non_signals_give_no_frame(make_sent_frame, rng, samples_per_symbol):
    profiles = [make_sent_frame(192, frame_number=None).layout.description]
    noise = awgn(np.zeros(100_000, np.complex64), 0, rng)
    tone = np.exp(0.1j * np.arange(50_000))
    bit_patterns = np.frombuffer(rng.bytes(400_000), np.complex64)
    bursts = noise * (np.arange(noise.size) % 9000 < 500)
    for samples in noise, noise[:0], noise[:3], 0 * noise, tone, tone * 0 + 1, bit_patterns, bursts:
        assert not receive_frames(samples, samples_per_symbol, profiles)


@pytest.mark.parametrize("scale", [1e-9, 32767, 2**31])
def test_scale_has_no_effect(make_sent_frame, record, scale):
    sent = make_sent_frame(3000)
    ((_, (tile,)),) = receive_frames(record(sent.symbols) * np.float32(scale), 4)
    assert sent.measure_snr_db(tile) > 9.5


def test_memory_does_not_grow_with_the_stream(make_sent_frame, monkeypatch):
    monkeypatch.setattr(frontend, "HISTORY_SYMBOLS", 100_000)
    symbols, sizes = make_sent_frame(50_000).symbols, []
    tracemalloc.start()
    try:
        for frame in Demodulator(symbols for _ in range(12)):
            list(frame.tiles)
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert len(sizes) == 12
    assert sizes[-1] < sizes[4] + 2 * symbols.nbytes


def test_symbol_mode_needs_no_scipy():
    script = """
import sys
sys.modules["scipy"] = None
import numpy as np
from edgejscc.link.modem import demodulator, description, framing
profile = description.FrameDescription("0" * 16, (8, 8, 1), (8, 8, 0), 1, 0, (64,))
symbols = framing.build_frame(framing.plan_frame(profile, 0), [np.ones(64, "c8")])
assert [len(list(frame.tiles)) for frame in demodulator.Demodulator(symbols)] == [1]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("samples_per_symbol", [1.5, 5000, float("nan")])
def test_unsupported_sample_rate_is_rejected(samples_per_symbol):
    with pytest.raises(InputError, match="2 to 4096 times"):
        Demodulator([], samples_per_symbol)


@pytest.mark.parametrize("count", [4, 13, 200])
def test_false_alarm_bound_holds_for_noise(rng, count):
    noise = awgn(np.zeros(500 * count, np.complex64), 0, rng).reshape(500, count)
    probabilities = np.array([compute_false_alarm_probability(row) for row in noise])
    assert 0 < np.mean(probabilities < 0.1) < 0.12


def test_presence_test_accepts_offset_and_fading(rng):
    carrier = np.exp(2j * np.arange(3000)).astype(np.complex64)
    assert compute_false_alarm_probability(awgn(carrier, -15, rng)) < 1e-6
    faded = carrier * np.repeat(draw_fading_gains(100, 0, rng), 30)
    assert compute_false_alarm_probability(awgn(faded, -3, rng)) < 1e-6
    assert compute_false_alarm_probability(np.full(50, np.nan)) == 1


@pytest.mark.parametrize("shift", [0, 37])
def test_fades_of_four_slots_are_tracked(make_sent_frame, rng, shift):
    """A receiver with perfect channel state information reaches 6 dB."""
    sent = make_sent_frame(50_000)
    gains = np.repeat(draw_fading_gains(250, 0, rng), 256)[shift:][: sent.symbols.size]
    samples = awgn(sent.symbols * gains, 10, rng)
    frame = next(iter(Demodulator([samples], first_layout=sent.layout)))
    (tile,) = frame.tiles
    assert sent.measure_snr_db(tile) > 3.5
    assert tile.snr_db == pytest.approx(sent.measure_snr_db(tile), abs=1)


@pytest.mark.parametrize("carrier_offset", [0, 0.004, 0.012, 0.1])
def test_predicted_positions_give_the_same_frames_as_a_scan(
    make_sent_frame, rng, monkeypatch, carrier_offset
):
    frames = [make_sent_frame(40_000, frame_number=number) for number in (1, 2)]
    samples = awgn(np.concatenate([frame.symbols for frame in frames]), 10, rng)
    samples *= np.exp(2j * np.pi * carrier_offset * np.arange(samples.size))

    def receive_tiles():
        demodulator = Demodulator([samples], first_layout=frames[0].layout)
        return [(frame.start, next(frame.tiles).symbols) for frame in demodulator]

    with mock.patch.object(
        acquisition, "_compute_chirp_scores", wraps=acquisition._compute_chirp_scores
    ) as scan:
        actual = receive_tiles()
    if carrier_offset in (0, 0.1):
        assert scan.call_count == bool(carrier_offset)
    monkeypatch.setattr(acquisition.SyncSearcher, "probe", lambda *arguments: None)
    expected = receive_tiles()
    assert [start for start, _ in actual] == [0, frames[0].symbols.size]
    for (_, symbols), (_, expected_symbols) in zip(actual, expected, strict=True):
        np.testing.assert_allclose(symbols, expected_symbols, atol=0.02)
