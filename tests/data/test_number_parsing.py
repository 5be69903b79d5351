"""The number parser agrees with Python's formatting under each decimal mark."""

import numpy as np
import pandas as pd
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from slimbayes.data.number_parsing import parse_numbers, parse_numerals


@settings(derandomize=True, deadline=None)
@given(st.floats(allow_nan=False, allow_infinity=False))
def test_formatted_floats_round_trip(number):
    point = f"{number:+,}"
    comma = point.translate(str.maketrans(".,", ",."))
    for text, mark in [(repr(number), None), (point, "."), (comma, ",")]:
        assert parse_numerals(pa.array([text]), mark)[0].tolist() == [number]


def test_missing_and_invalid_cells():
    numbers, invalid_rows = parse_numbers(
        pd.Series([" 1.5", "n/a", None, "1,5", "TRUE", "−2", "x"])
    )
    np.testing.assert_array_equal(numbers, [1.5, np.nan, np.nan, np.nan, 1, -2, np.nan])
    assert invalid_rows.tolist() == [3, 6]
