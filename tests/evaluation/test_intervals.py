import numpy as np
import pytest
from scipy import stats

from edgejscc.evaluation.summary import compute_half_width


@pytest.mark.parametrize("trial_count", [2, 3, 5, 30, 1000, 100_000])
def test_interval_matches_scipy(trial_count):
    values = np.random.default_rng(trial_count).normal(30, 2, trial_count)
    low, high = stats.ttest_1samp(values, 0).confidence_interval(0.95)
    assert compute_half_width(values.tolist()) == pytest.approx((high - low) / 2, rel=1e-4)


def test_single_trial_has_no_interval():
    assert compute_half_width([31.0]) is None
