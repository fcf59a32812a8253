"""Forward error correction: bits to unit-power QPSK symbols and back, with a checksum.

The code is a CRC-32-aided polar code, and is fully determined by the bit count and the symbol
count. `get_symbol_count` selects the symbol count for a minimum SNR.
"""

from __future__ import annotations

import functools
import hashlib
import math
import zlib
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgejscc.errors import InputError
from edgejscc.link.polar import MAX_CODE_LENGTH, Bits, PolarCode
from edgejscc.rate import ceil_divide

MAX_BIT_COUNT = 1 << 20
MIN_SNR_DB = -30.0
_CRC_BIT_COUNT = 32
_MAX_BLOCK_BIT_COUNT = 1024
# Below a rate of 1/16, repetition is as good as a longer code.
_MAX_EXPANSION = 16
_LIST_SIZE = 32
_FAILURE_PROBABILITY = 3e-4
# Distance of this decoder from the normal approximation, from `bench/modem.py fec`.
_CODING_GAP_DB = 0.9


class _Layout(NamedTuple):
    code: PolarCode
    block_count: int
    block_bit_count: int
    # For each transmitted bit: its index in the concatenated codewords, and its scrambling sign.
    source_indices: NDArray[np.intp]
    signs: NDArray[np.float32]


@functools.lru_cache(maxsize=256)
def get_symbol_count(bit_count: int, min_snr_db: float) -> int:
    """Return the symbols with which a message fails less than once in 1,000 on an AWGN channel.

    Args:
        bit_count: Message length, 1 to `MAX_BIT_COUNT`, without the checksum.
        min_snr_db: Lowest SNR per coded symbol, in dB. For symbols that are sent with a power
            boost, add the boost in dB.

    Returns:
        A multiple of 8.
    """
    if not MIN_SNR_DB <= min_snr_db < math.inf:
        raise InputError(
            f"min_snr_db must be finite and at least {MIN_SNR_DB:g}, not {min_snr_db}."
        )
    block_count, block_bit_count = _split_message(bit_count)
    dimension = block_bit_count + _CRC_BIT_COUNT
    snr = 10 ** ((min(min_snr_db, 30) - _CODING_GAP_DB) / 10)
    quantile = -NormalDist().inv_cdf(_FAILURE_PROBABILITY / block_count)

    def is_sufficient(symbol_count: int) -> bool:
        length = _get_code_length(dimension, 2 * symbol_count)
        repeats, remainder = divmod(2 * symbol_count, length)
        moments = (length - remainder) * _get_information_moments(snr * repeats)
        mean, variance = moments + remainder * _get_information_moments(snr * (repeats + 1))
        return bool(mean - quantile * math.sqrt(variance) + math.log2(length) / 2 >= dimension)

    low, high = get_min_symbol_count(bit_count) // block_count // 8, 1 << 20
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if is_sufficient(8 * middle) else (middle + 1, high)
    return 8 * low * block_count


def get_min_symbol_count(bit_count: int) -> int:
    """Return the fewest symbols that `encode_bits` accepts for `bit_count` message bits."""
    block_count, block_bit_count = _split_message(bit_count)
    min_length = (block_bit_count + _CRC_BIT_COUNT) * 4 // 3
    return block_count * (1 << (min_length - 1).bit_length()) // 2


def encode_bits(bits: ArrayLike, symbol_count: int) -> NDArray[np.complex64]:
    """Encode a message.

    Args:
        bits: Shape (bit_count,), each 0 or 1.
        symbol_count: Output length, at least `get_min_symbol_count(bit_count)`.

    Returns:
        complex64 of shape (symbol_count,). Every symbol has magnitude 1.
    """
    message = np.asarray(bits)
    if message.ndim != 1 or not ((message == 0) | (message == 1)).all():
        raise InputError("bits must be a 1-D array whose values are 0 or 1.")
    layout = _get_layout(message.size, symbol_count)
    blocks = np.zeros((layout.block_count, layout.block_bit_count), np.uint8)
    blocks.reshape(-1)[: message.size] = message
    checksums = [_compute_crc(block, message.size, index) for index, block in enumerate(blocks)]
    codewords = layout.code.encode(np.concatenate([blocks, checksums], axis=1))
    values = np.where(codewords.take(layout.source_indices), -layout.signs, layout.signs)
    return (values * np.float32(math.sqrt(0.5))).view(np.complex64)


