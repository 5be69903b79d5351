"""Conversion of columns to one float matrix, and the log transform."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from slimbayes.data.chunks import iter_chunks
from slimbayes.data.labels import format_columns, format_label, format_row
from slimbayes.data.levels import are_numeric, encode_levels
from slimbayes.data.number_parsing import parse_numbers
from slimbayes.exceptions import Finding
from slimbayes.numerics.arrays import Floats, Ints, Mask

_MIN_ZERO_GAP = np.log(100)
_ZERO_ADVICE = (
    "If 0 means not detected, as in intensities, make those cells missing (empty, or NaN) and "
    "use log=True (--log)."
)


def convert_to_matrix(frame: pd.DataFrame, indices: Ints, levels: Sequence[pd.Index]) -> Floats:
    """A new C-ordered matrix of the columns at `indices`, with NaN for missing cells.

    A column with non-numeric `levels` becomes the codes of its levels.
    """
    dtypes = frame.dtypes.to_numpy()[indices]
    if any(dtype.kind == "c" for dtype in dtypes):
        raise ValueError("Complex data not supported: give real and imaginary parts as columns.")
    is_coded = np.array([len(labels) and not are_numeric(labels) for labels in levels], bool)
    is_plain = np.array([isinstance(t, np.dtype) and t.kind in "biuf" for t in dtypes], bool)
    is_plain &= ~is_coded
    values = np.empty((len(frame), len(indices)))
    if is_plain.any():
        targets = slice(None) if is_plain.all() else is_plain
        for rows in iter_chunks(len(frame), frame.shape[1]):
            values[rows, targets] = frame.iloc[rows].take(indices[is_plain], axis=1).to_numpy(float)
    for index in np.flatnonzero(~is_plain).tolist():
        column = frame.iloc[:, indices[index]]
        values[:, index] = (
            encode_levels(column, levels[index]) if is_coded[index] else _convert_column(column)
        )
    _check_finite(values, frame.columns[indices], frame.index)
    return values


def _convert_column(column: pd.Series) -> Floats:
    name = format_label(column.name)
    if column.dtype.kind in "mM":
        raise ValueError(
            f"Column {name} holds dates or durations. Leave it out (--ignore), or give it as the "
            "times of the rows (times=, --time)."
        )
    numbers, invalid_rows = parse_numbers(column)
    if len(invalid_rows) > np.isfinite(numbers).sum():
        raise ValueError(_format_text_error(column, invalid_rows[0]))
    if len(invalid_rows):
        count = f" ({len(invalid_rows):,} of its cells are not)" if len(invalid_rows) > 1 else ""
        raise ValueError(
            f"Column {name} has {_format_cell(column, invalid_rows[0])}, which is not a "
            f"number{count}. Correct the cell, or empty it if the value is unknown."
        )
    return numbers


def _format_cell(column: pd.Series, row: int) -> str:
    return f"{format_label(column.iloc[row])} in {format_row(column.index, row)}"


def _format_text_error(column: pd.Series, row: int) -> str:
    return (
        f"Column {format_label(column.name)} holds text, such as {_format_cell(column, row)}. If "
        "it names conditions or batches, give it as the groups (groups=, --group). Otherwise "
        "write it as plain numbers, or leave it out (--ignore)."
    )


def _check_finite(values: Floats, names: pd.Index, index: pd.Index) -> None:
    for rows in iter_chunks(*values.shape):
        is_infinite = np.isinf(values[rows])
        if is_infinite.any():
            row, column = np.argwhere(is_infinite)[0]
            raise ValueError(
                f"Column {format_label(names[column])} has an infinite value (inf) in "
                f"{format_row(index, rows.start + row)}. Correct the cell, or empty it if the "
                "value is unknown."
            )


def parse_log_offset(log: Any) -> float | None:
    """The c of log(x + c) that the `log` option specifies, or None for no transform."""
    if log is None or isinstance(log, bool | np.bool_):
        return 0.0 if log else None
    if not isinstance(log, int | float | np.integer | np.floating) or not np.isfinite(log):
        raise ValueError(f"log must be True, False or the number c of log(x + c), not {log!r}.")
    return float(log)


def apply_log(
    values: Floats, offset: float, is_logged: Mask, names: pd.Index, index: pd.Index
) -> None:
    """Replace the `is_logged` columns of `values` by log(values + offset), in place."""
    minimum = np.fmin.reduce(values, axis=0)
    invalid = np.flatnonzero(is_logged & (minimum + offset <= 0))
    if len(invalid):
        first, lowest = invalid[0], minimum[invalid].min()
        row = format_row(index, int(np.nanargmin(values[:, first])))
        advice = (
            f"{_ZERO_ADVICE} If it is a measured zero, as in counts, take"
            if lowest == 0
            else "Take"
        )
        raise ValueError(
            f"{format_columns(names[invalid])} cannot be logged, for values of {0 - offset:g} or "
            f"less ({format_label(names[first])} is {minimum[first]:g} in {row}). {advice} "
            f"log(x + c) with c above {0 - lowest:g} (log=c, --log-offset), or fit without "
            "logarithms."
        )
    where = True if is_logged.all() else is_logged
    np.add(values, offset, out=values, where=where)
    np.log(values, out=values, where=where)


def report_separated_zeros(
    values: Floats, offset: float, is_logged: Mask, names: pd.Index
) -> list[Finding]:
    """Report zeros that log(x + offset) puts farther from the other values than their range."""
    has_zeros = is_logged & (np.fmin.reduce(values, axis=0) == 0)
    if offset <= 0 or not has_zeros.any():
        return []
    low = np.full(values.shape[1], np.inf)
    for rows in iter_chunks(*values.shape):
        low = np.fmin(low, np.min(values[rows], axis=0, where=values[rows] > 0, initial=np.inf))
    has_zeros &= np.isfinite(low)
    high = np.fmax.reduce(values, axis=0)
    gap, span = (np.log1p(bound[has_zeros] / offset) for bound in (low, high))
    separated = names[has_zeros][gap > np.maximum(span - gap, _MIN_ZERO_GAP)]
    # In a count table, a few columns are separated by chance.
    if 2 * len(separated) <= has_zeros.sum():
        return []
    message = (
        f"{format_columns(separated)}: the zeros are far below all other values on the log scale, "
        f"so they dominate the fit. {_ZERO_ADVICE}"
    )
    return [Finding("separated_zeros", message)]
