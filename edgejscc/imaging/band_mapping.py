"""Maps bands of any number and sample type to a model's channels, and back."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgejscc.errors import InputError
from edgejscc.records import from_json, to_json

MAPPING_KEY = "band_mapping"
SAMPLE_TYPES = (
    *(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("u", "")),
    *("float16", "float32", "float64"),
)
# A band's range is normalized to uint16 levels from 0 to this.
MAX_LEVEL = 65_535
GROUP_SIZE = 3
MAX_BANDS = 256
# Integers up to this are exact in float64. Larger floats are undeclared no-data values in practice.
MAX_MAGNITUDE = 2.0**53
# A band fills at least this fraction of a channel's range, whatever the units of its group.
_MIN_CHANNEL_FRACTION = 0.25
# These bound the grouping's time for hyperspectral images, whose adjacent bands are alike.
_MAX_SWEEPS, _MAX_SWAP_DISTANCE = 8, 18


def _get_float_type(dtype: np.dtype[Any]) -> type[np.floating[Any]]:
    return np.float32 if dtype.itemsize <= 2 else np.float64


def convert_to_levels(samples: NDArray[Any], low: float, span: float) -> NDArray[np.uint16]:
    """Scale `low`..`low + span` to 0..`MAX_LEVEL`, clipping other values. NaN becomes 0."""
    values = samples.astype(_get_float_type(samples.dtype))
    with np.errstate(over="ignore", invalid="ignore"):
        values -= low
        values *= MAX_LEVEL / span if span else 0
    values += 0.5
    return np.fmin(np.fmax(values, 0, out=values), MAX_LEVEL, out=values).astype(np.uint16)


@dataclass(frozen=True)
class BandMapping:
    """How a frame's bands enter the model, as `docs/link-format.md` specifies it.

    Attributes:
        dtype: The image's sample type, one of `SAMPLE_TYPES`.
        minimums: The lowest value of each band, in the image's units.
        maximums: The highest value of each band.
        groups: The 0-based bands of each run of the model. Every band is in one group.
        white_level: If set, every band's range is 0 to this, and not the data's.
        symbol_counts: For each group, the symbols of each tile. Empty for equal shares.
    """

    dtype: str
    minimums: tuple[float, ...]
    maximums: tuple[float, ...]
    groups: tuple[tuple[int, ...], ...]
    white_level: int | None = None
    symbol_counts: tuple[tuple[int, ...], ...] = ()

    @staticmethod
    def from_metadata(band_count: int, metadata: Mapping[str, Any]) -> BandMapping | None:
        """Parse the mapping of an image with `band_count` bands, or return None without one."""
        if MAPPING_KEY not in metadata:
            return None
        try:
            mapping = from_json(BandMapping, metadata[MAPPING_KEY])
            mapping._validate(band_count)
        except ValueError as error:
            raise InputError(f"The metadata's {MAPPING_KEY} is corrupt: {error}.") from error
        return mapping

    def _validate(self, band_count: int) -> None:
        if self.dtype not in SAMPLE_TYPES:
            raise ValueError(f"dtype {self.dtype[:20]} is unknown")
        bands = sorted(band for group in self.groups for band in group)
        if bands != list(range(min(band_count, MAX_BANDS))) or not all(self.groups):
            raise ValueError(f"groups must hold each of the image's {band_count} bands once")
        dtype = np.dtype(self.dtype)
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        lowest, highest = (
            max(-MAX_MAGNITUDE, float(limits.min)),
            min(MAX_MAGNITUDE, float(limits.max)),
        )
        if not len(self.minimums) == len(self.maximums) == band_count or not all(
            lowest <= low <= high <= highest
            for low, high in zip(self.minimums, self.maximums, strict=True)
        ):
            raise ValueError(f"minimums and maximums must be {band_count} ranges of {self.dtype}")

    def to_metadata(self) -> dict[str, Any]:
        """Return the entry of a frame's metadata that `from_metadata` parses."""
        return {MAPPING_KEY: to_json(self)}

    @property
    def value_range(self) -> tuple[float, float]:
        """The lowest and the highest value of all bands. Their difference is the PSNR's peak."""
        return min(self.minimums), max(self.maximums)

    @functools.cached_property
    def channel_ranges(self) -> dict[int, tuple[float, float]]:
        """For each band, the value at a channel's 0, and the span up to the channel's 1.

        The span is the geometric mean of the band's own and the largest in its group. That weights
        the bands between equal absolute and equal relative errors.
        """
        spans, ranges = np.subtract(self.maximums, self.minimums), {}
        for group in self.groups:
            largest_span = spans[list(group)].max()
            for band in group:
                span = min(np.sqrt(spans[band] * largest_span), spans[band] / _MIN_CHANNEL_FRACTION)
                ranges[band] = float(self.minimums[band] - (span - spans[band]) / 2), float(span)
        return ranges

    def convert_to_levels(self, samples: NDArray[Any]) -> NDArray[np.uint16]:
        """Scale `samples` from `value_range` to 0..`MAX_LEVEL`, for scores and for display."""
        low, high = self.value_range
        return convert_to_levels(samples, low, high - low)

    def extract_group(
        self, samples: NDArray[Any], group: Sequence[int], channel_count: int
    ) -> NDArray[np.uint16]:
        """Return the model's input for H x W x C `samples`: H x W x channels, in 0..`MAX_LEVEL`."""
        planes = {b: convert_to_levels(samples[..., b], *self.channel_ranges[b]) for b in group}
        return np.dstack([planes[band] for band in list_channel_bands(group, channel_count)])

    def restore_group(
        self, channels: NDArray[np.float32], group: Sequence[int], samples: NDArray[Any]
    ) -> None:
        """Write the model's output, channels x H x W in 0..1, to `group` of H x W x C `samples`."""
        channel_bands = np.array(list_channel_bands(group, len(channels)))
        for band in group:
            low, span = self.channel_ranges[band]
            values = channels[channel_bands == band].mean(0, _get_float_type(samples.dtype))
            values = np.clip(values * span + low, self.minimums[band], self.maximums[band])
            samples[..., band] = values if samples.dtype.kind == "f" else np.rint(values)

    def get_error_weight(self, group: Sequence[int]) -> float:
        """Return the factor from the MSE of `group`'s channels to its share of the image's MSE.

        The image's MSE is relative to the square of the PSNR's peak.
        """
        peak = self.value_range[1] - self.value_range[0]
        squared_spans = sum(self.channel_ranges[band][1] ** 2 for band in group)
        return squared_spans / (peak**2 * len(self.minimums)) if peak else 1.0


