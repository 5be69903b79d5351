"""Detection of the decimal mark of a file's columns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from slimbayes.data.labels import format_label
from slimbayes.data.number_parsing import DecimalMark, TextArray, mask_missing, match_numerals
from slimbayes.numerics.arrays import Mask

_CELLS_PER_BLOCK = 20_000


class _Evidence(NamedTuple):
    """A cell that is valid under one mark only, for each such mark, and a cell valid under both."""

    examples: dict[DecimalMark, str]
    ambiguous_cell: str | None


def iter_column_blocks(columns: dict[int, TextArray]) -> Iterator[tuple[list[int], TextArray]]:
    """Yield the keys of several equally long columns, and their cells after `mask_missing`.

    Arrow compiles a regular expression at each call, which takes longer than a short column does.
    """
    indices = list(columns)
    step = 1 + _CELLS_PER_BLOCK // max(map(len, columns.values()), default=1)
    for start in range(0, len(indices), step):
        block = indices[start : start + step]
        chunks = [each for i in block for each in getattr(columns[i], "chunks", [columns[i]])]
        yield block, mask_missing(pa.concat_arrays(chunks))


def detect_marks(
    formatted: dict[int, TextArray],
    dotted: dict[int, TextArray],
    names: list[str],
    delimiter: str | None,
) -> dict[int, DecimalMark]:
    """The decimal mark of each column that has evidence of one, or takes the file's.

    `formatted` columns hold numbers that are not in plain notation. `dotted` columns are valid
    in plain notation, where 1.050 may still mean 1050.
    """
    evidence = dict(_iter_evidence(formatted))
    has_comma = any("," in each.examples for each in evidence.values())
    for index, column_evidence in _iter_evidence(dotted):
        evidence[index] = column_evidence
        if column_evidence.examples and not has_comma:
            break
    examples: dict[DecimalMark, tuple[str, str]] = {}
    for index, (column_examples, _) in evidence.items():
        quoted = {mark: format_label(cell) for mark, cell in column_examples.items()}
        if len(quoted) == 2:
            raise ValueError(
                f"Column {format_label(names[index])} has both {quoted['.']} and {quoted[',']}. "
                "Use one decimal mark throughout."
            )
        examples = {m: (format_label(names[index]), cell) for m, cell in quoted.items()} | examples
    # A workbook's numeric cells have no mark, so they do not contradict its text cells.
    if len(examples) == 2 and delimiter is not None:
        raise ValueError(
            "Column {} has a decimal point ({}), but column {} has a decimal comma ({}). Use one "
            "decimal mark throughout, or leave out the column that does not hold numbers "
            "(--ignore).".format(*examples["."], *examples[","])
        )
    marks: dict[int, DecimalMark] = {}
    for index, (column_examples, cell) in evidence.items():
        is_undetermined = cell is not None and not column_examples and len(examples) != 1
        if is_undetermined and (index in formatted or _has_thousands(dotted[index], delimiter)):
            raise ValueError(
                f"In column {format_label(names[index])}, {format_label(cell)} may have decimals "
                "or thousands. Give the decimal mark: --decimal . or --decimal , (decimal=)."
            )
        marks[index] = next(iter(column_examples or (examples if len(examples) == 1 else ())), ".")
    return marks


def _has_thousands(column: TextArray, delimiter: str | None) -> bool:
    """Whether points, each followed by three digits, are plausible as thousands separators.

    Semicolons come from locales with a decimal comma, and commas from those without. Otherwise
    the sign is 987 beside 1.050, which no fixed number of decimals produces.
    """
    if delimiter in (";", ","):
        return delimiter == ";"
    return not pc.all(pc.match_substring(mask_missing(column), ".")).as_py()


def _iter_evidence(columns: dict[int, TextArray]) -> Iterator[tuple[int, _Evidence]]:
    for indices, cells in iter_column_blocks(columns):
        matches = match_numerals(cells, "."), match_numerals(cells, ",")
        point, comma, has_mark = (
            pc.fill_null(each, False).to_numpy(zero_copy_only=False).reshape(len(indices), -1)
            for each in (*matches, pc.match_substring_regex(cells, "[.,]"))
        )
        masks = point & ~comma, comma & ~point, point & comma & has_mark
        found = (_find_first_cells(cells, mask) for mask in masks)
        for index, with_point, with_comma, ambiguous in zip(indices, *found, strict=True):
            examples: dict[DecimalMark, str] = {".": with_point, ",": with_comma}
            yield index, _Evidence({m: cell for m, cell in examples.items() if cell}, ambiguous)


def _find_first_cells(cells: TextArray, mask: Mask) -> list[str | None]:
    """The first cell of each column that the (columns, rows) `mask` selects, or None."""
    positions = mask.argmax(axis=1) + range(0, mask.size, mask.shape[1])
    return list(cells.take(pa.array(positions, mask=~mask.any(axis=1))).to_pylist())
