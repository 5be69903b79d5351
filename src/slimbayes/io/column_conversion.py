"""Conversion of a file's text columns to numbers, booleans or labels."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from slimbayes.data.number_parsing import (
    DecimalMark,
    TextArray,
    is_numeral,
    mask_missing,
    normalize_numerals,
    parse_numerals,
)
from slimbayes.io.decimal_marks import detect_marks, iter_column_blocks

_SAMPLE_CELLS = 200


def convert_columns(
    columns: list[TextArray], names: list[str], decimal: DecimalMark | None, delimiter: str | None
) -> list[Any]:
    """Each column as numbers or booleans if all of its cells parse, and as labels otherwise.

    `delimiter` is that of a text file, or None for a workbook.
    """
    plain = [_cast_plain_numbers(column) for column in columns]
    formatted = {
        index: column
        for index, column in enumerate(columns)
        if plain[index] is None and _is_mostly_numeric(column)
    }
    dotted = {
        index: column
        for index, column in enumerate(columns)
        if plain[index] is not None and pc.any(pc.match_substring(column, ".")).as_py()
    }
    marks = dict.fromkeys(formatted | dotted, decimal or ".")
    if decimal is None:
        marks |= detect_marks(formatted, dotted, names, delimiter)
    with_comma = {index: columns[index] for index, mark in marks.items() if mark == ","}
    with_point = {index: column for index, column in formatted.items() if index not in with_comma}
    arrays = dict(enumerate(plain))
    arrays.update(_convert_numerals(with_point, "."))
    arrays.update(_convert_numerals(with_comma, ","))
    return [
        _convert_text(columns[index]) if array is None else array for index, array in arrays.items()
    ]


def convert_labels(column: TextArray) -> Any:
    """An object array of normalised labels, with None for an empty cell."""
    codes, distinct = pd.factorize(column.to_numpy(zero_copy_only=False), use_na_sentinel=False)
    labels = [normalize_label(cell) if isinstance(cell, str) else "" for cell in distinct]
    return np.array([label or None for label in labels], dtype=object)[codes]


def normalize_label(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def _convert_text(column: TextArray) -> Any:
    lower_case = pc.utf8_lower(mask_missing(column))
    if not pc.all(pc.is_in(lower_case, pa.array(["true", "false", None]))).as_py():
        return convert_labels(column)
    flags = pc.equal(lower_case, "true").to_numpy(zero_copy_only=False)
    return pd.array(flags, dtype="boolean") if lower_case.null_count else flags


def _convert_numerals(
    columns: dict[int, TextArray], mark: DecimalMark
) -> Iterator[tuple[int, Any]]:
    """Yield numbers; or, if a cell is invalid, text in which a later error message can quote it."""
    for indices, cells in iter_column_blocks(columns):
        numbers, is_invalid = parse_numerals(cells, mark)
        plain, height = normalize_numerals(cells, mark), len(cells) // len(indices)
        for offset, index in enumerate(indices):
            rows = slice(offset * height, (offset + 1) * height)
            if is_invalid[rows].any():
                # Under a decimal comma, an invalid "1.5" would pass for plain notation.
                is_misleading = (is_invalid[rows] & ~parse_numerals(cells[rows])[1]).any()
                yield index, convert_labels(cells[rows] if is_misleading else plain[rows])
            else:
                yield index, _cast_integers(plain[rows], numbers[rows])


def _cast_plain_numbers(column: TextArray) -> Any:
    """The fast path: None unless Arrow casts every cell that is not missing."""
    numbers = _try_cast(column, pa.float64())
    if numbers is None:
        column = mask_missing(column)
        numbers = _try_cast(column, pa.float64())
    return None if numbers is None else _cast_integers(column, numbers)


def _cast_integers(column: TextArray, numbers: Any) -> Any:
    integers = _try_cast(column, pa.int64()) if (numbers == np.floor(numbers)).all() else None
    return numbers if integers is None else integers


def _try_cast(column: TextArray, dtype: pa.DataType) -> Any:
    try:
        pc.cast(column[:50], dtype)  # a failing cast is slow, so try a prefix first
        return pc.cast(column, dtype).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def _is_mostly_numeric(column: TextArray) -> bool:
    cells = mask_missing(column).drop_null()[:_SAMPLE_CELLS].to_pylist()
    return 2 * sum(map(is_numeral, cells)) > len(cells)