def decode_bits(
    symbols: NDArray[Any], bit_count: int, reliability: NDArray[Any] | None = None
) -> Bits | None:
    """Decode a message. Neither the scale of the symbols nor the noise power is needed.

    Args:
        symbols: Complex, shape (symbol_count,), with the channel's phase removed. Values that are
            0 or not finite are erasures.
        bit_count: Length of the encoded message.
        reliability: Shape (symbol_count,), proportional to each symbol's SNR: |h|^2 for a symbol
            that was divided by its fade h, and 0 for an erasure. None means equal.

    Returns:
        uint8 of shape (bit_count,), or None if a checksum fails. An undecodable block passes its
        checksum with a probability under 1e-8.
    """
    layout = _get_layout(bit_count, symbols.size)
    with np.errstate(invalid="ignore", over="ignore"):
        weighted = symbols.astype(np.complex128) * (1 if reliability is None else reliability)
    values = np.where(np.isfinite(weighted), weighted, 0).view(np.float64)
    peak = np.abs(values).max()
    if peak == 0:
        return None
    total_length = layout.block_count * layout.code.length
    combined = np.bincount(layout.source_indices, values / peak * layout.signs, total_length)
    llrs = combined.astype(np.float32).reshape(layout.block_count, -1)
    blocks = layout.code.decode(llrs)
    for index, block in enumerate(blocks):
        if not _has_valid_crc(block, bit_count, index):
            candidates = layout.code.decode_list(llrs[index], _LIST_SIZE)
            valid = next((row for row in candidates if _has_valid_crc(row, bit_count, index)), None)
            if valid is None:
                return None
            blocks[index] = valid
    return blocks[:, :-_CRC_BIT_COUNT].reshape(-1)[:bit_count]


def encode_bytes(message: bytes, symbol_count: int) -> NDArray[np.complex64]:
    """`encode_bits` for whole bytes, most significant bit first."""
    return encode_bits(np.unpackbits(np.frombuffer(message, np.uint8)), symbol_count)


def decode_bytes(
    symbols: NDArray[Any], byte_count: int, reliability: NDArray[Any] | None = None
) -> bytes | None:
    """`decode_bits` for a message from `encode_bytes`."""
    bits = decode_bits(symbols, 8 * byte_count, reliability)
    return None if bits is None else np.packbits(bits).tobytes()


def _split_message(bit_count: int) -> tuple[int, int]:
    """Return the block count and the message bits per block."""
    if not 1 <= bit_count <= MAX_BIT_COUNT:
        raise InputError(f"A coded message must have 1 to {MAX_BIT_COUNT} bits, not {bit_count}.")
    block_count = ceil_divide(bit_count, _MAX_BLOCK_BIT_COUNT)
    return block_count, ceil_divide(bit_count, block_count)


def _get_code_length(dimension: int, coded_bit_count: int) -> int:
    limit = min(coded_bit_count, _MAX_EXPANSION * dimension, MAX_CODE_LENGTH)
    return 1 << (limit.bit_length() - 1)


def _get_information_moments(snr: float) -> NDArray[np.float64]:
    """Mean and variance, in bits, of the information density of one QPSK component."""
    deviates = np.linspace(-6, 6, 97)
    weights = np.exp(-(deviates**2) / 2)
    density = 1 - np.logaddexp(0, -2 * snr - 2 * math.sqrt(snr) * deviates) / math.log(2)
    mean = weights @ density / weights.sum()
    return np.array([mean, weights @ (density - mean) ** 2 / weights.sum()])


@functools.lru_cache(maxsize=16)
def _get_layout(bit_count: int, symbol_count: int) -> _Layout:
    block_count, block_bit_count = _split_message(bit_count)
    if symbol_count < (minimum := get_min_symbol_count(bit_count)):
        raise InputError(f"{bit_count} bits need at least {minimum} symbols, not {symbol_count}.")
    dimension = block_bit_count + _CRC_BIT_COUNT
    length = _get_code_length(dimension, 2 * symbol_count // block_count)
    keys = np.frombuffer(hashlib.shake_128(b"edgejscc fec 1 order").digest(4 * length), "<u4")
    position, block_index = np.divmod(np.arange(2 * symbol_count), block_count)
    source_indices = block_index * length + np.argsort(keys, kind="stable")[position % length]
    scrambler = hashlib.shake_128(b"edgejscc fec 1 scrambler").digest(2 * symbol_count)
    signs = 1 - 2 * (np.frombuffer(scrambler, np.uint8) & 1).astype(np.float32)
    code = PolarCode(length, dimension)
    return _Layout(code, block_count, block_bit_count, source_indices, signs)


def _compute_crc(block: Bits, bit_count: int, block_index: int) -> Bits:
    prefix = bit_count.to_bytes(4, "big") + block_index.to_bytes(4, "big")
    checksum = zlib.crc32(prefix + np.packbits(block).tobytes())
    return np.unpackbits(np.frombuffer(checksum.to_bytes(4, "big"), np.uint8))


def _has_valid_crc(block: Bits, bit_count: int, block_index: int) -> bool:
    expected = _compute_crc(block[:-_CRC_BIT_COUNT], bit_count, block_index)
    return expected.tobytes() == block[-_CRC_BIT_COUNT:].tobytes()
