"""Detection of the header among a file's records, and removal of titles, units and totals."""

from __future__ import annotations

import itertools
import re
import statistics
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from slimbayes.data.labels import format_label
from slimbayes.data.number_parsing import MISSING_MARKERS, is_numeral, parse_numerals
from slimbayes.io.records import Record, Warn

_SAMPLE_RECORDS = 200
_SAMPLE_CELLS = 200_000
_MAX_EXTRA_HEADER_ROWS = 4
_MAX_FOOTER_ROWS = 10
_MIN_SEQUENCE_LENGTH = 6  # six exchangeable values are ascending with probability 1/720
_SUMMARY_LABEL = re.compile(
    r"((grand |sub)?totals?|sum(me|ma)?|gesamt|mean|average|avg|median|sd|sem|st\.? ?dev)[.:]?",
    re.IGNORECASE,
)


def split_header(
    records: Iterator[Record],
    warn: Warn,
    header: bool | None,
    header_marker: str | None,
    is_transposed: bool,
) -> tuple[list[str], Iterator[list[str]]]:
    """The column names, and the data rows with one cell for each name.

    `header_marker` is a column name that identifies the header of a table of text. If
    `is_transposed`, a row of text below the header is a variable and is kept.
    """
    records = (record for record in records if _has_content(record.cells))
    sample = _read_sample(records)
    marked = (
        index
        for index, (_, cells) in enumerate(sample if header_marker else ())
        if any(cell.strip().casefold() == header_marker for cell in cells)
    )
    start = next(marked, None)
    if start is None:
        start = _find_header(sample)
        start = start if is_transposed or header_marker else _skip_titles(sample, start)
    if start:
        warn(f"The table starts on line {sample[start].line}; the lines above it were skipped.")
    first, rest = sample[start], sample[start + 1 :]
    if header or (header is None and _is_header(first, rest)):
        names = _extract_names(first.cells, rest)
        rest = rest if is_transposed else _skip_extra_headers(rest, warn)
    else:
        names, rest = [f"V{index + 1}" for index in range(len(first.cells))], sample[start:]
        if header is None:
            warn(f"Line {first.line} holds data, not names, so the columns are V1, V2, ...")
    body: Iterator[Record] = itertools.chain(rest, records)
    body = body if header_marker else _skip_footer(body, warn)
    return names, (_check_width(record, len(names)) for record in body)


def _count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _has_numeral(cells: list[str]) -> bool:
    return any(map(is_numeral, cells))


def _has_content(cells: list[str]) -> bool:
    if not any(map(str.strip, cells)):
        return False
    return not cells[0].startswith(("```", "sep=")) or _count_filled(cells) > 1


def _get_modal_width(records: list[Record]) -> int:
    return statistics.mode(len(record.cells) for record in records)


def _read_sample(records: Iterator[Record]) -> list[Record]:
    sample, cell_count = [], 0
    for record in itertools.islice(records, _SAMPLE_RECORDS):
        sample.append(record)
        cell_count += len(record.cells)
        if cell_count > _SAMPLE_CELLS and len(sample) > 4:
            break
    if not sample:
        raise ValueError("The file is empty.")
    return sample


