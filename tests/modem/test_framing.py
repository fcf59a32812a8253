import cmath
import contextlib
import hashlib
import zlib
from fractions import Fraction

import numpy as np
import pytest

from edgejscc.errors import InputError
from edgejscc.link import fec
from edgejscc.link.modem import sync
from edgejscc.link.modem.description import (
    FrameDescription,
    parse_description,
    serialize_description,
)
from edgejscc.link.modem.framing import build_frame, plan_frame


def generate_specified_sequence(name, count):
    return [1j ** (byte % 4) for byte in hashlib.shake_128(name.encode()).digest(count)]


def encode_specified_block(message, symbol_count):
    """The specification's code for a message of one block, in plain Python."""
    bit_count = 8 * len(message)
    checksum = zlib.crc32(bit_count.to_bytes(4, "big") + bytes(4) + message).to_bytes(4, "big")
    bits = [byte >> shift & 1 for byte in message + checksum for shift in range(7, -1, -1)]
    length = 2 ** (min(2 * symbol_count, 16 * len(bits), 8192).bit_length() - 1)
    weights = [
        sum(round(4096 * 2 ** (j / 4)) for j in range(13) if i >> j & 1) for i in range(length)
    ]
    rows = sorted(sorted(range(length), key=weights.__getitem__)[-len(bits) :])
    rows = [row for row, bit in zip(rows, bits, strict=True) if bit]
    codeword = [sum(row & i == i for row in rows) % 2 for i in range(length)]
    keys = hashlib.shake_128(b"edgejscc fec 1 order").digest(4 * length)
    order = sorted(range(length), key=lambda i: int.from_bytes(keys[4 * i : 4 * i + 4], "little"))
    scrambler = hashlib.shake_128(b"edgejscc fec 1 scrambler").digest(2 * symbol_count)
    values = [(-1) ** (codeword[order[i % length]] + byte) for i, byte in enumerate(scrambler)]
    return [complex(*values[i : i + 2]) / 2**0.5 for i in range(0, len(values), 2)]


def test_frame_matches_specification(make_sent_frame):
    symbols = make_sent_frame(200, frame_number=7).symbols
    description = bytes.fromhex("0123456789abcdef 01 8004 8006 03 00 00 00 01 06 d00f 00 02 c801")
    header = bytes([0, 0, 7, 0, 0, 0, len(description)]) + description.ljust(27, b"\0")
    chirp = [cmath.exp(1j * cmath.pi * (n - 96) ** 2 / 192) for n in range(192)]
    np.testing.assert_allclose(symbols[:384], chirp + [x.conjugate() for x in chirp], atol=1e-6)
    groups = symbols[384:2048].reshape(-1, 8)
    pilots = generate_specified_sequence("edgejscc link 2 coded pilots", 208)
    np.testing.assert_allclose(groups[:, 0], pilots, atol=1e-6)
    np.testing.assert_allclose(groups[:, 1:].ravel(), encode_specified_block(header, 1456), 1e-6)
    key = hashlib.shake_128(description).hexdigest(8)
    pilots = generate_specified_sequence(f"edgejscc link 2 pilots {key} 7 0", 16)
    np.testing.assert_allclose(symbols[2048:].reshape(4, 67)[:, :4].ravel(), pilots, atol=1e-6)


def test_description_round_trip(rng):
    for _ in range(100):
        sizes = rng.integers(1, 2 ** rng.integers(1, 17, 8) + 1).tolist()
        bits = int(rng.choice([8, 16]))
        description = FrameDescription(
            rng.bytes(8).hex(),
            tuple(sizes[:3]),
            (*sizes[3:5], sizes[5] - 1),
            Fraction(*sizes[6:]),
            int(rng.integers(-3000, 3000)) / 100,
            tuple(rng.integers(0, rng.choice([1, 10**6]), rng.integers(1, 9)).tolist()),
            bits,
            int(rng.integers(1, 2**bits)),
            rng.bytes(rng.integers(0, 40)),
        )
        assert parse_description(serialize_description(description, 3)) == (description, 3)


def test_random_bytes_raise_only_input_error(rng):
    with pytest.raises(InputError, match="unterminated"):
        parse_description(bytes(8) + b"\xff" * 100)
    for _ in range(2000):
        with contextlib.suppress(InputError):
            parse_description(rng.bytes(rng.integers(0, 60)))


def test_layout_indexes_the_built_frame(make_sent_frame, rng):
    for _ in range(10):
        counts = rng.integers(0, 40_000, rng.integers(1, 6)).tolist()
        layout, _, symbols = make_sent_frame(*counts, min_snr_db=rng.choice([0, -10]))
        assert symbols.size == layout.symbol_count
        for index in range(layout.sync_count):
            block = symbols[layout.get_sync_start(index) :][: layout.sync_length]
            np.testing.assert_array_equal(block, layout.generate_sync_block(index))
        starts = [layout.get_slot_start(slot) for slot in range(layout.slot_count)]
        np.testing.assert_array_equal(symbols[starts], layout.generate_pilots(0, len(starts))[:, 0])


def test_kodak_overhead_is_under_five_percent(make_sent_frame):
    assert make_sent_frame(196_608).symbols.size <= 1.05 * 196_608


@pytest.mark.parametrize("level", sync.SYNC_LEVELS)
def test_coded_fields_are_sized_for_their_level(level):
    fields = [(level.header_length, sync.HEADER_BYTES)]
    for byte_count in 1, 9, 65, 129, 3000:
        length = level.get_extension_length(sync.INLINE_DESCRIPTION_BYTES + byte_count)
        fields.append((length, byte_count))
    for length, byte_count in fields:
        assert length * 7 // 8 >= fec.get_symbol_count(8 * byte_count, level.min_snr_db)


def test_invalid_frames_are_rejected(make_sent_frame):
    layout, tiles, _ = make_sent_frame(100, 50)
    for invalid in tiles[:1], tiles[::-1], tiles * 2:
        with pytest.raises(InputError, match="must have"):
            list(build_frame(layout, invalid))
    with pytest.raises(InputError, match="at least -20 dB"):
        plan_frame(layout.description, -21)
    with pytest.raises(InputError, match="The limit is 65535"):
        make_sent_frame(100, metadata=bytes(65_535))
