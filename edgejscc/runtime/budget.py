"""Each tile's symbol budget when padding or overlap makes the tiled area exceed the image area.

By default, the model transmits fewer symbols per position. A model that `requires_full_code` was
not trained for that: its rate is lowered to its minimum, and the code is punctured below it.
"""

from __future__ import annotations

import functools
from fractions import Fraction
from typing import NamedTuple

from edgejscc.bundle import Manifest
from edgejscc.imaging.tiling import Tiling
from edgejscc.link.frame import Header
from edgejscc.rate import Ratio, ceil_divide, compute_symbol_budget, parse_cbr, validate_cbr

# Puncturing a quarter of a tile's symbols limits its SNR to below 5 dB on any channel.
MAX_PUNCTURED_FRACTION = Fraction(1, 4)
_parse_cbr_cached = functools.lru_cache(maxsize=16)(parse_cbr)


class _CbrLimits(NamedTuple):
    """The frame CBRs that a model supports. `area_ratio` is the model's input over the image."""

    min_punctured: Fraction
    min_unpunctured: Fraction
    maximum: Fraction
    area_ratio: Fraction


def _compute_cbr_limits(manifest: Manifest, shape: tuple[int, ...], tiling: Tiling) -> _CbrLimits:
    minimum, maximum = map(_parse_cbr_cached, manifest.cbr_range)
    if not manifest.model_info.requires_full_code:
        return _CbrLimits(minimum, minimum, maximum, Fraction(1))
    tiled_area = tiling.count(*shape[:2]) * tiling.height * tiling.width
    channel_count = ceil_divide(shape[2], manifest.bands) * manifest.bands
    area_ratio = Fraction(tiled_area * channel_count, shape[0] * shape[1] * shape[2])
    minimum, maximum = minimum * area_ratio, maximum * area_ratio
    # One bit error in side information corrupts a tile, so puncturing must not add noise to it.
    info = manifest.model_info
    if info.side_symbol_count or info.selects_own_rate or area_ratio == 1:
        return _CbrLimits(minimum, minimum, maximum, area_ratio)
    return _CbrLimits(minimum * (1 - MAX_PUNCTURED_FRACTION), minimum, maximum, area_ratio)


def resolve_frame_cbr(
    manifest: Manifest, shape: tuple[int, ...], tiling: Tiling, requested_cbr: Ratio | None
) -> Fraction:
    """Return `requested_cbr`, or the CBR of unpunctured tiles if it needs too much puncturing.

    Args:
        manifest: The model's manifest.
        shape: The image's (H, W, C).
        tiling: The frame's tiling.
        requested_cbr: None for the model's default.

    Raises:
        InputError: If `requested_cbr` is outside the trained range.
    """
    requested_cbr = manifest.default_cbr if requested_cbr is None else requested_cbr
    limits, cbr = _compute_cbr_limits(manifest, shape, tiling), parse_cbr(requested_cbr)
    if limits.min_unpunctured <= cbr <= limits.maximum:
        return cbr
    validate_cbr(requested_cbr, manifest.cbr_range)
    return cbr if cbr >= limits.min_punctured else limits.min_unpunctured


def validate_frame_cbr(manifest: Manifest, header: Header) -> None:
    """Raise `InputError` if the model does not support `header.cbr` with the header's tiling."""
    limits = _compute_cbr_limits(manifest, header.shape, header.tiling)
    min_cbr = 0 if manifest.model_info.selects_own_rate else limits.min_punctured
    if not min_cbr <= header.cbr <= limits.maximum:
        validate_cbr(header.cbr / limits.area_ratio, manifest.cbr_range)


def count_network_symbols(manifest: Manifest, header: Header) -> int:
    """Return the number of symbols per tile at the networks, before any puncturing."""
    if not manifest.model_info.requires_full_code:
        return header.symbols_per_tile
    tile_shape = header.tiling.height, header.tiling.width, header.group_count * manifest.bands
    min_cbr = _parse_cbr_cached(manifest.cbr_range[0])
    return max(header.symbols_per_tile, compute_symbol_budget(min_cbr, tile_shape))


def get_budget_notes(manifest: Manifest, header: Header) -> list[str]:
    """Return a note if the frame is punctured, or if its CBR was raised to avoid that."""
    if manifest.model_info.selects_own_rate:
        return []
    if not manifest.model_info.requires_full_code:
        group_cbr = header.cbr * header.shape[2] / (header.group_count * manifest.bands)
        if header.mapping is None or group_cbr >= _parse_cbr_cached(manifest.cbr_range[0]):
            return []
        return [
            f"With {header.shape[2]} band(s), the model runs at CBR {group_cbr}, below the "
            f"{manifest.cbr_range[0]} that it was trained for."
        ]
    limits = _compute_cbr_limits(manifest, header.shape, header.tiling)
    fraction = 1 - header.symbols_per_tile / max(1, count_network_symbols(manifest, header))
    if fraction:
        return [
            f"The tiles cover more than the image, so {fraction:.1%} of the code was punctured to "
            f"keep the rate. CBR {limits.min_unpunctured} needs no puncturing."
        ]
    if limits.area_ratio > 1 and header.cbr == limits.min_unpunctured:
        return [f"The tiles cover more than the image, so the full code took CBR {header.cbr}."]
    return []
