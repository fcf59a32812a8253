"""Lost tiles and masked pixels, through the API, the commands and datagrams."""

import dataclasses
import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image

from edgejscc import Frame, FrameLostError, InputError
from edgejscc.errors import EdgeJsccWarning
from edgejscc.imaging.io import write_image
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.imaging.tiling import Tiling
from edgejscc.link.datagrams import METADATA, Datagram, packetize_frame
from edgejscc.link.iq import SampleFormat
from edgejscc.link.simulate import through_channel
from edgejscc.link.spool import SpooledFrame
from edgejscc.tasks.base import Sample
from edgejscc.tasks.classification.metric import AccuracyMetric
from edgejscc.tasks.classification.result import Classification
from edgejscc.workflows.encode_job import EncodeSettings, open_encode_job
from edgejscc.workflows.reception import decode_frame

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
EXECUTION_OPTIONS = ["--backend", "onnxruntime", "--threads", 1]
GRID = {"crs": "EPSG:32631", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 0)}
VALID = np.add.outer(np.arange(48), np.arange(64)) > 40
# Three tiles of 704 x 16. The last two meet at column 1384, and the cross-fade starts 4 earlier.
WIDE_SHAPE, LAST_TILE_START = (16, 2080, 3), 1380


@pytest.fixture
def run(cli, edge_bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_command(name, *arguments, expected_code=0):
        head = [name] if name == "channel" else [name, edge_bundle, *EXECUTION_OPTIONS]
        outcome = cli(*head, *arguments)
        assert outcome.code == expected_code, outcome.err
        return outcome

    return run_command


@pytest.fixture
def image(photo):
    return photo[:48, :64].clip(1, 254)


def write_tiff(path, pixels, mask=None, **options):
    height, width, bands = pixels.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, bands, dtype=pixels.dtype, **options
    ) as file:
        file.write(pixels.transpose(2, 0, 1))
        if mask is not None:
            file.write_mask(mask)
    return path


def write_masked(stem, pixels, mask_type):
    """Write `pixels` with `VALID` as their mask, stored as `mask_type`."""
    rgba, path = np.dstack([pixels, VALID * np.uint8(255)]), Path(f"{stem}.tif")
    grid = GRID if mask_type.startswith("geo") else {}
    if mask_type == "png":
        Image.fromarray(rgba).save(path := path.with_suffix(".png"))
        return path
    if mask_type.endswith("nodata"):
        return write_tiff(path, np.where(VALID[..., None], pixels, 255), nodata=255, **grid)
    if mask_type.endswith("alpha"):
        return write_tiff(path, rgba, photometric="rgb", alpha="yes", **grid)
    return write_tiff(path, pixels, VALID, **grid)


def read_output(path):
    """Return the first three bands and their validity, both H x W x 3."""
    with rasterio.open(path) as file:
        bands = [1, 2, 3]
        return file.read(bands).transpose(1, 2, 0), file.read_masks(bands).transpose(1, 2, 0) > 0


def read_json(path):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize(
    "mask_type", ["png", "alpha", "geo-alpha", "mask", "geo-mask", "nodata", "geo-nodata"]
)
def test_masked_pixels_are_not_transmitted_and_mask_is_restored(run, image, mask_type):
    altered = np.where(VALID[..., None], image, ~image)
    for stem, pixels in (("a", image), ("b", altered)):
        run("encode", write_masked(stem, pixels, mask_type), "-o", stem, "--json", f"{stem}.json")
    assert Path("a.sigmf-data").read_bytes() == Path("b.sigmf-data").read_bytes()
    report = read_json("a.json")
    assert report["sync_symbols"] > 2048 and report["mask_symbols"] == 0
    assert report["achieved_cbr"] == report["air_symbols"] / image.size
    run("channel", "a.sigmf-meta", "--snr", 10, "--seed", 0, "-o", "received")
    run("decode", "received.sigmf-meta", "-o", "out/")
    (output,) = Path("out").glob("received.*")
    pixels, valid = read_output(output)
    assert (valid == VALID[..., None]).all()
    assert compute_psnr(image[VALID], pixels[VALID]) > 27


