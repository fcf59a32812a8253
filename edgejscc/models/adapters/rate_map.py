"""An external model that selects each position's channel count, as a variable-rate `Codec`."""

from __future__ import annotations

import dataclasses
import math
from fractions import Fraction
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from edgejscc.bundle.conventions import check_reconstruction
from edgejscc.bundle.variable_rate import VariableRateInfo
from edgejscc.enums import Component
from edgejscc.errors import InputError
from edgejscc.models.adapters.adapter import Adapter
from edgejscc.models.adapters.codec import AdaptedConfig, ExternalCodec, ExternalComponent
from edgejscc.models.adapters.diagnosis import run_traceably, wrap_component_errors
from edgejscc.models.adapters.external import ExternalModule
from edgejscc.models.base import scale_noise
from edgejscc.variable_rate.encoder_map import count_tile_symbols
from edgejscc.variable_rate.packing import TileFormat
from edgejscc.variable_rate.rate_map import make_code_mask


class _RateMapComponent(ExternalComponent):
    def __init__(
        self, adapter: Adapter, component: Component, input_shape: tuple[int, ...]
    ) -> None:
        super().__init__(adapter, component)
        self.input_shape = input_shape

    def make_example_inputs(self) -> tuple[Tensor, ...]:
        """Return arguments for `forward`."""
        inputs = [torch.ones(1, *self.input_shape)]
        if "snr_db" in self.foreign.argument_names:
            inputs.append(torch.ones(1))
        if "rate_map" in self.foreign.argument_names:
            inputs.append(torch.zeros(1, 1, *self.input_shape[1:]))
        return tuple(inputs)


class _RateMapEncoder(_RateMapComponent):
    def forward(self, image: Tensor, snr_db: Tensor | None = None) -> Tensor:
        """Return the dense code, with the rate map as its last channel."""
        code, rate_map = self.foreign(image, snr_db=snr_db)
        return torch.cat([code, rate_map[:, None]], dim=1)


class _RateMapDecoder(_RateMapComponent):
    def forward(
        self, code: Tensor, first: Tensor | None = None, second: Tensor | None = None
    ) -> Tensor:
        """Decode `code`. The other arguments are `snr_db` and `rate_map`, if `decode` has them."""
        names = [name for name in ("snr_db", "rate_map") if name in self.foreign.argument_names]
        arguments: dict[str, Any] = dict(zip(names, (first, second), strict=False))
        if "rate_map" in arguments:
            arguments["rate_map"] = arguments["rate_map"][:, 0].long()
        return self.foreign(code, **arguments)[0].float()


