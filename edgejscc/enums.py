"""Enumerations of the choices that appear in options, manifests and reports."""

from __future__ import annotations

from enum import Enum
from typing import TypeVar

from edgejscc.errors import InputError

AUTO = "auto"
ChoiceT = TypeVar("ChoiceT", bound="Choice")


class Choice(str, Enum):
    """A string enum whose members compare, hash, format and serialize as their values.

    `enum.StrEnum` provides the formatting, but requires Python 3.11.
    """

    __str__ = str.__str__
    __repr__ = str.__repr__

    @classmethod
    def parse(cls: type[ChoiceT], value: str, parameter: str) -> ChoiceT:
        """Return the member with this value.

        Args:
            value: A member or its string value.
            parameter: The caller's parameter name, for the error message.

        Raises:
            InputError: If no member has this value.
        """
        return cls._find_member(value, parameter, list(cls))

    @classmethod
    def parse_auto(cls: type[ChoiceT], value: str | None, parameter: str) -> ChoiceT | None:
        """Return None if `value` is "auto" or None, and otherwise the result of `parse`."""
        if value is None or value == AUTO:
            return None
        return cls._find_member(value, parameter, [AUTO, *cls])

    @classmethod
    def _find_member(cls: type[ChoiceT], value: str, parameter: str, choices: list[str]) -> ChoiceT:
        try:
            return cls(value)
        except ValueError:
            raise InputError(
                f"Invalid `{parameter}` '{value}'. Use one of: {', '.join(choices)}."
            ) from None


class Backend(Choice):
    """An inference library."""

    ONNXRUNTIME = "onnxruntime"
    OPENVINO = "openvino"
    LITERT = "litert"
    TENSORRT = "tensorrt"


class Precision(Choice):
    """A compute precision. BF16 is not exported: it executes the FP32 graph."""

    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"


class Device(Choice):
    """The processor that executes a graph."""

    CPU = "cpu"
    CUDA = "cuda"


class GraphFormat(Choice):
    """The file format of a variant's graphs."""

    ONNX = "onnx"
    TFLITE = "tflite"
    TENSORRT = "tensorrt"


class TaskType(Choice):
    """What a model decodes to. The values are those of the manifest's `output` key."""

    RECONSTRUCTION = "image"
    CLASSIFICATION = "classes"
    DETECTION = "boxes"


class Component(Choice):
    """One of a codec's two networks."""

    ENCODER = "encoder"
    DECODER = "decoder"
