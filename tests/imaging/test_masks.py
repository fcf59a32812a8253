import base64
import zlib

import numpy as np
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import correlate

from edgejscc import InputError
from edgejscc.imaging import masks
from edgejscc.imaging.blending import blend_tiles, get_output_window
from edgejscc.imaging.masks import MASK_KEY, ValidityMask, apply_mask, fill_invalid
from edgejscc.imaging.metrics import compute_psnr, compute_ssim, compute_ssim_and_ms_ssim
from edgejscc.imaging.rasters import open_scene
from edgejscc.imaging.regions import Region, merge_regions
from edgejscc.imaging.tiling import Tiling

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


@given(st.integers(1, 600), st.integers(1, 40), st.sampled_from([1, 3]), st.integers(0, 999))
def test_mask_round_trip_is_exact_in_any_window(height, width, planes, seed):
    rng, shape = np.random.default_rng(seed), (height, width, 3)
    valid = rng.random((height, width, planes)) < rng.choice([0, 0.5, 0.999, 1])
    metadata = ValidityMask.encode(shape, valid.__getitem__).to_metadata()
    mask, expected = ValidityMask.from_metadata(shape, metadata), np.broadcast_to(valid, shape)
    window = tuple(slice(*sorted(rng.integers(0, length + 1, 2))) for length in shape[:2])
    assert np.array_equal(mask.read(), expected)
    assert np.array_equal(mask.read(window), expected[window])
    assert (mask.byte_count == 0) == valid.all()


def test_mask_coding_follows_the_documented_format():
    valid = np.ones((2, 9, 2), bool)
    valid[:, 0], valid[1, 8, 1] = False, False
    (text,) = ValidityMask.encode(valid.shape, valid.__getitem__).to_metadata()[MASK_KEY]
    assert list(zlib.decompress(base64.b64decode(text), -15)) == [128, 0, 0, 0, 0, 0, 0, 128]


@pytest.mark.parametrize(
    "content", [7, [7], ["?"], ["", ""], ["AAAA"], [base64.b64encode(zlib.compress(bytes(99))[2:])]]
)
def test_corrupt_mask_is_rejected(content):
    with pytest.raises(InputError, match="validity_mask is corrupt"):
        ValidityMask.from_metadata((8, 8, 3), {MASK_KEY: content}).read()


def test_oversized_mask_is_rejected(monkeypatch):
    monkeypatch.setattr(masks, "MAX_MASK_BYTES", 100)
    valid = np.random.default_rng(0).random((64, 64, 1)) < 0.5
    with pytest.raises(InputError, match="exceeds 100 bytes"):
        ValidityMask.encode(valid.shape, valid.__getitem__)


@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 999))
def test_fill_keeps_valid_samples_and_ignores_invalid_ones(height, width, seed):
    rng = np.random.default_rng(seed)
    pixels = rng.integers(0, 65536, (height, width, 2), np.uint16)
    valid = rng.random(pixels.shape) < rng.random()
    filled = fill_invalid(pixels, valid)
    assert np.array_equal(filled[valid], pixels[valid])
    assert np.array_equal(filled, fill_invalid(np.where(valid, pixels, ~pixels), valid))
    assert filled.max() <= pixels[valid].max(initial=0)


@pytest.mark.parametrize(("nodata", "expected"), [(0, 1), (7, 8), (255, 254)])
def test_valid_sample_never_takes_the_nodata_value(nodata, expected):
    pixels = np.array([[[nodata], [100], [100]]], np.uint8)
    apply_mask(pixels, np.array([[[True], [True], [False]]]), nodata, 255)
    assert pixels.ravel().tolist() == [expected, 100, nodata]


