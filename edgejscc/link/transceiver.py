"""Link version 2 in terms of the frame types: headers to layouts, and samples to frames."""

from __future__ import annotations

import json
import zlib
from dataclasses import dataclass, replace

from edgejscc.errors import InputError
from edgejscc.imaging.tiling import Tiling
from edgejscc.link.frame import Header, LinkStatistics, ReceivedFrame, ReceivedTile
from edgejscc.link.modem.demodulator import DemodulatedFrame
from edgejscc.link.modem.description import FrameDescription
from edgejscc.link.modem.filters import validate_samples_per_symbol
from edgejscc.link.modem.framing import FrameLayout, plan_frame
from edgejscc.link.modem.sync import SYNC_LEVELS, select_sync_level

LINK_VERSION = 2
MAX_METADATA_BYTES = 4 * 2**20
# An optional header is omitted if it is longer than this multiple of the payload.
_MAX_HEADER_RATIO = 4


@dataclass(frozen=True)
class ModemStatistics(LinkStatistics):
    """`LinkStatistics` with the measurements that only link version 2 makes.

    Attributes:
        doppler_rate: The change of `offset`, in cycles per symbol squared.
        clock_offset_ppm: The excess of the actual samples per symbol over the nominal value.
        is_spectrum_inverted: Whether I and Q were swapped.
        resync_count: The number of times that timing was acquired again within the frame.
    """

    doppler_rate: float
    clock_offset_ppm: float
    is_spectrum_inverted: bool
    resync_count: int


def clamp_min_snr(snr_db: float) -> float:
    """Return `snr_db`, or the lowest SNR that synchronization supports if that is higher."""
    return max(snr_db, SYNC_LEVELS[-1].min_snr_db)


def compute_samples_per_symbol(
    symbol_rate: float | None, sample_rate: float | None
) -> float | None:
    """Return the oversampling factor of a waveform, or None if the samples are the symbols.

    Raises:
        InputError: If there is a `sample_rate` but no `symbol_rate`, or their ratio is unsupported.
    """
    if sample_rate is None or sample_rate == symbol_rate:
        return None
    if not symbol_rate:
        raise InputError("`sample_rate` requires `symbol_rate`.")
    validate_samples_per_symbol(sample_rate / symbol_rate)
    return sample_rate / symbol_rate


def describe_header(header: Header, is_transmitted: bool = True) -> FrameDescription:
    """Return the description of a frame with `header`.

    Args:
        header: The frame's parameters.
        is_transmitted: False for a description that both ends compute. Its metadata is not
            compressed, because the output of DEFLATE differs between implementations.
    """
    metadata, tiling = b"", header.tiling
    if header.metadata:
        metadata = json.dumps(header.metadata, sort_keys=True, separators=(",", ":")).encode()
        if is_transmitted:
            compressor = zlib.compressobj(9, wbits=-zlib.MAX_WBITS)
            metadata = compressor.compress(metadata) + compressor.flush()
    return FrameDescription(
        header.pair_id,
        header.shape,
        (tiling.height, tiling.width, tiling.overlap),
        header.cbr,
        round(100 * header.snr_db) / 100,
        header.tile_symbol_counts,
        header.bits,
        header.white_level,
        metadata,
    )


def parse_header(description: FrameDescription) -> Header:
    """Invert `describe_header` for a transmitted description. Raises `InputError` if invalid."""
    header = Header(
        description.pair_id,
        description.shape,
        Tiling(*description.tiling),
        description.cbr,
        description.snr_db,
        _parse_metadata(description.metadata) if description.metadata else {},
        description.bits,
        description.white_level,
    )
    if description.symbol_counts == header.tile_symbol_counts:
        return header
    return replace(header, symbol_counts=description.symbol_counts)


def _parse_metadata(content: bytes) -> dict[str, object]:
    try:
        text = zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, MAX_METADATA_BYTES)
        metadata = json.loads(text)
    except (zlib.error, ValueError, RecursionError):
        metadata = None
    if not isinstance(metadata, dict):
        raise InputError(
            f"Invalid header: its metadata is not a JSON object of up to "
            f"{MAX_METADATA_BYTES >> 20} MiB."
        )
    return metadata


def plan_layout(header: Header, min_snr_db: float, frame_number: int | None) -> FrameLayout:
    """Lay out the frame of `header`. The other arguments are those of `plan_frame`."""
    return plan_frame(describe_header(header, frame_number is not None), min_snr_db, frame_number)


def is_header_practical(header: Header, min_snr_db: float) -> bool:
    """Return whether the coded header is short enough for the payload, and fits the metadata."""
    if select_sync_level(min_snr_db).header_length > _MAX_HEADER_RATIO * header.symbol_count:
        return False
    try:
        plan_layout(header, min_snr_db, 1)
    except InputError:
        return False
    return True


def count_mask_symbols(header: Header, layout: FrameLayout | None) -> int:
    """Return the symbols that the rate adds for a mask. A coded header already contains it."""
    return 0 if layout and layout.frame_number is not None else header.mask_symbol_count


def to_received_frame(frame: DemodulatedFrame, header: Header) -> ReceivedFrame:
    """Return the demodulator's `frame` as the decoder's input. Its tiles remain lazy."""

    def get_statistics() -> ModemStatistics:
        statistics = frame.statistics
        return ModemStatistics(
            estimated_snr_db=statistics.snr_db,
            effective_snr_db=statistics.effective_snr_db,
            gain_db=statistics.gain_db,
            offset=None if statistics.snr_db is None else statistics.carrier_offset,
            lost_share=statistics.lost_fraction,
            lost_tiles=statistics.lost_tile_count,
            doppler_rate=statistics.doppler_rate,
            clock_offset_ppm=statistics.clock_offset_ppm,
            is_spectrum_inverted=statistics.is_spectrum_inverted,
            resync_count=statistics.resync_count,
        )

    tiles = (ReceivedTile(*tile) if tile else ReceivedTile.make_lost() for tile in frame.tiles)
    return ReceivedFrame(header, tiles, get_statistics, layout=frame.layout)
