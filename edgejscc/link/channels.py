"""Channel models for complex symbols of unit power: y = gain * (h * x + noise)."""

from __future__ import annotations

import cmath
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.errors import InputError
from edgejscc.link import impairments
from edgejscc.link.frame import Symbols
from edgejscc.link.modem.filters import generate_phasors
from edgejscc.link.orbit import SatellitePass
from edgejscc.rate import compute_noise_power

PACKET_SYMBOLS = 256
# By setting name: its value when written without "=" (None if it needs one), minimum and maximum.
_SETTINGS: dict[str, tuple[float | None, float, float]] = {
    "awgn": (0, 0, 0),
    "rayleigh": (0, 0, 0),
    "rician": (10, -60, 60),
    "block": (None, 1, 1e12),
    "offset": (None, -0.5, 0.5),
    "gain": (None, -120, 120),
    "phase": (None, -360, 360),
    "loss": (None, 0, 1),
    "cut": (None, 0, 1),
    "leo": (SatellitePass.altitude_km, 100, 40_000),
    "peak": (None, 0, 90),
    "mask": (None, 0, 90),
    "at": (None, 0, 1e6),
    "amp": (None, -20, 60),
    "delay": (None, 0, 1e6),
    "clock": (None, -impairments.MAX_CLOCK_OFFSET_PPM, impairments.MAX_CLOCK_OFFSET_PPM),
    "doppler": (None, -1e9, 1e9),
    "dc": (None, -120, 60),
    "swap": (0, 0, 0),
}


def awgn(symbols: Symbols, snr_db: float, rng: np.random.Generator) -> Symbols:
    """Return `symbols` plus white Gaussian noise, as a new complex64 array.

    Args:
        symbols: Complex, of shape (n,), with a mean power of 1.
        snr_db: Sets the noise power to 10^(-SNR/10) per symbol, divided equally between I and Q.
        rng: The source of the noise.
    """
    noise = rng.standard_normal(2 * symbols.size, dtype=np.float32).view(np.complex64)
    noise *= np.float32(np.sqrt(compute_noise_power(snr_db) / 2))
    noise += symbols
    return noise


def draw_fading_gains(count: int, k_factor: float, rng: np.random.Generator) -> Symbols:
    """Draw `count` Rician gains sqrt(K / (K + 1)) + CN(0, 1 / (K + 1)). K = 0 is Rayleigh."""
    line_of_sight = np.full(count, math.sqrt(k_factor / (k_factor + 1)), np.complex64)
    return awgn(line_of_sight, 10 * math.log10(k_factor + 1), rng)


