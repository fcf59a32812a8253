"""Selects the CBRs at which each bundle of an evaluation runs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction

from edgejscc.bundle import Manifest
from edgejscc.imaging.rasters import SourceImage
from edgejscc.link.frame import Header
from edgejscc.rate import clamp_cbr, validate_cbr
from edgejscc.runtime.encoder import Encoder
from edgejscc.runtime.variable_rate import get_tile_format

# The relative error of the fraction that represents a measured CBR.
_CBR_ROUNDING_TOLERANCE = 0.001


def has_side_information(manifest: Manifest) -> bool:
    """Return whether the model's tiles contain side information."""
    return bool(manifest.model_info.variable_rate or manifest.model_info.side_symbol_count)


def count_side_symbols(manifest: Manifest, header: Header) -> int:
    """Return how many of `header.symbol_count` symbols carry side information."""
    info = manifest.model_info
    layout = get_tile_format(manifest, header) if info.variable_rate else info
    return layout.side_symbol_count * header.tile_count * header.group_count


def measure_own_cbr(
    encoder: Encoder, sources: Iterable[SourceImage], snr_db: float, free_side_information: bool
) -> Fraction:
    """Return the CBR that a model selects for `sources` at `snr_db`, as a simple fraction."""
    symbol_count = value_count = 0
    for source in sources:
        header = encoder.encode(
            source.pixels, snr_db, None, source.white_level, source.metadata, warn=False
        ).header
        free_count = count_side_symbols(encoder.manifest, header) if free_side_information else 0
        symbol_count += header.symbol_count - free_count
        value_count += math.prod(header.shape)
    cbr = Fraction(max(symbol_count, 1), value_count)
    fractions = (cbr.limit_denominator(2**exponent) for exponent in itertools.count())
    return next(f for f in fractions if abs(f - cbr) <= _CBR_ROUNDING_TOLERANCE * cbr)


def select_cbrs(
    manifests: Sequence[Manifest],
    own_cbrs: Sequence[Fraction | None],
    requested_cbrs: Sequence[Fraction],
    default_cbrs: Sequence[Fraction],
) -> tuple[tuple[Fraction, ...], list[list[Fraction]]]:
    """Return the CBRs of the grid, and those at which each model runs.

    A model that supports none of the requested CBRs adds its own to the grid, so that the other
    systems are also measured at that rate.

    Args:
        manifests: The models.
        own_cbrs: The result of `measure_own_cbr` for each model that selects its rate, else None.
        requested_cbrs: The user's rates.
        default_cbrs: The task's rates, which apply if `requested_cbrs` is empty.

    Raises:
        InputError: If a requested CBR is outside the range of every model with a settable rate.
    """
    ranges = [m.cbr_range for m, own in zip(manifests, own_cbrs, strict=True) if own is None]

    def select_supported(cbrs: Sequence[Fraction], *ranges: tuple[str, str]) -> list[Fraction]:
        return [cbr for cbr in cbrs if any(clamp_cbr(cbr, limits) == cbr for limits in ranges)]

    for cbr in requested_cbrs:
        if ranges and not select_supported([cbr], *ranges):
            validate_cbr(cbr, ranges[0])
    cbrs = list(requested_cbrs) or select_supported(default_cbrs, *ranges)
    added_cbrs = [
        own_cbr or Fraction(manifest.default_cbr)
        for manifest, own_cbr in zip(manifests, own_cbrs, strict=True)
        if own_cbr or not select_supported(cbrs, manifest.cbr_range)
    ]
    grid = tuple(dict.fromkeys([*cbrs, *added_cbrs]))
    return grid, [
        [own_cbr] if own_cbr else select_supported(grid, manifest.cbr_range)
        for manifest, own_cbr in zip(manifests, own_cbrs, strict=True)
    ]