def _find_header(sample: list[Record]) -> int:
    """The index of the first record with as many filled cells as any; titles have fewer."""
    width = _get_modal_width(sample[len(sample) // 2 :])
    # The first cell is not counted, since a column of row labels often has no name.
    filled_counts = {
        index: _count_filled(cells[1 - width :] if len(cells) == width - 1 else cells[1:width])
        for index, (_, cells) in enumerate(sample)
        if abs(len(cells) - width) <= 1 and not cells[0].startswith(("#", "!"))
    }
    start = max(filled_counts, key=filled_counts.__getitem__, default=0)
    if not _has_numeral(sample[start].cells):
        return start
    # That record is data: the header has empty cells, is marked as a comment, or is absent.
    for index in reversed(range(start)):
        cells = sample[index].cells
        is_row = 2 * _count_filled(cells) > width and abs(len(cells) - width) <= 1
        if not _has_numeral(cells):
            return index if is_row else start
        start = index if is_row and index in filled_counts else start
    return start


def _skip_titles(sample: list[Record], start: int) -> int:
    """Above a narrow table, a title or a pair such as "Year,2024" is as full as the header."""
    last = sample[-1].cells
    for index, (_, cells) in enumerate(sample[start:-1] if _has_numeral(last) else (), start):
        is_pair = _count_filled(cells) == 2 and list(map(is_numeral, cells[:2])) == [False, True]
        if len(cells) >= len(last) and not is_pair:
            is_data = _has_numeral(cells) or any(c.strip() in MISSING_MARKERS for c in cells[1:])
            return start if is_data else index
    return start


def _is_header(first: Record, rest: list[Record]) -> bool:
    """Column names can be numbers too: positions, doses, wavelengths or gene identifiers."""
    cells, below = [cell.strip() for cell in first.cells], rest[0].cells if rest else []
    numerals = list(filter(is_numeral, cells))
    if not numerals or len(cells) != len(below) or not cells[0]:
        return True
    pairs = zip(cells, below, strict=True)
    if any(is_numeral(b) and not is_numeral(a) and a not in MISSING_MARKERS for a, b in pairs):
        return True
    are_integers = all(map(str.isdigit, numerals))
    fraction_count = sum(is_numeral(cell) and not cell.strip().isdigit() for cell in below)
    values, _ = parse_numerals(pa.array(numerals), "," if "," in "".join(numerals) else ".")
    steps = np.diff(values)
    is_ascending = bool((steps >= 0).all())
    if (
        (are_integers and 2 * fraction_count > len(numerals))
        or (values[0] in (0, 1) and (steps == 1).all())
        or (is_ascending and len(set(values)) >= _MIN_SEQUENCE_LENGTH)
    ):
        return True
    if is_ascending or are_integers:
        raise ValueError(
            f"Line {first.line} holds numbers, which may be column names or the first row of "
            "data. Specify --header or --no-header (header=True or False)."
        )
    return False


def _extract_names(cells: list[str], rest: list[Record]) -> list[str]:
    names = [cell.strip() for cell in cells]
    width = _get_modal_width(rest) if rest else len(names)
    if names[0] == "#" and len(names) == width + 1:
        del names[0]
    names[0] = names[0].removeprefix("# ")
    if len(names) == width - 1:
        # Either rows end in a delimiter, or R's write.table gave the row labels no name.
        has_trailing_delimiter = not any(record.cells[-1].strip() for record in rest)
        names.insert(len(names) if has_trailing_delimiter else 0, "")
    while len(names) > width and not names[-1]:
        names.pop()
    return names


def _skip_extra_headers(rest: list[Record], warn: Warn) -> list[Record]:
    """Skip rows of units or descriptions: text above the columns that hold numbers."""
    head = [record.cells for record in rest[: _MAX_EXTRA_HEADER_ROWS + 1]]
    # Qualtrics ends its header with a row of JSON, and its answers may all be text.
    skip_count = next((i + 1 for i, row in enumerate(head) if '{"ImportId"' in row[0]), 0)
    data_index = next((i for i, row in enumerate(head) if _has_numeral(row)), 0)
    while skip_count < data_index and _is_description(head[skip_count], head[data_index]):
        skip_count += 1
    for line, cells in rest[:skip_count]:
        example = format_label(next(cell for cell in reversed(cells) if cell.strip()))
        warn(f"Line {line} holds units or descriptions ({example}), not data, and was skipped.")
    return rest[skip_count:]


def _is_description(cells: list[str], data: list[str]) -> bool:
    pairs = list(zip(map(str.strip, cells), map(is_numeral, data), strict=False))
    units = [
        cell for cell, is_number in pairs if is_number and cell not in ("", "NA", "NaN", "nan")
    ]
    return len(units) >= (2 if any(cell and not is_number for cell, is_number in pairs) else 1)


def _skip_footer(records: Iterator[Record], warn: Warn) -> Iterator[Record]:
    """Buffer records that could be totals or notes, until data follow or the file ends."""
    buffer: list[Record] = []
    has_numbers = summaries_are_data = False
    for record in records:
        buffer.append(record)
        is_footer = has_numbers and _is_footer(record.cells, summaries_are_data)
        if not is_footer or len(buffer) > _MAX_FOOTER_ROWS:
            summaries_are_data = summaries_are_data or len(buffer) > 1
            has_numbers = has_numbers or _has_numeral(record.cells)
            yield from buffer
            buffer.clear()
    for line, cells in buffer:
        label = format_label(next(cell for cell in cells if cell.strip()))
        warn(f"Line {line} ({label}) is a total or a note, not data, and was skipped.")


def _is_footer(cells: list[str], summaries_are_data: bool) -> bool:
    label = (cells[0] or next(cell for cell in cells if cell)).strip()
    if label[:1].isdigit():
        return False
    if _SUMMARY_LABEL.fullmatch(label):
        return not summaries_are_data
    return not any(cells[1:]) and (" " in label or label.startswith(("#", "!")))


def _check_width(record: Record, width: int) -> list[str]:
    """The first `width` cells; any further cells must be empty."""
    line, cells = record
    if len(cells) == width or (len(cells) > width and not _count_filled(cells[width:])):
        return cells[:width]
    cause = "an extra delimiter" if len(cells) > width else "a line that was cut short"
    raise ValueError(
        f"Line {line} has {len(cells):,} cell(s), starting with {format_label(cells[0])}, but the "
        f"table has {width:,} columns. Check for {cause}."
    )
