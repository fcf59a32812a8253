"""A file is read as a viewer shows it: color profile, orientation, transparency and pages."""

import base64
import struct

import numpy as np
import pytest
import rasterio
import tifffile
from PIL import ExifTags, Image, ImageCms, ImageOps

from edgejscc.errors import InputError
from edgejscc.imaging.geotiff import write_geotiff
from edgejscc.imaging.io import read_image
from edgejscc.imaging.rasters import open_scene, read_image_size

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# sRGB with its red and blue primaries exchanged.
SBGR = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")


def make_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_color_profile_is_applied(tmp_path, mode, suffix):
    image = Image.fromarray(PIXELS).convert(mode)
    image.save(tmp_path / f"a{suffix}", icc_profile=SBGR)
    expected = np.asarray(image.convert("RGB"))[..., ::-1].astype(int)
    np.testing.assert_allclose(read_image(tmp_path / f"a{suffix}"), expected, atol=1)


def test_invalid_color_profile_is_ignored_with_note(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png", icc_profile=b"not a profile")
    with open_scene(tmp_path / "a.png", 3) as scene:
        assert np.array_equal(scene.read(), PIXELS) and "profile is invalid" in scene.notes[0]


def test_16_bit_color_profile_reaches_output(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS * np.uint16(257), iccprofile=SBGR)
    with open_scene(tmp_path / "a.tif", 3, 65_535) as scene:
        windows = [((slice(0, 6), slice(0, 10)), scene.read())]
        write_geotiff(tmp_path / "b.tif", scene.shape, scene.dtype, scene.metadata, windows)
    with rasterio.open(tmp_path / "b.tif") as file:
        assert base64.b64decode(file.tags(ns="COLOR_PROFILE")["SOURCE_ICC_PROFILE"]) == SBGR


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["8.png", "8.tif", "16.png", "16.tif"])
def test_orientation_is_applied_at_every_depth(tmp_path, name, orientation):
    path, stored = tmp_path / name, PIXELS[..., 0]
    reference = Image.fromarray(stored)
    reference.getexif()[ExifTags.Base.Orientation] = orientation
    expected = np.asarray(ImageOps.exif_transpose(reference))
    stored = stored.astype(f"uint{path.stem}")
    if path.suffix == ".tif":
        tifffile.imwrite(path, stored, extratags=[(274, "H", 1, orientation)])
    else:
        Image.fromarray(stored).save(path, exif=make_exif(orientation))
    with open_scene(path, 1, 255) as scene:
        assert np.array_equal(scene.read()[..., 0], expected)
        assert np.array_equal(scene[1:4, 2:99][..., 0], expected[1:4, 2:])
    assert read_image_size(path) == expected.shape[::-1]


@pytest.mark.parametrize(("ink", "background"), [(0, 255), (255, 0)])
def test_content_on_transparency_stays_visible(tmp_path, ink, background):
    pixels = np.array([[[ink, 255], [ink, 51], [ink, 0], [77, 0]]], np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    expected = [ink, (ink + 4 * background) // 5, background, background]
    assert read_image(tmp_path / "a.png")[0, :, 0].tolist() == expected


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("u1", {}),
        ("u2", {}),
        ("f4", {"byteorder": ">"}),
        ("u2", {"bigtiff": True, "byteorder": ">"}),
    ],
)
def test_multipage_tiff_is_rejected_with_page_count(tmp_path, dtype, options):
    pages = PIXELS.transpose(2, 0, 1).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", pages, photometric="minisblack", **options)
    with pytest.raises(InputError, match="has 3 pages"), open_scene(tmp_path / "a.tif", 1):
        pass


@pytest.mark.parametrize("suffix", [".gif", ".png", ".webp"])
def test_animation_is_rejected_with_frame_count(tmp_path, suffix):
    first, second = Image.fromarray(PIXELS), Image.fromarray(255 - PIXELS)
    first.save(tmp_path / f"a{suffix}", save_all=True, append_images=[second])
    with pytest.raises(InputError, match="has 2 pages or frames"):
        read_image(tmp_path / f"a{suffix}")


def test_overviews_and_previews_are_not_pages(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(PIXELS)
        file.write(PIXELS[::2, ::2], subfiletype=1)
    image = Image.fromarray(PIXELS)
    image.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[image])
    assert read_image(tmp_path / "a.tif").shape == read_image(tmp_path / "a.jpg").shape


def test_tiff_directory_cycle_terminates(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS)
    content = bytearray((tmp_path / "a.tif").read_bytes())
    (tag_count,) = struct.unpack_from("<H", content, 8)
    struct.pack_into("<I", content, 10 + 12 * tag_count, 8)
    (tmp_path / "a.tif").write_bytes(content)
    assert np.array_equal(read_image(tmp_path / "a.tif"), PIXELS)
