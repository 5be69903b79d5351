"""Reading a table from a text file, a workbook, an Arrow format or an AnnData file."""

from __future__ import annotations

import lzma
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from slimbayes.data import limits
from slimbayes.data.frames import as_table
from slimbayes.data.labels import (
    as_index,
    find_indices,
    format_label,
    locate_labels,
    normalize_names,
)
from slimbayes.data.number_parsing import DecimalMark
from slimbayes.exceptions import DataWarning
from slimbayes.io.atomic import PathLike
from slimbayes.io.column_conversion import convert_labels
from slimbayes.io.grid import Grid
from slimbayes.io.header_detection import split_header
from slimbayes.io.records import (
    WORKBOOK_SUFFIXES,
    Record,
    open_text_records,
    read_workbook_records,
)

_ARROW_FORMATS = {".parquet": "parquet", ".pq": "parquet", ".feather": "ipc", ".arrow": "ipc"}


def read_table(
    path: PathLike,
    *,
    transpose: bool = False,
    ignore: str | Sequence[str] = (),
    labels: str | Sequence[str] = (),
    sheet: str | None = None,
    layer: str | None = None,
    header: bool | None = None,
    decimal: DecimalMark | None = None,
    encoding: str | None = None,
) -> pd.DataFrame:
    """Read a table as the command line does.

    Titles, units, totals and blank rows are skipped, all but blank rows with a
    `DataWarning`. A first column with no name becomes the index.

    Parameters
    ----------
    path
        Delimited text (also as ``.gz``, ``.bz2`` or ``.xz``), a workbook (``.xlsx``, ``.xls``,
        ``.ods``), ``.parquet``, ``.feather`` or ``.h5ad``.
    transpose
        The file has a variable in each row, named by its first column.
    ignore
        Columns to leave out; with ``transpose``, rows too.
    labels
        Columns to keep as text, so that groups "1.1" and "1.10" stay apart. From an ``.h5ad``
        file, the columns of ``obs`` to read beside the matrix.
    sheet
        The sheet of a workbook; by default the first visible one that holds a table.
    layer
        The layer of an ``.h5ad`` file, in place of its ``X``.
    header
        Whether the first row names the columns. Needed only if it holds numbers.
    decimal
        The decimal mark. Needed only if no cell shows which it is.
    encoding
        Needed for text that is not UTF-8, UTF-16 or Windows-1252.

    Returns
    -------
    pandas.DataFrame
        Columns of numbers where every cell is a number or missing, and of text otherwise.

    Raises
    ------
    ValueError
        If the file cannot be read, or could be read in two ways.
    """
    ignore, labels = ([each] if isinstance(each, str) else each for each in (ignore, labels))
    options = transpose, ignore, labels, sheet, layer, header, decimal, encoding
    return Reader(Path(path).expanduser(), *options).read()


