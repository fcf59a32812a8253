"""Conversion between symbols and interleaved I/Q samples."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgejscc.errors import InputError
from edgejscc.link.frame import Symbols

DEFAULT_CHUNK_SAMPLES = 2**16


class _SampleType(NamedTuple):
    sigmf_datatype: str
    dtype: str
    full_scale: int
    back_off_db: float


# At 9 dB, I and Q saturate at 4 standard deviations, which minimizes the 8-bit quantization error.
SAMPLE_TYPES = {
    "cf32": _SampleType("cf32_le", "<f4", 1, 0.0),
    "cf64": _SampleType("cf64_le", "<f8", 1, 0.0),
    "ci32": _SampleType("ci32_le", "<i4", 2**31 - 1, 12.0),
    "ci16": _SampleType("ci16_le", "<i2", 32767, 12.0),
    "ci8": _SampleType("ci8", "i1", 127, 9.0),
    "cu32": _SampleType("cu32_le", "<u4", 2**31 - 1, 12.0),
    "cu16": _SampleType("cu16_le", "<u2", 32767, 12.0),
    "cu8": _SampleType("cu8", "u1", 127, 9.0),
}
SAMPLE_TYPES |= {
    f"{name}_be": spec._replace(sigmf_datatype=f"{name}_be", dtype=spec.dtype.replace("<", ">"))
    for name, spec in SAMPLE_TYPES.items()
    if spec.dtype.startswith("<")
}
NAMES_BY_DATATYPE = {spec.sigmf_datatype: name for name, spec in SAMPLE_TYPES.items()}
# The names that SigMF, SoapySDR, UHD and GNU Radio use for the same formats.
_NAMES_BY_SYNONYM = NAMES_BY_DATATYPE | {
    **{"cs8": "ci8", "cs16": "ci16", "cs32": "ci32"},
    **{"sc8": "ci8", "sc16": "ci16", "fc32": "cf32", "fc64": "cf64"},
    "cfile": "cf32",
}


def get_suffix_format(path: Path) -> str | None:
    """Return the name of the sample format that a suffix such as .cu8 denotes, or None."""
    name = _normalize_name(path.suffix[1:])
    return name if name in SAMPLE_TYPES else None


def _normalize_name(name: str) -> str:
    return _NAMES_BY_SYNONYM.get(name.lower(), name.lower())


@dataclass(frozen=True)
class SampleFormat:
    """The storage format of I/Q samples.

    Attributes:
        name: A key of `SAMPLE_TYPES`.
        back_off_db: How far the RMS of unit-power symbols is below the full scale of I or Q.
    """

    name: str
    back_off_db: float

    def __post_init__(self) -> None:
        if self.name not in SAMPLE_TYPES:
            raise InputError(
                f"Unknown sample format '{self.name}'. Use one of: {', '.join(SAMPLE_TYPES)}."
            )
        if not 0 <= self.back_off_db <= 60:
            raise InputError(f"The back-off must be 0 to 60 dB, not {self.back_off_db:g}.")

    @staticmethod
    def from_name(name: str, back_off_db: float | None = None) -> SampleFormat:
        """Return the format `name`, with its default back-off if `back_off_db` is None."""
        name = _normalize_name(name)
        if back_off_db is None:
            back_off_db = SAMPLE_TYPES[name].back_off_db if name in SAMPLE_TYPES else 0
        return SampleFormat(name, back_off_db)

    def override(self, name: str | None, back_off_db: float | None = None) -> SampleFormat:
        """Apply the arguments that are not None. A different `name` resets the back-off."""
        if name and _normalize_name(name) != self.name:
            return SampleFormat.from_name(name, back_off_db)
        return self if back_off_db is None else SampleFormat(self.name, back_off_db)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of one I or Q value."""
        return np.dtype(SAMPLE_TYPES[self.name].dtype)

    @property
    def sample_bytes(self) -> int:
        return 2 * self.dtype.itemsize

    @property
    def scale(self) -> float:
        """The stored value of an amplitude of 1."""
        return SAMPLE_TYPES[self.name].full_scale * 10 ** (-self.back_off_db / 20)

    @property
    def zero_level(self) -> int:
        """The stored value of an amplitude of 0. It is an integer, so erasures stay exact."""
        return SAMPLE_TYPES[self.name].full_scale + 1 if self.dtype.kind == "u" else 0

    def read(self, file: IO[bytes], count: int) -> Symbols:
        """Read up to `count` complete samples, as complex64 at the scale of the symbols."""
        content = file.read(count * self.sample_bytes)
        values = np.frombuffer(content, self.dtype, len(content) // self.sample_bytes * 2)
        if self.zero_level:
            # Inverting the top bit converts offset binary to two's complement.
            values = (values ^ self.dtype.type(self.zero_level)).view(f"i{self.dtype.itemsize}")
        if values.dtype != np.float32 or self.scale != 1:
            with np.errstate(over="ignore", invalid="ignore"):
                values = np.multiply(values, np.float32(1 / self.scale), dtype=np.float32)
        return values.view(np.complex64)


DEFAULT_SAMPLE_FORMAT = SampleFormat.from_name("cf32")


class SampleReader:
    """Reads samples in `sample_format` sequentially from `file`, which may be a pipe."""

    def __init__(self, file: IO[bytes], sample_format: SampleFormat) -> None:
        self._file, self.format = file, sample_format

    def read(self, count: int) -> Symbols:
        """Return the next `count` samples as complex64, or fewer at the end of the input."""
        return self.format.read(self._file, count)

    def read_chunks(self, count: int = DEFAULT_CHUNK_SAMPLES) -> Iterator[Symbols]:
        """Yield the remaining samples, `count` at a time."""
        while (samples := self.read(count)).size:
            yield samples


class Quantizer:
    """Converts symbols to `sample_format`, with saturation, and accumulates their statistics."""

    def __init__(self, sample_format: SampleFormat) -> None:
        self.format = sample_format
        self.symbol_count = self._clipped_count = 0
        self._energy = self._peak = 0.0

    def __call__(self, symbols: Symbols) -> NDArray[Any]:
        """Map complex64 of shape (n,) to interleaved I and Q values of shape (2n,)."""
        amplitudes = np.abs(symbols)
        peak = float(amplitudes.max(initial=0))
        self.symbol_count += symbols.size
        self._energy += float(np.einsum("i,i->", amplitudes, amplitudes))
        self._peak = max(self._peak, peak)
        values, scale = symbols.view(np.float32), self.format.scale
        is_integer = self.format.dtype.kind != "f"
        if is_integer and self.format.dtype.itemsize == 4:
            values = values.astype(np.float64)  # float32 rounds the full scale up, out of range
        if scale != 1:
            values = values * values.dtype.type(scale)
        if is_integer:
            limit = SAMPLE_TYPES[self.format.name].full_scale
            np.rint(values, out=values)
            if not peak * scale <= limit:
                # The view joins the flags of I and Q, so that a symbol counts once.
                is_clipped = (np.abs(values) > limit).view(np.uint16)
                self._clipped_count += int(np.count_nonzero(is_clipped))
                np.clip(values, -limit, limit, out=values)
            if self.format.zero_level:
                values += self.format.zero_level
        return values.astype(self.format.dtype, copy=False)

    def make_report(self) -> dict[str, Any]:
        """Return the report fields. The PAPR is measured before saturation and pulse shaping."""
        papr_db = None
        if 0 < self._energy < math.inf:
            papr_db = 10 * math.log10(self._peak**2 * self.symbol_count / self._energy)
        return {
            "format": self.format.name,
            "back_off_db": self.format.back_off_db,
            "papr_db": papr_db,
            "clipped_share": self._clipped_count / max(1, self.symbol_count),
        }
