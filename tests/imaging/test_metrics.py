import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from edgejscc.imaging.metrics import (
    PERFECT_PSNR_DB,
    compute_psnr,
    compute_ssim,
    compute_ssim_and_ms_ssim,
)


def add_noise(image, sigma, white_level=255):
    noise = np.random.default_rng(0).normal(0, sigma, image.shape)
    return np.rint(image + noise).clip(0, white_level).astype(image.dtype)


def compute_skimage_ssim(x, y, white_level=255):
    options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 2}
    return structural_similarity(
        x.astype(float), y.astype(float), data_range=white_level, **options
    )


@given(st.integers(11, 80), st.integers(11, 170), st.integers(1, 3), st.sampled_from([1, 8, 60]))
def test_psnr_and_ssim_match_scikit_image(photo, height, width, bands, sigma):
    x = photo[:height, :width, :bands]
    y = add_noise(x, sigma)
    assert compute_psnr(x, y) == pytest.approx(peak_signal_noise_ratio(x, y))
    assert compute_ssim(x, y) == pytest.approx(compute_skimage_ssim(x, y), abs=2e-5)


@pytest.mark.parametrize("level", [0, 128, 253])
def test_ssim_of_flat_image_is_accurate_in_float32(level):
    x = np.full((40, 40, 3), level, np.uint8)
    assert compute_ssim(x, add_noise(x, 2)) == pytest.approx(
        compute_skimage_ssim(x, add_noise(x, 2)), abs=5e-5
    )


def test_white_level_sets_data_range(photo):
    x = np.tile(photo.astype(np.uint16) * 16, 2)
    y = add_noise(x, 100, 4095)
    assert compute_psnr(x, y, 4095) == pytest.approx(peak_signal_noise_ratio(x, y, data_range=4095))
    assert compute_ssim(x, y, 4095) == pytest.approx(compute_skimage_ssim(x, y, 4095), abs=2e-5)


@pytest.mark.parametrize(
    "distort",
    [lambda x: add_noise(x, 4), lambda x: add_noise(x, 50), lambda x: x // 2, lambda x: 255 - x],
    ids=["light noise", "heavy noise", "darker", "negative"],
)
def test_ms_ssim_matches_pytorch_msssim(photo, distort):
    torch, pytorch_msssim = pytest.importorskip("torch"), pytest.importorskip("pytorch_msssim")
    tensors = [torch.tensor(x).permute(2, 0, 1)[None].double() for x in (photo, distort(photo))]
    expected = float(pytorch_msssim.ssim(*tensors)), float(pytorch_msssim.ms_ssim(*tensors))
    assert compute_ssim_and_ms_ssim(photo, distort(photo)) == pytest.approx(expected, abs=2e-5)


def test_ms_ssim_requires_161_pixels(photo):
    distorted = add_noise(photo, 10)
    assert compute_ssim_and_ms_ssim(photo[:160], distorted[:160])[1] is None
    odd, even = (compute_ssim_and_ms_ssim(photo[:n, :n], distorted[:n, :n])[1] for n in (161, 176))
    assert odd == pytest.approx(even, abs=0.01)


@pytest.mark.parametrize("shape", [(1, 1), (3, 200), (192, 256)])
def test_identical_images_get_maximum_scores(photo, shape):
    x = photo[: shape[0], : shape[1]]
    assert (compute_psnr(x, x), compute_ssim(x, x)) == (PERFECT_PSNR_DB, 1)
