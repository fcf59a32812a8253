"""The enums, warnings, progress logging and the translation of parameter names."""

import json
import logging

import pytest

from edgejscc import EdgeJsccWarning, InputError
from edgejscc.cli.console import show_progress
from edgejscc.cli.messages import translate_parameters
from edgejscc.enums import Backend, Precision
from edgejscc.errors import emit_warnings


def test_enum_member_behaves_as_its_value():
    member = Precision.INT8
    assert f"{member} {member:>5} {member!s} {member!r}" == "int8  int8 int8 'int8'"
    assert json.dumps({member: member}) == '{"int8": "int8"}'
    assert {"int8": 1}[member] == 1


def test_parse_auto_returns_none_or_member():
    assert Backend.parse_auto("auto", "backend") is None
    assert Backend.parse_auto("litert", "backend") is Backend.LITERT


def test_parse_rejects_unknown_value_and_lists_choices():
    with pytest.raises(InputError, match=r"`precision` .*: fp32, fp16, bf16, int8"):
        Precision.parse("auto", "precision")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Raise `max_drop`.", "Raise --max-drop."),
        ("Use `format=onnx`.", "Use --format onnx."),
        ("Pass `replace=True` or another `output`.", "Pass --force or another -o."),
        ("Omit `link=False`.", "Omit --no-link."),
        ("Cannot read `holiday`.png.", "Cannot read `holiday`.png."),
    ],
)
def test_translate_parameters(message, expected):
    assert translate_parameters(message) == expected


def test_emit_warnings_issues_each_note():
    with pytest.warns(EdgeJsccWarning) as caught:
        emit_warnings(["First.", "Second."], stacklevel=1)
    assert [str(warning.message) for warning in caught] == ["First.", "Second."]
    assert {warning.filename for warning in caught} == {__file__}


def test_show_progress_displays_records_only_within_block():
    logger, messages = logging.getLogger("edgejscc.workflows"), []
    with show_progress(messages.append):
        logger.info("Tile %d of %d", 1, 4)
    logger.info("Tile %d of %d", 2, 4)
    assert messages == ["Tile 1 of 4"]
