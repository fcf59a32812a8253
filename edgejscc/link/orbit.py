"""One pass of a satellite in a circular orbit, over a spherical, non-rotating Earth."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgejscc.errors import InputError

EARTH_RADIUS_KM = 6371.0
EARTH_GM_KM3_S2 = 398_600.4418


@dataclass(frozen=True)
class SatellitePass:
    """The satellite rises through the elevation `mask_deg` at time 0, and reaches `peak_deg`."""

    altitude_km: float = 550.0
    peak_deg: float = 90.0
    mask_deg: float = 10.0

    def __post_init__(self) -> None:
        if not 100 <= self.altitude_km <= 40_000:
            raise InputError(f"The altitude must be 100 to 40000 km, not {self.altitude_km:g}.")
        if not 0 <= self.mask_deg < self.peak_deg <= 90:
            raise InputError(
                "A pass requires 0 <= mask < peak <= 90 degrees of elevation, "
                f"not mask={self.mask_deg:g} and peak={self.peak_deg:g}."
            )

    def __str__(self) -> str:
        return f"{self.altitude_km:g} km, {self.mask_deg:g} to {self.peak_deg:g} degrees"

    @property
    def duration_seconds(self) -> float:
        """The time above `mask_deg`."""
        mask_cosine, peak_cosine = map(self._compute_central_cosine, (self.mask_deg, self.peak_deg))
        return 2 * math.acos(min(1, mask_cosine / peak_cosine)) / self._angular_rate

    def compute_range_km(self, seconds: ArrayLike) -> NDArray[Any]:
        """Return the slant range at each time, in seconds from the start of the pass."""
        along_track_angle = self._angular_rate * (np.asarray(seconds) - self.duration_seconds / 2)
        cosine = self._compute_central_cosine(self.peak_deg) * np.cos(along_track_angle)
        radius = self._radius_km
        return np.sqrt(radius**2 + EARTH_RADIUS_KM**2 - 2 * radius * EARTH_RADIUS_KM * cosine)

    def compute_amplitude_gain(self, seconds: ArrayLike) -> NDArray[Any]:
        """Return the free-space amplitude gain at each time, relative to that at the zenith."""
        return self.altitude_km / self.compute_range_km(seconds)

    @property
    def _radius_km(self) -> float:
        return EARTH_RADIUS_KM + self.altitude_km

    @property
    def _angular_rate(self) -> float:
        return math.sqrt(EARTH_GM_KM3_S2 / self._radius_km**3)

    def _compute_central_cosine(self, elevation_deg: float) -> float:
        """Return the cosine of the geocentric angle between the station and the satellite."""
        elevation = math.radians(elevation_deg)
        angle_sum = math.acos(EARTH_RADIUS_KM / self._radius_km * math.cos(elevation))
        return math.cos(angle_sum - elevation)
