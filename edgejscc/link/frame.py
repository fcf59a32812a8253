"""The frame types: `Frame` at the encoder's output, and `ReceivedFrame` at the decoder's input."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgejscc.errors import InputError
from edgejscc.imaging.band_mapping import BandMapping
from edgejscc.imaging.masks import ValidityMask
from edgejscc.imaging.tiling import MAX_SINGLE_TILE, Tiling
from edgejscc.rate import MAX_SNR_DB, compute_noise_power, compute_symbol_budget, validate_snr

if TYPE_CHECKING:
    from edgejscc.link.modem.framing import FrameLayout

Symbols = NDArray[np.complex64]
MAX_IMAGE_DIMENSION = 65_536
MAX_TILES = 2**20
# Far above any real tile. It bounds the search in `count_slots` for a corrupt header.
MAX_TILE_SYMBOLS = 2**32
# The mask is part of the header. The rate counts it as QPSK with a rate-1/2 code.
MASK_SYMBOLS_PER_BYTE = 8
# With a smaller fraction of its symbols, a tile's SNR is below -20 dB on any channel.
MIN_RECEIVED_FRACTION = 0.01


class FrameLostError(InputError):
    """Too few of a frame's symbols were received to produce a result."""


@dataclass(frozen=True)
class Header:
    """The parameters of a frame, which the decoder receives without errors.

    Attributes:
        pair_id: Identifies the encoder's weights and conventions.
        shape: The image's height, width and band count.
        tiling: The tile size and overlap, in pixels.
        cbr: The channel bandwidth ratio that sets the symbol budget.
        snr_db: The SNR that the encoder assumed, clamped to its trained range.
        metadata: JSON values, such as georeferencing, the validity mask and the band mapping.
        bits: The storage depth of a sample, 8 or 16. A `mapping` overrides it and `white_level`.
        white_level: The sample value that is normalized to 1.
        symbol_counts: Each tile's share of the symbol budget, or empty for equal shares.
    """

    pair_id: str
    shape: tuple[int, int, int]
    tiling: Tiling
    cbr: Fraction
    snr_db: float
    metadata: dict[str, Any] = field(default_factory=dict)
    bits: int = 8
    white_level: int = 255
    symbol_counts: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        validate_snr(self.snr_db)
        if min(self.shape) < 1 or max(self.shape) > MAX_IMAGE_DIMENSION:
            raise InputError(
                f"Image dimensions must be 1 to {MAX_IMAGE_DIMENSION}, not shape={self.shape}."
            )
        tile_size, overlap = (self.tiling.height, self.tiling.width), self.tiling.overlap
        if not 0 <= overlap < max(tile_size) <= MAX_SINGLE_TILE or any(
            tile_length < 1 or (image_length > tile_length and 2 * overlap > tile_length)
            for tile_length, image_length in zip(tile_size, self.shape, strict=False)
        ):
            raise InputError(f"Invalid header: {self.tiling} cannot tile shape={self.shape}.")
        if self.tile_count > MAX_TILES:
            raise InputError(f"A frame can have at most {MAX_TILES} tiles, not {self.tile_count}.")
        counts, budget = self.symbol_counts, compute_symbol_budget(self.cbr, self.shape)
        if counts and (len(counts) != self.tile_count or min(counts) < 1 or sum(counts) > budget):
            raise InputError(
                f"Invalid header: symbol_counts must be {self.tile_count} positive counts "
                f"whose sum is at most {budget}."
            )
        if max(counts, default=self.symbols_per_tile) > MAX_TILE_SYMBOLS:
            raise InputError(
                f"Invalid header: cbr={self.cbr} gives over {MAX_TILE_SYMBOLS} symbols per tile."
            )
        if self.bits not in (8, 16) or not 1 <= self.white_level < 2**self.bits:
            raise InputError(
                f"A white level of {self.white_level} does not fit {self.bits}-bit samples."
            )

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the image's samples."""
        return np.dtype(self.mapping.dtype if self.mapping else f"uint{self.bits}")

    @functools.cached_property
    def mapping(self) -> BandMapping | None:
        """The ranges and groups of the image's bands, if `metadata` has them."""
        return BandMapping.from_metadata(self.shape[2], self.metadata)

    @property
    def group_count(self) -> int:
        """The number of band groups, each of which runs the model once for each tile."""
        return len(self.mapping.groups) if self.mapping else 1

    @property
    def tile_count(self) -> int:
        return self.tiling.count(*self.shape[:2])

    @property
    def symbols_per_tile(self) -> int:
        """The symbol budget divided equally. Padding and overlap lower the rate in each tile."""
        return compute_symbol_budget(self.cbr, self.shape) // self.tile_count

    @functools.cached_property
    def tile_symbol_counts(self) -> tuple[int, ...]:
        """The number of symbols of each tile, in row-major order."""
        return self.symbol_counts or (self.symbols_per_tile,) * self.tile_count

    @property
    def symbol_count(self) -> int:
        """The number of payload symbols, which excludes pilots and the mask."""
        return sum(self.symbol_counts) or self.symbols_per_tile * self.tile_count

    @functools.cached_property
    def mask(self) -> ValidityMask | None:
        """The source's validity mask, if `metadata` has one."""
        return ValidityMask.from_metadata(self.shape, self.metadata)

    @property
    def mask_symbol_count(self) -> int:
        """The number of symbols that the mask adds to the rate, beyond `symbol_count`."""
        return MASK_SYMBOLS_PER_BYTE * self.mask.byte_count if self.mask else 0


