"""Frames of a variable-rate model: their tile format, their budget and its division among tiles."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import cast

import numpy as np

from edgejscc.bundle import Manifest
from edgejscc.bundle.variable_rate import VariableRateInfo
from edgejscc.errors import InputError
from edgejscc.link.frame import Header, Symbols
from edgejscc.rate import compute_symbol_budget, parse_cbr
from edgejscc.runtime.band_groups import assign_symbol_counts
from edgejscc.variable_rate.packing import TileFormat, UnpackedTile
from edgejscc.variable_rate.scene_budget import PsnrCurve, divide_budget
from edgejscc.variable_rate.tiles import RateCurve, TileAllocator

# A target PSNR selects a multiple of this CBR.
_CBR_STEP = Fraction(1, 4096)


def has_allocation_rule(manifest: Manifest) -> bool:
    """Return whether the runtime computes the model's rate map."""
    info = manifest.model_info.variable_rate
    return info is not None and info.allocation is not None


def validate_rate_options(
    manifest: Manifest, has_cbr: bool, has_roi: bool, target_psnr: float | None
) -> None:
    """Raise `InputError` if the model cannot encode any image with these options."""
    for name, is_used in ("roi", has_roi), ("target_psnr", target_psnr is not None):
        if is_used and not has_allocation_rule(manifest):
            raise InputError(f"{manifest.model} does not support `{name}`. starjscc-adaptive does.")
    if target_psnr is None:
        return
    if not 0 < target_psnr < math.inf:
        raise InputError(f"`target_psnr` must be a positive number of dB, not {target_psnr}.")
    if has_cbr:
        raise InputError("`target_psnr` selects the rate. Pass either it or `cbr`.")
    if has_roi:
        raise InputError("`target_psnr` applies to the whole image. With `roi`, pass `cbr`.")
    if not manifest.psnr_coefficients:
        raise InputError(
            "`target_psnr` needs a PSNR estimate that is fitted to these weights. Export the "
            "bundle again with `calib`, a directory of images."
        )


def get_tile_format(manifest: Manifest, header: Header, has_roi: bool = False) -> TileFormat:
    """Return the layout of the tiles of a variable-rate model's frame."""
    info = cast(VariableRateInfo, manifest.model_info.variable_rate)
    shape = header.tiling.height, header.tiling.width, manifest.bands
    return TileFormat.select(info, shape, header.tile_count, has_roi, manifest.snr_db_range[0])


def unpack_tile(
    manifest: Manifest, header: Header, symbols: Symbols
) -> tuple[TileFormat, UnpackedTile] | None:
    """Return a received tile's format and content, or None if its side information is lost.

    The checksum tells whether the side information has a region of interest.
    """
    for has_roi in (False, True) if has_allocation_rule(manifest) else (False,):
        tile_format = get_tile_format(manifest, header, has_roi)
        if (unpacked := tile_format.unpack(symbols)) is not None:
            return tile_format, unpacked
    return None


def _get_min_cbr(header: Header, tile_format: TileFormat) -> Fraction:
    run_count = header.tile_count * header.group_count
    return Fraction(run_count * tile_format.min_symbol_count, math.prod(header.shape))


def validate_budget(manifest: Manifest, header: Header, tile_format: TileFormat) -> None:
    """Raise `InputError` if a tile has too few symbols for its side information."""
    symbol_count = min(header.tile_symbol_counts) // header.group_count
    if symbol_count >= tile_format.min_symbol_count:
        return
    min_cbr, max_cbr = _get_min_cbr(header, tile_format), parse_cbr(manifest.cbr_range[1])
    if min_cbr <= header.cbr:
        remedy = "Use a profile that was encoded with the same options"
    elif min_cbr <= max_cbr:
        remedy = f"Use a `cbr` of {min(Fraction(1, math.floor(1 / min_cbr)), max_cbr)} to {max_cbr}"
    else:
        pixel_count = math.ceil(tile_format.min_symbol_count / (max_cbr * header.shape[2]))
        remedy = (
            f"Even CBR {max_cbr} needs about {pixel_count} pixels per tile: use a larger image, "
            "or a fixed-rate model such as starjscc-edge"
        )
    raise InputError(
        f"CBR {header.cbr} is too low for the side information of a {header.shape[0]}x"
        f"{header.shape[1]} image: a tile has {symbol_count} symbols and needs "
        f"{tile_format.min_symbol_count}. {remedy}."
    )


def _select_cbr(
    manifest: Manifest, header: Header, tile_format: TileFormat, curve: PsnrCurve, target: float
) -> Fraction:
    """Return the lowest CBR whose estimated PSNR is at least `target`."""
    min_cbr, max_cbr = map(parse_cbr, manifest.cbr_range)
    min_cbr = max(min_cbr, _get_min_cbr(header, tile_format))
    steps = range(math.ceil(min_cbr / _CBR_STEP), math.ceil(max_cbr / _CBR_STEP))
    candidates = [*(step * _CBR_STEP for step in steps), max_cbr]
    psnrs_db = curve.estimate_psnr([compute_symbol_budget(c, header.shape) for c in candidates])
    if psnrs_db.max() < target:
        raise InputError(
            f"No rate reaches `target_psnr` {target:g} dB for this image at an SNR of "
            f"{header.snr_db:g} dB. Use at most {math.floor(10 * psnrs_db.max()) / 10:g} dB, "
            f"the estimate at CBR {candidates[psnrs_db.argmax()]}, or a higher SNR."
        )
    return candidates[int((psnrs_db >= target).argmax())]


def _weight_curve(curve: RateCurve, weight: float, max_weight: float) -> RateCurve:
    """Scale the errors of a band group by `weight`, and raise its thresholds to match."""
    # The curve's log thresholds are 1 apart.
    indices = np.arange(len(curve.mses))
    shifted = indices - math.log(max_weight / max(weight, 1e-6 * max_weight))
    shifted[-1] = indices[-1]
    counts, mses = (np.interp(shifted, indices, v) for v in (curve.symbol_counts, curve.mses))
    return curve._replace(symbol_counts=np.rint(counts), mses=weight * mses)


def plan_frame(
    manifest: Manifest,
    header: Header,
    tile_format: TileFormat,
    allocators: Iterable[TileAllocator],
    target_psnr: float | None = None,
) -> Header:
    """Return `header` with each tile's symbol count, and with the CBR for `target_psnr`.

    `allocators` has one item for each band group of each tile. Only its rate curve is kept.
    """
    coefficients: Sequence[float] = () if target_psnr is None else manifest.psnr_coefficients
    curves: list[RateCurve] = [
        allocator.compute_rate_curve(header.snr_db, coefficients) for allocator in allocators
    ]
    if mapping := header.mapping:
        weights = [header.group_count * mapping.get_error_weight(g) for g in mapping.groups]
        pairs = zip(curves, itertools.cycle(weights))
        curves = [_weight_curve(curve, weight, max(weights)) for curve, weight in pairs]
    if target_psnr is not None:
        cbr = _select_cbr(manifest, header, tile_format, PsnrCurve(curves), target_psnr)
        header = dataclasses.replace(header, cbr=cbr)
    if len(curves) == 1:
        return header
    symbol_counts = divide_budget(curves, compute_symbol_budget(header.cbr, header.shape))
    return assign_symbol_counts(header, symbol_counts)
