"""The symbol budget of models that require their full code."""

import dataclasses
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgejscc import InputError
from edgejscc.bundle import Bundle
from edgejscc.bundle.writer import InMemoryBundle
from edgejscc.errors import EdgeJsccWarning
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.imaging.tiling import Tiling
from edgejscc.link.frame import Header, ReceivedTile
from edgejscc.link.puncturing import depuncture, puncture
from edgejscc.runtime import budget
from edgejscc.runtime.pair import open_pair


def make_full_code_bundle(path, cbr_range=("1/6", "1/6"), side_symbols=0):
    staged_bundle = InMemoryBundle.from_bundle(Bundle(path))
    details = {"whole_tiles": True, "declared": {"side_symbols": side_symbols}}
    staged_bundle.manifest = dataclasses.replace(
        staged_bundle.manifest, details=details, cbr_range=cbr_range
    )
    return staged_bundle


@pytest.fixture(scope="module")
def fixed_rate_pair(edge_bundle):
    return open_pair(make_full_code_bundle(edge_bundle), "onnxruntime", "fp32", 1)


def test_padding_is_punctured_unless_cbr_covers_it(fixed_rate_pair, photo):
    (encoder, decoder), image = fixed_rate_pair, photo[:94, :127]
    with pytest.warns(EdgeJsccWarning, match="punctured"):
        frame = encoder.encode(image)
    assert frame.symbols.size == image.size // 6
    assert np.mean(np.abs(frame.symbols) ** 2) == pytest.approx(1, abs=1e-4)
    assert "2.8% of the code" in encoder.get_frame_notes(frame.header)[0]
    unpunctured = encoder.encode(image, cbr=Fraction(96 * 128, 94 * 127 * 6), warn=False)
    assert unpunctured.symbols.size == 96 * 128 * 3 // 6
    assert (
        compute_psnr(image, decoder.decode(unpunctured))
        > compute_psnr(image, decoder.decode(frame))
        > 28
    )
    with pytest.raises(InputError, match="trained range"):
        encoder.encode(image, cbr="1/5")


def test_excessive_padding_or_side_information_raises_cbr(edge_bundle, fixed_rate_pair, photo):
    side_information_pair = open_pair(
        make_full_code_bundle(edge_bundle, side_symbols=9), "onnxruntime", "fp32", 1
    )
    for (encoder, decoder), size in ((fixed_rate_pair, 9), (side_information_pair, 15)):
        with pytest.warns(EdgeJsccWarning, match="took CBR"):
            frame = encoder.encode(photo[:size, :size])
        assert frame.symbols.size == 16 * 16 * 3 // 6
        assert f"took CBR {frame.header.cbr}" in encoder.get_frame_notes(frame.header)[0]
        assert decoder.decode(frame).shape == (size, size, 3)


@pytest.fixture(scope="module")
def variable_rate_manifest(edge_bundle):
    return make_full_code_bundle(edge_bundle, ("1/12", "1/6")).manifest


@given(st.integers(57, 3000), st.integers(57, 3000), st.sampled_from(["1/12", "1/9", "1/6"]))
def test_variable_rate_is_lowered_before_puncturing(variable_rate_manifest, height, width, cbr):
    shape, tiling = (height, width, 3), Tiling.for_dynamic_shape(height, width, 8)
    header = Header(
        "", shape, tiling, budget.resolve_frame_cbr(variable_rate_manifest, shape, tiling, cbr), 10
    )
    budget.validate_frame_cbr(variable_rate_manifest, header)
    assert header.symbol_count <= Fraction(cbr) * height * width * 3
    count, values = (
        budget.count_network_symbols(variable_rate_manifest, header),
        tiling.height * tiling.width * 3,
    )
    assert values // 12 <= count <= values // 6
    assert cbr == "1/12" or count == header.symbols_per_tile


def test_depuncture_error_is_white_at_reported_snr():
    symbols = np.random.default_rng(0).standard_normal(40_000, np.float32).view(np.complex64)
    symbols[:2000] *= 10
    symbols /= np.sqrt(np.mean(np.abs(symbols) ** 2))
    tile = depuncture(ReceivedTile(puncture(symbols, 19_000), 100), symbols.size)
    errors = np.abs(tile.symbols - symbols) ** 2
    assert 10 * np.log10(errors.mean()) == pytest.approx(-tile.snr_db, abs=0.5)
    assert errors[:2000].mean() < 1.2 * errors.mean()
