import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from edgejscc.errors import InputError
from edgejscc.link.channels import (
    ChannelSimulator,
    awgn,
    compute_airtime,
    draw_fading_gains,
    parse_channel,
)
from edgejscc.link.orbit import SatellitePass

COUNT = 200_000
ONES = np.ones(COUNT, np.complex64)


def make_simulator(spec, snr_db=200, symbol_rate=None):
    return ChannelSimulator(parse_channel(spec, symbol_rate), snr_db, COUNT, seed=1)


@pytest.mark.parametrize("snr_db", [-5, 10, 25])
def test_awgn_divides_noise_power_equally_between_i_and_q(snr_db):
    noise = awgn(ONES, snr_db, np.random.default_rng(0)) - 1
    variance = 10 ** (-snr_db / 10) / 2
    assert np.cov(noise.real, noise.imag) == pytest.approx(
        variance * np.eye(2), abs=0.01 * variance
    )


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("awgn", special.erfc(math.sqrt(10**0.5)) / 2),
        ("rayleigh,block=1", (1 - (1 + 10**-0.5) ** -0.5) / 2),
    ],
)
def test_bpsk_error_rate_matches_closed_form(spec, expected):
    received, gains = make_simulator(spec, snr_db=5).apply_with_gains(ONES)
    assert np.mean((received / gains).real < 0) == pytest.approx(expected, rel=0.07)


@pytest.mark.parametrize("k_db", [-60, 3, 10])
def test_rician_gains_are_rice_distributed_and_constant_per_block(k_db):
    gains = make_simulator(f"rician={k_db},block=10").apply(ONES).reshape(-1, 10)
    k = 10 ** (k_db / 10)
    rice = stats.rice(math.sqrt(2 * k), scale=math.sqrt(0.5 / (k + 1)))
    assert np.allclose(gains, gains[:, :1], atol=1e-6)
    assert stats.kstest(np.abs(gains[:, 0]), rice.cdf).statistic < 0.012


def test_channel_applies_offset_gain_and_phase():
    expected = 0.1j * np.exp(2j * np.pi * 1e-3 * np.arange(COUNT))
    assert np.allclose(
        make_simulator("offset=1e-3, gain=-20, PHASE=90").apply(ONES), expected, atol=1e-6
    )


def test_packet_loss_erases_complete_packets_at_specified_rate():
    lost = (make_simulator("loss=20%", snr_db=0).apply(ONES)[:199_936] == 0).reshape(-1, 256)
    assert np.array_equal(lost.all(axis=1), lost.any(axis=1))
    assert lost.mean() == pytest.approx(0.2, abs=0.04)


@given(st.lists(st.integers(0, 3000), max_size=4))
def test_channel_realization_is_independent_of_chunking(split_indices):
    spec = "rician=3,block=100,loss=0.3,offset=0.01,cut=0.012,leo,at=5"
    unchunked, chunked = (make_simulator(spec, 10, symbol_rate=100) for _ in range(2))
    parts = np.concatenate(
        [chunked.apply(part) for part in np.split(ONES[:3000], sorted(split_indices))]
    )
    assert parts.size == 2400
    assert np.allclose(parts, unchunked.apply(ONES[:3000]), atol=1e-5)


@pytest.mark.parametrize("peak", [90, 30])
def test_pass_range_matches_slant_range_formula(peak):
    def compute_slant_range_km(degrees):
        sine = math.sin(math.radians(degrees))
        return math.sqrt((6371 * sine) ** 2 + 2 * 6371 * 550 + 550**2) - 6371 * sine

    orbit = SatellitePass(550, peak, 10)
    ranges = orbit.compute_range_km(np.array([0, 0.5, 1]) * orbit.duration_seconds)
    assert ranges == pytest.approx(
        [compute_slant_range_km(10), compute_slant_range_km(peak), compute_slant_range_km(10)]
    )


def test_overhead_pass_has_expected_duration_and_gain():
    period = 2 * math.pi * math.sqrt(6921**3 / 398_600.4418)
    assert SatellitePass(mask_deg=0).duration_seconds == pytest.approx(
        period * math.acos(6371 / 6921) / math.pi
    )
    gains = np.abs(make_simulator("leo,at=0", symbol_rate=100).apply(ONES))
    assert gains.size == math.ceil(100 * SatellitePass().duration_seconds)
    assert 20 * np.log10([gains[0], gains.max()]) == pytest.approx([-10.37, 0], abs=0.01)
    airtime = compute_airtime(200_000, 1e5, SatellitePass())
    assert airtime["images_per_pass"] == SatellitePass().duration_seconds // 2
    assert compute_airtime(200_000, 1e5)["pass"] is None


@pytest.mark.parametrize(
    "spec",
    [
        "",
        "fog",
        "loss",
        "loss=5",
        "loss=nan",
        "awgn=1",
        "rayleigh,rician",
        "block=9",
        "peak=40",
        "leo",
    ],
)
def test_parse_channel_rejects_invalid_spec(spec):
    with pytest.raises(InputError):
        parse_channel(spec)


@given(st.lists(st.sampled_from(["leo", "loss", "rician", "mask", "=", ",", "%", "1", "-", "e9"])))
def test_fuzzed_spec_gives_finite_output_or_input_error(tokens):
    try:
        channel = parse_channel("".join(tokens), 1e3)
    except InputError:
        return
    assert np.isfinite(ChannelSimulator(channel, 0, 9, 0).apply(ONES[:9])).all()


def test_noise_and_fading_agree_with_sionna():
    phy = pytest.importorskip("sionna.phy", reason="needs Sionna, which needs Python 3.11")
    import torch

    phy.config.seed = 0
    rng, ones = np.random.default_rng(0), torch.from_numpy(ONES)
    noisy = phy.channel.AWGN()(ones, 10**-0.7).numpy()
    faded = phy.channel.RayleighBlockFading(1, 1, 1, 1)(COUNT, 1)[0].numpy().ravel()
    for expected, actual in (
        (noisy, awgn(ONES, 7, rng)),
        (faded, draw_fading_gains(COUNT, 0, rng)),
    ):
        for part in (np.real, np.imag, np.abs):
            assert stats.ks_2samp(part(expected), part(actual)).statistic < 0.007
