"""Run an external model on probe images, to verify what its adapter declares."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from fractions import Fraction

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from edgejscc.bundle.conventions import (
    check_reconstruction,
    get_range_bounds,
    infer_code_axes,
    validate_power,
)
from edgejscc.enums import Component
from edgejscc.errors import InputError
from edgejscc.models.adapters.adapter import FUNCTION_NAMES, Adapter
from edgejscc.models.adapters.codec import AdaptedCodec
from edgejscc.models.adapters.external import ExternalModule, wrap_external_errors
from edgejscc.models.adapters.freezing import MIN_UNROLLED_STEPS, RejectFrozenValuesMode
from edgejscc.models.adapters.layout import CodeLayout

_COMMON_PIXEL_RANGES = ((0, 1), (-1, 1), (0, 255))
# Well above MIN_TRAINED_PSNR_DB, so that a declared range is not rejected by chance.
_CONCLUSIVE_PSNR_DB = 24
_MAX_ZERO_FRACTION = 0.2
_FROZEN_RATE_MESSAGE = (
    "The rate is frozen: for channels={requested}, the encoder keeps {actual}. Pass encode's "
    "channels argument to the model, or declare its fixed channel count."
)


def wrap_component_errors(component: Component, image: Tensor) -> AbstractContextManager[None]:
    """Convert the exceptions of `component`, which runs on `image`, to `InputError`s."""
    height, width = image.shape[2:]
    return wrap_external_errors(
        f"The {component}, on a {height}x{width} image,",
        f"Check the adapter's {FUNCTION_NAMES[component]}, stride and tile.",
    )


def _encode_natively(
    adapter: Adapter, image: Tensor, channels: int
) -> tuple[Tensor, Tensor | None]:
    """Return the native code and mask at the highest SNR, before any normalization."""
    ones, snr_db = torch.ones(len(image)), adapter.snr_db_range[1]
    with wrap_component_errors(Component.ENCODER, image):
        encoder = ExternalModule(adapter, Component.ENCODER)
        return encoder(image.clone(), snr_db=snr_db * ones, channels=channels * ones)


def measure_layout(adapter: Adapter) -> CodeLayout:
    """Run the encoder to find the shape and dtype of its native code."""
    _, max_channels = get_range_bounds(adapter.channels or 1)

    def encode_probe(size: tuple[int, int] | None) -> Tensor:
        image = torch.from_numpy(adapter.make_probe_images(size)[:1])
        return _encode_natively(adapter, image, max_channels)[0]

    axes = infer_code_axes(adapter, lambda size: encode_probe(size).shape)
    return CodeLayout(adapter, axes, encode_probe(None).is_complex())


@contextmanager
def _reject_outside_weights(root: nn.Module, component: Component) -> Iterator[None]:
    """Weights outside `root` would be missing from the checkpoint, the costs and the pair id."""
    submodules = set(root.modules())

    def check_module(module: nn.Module, _inputs: object) -> None:
        if module not in submodules and list(module.parameters(recurse=False)):
            raise InputError(
                f"The adapter's {FUNCTION_NAMES[component]} runs a {type(module).__name__} that "
                f"is not part of its {component}. Use the function's module argument; "
                "nn.ModuleDict combines several modules."
            )

    with register_module_forward_pre_hook(check_module):
        yield


def reject_zero_filled_code(values: Tensor) -> None:
    """Raise `InputError` if a mask has zeroed many of the transmitted real `values`."""
    nonzero = values[values != 0]
    used_fraction = nonzero.numel() / values.numel()
    # The zeros of a ReLU, which has no negative values, and of a quantizer carry information.
    is_masked = (nonzero < 0).any() and 2 * nonzero.unique().numel() > nonzero.numel()
    if is_masked and used_fraction < 1 - _MAX_ZERO_FRACTION:
        raise InputError(
            f"{1 - used_fraction:.0%} of the code is exactly zero, as in a zero-filled code of "
            f"variable length. Transmitting the zeros would overstate the rate "
            f"{1 / used_fraction:.1f}x, and raise the SNR of the other values by "
            f"{-10 * math.log10(used_fraction):.1f} dB. If the length varies by position, declare "
            "rate_levels and return (code, rate_map) from encode. Otherwise declare channels."
        )


def run_traceably(
    module: nn.Module, component: Component, inputs: dict[str, Tensor], warnings: list[str]
) -> Tensor:
    """Run `module` on `inputs`, and reject behavior that a traced graph cannot represent.

    Behavior that is only slow is appended to `warnings`.
    """
    copies = {name: tensor.clone() for name, tensor in inputs.items()}
    with (
        _reject_outside_weights(module, component),
        RejectFrozenValuesMode(component, copies) as mode,
    ):
        result: Tensor = module(*copies.values())
    repeated_result = module(*(tensor.clone() for tensor in inputs.values()))
    if mode.loop_location is not None:
        warnings.append(
            f"The {component}{mode.loop_location} loops over {MIN_UNROLLED_STEPS} or more "
            "indices. Tracing unrolls the loop, so the export and the graph will be slow. For "
            "a recurrence, use compute_linear_scan from edgejscc.models.adapters."
        )
    if not torch.allclose(result, repeated_result, atol=1e-5, equal_nan=True):
        raise InputError(
            f"The {component} is not deterministic, so it probably simulates the channel. "
            "Call the modules before and after the model's channel, and not its forward."
        )
    return result


class _Diagnosis:
    def __init__(self, adapter: Adapter, codec: AdaptedCodec) -> None:
        self.adapter, self.codec, self.layout = adapter, codec, codec.layout
        self.images = torch.from_numpy(adapter.make_probe_images())
        self.is_trained = codec.provenance.source != "random"
        self.warnings: list[str] = []
        self.max_cbr = float(Fraction(self.layout.cbr_range[1]))

    def run(self, component: Component, tensor: Tensor, snr_db: float | None = None) -> Tensor:
        snr_db = self.adapter.snr_db_range[1] if snr_db is None else snr_db
        conditioning = (torch.full((len(tensor),), value) for value in (snr_db, self.max_cbr))
        return self.codec.get_submodule(component)(tensor.clone(), *conditioning)

    def run_round_trip(self, image: Tensor) -> Tensor:
        return self.run(Component.DECODER, self.run(Component.ENCODER, image))

    def run_with_checks(self, component: Component, tensor: Tensor) -> Tensor:
        module = self.codec.get_submodule(component)
        inputs = {
            "tensor": tensor,
            "snr_db": torch.tensor(self.adapter.snr_db_range[1:]),
            "channels": torch.tensor([self.max_cbr]),
        }
        with wrap_component_errors(component, self.images):
            return run_traceably(module, component, inputs, self.warnings)

    def check_channels_and_power(self) -> None:
        layout, powers = self.layout, []
        for count in sorted({layout.min_channels, layout.max_channels}):
            for image in self.images.split(1):
                code, mask = _encode_natively(self.adapter, image, count)
                energies = layout.flatten_channels(code)[0].double().square().mean(dim=1)
                is_selected = self._find_selected_channels(energies, mask, count)
                powers.append(2 * float(energies[is_selected].mean()))
        # The last probe image is noisy, so it has no flat region whose code could be zero.
        reject_zero_filled_code(layout.flatten_channels(code)[0, is_selected])
        is_normalized = (
            self.adapter.normalised_by == "model" and not layout.side_information.has_power
        )
        validate_power(self.adapter.power if is_normalized else None, powers)

    def _find_selected_channels(self, energies: Tensor, mask: Tensor | None, count: int) -> Tensor:
        if mask is not None:
            if mask.shape != (1, len(energies)):
                raise InputError(
                    f"The mask must be 1 x {len(energies)}, with a 1 for each transmitted "
                    f"channel, not {list(mask.shape)}. Check channel_axis too. If the channel "
                    "count varies by position, declare rate_levels instead of a mask."
                )
            if (actual := int((mask > 0).sum())) != count:
                raise InputError(_FROZEN_RATE_MESSAGE.format(requested=count, actual=actual))
            return mask[0] > 0
        is_used, min_channels = energies > 0, self.layout.min_channels
        actual = int(is_used.sum())
        if self.layout.selects_channels and actual == count and is_used[count:].any():
            raise InputError(
                "The encoder keeps channels other than the first ones, so the decoder needs their "
                "indices. Return (code, mask), and declare side_information=('mask',)."
            )
        # A few dead channels are normal, but not all channels above the middle of the range.
        if count > min_channels and not is_used[(min_channels + count) // 2 :].any():
            raise InputError(_FROZEN_RATE_MESSAGE.format(requested=count, actual=actual))
        return torch.arange(len(energies)) < count

    def check_snr_dependence(self, component: Component, tensor: Tensor, result: Tensor) -> None:
        low, high = self.adapter.snr_db_range
        is_adaptive = "snr_db" in self.codec.get_conditioning_inputs(component) and low < high
        # An untrained gate may be exactly 1 at every SNR.
        if (
            is_adaptive
            and self.is_trained
            and torch.equal(self.run(component, tensor, low), result)
        ):
            raise InputError(
                f"The {component}'s SNR is frozen: its output is identical at {low:g} and "
                f"{high:g} dB. Pass snr_db to the layers that use it, or remove it from the "
                f"parameters of {FUNCTION_NAMES[component]}."
            )

    def _compute_first_output(self, component: Component, batch: Tensor) -> Tensor:
        # The wrapper's per-image normalization would hide the encoder's batch normalization.
        if component == Component.ENCODER:
            code, _ = _encode_natively(self.adapter, batch, self.layout.max_channels)
            return code[0]
        return self.run(component, batch)[0]

    def check_batch_independence(self, component: Component, tensor: Tensor) -> list[str]:
        single = self._compute_first_output(component, tensor)
        try:
            batch = torch.cat([tensor, 0.3 * tensor.flip(3)])
            batched = self._compute_first_output(component, batch)
            change = float((batched - single).norm() / single.norm())
        except Exception:  # a model that only accepts a batch size of 1 is independent
            return []
        if not change > 1e-3:
            return []
        return [
            f"The {component} normalizes across the batch: a second image changed its output by "
            f"{change:.1%}. The exported graph normalizes each image separately, as a "
            "transmitter must, so results from batched tests will differ."
        ]

    def check_pixel_range(self) -> None:
        """Reject the declared range if a common one gives a good reconstruction."""
        black, white = get_range_bounds(self.adapter.pixel_range)
        image = self.images[:1]
        for low, high in _COMMON_PIXEL_RANGES:
            # Composed with the declared range, this scale and offset give low..high.
            scale, offset = (high - low) / (white - black), (low - black) / (white - black)
            decoded = self.run_round_trip(image * scale + offset)
            error = (((decoded - offset) / scale).clamp(0, 1) - image).square().mean()
            if -10 * error.log10() >= _CONCLUSIVE_PSNR_DB:
                raise InputError(
                    f"The model reconstructs a test image with pixel_range=({low}, {high}), and "
                    f"not with ({black:g}, {white:g}). Declare pixel_range=({low}, {high})."
                )

    def check_min_size(self) -> None:
        if self.adapter.tile is None:
            stride = self.layout.stride
            image = torch.from_numpy(self.adapter.make_probe_images((stride, stride))[:1])
            action = f"The model, on a {stride}x{stride} image,"
            with wrap_external_errors(action, "Declare a larger stride, or a tile."):
                decoded = self.run_round_trip(image)
            check_reconstruction(image.numpy(), decoded.numpy())


def describe_layout(layout: CodeLayout) -> list[str]:
    """Return notes on the measured CBR and the cost of the side information."""
    rates, side_information = " to ".join(dict.fromkeys(layout.cbr_range)), layout.side_information
    notes = [f"Measured CBR: {rates}, in complex symbols per source value."]
    if side_information.symbol_count:
        notes.append(
            f"That includes {side_information.symbol_count} symbols per tile for "
            f"{side_information.bit_count} bits of side information, protected down to "
            f"{side_information.min_snr_db:g} dB."
        )
    return notes


def diagnose_adapter(adapter: Adapter, codec: AdaptedCodec) -> list[str]:
    """Return warnings about behavior that degrades the exported model.

    Raises:
        InputError: If the exported model would be incorrect.
    """
    diagnosis = _Diagnosis(adapter, codec)
    warnings = diagnosis.warnings
    diagnosis.check_channels_and_power()
    if adapter.iq == "halves" and not codec.layout.has_split_iq:
        warnings.append(
            "iq='halves' is ignored: I and Q are interleaved for selected channels and for "
            "complex codes."
        )
    tensor = image = diagnosis.images[:1]
    for component in Component:
        result = diagnosis.run_with_checks(component, tensor)
        diagnosis.check_snr_dependence(component, tensor, result)
        warnings += diagnosis.check_batch_independence(component, tensor)
        tensor = result
    psnr_warnings = check_reconstruction(image.numpy(), tensor.numpy())
    if psnr_warnings and diagnosis.is_trained:
        diagnosis.check_pixel_range()
        warnings += psnr_warnings
    diagnosis.check_min_size()
    return warnings
