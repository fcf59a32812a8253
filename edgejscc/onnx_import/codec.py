"""An external ONNX encoder and decoder, verified against their declared conventions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgejscc.bundle import ModuleCost
from edgejscc.bundle.conventions import (
    ModelConventions,
    check_reconstruction,
    compute_code_cbr,
    infer_code_axes,
    validate_power,
)
from edgejscc.enums import Component
from edgejscc.errors import InputError
from edgejscc.onnx_import.graph import ExternalGraph, get_dimensions


def is_channels_last(encoder: ExternalGraph, bands: int) -> bool:
    """Return whether the encoder's image input is B x H x W x C, and not B x C x H x W."""
    shape = get_dimensions(encoder.tensor_input)
    if len(shape) != 4 or not {shape[1], shape[3]} & {bands, None}:
        raise InputError(
            f"{encoder.path} has the input shape {shape}, which is not an image of {bands} bands. "
            "Pass the encoder first, and check `bands`."
        )
    return shape[3] == bands and shape[1] != bands


def get_fixed_size(encoder: ExternalGraph, bands: int) -> tuple[int, int] | None:
    """Return the (height, width) of the encoder's image input, or None if either is dynamic."""
    start = 1 if is_channels_last(encoder, bands) else 2
    height, width = get_dimensions(encoder.tensor_input)[start : start + 2]
    return (height, width) if height and width else None


class ExternalCodec:
    """Runs the original graphs. Images are 1 x C x H x W in 0..1, and codes have the native shape.

    Attributes:
        value_count: The code's real values per tile or, without a tile, per code position.
        padding: The zeros that fill those values up to `code_channels` channels.
    """

    def __init__(
        self, encoder: ExternalGraph, decoder: ExternalGraph, conventions: ModelConventions
    ) -> None:
        self.encoder, self.decoder, self.conventions = encoder, decoder, conventions
        self.channels_last = is_channels_last(encoder, conventions.bands)
        self.snr_db = conventions.snr_db_range[1]
        self.axes = infer_code_axes(
            conventions, lambda size: self.encode(conventions.make_probe_images(size)[:1]).shape
        )
        self.value_count = math.prod(axis.factor for axis in self.axes)
        self.cbr = compute_code_cbr(conventions, self.value_count)
        self.code_channels, self.padding = conventions.get_code_channels(self.value_count)
        if conventions.iq == "halves" and self.value_count % 2:
            raise InputError(f"`iq=halves` needs an even code length, not {self.value_count}.")

    def _to_native_pixels(self, image: NDArray[Any]) -> NDArray[Any]:
        black, white = self.conventions.pixel_range
        pixels = image * (white - black) + black
        return pixels.transpose(0, 2, 3, 1) if self.channels_last else pixels

    def encode(self, image: NDArray[Any], snr_db: float | None = None) -> NDArray[Any]:
        """Return the native code. `snr_db` defaults to the highest trained SNR."""
        snr_db = self.snr_db if snr_db is None else snr_db
        return self.encoder.run(self._to_native_pixels(image), snr_db)

    def decode(self, code: NDArray[Any], snr_db: float | None = None) -> NDArray[Any]:
        """Scale a native code to the declared power, and return its image."""
        black, white = self.conventions.pixel_range
        scaled = code * math.sqrt(self.conventions.power / _compute_power(code))
        pixels = self.decoder.run(scaled, self.snr_db if snr_db is None else snr_db)
        if self.channels_last and pixels.ndim == 4:
            pixels = pixels.transpose(0, 3, 1, 2)
        return (pixels - black) / (white - black)

    def describe(self) -> list[str]:
        """Return notes on the measured CBR and on the inputs that are treated as the SNR."""
        notes = [f"Measured CBR: {self.cbr}, in complex symbols per source value."]
        return notes + [
            f"The input '{graph.snr_input.name}' of {graph.path.name} is the SNR, in dB."
            for graph in (self.encoder, self.decoder)
            if graph.snr_input
        ]

    def diagnose(self) -> list[str]:
        """Return warnings about behavior that degrades the imported model.

        Raises:
            InputError: If the imported model would be incorrect.
        """
        conventions = self.conventions
        images = conventions.make_probe_images()
        codes = [self.encode(image[None]) for image in images]
        declared_power = conventions.power if conventions.normalised_by == "model" else None
        validate_power(declared_power, list(map(_compute_power, codes)))
        decoded = self.decode(codes[0])
        warnings = check_reconstruction(images[:1], decoded)
        low, high = conventions.snr_db_range
        other_snr_db = low if low < high else low - 5
        for graph, run, tensor, result in (
            (self.encoder, self.encode, images[:1], codes[0]),
            (self.decoder, self.decode, codes[0], decoded),
        ):
            if graph.snr_input and np.array_equal(run(tensor, other_snr_db), result):
                name = graph.snr_input.name
                raise InputError(
                    f"The SNR of {graph.path} is frozen: its input '{name}' has no effect. Export "
                    "it again with the SNR as a tensor throughout, or accept the traced value "
                    f"with `held` {name}=0."
                )
        if low < high and not (self.encoder.snr_input or self.decoder.snr_input):
            warnings.append(
                "Neither graph has an SNR input. If the model has one, its export froze it at "
                "the traced value."
            )
        return warnings

    def _count_macs(self, height: int, width: int) -> list[int]:
        image = self.conventions.make_probe_images((height, width))[:1]
        encoder_macs = self.encoder.count_macs(self._to_native_pixels(image))
        return [encoder_macs, self.decoder.count_macs(self.encode(image))]

    def measure_costs(self) -> dict[str, ModuleCost]:
        """Return each component's cost, from an affine fit of the MACs at two image sizes."""
        tile, length = self.conventions.tile, 8 * self.conventions.effective_stride
        height, width = tile or (length, length)
        small_macs = self._count_macs(height, width)
        large_macs = (
            [2 * count for count in small_macs] if tile else self._count_macs(height, 2 * width)
        )
        costs: dict[str, ModuleCost] = {}
        graphs = self.encoder, self.decoder
        for component, graph, small, large in zip(
            Component, graphs, small_macs, large_macs, strict=True
        ):
            macs_per_pixel = (large - small) / (height * width)
            costs[component] = ModuleCost(
                graph.count_parameters(), macs_per_pixel, 2 * small - large
            )
        return costs


def _compute_power(code: NDArray[Any]) -> float:
    """Return the mean power per complex symbol."""
    return 2 * float(np.mean(np.square(code, dtype=np.float64)))
