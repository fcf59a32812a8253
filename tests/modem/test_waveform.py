import numpy as np
import pytest
from scipy import signal

from edgejscc.errors import InputError
from edgejscc.link import impairments
from edgejscc.link.modem.filters import PULSE_HALF_SPAN
from edgejscc.link.modem.modulator import modulate, reduce_peaks, shape_symbols


def join_chunks(chunks):
    return np.concatenate(list(chunks))


def compute_power_db(samples):
    return 10 * np.log10(np.mean(np.abs(samples) ** 2))


@pytest.fixture
def symbols(rng):
    return rng.normal(0, 0.5**0.5, 40_000).astype("f4").view("c8")


@pytest.mark.parametrize("samples_per_symbol", [2, 2.4, 4, 10.24])
def test_waveform_has_the_specified_power_and_spectrum(symbols, samples_per_symbol):
    waveform = join_chunks(modulate([symbols], samples_per_symbol))
    expected_size = (symbols.size + 2 * PULSE_HALF_SPAN) * samples_per_symbol
    assert waveform.size == pytest.approx(expected_size, abs=1)
    assert compute_power_db(waveform) == pytest.approx(-12, abs=0.1)
    frequencies, density = signal.welch(waveform, samples_per_symbol, return_onesided=False)
    passband = density[np.abs(frequencies) < 0.35].mean()
    assert density[np.abs(frequencies) > 0.75].max() < 1e-4 * passband
    # A raised cosine of roll-off 0.25 passes 0.5 of the power at 0.5 cycles per symbol.
    edge = density[np.abs(np.abs(frequencies) - 0.5) < 0.04].mean()
    assert edge / passband == pytest.approx(0.5, abs=0.1)


def test_waveform_never_exceeds_full_scale(symbols):
    assert np.abs(join_chunks(modulate([symbols], 4, back_off_db=0))).max() <= 1


@pytest.mark.parametrize(
    "transform",
    [
        lambda chunks: modulate(chunks, 2.4, peak_limit_db=5),
        lambda chunks: impairments.amplify_symbols(chunks, 3),
        lambda chunks: impairments.apply_timing_error(chunks, 40.3, -900),
    ],
)
def test_chunk_boundaries_have_no_effect(symbols, rng, transform):
    chunks = np.split(symbols, [0, 1, 2, *np.sort(rng.integers(2, symbols.size, 30))])
    expected = join_chunks(transform([symbols]))
    np.testing.assert_allclose(join_chunks(transform(chunks)), expected, atol=1e-4)


def test_peak_reduction_approaches_its_limit(symbols):
    reduced = join_chunks(reduce_peaks([symbols], 6))
    assert 20 * np.log10(np.abs(shape_symbols(symbols)).max()) > 9
    assert 20 * np.log10(np.abs(shape_symbols(reduced)).max()) < 6.6
    assert compute_power_db(reduced - symbols) < -20


def test_amplifier_follows_rapp_model(symbols):
    output = impairments.amplify(np.array([1e-3j, 2, -1e4], "c8"), 20 * np.log10(2))
    np.testing.assert_allclose(output, [1e-3j, 2 * 2 ** (-1 / 6), -2], rtol=1e-5)
    linear = join_chunks(impairments.amplify_symbols([symbols], 40))
    assert compute_power_db(linear - symbols) < -50
    saturated = join_chunks(impairments.amplify_symbols([symbols], 0))
    assert -12 < compute_power_db(saturated - symbols) < -8


def test_timing_error_matches_analytic_tone():
    tone = np.exp(0.6j * np.pi * np.arange(5000)).astype("c8")
    output = join_chunks(impairments.apply_timing_error([tone], 7.25, 2000))
    assert output.size == pytest.approx(5007.25 * 1.002, abs=2)
    expected = np.exp(0.6j * np.pi * (np.arange(output.size) / 1.002 - 7.25))
    np.testing.assert_allclose(output[30:-30], expected[30:-30], atol=3e-3)


def test_out_of_range_settings_are_rejected(symbols):
    with pytest.raises(InputError, match="back-off"):
        modulate([symbols], 4, back_off_db=-1)
    with pytest.raises(InputError, match="peak limit"):
        modulate([symbols], 4, peak_limit_db=-1)
    with pytest.raises(InputError, match="delay"):
        impairments.apply_timing_error([symbols], -1)
    with pytest.raises(InputError, match="clock offset"):
        impairments.apply_timing_error([symbols], 0, float("nan"))
