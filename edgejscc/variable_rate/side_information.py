"""The side information of a tile, and its fixed-length bit fields."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgejscc.variable_rate.rate_map import RateMap


class Quantizer(NamedTuple):
    """A uniform scalar quantizer whose first and last values are `low` and `high`."""

    bit_count: int
    low: float
    high: float

    @staticmethod
    def for_integers(value_count: int) -> Quantizer:
        """Return the shortest quantizer that represents 0 to `value_count` - 1 exactly."""
        bit_count = (value_count - 1).bit_length()
        return Quantizer(bit_count, 0, 2**bit_count - 1)

    @property
    def step(self) -> float:
        return float((self.high - self.low) / (2**self.bit_count - 1))

    def encode(self, values: ArrayLike) -> NDArray[np.uint8]:
        """Return the bits of `values`, each clamped to the range, most significant bit first."""
        offsets = np.ravel(values).astype(np.float64).clip(self.low, self.high) - self.low
        indices = np.rint(offsets / self.step).astype(np.intp)
        return (indices[:, None] >> np.arange(self.bit_count)[::-1] & 1).astype(np.uint8).ravel()

    def decode(self, bits: NDArray[np.uint8]) -> NDArray[np.float64]:
        """Return the 1-D array of the values that `bits` represent."""
        indices = bits.reshape(-1, self.bit_count) @ (1 << np.arange(self.bit_count)[::-1])
        return np.asarray(self.low + indices * self.step)

    def round(self, values: ArrayLike) -> NDArray[np.float64]:
        """Return `values` as the receiver decodes them, in a 1-D array."""
        return self.decode(self.encode(values))


LOG_GAIN = Quantizer(10, -4, 8)
LOG_THRESHOLD = Quantizer(6, -14, 0)
BAND_MEAN = Quantizer(8, 0, 1)
STATISTIC = Quantizer(6, -16, -1)
STATISTIC_COUNT = 4
FLAG = Quantizer.for_integers(2)


@dataclass(frozen=True)
class SideInformation:
    """What the decoder needs besides the code.

    A model without an allocation rule transmits only `rate_map` and `log_gain`.

    Attributes:
        rate_map: Cell rows x cell columns.
        log_gain: The natural logarithm of the factor that gave the code unit power.
        log_threshold: The water level of the allocation.
        band_means: Shape (C,), in 0..1. The graphs subtract and restore them.
        statistics: Shape (`STATISTIC_COUNT`,), from which the decoder estimates the PSNR.
        is_constant: Every pixel equals `band_means`, so the decoder ignores the code.
        roi_cells: Bool of the shape of `rate_map`, or None without a region of interest.
    """

    rate_map: RateMap
    log_gain: float = 0.0
    log_threshold: float = 0.0
    band_means: NDArray[Any] | None = None
    statistics: NDArray[Any] | None = None
    is_constant: bool = False
    roi_cells: NDArray[np.bool_] | None = None
