import csv
import io
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgejscc.enums import Precision
from edgejscc.errors import InputError
from edgejscc.files import atomic_path, write_atomically
from edgejscc.records import from_json, to_json
from edgejscc.tables import Column, Table


@dataclass(frozen=True)
class Example:
    name: str
    size: tuple[int, int] | None = None
    gains: dict[str, float] = field(default_factory=dict)
    precision: Precision = Precision.FP32
    cbr: Fraction | None = None
    extra: Any = None


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["name", "size", "gains"]), inner)
    ),
    max_leaves=8,
)


@given(JSON)
def test_arbitrary_json_round_trips_or_raises_value_error(value):
    try:
        record = from_json(Example, value)
    except ValueError as error:
        assert "example" in str(error)
    else:
        assert from_json(Example, to_json(record)) == record


def test_integral_float_converts_to_int():
    assert repr(from_json(Example, {"name": "x", "size": [3.0, 4]}).size) == "(3, 4)"
    with pytest.raises(ValueError, match=r"example\.size\[0\]: Expected int"):
        from_json(Example, {"name": "x", "size": [3.5, 4]})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("gains", {"a": "1.5"}),
        ("gains", {"a": float("nan")}),
        ("gains", {"a": 10**400}),
        ("size", [True, 1]),
        ("precision", "int4"),
        ("cbr", "1/0"),
        ("cbr", 0.5),
    ],
)
def test_error_names_invalid_field(key, value):
    with pytest.raises(ValueError, match=rf"^example\.{key}"):
        from_json(Example, {"name": "x", key: value})


def test_enums_fractions_and_untyped_values_round_trip():
    stored = {"name": "x", "size": None, "gains": {}, "precision": "int8", "cbr": "1/6"}
    stored["extra"] = {"power": 1.0}
    record = from_json(Example, stored)
    assert record.precision is Precision.INT8 and record.cbr == Fraction(1, 6)
    assert repr(to_json(record)) == repr(stored) and type(to_json(record)["precision"]) is str


def test_table_escapes_csv_and_latex():
    columns = [Column("name", "Name"), Column("snr", "SNR", ".1f")]
    table = Table("T", columns, [{"name": r"=a_b\input{x}%", "snr": -5.0}])
    assert list(csv.reader(io.StringIO(table.to_csv())))[1] == [r"'=a_b\input{x}%", "-5.0"]
    assert r"=a\_b\textbackslash{}input\{x\}\% & -5.0" in table.to_latex()


def test_failed_atomic_write_keeps_old_file(tmp_path):
    write_atomically(tmp_path / "a.txt", "old")
    with (
        pytest.raises(InputError, match="No space"),
        atomic_path(tmp_path / "a.txt") as temporary_path,
    ):
        temporary_path.write_text("partial")
        raise OSError(28, "No space left on device")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.txt", "old")]
