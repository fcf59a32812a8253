import cmath
import dataclasses
import hashlib
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgejscc.errors import InputError
from edgejscc.imaging.tiling import Tiling
from edgejscc.link.channels import ChannelSimulator, awgn, parse_channel
from edgejscc.link.frame import Header, ReceivedFrame
from edgejscc.link.layer import Receiver, build_link_frame, count_transmitted_symbols
from edgejscc.link.simulate import Reception, simulate_reception, through_channel
from edgejscc.link.spreading import count_slots

KODAK_SYMBOLS = 196_608


def through_version_1(frame, spec, snr_db, seed):
    """Do as `through_channel` does, with link version 1, for a frame that loses no tile."""
    count, receiver = count_transmitted_symbols(frame.header), Receiver(frame.header)
    simulator = ChannelSimulator(parse_channel(spec), snr_db, count, seed)
    tiles = receiver.receive_tiles(map(simulator.apply, build_link_frame(frame.split_tiles())))
    received = dataclasses.replace(frame, symbols=np.concatenate([tile.symbols for tile in tiles]))
    statistics = receiver.get_statistics()
    return Reception(received, statistics.effective_snr_db, count, statistics)


def measure_snr_db(received, frame):
    return -10 * np.log10(np.mean(np.abs(received.symbols - frame.symbols) ** 2))


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(1, 13), st.integers(4, 48))
def test_symbol_count_stays_within_budget(height, width, bands, inverse_cbr):
    header = Header(
        "",
        (height, width, bands),
        Tiling.for_dynamic_shape(height, width, 8),
        Fraction(1, inverse_cbr),
        10,
    )
    assert 0 <= height * width * bands // inverse_cbr - header.symbol_count < header.tile_count


@pytest.mark.parametrize(
    "change",
    [
        {"shape": (10**6, 8, 3)},
        {"shape": (0, 8, 3)},
        {"shape": (65_536, 65_536, 3)},
        {"tiling": Tiling(4096, 8)},
        {"tiling": Tiling(8, 8, 8)},
        {"snr_db": math.nan},
        {"white_level": 256},
        {"bits": 32},
        {"cbr": Fraction(10**20)},
    ],
)
def test_header_rejects_invalid_fields(make_frame, change):
    with pytest.raises(InputError):
        dataclasses.replace(make_frame(64).header, **change)


def test_link_frame_matches_specification(make_frame):
    """Implemented from docs/link-format.md without NumPy. A change requires a new link version."""

    def hash_label(label, count):
        return hashlib.shake_128(f"edgejscc link 1 {label}".encode()).digest(count)

    frame, slots = make_frame(1800, tiles=2), 30
    symbols, size = frame.symbols[1800:].tolist(), 63 * slots
    step = next(s for s in range(int(size * (5**0.5 - 1) / 2), size) if math.gcd(s, size) == 1)
    padded = [symbol * math.sqrt(size / 1800) for symbol in symbols] + [0] * (size - 1800)
    scrambled = [
        padded[i * step % size] * 1j ** (b & 3) for i, b in enumerate(hash_label("scrambler", size))
    ]
    keys = hash_label("slots", 4 * slots)
    bins = sorted(range(slots), key=lambda k: int.from_bytes(keys[4 * k : 4 * k + 4], "little"))
    expected = []
    for byte, k in zip(hash_label("pilots 1", slots), bins, strict=True):
        expected.append(1j ** (byte & 3))
        for lane in range(63):
            terms = (
                scrambled[lane * slots + t] * cmath.exp(-2j * math.pi * k * t / slots)
                for t in range(slots)
            )
            expected.append(sum(terms) / math.sqrt(slots))
    assert np.allclose(list(build_link_frame(frame.symbols.reshape(2, -1)))[1], expected, atol=1e-5)


@given(st.integers(0, 3000), st.integers(1, 3))
def test_link_round_trip_preserves_symbols(make_frame, count, tiles):
    frame = make_frame(count, tiles)
    samples = np.concatenate(list(build_link_frame(frame.symbols.reshape(tiles, count))))
    assert samples.size == count_transmitted_symbols(frame.header)
    assert count == 0 or np.mean(np.abs(samples) ** 2) == pytest.approx(1, abs=1e-4)
    received = through_version_1(frame, "gain=-31,phase=200", 200, 0).frame
    assert np.allclose(received.symbols, frame.symbols, atol=1e-4)


@pytest.mark.parametrize("count", [1, 40, 64, 130, 3000])
def test_version_2_round_trip_preserves_symbols(make_frame, count):
    frame = make_frame(count, tiles=2)
    reception = through_channel(frame, "gain=-31,phase=200", 200, 0)
    assert reception.frame.header == frame.header and reception.snr_db > 40
    assert np.allclose(reception.frame.symbols, frame.symbols, atol=1e-3)


