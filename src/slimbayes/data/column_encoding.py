"""Choice of each column's type, levels, censoring limits and missing-value codes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from slimbayes.data.column_types import (
    BINARY,
    CATEGORICAL,
    CENSORED,
    CONTINUOUS,
    COUNT,
    LEVEL_TYPES,
    ORDINAL,
    infer_numeric_types,
)
from slimbayes.data.conversion import convert_to_matrix
from slimbayes.data.labels import encode_views, format_label, format_labels, format_row
from slimbayes.data.levels import NO_LEVELS, Levels, are_numbered, are_numeric, find_levels
from slimbayes.data.limits import MAX_LEVELS
from slimbayes.data.missing_codes import find_missing_codes, mask_missing_codes
from slimbayes.numerics.arrays import Floats, Ints, Mask


@dataclass(frozen=True)
class ColumnEncoding:
    """One entry for each column, in the data's units.

    Attributes
    ----------
    limits : (columns, 2)
        Lower and upper censoring limits; -inf and inf where there is none.
    missing_codes : (codes, 2)
        Pairs of a column index and a number that means missing.
    is_ambiguous
        Numeric columns inferred as ordinal, which may be codes for unordered categories.
    """

    types: NDArray[Any]
    levels: list[pd.Index]
    limits: Floats
    missing_codes: Floats
    is_ambiguous: Mask


@dataclass(frozen=True)
class ColumnEncoder:
    """Infers the `ColumnEncoding` of the columns of `frame` at `indices`.

    Attributes
    ----------
    declared
        Each column's type from the `column_types` option, or None.
    is_logged
        Whether logarithms will be taken, which makes counts continuous or censored.
    """

    frame: pd.DataFrame
    indices: Ints
    declared: list[str | None]
    is_logged: bool
    allow_categorical: bool

    def infer(self, is_outlier: Any = None) -> tuple[ColumnEncoding, Floats]:
        """The encoding and the unstandardised values. Cells at `is_outlier` are ignored."""
        labeled = self._find_labeled_columns()
        levels = [
            labeled[i].labels if i in labeled else NO_LEVELS for i in range(len(self.indices))
        ]
        values = convert_to_matrix(self.frame, self.indices, levels)
        view_index = encode_views(self.frame.columns[self.indices])[0]
        missing_codes = find_missing_codes(values, view_index)
        missing_codes = missing_codes[~np.isin(missing_codes[:, 0], list(labeled))]
        mask_missing_codes(values, missing_codes)
        if is_outlier is not None:
            values[is_outlier] = np.nan
        is_numeric = ~np.isin(np.arange(len(levels)), list(labeled))
        types, limits = infer_numeric_types(values, is_numeric, view_index)
        is_ambiguous = (np.array(types) == ORDINAL) & pd.isna(self.declared)
        for index, declared in enumerate(self.declared):
            if index in labeled:
                types[index] = self._resolve_labeled_type(index, labeled[index])
            elif declared is not None:
                types[index] = declared
                self._apply_declared_type(index, values[:, index], limits[index])
            if types[index] == COUNT and self.is_logged:
                types[index] = CENSORED if np.isfinite(limits[index]).any() else CONTINUOUS
            if types[index] in LEVEL_TYPES:
                if index not in labeled:
                    levels[index] = _find_numeric_levels(values[:, index])
                self._check_level_count(index, types[index], levels[index])
        type_array = np.array(types, dtype=object)
        limits[type_array != CENSORED] = -np.inf, np.inf
        return ColumnEncoding(type_array, levels, limits, missing_codes, is_ambiguous), values

    def _get_column(self, index: int) -> pd.Series:
        return self.frame.iloc[:, self.indices[index]]

    def _find_labeled_columns(self) -> dict[int, Levels]:
        """The levels of the text, boolean and categorical columns not declared numeric."""
        dtypes = self.frame.dtypes.to_numpy()[self.indices]
        found = {
            index: find_levels(self._get_column(index), declared is not None)
            for index, (dtype, declared) in enumerate(zip(dtypes, self.declared, strict=True))
            if dtype.kind not in "iuf" and declared in (None, *LEVEL_TYPES)
        }
        return {index: levels for index, levels in found.items() if levels and len(levels.labels)}

    def _resolve_labeled_type(self, index: int, levels: Levels) -> str:
        labels, is_ordered = levels
        declared = self.declared[index]
        if declared is None:
            return BINARY if len(labels) <= 2 else ORDINAL if is_ordered else CATEGORICAL
        has_order = is_ordered or len(labels) <= 2 or are_numeric(labels) or are_numbered(labels)
        if declared == ORDINAL and not has_order:
            raise ValueError(
                f"Column {format_label(self._get_column(index).name)} is declared ordinal, but the "
                f"order of {format_labels(labels)} is unknown. Number the levels, or use an "
                "ordered pandas Categorical."
            )
        return declared

    def _apply_declared_type(self, index: int, column: Floats, limits: Floats) -> None:
        """Validate a declared count; give a declared censored column its tied extremes."""
        if self.declared[index] == COUNT:
            check_counts(
                column[:, None], self.frame.columns[self.indices[[index]]], self.frame.index
            )
        if self.declared[index] == CENSORED and not np.isfinite(limits).any():
            for side, extreme in enumerate((np.fmin.reduce(column), np.fmax.reduce(column))):
                if (column == extreme).sum() > 1:
                    limits[side] = extreme

    def _check_level_count(self, index: int, column_type: str, levels: pd.Index) -> None:
        if len(levels) <= 2:
            return
        name = format_label(self.frame.columns[self.indices[index]])
        if column_type == BINARY:
            raise ValueError(
                f"Column {name} is declared binary, but has {len(levels):,} levels: "
                f"{format_labels(levels)}."
            )
        if len(levels) > MAX_LEVELS:
            raise ValueError(
                f"Column {name} is {column_type} with {len(levels):,} levels, and the limit is "
                f"{MAX_LEVELS}. If it names conditions or batches, give it as the groups (groups=, "
                "--group). Otherwise merge levels, or leave it out (--ignore)."
            )
        if column_type == CATEGORICAL and not self.allow_categorical:
            raise ValueError(
                f"Column {name} is categorical ({format_labels(levels, 4)}), and only DAG with "
                "search='graph' models such a column. If it names conditions or batches, give "
                "it as the groups (groups=, --group). Otherwise leave it out (--ignore), or write "
                "it as 0/1 columns."
            )


def _find_numeric_levels(column: Floats) -> pd.Index:
    distinct = np.unique(column[~np.isnan(column)])
    are_integers = ((distinct == np.floor(distinct)) & (abs(distinct) < 2**53)).all()
    return pd.Index(distinct.astype(np.int64) if are_integers else distinct)


def check_counts(values: Floats, names: pd.Index, index: pd.Index) -> None:
    """Raise unless every observed cell is a non-negative integer."""
    is_invalid = (values < 0) | (values > np.floor(values))
    if is_invalid.any():
        row, column = np.argwhere(is_invalid)[0]
        raise ValueError(
            f"Column {format_label(names[column])} has type count, but holds "
            f"{values[row, column]:g} in {format_row(index, row)}. Correct the cell, or declare "
            "the column continuous in column_types."
        )
