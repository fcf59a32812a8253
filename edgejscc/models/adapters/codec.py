"""An external model as a `Codec`: unit power, standard symbol order, counted side information."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from edgejscc.enums import Component
from edgejscc.models.adapters.adapter import Adapter
from edgejscc.models.adapters.external import ExternalModule
from edgejscc.models.adapters.layout import CodeLayout
from edgejscc.models.adapters.side_information import strongest
from edgejscc.models.base import Codec, CodecConfig, count_symbols, normalize_power, scale_noise


@dataclass(frozen=True)
class AdaptedConfig(CodecConfig):
    """A configuration whose stride and code channel count are measured, not derived."""

    effective_stride: int = 1
    channel_count: int = 1

    @property
    def stride(self) -> int:
        return self.effective_stride

    @property
    def code_channels(self) -> int:
        return self.channel_count


class _SymbolBudget(NamedTuple):
    """Counts for each image of a batch, as float tensors of shape B, without side information."""

    channels: Tensor
    used_symbols: Tensor
    available_symbols: Tensor


class ExternalComponent(nn.Module):
    """The base of the wrappers that give an external module a bundle's inputs and outputs."""

    def __init__(self, adapter: Adapter, component: Component) -> None:
        super().__init__()
        # This attribute name is part of the state dict keys, and therefore of the pair id.
        self.foreign = ExternalModule(adapter, component)
        self.rewrites = adapter.rewrites

    def make_example_inputs(self) -> tuple[Tensor, ...]:
        """Return arguments for `forward`."""
        raise NotImplementedError


class ExternalCodec(Codec):
    """The result of `adapt`. `notes` holds the measurements and warnings of its diagnosis."""

    notes: list[str]

    def simulate(self, image: Tensor, snr_db: float, channel_snr_db: float) -> Tensor:
        """Send a 1 x C x H x W image over AWGN, with both components given `snr_db`."""
        raise NotImplementedError


class AdaptedComponent(ExternalComponent):
    """A component whose code has the same `layout` for every image."""

    def __init__(self, adapter: Adapter, component: Component, layout: CodeLayout) -> None:
        super().__init__(adapter, component)
        self.layout = layout

    def make_example_inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return arguments for `forward`, at the smallest valid size."""
        layout = self.layout
        height, width = layout.tile or (layout.stride, layout.stride)
        shape = (layout.bands, height, width)
        if self.foreign.component == Component.DECODER:
            shape = (layout.code_channels, height // layout.stride, width // layout.stride)
        return torch.ones(1, *shape), torch.ones(1), torch.ones(1)

    def _compute_budget(self, tensor: Tensor, cbr: Tensor, scale: int) -> _SymbolBudget:
        """`scale` is the height and width in pixels of one element of `tensor`."""
        layout, ones = self.layout, torch.ones(len(tensor))
        rows, columns = (length * scale // layout.stride for length in tensor.shape[2:])
        channel_length = ones * layout.get_channel_length(rows, columns)
        if not layout.has_variable_rate:
            used = layout.max_channels * channel_length / 2
            return _SymbolBudget(ones * layout.max_channels, used, used.ceil())
        symbol_count = count_symbols(tensor, cbr, layout.bands * scale**2).reshape(-1)
        available = symbol_count - layout.side_information.symbol_count
        # The 0.5 keeps an exact quotient from rounding down if a backend uses the reciprocal.
        channels = ((2 * available + 0.5) / channel_length).floor().clamp(1, layout.max_channels)
        return _SymbolBudget(channels, channels * channel_length / 2, available)


class AdaptedEncoder(AdaptedComponent):
    def forward(self, image: Tensor, snr_db: Tensor, cbr: Tensor) -> Tensor:
        """Encode B x C x H x W images in 0..1 to unit-power codes, side information first."""
        layout, budget = self.layout, self._compute_budget(image, cbr, 1)
        native_code, mask = self.foreign(image, snr_db=snr_db, channels=budget.channels)
        if mask is None:
            mask = layout.make_prefix_mask(budget.channels)
        else:  # the decoder expects exactly this many channels, even if the model's scores tie
            mask = strongest(mask, budget.channels)
        values = layout.pack(native_code, mask)
        prefix_length = 2 * layout.side_information.symbol_count
        if prefix_length or layout.padding:
            values = F.pad(values, (prefix_length, layout.padding))
        grid = (length // layout.stride for length in image.shape[2:])
        shape = (len(image), layout.code_channels, *grid)
        code = values.reshape(shape)
        normalized = normalize_power(code, budget.available_symbols.reshape(-1, 1, 1, 1))
        if not prefix_length:
            return normalized
        power = (code * code).sum(dim=(1, 2, 3)) / budget.used_symbols
        prefix = layout.side_information.encode(power, mask)
        return normalized + F.pad(prefix, (0, values.shape[1] - prefix_length)).reshape(shape)


class AdaptedDecoder(AdaptedComponent):
    def forward(self, code: Tensor, snr_db: Tensor, cbr: Tensor) -> Tensor:
        """Decode received codes, shaped as the encoder's, to B x C x H x W images in 0..1."""
        layout, side_information = self.layout, self.layout.side_information
        rows, columns = code.shape[2:]
        budget = self._compute_budget(code, cbr, layout.stride)
        values = code.flatten(1)
        power = (
            side_information.decode_power(values) if side_information.has_power else layout.power
        )
        if side_information.mask_bit_count:
            mask = side_information.decode_mask(values, budget.channels)
        else:
            mask = layout.make_prefix_mask(budget.channels)
        if side_information.symbol_count or layout.padding:
            values = values[:, 2 * side_information.symbol_count : values.shape[1] - layout.padding]
        values = values * (power * budget.used_symbols / budget.available_symbols).sqrt()[:, None]
        native_code = layout.unpack(values, mask, rows, columns)
        size = (rows * layout.stride, columns * layout.stride)
        image, _ = self.foreign(
            native_code, snr_db=snr_db, channels=budget.channels, mask=mask, size=size
        )
        return image.float()


