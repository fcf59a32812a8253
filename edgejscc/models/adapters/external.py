"""Run external model code on the CPU, and report its exceptions as `InputError`s."""

from __future__ import annotations

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.fx.traceback as fx_traceback
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from edgejscc.enums import Component
from edgejscc.errors import EdgeJsccError, InputError, summarize_error
from edgejscc.models.adapters.adapter import FUNCTION_NAMES, Adapter

_LIBRARY_PATHS = (
    Path(torch.__file__).parent,
    Path(__file__).parents[2],
    *(Path(inspect.getfile(module)) for module in (contextlib, traceback)),
)


@functools.cache
def _is_user_file(file_name: str) -> bool:
    is_library = any(map(Path(file_name).is_relative_to, _LIBRARY_PATHS))
    return not (is_library or file_name.startswith("<"))


@contextmanager
def _record_source_line() -> Iterator[None]:
    """Label traced nodes with the user's innermost frame. PyTorch keeps only `forward` methods."""
    with fx_traceback.preserve_node_meta():
        for frame, line in traceback.walk_stack(inspect.currentframe()):
            if _is_user_file(file_name := frame.f_code.co_filename):
                fx_traceback.set_stack_trace([f'File "{file_name}", line {line}, in forward\n'])
                break
        yield


def format_user_location(frames: Iterable[traceback.FrameSummary]) -> str:
    """Return " at FILE:LINE" for the innermost frame of the user's code, or "" if none is."""
    locations = [
        f" at {Path(frame.filename).name}:{frame.lineno}"
        for frame in frames
        if _is_user_file(frame.filename)
    ]
    return locations[-1] if locations else ""


@contextmanager
def wrap_external_errors(action: str, hint: str = "") -> Iterator[None]:
    """Convert an exception to an `InputError`: "ACTION failed at FILE:LINE: CAUSE. HINT"."""
    try:
        yield
    except (EdgeJsccError, MemoryError):
        raise
    except (Exception, SystemExit) as error:  # a script's argument parser exits on import
        location = format_user_location(traceback.extract_tb(error.__traceback__)[1:])
        cause = f"{type(error).__name__}: {summarize_error(error).rstrip('.')}"
        raise InputError(f"{action} failed{location}: {cause}. {hint}".strip()) from error


def _is_device(value: object) -> bool:
    return isinstance(value, torch.device | str) or type(value) is int


def _count_lower_boundaries(
    sorted_sequence: Tensor,
    input: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
) -> Tensor:
    """`torch.searchsorted`, which has no ONNX translation, as a sum of comparisons."""
    values, boundaries = (
        input[..., None],
        sorted_sequence.to(torch.result_type(sorted_sequence, input)),
    )
    boundaries = boundaries if boundaries.ndim == 1 else boundaries[..., None, :]
    is_above = values >= boundaries if right or side == "right" else values > boundaries
    return is_above.float().sum(dim=-1).to(torch.int32 if out_int32 else torch.int64)


class ForceCpuMode(TorchFunctionMode):
    """Makes `.cuda()`, `.to("cuda")` and `device="cuda"` leave tensors on the CPU.

    It also replaces the calls in older code that PyTorch now rejects or cannot export.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.cuda:
            return args[0]
        has_two_tensors = len(args) == 2 and all(isinstance(item, Tensor) for item in args)
        if has_two_tensors and func is torch.masked_select:
            return func(args[0], args[1].bool(), **kwargs)
        if has_two_tensors and func is torch.bucketize:
            func, args = torch.searchsorted, args[::-1]
        if has_two_tensors and func is torch.searchsorted and not {"sorter", "out"} & set(kwargs):
            return _count_lower_boundaries(*args, **kwargs)
        if func is torch.tensor and args and isinstance(args[0], Tensor):
            return args[0].to(kwargs.get("dtype") or args[0].dtype, copy=True)  # avoids a warning
        if func is Tensor.to and len(args) > 1 and _is_device(args[1]):
            args = (args[0], "cpu", *args[2:])
        if _is_device(kwargs.get("device")) and str(kwargs["device"]) != "meta":
            kwargs = {**kwargs, "device": "cpu"}
        if not torch.compiler.is_exporting():
            return func(*args, **kwargs)
        with _record_source_line():
            return func(*args, **kwargs)


class ExternalModule(nn.Module):
    """An external encoder or decoder, called through its adapter. Its pixels are mapped to 0..1."""

    def __init__(self, adapter: Adapter, component: Component) -> None:
        super().__init__()
        self.module: nn.Module = getattr(adapter, component)
        self.function = adapter.get_function(component)
        self.argument_names = adapter.get_requested_arguments(component)
        self.component, self.pixel_range = component, adapter.pixel_range
        self.returns_mask = component == Component.ENCODER and bool(
            "mask" in adapter.side_information or adapter.rate_levels
        )

    def forward(self, tensor: Tensor, **available_arguments: Any) -> tuple[Tensor, Tensor | None]:
        """Return the native code or the image, and the encoder's mask or rate map if it has one."""
        black, white = self.pixel_range
        is_scaled = (black, white) != (0, 1)
        if is_scaled and self.component == Component.ENCODER:
            tensor = tensor * (white - black) + black
        arguments = {name: available_arguments[name] for name in self.argument_names}
        # A distribution validates its arguments with a branch, which cannot be traced.
        with ForceCpuMode(), mock.patch.object(Distribution, "_validate_args", False):
            result = self.function(self.module, tensor, **arguments)
        parts = tuple(result) if isinstance(result, tuple | list) else (result,)
        expected_count = 2 if self.returns_mask else 1
        if len(parts) != expected_count or not all(isinstance(part, Tensor) for part in parts):
            expected = "the code and its mask or rate map" if self.returns_mask else "one tensor"
            raise InputError(
                f"The adapter's {FUNCTION_NAMES[self.component]} must return {expected}, not "
                f"{', '.join(type(part).__name__ for part in parts)}. Any other input of the "
                "decoder must be declared as side_information."
            )
        output = parts[0]
        if len(tensor) == 1 and len(output) != 1:  # some models drop a batch axis of 1
            output = output[None]
        if is_scaled and self.component == Component.DECODER:
            output = (output - black) / (white - black)
        return output, parts[1].float() if self.returns_mask else None
