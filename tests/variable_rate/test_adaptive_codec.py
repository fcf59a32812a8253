"""The shipped `starjscc-adaptive`, through its exported bundle."""

import dataclasses
import json
import re
import shutil

import numpy as np
import pytest

from edgejscc import Decoder, Encoder
from edgejscc.errors import InputError
from edgejscc.imaging.io import write_image
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.imaging.patterns import load_sample_photo
from edgejscc.link.channels import awgn
from edgejscc.link.datagrams import Datagram, packetize_frame
from edgejscc.link.frame import FrameLostError
from edgejscc.link.iq import Quantizer, SampleFormat
from edgejscc.link.layer import build_link_frame, receive_frame
from edgejscc.link.recording import StreamDescriptor, read_profile
from edgejscc.link.simulate import through_channel
from edgejscc.link.spool import SpooledFrame
from edgejscc.runtime.selftest import run_self_test


@pytest.fixture(scope="module")
def bundle(get_cached_bundle):
    def make_bundle(path):
        from edgejscc.workflows.export import ExportOptions, export

        export("starjscc-adaptive", path, ExportOptions(format="tflite", tile=(128, 128)))

    pytest.importorskip("ai_edge_litert")
    return get_cached_bundle("adaptive", make_bundle)


@pytest.fixture(scope="module")
def encoder(bundle):
    return Encoder(bundle, "onnxruntime", "fp32", threads=1)


@pytest.fixture(scope="module")
def decoder(bundle):
    return Decoder(bundle, "onnxruntime", "fp32", threads=1)


@pytest.fixture(scope="module")
def scene():
    """Three tiles of 64 rows, of which the first has no detail."""
    image = np.tile(load_sample_photo("astronaut")[100:164, :300], (1, 7, 1))
    image[:, :750] = (90, 120, 200)
    return image


def decode_noisy(decoder, frame, snr_db):
    symbols = awgn(frame.symbols, snr_db, np.random.default_rng(0))
    return decoder.decode_result(dataclasses.replace(frame, symbols=symbols), snr_db)


@pytest.mark.parametrize(("size", "cbr"), [((192, 256), 1 / 12), ((70, 45), 1 / 4)])
def test_frame_has_the_budget_and_unit_power(encoder, decoder, photo, size, cbr):
    image = photo[: size[0], : size[1]]
    frame = encoder.encode(image, 10, cbr)
    assert frame.symbols.size == int(cbr * image.size)
    assert np.mean(np.abs(frame.symbols) ** 2) == pytest.approx(1, abs=1e-4)
    assert compute_psnr(image, decode_noisy(decoder, frame, 10).value) > 28


def test_psnr_rises_with_the_channel_snr_without_a_margin(encoder, decoder, photo):
    frame = encoder.encode(photo, 10, "1/12")
    snrs_db = [-5, 0, 10, 17, 25, 100]
    psnrs = [compute_psnr(photo, decode_noisy(decoder, frame, snr).value) for snr in snrs_db]
    assert encoder.manifest.snr_margins_db == ()
    assert psnrs[0] > 18 and min(np.diff(psnrs[:-1])) > 0.1 and psnrs[-1] > psnrs[-2] - 0.05


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "litert"])
def test_backend_passes_its_self_test_and_shares_frames(bundle, decoder, photo, backend):
    other_encoder, other_decoder = (cls(bundle, backend, "fp32", 1) for cls in (Encoder, Decoder))
    assert max(run_self_test(other_encoder), run_self_test(other_decoder)) < 0.005
    frame = other_encoder.encode(photo, 10, "1/8")
    decoded = decoder.decode(frame)
    assert compute_psnr(photo, decoded) > 28
    assert compute_psnr(decoded, other_decoder.decode(frame)) > 50


def test_constant_image_decodes_exactly(encoder, decoder):
    image = np.full((64, 96, 3), (3, 255, 130), np.uint8)
    np.testing.assert_array_equal(decode_noisy(decoder, encoder.encode(image), 0).value, image)


def test_16_bit_image_scores_like_its_8_bit_form(encoder, decoder, photo):
    decoded = decoder.decode(encoder.encode(photo.astype(np.uint16) * 16, white_level=4080))
    assert compute_psnr(decoder.decode(encoder.encode(photo)) * np.uint16(16), decoded, 4080) > 50


@pytest.mark.parametrize("channel", ["rayleigh,block=512", "loss=60%"])
def test_side_information_survives_fading_and_packet_loss(encoder, decoder, photo, channel):
    reception = through_channel(encoder.encode(photo, 10, "1/12"), channel, 10, seed=1)
    assert compute_psnr(photo, decoder.decode(reception.frame, reception.snr_db)) > 20


