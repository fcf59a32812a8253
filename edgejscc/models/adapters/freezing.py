"""Detect the conversion of a graph input to a Python value, which tracing would freeze."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from edgejscc.errors import InputError
from edgejscc.models.adapters.external import format_user_location

MIN_UNROLLED_STEPS = 200
_PYTHON_CONVERSIONS = {"item", "tolist", "numpy", "is_nonzero", "equal", "allclose"}
_PYTHON_CONVERSIONS |= {"__bool__", "__int__", "__float__", "__index__", "__array__"}
# In priority order: a constant SNR does not fix a value that also depends on the image.
_CAUSES = {
    "tensor": "a value that depends on the image to a Python number or branch, so the graph "
    "would keep the traced value. If that is a power constraint, leave it out and declare "
    "normalised_by='adapter'; otherwise use torch.where.",
    "rate_map": "the rate map to a Python number, which would freeze it at the traced value. "
    "Use it as a tensor index or in comparisons.",
    "channels": "the rate to a Python number, which would freeze it at the traced value. "
    "Select channels with strongest() or a comparison, or pass a constant and declare that "
    "count as channels.",
    "snr_db": "the SNR to a Python number, which would freeze it at the traced value. "
    "Keep it a tensor, or pass a constant and declare that SNR.",
}


def _iterate_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_tensors(item)
    elif isinstance(value, slice):
        yield from _iterate_tensors((value.start, value.stop, value.step))


def _get_scalar_arguments(name: str, args: Any, kwargs: Mapping[str, Any]) -> Any:
    """Return the arguments that the torch function `name` reads as Python values."""
    if name in _PYTHON_CONVERSIONS:
        return args
    if name in ("tensor", "as_tensor") and args and not isinstance(args[0], Tensor):
        return args[0]
    if name in ("__getitem__", "__setitem__"):
        indices = args[1] if isinstance(args[1], tuple) else args[1:2]
        return [index for index in indices if isinstance(index, slice)]
    return (args[1:], kwargs.get("k")) if name in ("topk", "narrow") else ()


class RejectFrozenValuesMode(TorchFunctionMode):
    """Tracks which tensors depend on `inputs`, and raises if one is read as a Python value.

    Attributes:
        loop_location: " at FILE:LINE" of the first loop that reads such a tensor index by index,
            for at least `MIN_UNROLLED_STEPS` steps; or None.
    """

    def __init__(self, component: str, inputs: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.component, self.origins = component, WeakIdKeyDictionary()
        self.loop_location: str | None = None
        self._read_indices: set[int] = set()
        for name, tensor in inputs.items():
            self.origins[tensor] = {name}

    def _find_origins(self, value: Any) -> set[str]:
        return {name for tensor in _iterate_tensors(value) for name in self.origins.get(tensor, ())}

    def _record_indices(self, subscript: Any) -> None:
        indices = subscript if isinstance(subscript, tuple) else (subscript,)
        self._read_indices.update(index for index in indices if isinstance(index, int))
        if self.loop_location is None and len(self._read_indices) >= MIN_UNROLLED_STEPS:
            self.loop_location = format_user_location(traceback.extract_stack())

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if frozen := self._find_origins(_get_scalar_arguments(name, args, kwargs)):
            cause = next(text for origin, text in _CAUSES.items() if origin in frozen)
            raise InputError(
                f"The {self.component}{format_user_location(traceback.extract_stack())} converts "
                f"{cause}"
            )
        if name == "__getitem__" and args[0] in self.origins:
            self._record_indices(args[1])
        result = func(*args, **kwargs)
        if name.endswith("_like") or name.startswith("new_"):  # these take only a shape or a dtype
            args = args[1:]
        elif name in ("to", "type_as", "view_as", "expand_as"):
            args = args[:1]
        if origins := self._find_origins((args, list(kwargs.values()))):
            for tensor in _iterate_tensors(args[0] if name == "__setitem__" else result):
                self.origins[tensor] = origins
        return result
