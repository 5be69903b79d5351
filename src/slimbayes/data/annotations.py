"""Annotations: columns that describe the rows of a fit, but that the fit does not model."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import pandas as pd

from slimbayes.data.frames import InputTable, as_table, is_anndata
from slimbayes.data.labels import (
    as_index,
    find_indices,
    format_label,
    format_labels,
    locate_labels,
)
from slimbayes.data.views import has_row_labels, is_mudata, is_view_collection
from slimbayes.exceptions import DataWarning


def list_obs_tables(X: Any) -> list[pd.DataFrame]:
    """The `obs` tables of AnnData, of MuData or of {view: AnnData}; they are not copied."""
    if is_view_collection(X):
        parts = [X, *X.mod.values()] if is_mudata(X) else list(X.values())
    else:
        parts = [X]
    return [part.obs for part in parts if is_anndata(part) or is_mudata(part)]


def select_obs_columns(
    tables: Sequence[pd.DataFrame], names: Sequence[Any], rows: pd.Index
) -> pd.DataFrame:
    """The columns `names`, each from the first of `tables` that has it, aligned with `rows`."""
    if not tables:
        raise ValueError(
            f"{format_labels(names)} names no column: only a fit to AnnData or MuData has obs, and "
            "a saved fit does not store it. Give the values, such as adata.obs[name]."
        )
    known = as_index(dict.fromkeys(name for table in tables for name in table.columns))
    columns = {}
    for name in known[locate_labels(known, names, "column of obs")]:
        table = next(table for table in tables if name in table.columns)
        columns[name] = align_annotations(table[[name]], rows)[name].array
    return pd.DataFrame(columns, rows)


def align_annotations(annotations: Any, rows: pd.Index) -> pd.DataFrame:
    """Return `annotations` with one row for each of `rows`.

    Rows are matched by the index or by a column of labels, and an absent row is missing. If
    either side has no labels, they are matched by position.
    """
    if is_anndata(annotations) or is_mudata(annotations):
        annotations = annotations.obs
    table = as_table(annotations.to_frame() if isinstance(annotations, pd.Series) else annotations)
    target = InputTable(pd.DataFrame(index=rows))
    if has_row_labels(target) and not has_row_labels(table):
        table = _index_by_matching_column(table, rows)
    frame = table.frame
    if frame.index.equals(rows):
        return frame
    are_labeled = has_row_labels(target) and has_row_labels(table)
    if not are_labeled and _is_positional(frame.index, rows):
        return frame.set_axis(rows)
    if not frame.index.is_unique:
        repeated = format_label(frame.index[frame.index.duplicated()][0])
        raise ValueError(f"The annotation table has more than one row labelled {repeated}.")
    indices = find_indices(frame.index, rows)
    if (indices < 0).all():
        raise ValueError(
            f"None of the rows ({format_labels(rows, 2)}) is in the annotation table "
            f"({format_labels(frame.index, 2)}). Label each sample alike in both."
        )
    if (indices < 0).any():
        absent = format_labels(rows[indices < 0], 3)
        warnings.warn(f"The annotation table lacks the rows {absent}.", DataWarning, stacklevel=2)
    return frame.reset_index(drop=True).reindex(indices).set_axis(rows)


def _is_positional(index: pd.Index, rows: pd.Index) -> bool:
    """For sides of which one is unlabelled: False if one is a selection of the other's rows."""
    shorter, longer = sorted((index, rows), key=len)
    is_selection = index.name is None and rows.name is None and shorter.isin(longer).all()
    if len(index) == len(rows) and not is_selection:
        return True
    if is_selection and len(index) != len(rows) and not shorter.equals(longer[: len(shorter)]):
        return False
    raise ValueError(
        f"The {len(index):,} rows of the annotation table cannot be matched to the {len(rows):,} "
        "rows of the data. Give both the sample names as their index or first column."
    )


def _index_by_matching_column(table: InputTable, rows: pd.Index) -> InputTable:
    """Index by the first column of distinct values that are mostly labels of `rows`."""
    for name, column in table.frame.items():
        if column.dtype.kind != "f" and column.is_unique:
            match_count = (find_indices(rows.unique(), column) >= 0).sum()
            is_first_text = name == table.frame.columns[0] and column.dtype.kind == "O"
            if is_first_text or 2 * match_count >= min(len(column), rows.nunique()):
                return InputTable(table.frame.set_index(name))
    return table
