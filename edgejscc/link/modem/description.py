"""What a frame states about itself, and its serialization."""

from __future__ import annotations

import io
import re
from dataclasses import dataclass
from fractions import Fraction

from edgejscc.errors import InputError

MAX_TILE_COUNT = 1 << 20
MAX_TILE_SYMBOLS = 1 << 26
MAX_FRAME_SYMBOLS = 1 << 34
_PAIR_ID_BYTES = 8
_MAX_VARINT_BYTES = 32


@dataclass(frozen=True)
class FrameDescription:
    """Everything that a receiver needs to know about a frame, except its number.

    Attributes:
        pair_id: 16 lowercase hexadecimal digits.
        shape: Height, width and bands of the image.
        tiling: Tile height, tile width and overlap, in pixels.
        cbr: Channel bandwidth ratio.
        snr_db: SNR that the encoder assumed. It is transmitted in steps of 0.01 dB.
        symbol_counts: Payload symbols of each tile, in transmission order.
        bits: Bits per image sample, 8 or 16.
        white_level: Sample value that the networks see as 1.
        metadata: Opaque bytes, such as compressed georeferencing and masks.
    """

    pair_id: str
    shape: tuple[int, int, int]
    tiling: tuple[int, int, int]
    cbr: Fraction
    snr_db: float
    symbol_counts: tuple[int, ...]
    bits: int = 8
    white_level: int = 255
    metadata: bytes = b""

    def __post_init__(self) -> None:
        counts = self.symbol_counts
        if not re.fullmatch("[0-9a-f]{16}", self.pair_id):
            raise InputError(f"pair_id must be 16 hexadecimal digits, not {self.pair_id!r}.")
        if min(*self.shape, *self.tiling[:2]) < 1 or self.tiling[2] < 0 or self.cbr <= 0:
            raise InputError(f"Invalid shape {self.shape}, tiling {self.tiling} or CBR {self.cbr}.")
        if not abs(self.snr_db) <= 300:
            raise InputError(f"snr_db must be -300 to 300, not {self.snr_db}.")
        if self.bits not in (8, 16) or not 1 <= self.white_level < 2**self.bits:
            raise InputError(f"white_level {self.white_level} does not fit {self.bits} bits.")
        if not 1 <= len(counts) <= MAX_TILE_COUNT:
            raise InputError(f"A frame must have 1 to {MAX_TILE_COUNT} tiles, not {len(counts)}.")
        if min(counts) < 0 or max(counts) > MAX_TILE_SYMBOLS:
            raise InputError(
                f"A tile must have 0 to {MAX_TILE_SYMBOLS} symbols, "
                f"not {min(counts)} to {max(counts)}."
            )
        if sum(counts) > MAX_FRAME_SYMBOLS:
            raise InputError(f"A frame can have {MAX_FRAME_SYMBOLS} symbols, not {sum(counts)}.")


def serialize_description(description: FrameDescription, sync_count: int) -> bytes:
    """Return the bytes that describe a frame with `sync_count` synchronization blocks."""
    height, width, _ = description.shape
    tile_height, tile_width, overlap = description.tiling
    counts = description.symbol_counts
    has_count_list = len(set(counts)) > 1
    values = [
        sync_count,
        *description.shape,
        _encode_signed(tile_height - height),
        _encode_signed(tile_width - width),
        overlap,
        description.cbr.numerator,
        description.cbr.denominator,
        _encode_signed(round(100 * description.snr_db)),
        2 * (2**description.bits - 1 - description.white_level) + (description.bits == 16),
        2 * len(counts) + has_count_list,
        *(counts if has_count_list else counts[:1]),
    ]
    fields = b"".join(_encode_varint(int(value)) for value in values)
    return bytes.fromhex(description.pair_id) + fields + description.metadata


def parse_description(content: bytes) -> tuple[FrameDescription, int]:
    """Invert `serialize_description`. Raises `InputError` if `content` is invalid."""
    stream = io.BytesIO(content)
    pair_id = stream.read(_PAIR_ID_BYTES).hex()
    sync_count, height, width, bands = (_read_varint(stream) for _ in range(4))
    tile_height = height + _decode_signed(_read_varint(stream))
    tile_width = width + _decode_signed(_read_varint(stream))
    overlap, numerator, denominator = (_read_varint(stream) for _ in range(3))
    snr_db = _decode_signed(_read_varint(stream)) / 100
    headroom, is_16_bit = divmod(_read_varint(stream), 2)
    tile_count, has_count_list = divmod(_read_varint(stream), 2)
    if tile_count > MAX_TILE_COUNT or denominator == 0:
        raise InputError(f"Invalid tile count {tile_count} or CBR denominator {denominator}.")
    if has_count_list:
        counts = tuple(_read_varint(stream) for _ in range(tile_count))
    else:
        counts = (_read_varint(stream),) * tile_count
    bits = 16 if is_16_bit else 8
    description = FrameDescription(
        pair_id,
        (height, width, bands),
        (tile_height, tile_width, overlap),
        Fraction(numerator, denominator),
        snr_db,
        counts,
        bits,
        2**bits - 1 - headroom,
        stream.read(),
    )
    return description, sync_count


def _encode_signed(value: int) -> int:
    return 2 * value if value >= 0 else -2 * value - 1


def _decode_signed(value: int) -> int:
    return -(value + 1) // 2 if value % 2 else value // 2


def _encode_varint(value: int) -> bytes:
    """Unsigned LEB128."""
    groups = [value >> shift & 0x7F for shift in range(0, max(1, value.bit_length()), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def _read_varint(stream: io.BytesIO) -> int:
    value = 0
    for index in range(_MAX_VARINT_BYTES):
        if not (byte := stream.read(1)):
            break
        value |= (byte[0] & 0x7F) << 7 * index
        if byte[0] < 0x80:
            return value
    raise InputError(f"The frame description has an unterminated integer at byte {stream.tell()}.")
