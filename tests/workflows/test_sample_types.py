"""Any band count and sample type through the shipped three-band codec."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from edgejscc import InputError
from edgejscc.imaging.adaptation import adapt_scene
from edgejscc.imaging.band_mapping import MAPPING_KEY, MAX_LEVEL, BandMapping, select_band_groups
from edgejscc.imaging.deep_images import DeepImage, write_deep_image
from edgejscc.imaging.rasters import Scene, open_scene
from edgejscc.link.datagrams import FrameDescriptor, packetize_frame
from edgejscc.link.frame import FrameLostError
from edgejscc.link.iq import SampleFormat
from edgejscc.link.recording import StreamDescriptor

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


@pytest.fixture
def run(cli, edge_bundle, tmp_path, monkeypatch):
    """Runs a command in `tmp_path`, and returns its report, or its error if one is expected."""
    monkeypatch.chdir(tmp_path)

    def run_command(name, *arguments, expected_code=0):
        options = ["--backend", "onnxruntime", "--threads", 1, "--json", "report.json"]
        outcome = cli(name, edge_bundle, *arguments, *options)
        assert outcome.code == expected_code, outcome.err
        return outcome.err if expected_code else json.loads(Path("report.json").read_text())

    return run_command


def make_bands(photo, band_count, dtype, low, high):
    """Return 48 x 64 mixtures of the colors of `photo` that span `low` to `high`."""
    mixed = photo[:48, 96:160] @ np.random.default_rng(0).uniform(0.1, 1, (3, band_count))
    return (low + (mixed - mixed.min()) / np.ptp(mixed) * (high - low)).astype(dtype)


def write_tiff(path, samples, **options):
    height, width, bands = samples.shape
    layout = {"dtype": samples.dtype, "photometric": "minisblack"}
    with rasterio.open(path, "w", "GTiff", width, height, bands, **layout, **options) as file:
        file.write(samples.transpose(2, 0, 1))
    return path


def read_samples(path):
    with open_scene(path, 3, use_mapping=True) as scene:
        return scene.raster[:, :]


def compute_relative_rmse(expected, actual):
    errors = expected.astype(float) - actual
    return np.sqrt(np.nanmean(errors**2)) / (
        float(np.nanmax(expected)) - float(np.nanmin(expected))
    )


@pytest.mark.parametrize(
    ("band_count", "dtype", "low", "high"),
    [
        (5, "uint8", 0, 255),
        (1, "uint16", 7800, 8310),
        (1, "int8", -128, 127),
        (2, "int16", -32_768, 32_767),
        (3, "uint32", 4e9, 4e9 + 500),
        (4, "float32", -1e-3, 2e-3),
        (5, "float64", 1e9, 1e9 + 1),
        (13, "uint16", 10, 4000),
    ],
)
def test_scene_returns_in_its_type_and_units(run, photo, band_count, dtype, low, high):
    samples = make_bands(photo, band_count, dtype, low, high)
    report = run("transmit", write_tiff("in.tif", samples), "--seed", 0, "-o", "out.tif")
    with rasterio.open("out.tif") as file:
        decoded = file.read().transpose(1, 2, 0)
    assert (decoded.shape, decoded.dtype) == (samples.shape, samples.dtype)
    assert report["symbols"] == samples.size // 6 and len(report["band_rmse"]) == band_count
    error = compute_relative_rmse(samples, decoded)
    assert error < 0.05
    assert report["psnr_db"] == pytest.approx(-20 * np.log10(error), abs=0.05)
    assert report["rmse"] == pytest.approx(error * (high - low), rel=0.01)


@pytest.mark.parametrize(
    ("suffix", "band_count"),
    [(".png", 1), (".png", 3), (".pgm", 1), (".ppm", 3), (".jp2", 1), (".jp2", 3)],
)
def test_deep_image_keeps_its_depth_through_a_recording(run, photo, suffix, band_count):
    samples = make_bands(photo, band_count, "uint16", 3000, 3510)
    write_deep_image(Path(f"in{suffix}"), DeepImage(samples, max_value=4095))
    assert np.array_equal(read_samples(f"in{suffix}"), samples)
    run("encode", f"in{suffix}", "-o", "sent")
    run("decode", "sent.sigmf-meta", "-o", f"out{suffix}")
    assert compute_relative_rmse(samples, read_samples(f"out{suffix}")) < 0.05


def test_plain_netpbm_is_read_unscaled(tmp_path):
    (tmp_path / "a.pgm").write_text("P2\n# camera\n2 1\n1023\n7 1000\n")
    assert read_samples(tmp_path / "a.pgm").ravel().tolist() == [7, 1000]
    for content in b"P2 2 1 1023 7", b"P2 1 1 1023 1024", b"P5 2 2 1023\n\0\0":
        (tmp_path / "a.pgm").write_bytes(content)
        with pytest.raises(InputError, match="Cannot read"):
            read_samples(tmp_path / "a.pgm")


@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [("int16", -9999), ("float32", None), ("float32", np.nan), ("float32", -3.4e38)],
)
def test_missing_samples_return_exactly_across_tiles(run, photo, dtype, nodata):
    samples = np.tile(make_bands(photo, 4, dtype, -50, 3000)[:16], (1, 33, 1))
    is_missing = np.zeros(samples.shape, bool)
    is_missing[3:9, 690:720], is_missing[..., :40, 2] = True, True
    stored = np.where(is_missing, samples.dtype.type(np.nan if nodata is None else nodata), samples)
    run("encode", write_tiff("in.tif", stored, nodata=nodata), "-o", "sent")
    json.loads(Path("sent.sigmf-meta").read_text(), parse_constant=pytest.fail)
    run("decode", "sent.sigmf-meta", "-o", "out.tif")
    with rasterio.open("out.tif") as file:
        decoded = np.ma.masked_invalid(file.read(masked=True)).transpose(1, 2, 0)
    assert np.array_equal(decoded.mask, is_missing)
    assert compute_relative_rmse(samples[~is_missing], decoded.data[~is_missing]) < 0.05


def test_lost_float_tile_is_nan(run, photo):
    samples = np.tile(make_bands(photo, 1, "float32", 1, 2)[:16], (1, 33, 1))
    run("encode", write_tiff("in.tif", samples), "-o", "sent")
    content = Path("sent.sigmf-data").read_bytes()
    Path("sent.sigmf-data").write_bytes(content[: len(content) // 24 * 16])
    (region,) = run("decode", "sent.sigmf-meta", "-o", "out.tif")["lost_regions"]
    is_lost = np.isnan(read_samples("out.tif"))
    assert is_lost[:, region["box"][0] :].all() and not is_lost[:, : region["box"][0]].any()


def test_gray_8_bit_image_keeps_its_symbol_count_and_returns_gray(run, photo):
    Image.fromarray(photo[:48, :64, 1]).save("in.png")
    for options, symbol_count in ([], 1536), (["--bands", 1], 512):
        report = run("transmit", "in.png", "--seed", 0, "-o", "out.png", *options)
        assert report["symbols"] == symbol_count and report["psnr_db"] > 28
        assert report["achieved_cbr"] == pytest.approx(symbol_count / (48 * 64))
        with Image.open("out.png") as image:
            assert image.mode == "L"


@pytest.mark.parametrize("name", ["out.png", "out.bmp"])
def test_dark_content_on_transparency_returns_on_white(run, name):
    pixels = np.zeros((32, 32, 4), np.uint8)
    pixels[8:24, 8:24, 3] = 255
    Image.fromarray(pixels).save("in.png")
    run("transmit", "in.png", "--seed", 0, "-o", name)
    with Image.open(name) as image:
        assert np.array_equal(np.asarray(image.convert("L")) < 128, pixels[..., 3] > 0)


def test_white_level_clips_signed_bands_with_note(run, photo):
    path = write_tiff("in.tif", make_bands(photo, 4, "int16", -100, 4000))
    report = run("transmit", path, "--white-level", 3000, "-o", "out.tif")
    decoded = read_samples("out.tif")
    assert report["value_range"] == [0, 3000] and "clipped" in report["notes"][0]
    assert decoded.min() >= 0 and 2800 < decoded.max() <= 3000


@pytest.mark.parametrize("link_options", [["--link-version", 1], ["--no-header"]])
def test_raw_stream_uses_the_profile_range_and_never_clips(run, photo, link_options):
    samples = make_bands(photo, 4, "uint16", 1000, 3000)
    run("encode", write_tiff("first.tif", samples), "-o", "profile", *link_options)
    profile, narrow = ["--profile", "profile.sigmf-meta"], samples.clip(1500, 2000)
    run("encode", write_tiff("narrow.tif", narrow), "-o", "raw.iq", *profile)
    run("decode", "raw.iq", "-o", "out.tif", *profile)
    assert np.abs(read_samples("out.tif") - narrow.astype(float)).mean() < 40
    wide = write_tiff("wide.tif", samples * 2)
    assert "outside the profile's" in run("encode", wide, "-o", "b.iq", *profile, expected_code=2)


def test_eval_scores_float_scenes_as_transmit_does(run, photo):
    Path("data").mkdir()
    path = write_tiff("data/a.tif", make_bands(photo, 5, "float32", -1, 1))
    expected = run("transmit", path, "--seed", 0)["psnr_db"]
    report = run("eval", "data", "--snr", 10, "--cbr", "1/6", "--html", "report.html")
    assert report["rows"][0]["psnr_db"] == pytest.approx(expected, abs=1)


def test_frame_without_its_mapping_is_not_decoded(encoder, decoder, photo):
    header = encoder.encode(make_bands(photo, 4, "uint16", 0, 999)).header
    profile = StreamDescriptor(header, SampleFormat.from_name("cf32"))
    samples = [np.zeros(2 * profile.transmitted_symbol_count, np.float32)]
    descriptor = next(packetize_frame(bytes(8), 1, "a", profile, samples)).descriptor
    with pytest.raises(FrameLostError, match=r"band mapping .* not received"):
        decoder.run_tiles(FrameDescriptor.unpack(descriptor).profile.header, [])


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "object"},
        {"groups": [[0, 1], [1, 3]]},
        {"groups": [[0, 1, 2, 3]]},
        {"minimums": [0]},
        {"maximums": [1e9] * 4},
        {"symbol_counts": [[1], [2]]},
    ],
)
def test_corrupt_mapping_is_rejected(encoder, decoder, photo, change):
    frame = encoder.encode(make_bands(photo, 4, "uint16", 0, 999))
    metadata = {MAPPING_KEY: frame.header.metadata[MAPPING_KEY] | change}
    header = dataclasses.replace(frame.header, metadata=metadata)
    with pytest.raises(InputError, match=MAPPING_KEY):
        decoder.decode(dataclasses.replace(frame, header=header))


def test_undeclared_fill_value_is_rejected(encoder):
    with pytest.raises(InputError, match="no-data value"):
        encoder.encode(np.array([[[0.5], [-3.4e38]]], np.float32))


@given(st.integers(1, 20), st.sampled_from(["u1", "i1", "u2", "i2"]), st.integers(0, 99))
def test_mapping_round_trips_integer_samples(band_count, dtype, seed):
    rng, limits = np.random.default_rng(seed), np.iinfo(dtype)
    samples = rng.integers(limits.min, limits.max, (4, 5, band_count), endpoint=True)
    samples = (samples >> rng.integers(0, 16, band_count)).astype(dtype)
    scene = adapt_scene(Scene(samples), 3, None, None, use_mapping=True)
    if mapping := BandMapping.from_metadata(band_count, scene.metadata):
        restored = np.empty_like(samples)
        for group in mapping.groups:
            channels = mapping.extract_group(samples, group, 3).transpose(2, 0, 1) / MAX_LEVEL
            mapping.restore_group(channels.astype(np.float32), group, restored)
        assert len(mapping.groups) == -(-band_count // 3)
        assert np.array_equal(restored, samples)
    else:
        assert (band_count, dtype) == (3, "u1")


def test_correlated_bands_share_a_group():
    covariance = np.tile(np.eye(2), (3, 3)) + 0.01 * np.eye(6)
    assert sorted(map(sorted, select_band_groups(covariance))) == [[0, 2, 4], [1, 3, 5]]


@pytest.mark.parametrize(
    ("dtype", "gain", "offset"), [("u1", 1, 0), ("u2", 2, 7800), ("f4", 0.01, -1)]
)
def test_task_model_reads_gray_scene_as_gray_image(tmp_path, dtype, gain, offset):
    gray = np.arange(256).reshape(16, 16, 1)
    grid = {"crs": "EPSG:32631", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 0)}
    path = write_tiff(tmp_path / "a.tif", (gain * gray + offset).astype(dtype), **grid)
    with open_scene(path, 3) as scene:
        assert np.array_equal(scene.read_8_bits(), gray.repeat(3, axis=2))


def test_training_reads_every_band_group(tmp_path, photo):
    from edgejscc.training.dataset import load_validation_images

    path = write_tiff(tmp_path / "a.tif", make_bands(photo, 7, "int16", -50, 3000))
    images = list(load_validation_images([path], "cpu"))
    assert [tuple(image.shape) for image in images] == [(1, 3, 48, 64)] * 3
    assert all((image.min(), image.max()) == (0, 1) for image in images)


def test_score_threshold_requires_detector(run, photo_file):
    error = run("transmit", photo_file, "--score-threshold", 0.3, expected_code=2)
    assert "needs a detector" in error
