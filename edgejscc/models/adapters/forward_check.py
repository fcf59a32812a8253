"""Compare an adapted model on a true AWGN channel with the model's own `forward` and channel."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from edgejscc.errors import InputError
from edgejscc.models.adapters.adapter import Adapter
from edgejscc.models.adapters.codec import ExternalCodec
from edgejscc.models.adapters.external import ForceCpuMode, wrap_external_errors

MAX_SNR_ERROR_DB = 1.0
# The limit on the squared difference of the mean outputs, relative to the variance due to noise.
_MAX_RELATIVE_BIAS = 0.25
_DRAW_COUNT = 6
_SNR_STEP_DB = 3.0


def _measure_outputs(transmit: Callable[[], Tensor]) -> tuple[Tensor, float]:
    """Return the mean of several noisy reconstructions, and their variance per sample."""
    outputs = torch.cat([transmit().double() for _ in range(_DRAW_COUNT)])
    return outputs.mean(dim=0), float(outputs.var(dim=0).mean())


def check_forward(adapter: Adapter, codec: ExternalCodec) -> str:
    """Run `adapter.forward` at the highest SNR and rate, and return a note on the agreement.

    The variance of the output across noise draws measures the channel's SNR, even with untrained
    weights. The mean output verifies everything else.

    Raises:
        InputError: If the SNR or the mean output differs from that of `codec`.
    """
    image, snr_db = torch.from_numpy(adapter.make_probe_images()[:1]), adapter.snr_db_range[1]
    black, white = adapter.pixel_range

    def run_native() -> Tensor:
        arguments = adapter.get_root_module(), image * (white - black) + black
        with wrap_external_errors("The adapter's forward"), ForceCpuMode():
            output = adapter.forward(*arguments, torch.tensor([snr_db]))  # type: ignore[misc]
        if not isinstance(output, Tensor) or output.numel() != image.numel():
            raise InputError(f"The adapter's forward must return one image of {list(image.shape)}.")
        return ((output.reshape(image.shape) - black) / (white - black)).clamp(0, 1)

    def measure_adapted(channel_snr_db: float) -> tuple[Tensor, float]:
        return _measure_outputs(lambda: codec.simulate(image, snr_db, channel_snr_db).clamp(0, 1))

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        native_mean, native_variance = _measure_outputs(run_native)
        mean, variance = measure_adapted(snr_db)
        if not (native_variance > 0 and variance > 0):
            raise InputError(
                "The noise does not change the output, so the SNR cannot be compared. The "
                "adapter's forward must run the model's AWGN channel."
            )
        error_db = 10 * math.log10(variance / native_variance)
        if abs(error_db) > MAX_SNR_ERROR_DB / 2:  # a decoder is not linear: measure its slope
            step_db = math.copysign(_SNR_STEP_DB, error_db)
            change_db = 10 * math.log10(variance / measure_adapted(snr_db + step_db)[1])
            error_db /= max(change_db / step_db, 0.25)
    if abs(error_db) > MAX_SNR_ERROR_DB:
        raise InputError(
            f"At snr_db={snr_db:g}, the model's own channel acts as {snr_db + error_db:.1f} dB per "
            f"complex symbol ({error_db:+.1f} dB). Check the declared power. If the model's SNR "
            f"convention differs, pass it snr_db{-error_db:+.1f} in encode, decode and forward, "
            "and shift the declared snr_db."
        )
    bias = float((native_mean - mean).square().mean()) - (variance + native_variance) / _DRAW_COUNT
    if bias > _MAX_RELATIVE_BIAS * variance:
        raise InputError(
            f"The adapter's encode and decode differ from its forward by {math.sqrt(bias):.2g} "
            f"RMS, where the noise gives {math.sqrt(variance):.2g}. Check power, "
            "side_information, and any step of forward that they omit."
        )
    return (
        f"The model's own forward agrees; its SNR differs by {error_db:+.1f} dB at {snr_db:g} dB."
    )
