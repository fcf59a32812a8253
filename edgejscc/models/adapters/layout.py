"""The mapping between a model's native code and the transmitted real values."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from edgejscc.bundle.conventions import CodeAxis, compute_code_cbr, get_range_bounds
from edgejscc.errors import InputError
from edgejscc.models.adapters.adapter import Adapter
from edgejscc.models.adapters.side_information import SideInformation, make_packing_matrix


class CodeLayout:
    """The transmission order of a native code.

    A model that transmits its full code keeps its order and I/Q pairs, and counts as having one
    channel. A model that selects channels transmits the selected ones, channel by channel.
    Lengths count real values per tile or, without a tile, per code position.

    Args:
        axes: The axes of the native code, the batch axis included.
        is_complex: Whether the native code has a complex dtype.
    """

    def __init__(self, adapter: Adapter, axes: tuple[CodeAxis, ...], is_complex: bool) -> None:
        self.axes, self.is_complex, self.tile = axes, is_complex, adapter.tile
        self.stride, self.bands, self.power = adapter.effective_stride, adapter.bands, adapter.power
        self.selects_channels = adapter.channels is not None
        self.min_channels, self.max_channels = get_range_bounds(adapter.channels or 1)
        self.channel_axis = adapter.channel_axis % len(axes)
        axis = axes[self.channel_axis]
        self.channel_count = axis.factor if self.selects_channels else 1
        is_constant = self.channel_axis > 0 and not (axis.by_rows or axis.by_columns)
        if self.selects_channels and not (is_constant and self.max_channels <= self.channel_count):
            raise InputError(
                f"channel_axis={adapter.channel_axis} of the code does not have a constant length "
                f"of at least {self.max_channels} channels. Check channels, and declare "
                "channel_axis=-1 for a code of tokens."
            )
        if self.selects_channels and len(axes) == 2 and not is_complex:
            raise InputError(
                f"The code is flat (B x {axis.factor}), so it has no axis for channels to count. "
                "Return code.unflatten(1, (CHANNEL_COUNT, -1)) from encode, and pass "
                "code.flatten(1) to the decoder in decode."
            )
        value_count = math.prod(axis.factor for axis in axes) * (2 if is_complex else 1)
        self.channel_length = value_count // self.channel_count
        is_odd = self.channel_length % 2 and (self.min_channels % 2 or self.max_channels % 2)
        if self.selects_channels and is_odd and not self.tile:
            raise InputError(
                f"channels={adapter.channels} gives an odd number of real values per "
                f"{self.stride}x{self.stride} block, which do not pair into I and Q. Declare even "
                f"channel counts, a stride of {2 * self.stride}, or a tile."
            )
        self.has_split_iq = adapter.iq == "halves" and not (self.selects_channels or is_complex)
        if self.has_split_iq and self.tile and self.channel_length % 2:
            raise InputError(f"iq='halves' needs an even code length, not {self.channel_length}.")
        self.side_information = SideInformation(
            has_power="amplitude" in adapter.side_information,
            mask_bit_count=self.channel_count if "mask" in adapter.side_information else 0,
            min_snr_db=adapter.snr_db_range[0],
        )
        prefix_length = 2 * self.side_information.symbol_count
        min_length = prefix_length + self.min_channels * self.channel_length
        max_length = prefix_length + self.max_channels * self.channel_length
        self.cbr_range = (
            str(compute_code_cbr(adapter, min_length)),
            str(compute_code_cbr(adapter, max_length)),
        )
        self.code_channels, self.padding = adapter.get_code_channels(max_length)

    @property
    def has_variable_rate(self) -> bool:
        """Whether the `cbr` input selects the number of channels."""
        return bool(self.min_channels < self.max_channels)

    def get_channel_length(self, rows: int, columns: int) -> int:
        """Return the real values in one channel, for a grid of `rows` x `columns` positions."""
        return self.channel_length if self.tile else self.channel_length * rows * columns

    def flatten_channels(self, code: Tensor) -> Tensor:
        """Reshape a native code to B x channels x real values."""
        code = torch.view_as_real(code) if self.is_complex else code.float()
        if self.selects_channels:
            return code.movedim(self.channel_axis, 1).flatten(2)
        return code.flatten(1)[:, None]

    def make_prefix_mask(self, channels: Tensor) -> Tensor:
        """Return the B x channel_count mask that selects the first `channels[b]` channels."""
        return (torch.arange(self.channel_count).float() < channels[:, None]).float()

    def pack(self, code: Tensor, mask: Tensor) -> Tensor:
        """Convert a native code to B x real values, in transmission order."""
        values = self.flatten_channels(code)
        if self.side_information.mask_bit_count:
            values = make_packing_matrix(mask, self.max_channels) @ values
        elif self.selects_channels:
            values = (values * mask[:, :, None])[:, : self.max_channels]
        elif self.has_split_iq:
            values = values.reshape(len(values), 2, -1).transpose(1, 2)
        return values.flatten(1)

    def unpack(self, received: Tensor, mask: Tensor, rows: int, columns: int) -> Tensor:
        """Invert `pack`. Channels that were not transmitted are zero."""
        shape = [len(received), *(axis.get_length(rows, columns) for axis in self.axes[1:])]
        if self.is_complex:
            shape.append(2)
        if self.selects_channels:
            values = received.reshape(len(received), self.max_channels, -1)
            if self.side_information.mask_bit_count:
                values = make_packing_matrix(mask, self.max_channels).transpose(1, 2) @ values
            else:
                missing_count = self.channel_count - self.max_channels
                values = F.pad(values, (0, 0, 0, missing_count)) * mask[:, :, None]
            shape.insert(1, shape.pop(self.channel_axis))
            code = values.reshape(shape).movedim(1, self.channel_axis)
        elif self.has_split_iq:
            code = received.reshape(len(received), -1, 2).transpose(1, 2).reshape(shape)
        else:
            code = received.reshape(shape)
        return torch.view_as_complex(code.contiguous()) if self.is_complex else code.contiguous()