@dataclass(frozen=True)
class Channel:
    """The impairments other than noise. `parse_channel` builds one from a spec.

    Attributes:
        spec: The normalized spec, for reports.
        k_factor: The linear Rician K factor, 0 for Rayleigh fading, or None for no fading.
        block_symbols: The length of a fading block.
        cycles_per_symbol: The carrier frequency offset.
        gain_db: The receiver's gain, which scales signal and noise equally.
        phase_deg: The receiver's phase offset.
        packet_loss: The probability that a packet of `PACKET_SYMBOLS` is erased.
        received_fraction: The fraction of the first frame after which reception ends.
        orbit: The satellite pass that sets the free-space loss, if any.
        start_seconds: The frame's start within the pass. None draws it from the seed.
        symbol_rate: Symbols per second. Required with `orbit` and `doppler_rate`.
        amplifier_back_off_db: The amplifier's saturated power over the signal's mean power, or
            None for a linear transmitter.
        delay_symbols: The time before the first symbol. It may be fractional.
        clock_offset_ppm: The excess of the receiver's sample rate over the nominal one.
        doppler_rate: The change of the carrier frequency offset, in Hz per second.
        dc_db: The power of the receiver's DC offset relative to the signal's, or None.
        is_swapped: Whether the receiver exchanges I and Q, which inverts the spectrum.
    """

    spec: str = "awgn"
    k_factor: float | None = None
    block_symbols: int = 4096
    cycles_per_symbol: float = 0.0
    gain_db: float = 0.0
    phase_deg: float = 0.0
    packet_loss: float = 0.0
    received_fraction: float = 1.0
    orbit: SatellitePass | None = None
    start_seconds: float | None = None
    symbol_rate: float | None = None
    amplifier_back_off_db: float | None = None
    delay_symbols: float = 0.0
    clock_offset_ppm: float = 0.0
    doppler_rate: float = 0.0
    dc_db: float | None = None
    is_swapped: bool = False

    def __post_init__(self) -> None:
        validate_symbol_rate(self.symbol_rate)
        if self.orbit and self.symbol_rate is None:
            raise InputError(
                "A LEO pass requires `symbol_rate`, which sets the time of each symbol."
            )
        if self.doppler_rate and self.symbol_rate is None:
            raise InputError("The channel setting 'doppler', in Hz/s, requires `symbol_rate`.")

    def __str__(self) -> str:
        return "AWGN" if self.is_awgn else self.spec

    @property
    def is_awgn(self) -> bool:
        """Whether noise is the only impairment."""
        return self.amplifier_back_off_db is None and self.is_awgn_after_amplifier

    @property
    def is_awgn_after_amplifier(self) -> bool:
        """Whether noise and the amplifier are the only impairments."""
        carrier = (self.cycles_per_symbol, self.doppler_rate, self.gain_db, self.phase_deg)
        return (
            self.k_factor is None
            and self.dc_db is None
            and self.received_fraction == 1
            and not (self.orbit or self.packet_loss or self.is_swapped or self.requires_waveform)
            and not any(carrier)
        )

    @property
    def requires_waveform(self) -> bool:
        """Whether the channel changes the sampling instants, which symbols cannot represent."""
        return bool(self.delay_symbols or self.clock_offset_ppm)


def validate_symbol_rate(symbol_rate: float | None) -> None:
    """Raise `InputError` unless `symbol_rate` is None or 1 to 1e12 symbols per second."""
    if symbol_rate is not None and not 1 <= symbol_rate <= 1e12:
        raise InputError(f"The symbol rate must be 1 to 1e12 per second, not {symbol_rate:g}.")


def parse_channel(spec: str, symbol_rate: float | None = None) -> Channel:
    """Build a channel from a spec.

    Args:
        spec: Comma-separated settings (`docs/link.md`), such as "rician=6,block=2048,loss=5%".
        symbol_rate: Symbols per second. Required by the settings "leo" and "doppler".

    Raises:
        InputError: If a setting is unknown, out of range, repeated, or lacks its prerequisite.
    """
    parts = "".join(spec.lower().split()).split(",")
    settings = dict(map(_parse_setting, parts))
    if len(settings) < len(parts) or {"rayleigh", "rician"} <= settings.keys():
        raise InputError(f"The channel '{spec}' repeats a setting, or has two fading models.")
    k_factor = 0.0 if "rayleigh" in settings else None
    if "rician" in settings:
        k_factor = 10 ** (settings["rician"] / 10)
    if "block" in settings and k_factor is None:
        raise InputError("The channel setting 'block' requires 'rayleigh' or 'rician'.")
    orbit = None
    if "leo" in settings:
        orbit = SatellitePass(
            settings["leo"],
            settings.get("peak", SatellitePass.peak_deg),
            settings.get("mask", SatellitePass.mask_deg),
        )
    elif settings.keys() & {"peak", "mask", "at"}:
        raise InputError("The channel settings 'peak', 'mask' and 'at' require 'leo'.")
    return Channel(
        spec=",".join(parts),
        k_factor=k_factor,
        block_symbols=int(settings.get("block", Channel.block_symbols)),
        cycles_per_symbol=settings.get("offset", 0.0),
        gain_db=settings.get("gain", 0.0),
        phase_deg=settings.get("phase", 0.0),
        packet_loss=settings.get("loss", 0.0),
        received_fraction=settings.get("cut", 1.0),
        orbit=orbit,
        start_seconds=settings.get("at"),
        symbol_rate=symbol_rate,
        amplifier_back_off_db=settings.get("amp"),
        delay_symbols=settings.get("delay", 0.0),
        clock_offset_ppm=settings.get("clock", 0.0),
        doppler_rate=settings.get("doppler", 0.0),
        dc_db=settings.get("dc"),
        is_swapped="swap" in settings,
    )


