"""An adapted model exposes the bundle's conventions, and receives its native ones."""

import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from edgejscc.models.adapters import adapt, strongest
from edgejscc.models.adapters.side_information import SideInformation

IMAGE = torch.rand(1, 3, 12, 20, generator=torch.manual_seed(1))
SNR = torch.tensor([10.0])
MASKED = {"tile": (12, 20), "channels": (3, 9), "side_information": ("mask", "amplitude")}


def get_max_cbr(codec):
    return torch.tensor([float(Fraction(codec.config.cbr_range[1]))])


def make_recording_decoder(captured):
    """Return a `decode` function that stores the decoder's input in `captured`."""

    def decode(decoder, code, size):
        captured["code"] = code
        return torch.zeros(len(code), 3, *size)

    return decode


def select_by_energy(encoder, image, channels):
    code = encoder(image)
    return code, strongest(code.square().mean(dim=(2, 3)), channels)


SHAPES = {
    "maps": lambda code: code,
    "channels last": lambda code: code.permute(0, 2, 3, 1),
    "tokens": lambda code: code.flatten(2).transpose(1, 2),
    "flat": lambda code: code.flatten(1),
    "complex": lambda code: torch.complex(code[:, :6], code[:, 6:]),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("iq", ["neighbours", "halves"])
@pytest.mark.parametrize("size", [{}, {"stride": 4}, {"tile": (12, 20)}], ids=str)
@torch.no_grad()
def test_round_trip_preserves_native_symbols_and_power(make_adapter, shape, iq, size):
    captured = {}
    adapter = make_adapter(
        encode=lambda e, x: SHAPES[shape](e(x)),
        decode=make_recording_decoder(captured),
        power=2,
        iq=iq,
        **size,
    )
    codec, native_code = adapt(adapter), SHAPES[shape](adapter.encoder(IMAGE))
    assert codec.config.cbr_range == ("1/2", "1/2")
    code = codec.encoder(IMAGE, SNR, get_max_cbr(codec))
    assert code.shape == codec.get_code_shape(IMAGE)
    flat = native_code.flatten()
    if not native_code.is_complex():
        flat = torch.complex(*(flat.chunk(2) if iq == "halves" else (flat[::2], flat[1::2])))
    rms = flat.abs().square().mean().sqrt()
    torch.testing.assert_close(torch.view_as_complex(code.reshape(-1, 2)), flat / rms)
    codec.decoder(code, SNR, get_max_cbr(codec))
    torch.testing.assert_close(captured["code"], native_code * math.sqrt(2) / rms)


@torch.no_grad()
def test_pixel_range_is_mapped_in_both_directions(make_adapter):
    captured = []

    def encode(encoder, image):
        captured.append(image)
        return encoder(image).squeeze(0)

    declared = {"pixel_range": (-1, 1), "tile": (12, 20), "side_information": ("amplitude",)}
    codec = adapt(make_adapter(encode=encode, **declared))
    decoded = codec.decoder(codec.encoder(IMAGE, SNR, get_max_cbr(codec)), SNR, get_max_cbr(codec))
    torch.testing.assert_close(captured[-1], 2 * IMAGE - 1)
    torch.testing.assert_close(decoded, IMAGE, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("symbols", "channels"), [(120, 4), (179, 5), (180, 6), (300, 10)])
@pytest.mark.parametrize("axis", [1, -1])
@torch.no_grad()
def test_variable_rate_transmits_complete_channels(make_adapter, symbols, channels, axis):
    captured = {}
    adapter = make_adapter(
        encode=lambda e, x: e(x).movedim(1, axis),
        decode=make_recording_decoder(captured),
        channels=(4, 10),
        channel_axis=axis,
    )
    codec, cbr = adapt(adapter), torch.tensor([(symbols + 0.5) / IMAGE.numel()])
    assert codec.config.cbr_range == ("1/6", "5/12")
    assert codec.get_conditioning_inputs("encoder") == ("cbr",)
    code = codec.encoder(IMAGE, SNR, cbr)
    assert not code.flatten()[2 * symbols :].any()
    assert float(code.square().sum()) == pytest.approx(symbols, rel=1e-5)
    codec.decoder(code + (code == 0), SNR, cbr)
    received, native_code = captured["code"].movedim(axis, 1), adapter.encoder(IMAGE)[:, :channels]
    assert not received[:, channels:].any()
    torch.testing.assert_close(
        received[:, :channels], native_code / (2 * native_code.square().mean()).sqrt()
    )


@pytest.mark.parametrize("bound_index", [0, 1])
@torch.no_grad()
def test_mask_and_amplitude_are_counted_and_survive_noise(make_adapter, bound_index):
    captured = {}
    adapter = make_adapter(
        encode=select_by_energy, decode=make_recording_decoder(captured), **MASKED
    )
    codec, channels = adapt(adapter), MASKED["channels"][bound_index]
    symbols = Fraction(codec.config.cbr_range[bound_index]) * IMAGE.numel()
    prefix_symbol_count = codec.get_details()["declared"]["side_symbols"]
    assert (prefix_symbol_count, symbols) == ((12 + 12) * 10, prefix_symbol_count + channels * 30)
    cbr = torch.tensor([float((symbols + 0.5) / IMAGE.numel())])
    code = codec.encoder(IMAGE, SNR, cbr)
    assert not code.flatten()[2 * int(symbols) :].any()
    assert float(code.square().sum()) == pytest.approx(symbols, rel=1e-5)
    native_code, mask = select_by_energy(adapter.encoder, IMAGE, torch.tensor([channels]))
    assert mask[0, channels:].any()

    # Noise at 0 dB on the side information only, which isolates its errors.
    noisy = code.repeat(200, 1, 1, 1)
    noisy.flatten(1)[:, : 2 * prefix_symbol_count] += math.sqrt(0.5) * torch.randn(
        200, 2 * prefix_symbol_count
    )
    codec.decoder(noisy, SNR.repeat(200), cbr.repeat(200))
    expected = (native_code * mask[:, :, None, None]).expand(200, -1, -1, -1)
    torch.testing.assert_close(captured["code"], expected, rtol=2.5e-3, atol=1e-5)

    code.flatten(1)[:, : 2 * prefix_symbol_count] *= -1
    codec.decoder(code, SNR, cbr)
    assert not torch.allclose(captured["code"], expected[:1], rtol=0.5)


@pytest.mark.parametrize(
    "declared", [{}, {"encode": select_by_energy, **MASKED}], ids=["plain", "masked"]
)
@torch.no_grad()
def test_black_image_decodes_to_black(make_adapter, declared):
    codec = adapt(make_adapter(**declared))
    code = codec.encoder(0 * IMAGE, SNR, get_max_cbr(codec))
    assert codec.decoder(code, SNR, get_max_cbr(codec)).abs().max() < 1e-3


@given(st.lists(st.integers(0, 4), min_size=1, max_size=12), st.integers(0, 12))
def test_strongest_matches_stable_sort(values, count):
    expected = sorted(range(len(values)), key=lambda index: -values[index])[:count]
    mask = strongest(torch.tensor([values]).float(), torch.tensor([count]))
    assert mask[0].nonzero().flatten().tolist() == sorted(expected)


@given(st.floats(-23.9, 23.9))
def test_amplitude_quantization_error_is_bounded(octaves):
    side_information, power = SideInformation(True, 0, 5), torch.tensor([2.0**octaves])
    assert (
        abs(
            float(side_information.decode_power(side_information.encode(power, None)) / power)
            ** 0.5
            - 1
        )
        < 2.1e-3
    )


def test_cuda_calls_are_redirected_to_cpu(make_adapter):
    def encode(encoder, image, snr_db):
        gain = torch.tensor(snr_db).to(image.get_device()) + torch.ones(1, device="cuda:1")
        return encoder.cuda()(image.to("cuda")) + gain.cuda().reshape(-1, 1, 1, 1)

    assert adapt(make_adapter(encode=encode)).get_conditioning_inputs("encoder") == ("snr_db",)