def list_channel_bands(group: Sequence[int], channel_count: int) -> list[int]:
    """Return the band in each of the model's channels. A short group repeats its first band."""
    return [group[0]] * (channel_count - len(group)) + list(group)


def select_band_groups(covariance: ArrayLike) -> tuple[tuple[int, ...], ...]:
    """Divide C bands into the fewest groups of at most `GROUP_SIZE`, given a C x C `covariance`.

    Linear analog coding of a group at a fixed power has an error proportional to the squared sum
    of its principal components' standard deviations. Starting from consecutive bands, two bands
    are exchanged while that lowers the sum over the groups. So correlated bands share a group, and
    the bands with the most detail get a group with few others.
    """
    matrix = np.asarray(covariance, np.float64)
    slots = [*range(len(matrix)), *[-1] * (-len(matrix) % GROUP_SIZE)]

    @functools.cache
    def compute_group_cost(group: frozenset[int]) -> float:
        bands = sorted(group - {-1})
        variances = np.linalg.eigvalsh(matrix[np.ix_(bands, bands)])
        return float(np.sqrt(variances.clip(min=0)).sum() ** 2) if bands else np.inf

    def compute_pair_cost(*indices: int) -> float:
        starts = (index - index % GROUP_SIZE for index in indices)
        return sum(compute_group_cost(frozenset(slots[s : s + GROUP_SIZE])) for s in starts)

    for _ in range(_MAX_SWEEPS):
        previous_slots = slots.copy()
        for first in range(len(slots)):
            next_group_start = first - first % GROUP_SIZE + GROUP_SIZE
            for second in range(next_group_start, min(first + _MAX_SWAP_DISTANCE, len(slots))):
                cost = compute_pair_cost(first, second)
                slots[first], slots[second] = slots[second], slots[first]
                if not compute_pair_cost(first, second) < cost * (1 - 1e-6):
                    slots[first], slots[second] = slots[second], slots[first]
        if slots == previous_slots:
            break
    groups = (slots[start : start + GROUP_SIZE] for start in range(0, len(slots), GROUP_SIZE))
    return tuple(tuple(band for band in group if band >= 0) for group in groups)
