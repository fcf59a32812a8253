"""A simulated radio path for testing the modem. It shares no code with `edgejscc`."""

from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage, signal


@dataclass(frozen=True)
class Radio:
    """The path from a transmitted waveform to a recording.

    Rates are in Hz. `snr_db` is per symbol, `delay` is in received samples, and `dc_db` is
    relative to the signal's power. `carrier_offset` is a fraction of the symbol rate.
    """

    snr_db: float = 10.0
    symbol_rate: float = 100e3
    transmit_rate: float = 400e3
    receive_rate: float = 400e3
    delay: float = 0.0
    clock_ppm: float = 0.0
    carrier_offset: float = 0.0
    doppler_rate: float = 0.0
    dc_db: float = -np.inf
    is_inverted: bool = False
    use_8_bits: bool = False

    def record(self, waveform, rng, signal_power=None):
        """Return the complex64 recording of `waveform`, with 3,000 samples of noise after it."""
        signal_power = signal_power or np.mean(np.abs(waveform) ** 2)
        step = self.transmit_rate / self.receive_rate / (1 + self.clock_ppm * 1e-6)
        sample_count = int(self.delay + waveform.size / step) + 3000
        # Oversample by zero padding the spectrum, then interpolate with a cubic spline.
        factor = int(np.ceil(8 * self.symbol_rate / self.transmit_rate))
        padded = np.pad(waveform, (0, fft.next_fast_len(waveform.size + 64) - waveform.size))
        dense = signal.resample(padded / np.sqrt(signal_power), factor * padded.size)
        positions = (np.arange(sample_count) - self.delay) * step * factor
        samples = ndimage.map_coordinates(dense, [positions], order=3).astype(np.complex128)
        seconds = np.arange(sample_count) / self.receive_rate
        frequency = self.carrier_offset * self.symbol_rate + self.doppler_rate * seconds / 2
        samples *= np.exp(2j * np.pi * (frequency * seconds + rng.random()))
        noise_power = 10 ** (-self.snr_db / 10) * self.receive_rate / self.symbol_rate
        samples += rng.normal(0, np.sqrt(noise_power / 2), 2 * sample_count).view(np.complex128)
        samples += 10 ** (self.dc_db / 20) * np.exp(2j * np.pi * rng.random())
        if self.is_inverted:
            samples = samples.imag + 1j * samples.real
        if self.use_8_bits:
            # An automatic gain control holds the RMS 12 dB under full scale.
            values = samples.view(np.float64) * (32 / np.sqrt(1 + noise_power))
            unsigned = np.clip(np.rint(values + 127.5), 0, 255).astype(np.uint8)
            samples = ((unsigned - 127.5) / 127.5).view(np.complex128)
        return samples.astype(np.complex64)


def draw_impaired_radio(snr_db, rng, **overrides):
    """Return a `Radio` with every impairment at its specified limit, and random signs."""
    signs = rng.choice([-1, 1], 3)
    settings = {
        "delay": rng.uniform(0, 20_000),
        "clock_ppm": 50 * signs[0],
        "carrier_offset": 0.1 * signs[1],
        "doppler_rate": 600 * signs[2],
        "dc_db": -10,
        "is_inverted": True,
        "use_8_bits": True,
    }
    return Radio(snr_db, **settings | overrides)
