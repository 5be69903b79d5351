"""Arguments with a value for each row, given as values or as column names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from slimbayes.data.frames import InputTable
from slimbayes.data.labels import (
    as_index,
    find_indices,
    format_label,
    format_row,
    is_default_index,
    locate_labels,
)
from slimbayes.numerics.arrays import Ints

_NO_LABELS = as_index([])


@dataclass(frozen=True)
class RowArgument:
    """One argument, aligned with the rows of the table.

    Attributes
    ----------
    frame
        Its values, under the table's own index; None if it was not given.
    columns
        The names that it was given as; empty if it was given as values.
    """

    option: str
    frame: pd.DataFrame | None
    columns: pd.Index

    @cached_property
    def categories(self) -> tuple[Ints, pd.Index]:
        """Each row's code, and the distinct labels in order of first appearance."""
        if self.frame is None:
            return np.empty(0, np.int64), _NO_LABELS
        return factorize_labels(self.frame, "group" if self.option == "groups" else self.option)


def resolve_row_argument(
    table: InputTable, given: Any, option: str, default_columns: pd.Index | None = None
) -> RowArgument:
    """Align an argument. If it is None, use `default_columns` if the table has them."""
    if given is None:
        if (
            default_columns is None
            or default_columns.empty
            or (find_indices(table.nameable, default_columns) < 0).any()
        ):
            return RowArgument(option, None, _NO_LABELS)
        return _from_columns(table, list(default_columns), option)
    if _are_column_names(given, table, option):
        return _from_columns(table, given, option)
    return RowArgument(option, _from_values(table, given, option), _NO_LABELS)


def _are_column_names(given: Any, table: InputTable, option: str) -> bool:
    if np.isscalar(given):
        return True
    if not isinstance(given, list | tuple) or not given:
        return False
    all_text = all(isinstance(each, str) for each in given)
    if len(given) == len(table.frame):  # a table can have as few rows as there are names
        distinct = option != "interventions" and all_text and len(set(given)) == len(given)
        return distinct and bool((find_indices(table.nameable, given) >= 0).all())
    if all_text and (find_indices(table.nameable, given) >= 0).all():
        return True
    are_scalars = all(isinstance(each, str | int) for each in given)
    if not are_scalars or len(set(given)) < len(given):
        return False
    known = find_indices(table.nameable, given) >= 0
    return bool(known.all() or (all_text and (known.any() or len(given) == 1)))


def _from_columns(table: InputTable, names: Any, option: str) -> RowArgument:
    nameable = table.nameable
    names = names if isinstance(names, list | tuple) else [names]
    columns = nameable[locate_labels(nameable, names, "column", option)].unique()
    frame = pd.DataFrame(
        {index: table.get_column(name).array for index, name in enumerate(columns)}
    )
    return RowArgument(option, frame.set_axis(columns, axis=1).set_axis(table.frame.index), columns)


def _from_values(table: InputTable, given: Any, option: str) -> pd.DataFrame:
    if isinstance(given, Mapping | set):
        raise ValueError(f"{option} must be a value for each row, or the name of a column.")
    if isinstance(given, pd.Series | pd.DataFrame):
        frame = _align_rows(pd.DataFrame(given), table, option)
    else:
        frame = _convert_unlabeled(given, option)
    if len(frame) != len(table.frame):
        raise ValueError(
            f"{option} has {len(frame):,} values, but the table has {len(table.frame):,} rows."
        )
    return frame.set_axis(table.frame.index)


def _convert_unlabeled(given: Any, option: str) -> pd.DataFrame:
    if isinstance(given, pd.MultiIndex):
        return given.to_frame(index=False)
    if hasattr(given, "to_pandas"):
        return pd.DataFrame(given.to_pandas())
    if hasattr(given, "toarray"):
        given = given.toarray()
    if not pd.api.types.is_list_like(given) or getattr(given, "ndim", 1) > 2:
        raise ValueError(f"{option} must be a value for each row, or the name of a column.")
    if isinstance(given, list | tuple):
        lengths = {len(row) if pd.api.types.is_list_like(row) else 0 for row in given}
        if len(lengths) > 1 or 0 in lengths:
            return pd.Series(given).to_frame()
    return pd.DataFrame(given)


def _align_rows(given: pd.DataFrame, table: InputTable, option: str) -> pd.DataFrame:
    """Match rows by label if both sides have labels; an ambiguous match is an error."""
    table_index, given_index = table.frame.index, given.index
    if not table.named_rows or given_index.equals(table_index):
        return given
    indices = (
        given_index.get_indexer(table_index)
        if given_index.is_unique
        else np.full(len(table_index), -1)
    )
    is_covered, same_length = (indices >= 0).all(), len(given_index) == len(table_index)
    is_positional = is_default_index(table_index) or (same_length and is_default_index(given_index))
    if is_covered and not is_positional:
        return given.iloc[indices]
    if is_positional and not (is_covered and same_length):
        return given
    problem = "are in another order" if is_covered else "differ"
    example = np.argmin(indices >= 0) if not is_covered else np.argmax(table_index != given_index)
    raise ValueError(
        f"The row labels of {option} and of the table {problem} (see "
        f"{format_row(table_index, example)} of the table). To match them by label, pass "
        f"{option}.loc[X.index]; to match them by position, pass {option}.to_numpy()."
    )


def factorize_labels(frame: pd.DataFrame, what: str) -> tuple[Ints, pd.Index]:
    """Each row's code, and the distinct labels in order of first appearance."""
    is_blank = np.column_stack([_is_blank(column) for _, column in frame.items()])
    if is_blank.any():
        row, column = np.argwhere(is_blank)[0]
        name = frame.columns[column]
        location = f" in column {format_label(name)}" if isinstance(name, str) else ""
        raise ValueError(
            f"The {what} of {format_row(frame.index, row)} is missing{location}. "
            "Fill it in, or drop the row."
        )
    if frame.shape[1] > 1:
        keys = pd.MultiIndex.from_frame(frame)
        codes, labels = keys.factorize()
        return codes.astype(np.int64), pd.MultiIndex.from_tuples(list(labels), names=keys.names)
    codes, labels = pd.factorize(frame.iloc[:, 0])
    name = frame.columns[0]
    return codes.astype(np.int64), as_index(list(labels)).rename(name if name != 0 else None)


def _is_blank(column: pd.Series) -> pd.Series:
    return column.isna() | (column.dtype.kind in "OU" and column.isin([""]))
