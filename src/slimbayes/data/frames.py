"""A common view of the supported table types: pandas, Polars, Arrow, arrays and AnnData."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from slimbayes.data.labels import format_labels, has_row_numbers, locate_labels
from slimbayes.data.limits import check_cell_count
from slimbayes.exceptions import Finding
from slimbayes.numerics.arrays import Ints


@dataclass(frozen=True)
class InputTable:
    """A view of the user's table, which is never written to.

    Attributes
    ----------
    frame
        The cells.
    annotations
        Further columns that options may name but that are never modelled: AnnData's ``obs``.
    named_columns, named_rows
        Whether the labels are the user's, or only positions.
    label_findings, findings
        For a table with views: {name: note} for the label columns removed, and other notes.
    """

    frame: pd.DataFrame
    annotations: pd.DataFrame | None = None
    named_columns: bool = True
    named_rows: bool = True
    label_findings: dict[Any, Finding] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()

    @property
    def nameable(self) -> pd.Index:
        """What a per-row argument may name: annotations, columns, and levels of the index."""
        extra = [] if self.annotations is None else list(self.annotations.columns)
        index = self.frame.index
        levels = (
            [] if has_row_numbers(index) else [name for name in index.names if name is not None]
        )
        names = dict.fromkeys([*extra, *self.frame.columns, *levels])
        return pd.Index(list(names), dtype=object, tupleize_cols=False)

    def select_frame_columns(self, names: Iterable[Any]) -> list[Any]:
        """The names that refer to columns of `frame` and not to annotations."""
        annotated = () if self.annotations is None else self.annotations.columns
        return [name for name in names if name not in annotated]

    def find_other_columns(self, names: list[Any]) -> Ints:
        """The indices of the columns of `frame` that are not in `names`."""
        return np.flatnonzero(~self.frame.columns.to_flat_index().isin(names))

    def get_column(self, name: Any) -> pd.Series:
        if self.annotations is not None and name in self.annotations.columns:
            return self.annotations[name]
        if name in self.frame.columns:
            return self.frame[name]
        return pd.Series(self.frame.index.get_level_values(name), self.frame.index, name=name)


def as_table(X: Any, layer: str | None = None) -> InputTable:
    """Wrap ``X``; only a sparse matrix, or a table of another library, is copied."""
    if hasattr(X, "to_adata") and hasattr(X, "var_names"):  # AnnData's `raw`
        check_cell_count(*X.shape)
        X = X.to_adata()
    if is_anndata(X):
        table = _from_anndata(X, layer)
    elif layer is not None:
        raise ValueError(f"layer={layer!r} needs an AnnData object, not a {type(X).__name__}.")
    elif isinstance(X, pd.DataFrame):
        table = InputTable(X)
    elif isinstance(X, dict) and not hasattr(X, "toarray"):  # one sparse format is a dict too
        table = InputTable(pd.DataFrame(X))
    elif isinstance(X, str | PathLike):
        raise ValueError(f"X must be a table, not a path: use slimbayes.read_table({str(X)!r}).")
    elif is_foreign_frame(X):
        check_cell_count(*X.shape)
        table = InputTable(X.to_pandas(), named_rows=False)
    else:
        table = _from_array(X)
    check_cell_count(*table.frame.shape)
    _check_unique_names(table.frame.columns)
    return table


def replace_labels(frame: pd.DataFrame, **axes: pd.Index) -> pd.DataFrame:
    """The same cells under another ``index`` or other ``columns``, without copying them."""
    frame = frame.copy(deep=False)
    for axis, labels in axes.items():
        setattr(frame, axis, labels)
    return frame


def is_anndata(X: Any) -> bool:
    return not isinstance(X, pd.DataFrame) and hasattr(X, "obs_names") and hasattr(X, "layers")


def is_foreign_frame(X: Any) -> bool:
    """Whether `X` is a data frame of another library, such as Polars or Arrow."""
    return hasattr(X, "to_pandas") and len(getattr(X, "shape", ())) == 2


def _from_anndata(data: Any, layer: str | None) -> InputTable:
    check_cell_count(*data.shape)
    layers = pd.Index([name for name in data.layers if name is not None])
    if layer is not None:
        locate_labels(layers, [layer], "layer")
    matrix = data.X if layer is None else data.layers[layer]
    if matrix is None:
        raise ValueError(
            f"The AnnData object has no X. Name one of its layers: {format_labels(layers)}."
        )
    matrix = matrix.to_memory() if hasattr(matrix, "to_memory") else matrix
    frame = pd.DataFrame(_to_dense(matrix), data.obs_names, data.var_names, copy=False)
    return InputTable(frame, annotations=data.obs)


def _from_array(X: Any) -> InputTable:
    array = _to_dense(X)
    if array.dtype.names:
        return InputTable(pd.DataFrame(array), named_rows=False)
    if array.ndim != 2:
        raise ValueError(
            f"X must be a table of rows by variables, but its shape is {array.shape}. "
            "Reshape your data to two dimensions."
        )
    return InputTable(pd.DataFrame(array, copy=False), named_columns=False, named_rows=False)


def _to_dense(matrix: Any) -> Any:
    if len(getattr(matrix, "shape", ())) == 2:
        check_cell_count(*matrix.shape)
    if hasattr(matrix, "toarray"):
        return matrix.toarray()
    if isinstance(matrix, np.ma.MaskedArray):
        return np.ma.filled(matrix.astype(float), np.nan)
    try:
        return np.asarray(matrix)
    except ValueError as error:
        raise ValueError("The rows of X are not all of one length.") from error


def _check_unique_names(columns: pd.Index) -> None:
    if not columns.is_unique:
        repeated = columns[columns.duplicated()].unique()
        raise ValueError(
            f"More than one column is named {format_labels(repeated)}. Give each a unique name."
        )
