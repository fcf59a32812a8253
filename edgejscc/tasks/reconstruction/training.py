"""The training objectives of the image codecs: log distortion on random crops."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections import defaultdict
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgejscc import models
from edgejscc.enums import Device
from edgejscc.errors import InputError
from edgejscc.imaging.io import find_images
from edgejscc.imaging.pixels import from_planar
from edgejscc.models import quantization
from edgejscc.models.base import Codec, scale_noise
from edgejscc.models.layers import Block
from edgejscc.training.channels import (
    parse_training_channel,
    sample_faded_snr,
    sample_mismatched_snr,
)
from edgejscc.training.crops import CropPool, diversify_crops
from edgejscc.training.dataset import (
    TrainingImages,
    exclude_validation_files,
    load_validation_images,
    select_validation_files,
)
from edgejscc.training.depthwise import patch_depthwise_backward
from edgejscc.training.losses import compute_ms_ssim, compute_mse
from edgejscc.training.objective import Objective
from edgejscc.training.rate_maps import RateMapSampler
from edgejscc.training.run_directory import WEIGHTS_FILE
from edgejscc.training.settings import Loss, ReconstructionSettings, RunSettings
from edgejscc.training.soap import Soap
from edgejscc.training.synthetic import generate_images
from edgejscc.variable_rate.simulation import SimulatedTile

MAX_VALIDATION_IMAGES = 24
# Each is (SNR in dB, CBR).
VALIDATION_POINTS = ((10.0, 1 / 6), (1.0, 1 / 6), (10.0, 1 / 12))
# Added to 1 - MS-SSIM, so that crops above about 27 dB of MS-SSIM have less weight.
MS_SSIM_FLOOR = 2e-3
# The batch that initializes the INT8 scales must cover a variety of crops, SNRs and CBRs.
MIN_CALIBRATION_PIXELS = 2**18
# A tuple of tensors that starts with the images, so that a CUDA graph can take it as its input.
Batch = tuple[Tensor, ...]


def _load_model(settings: RunSettings) -> Codec:
    run_weights = settings.output / WEIGHTS_FILE
    if run_weights.exists() and not settings.force:
        # A resumed run keeps its architecture, even if its initial checkpoint is deleted.
        model = models.load(settings.model, run_weights)
    elif settings.from_scratch:
        model = models.build(settings.model, **settings.config)
    else:
        model = models.load(settings.model, settings.checkpoint)
    if settings.white_level:
        model.config = replace(model.config, white_level=settings.white_level)
    return model


class ReconstructionObjective(Objective):
    """The data, the loss and the validation of every image codec. A subclass adds the rate control.

    Attributes:
        mse_floor: Added to each crop's MSE, so that flat crops do not dominate the loss.
    """

    mse_floor: ClassVar[float]
    settings: ReconstructionSettings

    @classmethod
    def create(cls, settings: RunSettings, device: torch.device) -> ReconstructionObjective:
        """Load the run's model, and return the objective for its kind of code."""
        assert isinstance(settings, ReconstructionSettings)
        model = _load_model(settings)
        objective_class = VariableRateObjective if model.variable_rate else FixedRateObjective
        return objective_class(settings, device, model)

    def __init__(
        self, settings: ReconstructionSettings, device: torch.device, model: Codec
    ) -> None:
        super().__init__(settings, device)
        self.model, config = model.to(device).train(), model.config
        if any(size % config.stride for size in settings.crops):
            raise InputError(
                f"`crops` must be multiples of {config.stride} for {model.name}, "
                f"not {list(settings.crops)}."
            )
        self.channel = parse_training_channel(settings.channel)
        files = find_images(settings.data)
        if settings.validation:
            self.validation_files = find_images(settings.validation)
        else:
            self.validation_files = select_validation_files(files, MAX_VALIDATION_IMAGES)
        files = exclude_validation_files(files, self.validation_files, settings.data)
        self.training_samples = [(path, None) for path in files]
        self.images = TrainingImages(files, settings.seed, device, config.bands, config.white_level)

    @abstractmethod
    def sample_batch(self, step: int, min_pixel_count: int = 0) -> Batch:
        """Return crops of at least about `min_pixel_count` pixels, with their channels."""

    @abstractmethod
    def make_validation_batch(
        self, image: Tensor, snr_db: float, cbr: float, noise: Tensor
    ) -> Batch:
        """Return the batch that transmits `image` (1 x C x H x W) at one operating point."""

    @abstractmethod
    def transmit_batch(self, batch: Batch) -> Tensor:
        """Encode the batch's images, add its noise, and return the decoded images."""

    def prepare(self, step: int) -> None:
        """Enable QAT, the faster depthwise gradient and compilation, as applicable."""
        if self.settings.qat:
            self._enable_qat(step)
        if self.device.type == Device.CPU:
            patch_depthwise_backward(self.model)
        if self.settings.compile:
            torch._dynamo.config.recompile_limit = 64
            for module in self.model.modules():
                if isinstance(module, Block | quantization.Int8Layer):
                    module.compile(dynamic=False)

    def _enable_qat(self, step: int) -> None:
        batch = self.sample_batch(step, min_pixel_count=MIN_CALIBRATION_PIXELS)
        run_model = functools.partial(self.transmit_batch, batch)
        learned_scales = self.model.provenance.int8_scales
        scales = quantization.estimate_initial_scales(self.model, run_model) | learned_scales
        # Repeated equalization amplifies inactive channels each time, until training diverges.
        if not learned_scales:
            quantization.equalize_channels(self.model, run_model, scales)
        quantization.prepare_qat(self.model, scales)
        self.model.to(self.device)

    def create_optimizer(self) -> Soap:
        """Return SOAP for all parameters."""
        return Soap(self.model, self.settings.weight_decay)

    @functools.cached_property
    def _synthetic_pool(self) -> CropPool:
        size, bands = 2 * max(self.settings.crops), self.model.config.bands
        # Downscaling would remove the patterns with a period of two pixels.
        return CropPool(generate_images(size, bands, self.settings.seed), self.device, scales=())

    def get_crop_size(self, step: int) -> int:
        """Return the entry of `settings.crops` for `step`."""
        return self.settings.crops[step % len(self.settings.crops)]

    def sample_crops(self, step: int, size: int, pixel_count: int) -> Tensor:
        """Call `seed_step`, and return B x C x S x S crops of about `pixel_count` pixels in all.

        S is `size`, or less if no training image is that large.
        """
        self.seed_step(step)
        pool, stride = self.images.load_pool(step), self.model.config.stride
        if pool.max_crop_size < stride:
            raise InputError(
                f"The training images are too small: the minimum is {stride}x{stride}."
            )
        size = min(size, pool.max_crop_size // stride * stride)
        count = max(2, pixel_count // size**2)
        crops = pool.sample(count, size, self.generator)
        if fraction := self.settings.synthetic_fraction:
            is_synthetic = self.sample_uniform(count, 1, 1, 1) < fraction
            synthetic_crops = self._synthetic_pool.sample(count, size, self.generator)
            crops = torch.where(is_synthetic, synthetic_crops, crops)
        return crops

    def sample_uniform(self, *shape: int) -> Tensor:
        """Return uniform values in 0..1 from `generator`."""
        return torch.rand(shape, generator=self.generator, device=self.device)

    def sample_true_snr(self, images: Tensor, assumed_snr_db: Tensor, cbr: Tensor) -> Tensor:
        """Return each image's SNR at the decoder: after fading, and in training after mismatch."""
        snr_db, snr_db_range = assumed_snr_db, self.model.config.snr_db_range
        if self.model.training and (fraction := self.settings.mismatch_fraction):
            snr_db = sample_mismatched_snr(snr_db, fraction, snr_db_range, self.generator)
        return sample_faded_snr(snr_db, cbr * images[0].numel(), self.channel, self.generator)

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the mean over the crops of the logarithm of the distortion plus its floor."""
        with self.autocast:
            decoded = self.transmit_batch(batch)
        if self.settings.loss == Loss.MS_SSIM:
            dissimilarity = (1 - compute_ms_ssim(batch[0], decoded)).clamp_min(0)
            return (dissimilarity + MS_SSIM_FLOOR).log().mean()
        return (compute_mse(batch[0], decoded) + self.mse_floor).log().mean()

    @torch.compiler.set_stance("force_eager")
    def validate(self) -> dict[str, float]:
        """Return the mean PSNR or MS-SSIM in dB of the 8-bit output, at `VALIDATION_POINTS`."""
        config, device = self.model.config, self.device
        uses_ms_ssim = self.settings.loss == Loss.MS_SSIM
        unit, scores = "dB MS-SSIM" if uses_ms_ssim else "dB", defaultdict(list)
        for image in load_validation_images(
            self.validation_files, device, config.bands, config.white_level, config.stride
        ):
            code_shape = self.model.get_code_shape(image)
            noise = torch.randn(code_shape, generator=self.generator, device=device)
            for snr_db, cbr in VALIDATION_POINTS:
                decoded = self.transmit_batch(self.make_validation_batch(image, snr_db, cbr, noise))
                pair = image, (decoded.clamp(0, 1) * 255).round() / 255
                distortion = 1 - compute_ms_ssim(*pair) if uses_ms_ssim else compute_mse(*pair)
                score = -10 * float(distortion.clamp_min(1e-10).log10())
                scores[f"{unit} (1/{1 / cbr:.0f}, {snr_db:g} dB)"].append(score)
        return {label: float(np.mean(values)) for label, values in scores.items()}


class FixedRateObjective(ReconstructionObjective):
    """A batch is the crops, their assumed SNRs, true SNRs and CBRs, and standard normal noise."""

    mse_floor = 4e-5  # About 44 dB PSNR.

    def sample_batch(self, step: int, min_pixel_count: int = 0) -> Batch:
        """Return crops of one size, which cycles through `settings.crops`, and their channels."""
        pixel_count = max(self.settings.batch_pixels, min_pixel_count)
        crops = self.sample_crops(step, self.get_crop_size(step), pixel_count)
        batch_size, _, rows, columns = self.model.get_code_shape(crops)
        assumed_snr_db, cbr, noise = self.sample_channel(batch_size, rows, columns)
        return crops, assumed_snr_db, self.sample_true_snr(crops, assumed_snr_db, cbr), cbr, noise

    def make_validation_batch(
        self, image: Tensor, snr_db: float, cbr: float, noise: Tensor
    ) -> Batch:
        """Return the batch of `image`, whose encoder assumes the mean SNR of the channel."""
        assumed_snr_db, cbrs = image.new_tensor([[snr_db], [cbr]])
        return image, assumed_snr_db, self.sample_true_snr(image, assumed_snr_db, cbrs), cbrs, noise

    def transmit_batch(self, batch: Batch) -> Tensor:
        """Run both components. As in the runtime, the decoder's SNR is clamped to its range."""
        images, assumed_snr_db, snr_db, cbr, noise = batch
        received = self.model.encoder(images, assumed_snr_db, cbr) + scale_noise(noise, snr_db)
        return self.model.decoder(received, snr_db.clamp(*self.model.config.snr_db_range), cbr)


class VariableRateBatch(NamedTuple):
    """The arguments of a variable-rate model's `forward`, and the scalar weight of the gradient."""

    image: Tensor
    snr_db: Tensor
    assumed_snr_db: Tensor
    rate_map: Tensor
    log_threshold: Tensor
    band_means: Tensor
    unit_noise: Tensor
    gradient_weight: Tensor


class StepKind(NamedTuple):
    """The fraction of a step's rate maps that are uniform, and the weight of its gradient."""

    uniform_fraction: float
    gradient_weight: float


REGULAR_STEP, SMALL_CROP_STEP = StepKind(0.04, 1.0), StepKind(0.8, 0.4)
# Every 24th step has a third of the pixels in small crops, which trains the model for thumbnails.
SMALL_CROP_INTERVAL, SMALL_CROP_SIZE = 24, 64
# The assumed SNR starts this far below the range, because side information takes part of the power.
ASSUMED_SNR_MARGIN_DB = 1.0
ASSUMED_SNR_EXPONENT = 1.15


class VariableRateObjective(ReconstructionObjective):
    """A batch is a `VariableRateBatch`. The side information is assumed to arrive."""

    mse_floor = 2.5e-5  # About 46 dB PSNR.

    def __init__(
        self, settings: ReconstructionSettings, device: torch.device, model: Codec
    ) -> None:
        super().__init__(settings, device, model)
        assert model.variable_rate
        self.variable_rate = model.variable_rate
        self.rate_maps = RateMapSampler(model.config, self.variable_rate, self.generator)

    def sample_batch(self, step: int, min_pixel_count: int = 0) -> VariableRateBatch:
        """Return crops with a random contrast map, rate, rate map and channel each."""
        kind, size, pixel_count = REGULAR_STEP, self.get_crop_size(step), self.settings.batch_pixels
        if (step + 1) % SMALL_CROP_INTERVAL == 0:
            kind, size, pixel_count = SMALL_CROP_STEP, min(size, SMALL_CROP_SIZE), pixel_count // 3
        crops = self.sample_crops(step, size, max(pixel_count, min_pixel_count))
        crops, count = diversify_crops(crops, self.generator), len(crops)
        band_means = (crops.mean(dim=(2, 3), keepdim=True) * 255).round() / 255
        centered = (crops - band_means) * self.rate_maps.sample_contrast(count, crops.shape[2])
        cbr, assumed_snr_db = self.rate_maps.sample_cbr(count), self._sample_assumed_snr(count)
        code_shape = self.model.get_code_shape(crops)
        return VariableRateBatch(
            centered + band_means,
            self.sample_true_snr(crops, assumed_snr_db, cbr),
            assumed_snr_db,
            *self.rate_maps.sample_rate_map(centered, cbr, kind.uniform_fraction),
            band_means.flatten(1),
            torch.randn(code_shape, generator=self.generator, device=self.device),
            crops.new_full((), kind.gradient_weight),
        )

    def _sample_assumed_snr(self, count: int) -> Tensor:
        """Return `count` SNRs in dB, stratified so that every step has high and low ones."""
        low, high = self.model.config.snr_db_range
        low -= ASSUMED_SNR_MARGIN_DB
        quantiles = (self.sample_uniform(1) + torch.arange(count, device=self.device) / count) % 1
        return low + (high - low) * quantiles**ASSUMED_SNR_EXPONENT

    def make_validation_batch(
        self, image: Tensor, snr_db: float, cbr: float, noise: Tensor
    ) -> Batch:
        """Use the runtime's allocation, which charges the side information to the budget."""
        tile = SimulatedTile(self.variable_rate, from_planar(image.cpu().numpy()), snr_db, cbr)
        inputs = {name: image.new_tensor(value) for name, value in tile.encoder_inputs.items()}
        assumed_snr_db = inputs["snr_db"]
        return VariableRateBatch(
            image,
            self.sample_true_snr(image, assumed_snr_db, image.new_tensor([cbr])),
            assumed_snr_db,
            inputs["rate_map"],
            inputs["log_threshold"],
            inputs["band_means"],
            noise,
            image.new_ones(()),
        )

    def transmit_batch(self, batch: Batch) -> Tensor:
        """Run the model's `forward`."""
        return self.model(*batch[:-1])

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the loss. The batch's `gradient_weight` scales its gradient, but not its value."""
        loss = super().compute_loss(batch)
        return loss.detach().lerp(loss, batch[-1])
