"""The diagnosis reports the cause and the fix of each common fault in an external model."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from edgejscc.errors import EdgeJsccWarning, InputError
from edgejscc.models.adapters import adapt, strongest

VARIABLE_RATE = {"channels": (4, 10)}
MASKED = {**VARIABLE_RATE, "tile": (8, 8), "side_information": ("mask",)}
OUTSIDE_MODULE = nn.Conv2d(12, 12, 1)


def normalize_per_image(code):
    return code / code.square().mean(dim=(1, 2, 3), keepdim=True).sqrt()


def encode_with_branch(encoder, image):
    code = encoder(image)
    return code if code.square().sum() < 1e-10 else normalize_per_image(code)


def encode_last_channels(encoder, image, channels):
    return encoder(image) * strongest(torch.arange(12.0)[None], channels)[:, :, None, None]


def encode_with_slice(encoder, image, channels):
    code = encoder(image)
    code[:, channels.int() :] = 0
    return code


def encode_with_loop(encoder, image):
    code = encoder(image)
    steps = code.flatten(2)
    return torch.stack([steps[:, :, t] for t in range(steps.shape[2])], 2).view_as(code)


FAULTS = {
    r"test_diagnosis.py:\d+ converts the SNR to a Python number": [
        {"encode": lambda e, x, snr_db: e(x) + float(snr_db)},
        {"encode": lambda e, x, snr_db: e(x) + torch.tensor([10 ** (snr_db[0] / 10)])},
        {"decode": lambda d, y, snr_db: d(y) if snr_db > 5 else d(y / 2)},
    ],
    "encoder's SNR is frozen": [{"encode": lambda e, x, snr_db: e(x)}],
    "decoder's SNR is frozen": [{"decode": lambda d, y, snr_db: d(y)}],
    "converts the rate to a Python number": [{"encode": encode_with_slice, **VARIABLE_RATE}],
    "rate is frozen: for channels=10, the encoder keeps 4": [
        {"encode": lambda e, x: F.pad(e(x)[:, :4], (0, 0, 0, 0, 0, 8)), **VARIABLE_RATE},
        {"encode": lambda e, x: (e(x), (torch.arange(12) < 4)[None]), **MASKED},
    ],
    "other than the first ones": [{"encode": encode_last_channels, **VARIABLE_RATE}],
    "mask must be 1 x 12": [{"encode": lambda e, x: (e(x), e(x) > 0), **MASKED}],
    "depends on the image.*normalised_by='adapter'": [{"encode": encode_with_branch}],
    r"is 2 \(1 per real value.*declared 1.*\+3.0 dB": [
        {"encode": lambda e, x: normalize_per_image(e(x)), "normalised_by": "model"}
    ],
    "not normalized.*depending on the image": [{"normalised_by": "model"}],
    "only zeros": [{"encode": lambda e, x: 0 * e(x)}],
    "decoder is not deterministic": [{"decode": lambda d, y: d(y + torch.randn_like(y))}],
    "Conv2d that is not part of its encoder": [{"encode": lambda e, x: OUTSIDE_MODULE(e(x))}],
    "does not match stride=3": [{"stride": 3}],
    "decoder returns the shape": [{"decode": lambda d, y: d(y)[..., 1:]}],
    "on a 2x2 image.*larger stride": [
        {"encode": lambda e, x: F.pad(e(x), [1] * 4, "reflect")[..., 1:-1, 1:-1]}
    ],
    r"failed at test_diagnosis.py:\d+: RuntimeError": [{"encode": lambda e, x: e(x).view(1, 7)}],
    "must return one tensor, not Tensor, Tensor": [{"encode": lambda e, x: (e(x), x)}],
    "do not pair into I and Q": [{"encode": lambda e, x: e(x)[:, :3]}],
    "at least 13 channels": [{"channels": 13}],
    "unknown parameter 'snr'": [{"encode": lambda e, x, snr: e(x)}],
    "Declare tile": [{"side_information": ("amplitude",)}],
    r"code is flat \(B x 192\)": [
        {"encode": lambda e, x: e(x).flatten(1), "tile": (8, 8), **VARIABLE_RATE}
    ],
    "Declare even channel counts": [{"channels": (5, 12)}],
    "zero-filled.*rate 4.0x.*6.0 dB": [
        {"encode": lambda e, x: F.pad(e(x)[:, :3], (0, 0, 0, 0, 0, 9))}
    ],
    "zero-filled.*rate_levels": [
        {"encode": lambda e, x: e(x) * (torch.arange(12)[:, None, None] < 8 * x[:, :1, ::2, ::2])}
    ],
    "Neither stride nor tile": [{"stride": None}],
    "The declared .* must be": [
        {"snr_db": (20, 0)},
        {"power": 0},
        {"iq": "pairs"},
        {"tile": (7, 8)},
        {"pixel_range": 255},
        {"channels": 0.5},
        {"side_information": "phase"},
        {"encoder": None},
    ],
}


@pytest.mark.parametrize(
    ("message", "declared"), [(text, case) for text, cases in FAULTS.items() for case in cases]
)
def test_invalid_adapter_error_names_cause(make_adapter, message, declared):
    with pytest.raises(InputError, match=message):
        adapt(make_adapter(**declared))


@pytest.mark.filterwarnings("error::edgejscc.errors.EdgeJsccWarning")
def test_valid_adapter_notes_only_cbr(make_adapter):
    def encode(encoder, image, snr_db):
        gain = float(torch.ones_like(image).mean()) / 2  # a constant, though made from the image
        return gain * normalize_per_image(encoder(image) + snr_db.reshape(-1, 1, 1, 1) / 1000)

    codec = adapt(make_adapter(encode=encode, normalised_by="model", power=0.5))
    assert codec.notes == ["Measured CBR: 1/2, in complex symbols per source value."]


@pytest.mark.parametrize(
    ("note", "declared"),
    [
        ("encoder normalizes across", {"encode": lambda e, x: e(x) / e(x).square().mean().sqrt()}),
        ("decoder normalizes across", {"decode": lambda d, y: d(y / y.std())}),
        ("Check the declared pixel range", {"decode": lambda d, y: 255 * d(y)}),
        ("compute_linear_scan", {"encode": encode_with_loop, "tile": (32, 32)}),
        ("iq='halves' is ignored", {"iq": "halves", **VARIABLE_RATE}),
    ],
)
def test_degraded_model_emits_warning(make_adapter, note, declared):
    with pytest.warns(EdgeJsccWarning) as caught:
        codec = adapt(make_adapter(**declared))
    assert [str(warning.message) for warning in caught] == codec.notes[1:]
    assert note in " ".join(codec.notes) and caught[0].filename == __file__


def test_wrong_pixel_range_error_names_correct_range(make_adapter):
    probe_mean = float(make_adapter().make_probe_images()[0].mean())

    def encode(encoder, image):
        return encoder(image / 255)

    def decode(decoder, code):
        image = decoder(code)
        return 255 * probe_mean * image / image.mean(dim=(1, 2, 3), keepdim=True)

    with pytest.raises(InputError, match=r"Declare pixel_range=\(0, 255\)"):
        adapt(make_adapter(encode=encode, decode=decode))
    notes = adapt(make_adapter(encode=encode, decode=decode, pixel_range=(0, 255))).notes
    assert not any("noiseless PSNR" in note for note in notes)


def test_relu_zeros_are_not_reported_as_zero_filling(make_adapter):
    adapter = make_adapter(encode=lambda e, x: e(x).relu(), trained=False)
    assert adapt(adapter, random_weights=True).config.cbr_range == ("1/2", "1/2")


def make_forward_adapter(make_adapter, offset_db=0, gain=1):
    """The `forward` restores the amplitude, and its true SNR is `offset_db` above the stated."""

    def forward(model, image, snr_db):
        code = model.encoder(image)
        deviation = (code.square().mean() / 10 ** ((snr_db + offset_db) / 10)).sqrt()
        return gain * model.decoder(code + deviation * torch.randn_like(code))

    return make_adapter(forward=forward, tile=(64, 64), side_information="amplitude")


def test_forward_check_accepts_matching_channel(make_adapter):
    assert "own forward agrees" in adapt(make_forward_adapter(make_adapter)).notes[-1]


@pytest.mark.parametrize("offset_db", [-3, 3])
def test_forward_check_measures_snr_offset(make_adapter, offset_db):
    with pytest.raises(InputError, match="own channel acts as") as error_info:
        adapt(make_forward_adapter(make_adapter, offset_db))
    measured_db = float(str(error_info.value).split("acts as ")[1].split()[0])
    assert measured_db == pytest.approx(20 + offset_db, abs=0.3)


def test_forward_check_detects_omitted_step(make_adapter):
    with pytest.raises(InputError, match="differ from its forward"):
        adapt(make_forward_adapter(make_adapter, gain=0.92))
