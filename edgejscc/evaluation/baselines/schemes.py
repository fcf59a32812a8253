"""Spectral efficiency over AWGN, in bits per complex symbol: capacity, and 5G LDPC with QAM."""

from __future__ import annotations

import functools
import json
import math
from dataclasses import dataclass
from fractions import Fraction
from importlib import resources

from edgejscc.evaluation.baselines.amplifier import compute_amplified_snr
from edgejscc.rate import compute_noise_power
from edgejscc.records import from_json

_THRESHOLD_TOLERANCE_DB = 1e-4


@dataclass(frozen=True)
class ModulationCodingScheme:
    """Modeled as error-free at an SNR of `threshold_db` or more, and as failing below it."""

    bits_per_symbol: int
    code_rate: Fraction
    threshold_db: float

    def __str__(self) -> str:
        modulation = "QPSK" if self.bits_per_symbol == 2 else f"{2**self.bits_per_symbol}-QAM"
        return f"{modulation} {self.code_rate}"

    @property
    def efficiency(self) -> float:
        return float(self.bits_per_symbol * self.code_rate)

    def is_decodable(self, snr_db: float, back_off_db: float | None = None) -> bool:
        """Return whether `snr_db` reaches the threshold, after an amplifier at `back_off_db`."""
        return compute_amplified_snr(snr_db, back_off_db, self.bits_per_symbol) >= self.threshold_db

    def bracket_threshold(
        self, low_db: float, high_db: float, back_off_db: float | None = None
    ) -> tuple[float, ...]:
        """Return the SNRs just below and above the threshold, or none if it is out of range."""
        if self.is_decodable(low_db, back_off_db) or not self.is_decodable(high_db, back_off_db):
            return ()
        while high_db - low_db > _THRESHOLD_TOLERANCE_DB:
            middle_db = (low_db + high_db) / 2
            if self.is_decodable(middle_db, back_off_db):
                high_db = middle_db
            else:
                low_db = middle_db
        return low_db, high_db


@dataclass(frozen=True)
class Thresholds:
    """The content of `ldpc.json`. `method` describes the simulation."""

    method: str
    schemes: tuple[ModulationCodingScheme, ...]


@functools.cache
def load_thresholds() -> Thresholds:
    """Return the thresholds that were measured by `bench/ldpc_thresholds.py`."""
    text = resources.files(__package__).joinpath("ldpc.json").read_text("utf-8")
    return from_json(Thresholds, json.loads(text))


def compute_capacity(snr_db: float, back_off_db: float | None = None) -> float:
    """Return log2(1 + SNR) bits per complex symbol.

    With an amplifier at `back_off_db`, its distortion counts as noise. The result is then the
    highest of that for Gaussian symbols and for each constellation, up to its bits per symbol.
    """
    constellations: set[int | None] = {None}
    if back_off_db is not None:
        constellations |= {scheme.bits_per_symbol for scheme in load_thresholds().schemes}
    capacities = []
    for bits in constellations:
        noise_power = compute_noise_power(compute_amplified_snr(snr_db, back_off_db, bits))
        capacities.append(min(math.log2(1 + 1 / noise_power), bits or math.inf))
    return max(capacities)


def select_scheme(snr_db: float, back_off_db: float | None = None) -> ModulationCodingScheme:
    """Return the most efficient scheme that decodes at `snr_db`, or else the most robust one."""
    schemes = load_thresholds().schemes
    return max(
        (scheme for scheme in schemes if scheme.is_decodable(snr_db, back_off_db)),
        key=lambda scheme: scheme.efficiency,
        default=min(schemes, key=lambda scheme: scheme.threshold_db),
    )
