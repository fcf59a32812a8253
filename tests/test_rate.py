import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from edgejscc.errors import InputError
from edgejscc.models.base import count_symbols
from edgejscc.rate import ceil_divide, compute_symbol_budget, parse_cbr, validate_cbr, validate_snr
from edgejscc.runtime.component import make_cbr_input


@given(st.integers(-(10**30), 10**30), st.integers(1, 10**20))
def test_ceil_divide_is_exact(dividend, divisor):
    assert ceil_divide(dividend, divisor) == math.ceil(Fraction(dividend, divisor))


@given(st.integers(1, 999), st.integers(1, 999))
def test_parse_cbr_is_exact_for_text_and_float(numerator, denominator):
    assert (
        parse_cbr(f" {numerator} / {denominator} ")
        == parse_cbr(numerator / denominator)
        == Fraction(numerator, denominator)
    )


@given(st.text("0123456789/.e+- nif", max_size=14) | st.text(max_size=6))
def test_fuzzed_cbr_gives_positive_ratio_or_input_error(text):
    try:
        assert parse_cbr(text) > 0
    except InputError as error:
        assert "CBR" in str(error)


@pytest.mark.parametrize("text", ["1/0", "0", "-1/6", "nan", "1e999999999", "1:6", "1/3", "1/21"])
def test_validate_cbr_rejects_invalid_and_untrained_rates(text):
    with pytest.raises(InputError):
        validate_cbr(text, ("1/20", "1/4"))


@pytest.mark.parametrize("value", [float("nan"), float("inf"), "loud", None])
def test_validate_snr_rejects_non_finite_and_non_numeric_values(value):
    with pytest.raises(InputError, match="SNR"):
        validate_snr(value)


@given(st.integers(1, 256), st.integers(1, 256), st.fractions("1/20", "1/4", max_denominator=500))
def test_model_symbol_count_equals_budget(rows, columns, cbr):
    shape = (8 * rows, 8 * columns, 3)
    budget = compute_symbol_budget(cbr, shape)
    cbr_input = torch.from_numpy(make_cbr_input(budget, int(np.prod(shape))))
    code = torch.empty(1, 1, rows, columns)
    assert int(count_symbols(code, cbr_input, 192)) == budget
