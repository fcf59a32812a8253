"""Convert frozen dataclasses to and from JSON values. Field names are the JSON keys."""

from __future__ import annotations

import dataclasses
from enum import Enum
from fractions import Fraction
from typing import Any, TypeVar

import msgspec

from edgejscc.rate import parse_cbr

RecordT = TypeVar("RecordT")
# Leaves headroom, so that arithmetic on a stored value does not overflow to infinity.
_MAX_FLOAT_MAGNITUDE = 1e300


def to_json(value: Any) -> Any:
    """Return `value` as dicts, lists and scalars. Fractions and enum members become strings."""
    # `msgspec.to_builtins` keeps tuples, so its result would differ from a parsed file's.
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {to_json(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, Enum):
        return value.value
    return str(value) if isinstance(value, Fraction) else value


def from_json(record_type: type[RecordT], value: Any) -> RecordT:
    """Validate a parsed JSON value and convert it to `record_type`. Unknown keys are ignored.

    Raises:
        ValueError: If a field is missing, has the wrong type or is not finite. The message
            starts with the field's path.
    """
    name = record_type.__name__.lower()
    record = _convert(record_type, value, name)
    _validate_finite(record, name)
    return record


def is_newer(content: Any, key: str, supported_version: int) -> bool:
    """Return whether `content[key]` exceeds `supported_version`.

    Call it before `from_json`, because a record of a later version may have other fields.
    """
    return _convert(int, content[key], key) > supported_version


def _convert(record_type: type[RecordT], value: Any, name: str) -> RecordT:
    try:
        try:
            return msgspec.convert(value, record_type, dec_hook=_decode_fraction)
        except msgspec.ValidationError:
            # MATLAB writes 3 as 3.0. The first attempt keeps the floats of untyped fields.
            return msgspec.convert(_cast_integers(value), record_type, dec_hook=_decode_fraction)
    except msgspec.ValidationError as error:
        # In this package's messages, backticks denote parameters.
        cause, _, path = str(error).replace("`", "").partition(" - at $")
        raise ValueError(f"{name}{path}: {cause}") from error


def _decode_fraction(field_type: type, value: Any) -> Fraction:
    if field_type is not Fraction:
        raise NotImplementedError(f"{field_type} has no JSON representation")
    if not isinstance(value, str):
        raise TypeError(f"Expected a fraction as a string, got {type(value).__name__}")
    return parse_cbr(value)


def _cast_integers(value: Any) -> Any:
    """Return a copy of a JSON value in which each integral float is an int."""
    if isinstance(value, dict):
        return {key: _cast_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_cast_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _validate_finite(value: Any, path: str) -> None:
    if isinstance(value, float):
        if not abs(value) < _MAX_FLOAT_MAGNITUDE:
            raise ValueError(f"{path}: Expected a finite number, got {value}")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            _validate_finite(item, f"{path}[{index}]")
    elif isinstance(value, dict):
        for key, item in value.items():
            _validate_finite(item, f"{path}.{key}")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            _validate_finite(getattr(value, field.name), f"{path}.{field.name}")
