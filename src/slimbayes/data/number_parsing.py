"""The number parser: text to floats, in plain notation or under a given decimal mark."""

from __future__ import annotations

import re
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from slimbayes.numerics.arrays import Floats, Ints, Mask

DecimalMark = Literal[".", ","]
TextArray = Any  # an Arrow array of strings

# Missing-value markers of R, Excel, Stata, SAS, databases and manual entry.
_MISSING_WORDS = ("NA", "N/A", "n.a.", "NaN", "-NaN", "<NA>", "NULL", "None", "missing", "#N/A")
MISSING_MARKERS = frozenset(
    {"", ".", "?", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "\\N", "#NV", "#NULL!"}
    | {case(word) for word in _MISSING_WORDS for case in (str, str.lower, str.upper, str.title)}
)
_MISSING_ARRAY = pa.array(sorted(MISSING_MARKERS))
_BOOLEANS = {"true": "1", "false": "0"}
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_APOSTROPHES = "'\N{RIGHT SINGLE QUOTATION MARK}"
_THOUSANDS = {".": f"[,{_SPACES}{_APOSTROPHES}]", ",": f"[.{_SPACES}{_APOSTROPHES}]"}


def _build_pattern(mark: DecimalMark | None) -> str:
    grouped = f"|[1-9][0-9]{{0,2}}({_THOUSANDS[mark]}[0-9]{{3}})+" if mark else ""
    point = f"[{mark or '.'}]"
    digits = f"(([0-9]+{grouped})({point}[0-9]*)?|{point}[0-9]+)([eE][-+]?[0-9]+)?"
    return f"[-+−]?({digits}|(?i:inf|infinity))"


_MARKS: tuple[DecimalMark | None, ...] = (None, ".", ",")
_PATTERNS = {mark: _build_pattern(mark) for mark in _MARKS}
_EITHER_MARK = f"({_PATTERNS['.']}|{_PATTERNS[',']})"
_NUMERAL = re.compile(_EITHER_MARK)
_QUANTITY = re.compile(rf"[<>~$€£(\s]*[-+−]?[$€£]?{_EITHER_MARK}([-%$€£)\s]*|\s\D{{1,5}})")


def is_numeral(cell: str) -> bool:
    """Whether the cell is a number under either decimal mark."""
    return _NUMERAL.fullmatch(cell.strip()) is not None


def is_quantity(cell: str) -> bool:
    """Whether the cell is a number, perhaps with a unit, currency symbol or inequality sign."""
    return _QUANTITY.fullmatch(cell.strip()) is not None


def mask_missing(text: TextArray) -> TextArray:
    """Trim whitespace, and replace missing-value markers by null."""
    trimmed = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(trimmed, _MISSING_ARRAY), None, trimmed)


def match_numerals(text: TextArray, mark: DecimalMark | None) -> Any:
    """An Arrow mask of the cells that are numbers under `mark`; null where `text` is null."""
    return pc.match_substring_regex(text, f"^{_PATTERNS[mark]}$")


def normalize_numerals(text: TextArray, mark: DecimalMark | None) -> TextArray:
    """Rewrite the numbers under `mark` in plain notation. Other cells are unchanged."""
    plain = pc.replace_substring(pc.utf8_ltrim(text, "+"), "−", "-")
    if mark is not None:
        plain = pc.replace_substring_regex(plain, _THOUSANDS[mark], "")
        plain = pc.replace_substring(plain, mark, ".")
    return pc.if_else(match_numerals(text, mark), plain, text)


def parse_numerals(text: TextArray, mark: DecimalMark | None = None) -> tuple[Floats, Mask]:
    """The cells as floats, and a mask of those that are neither numbers nor missing.

    With `mark=None` only plain notation is valid: a decimal point, and no thousands separator.
    """
    text = mask_missing(text)
    is_number = match_numerals(text, mark)
    numbers = pc.cast(pc.if_else(is_number, normalize_numerals(text, mark), None), pa.float64())
    is_invalid = ~pc.fill_null(is_number, True).to_numpy(zero_copy_only=False)
    return numbers.to_numpy(zero_copy_only=False), is_invalid


def parse_numbers(column: pd.Series) -> tuple[Floats, Ints]:
    """A column of any dtype as floats, and the indices of the cells that are not numbers."""
    if column.dtype.kind in "biuf":
        return column.to_numpy(np.float64, na_value=np.nan), np.empty(0, np.int64)
    codes, distinct = pd.factorize(column.astype(str).where(column.notna(), ""))
    cells = [_BOOLEANS.get(cell.strip().lower(), cell) for cell in distinct]
    numbers, is_invalid = parse_numerals(pa.array(cells, pa.string()))
    return numbers[codes], np.flatnonzero(is_invalid[codes])