def _measure_code_shape(adapter: Adapter) -> tuple[int, ...]:
    image = torch.from_numpy(adapter.make_probe_images()[:1])
    with wrap_component_errors(Component.ENCODER, image):
        encoder = ExternalModule(adapter, Component.ENCODER)
        code, rate_map = encoder(image, snr_db=torch.tensor(adapter.snr_db_range[1:]))
    (height, width), channel_count = image.shape[2:], adapter.rate_levels[-1]
    stride = math.gcd(height, width, max(width // code.shape[-1], 1))
    shape = channel_count, height // stride, width // stride
    if code.shape != (1, *shape) or rate_map.shape != (1, *shape[1:]) or code.is_complex():
        raise InputError(
            f"With rate_levels, encode must return a real code of B x {channel_count} x rows x "
            f"columns and a rate map of B x rows x columns, not {list(code.shape)} and "
            f"{list(rate_map.shape)}."
        )
    return shape


class RateMapCodec(ExternalCodec):
    """The result of `adapt` with `rate_levels`. Its CBR is that of the highest level."""

    variable_rate: VariableRateInfo

    def __init__(self, name: str, adapter: Adapter) -> None:
        code_shape, (height, width) = _measure_code_shape(adapter), cast(Any, adapter.tile)
        stride, levels = height // code_shape[1], tuple(adapter.rate_levels)
        info = VariableRateInfo(stride, stride, levels)
        shape = height, width, adapter.bands
        # The side information of a frame with several tiles is the longer one.
        tile_format = TileFormat.select(info, shape, 2, min_snr_db=adapter.snr_db_range[0])
        max_count = count_tile_symbols(tile_format, np.full(code_shape[1:], len(levels) - 1))
        max_cbr = str(Fraction(max_count, math.prod(shape)))
        config = AdaptedConfig(
            adapter.bands,
            adapter.snr_db_range,
            (max_cbr, max_cbr),
            effective_stride=stride,
            channel_count=levels[-1],
        )
        encoder = _RateMapEncoder(adapter, Component.ENCODER, (adapter.bands, height, width))
        decoder = _RateMapDecoder(adapter, Component.DECODER, code_shape)
        super().__init__(name, config, encoder, decoder)
        self.tile, self.variable_rate = adapter.tile, info
        self._details = adapter.get_details() | {"variable_rate": dataclasses.asdict(info)}
        tile_format = TileFormat.select(info, shape, 1, min_snr_db=adapter.snr_db_range[0])
        self.notes = [
            f"The model selects each image's rate, up to CBR {max_cbr}. That includes "
            f"{tile_format.side_symbol_count} symbols per tile for {tile_format.side_bit_count} "
            f"bits of side information, protected down to {adapter.snr_db_range[0]:g} dB."
        ]

    def get_conditioning_inputs(self, component: str) -> tuple[str, ...]:
        """Return the inputs that the adapter's `encode` or `decode` requests."""
        requested = self.get_submodule(f"{component}.foreign").argument_names
        return tuple(name for name in ("snr_db", "rate_map") if name in cast(Any, requested))

    def get_details(self) -> dict[str, Any]:
        """Return the declared conventions and the code's geometry."""
        return self._details

    def _select_inputs(self, component: Component, **available: Tensor) -> dict[str, Tensor]:
        names = "tensor", *self.get_conditioning_inputs(component)
        return {name: available[name] for name in names}

    def _split_code(self, output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the masked code, the rate map and the mask, from the encoder's `output`."""
        rate_map, level_count = output[:, -1:], len(self.variable_rate.channel_counts)
        if not torch.isin(rate_map, torch.arange(level_count)).all():
            raise InputError(
                f"The rate map must hold indices into rate_levels, 0 to {level_count - 1}, not "
                f"values from {rate_map.min():g} to {rate_map.max():g}."
            )
        mask = torch.from_numpy(make_code_mask(self.variable_rate, rate_map[0, 0].long().numpy()))
        return output[:, :-1] * mask, rate_map, mask[None]

    def simulate(self, image: Tensor, snr_db: float, channel_snr_db: float) -> Tensor:
        """As the base class. `channel_snr_db` is that of the transmitted code values."""
        snr = torch.tensor([snr_db])
        inputs = self._select_inputs(Component.ENCODER, tensor=image.clone(), snr_db=snr)
        code, rate_map, mask = self._split_code(self.encoder(*inputs.values()))
        noise = scale_noise(torch.randn_like(code) * mask, torch.tensor([channel_snr_db]))
        code = code + noise * (2 * code[mask].square().mean()).sqrt()
        inputs = self._select_inputs(Component.DECODER, tensor=code, snr_db=snr, rate_map=rate_map)
        return cast(Tensor, self.decoder(*inputs.values()))

    def diagnose(self, adapter: Adapter) -> list[str]:
        """Return warnings, or raise `InputError`, as `diagnose_adapter` does."""
        image = torch.from_numpy(adapter.make_probe_images()[:1])
        snr, warnings = torch.tensor(adapter.snr_db_range[1:]), list[str]()

        def run_component(component: Component, **available: Tensor) -> Tensor:
            module: nn.Module = self.get_submodule(component)
            inputs = self._select_inputs(component, snr_db=snr, **available)
            with wrap_component_errors(component, image):
                return run_traceably(module, component, inputs, warnings)

        code, rate_map, _ = self._split_code(run_component(Component.ENCODER, tensor=image))
        decoded = run_component(Component.DECODER, tensor=code, rate_map=rate_map)
        psnr_warnings = check_reconstruction(image.numpy(), decoded.numpy())
        return warnings if self.provenance.source == "random" else warnings + psnr_warnings