@dataclass(frozen=True)
class Frame:
    """An encoded image.

    Attributes:
        header: The frame's parameters.
        symbols: The payload, complex64 of shape (header.symbol_count,). The tiles are in row-major
            order, and each is transmitted with a mean power of 1.
        reliability: Optional, set by a receiver. Each symbol's SNR as a multiple of the frame's:
            |h|^2 for a symbol that was divided by its fading gain h, and 0 for an erasure.
    """

    header: Header
    symbols: Symbols
    reliability: NDArray[np.floating] | None = None

    def split_tiles(self, values: NDArray[Any] | None = None) -> list[NDArray[Any]]:
        """Return a view of each tile's symbols, or of its part of the per-symbol array `values`.

        Raises:
            InputError: If the array's shape is not (header.symbol_count,).
        """
        header, values = self.header, np.asarray(self.symbols if values is None else values)
        if values.shape != (header.symbol_count,):
            raise InputError(
                f"The frame needs a 1-D array of {header.symbol_count} symbols, "
                f"but has one of shape {values.shape}."
            )
        return np.split(values, np.cumsum(header.tile_symbol_counts[:-1], dtype=np.intp))


class ReceivedTile(NamedTuple):
    """One tile's symbols at the transmitted scale, with white noise at `snr_db`."""

    symbols: Symbols
    snr_db: float

    @staticmethod
    def make_lost() -> ReceivedTile:
        """Return the placeholder for a tile that was not received."""
        return ReceivedTile(np.zeros(0, np.complex64), -math.inf)

    @property
    def is_lost(self) -> bool:
        """True for the placeholder, and for all-zero symbols: a transmitted tile has power 1."""
        symbols = self.symbols
        return self.snr_db == -math.inf or (
            symbols.size > 0 and not (symbols.flat[0] or symbols.any())
        )

    @staticmethod
    def apply_mmse_weights(
        symbols: Symbols, reliability: NDArray[Any], snr_db: float
    ) -> ReceivedTile:
        """Return the unbiased MMSE estimate of a tile whose symbols have unequal SNRs.

        Args:
            symbols: Equalized symbols, complex of shape (n,). An erased one may have any value.
            reliability: Each symbol's linear SNR as a multiple of `snr_db`'s, of shape (n,).
            snr_db: The SNR of a symbol with a reliability of 1.
        """
        if symbols.size == 0:
            return ReceivedTile(symbols, snr_db)
        error_variance = 1 / (1 + reliability.astype(np.float64) / compute_noise_power(snr_db))
        mmse_weight = 1 - error_variance
        if mmse_weight.mean() < 1e-6 or np.mean(reliability > 0) < MIN_RECEIVED_FRACTION:
            return ReceivedTile.make_lost()
        weights = (mmse_weight / mmse_weight.mean()).astype(np.float32)
        snr = min(mmse_weight.mean() / error_variance.mean(), 1e30)
        unerased: NDArray[Any] = np.where(weights > 0, symbols, 0)
        return ReceivedTile(unerased * weights, 10 * math.log10(snr))