def test_mask_band_nodata_and_alpha_are_combined(tmp_path):
    pixels = np.full((5, 4, 4), 9, np.uint16)
    pixels[0, 0], pixels[4, 1] = 3, 0
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 4, 4, 5, dtype="uint16", nodata=3) as file:
        file.colorinterp = [*file.colorinterp[:4], rasterio.enums.ColorInterp.alpha]
        file.write(pixels)
        file.write_mask(np.arange(16).reshape(4, 4) // 4 != 2)
    with open_scene(tmp_path / "a.tif", 2, select=[2, 1]) as scene:
        valid = ValidityMask.from_metadata(scene.shape, scene.build_frame_metadata()).read()
    assert valid[:, 0].tolist() == [[True, False], [False, False], [False, False], [True, True]]


def test_metrics_ignore_invalid_samples(photo):
    rng = np.random.default_rng(0)
    decoded = (photo + rng.normal(0, 9, photo.shape)).clip(0, 255).astype(np.uint8)
    valid = np.ones(photo.shape, bool)
    unmasked = compute_ssim_and_ms_ssim(photo, decoded)
    assert compute_ssim_and_ms_ssim(photo, decoded, valid=valid) == pytest.approx(
        unmasked, abs=1e-4
    )
    valid[:, 101:] = False
    assert compute_psnr(photo, decoded, valid=valid) == compute_psnr(
        photo[:, :101], decoded[:, :101]
    )
    altered = np.where(valid, photo, 0), np.where(valid, decoded, 255)
    assert compute_ssim_and_ms_ssim(*altered, valid=valid) == compute_ssim_and_ms_ssim(
        photo, decoded, valid=valid
    )
    with pytest.raises(InputError, match="Every pixel"):
        compute_psnr(photo, decoded, valid=np.zeros_like(valid))


def test_masked_ssim_matches_normalized_convolution(photo):
    x, y = photo[:40, :50, 0].astype(float), photo[1:41, :50, 0].astype(float)
    valid = np.random.default_rng(0).random(x.shape) < 0.6
    taps = np.exp(-(np.arange(-5, 6) ** 2) / 4.5)
    weight, *sums = (
        correlate(plane * valid, np.outer(taps, taps))[5:-5, 5:-5]
        for plane in (1.0, x, y, x * x + y * y, x * y)
    )
    mean_x, mean_y, squares, product = np.array(sums) / weight
    luminance = (2 * mean_x * mean_y + 2.55**2) / (mean_x**2 + mean_y**2 + 2.55**2)
    variances = squares - mean_x**2 - mean_y**2
    structure = (2 * (product - mean_x * mean_y) + 7.65**2) / (variances + 7.65**2)
    actual = compute_ssim(x[..., None], y[..., None], valid=valid[..., None])
    assert actual == pytest.approx(np.average(luminance * structure, weights=weight), abs=1e-4)


@given(st.integers(1, 90), st.integers(1, 90), st.sampled_from([0, 8]), st.integers(0, 999))
def test_lost_regions_are_exactly_the_pixels_that_no_tile_fills(height, width, overlap, seed):
    shape, rng = (height, width, 1), np.random.default_rng(seed)
    received, lost = [], []
    for tile in Tiling(32, 24, overlap).tiles(height, width):
        (received if rng.random() < 0.5 else lost).append(tile)
    coverage = np.zeros(shape, int)
    tiles = ((tile, np.ones((32, 24, 1), np.uint8)) for tile in received)
    for window, pixels in blend_tiles(tiles, shape, overlap):
        coverage[window] += pixels
    windows = (get_output_window(tile, shape, overlap) for tile in lost)
    for region in merge_regions(map(Region.from_window, windows)):
        coverage[region.window] += 1
    assert (coverage == 1).all()


def test_mask_sidecar_is_read_only_if_it_is_a_tiff(tmp_path):
    path, valid = tmp_path / "a.tif", np.eye(4, dtype=bool)
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False),
        rasterio.open(path, "w", "GTiff", 4, 4, 1, dtype="uint8") as file,
    ):
        file.write(np.ones((1, 4, 4), np.uint8))
        file.write_mask(valid)
    with open_scene(path, 1) as scene:
        assert np.array_equal(scene.read_mask((slice(None), slice(None)))[..., 0], valid)
    (tmp_path / "a.tif.msk").write_text("<VRTDataset/>")
    with pytest.raises(InputError, match="is not a TIFF"), open_scene(path, 1):
        pass
