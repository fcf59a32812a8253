"""The accuracy gate's loss for one image."""

import numpy as np
import pytest

from edgejscc.evaluation.distortion import compute_image_drop
from edgejscc.imaging.metrics import compute_psnr

SOURCE = np.full((128, 128, 3), 128, np.uint8)


def add_noise(image, deviation, seed):
    noise = np.random.default_rng(seed).normal(0, deviation, image.shape)
    return (image + noise).round().astype(np.uint8)


def compute_psnr_difference(reference, candidate):
    return compute_psnr(SOURCE, reference) - compute_psnr(SOURCE, candidate)


def test_drop_of_independent_error_is_the_psnr_difference():
    reference = add_noise(SOURCE, 8, seed=0)
    candidate = add_noise(reference, 2, seed=1)
    expected = compute_psnr_difference(reference, candidate)
    assert compute_image_drop(SOURCE, reference, candidate) == pytest.approx(expected, rel=1e-4)
    assert compute_image_drop(SOURCE, reference, reference) == 0


def test_invisible_error_on_a_smooth_image_passes_but_visible_error_does_not():
    reference = add_noise(SOURCE, 0.7, seed=0)
    invisible, visible = (add_noise(reference, deviation, seed=1) for deviation in (0.3, 3))
    assert compute_psnr(SOURCE, invisible) > 45
    assert compute_image_drop(SOURCE, reference, invisible) < 0.1
    assert compute_psnr_difference(reference, invisible) > 0.5
    assert compute_image_drop(SOURCE, reference, visible) > 3


def test_error_that_cancels_the_codec_error_counts_as_a_loss():
    reference = add_noise(SOURCE + 4, 6, seed=0)
    candidate = reference - 8
    assert abs(compute_psnr_difference(reference, candidate)) < 0.05
    assert compute_image_drop(SOURCE, reference, candidate, counts_deviation=True) > 2


def test_gain_counts_as_zero():
    assert compute_image_drop(SOURCE, add_noise(SOURCE, 8, seed=0), SOURCE) == 0