@dataclass(frozen=True)
class LinkStatistics:
    """The link layer's measurements of a frame. The field names are the keys of a report's "link".

    The first four are None if no tile was received.

    Attributes:
        estimated_snr_db: The channel's SNR, from the pilots.
        effective_snr_db: The mean SNR of the recovered tiles, including fading and erasures.
        gain_db: The mean power gain of the channel.
        offset: The carrier frequency offset, in cycles per symbol.
        lost_share: The fraction of the transmitted symbols that was erased or not received.
        lost_tiles: The number of tiles that could not be recovered.
    """

    estimated_snr_db: float | None
    effective_snr_db: float | None
    gain_db: float | None
    offset: float | None
    lost_share: float
    lost_tiles: int


@dataclass(frozen=True)
class ReceivedFrame:
    """A frame at the decoder's input, whether it came from memory, a file or a socket.

    Attributes:
        header: The frame's parameters.
        tiles: In row-major order. May be lazy, and may end early: the remaining tiles are lost.
        get_statistics: Returns the statistics of the tiles consumed so far, or None if the frame
            did not pass through the link layer.
        snr_db: The SNR of the frame as a whole, or None if the link layer measures it.
        layout: That of a frame of link version 2.
    """

    header: Header
    tiles: Iterable[ReceivedTile]
    get_statistics: Callable[[], LinkStatistics | None] = lambda: None
    snr_db: float | None = None
    layout: FrameLayout | None = None

    @staticmethod
    def from_frame(frame: Frame, snr_db: float | None = None) -> ReceivedFrame:
        """Split `frame` into tiles with noise at `snr_db`, by default the assumed SNR."""
        header, tiles = frame.header, frame.split_tiles()
        snr_db = validate_snr(header.snr_db if snr_db is None else snr_db)
        if frame.reliability is None:
            return ReceivedFrame(header, [ReceivedTile(t, snr_db) for t in tiles], snr_db=snr_db)
        reliability = np.asarray(frame.reliability, np.float32)
        is_in_range = np.all((reliability >= 0) & (reliability < np.inf))
        if reliability.shape != (header.symbol_count,) or not is_in_range:
            raise InputError(
                f"The frame's reliability must have shape ({header.symbol_count},), "
                "and finite, non-negative values."
            )
        pairs = zip(tiles, frame.split_tiles(reliability), strict=True)
        weighted = (ReceivedTile.apply_mmse_weights(*pair, snr_db) for pair in pairs)
        return ReceivedFrame(header, weighted, snr_db=snr_db)

    def get_snr_db(self) -> float:
        """Return `snr_db`, or else the effective SNR so far, or else the assumed SNR."""
        if self.snr_db is not None:
            return self.snr_db
        statistics = self.get_statistics()
        if statistics and statistics.effective_snr_db is not None:
            return statistics.effective_snr_db
        return self.header.snr_db

    def with_snr(self, snr_db: float) -> ReceivedFrame:
        """Return the frame as a receiver that assumes `snr_db` would label it.

        The symbols and the SNR differences between tiles are unchanged. Lazy tiles are consumed.
        """
        snr_db, tiles = validate_snr(snr_db), list(self.tiles)
        reference_db = self.get_snr_db()
        relabeled = [
            tile._replace(snr_db=min(snr_db + (tile.snr_db - reference_db), MAX_SNR_DB))
            for tile in tiles
        ]
        return dataclasses.replace(self, tiles=relabeled, snr_db=snr_db)
