"""A table and its per-row arguments, in a form that can be split into folds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from slimbayes.data.column_types import parse_column_types
from slimbayes.data.frames import replace_labels
from slimbayes.data.interventions import check_target_groups
from slimbayes.data.labels import as_index, find_indices, has_views
from slimbayes.data.per_row import factorize_labels, resolve_row_argument
from slimbayes.data.row_labels import find_label_columns
from slimbayes.data.views import wrap_table
from slimbayes.numerics.arrays import Ints

_PARENT_KEY = "slimbayes.parent"


@dataclass(frozen=True, eq=False)
class _Parent:
    """A fold's reference to the whole table. pandas deep-copies `attrs` at every operation."""

    frame: pd.DataFrame

    def __deepcopy__(self, memo: Any) -> _Parent:
        return self


def get_parent_frame(frame: pd.DataFrame) -> pd.DataFrame | None:
    """The whole table, if `frame` is a fold from `SplittableTable.select_rows`."""
    parent = frame.attrs.get(_PARENT_KEY)
    is_fold = isinstance(parent, _Parent) and parent.frame.columns.equals(frame.columns)
    return parent.frame if is_fold else None


@dataclass(frozen=True)
class SplittableTable:
    """The measured columns, and each given per-row argument as values.

    Decisions that need the whole table are not repeated on a fold: its row counter is not
    consecutive, and it may lack a group or a level. `subjects` holds a column of repeated
    identifiers that no argument named.
    """

    frame: pd.DataFrame
    per_row: dict[str, Any]
    subjects: pd.Index | None = None

    def select_rows(self, indices: Ints) -> tuple[pd.DataFrame, dict[str, Any]]:
        """These rows, and their arguments for `fit` or `score_samples`.

        A fit to the rows gets the column types, levels and limits of the whole table.
        """
        fold = self.frame.iloc[indices]
        fold.attrs = {_PARENT_KEY: _Parent(self.frame)}
        return fold, {
            option: given if isinstance(given, Mapping) else given.iloc[indices]
            for option, given in self.per_row.items()
        }


def create_splittable_table(
    X: Any, *, layer: str | None = None, column_types: Any = None, views: Any = None, **per_row: Any
) -> SplittableTable:
    """A column that `column_types` names is kept even if it resembles an identifier."""
    table = wrap_table(X, layer, views, per_row.values(), column_types)
    has_targets = isinstance(per_row.get("interventions"), Mapping)
    targets = per_row.pop("interventions") if has_targets else None
    given = {
        option: resolve_row_argument(table, value, option) for option, value in per_row.items()
    }
    named = table.select_frame_columns(name for each in given.values() for name in each.columns)
    declared, _ = parse_column_types(column_types, table.frame.columns)
    is_joined = has_views(table.frame.columns)
    findings = {} if is_joined else find_label_columns(table.frame, {*named, *declared})
    label_columns = list(findings)
    repeated = (pd.Index(table.frame[name]) for name in findings if not table.frame[name].is_unique)
    index = pd.Index(table.frame[label_columns[0]]) if label_columns else table.frame.index
    kept = table.find_other_columns([*named, *label_columns])
    frame = table.frame.iloc[:, kept] if len(kept) < table.frame.shape[1] else table.frame
    values: dict[str, Any] = {
        option: replace_labels(argument.frame, index=index)
        for option, argument in given.items()
        if argument.frame is not None
    }
    if targets:
        values["interventions"] = _expand_targets(targets, values.get("groups"))
    return SplittableTable(replace_labels(frame, index=index), values, next(repeated, None))


def _expand_targets(targets: Mapping[Any, Any], rows: pd.DataFrame | None) -> dict[Any, Any]:
    """List every group, so that one absent from a fold is not reported as misspelt."""
    groups = as_index([]) if rows is None else factorize_labels(rows, "group")[1]
    check_target_groups(targets, groups)
    observational = groups[find_indices(as_index(targets), groups) < 0]
    return {**{group: [] for group in observational}, **targets}
