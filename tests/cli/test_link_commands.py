import json
import resource
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio

from edgejscc import Decoder, Encoder
from edgejscc.imaging.io import read_image, write_image
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.link.simulate import through_channel
from edgejscc.tasks.detection.task import DetectionTask
from edgejscc.tasks.result import DecodeResult

EXECUTION_OPTIONS = ("--backend", "onnxruntime", "--precision", "fp32", "--threads", "1")


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(cli, edge_bundle):
    """Return a function that runs a command, and returns its JSON report or its error message."""

    def run_and_check(command_name, *arguments, code=0, bundle=edge_bundle):
        model = () if command_name == "channel" else (bundle, *EXECUTION_OPTIONS)
        outcome = cli(command_name, *model, *arguments, "--json", "report.json")
        assert outcome.code == code, outcome.err
        return outcome.err if code else json.loads(Path("report.json").read_text())

    return run_and_check


@pytest.fixture
def sent(run, photo_file):
    return run("encode", photo_file, "-o", "sent")


@pytest.fixture
def images(photo):
    crops = {
        name: photo[top : top + 96] for name, top in (("a.png", 0), ("a.bmp", 40), ("b/c.PNG", 96))
    }
    for name, crop in crops.items():
        write_image(Path("in", name), crop)
    return crops


def edit_header(**changes):
    meta = json.loads(Path("sent.sigmf-meta").read_text())
    meta["global"]["edgejscc:profile"]["header"] |= changes
    Path("sent.sigmf-meta").write_text(json.dumps(meta))


def test_transmit_over_awgn_equals_python_api(run, edge_bundle, photo, photo_file):
    report = run("transmit", photo_file, "--snr", 4, "--cbr", "1/12", "--seed", 3, "-o", "out.png")
    encoder, decoder = (
        component(edge_bundle, "onnxruntime", "fp32", 1) for component in (Encoder, Decoder)
    )
    received = through_channel(encoder.encode(photo, 4, "1/12"), "awgn", 4, 3)
    assert np.array_equal(read_image("out.png"), decoder.decode(received.frame, 4))
    assert report["psnr_db"] == compute_psnr(photo, read_image("out.png"))
    assert (report["achieved_cbr"], report["link"]) == (1 / 12, None)


@pytest.mark.parametrize(
    ("channel", "link_option"),
    [("awgn", "--no-link"), ("awgn", "--link"), ("rician,gain=-20,loss=10%", "--link")],
)
def test_transmit_equals_encode_channel_decode(run, photo_file, channel, link_option):
    channel_options = "--channel", channel, "--snr", 10, "--seed", 5
    expected = run("transmit", photo_file, *channel_options, link_option, "-o", "expected.png")
    run("encode", photo_file, link_option, "-o", "sent")
    run("channel", "sent", *channel_options, "-o", "received")
    actual = run("decode", "received", "-o", "actual.png")
    assert np.array_equal(read_image("actual.png"), read_image("expected.png"))
    for key in ("link", "lost_regions", "air_symbols", "achieved_cbr"):
        assert actual[key] == expected[key]


def test_transmit_reports_airtime_pilots_and_clamped_snr(run, photo_file):
    report = run("transmit", photo_file, "--snr", 30, "--channel", "leo,at=0", "--symbol-rate", 1e5)
    assert report["link"]["estimated_snr_db"] == pytest.approx(30 - 10.4, abs=1)
    assert report["airtime_s"] == report["air_symbols"] / 1e5 and report["achieved_cbr"] > 1 / 6
    assert "clamped to 25 dB" in "".join(report["notes"])


@pytest.mark.parametrize("sample_format", ["cf32", "ci16", "ci8"])
def test_encode_channel_decode_needs_no_snr(run, photo, photo_file, sample_format):
    expected_psnr = run("transmit", photo_file, "--snr", 5, "--seed", 0)["psnr_db"]
    sent = run("encode", photo_file, "--snr", 5, "--format", sample_format, "-o", "sent")
    run(
        "channel",
        "sent.sigmf-meta",
        "--snr",
        5,
        "--channel",
        "gain=-30,phase=50",
        "--seed",
        0,
        "-o",
        "received",
    )
    report = run("decode", "received.sigmf-meta", "-o", "out.png")
    assert 8 < sent["papr_db"] < 13 and sent["clipped_share"] < 1e-3
    assert report["link"]["estimated_snr_db"] == pytest.approx(5, abs=1)
    assert compute_psnr(photo, read_image("out.png")) > expected_psnr - 0.2


