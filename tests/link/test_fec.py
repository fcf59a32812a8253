import numpy as np
import pytest

from edgejscc.errors import InputError
from edgejscc.link import fec
from edgejscc.link.channels import awgn
from edgejscc.link.polar import PolarCode


def test_polar_encoder_matches_kronecker_generator():
    generator = np.ones((1, 1), int)
    for _ in range(4):
        generator = np.kron([[1, 0], [1, 1]], generator)
    # The five most reliable rows of length 16 span the first-order Reed-Muller code.
    codewords = PolarCode(16, 5).encode(np.eye(5, dtype=np.uint8))
    np.testing.assert_array_equal(codewords, generator[[7, 11, 13, 14, 15]])


def test_round_trip_for_random_lengths_and_scales():
    rng = np.random.default_rng(0)
    for bit_count in [1, 1024, 1025, 5000, *rng.integers(2, 2500, 12).tolist()]:
        symbol_count = fec.get_min_symbol_count(bit_count) + int(rng.integers(0, 3 * bit_count))
        bits = rng.integers(0, 2, bit_count)
        symbols = fec.encode_bits(bits, symbol_count)
        assert (symbols.shape, symbols.dtype) == ((symbol_count,), np.complex64)
        np.testing.assert_allclose(np.abs(symbols), 1, rtol=1e-6)
        decoded = fec.decode_bits(symbols * 10 ** rng.uniform(-20, 20), bit_count)
        np.testing.assert_array_equal(decoded, bits)


@pytest.mark.parametrize(("bit_count", "snr_db"), [(40, -5), (450, -5), (450, 2), (2100, -8)])
def test_decodes_at_minimum_snr(bit_count, snr_db):
    rng = np.random.default_rng(1)
    symbol_count = fec.get_symbol_count(bit_count, snr_db)
    for _ in range(15):
        bits = rng.integers(0, 2, bit_count)
        received = awgn(fec.encode_bits(bits, symbol_count), snr_db, rng)
        np.testing.assert_array_equal(fec.decode_bits(received, bit_count), bits)


def test_symbol_count_falls_with_snr():
    counts = [fec.get_symbol_count(450, snr_db) for snr_db in range(-20, 12, 3)]
    assert counts == sorted(counts, reverse=True)
    assert fec.get_symbol_count(450, -5) < 2100


def test_reliability_discards_corrupt_symbols():
    rng = np.random.default_rng(2)
    message = rng.bytes(56)
    received = awgn(fec.encode_bytes(message, 2000), 3, rng)
    received[:1200] = awgn(received[:1200], -30, rng)
    assert fec.decode_bytes(received, 56) is None
    received[:5] = np.nan, np.inf, 0, -np.inf, np.nan
    assert fec.decode_bytes(received, 56, np.arange(2000) >= 1200) == message


def test_noise_and_erasures_return_none():
    rng = np.random.default_rng(3)
    for symbols in (np.zeros(400, "c8"), np.full(400, np.nan, "c8"), np.ones(400, "c8")):
        assert fec.decode_bits(symbols, 40) is None
    for _ in range(100):
        assert fec.decode_bits(awgn(np.zeros(400, "c8"), 0, rng), 40) is None


def test_invalid_arguments_are_rejected():
    with pytest.raises(InputError, match="at least 512 symbols"):
        fec.encode_bits(np.zeros(450, int), 511)
    with pytest.raises(InputError, match="0 or 1"):
        fec.encode_bits([0, 2], 100)
    with pytest.raises(InputError, match="1 to 1048576 bits"):
        fec.get_symbol_count(0, 0)
    with pytest.raises(InputError, match="min_snr_db"):
        fec.get_symbol_count(40, float("nan"))
