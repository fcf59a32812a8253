"""Rate and SNR arithmetic.

The channel bandwidth ratio (CBR) is the number of complex symbols transmitted, divided by the
number of source values, C * H * W.
"""

from __future__ import annotations

import math
import re
from fractions import Fraction

from edgejscc.errors import InputError

Ratio = Fraction | str | float
MAX_SNR_DB = 300
# Exponents and digits are bounded, since Fraction("1e999999999") would not return.
_RATIO = re.compile(r"\d{1,30}/\d{1,30}|(\d{1,30}\.?\d{0,30}|\.\d{1,30})([eE][-+]?\d{1,2})?")


def ceil_divide(dividend: int, divisor: int) -> int:
    """Return `dividend / divisor` rounded up, in exact integer arithmetic."""
    return -(-dividend // divisor)


def parse_cbr(value: Ratio) -> Fraction:
    """Return an exact ratio from `"1/6"`, `"0.125"`, a Fraction, or a float such as `1 / 6`."""
    try:
        if isinstance(value, str):
            text = "".join(value.split())
            if not _RATIO.fullmatch(text):
                raise ValueError(text)
            ratio = Fraction(text)
        elif isinstance(value, Fraction):
            ratio = value
        else:
            # The float 1 / 6 is slightly below one sixth, which would lower the budget by a symbol.
            ratio = Fraction(float(value)).limit_denominator(100_000)
    except (ValueError, TypeError, ZeroDivisionError, OverflowError):
        raise InputError(f"'{value}' is not a CBR. Write a ratio such as 1/6 or 0.125.") from None
    if ratio <= 0:
        raise InputError(f"The CBR must be above 0, not {value}.")
    return ratio


def validate_cbr(value: Ratio, trained_range: tuple[str, str]) -> Fraction:
    """Return `parse_cbr(value)`. Raises `InputError` outside the inclusive `trained_range`."""
    cbr, (low, high) = parse_cbr(value), trained_range
    if not Fraction(low) <= cbr <= Fraction(high):
        allowed = low if low == high else f"{low} to {high}"
        raise InputError(f"CBR {value} is outside the trained range. Use {allowed}.")
    return cbr


def clamp_cbr(value: Ratio, trained_range: tuple[str, str]) -> Fraction:
    """Return the CBR in the inclusive `trained_range` that is nearest to `value`."""
    return min(max(parse_cbr(value), Fraction(trained_range[0])), Fraction(trained_range[1]))


def compute_symbol_budget(cbr: Fraction, shape: tuple[int, ...]) -> int:
    """Return k = floor(CBR * C * H * W), the maximum symbol count for an image of `shape`."""
    return math.floor(cbr * math.prod(shape))


def validate_snr(snr_db: float) -> float:
    """Return `snr_db` as a float. Raises `InputError` unless it is within `MAX_SNR_DB` of 0."""
    try:
        value = float(snr_db)
    except (TypeError, ValueError):
        value = math.nan
    if not abs(value) <= MAX_SNR_DB:
        raise InputError(
            f"The SNR must be a number from -{MAX_SNR_DB} to {MAX_SNR_DB} dB, not {snr_db}."
        )
    return value


def compute_noise_power(snr_db: float) -> float:
    """Return the noise power per complex symbol, for a signal power of 1."""
    return 10 ** (-validate_snr(snr_db) / 10)
