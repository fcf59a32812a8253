import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgejscc import Decoder, Encoder, Frame, FrameLostError, InputError
from edgejscc.errors import EdgeJsccWarning
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.imaging.tiling import Tiling
from edgejscc.link.channels import awgn
from edgejscc.link.simulate import through_channel
from edgejscc.runtime.component import make_cbr_input


@pytest.fixture(scope="module")
def frame(encoder, photo):
    return encoder.encode(photo, snr_db=10, cbr="1/6")


@pytest.fixture(scope="module")
def encoder_session(edge_bundle):
    return onnxruntime.InferenceSession(edge_bundle / "encoder.onnx")


def simulate_and_decode(decoder, frame, spec="awgn", snr_db=10):
    reception = through_channel(frame, spec, snr_db, 0)
    return decoder.decode(reception.frame, reception.snr_db)


def test_public_interface_round_trip(decoder, frame, photo):
    noise = np.random.default_rng(0).normal(0, 0.05**0.5, (frame.symbols.size, 2)) @ [1, 1j]
    image = decoder.decode(dataclasses.replace(frame, symbols=frame.symbols + noise), snr_db=10)
    assert (frame.symbols.dtype, frame.symbols.shape) == (np.complex64, (photo.size // 6,))
    assert (image.dtype, image.shape) == (np.uint8, photo.shape)
    assert compute_psnr(photo, image) > 27


@settings(max_examples=25)
@given(st.integers(1, 12), st.integers(1, 12), st.fractions("1/20", "1/4", max_denominator=5000))
def test_cbr_input_makes_graph_emit_exact_symbol_count(encoder_session, rows, columns, cbr):
    image = np.random.default_rng(0).random((1, 3, 8 * rows, 8 * columns), np.float32)
    symbol_count = math.floor(cbr * image.size)
    conditioning = {"snr_db": np.float32([10]), "cbr": make_cbr_input(symbol_count, image.size)}
    (code,) = encoder_session.run(["code"], {"image": image, **conditioning})
    assert np.array_equal(np.flatnonzero(code.ravel().view(np.complex64)), np.arange(symbol_count))


def test_encode_warns_of_clamped_snr(encoder, photo):
    with pytest.warns(EdgeJsccWarning, match="clamped to 25 dB"):
        assert encoder.encode(photo[:16, :16], snr_db=40).header.snr_db == 25


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (7, 3), (33, 65), (2049, 2)])
@pytest.mark.parametrize("cbr", ["1/20", "1/4"])
def test_round_trip_preserves_shape_budget_and_power(encoder, decoder, photo, size, cbr):
    image = np.resize(photo, (*size, 3))
    frame = encoder.encode(image, 10, cbr)
    header = frame.header
    assert 0 <= math.floor(Fraction(cbr) * image.size) - frame.symbols.size < header.tile_count
    for tile in frame.symbols.reshape(header.tile_count, -1) if frame.symbols.size else ():
        assert np.mean(np.abs(tile) ** 2) == pytest.approx(1, abs=1e-3)
    for spec in ("awgn", "phase=90"):
        assert simulate_and_decode(decoder, frame, spec).shape == image.shape


@pytest.mark.parametrize("level", [0, 128, 255])
def test_constant_image_is_reconstructed(encoder, decoder, level):
    image = np.full((64, 64, 3), level, np.uint8)
    assert compute_psnr(image, simulate_and_decode(decoder, encoder.encode(image))) > 28


def test_quality_rises_with_snr_and_with_rate(encoder, decoder, photo):
    points = [(1, "1/20"), (1, "1/6"), (13, "1/6")]
    scores = [
        compute_psnr(photo, simulate_and_decode(decoder, encoder.encode(photo, *p), snr_db=p[0]))
        for p in points
    ]
    assert np.diff(scores).min() > 0.5


@pytest.mark.parametrize(
    ("spec", "max_db"), [("gain=-23,phase=117", 0.2), ("loss=5%", 2), ("loss=20%", 4)]
)
def test_link_loss_is_bounded_overall_and_per_stripe(decoder, frame, photo, spec, max_db):
    clean, impaired = simulate_and_decode(decoder, frame), simulate_and_decode(decoder, frame, spec)
    assert compute_psnr(photo, clean) - compute_psnr(photo, impaired) < max_db
    for rows in (slice(top, top + 8) for top in range(0, len(photo), 8)):
        assert (
            compute_psnr(photo[rows], clean[rows]) - compute_psnr(photo[rows], impaired[rows])
            < max_db + 1.5
        )