def test_cascaded_channels_add_noise_powers(run, sent):
    run("channel", "sent", "--snr", 10, "--channel", "gain=-30", "--seed", 0, "-o", "once")
    run("channel", "once", "--snr", 10, "--seed", 1, "-o", "twice")
    link = run("decode", "twice", "-o", "out.png")["link"]
    assert link["estimated_snr_db"] == pytest.approx(7, abs=0.8)


def test_no_link_writes_frame_symbols(run, edge_bundle, photo, photo_file):
    run("encode", photo_file, "--no-link", "-o", "sent")
    frame = Encoder(edge_bundle, "onnxruntime", "fp32", 1).encode(photo)
    assert np.array_equal(np.fromfile("sent.sigmf-data", "<c8"), frame.symbols)
    assert "no pilots" in run("channel", "sent", "--channel", "rayleigh", "-o", "received", code=2)
    assert run("decode", "sent", "--snr", 20, "-o", "out.png")["link"] is None
    assert compute_psnr(photo, read_image("out.png")) > 27


def test_batch_preserves_names_and_skips_invalid_file(run, images):
    Path("in/broken.png").write_text("no image")
    assert "1 of 4 files were skipped" in run("encode", "in", "-o", "sent", code=2)
    run("channel", "sent", "-o", "received")
    run("decode", "received", "-o", "out")
    for name, crop in zip(("a.png.png", "a.bmp.png", "b/c.png"), images.values(), strict=True):
        assert compute_psnr(crop, read_image(Path("out", name))) > 25


def test_concurrent_batch_equals_single_file_run(run, photo):
    for index in range(12):
        write_image(f"in/{index:02d}.png", photo[index : index + 128])
    reports = run("encode", "in", "-o", "sent")
    assert [Path(report["input"]).stem for report in reports] == [f"{n:02d}" for n in range(12)]
    run("decode", "sent", "-o", "out")
    run("encode", "in/07.png", "-o", "single/")
    run("decode", "single/07.sigmf-meta", "-o", "image/")
    assert Path("single/07.sigmf-data").read_bytes() == Path("sent/07.sigmf-data").read_bytes()
    assert np.array_equal(read_image("image/07.png"), read_image("out/07.png"))


def test_report_cannot_replace_batch_recording(cli, run, edge_bundle, images):
    run("encode", "in", "-o", "sent")
    before = Path("sent/b/c.sigmf-data").read_bytes()
    for command in (
        ("encode", edge_bundle, "in", "-o", "sent"),
        ("channel", "sent", "-o", "received"),
        ("decode", edge_bundle, "sent", "-o", "out"),
    ):
        assert cli(*command, "--json", "sent/b/c.sigmf-data").code == 2
    assert Path("sent/b/c.sigmf-data").read_bytes() == before


def test_batch_reports_invalid_option_once(run, images):
    run("encode", "in", "-o", "sent")
    for command_name, *option in (("channel", "--channel", "fog"), ("decode", "--snr", 1000)):
        assert len(run(command_name, "sent", *option, "-o", "out", code=2).splitlines()) == 1


def test_report_escapes_non_ascii_text_in_ascii_locale(command, run, photo_file):
    run("encode", photo_file, "--link-version", 1, "-o", "sent")
    edit_header(pair_id="Zoë")
    arguments, ascii_only = [*command, "inspect", "sent.sigmf-meta"], {"PYTHONIOENCODING": "ascii"}
    assert (
        b"Zo\\xeb"
        in subprocess.run(arguments, env=ascii_only, capture_output=True, check=True).stdout
    )


def test_inspect_prints_recording_pair_id(cli, sent):
    outcome = cli("inspect", "sent.sigmf-meta")
    assert outcome.code == 0 and sent["pair_id"] in outcome.out and "192x256x3" in outcome.out