class AdaptedCodec(ExternalCodec):
    """An external model whose rate does not depend on the image."""

    def __init__(self, name: str, adapter: Adapter, layout: CodeLayout) -> None:
        config = AdaptedConfig(
            adapter.bands,
            adapter.snr_db_range,
            layout.cbr_range,
            effective_stride=layout.stride,
            channel_count=layout.code_channels,
        )
        encoder = AdaptedEncoder(adapter, Component.ENCODER, layout)
        decoder = AdaptedDecoder(adapter, Component.DECODER, layout)
        super().__init__(name, config, encoder, decoder)
        self.tile, self.layout = adapter.tile, layout
        self.notes = []
        self._snr_components = {
            component
            for component in Component
            if "snr_db" in adapter.get_requested_arguments(component)
        }
        self._details = adapter.get_details(
            iq="halves" if layout.has_split_iq else "neighbours",
            channels=adapter.channels,
            channel_axis=layout.channel_axis,
            side_information=sorted(adapter.side_information),
            side_symbols=layout.side_information.symbol_count,
        )

    def simulate(self, image: Tensor, snr_db: float, channel_snr_db: float) -> Tensor:
        """Send a 1 x C x H x W image at the highest rate, with both components given `snr_db`."""
        conditioning = (
            torch.tensor([snr_db]),
            torch.tensor([float(Fraction(self.config.cbr_range[1]))]),
        )
        code = self.encoder(image.clone(), *conditioning)
        noise = scale_noise(torch.randn_like(code), torch.tensor([channel_snr_db]))
        return self.decoder(code + noise, *conditioning)

    def get_conditioning_inputs(self, component: str) -> tuple[str, ...]:
        """Return the conditioning inputs that the adapter gives this component."""
        names = ("snr_db",) if component in self._snr_components else ()
        return (*names, "cbr") if self.layout.has_variable_rate else names

    def get_details(self) -> dict[str, Any]:
        """Return the declared conventions and the measured layout."""
        return self._details