def _parse_setting(part: str) -> tuple[str, float]:
    name, equals, text = part.partition("=")
    if name not in _SETTINGS:
        raise InputError(f"Unknown channel setting '{name}'. Use one of: {', '.join(_SETTINGS)}.")
    default, minimum, maximum = _SETTINGS[name]
    if not equals and default is not None:
        return name, default
    if minimum == maximum:
        raise InputError(f"The channel setting '{name}' takes no value.")
    try:
        value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        value = math.nan
    if not minimum <= value <= maximum:
        raise InputError(
            f"Write the channel's '{part}' as {name}=X, with X from {minimum:g} to {maximum:g}."
        )
    return name, value


class _BlockRandomProcess:
    """A random process that is constant within blocks, independent of how it is chunked."""

    def __init__(self, block_length: int, draw: Callable[[int], NDArray[Any]]) -> None:
        self._block_length, self._draw = block_length, draw
        self._last_value, self._last_block = draw(1), 0

    def sample(self, positions: NDArray[np.int64]) -> NDArray[Any]:
        """Return the values at ascending `positions`, which follow those of the previous call."""
        blocks = positions // self._block_length - self._last_block
        values = np.concatenate([self._last_value, self._draw(int(blocks[-1]))])
        self._last_value, self._last_block = values[-1:], self._last_block + int(blocks[-1])
        return values[blocks]