@given(st.integers(1, 4_000_000))
def test_slot_padding_is_bounded(count):
    assert 0 <= 63 * count_slots(count) - count < 63 + 0.04 * count


@pytest.mark.parametrize("snr_db", [0, 10, 20])
@pytest.mark.parametrize("offset", [0, 3e-7, -0.007])
def test_receiver_estimates_gain_offset_and_snr(make_frame, snr_db, offset):
    frame = make_frame(KODAK_SYMBOLS)
    reception = through_version_1(frame, f"gain=-23,phase=117,offset={offset}", snr_db, 0)
    assert reception.transmitted_symbol_count < 1.02 * KODAK_SYMBOLS
    assert reception.link.estimated_snr_db == pytest.approx(snr_db, abs=0.4)
    assert reception.link.gain_db == pytest.approx(-23, abs=0.3)
    assert reception.link.offset == pytest.approx(offset, abs=2e-7)
    assert measure_snr_db(reception.frame, frame) > snr_db - 0.3


@pytest.mark.parametrize(
    "spec", ["loss=5%", "loss=20%", "cut=50%", "rayleigh", "rician,offset=1e-3"]
)
@pytest.mark.parametrize("transmit", [through_version_1, through_channel])
def test_erasures_and_fading_become_white_noise_at_reported_snr(make_frame, transmit, spec):
    frame = make_frame(KODAK_SYMBOLS)
    reception = transmit(frame, spec, 10, 0)
    errors = np.mean(np.abs(reception.frame.symbols - frame.symbols).reshape(-1, 1024) ** 2, axis=1)
    assert errors.max() < 1.25 * errors.mean()
    assert measure_snr_db(reception.frame, frame) == pytest.approx(reception.snr_db, abs=0.4)
    if lost := reception.link.lost_share:
        plain_despreading = 10 * math.log10((1 - lost) / (lost + 0.1))
        assert measure_snr_db(reception.frame, frame) > plain_despreading + 0.5


@pytest.mark.parametrize("transmit", [through_version_1, through_channel])
def test_fading_estimate_is_within_1_db_of_known_gains(make_frame, transmit):
    frame = make_frame(KODAK_SYMBOLS)
    reception = transmit(frame, "rayleigh,block=5000", 10, 0)
    reliability = through_channel(frame, "rayleigh,block=5000", 10, 0, link=False).frame.reliability
    mmse_weight = np.mean(10 * reliability / (1 + 10 * reliability))
    assert (
        measure_snr_db(reception.frame, frame)
        > 10 * math.log10(mmse_weight / (1 - mmse_weight)) - 1
    )


def test_truncated_frame_marks_missing_tiles_as_lost(make_frame):
    reception = through_channel(make_frame(6300, tiles=4), "cut=0.4", 10, 0)
    first, second, *rest = reception.frame.reliability.reshape(4, -1)[:, 0]
    assert first > second > 0 and rest == [0, 0]
    assert reception.link.lost_tiles == 2


@pytest.mark.parametrize(("spec", "link"), [("awgn", None), ("cut=0.4", True), ("rayleigh", False)])
def test_with_snr_shifts_every_tile_as_a_reliability_array_does(make_frame, spec, link):
    frame = make_frame(6300, tiles=4)
    received, _ = simulate_reception(frame, parse_channel(spec), 10, 0, link)
    expected = ReceivedFrame.from_frame(through_channel(frame, spec, 10, 0, link).frame, 3)
    shifted = received.with_snr(3)
    assert shifted.get_snr_db() == 3 and shifted.get_statistics() == received.get_statistics()
    for actual_tile, expected_tile in zip(shifted.tiles, expected.tiles, strict=True):
        assert actual_tile.snr_db == pytest.approx(expected_tile.snr_db, abs=1e-4)
        assert np.allclose(actual_tile.symbols, expected_tile.symbols)


def test_receiver_erases_nan_and_interference_and_rejects_pure_noise(make_frame):
    frame = make_frame(20_000)
    (samples,) = build_link_frame([frame.symbols])
    rng = np.random.default_rng(0)
    samples[9000:9500] = awgn(samples[9000:9500], -25, rng)
    samples[1000:1100], samples[5000] = np.nan, np.inf
    (tile,) = Receiver(frame.header).receive_tiles([samples])
    assert measure_snr_db(tile, frame) > 15
    for invalid_samples in (
        np.zeros_like(samples),
        np.full_like(samples, 3e38),
        awgn(np.zeros_like(samples), 0, rng),
    ):
        assert next(Receiver(frame.header).receive_tiles([invalid_samples])).is_lost
