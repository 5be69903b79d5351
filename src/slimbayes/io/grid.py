"""A file's cells as Arrow columns of text, before type conversion."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from slimbayes.data.labels import format_label
from slimbayes.data.limits import check_cell_count
from slimbayes.data.number_parsing import DecimalMark, TextArray
from slimbayes.io.column_conversion import convert_columns, convert_labels, normalize_label
from slimbayes.io.records import Warn

_CELLS_PER_BATCH = 1_000_000  # only one batch is held as Python strings


@dataclass(frozen=True)
class Grid:
    names: list[str]
    columns: list[TextArray]

    @classmethod
    def from_rows(cls, names: list[str], rows: Iterator[list[str]]) -> Grid:
        """Collect the rows, and drop the columns that have neither a name nor a value."""
        width, row_count = len(names), 0
        batches = []
        while batch := list(itertools.islice(rows, max(1, _CELLS_PER_BATCH // width))):
            row_count += len(batch)
            check_cell_count(row_count, width)
            cells = pa.array(list(itertools.chain.from_iterable(batch)), pa.string())
            batches.append(_split_columns(cells, width))
        names = [normalize_label(name) for name in names]
        columns = [pa.chunked_array([b[i] for b in batches], pa.string()) for i in range(width)]
        empty = [
            index for index, name in enumerate(names) if not name and _is_empty(columns[index])
        ]
        return cls(names, columns).drop_indices(empty)

    def drop_indices(self, indices: Collection[int]) -> Grid:
        kept = sorted(set(range(len(self.names))) - set(indices))
        return Grid([self.names[index] for index in kept], [self.columns[index] for index in kept])

    def drop_names(self, names: pd.Index) -> Grid:
        grid = self.drop_indices([index for index, name in enumerate(self.names) if name in names])
        if not grid.names:
            raise ValueError("No column is left to read.")
        return grid

    def transpose(self) -> Grid:
        """The first column becomes the header, and the header becomes the row labels."""
        names = [label or "" for label in convert_labels(self.columns[0])]
        chunks = [chunk for column in self.columns[1:] for chunk in column.chunks]
        cells = pa.chunked_array(chunks, pa.string()).cast(pa.large_string()).combine_chunks()
        row_labels = pa.array(self.names[1:], pa.string())
        return Grid(["", *names], [row_labels, *_split_columns(cells, len(names))])

    def to_frame(
        self,
        labels: Collection[str],
        decimal: DecimalMark | None,
        delimiter: str | None,
        warn: Warn,
    ) -> pd.DataFrame:
        """Convert the columns that are not in `labels`. An unnamed first column is the index."""
        names = [name or f"column {index + 1}" for index, name in enumerate(self.names)]
        for name in (names[index] for index in range(1, len(names)) if not self.names[index]):
            warn(f"A column has no name, and is called {format_label(name)}.")
        label_indices = {index for index, name in enumerate(self.names) if name in labels}
        label_indices |= set() if self.names[0] else {0}
        measured = self.drop_indices(label_indices)
        converted = iter(convert_columns(measured.columns, measured.names, decimal, delimiter))
        arrays = {
            index: convert_labels(column) if index in label_indices else next(converted)
            for index, column in enumerate(self.columns)
        }
        row_index = None if self.names[0] else _create_row_index(arrays.pop(0))
        frame = pd.DataFrame(arrays, index=row_index)
        frame.columns = pd.Index([names[index] for index in arrays])
        return frame


def _split_columns(cells: TextArray, width: int) -> list[TextArray]:
    """The columns of a row-major array of cells."""
    height = len(cells) // max(width, 1)
    column_major = cells.take(np.arange(len(cells)).reshape(height, width).T.ravel())
    return [column_major.slice(index * height, height) for index in range(width)]


def _is_empty(column: TextArray) -> bool:
    return not pc.any(pc.not_equal(pc.utf8_trim_whitespace(column), "")).as_py()


def _create_row_index(labels: np.ndarray) -> pd.Index:
    """Row numbers, as R and pandas write them, become integers; other labels stay text."""
    are_integers = all(label and label.isdecimal() and label == str(int(label)) for label in labels)
    return pd.Index([int(label) for label in labels] if are_integers else labels)