@dataclass(frozen=True)
class Reader:
    """The options of `read_table`, and four that only the command line needs.

    Attributes
    ----------
    obs
        Columns of an ``.h5ad`` file's ``obs`` to read, besides ``labels``.
    kind
        The model family, whose column limit is checked before the cells are read.
    header_marker
        For a table of names: the column name that identifies its header. All cells stay text.
    seen_names
        For one of several files: it receives the file's labels, and `ignore`, `labels` and `obs`
        may then name columns that this file lacks.
    """

    path: Path
    transpose: bool = False
    ignore: Collection[str] = ()
    labels: Collection[str] = ()
    sheet: str | None = None
    layer: str | None = None
    header: bool | None = None
    decimal: DecimalMark | None = None
    encoding: str | None = None
    obs: Collection[str] = ()
    kind: limits.Kind | None = None
    header_marker: str | None = None
    seen_names: dict[Any, None] | None = None

    def read(self) -> pd.DataFrame:
        with wrap_read_errors(self.path):
            self._check_options()
            if self._suffix in _ARROW_FORMATS:
                return self._read_arrow()
            if self._suffix == ".h5ad":
                return self._read_h5ad()
            if self._suffix in WORKBOOK_SUFFIXES:
                rows = read_workbook_records(self.path, self.sheet, self.decimal or ".", self._warn)
                return self._read_records(rows, None)
            with open_text_records(self.path, self.encoding) as (records, delimiter):
                return self._read_records(records, delimiter)

    @property
    def _suffix(self) -> str:
        return self.path.suffix.lower()

    def _warn(self, message: str) -> None:
        warnings.warn(f"{self.path.name}: {message}", DataWarning, stacklevel=2)

    def _check_options(self) -> None:
        if self.path.is_dir():
            raise ValueError("It is a directory, not a file.")
        if not self.path.exists():
            raise ValueError("There is no such file.")
        if self.layer is not None and self._suffix != ".h5ad":
            raise ValueError("Only an .h5ad file has layers (--layer).")
        if self.sheet is not None and self._suffix not in WORKBOOK_SUFFIXES:
            raise ValueError("Only a workbook has sheets (--sheet).")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"The decimal mark is '.' or ',', not {format_label(self.decimal)}.")

    def _check_width(self, column_count: int) -> None:
        if self.kind is not None:
            limits.check_column_count(column_count - len(self.ignore), self.kind)

    def _find_ignored(self, *axes: Iterable[Any]) -> pd.Index:
        """The labels that `ignore` matches along any of the `axes`."""
        names = as_index(dict.fromkeys(name for axis in axes for name in axis))
        ignored = normalize_names(names, self.ignore)
        if self.seen_names is not None:
            self.seen_names.update(dict.fromkeys(names))
            ignored = [name for name in ignored if find_indices(names, [name])[0] >= 0]
        return names[locate_labels(names, ignored, "column", "ignore")]

    def _read_records(self, records: Iterator[Record], delimiter: str | None) -> pd.DataFrame:
        marker = self.header_marker
        names, rows = split_header(records, self._warn, self.header, marker, self.transpose)
        if not self.transpose:
            self._check_width(len(names))
        grid = Grid.from_rows(names, rows)
        row_labels = convert_labels(grid.columns[0]) if self.transpose else ()
        ignored = self._find_ignored(grid.names, row_labels)
        grid = grid.drop_names(ignored)
        if self.transpose:
            self._check_width(len(row_labels))
            grid = grid.transpose().drop_names(ignored)
        labels = set(grid.names if marker else normalize_names(grid.names, self.labels))
        return grid.to_frame(labels, self.decimal, delimiter, self._warn)

    def _read_arrow(self) -> pd.DataFrame:
        from pyarrow import dataset

        source = dataset.dataset(self.path, format=_ARROW_FORMATS[self._suffix])
        self._check_shape(source.count_rows(), len(source.schema))
        return self._apply_layout(source.to_table().to_pandas())

    def _read_h5ad(self) -> pd.DataFrame:
        try:
            import anndata
        except ImportError:
            raise ValueError("Reading .h5ad needs anndata: install slimbayes[anndata].") from None
        import h5py

        with h5py.File(self.path, "r") as file:
            read_element: Any = anndata.io.read_elem
            obs, var = (read_element(file[axis]) for axis in ("obs", "var"))
            self._check_shape(len(obs), len(var))
            if self.layer is not None:
                locate_labels(as_index(file.get("layers", ())), [self.layer], "layer")
            elif "X" not in file:
                raise ValueError("It has no X. Name one of its layers (--layer).")
            matrix = read_element(file[f"layers/{self.layer}" if self.layer else "X"])
        frame = as_table(matrix).frame.set_axis(obs.index).set_axis(var.index, axis=1)
        requested = normalize_names(obs.columns, dict.fromkeys([*self.labels, *self.obs]))
        obs_columns = [name for name in requested if name not in var.index]
        if self.seen_names is not None:
            obs_columns = [name for name in obs_columns if name in obs.columns]
        locate_labels(obs.columns, obs_columns, "column of obs")
        frame = self._apply_layout(frame)
        return (
            frame.assign(**{name: obs[name].array for name in obs_columns})
            if obs_columns
            else frame
        )

    def _check_shape(self, row_count: int, column_count: int) -> None:
        self._check_width(row_count if self.transpose else column_count)
        limits.check_cell_count(row_count, column_count)

    def _apply_layout(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Apply `ignore` and `transpose` to a file with typed columns."""
        if not self.transpose:
            return frame.drop(columns=self._find_ignored(frame.columns)) if self.ignore else frame
        if frame.shape[1] and frame.dtypes.iloc[0].kind not in "biuf":
            frame = frame.set_index(frame.columns[0])
        ignored = self._find_ignored(frame.columns, frame.index)
        return frame.drop(index=ignored, columns=ignored, errors="ignore").T


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Re-raise a failure to read `path` as a ValueError that starts with the path."""
    try:
        yield
    except UnicodeError as error:
        raise ValueError(
            f"{path}: This is not a table in one known encoding ({error}). Save it as CSV (UTF-8), "
            "give its encoding (--encoding), or give it the suffix of its format: .gz, .xlsx, "
            ".parquet or .h5ad."
        ) from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    except (
        OSError,
        EOFError,
        LookupError,
        zlib.error,
        lzma.LZMAError,
        zipfile.BadZipFile,
    ) as error:
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"{path}: It cannot be read ({reason}).") from error
