import functools

import numpy as np
import pytest
import torch

from edgejscc import InputError, models
from edgejscc.export.costs import count_module_costs
from edgejscc.imaging.patterns import load_sample_photo
from edgejscc.imaging.pixels import to_planar
from edgejscc.models import quantization
from edgejscc.models.quantization import equalize_channels
from edgejscc.models.reference import GainReference
from edgejscc.models.registry import WEIGHTS_DIRECTORY


@pytest.fixture(scope="module", params=["starjscc", "starjscc-edge"])
def shipped_model(request):
    return models.load(request.param).requires_grad_(False)


def make_conditioning(snr_db, cbr):
    return torch.tensor(snr_db), torch.tensor(cbr)


def test_model_sizes_are_within_budgets():
    paper, edge = (count_module_costs(models.build(name)) for name in ("starjscc", "starjscc-edge"))
    assert paper["encoder"].parameters + paper["decoder"].parameters == pytest.approx(5.1e6, 0.03)
    assert edge["encoder"].parameters <= 800_000
    assert 3e9 < edge["encoder"].count_macs(512, 768) <= 4.5e9


def test_shipped_weights_have_model_cards_and_fit_in_30_mb():
    files = list(WEIGHTS_DIRECTORY.glob("*.safetensors"))
    assert all(path.with_suffix(".md").is_file() for path in files)
    assert 0 < sum(path.stat().st_size for path in files) <= 30e6


def test_encoder_normalizes_power_per_image(shipped_model, photo):
    image = torch.from_numpy(to_planar(photo[:48, :64]))
    batch = torch.cat([image, torch.zeros_like(image), torch.full_like(image, 0.5)])
    codes = shipped_model.encoder(
        batch, *make_conditioning([0.0, 10, 25], [1 / 20, 1 / 7, 1 / 4])
    ).flatten(1)
    for code, count in zip(codes, (460, 1316, 2304), strict=True):
        assert float(code.square().sum()) == pytest.approx(count, 1e-3)
        assert code[2 * count - 1] != 0
        assert not code[2 * count :].any()
    single_code = shipped_model.encoder(image, *make_conditioning([0.0], [1 / 20]))
    torch.testing.assert_close(single_code.flatten(), codes[0], atol=1e-3, rtol=1e-3)


def test_decoder_ignores_values_beyond_rate(shipped_model):
    code = torch.randn(1, 96, 4, 4)
    other = code.clone()
    other[:, 32:] = 9
    point = make_conditioning([10.0], [1 / 12])
    assert torch.equal(shipped_model.decoder(code, *point), shipped_model.decoder(other, *point))


def test_psnr_increases_with_snr_and_cbr(shipped_model, photo):
    image = torch.from_numpy(to_planar(photo[:128, :128]))
    noise = torch.randn(
        shipped_model.get_code_shape(image), generator=torch.Generator().manual_seed(0)
    )
    points = [(1.0, 1 / 20), (1.0, 1 / 12), (10.0, 1 / 12), (10.0, 1 / 6), (20.0, 1 / 6)]
    errors = [
        (shipped_model(image, *make_conditioning([s], [c]), noise) - image).square().mean()
        for s, c in points
    ]
    psnr_db = -10 * np.log10(errors)
    assert (np.diff(psnr_db) > 0).all()
    assert psnr_db[3] > 30


def make_checkerboard(height, width, color):
    """Return 3 x 64 x 64 pixels of `height` x `width` cells, in `color` and its complement."""
    rows, columns = torch.arange(64)[:, None] // height, torch.arange(64) // width
    return ((rows + columns) % 2 - torch.tensor(color)[:, None, None]).abs().float()


PATTERNS = [
    make_checkerboard(height, width, color)
    for height, width in [(1, 1), (1, 2), (2, 2), (4, 4), (2, 64), (4, 64)]
    for color in [(1, 1, 1), (1, 0, 1)]
]


def test_checkerboard_patch_has_limited_effect_on_other_pixels(shipped_model):
    image = torch.from_numpy(to_planar(load_sample_photo("astronaut")[128:384, 128:384]))
    images = image.repeat(1 + len(PATTERNS), 1, 1, 1)
    images[1:, :, :48, :48] = torch.stack(PATTERNS)[..., :48, :48]
    noise = torch.randn(
        shipped_model.get_code_shape(image), generator=torch.Generator().manual_seed(0)
    )
    decoded = shipped_model(
        images, *make_conditioning([10.0] * len(images), [1 / 6] * len(images)), noise
    )
    errors = (decoded - images)[..., 64:, :].square().mean(dim=(1, 2, 3))
    assert 10 * (errors.max() / errors[0]).log10() < 4


def test_checkerboard_activations_fit_in_fp16(shipped_model):
    images, peaks = torch.stack(PATTERNS), []
    point = make_conditioning([0.0] * len(images), [1 / 4] * len(images))
    run = functools.partial(
        shipped_model, images, *point, torch.zeros(shipped_model.get_code_shape(images))
    )
    quantization.observe_outputs(
        quantization.find_quantizers(shipped_model),
        run,
        lambda _, values: peaks.append(values.abs().max()),
    )
    assert max(peaks) < 1000


@pytest.mark.parametrize("is_enabled", [False, True])
@pytest.mark.parametrize(
    ("name", "switch"),
    [("starjscc", "mirrored"), ("starjscc-edge", "damps_means"), ("starjscc-edge", "bounded")],
)
def test_load_infers_switches_from_state_dict(name, switch, is_enabled, tmp_path):
    torch.save(models.build(name, **{switch: is_enabled}).state_dict(), tmp_path / "bare.pt")
    assert getattr(models.load(name, tmp_path / "bare.pt").config, switch) == is_enabled


def test_gain_reference_attenuates_channel_means():
    features = torch.ones(1, 8, 16, 16)
    assert GainReference(True).add(features)[:, 1:].unique().tolist() == [0.5]


def test_encoder_rejects_size_not_divisible_by_stride(shipped_model):
    with pytest.raises(InputError, match="multiple of 8"):
        shipped_model.encoder(torch.zeros(1, 3, 20, 16), *make_conditioning([10.0], [0.1]))


@pytest.mark.parametrize("damps_means", [False, True])
def test_gain_reference_recovers_transmit_gain(damps_means):
    reference = GainReference(damps_means)
    features = torch.randn(2, 8, 6, 5)
    features[:, 0] -= features[:, 0].mean(dim=(1, 2), keepdim=True)
    gains = torch.tensor([0.3, 4.0]).reshape(2, 1, 1, 1)
    restored, estimated_gains = reference.remove(reference.add(features) * gains)
    torch.testing.assert_close(estimated_gains, gains)
    torch.testing.assert_close(restored, features)


@pytest.mark.parametrize("name", ["starjscc", "starjscc-edge"])
@torch.no_grad()
def test_equalization_preserves_output_and_amplifies_channels(name, photo):
    model = models.build(name)
    image = torch.from_numpy(to_planar(photo[:32, :64]))
    run = functools.partial(
        model, image, *make_conditioning([10.0], [0.2]), torch.randn(1, 96, 4, 8)
    )
    quantizer = next(
        quantizer
        for name, quantizer in quantization.find_quantizers(model).items()
        if name.endswith(".product")
    )
    sizes = []
    quantizer.register_forward_hook(lambda *call: sizes.append(call[2].abs().mean()))
    before = run()
    equalize_channels(model, run, quantization.estimate_initial_scales(model, run))
    torch.testing.assert_close(run(), before, atol=1e-4, rtol=0)
    assert sizes[-1] > 1.1 * sizes[0]
