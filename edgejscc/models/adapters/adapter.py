"""The description of an external PyTorch model: its modules, call signatures and conventions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from edgejscc.bundle.conventions import ModelConventions, is_valid_range
from edgejscc.enums import Component
from edgejscc.errors import InputError

# The field of `Adapter` that calls each component.
FUNCTION_NAMES = {Component.ENCODER: "encode", Component.DECODER: "decode"}
# The arguments that those functions may request by name, after the module and the tensor.
_OPTIONAL_ARGUMENTS = {
    Component.ENCODER: ("snr_db", "channels"),
    Component.DECODER: ("snr_db", "channels", "mask", "size", "rate_map"),
}
_SIDE_INFORMATION_TYPES = ("amplitude", "mask")


def _call_module(module: nn.Module, tensor: Tensor) -> Any:
    return module(tensor)


@dataclass(frozen=True, kw_only=True)
class Adapter(ModelConventions):
    """An external model and its `ModelConventions`. See `docs/own-models.md`.

    Attributes:
        encoder: The module before the channel.
        decoder: The module after the channel.
        model: The module that the checkpoint's keys refer to. By default, one that contains
            `encoder` and `decoder` under those names.
        encode: Called as `encode(encoder, image, ...)` with a B x C x H x W image. Returns the
            code, or the code and a B x channels mask.
        decode: Called as `decode(decoder, code, ...)`. Returns the image.
        forward: Called as `forward(model, image, snr_db)`, with one image and an SNR of shape
            (1,). Returns the image after the model's own AWGN channel at the highest rate, which
            the adapted model is then checked against.
        channels: The number of code channels to transmit, or (min, max) for a variable rate.
        channel_axis: The axis of the code that `channels` counts.
        side_information: "amplitude", "mask", or a tuple of both. Requires `tile`.
        rate_levels: The ascending channel counts among which the model selects for each position.
            `encode` then returns the code and a B x rows x columns map of indices into them.
        name: The model's name in reports.
        trained: The modules already contain trained weights.
        ignored_buffers: The final segments of the keys of buffers that the model recomputes, such
            as "attn_mask". They are not loaded, and may be missing from the checkpoint.
        after_loading: Called with `model` after the checkpoint is loaded.
        rewrites: Whether export may replace layers with faster equivalents.
    """

    encoder: nn.Module
    decoder: nn.Module
    model: nn.Module | None = None
    encode: Callable[..., Any] = _call_module
    decode: Callable[..., Any] = _call_module
    forward: Callable[[Any, Tensor, Tensor], Any] | None = None
    channels: int | tuple[int, int] | None = None
    channel_axis: int = 1
    side_information: str | tuple[str, ...] = ()
    rate_levels: Sequence[int] = ()
    name: str | None = None
    trained: bool = False
    ignored_buffers: str | tuple[str, ...] = ()
    after_loading: Callable[[Any], object] | None = None
    rewrites: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "side_information", "ignored_buffers":
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, (value,))
        self._require("forward", self.forward is None or callable(self.forward), "a function")
        requested_arguments: set[str] = set()
        for component, function_name in FUNCTION_NAMES.items():
            is_module = isinstance(getattr(self, component), nn.Module)
            self._require(component, is_module, "an nn.Module")
            self._require(function_name, callable(self.get_function(component)), "a function")
            requested = set(self.get_requested_arguments(component))
            if unknown := requested - set(_OPTIONAL_ARGUMENTS[component]):
                raise InputError(
                    f"The adapter's {function_name} has the unknown parameter '{min(unknown)}'. "
                    "After the module and the tensor, its parameters may be named: "
                    f"{', '.join(_OPTIONAL_ARGUMENTS[component])}."
                )
            requested_arguments |= requested
        self._require("model", isinstance(self.model, nn.Module | None), "an nn.Module")
        is_valid = self.channels is None or is_valid_range(self.channels, int, 1, 2**16)
        self._require("channels", is_valid, "a count, or (min, max)")
        is_valid = isinstance(self.side_information, tuple | list) and all(
            name in _SIDE_INFORMATION_TYPES for name in self.side_information
        )
        self._require("side_information", is_valid, f"one or more of {_SIDE_INFORMATION_TYPES}")
        if self.rate_levels:
            self._validate_rate_levels(requested_arguments)
        elif "rate_map" in requested_arguments:
            raise InputError("The adapter's decode takes rate_map. Declare rate_levels.")
        if self.side_information and not self.tile:
            raise InputError(
                "side_information has a fixed length, so the CBR depends on the image size. "
                "Declare tile=(height, width)."
            )
        if self.channels is None and (
            "mask" in self.side_information or requested_arguments & {"channels", "mask"}
        ):
            raise InputError("Declare the transmitted channel count: channels=N, or (min, max).")

    def _validate_rate_levels(self, requested_arguments: set[str]) -> None:
        levels = self.rate_levels
        is_valid = (
            isinstance(levels, Sequence)
            and len(levels) > 1
            and all(is_valid_range(count, int, 0, 2**14) for count in levels)
            and all(lower < upper for lower, upper in pairwise(levels))
        )
        self._require("rate_levels", is_valid, "two or more ascending channel counts")
        if not self.tile:
            raise InputError("rate_levels needs a fixed size. Declare tile=(height, width).")
        unsupported = requested_arguments - {"snr_db", "rate_map"}
        if self.channels or self.side_information or self.power != 1 or unsupported:
            raise InputError(
                "With rate_levels, the rate map and the amplitude are transmitted. Omit channels, "
                "side_information and power, and request only snr_db and rate_map."
            )

    def get_function(self, component: Component) -> Callable[..., Any]:
        """Return `encode` or `decode`."""
        return self.encode if component == Component.ENCODER else self.decode

    def get_requested_arguments(self, component: Component) -> tuple[str, ...]:
        """Return the keywords to pass to a component's function, after the module and tensor."""
        parameters = list(inspect.signature(self.get_function(component)).parameters.values())
        return tuple(
            parameter.name
            for parameter in parameters[2:]
            if parameter.default is parameter.empty
            or parameter.name in _OPTIONAL_ARGUMENTS[component]
        )

    def get_root_module(self) -> nn.Module:
        """Return the module that the checkpoint's keys refer to."""
        if self.model is not None:
            return self.model
        return nn.ModuleDict({"encoder": self.encoder, "decoder": self.decoder})
