"""A model that selects each position's channel count, from its adapter to a decoded frame."""

import dataclasses
from fractions import Fraction

import numpy as np
import pytest
import torch

from edgejscc import Decoder, Encoder
from edgejscc.errors import InputError
from edgejscc.imaging.io import write_image
from edgejscc.imaging.pixels import from_planar, to_planar
from edgejscc.link.channels import awgn
from edgejscc.models.adapters import adapt
from edgejscc.runtime.selftest import run_self_test
from edgejscc.workflows.evaluate import Options, evaluate
from edgejscc.workflows.export import export

LEVELS = (2, 6, 12)


def encode(encoder, image):
    brightness = image[:, 0, ::2, ::2].contiguous()
    return encoder(image), torch.searchsorted(torch.tensor([0.3, 0.6]), brightness)


def decode(decoder, code, rate_map):
    return decoder(code + torch.tensor([0.1, 0.05, 0.0])[rate_map][:, None])


DECLARED = {"encode": encode, "decode": decode, "rate_levels": LEVELS, "tile": (32, 32)}


@pytest.mark.filterwarnings("ignore::edgejscc.errors.EdgeJsccWarning")
@pytest.mark.parametrize("is_free", [False, True])
def test_evaluation_compares_at_the_achieved_cbr(
    make_adapter, get_cached_bundle, photo, tmp_path, is_free
):
    bundle = get_cached_bundle(
        "own-rate", lambda path: export(adapt(make_adapter(**DECLARED, snr_db=(7, 20))), path)
    )
    image = photo[:32, :32]
    write_image(tmp_path / "0.png", image)
    options = Options([10], draws=1, baselines=["jpeg"], free_side_information=is_free)
    evaluation = evaluate([bundle], tmp_path / "0.png", options)
    model, capacity, _ = evaluation.rows
    levels = torch.searchsorted(torch.tensor([0.3, 0.6]), torch.tensor(image[::2, ::2, 0] / 255))
    payload_count = int(torch.tensor(LEVELS)[levels].sum()) // 2
    assert model["symbols"] == payload_count + (0 if is_free else model["side_symbols"])
    assert model["system"].endswith("(free side information)") == is_free
    assert capacity["symbols"] == pytest.approx(model["symbols"], rel=0.002, abs=1)
    assert capacity["psnr_db_minus_first"] == capacity["psnr_db"] - model["psnr_db"]
    chart = evaluation.make_chart(evaluation.metric_columns[0], "cbr")
    assert chart.panels["SNR 10 dB"][0].x == [model["symbols"] / image.size]


@pytest.mark.filterwarnings("ignore::edgejscc.errors.EdgeJsccWarning")
def test_frame_has_only_selected_values_and_matches_pytorch(make_adapter, tmp_path):
    adapter = make_adapter(**DECLARED, snr_db=(7, 20))
    bundle = export(adapt(adapter), tmp_path / "bundle").bundle
    encoder, decoder = (cls(bundle, "onnxruntime", "fp32") for cls in (Encoder, Decoder))
    assert max(map(run_self_test, (encoder, decoder))) < 0.005
    rng, overheads = np.random.default_rng(0), set()
    for low in 0, 120:
        image = rng.integers(low, 256, (32, 32, 3), np.uint8)
        with torch.no_grad():
            code, rate_map = encode(adapter.encoder, torch.from_numpy(to_planar(image)))
            mask = torch.arange(12)[:, None, None] < torch.tensor(LEVELS)[rate_map]
            expected = from_planar(decode(adapter.decoder, code * mask, rate_map).numpy())
        frame = encoder.encode(image)
        assert frame.header.cbr == Fraction(frame.symbols.size, image.size)
        assert np.mean(np.abs(frame.symbols) ** 2) == pytest.approx(1, abs=0.02)
        assert np.abs(decoder.decode(frame).astype(int) - expected).max() <= 2
        overheads.add(frame.symbols.size - int(mask.sum()) // 2)
    assert len(overheads) == 1
    noisy = dataclasses.replace(frame, symbols=awgn(frame.symbols, 7, rng))
    assert not decoder.decode_result(noisy, 7).warnings
    scene = rng.integers(160, 256, (60, 50, 3), np.uint8)
    frame = encoder.encode(scene)
    assert len(frame.header.symbol_counts) == frame.header.tile_count > 1
    assert np.abs(decoder.decode(frame).astype(int) - scene).max() <= 2


@pytest.mark.parametrize(
    ("message", "declared"),
    [
        ("ascending channel counts", {"rate_levels": (6, 2, 12)}),
        ("Declare rate_levels", {"rate_levels": ()}),
        ("Declare tile", {"tile": None}),
        ("Omit channels", {"channels": 12}),
        ("real code of B x 16 x rows", {"rate_levels": (2, 6, 16)}),
        ("indices into rate_levels, 0 to 1", {"rate_levels": (2, 12)}),
        ("converts the rate map", {"decode": lambda d, y, rate_map: d(y) * int(rate_map.max())}),
    ],
)
def test_invalid_rate_map_adapter_error_names_cause(make_adapter, message, declared):
    with pytest.raises(InputError, match=message):
        adapt(make_adapter(**DECLARED | declared))