def test_raw_stream_round_trip_through_pipe_keeps_existing_images(run, command, images, photo_file):
    run("encode", "in/a.png", "--format", "ci16", "-o", "profile")
    profile = ("--profile", "profile.sigmf-meta")
    run("encode", "in", *profile, "-o", "sent.iq")
    channel = [*command, "channel", "-", *profile, "--channel", "phase=80", "-o", "-"]
    noisy = subprocess.run(
        channel, input=Path("sent.iq").read_bytes(), capture_output=True, check=True
    )
    assert len(noisy.stdout) == 3 * Path("profile.sigmf-data").stat().st_size
    Path("received.iq").write_bytes(noisy.stdout)
    for _ in range(2):
        reports = run("decode", "received.iq", *profile, "-o", "out")
    assert len(list(Path("out").iterdir())) == 6
    for report, name in zip(reports, sorted(images), strict=True):
        assert compute_psnr(images[name], read_image(report["output"])) > 25
    assert "the profile has" in run("encode", photo_file, *profile, "-o", "other.iq", code=2)
    assert "--profile" in run("encode", photo_file, "--no-header", "-o", "-", code=2)
    assert "no frame" in run("decode", "in/a.bmp", *profile, "-o", "none", code=2)


def test_truncated_recording_decodes_with_note(run, sent, photo):
    data = Path("sent.sigmf-data")
    data.write_bytes(data.read_bytes()[:120_003])
    assert "truncated" in run("decode", "sent", "-o", "out.png")["notes"][0]
    assert compute_psnr(photo, read_image("out.png")) > 20
    data.write_bytes(b"")
    assert "too few to decode" in run("decode", "sent", "-o", "none.png", code=2)
    assert "no samples" in run("channel", "sent", "-o", "none", code=2)
    data.unlink()
    assert "sent.sigmf-data" in run("decode", "sent", "-o", "none.png", code=2)
    assert not list(Path().glob("*none*"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shape": [60_000, 60_000, 3]}, "too few to decode"),
        ({"shape": [10**9, 10**9, 3]}, "Image dimensions"),
        ({"shape": [192, 256, 60_000]}, "Invalid header: bands=60000"),
        ({"cbr": "999"}, "outside the trained range"),
        ({"cbr": "9" * 30}, "symbols per tile"),
        ({"pair_id": "0" * 16}, "bundle that encoded it"),
    ],
)
def test_decode_rejects_invalid_header(run, sent, changes, message):
    edit_header(**changes)
    assert message in run("decode", "sent", "-o", "out.tif", code=2)
    assert not Path("out.tif").exists()


def test_output_cannot_replace_input(run, sent, photo_file):
    before = {path: path.read_bytes() for path in (photo_file, Path("sent.sigmf-data"))}
    run("transmit", photo_file, "-o", photo_file, code=2)
    run("channel", "sent.sigmf-meta", "-o", "sent", code=2)
    run("channel", ".", "-o", ".", code=2)
    run("decode", "sent", "-o", "sent.sigmf-data", code=2)
    run("encode", photo_file, "--profile", "sent", "-o", photo_file, code=2)
    assert before == {path: path.read_bytes() for path in before}


@pytest.fixture
def scene(photo):
    """Write scene.tif, with 12-bit samples and three tiles, and return its pixels."""
    pixels = np.tile(photo[:24], (1, 9, 1)).astype(np.uint16) * 16
    georeferencing = {"crs": "EPSG:32632", "transform": rasterio.Affine(10, 0, 6e5, 0, -10, 5e6)}
    with rasterio.open(
        "scene.tif", "w", "GTiff", 2304, 24, 3, dtype="uint16", **georeferencing
    ) as file:
        file.write(pixels.transpose(2, 0, 1))
    return pixels