def test_failed_side_information_is_a_lost_tile(encoder, decoder, photo, scene):
    with pytest.raises(FrameLostError, match="side information"):
        decode_noisy(decoder, encoder.encode(photo), -15)
    frame = encoder.encode(scene, 10, "1/12")
    middle_tile = frame.split_tiles()[1]
    middle_tile[:] = middle_tile[::-1].copy()
    (region,) = decoder.decode_result(frame).lost_regions
    assert region.window[1].start < scene.shape[1] // 2 < region.window[1].stop


def test_scene_tiles_share_the_budget_by_content(encoder, decoder, scene):
    frame = encoder.encode(scene, 10, "1/12")
    counts = frame.header.symbol_counts
    assert sum(counts) == frame.symbols.size == scene.size // 12
    assert 5 * counts[0] < min(counts[1:])
    equal_header = dataclasses.replace(frame.header, symbol_counts=())
    symbols = np.concatenate(list(encoder.encode_tiles(scene, equal_header)))
    equal_frame = dataclasses.replace(frame, header=equal_header, symbols=symbols)
    shared, equal = (decode_noisy(decoder, f, 10).value for f in (frame, equal_frame))
    assert compute_psnr(scene, shared) > compute_psnr(scene, equal) + 0.5


def test_symbol_counts_travel_in_datagrams(encoder, decoder, scene, tmp_path):
    frame = encoder.encode(scene, 10, "1/12")
    profile = StreamDescriptor(frame.header, SampleFormat.from_name("ci16"), link=1)
    samples = map(Quantizer(profile.samples), build_link_frame(frame.split_tiles()))
    packets = [d.pack() for d in packetize_frame(bytes(8), 1, "scene", profile, samples)]
    datagrams = [Datagram.unpack(packet) for index, packet in enumerate(packets) if index % 10]
    path = tmp_path / "frame.open"
    SpooledFrame.create(path, datagrams[0].descriptor).close()
    spool = SpooledFrame.reopen(path)
    for datagram in datagrams:
        spool.add(datagram)
    header = spool.read_metadata()[1].header
    result = decoder.decode_received(receive_frame(header, spool.tiles()))
    spool.close()
    assert header == frame.header
    assert not result.lost_regions and compute_psnr(scene, result.value) > 28


def test_symbol_counts_travel_in_a_recording(cli, bundle, scene, tmp_path):
    write_image(tmp_path / "scene.png", scene)
    options = "--backend", "onnxruntime", "--precision", "fp32"
    recording, report_path = tmp_path / "tx.sigmf-meta", tmp_path / "report.json"
    assert cli("encode", bundle, tmp_path / "scene.png", "-o", recording, *options).code == 0
    assert len(set(read_profile(recording).header.symbol_counts)) == 3
    outputs = "-o", tmp_path / "rx.png", "--json", report_path
    assert cli("decode", bundle, recording, *outputs, *options).code == 0
    report = json.loads(report_path.read_text())
    assert report["lost_regions"] == []


def test_roi_improves_its_region(encoder, decoder):
    image, roi = load_sample_photo("astronaut")[:256, 64:384], np.zeros((256, 320), bool)
    window = slice(64, 192), slice(128, 256)
    roi[window] = True
    plain, focused = (
        decode_noisy(decoder, encoder.encode(image, 10, "1/20", roi=mask), 10)
        for mask in (None, roi)
    )
    psnrs = [compute_psnr(image[window], result.value[window]) for result in (plain, focused)]
    assert psnrs[1] > psnrs[0] + 2
    assert compute_psnr(image, focused.value) > 18 and focused.estimated_psnr_db is None


def test_masked_pixels_leave_their_symbols_to_the_rest(encoder, decoder, photo):
    valid = np.ones(photo.shape[:2], bool)
    valid[:, 128:] = False
    plain, masked = (
        decode_noisy(decoder, encoder.encode(photo, 10, "1/20", mask=mask), 10).value[:, :128]
        for mask in (None, valid)
    )
    assert compute_psnr(photo[:, :128], masked) > compute_psnr(photo[:, :128], plain) + 1


@pytest.mark.parametrize("target", [29, 33])
def test_target_psnr_is_met_and_estimated(encoder, decoder, photo, target):
    result = decode_noisy(decoder, encoder.encode(photo, 10, target_psnr=target), 10)
    assert result.estimated_psnr_db == pytest.approx(target, abs=0.7)
    assert compute_psnr(photo, result.value) == pytest.approx(target, abs=2)


