"""Rate matching for a model that requires its full code, as `docs/link-format.md` specifies.

Every symbol contributes equally to the omitted DFT bins, so the puncturing acts as white noise.
"""

from __future__ import annotations

import math

import numpy as np

from edgejscc.link.frame import ReceivedTile, Symbols
from edgejscc.link.spreading import generate_qpsk_sequence, make_interleaver
from edgejscc.rate import compute_noise_power

_SCRAMBLER_LABEL = "edgejscc puncturing 1"


def puncture(symbols: Symbols, count: int) -> Symbols:
    """Reduce a tile's symbols to `count` complex64 symbols with a mean power of 1."""
    if count == symbols.size:
        return symbols
    # Without the interleaver, the interference of high-power symbols would stay in their neighbors.
    scrambled = symbols[make_interleaver(symbols.size)] * generate_qpsk_sequence(
        _SCRAMBLER_LABEL, symbols.size
    )
    kept = np.fft.fft(scrambled, norm="ortho")[:count]
    power = np.mean(np.square(np.abs(kept)), dtype=np.float64)
    return (kept / math.sqrt(power + 1e-30)).astype(np.complex64)


def depuncture(tile: ReceivedTile, count: int) -> ReceivedTile:
    """Return an unbiased estimate of all `count` symbols, with its effective SNR."""
    if count == tile.symbols.size:
        return tile
    kept_fraction = tile.symbols.size / count
    scrambled = np.fft.ifft(tile.symbols, count, norm="ortho")
    symbols = np.empty(count, np.complex64)
    symbols[make_interleaver(count)] = (
        scrambled * generate_qpsk_sequence(_SCRAMBLER_LABEL, count).conj() / kept_fraction
    )
    noise_power = (1 - kept_fraction + compute_noise_power(tile.snr_db)) / kept_fraction
    return ReceivedTile(symbols, -10 * math.log10(noise_power))