class ChannelSimulator:
    """One realization of a channel, applied to consecutive chunks of symbols or of a waveform.

    Args:
        channel: The impairments other than noise.
        snr_db: The SNR at a fading gain of 1, and at the zenith of a pass.
        frame_length: The number of symbols in the first frame, which "cut" and "leo" refer to.
        seed: Seeds every random process. None draws a new realization.
        samples_per_symbol: That of a waveform of unit power, or None for symbols. The SNR is per
            symbol in both cases, and lengths are in symbols.
    """

    def __init__(
        self,
        channel: Channel,
        snr_db: float,
        frame_length: int,
        seed: int | None,
        samples_per_symbol: float | None = None,
    ) -> None:
        self.channel, self.snr_db = channel, snr_db
        self._is_waveform = samples_per_symbol is not None
        self._oversampling = oversampling = samples_per_symbol or 1
        self.sample_snr_db = snr_db - 10 * math.log10(oversampling)
        self._noise_rng = np.random.default_rng(seed)
        child_seeds = np.random.SeedSequence(seed).spawn(3)
        fading_rng, loss_rng, start_rng = map(np.random.default_rng, child_seeds)
        k_factor = channel.k_factor or 0.0
        self._fading = _BlockRandomProcess(
            channel.block_symbols, lambda count: draw_fading_gains(count, k_factor, fading_rng)
        )
        self._packet_loss = _BlockRandomProcess(
            PACKET_SYMBOLS, lambda count: loss_rng.random(count) < channel.packet_loss
        )
        self._position, self._end_position = 0, sys.maxsize
        if channel.received_fraction < 1:
            received_length = channel.delay_symbols + channel.received_fraction * frame_length
            self._end_position = round(received_length * oversampling)
        self.start_seconds = channel.start_seconds or 0.0
        if channel.orbit and channel.symbol_rate:
            duration = channel.orbit.duration_seconds
            if channel.start_seconds is None:
                latest_start = max(0, duration - frame_length / channel.symbol_rate)
                self.start_seconds = start_rng.uniform(0, latest_start)
            sample_rate = channel.symbol_rate * oversampling
            visible_count = math.ceil((duration - self.start_seconds) * sample_rate)
            self._end_position = min(self._end_position, max(0, visible_count))

    def apply_to_stream(self, chunks: Iterable[Symbols]) -> Iterator[Symbols]:
        """Run `apply` on each chunk. For a waveform, also apply the delay and the clock offset."""
        channel = self.channel
        if channel.requires_waveform:
            if not self._is_waveform:
                raise InputError(
                    "The channel settings 'delay' and 'clock' need a waveform. "
                    "Encode with `symbol_rate` and `sample_rate`."
                )
            delay = channel.delay_symbols * self._oversampling
            chunks = impairments.apply_timing_error(chunks, delay, channel.clock_offset_ppm)
        return map(self.apply, chunks)

    def apply(self, symbols: Symbols) -> Symbols:
        """Return the received samples. Erased packets are 0, and the end of reception truncates."""
        channel = self.channel
        if channel.is_awgn:
            return awgn(symbols, self.sample_snr_db, self._noise_rng)
        received = self.apply_with_gains(symbols)[0]
        if channel.dc_db is not None:
            received[received != 0] += np.float32(10 ** (channel.dc_db / 20))
        if channel.is_swapped:
            received = np.complex64(1j) * received.conj()
        receiver_gain = cmath.rect(10 ** (channel.gain_db / 20), math.radians(channel.phase_deg))
        return received * np.complex64(receiver_gain)

    def apply_with_gains(self, symbols: Symbols) -> tuple[Symbols, Symbols]:
        """Return h * x + noise and h, for a receiver with perfect channel state information."""
        channel = self.channel
        symbols = symbols[: max(0, self._end_position - self._position)]
        times = np.arange(self._position, self._position + symbols.size) / self._oversampling
        positions = times.astype(np.int64)
        self._position += symbols.size
        gains = np.ones(symbols.size, np.complex64)
        if symbols.size == 0:
            return gains, gains
        if channel.k_factor is not None:
            gains *= self._fading.sample(positions)
        if channel.cycles_per_symbol:
            gains *= np.exp(2j * np.pi * channel.cycles_per_symbol * times)
        if channel.doppler_rate and channel.symbol_rate:
            gains *= generate_phasors(channel.doppler_rate / 2 * (times / channel.symbol_rate) ** 2)
        if channel.orbit and channel.symbol_rate:
            seconds = self.start_seconds + times / channel.symbol_rate
            gains *= channel.orbit.compute_amplitude_gain(seconds)
        amplified = self._amplify(symbols)
        received = awgn(gains * amplified, self.sample_snr_db, self._noise_rng)
        if amplified is not symbols:
            gains *= impairments.compute_linear_gain(symbols, amplified)
        if channel.packet_loss:
            is_lost = self._packet_loss.sample(positions)
            received[is_lost] = gains[is_lost] = 0
        return received, gains

    def _amplify(self, samples: Symbols) -> Symbols:
        if (back_off_db := self.channel.amplifier_back_off_db) is None:
            return samples
        if self._is_waveform:
            return impairments.amplify(samples, back_off_db)
        return np.concatenate(list(impairments.amplify_symbols([samples], back_off_db)))


def compute_airtime(
    symbol_count: int, symbol_rate: float, orbit: SatellitePass | None = None
) -> dict[str, Any]:
    """Return the report fields for a frame's duration, and for the frames that fit in a pass.

    Args:
        symbol_count: The frame's transmitted symbols.
        symbol_rate: Symbols per second.
        orbit: The pass. Without one, its fields are None.
    """
    validate_symbol_rate(symbol_rate)
    seconds = max(1, symbol_count) / symbol_rate
    return {
        "airtime_s": seconds,
        "images_per_pass": math.floor(orbit.duration_seconds / seconds) if orbit else None,
        "pass_s": orbit.duration_seconds if orbit else None,
        "pass": str(orbit) if orbit else None,
    }