def test_unreachable_target_names_one_that_works(encoder, photo):
    with pytest.raises(InputError, match="No rate reaches") as error:
        encoder.encode(photo, 0, target_psnr=60)
    limit = float(re.search(r"at most ([\d.]+) dB", str(error.value))[1])
    assert encoder.encode(photo, 0, target_psnr=limit).header.cbr > 0.2


def test_rate_below_the_side_information_names_one_that_works(encoder, decoder, photo):
    image = photo[:64, :64]
    with pytest.raises(InputError, match="too low for the side information") as error:
        encoder.encode(image, 10, "1/64")
    cbr = re.search(r"`cbr` of (1/\d+) to", str(error.value))[1]
    assert decoder.decode(encoder.encode(image, 10, cbr)).shape == image.shape
    with pytest.raises(InputError, match="use a larger image"):
        encoder.encode(photo[:8, :8])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"roi": np.ones((256, 192))}, "is 256x192, but the image is 192x256"),
        ({"roi": np.zeros((192, 256))}, "0 everywhere"),
        ({"target_psnr": 30, "cbr": "1/6"}, "either it or `cbr`"),
        ({"target_psnr": 30, "roi": np.ones((192, 256))}, "whole image"),
        ({"target_psnr": float("nan")}, "positive number"),
    ],
)
def test_encode_rejects_invalid_rate_options(encoder, photo, arguments, message):
    with pytest.raises(InputError, match=message):
        encoder.encode(photo, **arguments)


def test_target_psnr_needs_fitted_coefficients(bundle, photo, tmp_path):
    path = shutil.copytree(bundle, tmp_path / "bundle")
    manifest = json.loads((path / "manifest.json").read_text())
    (path / "manifest.json").write_text(json.dumps(manifest | {"psnr_coefficients": []}))
    with pytest.raises(InputError, match="`calib`"):
        Encoder(path, "onnxruntime", "fp32").encode(photo, target_psnr=30)


def test_fixed_rate_model_rejects_rate_options(edge_bundle, photo):
    with pytest.raises(InputError, match="starjscc-edge does not support `target_psnr`"):
        Encoder(edge_bundle, "onnxruntime", "fp32").encode(photo, target_psnr=30)


def test_transmit_command_takes_roi_and_target_psnr(cli, bundle, photo, photo_file, tmp_path):
    write_image(tmp_path / "roi.png", np.tri(*photo.shape[:2], dtype=np.uint8)[..., None])
    arguments = "transmit", bundle, photo_file, "--backend", "onnxruntime", "--precision", "fp32"
    assert cli(*arguments, "--roi", tmp_path / "roi.png").code == 0
    assert cli(*arguments, "--target-psnr", 31, "--json", tmp_path / "report.json").code == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["estimated_psnr_db"] == pytest.approx(31, abs=0.7)


def test_band_groups_share_one_budget_by_content(encoder, decoder, photo):
    detail = photo[:64, :96].astype(np.float32) / 100 - 1
    image = np.dstack([detail, np.full((64, 96, 4), 0.25, np.float32)])
    frame = encoder.encode(image, 10, "1/12")
    counts = sorted(count for (count,) in frame.header.mapping.symbol_counts)
    assert sum(counts) == frame.symbols.size == image.size // 12 and counts[0] < counts[-1]
    symbols = awgn(frame.symbols, 10, np.random.default_rng(0))
    result = decoder.decode_result(dataclasses.replace(frame, symbols=symbols))
    assert result.value.dtype == np.float32 and (result.value[..., 3:] == 0.25).all()
    psnr_db = compute_psnr(image, result.value, float(np.ptp(image)))
    assert psnr_db > 30 and result.estimated_psnr_db == pytest.approx(psnr_db, abs=3)


def test_encode_and_decode_commands_take_rate_options(cli, bundle, photo, photo_file, tmp_path):
    write_image(tmp_path / "roi.png", np.tri(*photo.shape[:2], dtype=np.uint8)[..., None])
    options = "--backend", "onnxruntime", "--precision", "fp32"
    estimates = {}
    for name, value in ("roi", tmp_path / "roi.png"), ("target-psnr", 31):
        sent, received, report = (tmp_path / f"{name}{end}" for end in ("-tx", "-rx", ".json"))
        assert cli("encode", bundle, photo_file, f"--{name}", value, "-o", sent, *options).code == 0
        assert cli("channel", f"{sent}.sigmf-meta", "--snr", 10, "-o", received).code == 0
        outputs = "-o", f"{received}.png", "--json", report
        assert cli("decode", bundle, f"{received}.sigmf-meta", *outputs, *options).code == 0
        estimates[name] = json.loads(report.read_text())["estimated_psnr_db"]
    assert estimates == {"roi": None, "target-psnr": pytest.approx(31, abs=0.7)}
