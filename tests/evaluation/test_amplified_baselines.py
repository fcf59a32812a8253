import pytest

from edgejscc.evaluation.baselines.amplifier import compute_amplified_snr
from edgejscc.evaluation.baselines.schemes import compute_capacity, select_scheme


def test_amplifier_distorts_qpsk_least():
    qpsk, qam, gaussian = (compute_amplified_snr(20, 2, bits) for bits in (2, 6, None))
    assert gaussian < qam < qpsk < 20
    assert compute_amplified_snr(20, 30, None) == pytest.approx(20, abs=0.01)


def test_amplifier_lowers_the_digital_rates():
    assert select_scheme(20, 0).efficiency < select_scheme(20).efficiency
    assert select_scheme(20, 0).efficiency < compute_capacity(20, 0) < compute_capacity(20)
