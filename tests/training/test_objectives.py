"""The sampling and the losses of the image codecs' objectives."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from edgejscc import models
from edgejscc.imaging.metrics import compute_ssim_and_ms_ssim
from edgejscc.imaging.pixels import to_planar
from edgejscc.link.channels import ChannelSimulator, awgn, parse_channel
from edgejscc.link.spreading import LANES, Spreader
from edgejscc.tasks.reconstruction import training
from edgejscc.training import rate_maps, synthetic
from edgejscc.training.channels import sample_faded_snr, sample_mismatched_snr
from edgejscc.training.losses import compute_ms_ssim
from edgejscc.training.settings import ReconstructionSettings
from edgejscc.variable_rate.allocation import CHANNEL_COUNTS, allocate_levels
from edgejscc.variable_rate.spectrum import measure_spectrum
from edgejscc.workflows.train import train

ADAPTIVE = "starjscc-adaptive"
TINY_CONFIGS = {
    "starjscc": {"widths": [12, 16, 16], "depths": [0, 0, 1], "expansion": 1},
    "starjscc-edge": {"encoder": [32, 8, 1], "decoder": [32, 8, 1]},
    ADAPTIVE: {"encoder": [[32, 8, 1, 0], [8, 8, 0, 0]], "decoder": [[32, 8, 1, 0]]},
}


class Interrupted(Exception):
    pass


@pytest.fixture
def make_settings(photo_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "MIN_CALIBRATION_PIXELS", 2**14)
    monkeypatch.setattr(synthetic, "IMAGE_COUNT", 16)

    def make(model, **options):
        defaults = {"steps": 4, "crops": (64,), "batch_pixels": 2**13, "device": "cpu"}
        defaults |= {"from_scratch": True, "config": TINY_CONFIGS[model]}
        return ReconstructionSettings(
            model, photo_directory, tmp_path / "run", **defaults | options
        )

    return make


def create_objective(settings):
    torch.manual_seed(0)
    settings = settings.resolve_defaults({})
    objective = training.ReconstructionObjective.create(settings, torch.device("cpu"))
    objective.prepare(0)
    return objective


def make_generator():
    return torch.Generator().manual_seed(0)


def make_sampler():
    model = models.build(ADAPTIVE, **TINY_CONFIGS[ADAPTIVE])
    return rate_maps.RateMapSampler(model.config, model.variable_rate, make_generator())


def get_mean_channel_counts(rate_map):
    return torch.tensor(CHANNEL_COUNTS)[rate_map.long()].float().mean(dim=(1, 2, 3))


@pytest.mark.parametrize("shape", [(176, 176), (161, 203)])
def test_ms_ssim_equals_evaluation_metric(photo, shape):
    reference = np.pad(photo, ((0, 203), (0, 203), (0, 0)), "wrap")[: shape[0], : shape[1]]
    decoded = (0.9 * reference + np.random.default_rng(0).normal(0, 12, reference.shape)).clip(
        0, 255
    )
    decoded = decoded.astype(np.uint8)
    actual = compute_ms_ssim(*(torch.from_numpy(to_planar(x)) for x in (reference, decoded)))
    assert float(actual) == pytest.approx(compute_ssim_and_ms_ssim(reference, decoded)[1], abs=1e-4)


@pytest.mark.parametrize("size", [8, 32])
def test_ms_ssim_gradient_is_finite_for_small_inverted_crops(size):
    reference = torch.rand(2, 3, size, size, generator=make_generator())
    decoded = (1 - reference).requires_grad_()
    compute_ms_ssim(reference, decoded).sum().backward()
    assert decoded.grad.isfinite().all()
    assert compute_ms_ssim(reference, reference).tolist() == pytest.approx([1, 1], abs=1e-4)


def test_mismatch_changes_requested_fraction():
    assumed = torch.full((20_000,), 10.0)
    actual = sample_mismatched_snr(assumed, 0.22, (-5, 25), make_generator())
    assert float((actual != assumed).float().mean()) == pytest.approx(0.22, abs=0.01)
    assert -9 <= actual.min() < -8 and 34 < actual.max() <= 35


@pytest.mark.parametrize("spec", ["rayleigh", "rician=6"])
def test_faded_snr_equals_link_layer_snr(spec):
    channel, symbol_count = parse_channel(f"{spec},block={LANES}"), 1024 * LANES
    symbols = awgn(np.zeros(symbol_count, np.complex64), 0, np.random.default_rng(0))
    spreader = Spreader(symbol_count)
    slots = spreader.spread(symbols)
    received, gains = ChannelSimulator(channel, 10, slots.size, 0).apply_with_gains(slots.ravel())
    slot_snrs = 10 * np.abs(gains[::LANES].astype(complex)) ** 2
    recovered, _ = spreader.recover((received / gains).reshape(slots.shape), slot_snrs)
    expected_db = -10 * math.log10(np.mean(np.abs(recovered - symbols) ** 2))
    counts = torch.full((8,), symbol_count)
    actual = sample_faded_snr(torch.full((8,), 10.0), counts, channel, make_generator())
    assert float(actual.mean()) == pytest.approx(expected_db, abs=0.4)
    assert expected_db < 9


def test_frame_within_one_fading_block_has_exponential_snr():
    snr_db, counts = torch.full((1000,), 10.0), torch.full((1000,), 100)
    actual = sample_faded_snr(snr_db, counts, parse_channel("rayleigh"), make_generator())
    assert float((actual < 10).float().mean()) == pytest.approx(1 - math.exp(-1), abs=0.05)


@pytest.mark.parametrize(("size", "bands"), [(16, 1), (64, 3), (32, 13)])
def test_synthetic_images_depend_only_on_seed(size, bands, monkeypatch):
    monkeypatch.setattr(synthetic, "IMAGE_COUNT", 16)
    first, repeated, other = (
        np.stack(list(synthetic.generate_images(size, bands, seed))) for seed in (0, 0, 1)
    )
    assert first.shape == (16, size, size, bands) and 0 <= first.min() < first.max() <= 1
    assert np.array_equal(first, repeated) and not np.array_equal(first, other)


@pytest.mark.parametrize("model", TINY_CONFIGS)
def test_every_codec_samples_synthetic_crops_and_mismatch(make_settings, model):
    def sample_batch(**options):
        fractions = {"mismatch_fraction": 0, "synthetic_fraction": 0} | options
        settings = make_settings(model, crops=(32,), batch_pixels=2**16, **fractions)
        return create_objective(settings).sample_batch(0)

    plain, mismatched = sample_batch(), sample_batch(mismatch_fraction=1)
    assert torch.equal(plain[1], plain[2]) and (mismatched[1] != mismatched[2]).all()
    faded = sample_batch(channel="rayleigh")
    assert (faded[1] != faded[2]).all()
    roughness = [
        batch[0].diff().abs().mean() for batch in (plain, sample_batch(synthetic_fraction=1))
    ]
    assert roughness[1] > 1.5 * roughness[0]


def test_sampled_rates_cover_and_exceed_model_range():
    cbr = make_sampler().sample_cbr(10_000)
    assert float((cbr < 1 / 64).float().mean()) == pytest.approx(0.03, abs=0.01)
    assert float((cbr > 1 / 4).float().mean()) == pytest.approx(0.025, abs=0.01)
    assert cbr.min() >= 1 / 256 and 128 < 384 * cbr.max() <= 130


def test_contrast_maps_reduce_part_of_some_crops():
    contrast = make_sampler().sample_contrast(2000, 64).flatten(1)
    is_reduced = contrast.amin(dim=1) < 1
    assert 0.04 < is_reduced.float().mean() < 0.08
    assert contrast.min() == 0 and (contrast[is_reduced].amax(dim=1) == 1).any()


@pytest.mark.parametrize("size", [32, 96, 128])
def test_rate_maps_stay_within_budget(size):
    sampler = make_sampler()
    centered = 0.1 * torch.randn(16, 3, size, size, generator=make_generator())
    centered[..., : size // 2] *= 0.01
    cbr = sampler.sample_cbr(16)
    rate_map, log_threshold = sampler.sample_rate_map(centered, cbr, 0.5)
    assert rate_map.shape == (16, 1, size // 32, size // 32) and log_threshold.shape == (16,)
    usage = get_mean_channel_counts(rate_map) / (384 * cbr)
    assert usage.max() <= 1 and usage.median() > 0.8


def test_rate_map_matches_runtime_allocation(photo, monkeypatch):
    monkeypatch.setattr(rate_maps, "LOG_RULE_SPREAD", 0)
    monkeypatch.setattr(rate_maps, "GROUPED_FRACTION", 0)
    # The runtime samples four blocks of a cell, so each cell repeats one block.
    blocks = photo[:64, :64].reshape(8, 1, 8, 8, 1, 8, 3)
    pixels = np.tile(blocks, (1, 4, 1, 1, 4, 1, 1)).reshape(256, 256, 3)
    means = (pixels.mean(axis=(0, 1)) / 255).astype(np.float32)
    expected, expected_threshold = allocate_levels(
        measure_spectrum(pixels, 255, means, 128, 1.0), 32 * 64, 1.0
    )
    centered = torch.from_numpy(to_planar(pixels) - means[:, None, None])
    actual, threshold = make_sampler().sample_rate_map(centered, torch.tensor([1 / 12]), 0)
    assert np.ptp(expected) >= 3
    assert np.abs(actual[0, 0].numpy() - expected).max() <= 1
    assert float(threshold) == pytest.approx(expected_threshold, abs=0.15)


def test_small_crop_step_scales_gradient_but_not_loss(make_settings):
    objective = create_objective(make_settings(ADAPTIVE, crops=(128,), batch_pixels=2**15))
    regular, small = objective.sample_batch(22), objective.sample_batch(23)
    assert regular.image.shape[2] == 128 and small.image.shape[2] == 64
    parameter = objective.model.encoder.head.weight
    losses = [
        objective.compute_loss(small._replace(gradient_weight=batch.gradient_weight))
        for batch in (regular, small)
    ]
    full, scaled = (torch.autograd.grad(loss, parameter)[0].norm() for loss in losses)
    assert losses[0] == losses[1] and float(scaled / full) == pytest.approx(0.4, rel=0.02)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.add(operator)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("model", TINY_CONFIGS)
@pytest.mark.parametrize("loss", ["mse", "ms-ssim"])
def test_loss_has_no_operator_that_prevents_cuda_graph_capture(
    make_settings, monkeypatch, model, loss
):
    monkeypatch.setattr("edgejscc.training.objective._has_fast_bf16", lambda device: True)
    objective = create_objective(make_settings(model, loss=loss, qat=True, channel="rayleigh"))
    batch = objective.sample_batch(0)
    with OperatorRecorder() as recorder:
        # A captured graph reads a list of cloned tensors.
        objective.compute_loss([tensor.clone() for tensor in batch]).backward()
    tags = torch.Tag
    forbidden = {
        tags.data_dependent_output,
        tags.dynamic_output_shape,
        tags.nondeterministic_seeded,
    }
    assert torch.ops.aten.convolution_backward.default in recorder.operators
    assert torch.ops.aten.lift_fresh.default not in recorder.operators  # A copy from the host.
    assert not [operator for operator in recorder.operators if forbidden & set(operator.tags)]


@pytest.mark.parametrize(
    ("model", "options", "label"),
    [
        (ADAPTIVE, {}, "dB (1/6, 1 dB)"),
        ("starjscc-edge", {"loss": "ms-ssim", "channel": "rician=6"}, "dB MS-SSIM (1/6, 1 dB)"),
    ],
)
def test_training_improves_validation_score(make_settings, model, options, label):
    reports = []
    for steps in (1, 50):
        settings = make_settings(model, steps=steps, learning_rate=0.02, force=True, **options)
        train(settings, reports.append)
    assert reports[-1].scores[label] > reports[0].scores[label] + 0.5


def test_adaptive_qat_run_resumes_bit_exactly(make_settings, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "SMALL_CROP_INTERVAL", 3)
    settings = make_settings(ADAPTIVE, qat=True, crops=(96, 32), channel="rayleigh")
    train(settings)

    def interrupt(report):
        if report.step == 2:
            raise Interrupted

    interrupted = dataclasses.replace(settings, output=tmp_path / "interrupted", save_seconds=0)
    with pytest.raises(Interrupted):
        train(interrupted, interrupt)
    train(interrupted)
    actual, expected = (run.output / "weights.safetensors" for run in (interrupted, settings))
    torch.testing.assert_close(load_file(actual), load_file(expected), rtol=0, atol=0)
    assert models.load(ADAPTIVE, actual).provenance.int8_scales


def test_fine_tuning_keeps_quality_and_discards_psnr_estimate(make_settings):
    settings, reports = make_settings(ADAPTIVE, steps=1, from_scratch=False, config={}), []
    train(settings, reports.append)
    assert reports[-1].scores["dB (1/6, 10 dB)"] > 30
    assert models.load(ADAPTIVE).provenance.psnr_coefficients
    tuned = models.load(ADAPTIVE, settings.output / "weights.safetensors")
    assert not tuned.provenance.psnr_coefficients
