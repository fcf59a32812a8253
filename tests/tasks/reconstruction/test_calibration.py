import numpy as np

from edgejscc.tasks.reconstruction.task import select_typical_crop


def test_typical_crop_avoids_flat_center_of_detailed_image():
    image = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)
    image[100:200, 100:200] = 128
    crop = select_typical_crop(image, (32, 48))
    assert crop.shape == (32, 48, 3)
    assert crop.std() > 50


def test_typical_crop_returns_small_image_unchanged():
    image = np.arange(3, dtype=np.uint8).reshape(1, 1, 3)
    assert np.array_equal(select_typical_crop(image, (32, 48)), image)