def test_tile_borders_have_no_seam(encoder, decoder, photo):
    header = dataclasses.replace(encoder.make_header(photo.shape), tiling=Tiling(192, 136, 8))
    tiled = Frame(header, np.concatenate(list(encoder.encode_tiles(photo, header))))
    error = simulate_and_decode(decoder, tiled).astype(float) - photo
    gradient_energy = np.mean(np.diff(error, axis=1) ** 2, axis=(0, 2))
    assert (
        gradient_energy[120:136].max()
        < 1.3 * np.delete(gradient_energy[96:160], slice(24, 40)).max()
    )


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_round_trip_preserves_12_bit_depth(edge_bundle, photo, backend):
    encoder, decoder = (
        component(edge_bundle, backend, "fp32", 1) for component in (Encoder, Decoder)
    )
    image_8_bit = photo[:64, :96]
    image_12_bit = np.rint(image_8_bit * (4095 / 255)).astype(np.uint16)
    decoded = simulate_and_decode(decoder, encoder.encode(image_12_bit, white_level=4095))
    assert decoded.dtype == np.uint16 and len(np.unique(decoded)) > 1000
    expected_psnr = compute_psnr(
        image_8_bit, simulate_and_decode(decoder, encoder.encode(image_8_bit))
    )
    assert compute_psnr(image_12_bit, decoded, 4095) == pytest.approx(expected_psnr, abs=0.1)


def test_decode_ignores_values_of_erased_symbols(decoder, frame, photo):
    symbols, reliability = frame.symbols.copy(), np.ones(frame.symbols.size)
    symbols[-2000:], reliability[-2000:] = np.nan, 0
    assert compute_psnr(photo, decoder.decode(Frame(frame.header, symbols, reliability))) > 25
    with pytest.raises(FrameLostError):
        decoder.decode(Frame(frame.header, symbols, 0 * reliability))
    with pytest.raises(InputError, match="reliability"):
        decoder.decode(Frame(frame.header, symbols, -reliability))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda s: s * np.nan, "NaN"),
        (lambda s: s * 1e9, "values over"),
        (lambda s: s[:-1], "needs a 1-D array"),
        (lambda s: s.real, "complex"),
    ],
)
def test_decode_rejects_invalid_symbols(decoder, frame, corrupt, message):
    with pytest.raises(InputError, match=message):
        decoder.decode(dataclasses.replace(frame, symbols=corrupt(frame.symbols)))


def test_decode_rejects_other_pair_id(decoder, frame):
    with pytest.raises(InputError, match="from pair 0000"):
        decoder.decode(Frame(dataclasses.replace(frame.header, pair_id="0" * 16), frame.symbols))


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (np.zeros((8, 8, 3), complex), {}, "integers or floats"),
        (np.zeros((8, 8), "u1"), {}, "H x W x C"),
        (np.zeros((8, 8, 257), "u1"), {}, "takes 3 bands"),
        (np.zeros((0, 8, 3), "u1"), {}, "empty"),
        (np.zeros((8, 8, 3), "u2"), {"white_level": 70_000}, "white level"),
        (np.zeros((8, 8, 3), "u1"), {"cbr": "1/2"}, "outside the trained range"),
        (np.zeros((8, 8, 3), "u1"), {"snr_db": math.nan}, "SNR"),
    ],
)
def test_encode_rejects_invalid_arguments(encoder, image, options, message):
    with pytest.raises(InputError, match=message):
        encoder.encode(image, **options)


def test_encoder_and_decoder_are_thread_safe(encoder, decoder, photo):
    def transmit_rows(top):
        frame = encoder.encode(photo[top : top + 32])
        noisy = awgn(frame.symbols, 10, np.random.default_rng(0))
        return decoder.decode(dataclasses.replace(frame, symbols=noisy))

    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(
            list(pool.map(transmit_rows, range(8))), list(map(transmit_rows, range(8)))
        )


@pytest.mark.parametrize(("size", "threads"), [(32, 1), (192, None)])
def test_single_thread_is_selected_only_for_small_tiles(
    edge_bundle, photo, monkeypatch, size, threads
):
    monkeypatch.setattr("edgejscc.runtime.execution._MIN_MULTITHREADED_MACS", 80e6)
    encoder = Encoder(edge_bundle, "onnxruntime", "fp32")
    assert encoder.encode(photo[:size, :size]).symbols.size == size * size // 2
    assert list(encoder._sessions)[-1] == (False, threads)


def test_decode_rejects_array_argument(encoder, decoder, photo):
    with pytest.raises(InputError, match="takes a Frame"):
        decoder.decode(encoder.encode(photo[:16, :16]).symbols)
