"""Detection of numeric missing-value codes such as -99 and 9999."""

from __future__ import annotations

import numpy as np
import pandas as pd

from slimbayes.data.labels import format_labels
from slimbayes.exceptions import Finding
from slimbayes.numerics.arrays import Floats, Ints

_MAGNITUDES = [
    float(text)
    for length in range(2, 10)
    for text in (*(digit * length for digit in "789"), *("9" * (length - 1) + d for d in "78"))
] + [99.9, 99.99, 999.9, 999.99, 9999.9, 9999.99]
_CODES = np.array([-7, -8, -9, *_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)])
_MIN_REPEATS = 3
_MAX_RATING_RANGE = 10
_MAX_RATING_COLUMNS = 200


def find_missing_codes(values: Floats, view_index: Ints) -> Floats:
    """The (column index, code) pairs of conventional codes that are far from a column's values.

    A code must occur `_MIN_REPEATS` times in some column. Once is enough in a rating scale, except
    in a view so wide that an isolated count of 99 is expected by chance.
    """
    extremes = np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0)
    candidates, confirmed, view_widths = [], set(), np.bincount(view_index)
    for index in np.flatnonzero(np.isin(extremes, _CODES).any(axis=0)):
        distinct, counts = np.unique(values[:, index], return_counts=True)
        is_code = np.isin(distinct, _CODES)
        others = distinct[~is_code & ~np.isnan(distinct)]
        if len(others) < 2:
            continue
        low, high = others[0], others[-1]
        is_rating = high - low <= _MAX_RATING_RANGE and (others == np.floor(others)).all()
        is_rating &= view_widths[view_index[index]] <= _MAX_RATING_COLUMNS
        for code, count in zip(distinct[is_code], counts[is_code], strict=True):
            if max(low - code, code - high) > high - low or code < 0 <= low:
                candidates.append((index, code))
                if count >= _MIN_REPEATS or is_rating:
                    confirmed.add(code)
    return np.array([pair for pair in candidates if pair[1] in confirmed], float).reshape(-1, 2)


def mask_missing_codes(values: Floats, codes: Floats) -> None:
    """Set the cells that equal a code of their column to NaN, in place."""
    for index, code in codes:
        column = values[:, int(index)]
        column[column == code] = np.nan


def report_missing_codes(codes: Floats, names: pd.Index) -> list[Finding]:
    if not len(codes):
        return []
    listed = "; ".join(
        f"{code:.10g} in {format_labels(names[codes[codes[:, 1] == code, 0].astype(int)])}"
        for code in np.unique(codes[:, 1])
    )
    message = (
        f"Missing-value codes were read as missing: {listed}. Each is far from all other values "
        "of its column. If one is a measurement, rescale that column."
    )
    return [Finding("missing_code", message)]