@pytest.mark.parametrize(("dtype", "nodata", "white_level"), [("u1", 0, 255), ("u2", 65535, 3060)])
def test_transmit_keeps_nodata_per_band_and_scores_valid_samples(
    run, image, dtype, nodata, white_level
):
    pixels = image.astype(dtype) * (white_level // 255)
    pixels[30:, 30:] = 1
    pixels[~VALID], pixels[20, 50, 1] = nodata, nodata
    write_tiff("in.tif", pixels, nodata=nodata, **GRID)
    run(
        "transmit",
        "in.tif",
        "--white-level",
        white_level,
        "--seed",
        0,
        "-o",
        "o.tif",
        "--json",
        "r.json",
    )
    decoded, valid = read_output("o.tif")
    assert np.array_equal(valid, pixels != nodata)
    error = np.mean((decoded[valid].astype(float) - pixels[valid]) ** 2)
    assert read_json("r.json")["psnr_db"] == pytest.approx(10 * np.log10(white_level**2 / error))
    assert "clipped" not in str(read_json("r.json")["notes"])


def test_api_takes_a_mask_or_a_masked_array(encoder, decoder, image):
    frame = encoder.encode(image, mask=VALID)
    is_masked = ~VALID[..., None].repeat(3, axis=2)
    masked_array = np.ma.array(np.where(is_masked, 0, image), mask=is_masked)
    assert np.array_equal(encoder.encode(masked_array).symbols, frame.symbols)
    result = decoder.decode_result(frame)
    assert np.array_equal(result.get_valid_mask(), ~is_masked) and not result.value[is_masked].any()
    assert frame.header.mask_symbol_count > 0
    assert encoder.encode(image, mask=np.ones((48, 64))).header.metadata == {}
    with pytest.raises(InputError, match=r"mask has shape \(64, 48\)"):
        encoder.encode(image, mask=VALID.T)


def test_stream_keeps_the_profile_mask_and_rejects_another(run, image):
    run("encode", write_masked("a", image, "geo-nodata"), "--no-header", "-o", "a", "--json", "r")
    report = read_json("r")
    assert report["mask_symbols"] > 0
    assert report["achieved_cbr"] == (report["air_symbols"] + report["mask_symbols"]) / image.size
    run("encode", "a.tif", "--profile", "a.sigmf-meta", "-o", "raw.iq")
    run("decode", "raw.iq", "--profile", "a.sigmf-meta", "-o", "out.tif")
    assert (read_output("out.tif")[1] == VALID[..., None]).all()
    write_image("b.png", image)
    outcome = run("encode", "b.png", "--profile", "a.sigmf-meta", "-o", "b.iq", expected_code=2)
    assert "validity mask" in outcome.err


def test_datagrams_carry_the_mask_and_its_loss_is_an_error(encoder, decoder, image, tmp_path):
    path, output = write_masked(tmp_path / "a", image, "geo-mask"), tmp_path / "out.tif"
    with open_encode_job(
        encoder, path, EncodeSettings(SampleFormat.from_name("ci16"), link=1)
    ) as job:
        packets = [d.pack() for d in packetize_frame(bytes(8), 1, "a", job.profile, job.samples)]
    datagrams = list(map(Datagram.unpack, packets))
    with closing(SpooledFrame.create(tmp_path / "spool", datagrams[0].descriptor)) as spool:
        for datagram in datagrams:
            if datagram.kind != METADATA:
                spool.add(datagram)
        with pytest.raises(FrameLostError, match="mask was not received"):
            decode_frame(decoder, spool.read_metadata()[1], spool.tiles(), output)
        assert not output.exists()
        for datagram in datagrams:
            spool.add(datagram)
        decode_frame(decoder, spool.read_metadata()[1], spool.tiles(), output)
    assert (read_output(output)[1] == VALID[..., None]).all()


@pytest.mark.parametrize("link", [True, False])
@pytest.mark.parametrize("channel", ["loss=100%", "cut=0", "cut=0.005"])
def test_total_loss_raises(encoder, decoder, image, channel, link):
    reception = through_channel(encoder.encode(image), channel, 10, 0, link)
    with pytest.raises(FrameLostError):
        decoder.decode(reception.frame, reception.snr_db)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_total_loss_writes_no_file(run, image, suffix):
    write_tiff("in.tif", image, **GRID)
    run("encode", "in.tif", "-o", "sent")
    run("channel", "sent.sigmf-meta", "--channel", "loss=100%", "--snr", 10, "-o", "received")
    for command in (["transmit", "in.tif", "--channel", "loss=100%"], ["decode", "received"]):
        assert "frame was lost" in run(*command, "-o", f"out{suffix}", expected_code=2).err
    assert not list(Path().glob("*out*"))


def test_partial_loss_is_in_the_result(encoder, decoder, image):
    header = dataclasses.replace(encoder.make_header(image.shape), tiling=Tiling(48, 32))
    first, second = encoder.encode_tiles(image, header)
    result = decoder.decode_result(Frame(header, np.concatenate([first, 0 * second])))
    assert result.lost_regions == ((32, 0, 64, 48),) and "50.0%" in result.warnings[0]
    assert result.get_valid_mask().all(axis=(0, 2)).tolist() == 32 * [True] + 32 * [False]
    with pytest.warns(EdgeJsccWarning, match="50.0% of the image"):
        decoded = decoder.decode(Frame(header, np.concatenate([first, 0 * second])))
    assert np.array_equal(decoded, result.value)
    complete = decoder.decode_result(Frame(header, np.concatenate([first, second])))
    assert (complete.lost_regions, complete.warnings) == ((), [])


@pytest.mark.parametrize(
    ("options", "suffix"), [({}, ".png"), ({}, ".tif"), (GRID, ".tif"), ({"nodata": 7}, ".tif")]
)
def test_partial_loss_is_masked_in_the_file(run, options, suffix):
    write_tiff("in.tif", np.full(WIDE_SHAPE, 128, np.uint8), **options)
    run("encode", "in.tif", "-o", "sent", "--json", "r.json")
    sync_fraction = read_json("r.json")["sync_symbols"] / read_json("r.json")["air_symbols"]
    channel = ["--channel", f"cut={0.66 + 0.34 * sync_fraction}", "--snr", 10, "--seed", 0]
    run("channel", "sent.sigmf-meta", *channel, "-o", "received")
    for command in (["transmit", "in.tif", *channel], ["decode", "received"]):
        output = command[0] + suffix
        run(*command, "-o", output, "--json", "r.json")
        assert read_json("r.json")["lost_regions"] == [{"box": [LAST_TILE_START, 0, 2080, 16]}]
        assert (read_output(output)[1] == (np.arange(2080) < LAST_TILE_START)[:, None]).all()


def test_eval_scores_a_lost_frame_as_black_on_valid_pixels(run, image):
    path = write_masked("a", image, "png")
    options = ["--snr", 10, "--cbr", "1/6", "--draws", 1, "--json", "r.json"]
    outcome = run("eval", path, "--channel", "loss=100%", *options)
    (row,) = read_json("r.json")["rows"]
    assert row["psnr_db"] == pytest.approx(compute_psnr(image[VALID], 0 * image[VALID]))
    assert "1 of 1 frames were lost" in outcome.out


def test_lost_frame_counts_as_a_wrong_class():
    metric, correct = AccuracyMetric(2), Classification(("a", "b"), np.array([1.0, 0.0]))
    for label, result in ((0, correct), (0, None), (0, correct), (1, None)):
        metric.update(Sample(None, label), result)
    assert metric.compute() == pytest.approx({"accuracy": 50, "balanced_accuracy": 100 / 3})