def test_truncated_scene_keeps_bit_depth_and_georeferencing(run, scene):
    assert run("encode", "scene.tif", "--white-level", 4095, "-o", "sent")["tiles"] == 3
    run("channel", "sent", "--channel", "cut=0.666", "--seed", 0, "-o", "received")
    report = run("decode", "received", "-o", "out")
    with rasterio.open("scene.tif") as before, rasterio.open("out.tif") as after:
        assert (before.crs, before.transform) == (after.crs, after.transform)
        decoded = after.read().transpose(1, 2, 0)
    assert compute_psnr(scene[:, :1500], decoded[:, :1500], 4095) > 25
    assert report["link"]["lost_tiles"] == 1 and not decoded[:, 1550:].any()
    assert "georeferencing" in "".join(run("decode", "sent", "-o", "out.png")["notes"])


@pytest.mark.parametrize(
    "arguments", [("encode", "scene.tif", "-o", "out"), ("decode", "sent", "-o", "out.tif")]
)
def test_full_disk_reports_one_error_and_leaves_no_files(
    run, command, edge_bundle, scene, arguments
):
    run("encode", "scene.tif", "-o", "sent")
    before = set(Path().iterdir())
    outcome = subprocess.run(
        [*command, arguments[0], edge_bundle, *arguments[1:], *EXECUTION_OPTIONS],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        capture_output=True,
        text=True,
    )
    assert outcome.returncode == 2 and "Traceback" not in outcome.stderr
    assert outcome.stderr.splitlines()[-1].startswith("Error: Cannot write out")
    assert set(Path().iterdir()) == before


def test_suffix_selects_prediction_output_format(run, edge_copy, scene, photo_file, monkeypatch):
    class StubTask(DetectionTask):
        def _resize_input(self, image):
            return image[:16, :32]

        def assemble(self, header, tiles):
            tile_count = len(list(tiles))
            prediction = SimpleNamespace(
                to_json=lambda: {"shape": list(header.shape), "tiles": tile_count},
                to_geojson=lambda header: header.metadata,
                summary=lambda: "a ship",
                draw=lambda image: 255 - image,
            )
            return DecodeResult(prediction, header)

    monkeypatch.setattr("edgejscc.tasks.registry.get_task_class", lambda task_type: StubTask)
    manifest = edge_copy / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"output": "boxes"}))
    assert run("transmit", photo_file, "-o", "drawn.png", bundle=edge_copy)["summary"] == "a ship"
    assert np.array_equal(read_image("drawn.png"), 255 - read_image(photo_file))
    run("encode", "scene.tif", "-o", "sent", bundle=edge_copy)
    for output in ("out", "out.geojson"):
        run("decode", "sent", "-o", output, bundle=edge_copy)
    assert json.loads(Path("out.json").read_text()) == {"shape": [16, 32, 3], "tiles": 1}
    assert json.loads(Path("out.geojson").read_text())["source_shape"] == [24, 2304]
    assert ".json" in run("decode", "sent", "-o", "out.png", bundle=edge_copy, code=2)
    run("decode", "sent", "-o", "out.png", "--source", photo_file, bundle=edge_copy)
    assert np.array_equal(read_image("out.png"), read_image("drawn.png"))


@pytest.mark.shared_data
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("jpeg/cymk.jpg", ()),
        ("tiff/rgb-3c-16b.tiff", ()),
        ("geotiff/RGBA.uint16.tif", ()),
        ("geotiff/RGB.byte.tif", ()),
        ("sentinel2/River_10.tif", ("--bands", "4,3,2", "--white-level", 3000)),
        ("sentinel2/River_10.tif", ()),
    ],
)
def test_transmit_handles_external_image_formats(run, shared_data, name, options):
    arguments = shared_data / "formats" / name, *options, "--seed", 0, "-o", "out.tif"
    assert run("transmit", *arguments)["psnr_db"] > 24


@pytest.mark.shared_data
def test_transmit_preserves_float_type_and_nan_positions(run, shared_data):
    rasterio = pytest.importorskip("rasterio")
    path = shared_data / "formats/geotiff/float_nan.tif"
    run("transmit", path, "--seed", 0, "-o", "out.tif")
    with rasterio.open(path) as source, rasterio.open("out.tif") as decoded:
        assert decoded.dtypes == ("float32",)
        assert np.array_equal(np.isnan(decoded.read()), np.isnan(source.read()))
