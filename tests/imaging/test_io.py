import tarfile

import numpy as np
import pytest
from PIL import Image

from edgejscc.errors import InputError
from edgejscc.imaging.io import find_images, read_image, write_image
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.imaging.pixels import from_planar, to_8_bits, to_planar
from edgejscc.imaging.rasters import open_scene


def read_scene(path, bands=3, **options):
    with open_scene(path, bands, **options) as scene:
        return scene.read(), scene


@pytest.mark.parametrize("suffix", [".png", ".TIF", ".bmp", ".ppm"])
def test_lossless_formats_round_trip(tmp_path, photo, suffix):
    write_image(tmp_path / f"a{suffix}", photo)
    pixels, scene = read_scene(tmp_path / f"a{suffix}")
    assert np.array_equal(pixels, photo)
    assert (scene.white_level, scene.metadata, scene.notes) == (255, {}, [])


@pytest.mark.parametrize(("dtype", "white_level"), [("u1", 255), ("u2", 4095), ("u2", 65_535)])
def test_planar_conversion_round_trips_every_value(dtype, white_level):
    pixels = np.arange(white_level + 1).astype(dtype).reshape(1, -1, 1)
    assert np.array_equal(from_planar(to_planar(pixels, white_level), white_level, dtype), pixels)
    assert to_8_bits(pixels, white_level)[0, [0, -1], 0].tolist() == [0, 255]


def test_gray_and_alpha_are_converted_with_notes(tmp_path):
    Image.fromarray(np.array([[[200, 255], [200, 0]]], np.uint8)).save(tmp_path / "a.png")
    pixels, scene = read_scene(tmp_path / "a.png")
    assert pixels.tolist() == [[[200] * 3] * 2]
    assert scene.read_mask((slice(None), slice(None))).ravel().tolist() == [True, False]
    assert "alpha" in scene.notes[0] and "grayscale" in scene.notes[1]
    assert read_scene(tmp_path / "a.png", bands=1)[0].shape == (1, 2, 1)


def test_single_band_model_requires_band_selection_for_rgb(photo_file, photo):
    with pytest.raises(InputError, match=r"takes 1 bands, but .* has 3"):
        read_scene(photo_file, bands=1)
    assert np.array_equal(read_scene(photo_file, bands=1, select=[2])[0], photo[..., 1:2])
    with pytest.raises(InputError, match="bands 1 to 3"):
        read_scene(photo_file, bands=1, select=[0])


def test_png_keeps_16_bits(tmp_path):
    Image.fromarray(np.array([[1, 4095]], np.uint16)).save(tmp_path / "a.png")
    for options in {"white_level": 4095}, {"use_mapping": True}:
        assert read_scene(tmp_path / "a.png", bands=1, **options)[0].ravel().tolist() == [1, 4095]


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jp2"])
@pytest.mark.parametrize("content", [b"", b"not an image", b"II*\0\xff\xff\xff\x7f"])
def test_open_scene_rejects_non_image_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match="Cannot read"):
        read_scene(tmp_path / name)


def test_open_scene_rejects_truncated_image(photo_file):
    photo_file.write_bytes(photo_file.read_bytes()[:5000])
    with pytest.raises(InputError, match="Cannot read"):
        read_scene(photo_file)


def test_write_image_rejects_unknown_suffix_without_output(tmp_path, photo):
    with pytest.raises(InputError, match="suffix"):
        write_image(tmp_path / "a.xyz", photo)
    assert not list(tmp_path.iterdir())


def test_find_images_skips_hidden_files(tmp_path):
    for name in ("b.JPG", "sub/a.png", "._b.JPG", ".cache/c.png", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_images(tmp_path) == [tmp_path / "b.JPG", tmp_path / "sub/a.png"]


@pytest.mark.shared_data
def test_exif_rotation_is_applied(shared_data):
    upright, rotated = (read_image(shared_data / f"formats/exif/Landscape_{n}.jpg") for n in (1, 6))
    assert upright.shape == rotated.shape
    assert compute_psnr(upright, rotated) > 20


@pytest.mark.shared_data
def test_pngsuite_interlaced_matches_non_interlaced(shared_data, tmp_path):
    with tarfile.open(shared_data / "formats/pngsuite.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    images = {path.stem: read_scene(path)[0] for path in find_images(tmp_path)}
    assert len(images) > 150
    for name in (name for name in images if name.startswith("basn")):
        assert np.array_equal(images[name], images[name.replace("basn", "basi")])
        assert images[name].shape == (32, 32, 3) and images[name].max() > 200


def test_linked_directories_are_entered_once(tmp_path):
    for name in ("elsewhere/a.png", "data/real/b.png"):
        write_image(tmp_path / name, np.zeros((2, 2, 3), np.uint8))
    for link, target in (("images", "elsewhere"), ("loop", "data"), ("alias", "data/real")):
        (tmp_path / "data" / link).symlink_to(tmp_path / target)
    actual = [path.relative_to(tmp_path).as_posix() for path in find_images(tmp_path / "data")]
    assert actual == ["data/images/a.png", "data/real/b.png"]
