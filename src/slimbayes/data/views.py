"""Views: several tables of the same samples, joined into one whose columns are (view, name)."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from slimbayes.data.column_types import list_type_pairs
from slimbayes.data.frames import InputTable, as_table, is_anndata, replace_labels
from slimbayes.data.labels import (
    VIEW_LEVELS,
    as_index,
    find_indices,
    format_label,
    format_labels,
    has_row_numbers,
    has_views,
    is_default_index,
    locate_labels,
)
from slimbayes.data.limits import check_cell_count
from slimbayes.data.row_labels import find_label_columns
from slimbayes.data.schema import Schema
from slimbayes.data.table_layouts import check_annotations, check_long_format
from slimbayes.exceptions import Finding
from slimbayes.numerics.arrays import Ints


def is_mudata(X: Any) -> bool:
    return not isinstance(X, pd.DataFrame) and hasattr(X, "mod") and hasattr(X, "obs_names")


def is_view_collection(X: Any) -> bool:
    """Whether `X` is MuData or {view: table}, as opposed to one table or {name: column}."""
    if not isinstance(X, Mapping) or hasattr(X, "toarray"):
        return is_mudata(X)
    return any(len(getattr(each, "shape", ())) == 2 for each in X.values())


def list_argument_names(arguments: Iterable[Any]) -> list[str]:
    """The column names among per-row arguments, each of which is names or a value for each row."""
    names = []
    for given in arguments:
        items = list(given) if isinstance(given, list | tuple) else [given]
        if all(isinstance(item, str) for item in items) and len(set(items)) == len(items):
            names += items
    return names


def wrap_table(
    X: Any,
    layer: str | None = None,
    views: Any = None,
    arguments: Iterable[Any] = (),
    column_types: Any = None,
) -> InputTable:
    """Wrap a training table, a collection of views, or a table that `views` divides.

    Columns that per-row `arguments` name belong to no view, and those that `column_types` names
    are never row labels.
    """
    argument_names = list_argument_names(arguments)
    if is_view_collection(X):
        if views is not None:
            raise ValueError("views= divides one table, but X already consists of views.")
        tables = wrap_views(X, layer)
        typed = [name for name, _ in list_type_pairs(column_types)]
        excluded = {*argument_names, *(n[-1] if isinstance(n, tuple) else n for n in typed)}
        for view, table in tables.items():
            if not table.frame.size:
                raise ValueError(f"View {format_label(view)} is empty.")
            tables[view] = _drop_label_columns(view, table, excluded)
        return _join_views(tables, argument_names, X.obs if is_mudata(X) else None)
    table = as_table(X, layer)
    return table if views is None else _split_table(table, views, argument_names)


def wrap_new_rows(
    schema: Schema, X: Any, layer: str | None, argument_names: Collection[Any]
) -> InputTable:
    """Wrap new rows for a fit with views. The columns of an absent view are added as missing."""
    argument_names = [*argument_names, *(n for c in schema.argument_columns.values() for n in c)]
    if is_view_collection(X):
        tables = wrap_views(X, layer or schema.layer, require_layer=layer is not None)
        indices = find_indices(schema.views, tables)
        if len(set(indices[indices >= 0])) < len(schema.views):
            locate_labels(schema.columns.unique(0), tables, "view")
        tables = {
            schema.views[index]: _match_training_view(schema, schema.views[index], table)
            for index, table in zip(indices, tables.values(), strict=True)
            if index >= 0
        }
        table = _join_views(tables, argument_names, X.obs if is_mudata(X) else None)
    else:
        table = as_table(X, layer or (schema.layer if is_anndata(X) else None))
        if not has_views(table.frame.columns):
            table = _assign_views(schema, table)
    is_absent = ~schema.names.isin(table.frame.columns.unique(0), level=0)
    if is_absent.any() and not is_absent.all():
        absent = pd.DataFrame(np.nan, table.frame.index, schema.names[is_absent])
        return replace(table, frame=pd.concat([table.frame, absent], axis=1))
    return table


def wrap_views(X: Any, layer: str | None, require_layer: bool = True) -> dict[Any, InputTable]:
    """Wrap each view of MuData or {view: table}. `layer` is read in each view that has it."""
    given = X.mod if is_mudata(X) else X
    layered = [view for view, each in given.items() if is_anndata(each) and layer in each.layers]
    if layer is not None and require_layer and not layered:
        raise ValueError(f"No view is an AnnData object with the layer {layer!r}.")
    tables = {}
    for view, each in given.items():
        with _prefix_errors(view):
            tables[view] = as_table(each, layer if view in layered else None)
    return tables


@contextmanager
def _prefix_errors(view: Any) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"View {format_label(view)}: {error}") from None


def _drop_label_columns(view: Any, table: InputTable, excluded: Collection[Any]) -> InputTable:
    """Refuse a view that is not samples by variables, and index it by its first label column."""
    frame = table.frame
    with _prefix_errors(view):
        check_annotations(frame, excluded)
        check_long_format(frame, [], excluded)
    findings = find_label_columns(frame, excluded)
    return replace(_index_by_columns(table, findings), label_findings=findings)


def find_row_labels(frame: pd.DataFrame) -> pd.Index:
    """The labels by which the rows of `frame` are joined: its index, or a label column."""
    return _index_by_columns(InputTable(frame), find_label_columns(frame, ())).frame.index


def _is_row_counter(column: pd.Series) -> bool:
    return bool(column.dtype.kind in "iuf" and (column.diff().iloc[1:] == 1).all())


def _index_by_columns(table: InputTable, names: Iterable[Any]) -> InputTable:
    """Remove the label columns `names`; the first becomes the index of unlabelled rows."""
    # A column that only counts the rows is the last choice for the index.
    names = sorted(names, key=lambda name: _is_row_counter(table.frame[name]))
    if not names:
        return table
    frame = table.frame.drop(columns=names)
    if has_row_labels(table):
        return replace(table, frame=frame)
    index = pd.Index(table.frame[names[0]])
    return replace(table, frame=replace_labels(frame, index=index), named_rows=True)


def has_row_labels(table: InputTable) -> bool:
    """Whether the index identifies the rows, and does not merely number them."""
    index = table.frame.index
    is_default = index.name is None and is_default_index(index)
    return table.named_rows and not is_default and not has_row_numbers(index)


def _match_training_view(schema: Schema, view: Any, table: InputTable) -> InputTable:
    """Give one view of new rows the column names and the row labels that it had in training."""
    names = schema.columns[schema.columns.isin([view], level=0)].get_level_values(1)
    if not table.named_columns and table.frame.shape[1] == len(names):
        return replace(table, frame=replace_labels(table.frame, columns=names))
    label_columns = [name for name in schema.index_columns if name in table.frame.columns]
    return _index_by_columns(table, [name for name in label_columns if name not in names])


def _join_views(
    tables: dict[Any, InputTable], argument_names: Collection[Any], obs: pd.DataFrame | None
) -> InputTable:
    index, row_indices = _join_rows(tables)
    check_cell_count(len(index), sum(table.frame.shape[1] for table in tables.values()))

    def align_rows(frame: pd.DataFrame, indices: Ints) -> pd.DataFrame:
        return replace_labels(frame, index=pd.Index(indices)).reindex(pd.RangeIndex(len(index)))

    frames = {}
    annotations: dict[Any, pd.Series] = {}
    for (view, table), indices in zip(tables.items(), row_indices, strict=True):
        is_argument = table.frame.columns.isin(argument_names)
        frame = table.frame.loc[:, ~is_argument] if is_argument.any() else table.frame
        frames[view] = align_rows(frame, indices)
        for name in dict.fromkeys(argument_names):
            if name in table.nameable:
                column = align_rows(table.get_column(name).to_frame(name), indices)[name]
                annotations[name] = _merge_columns(annotations.get(name), column, index)
    if obs is not None:
        annotations |= dict(obs.reindex(index).reset_index(drop=True).items())
    frame = pd.concat(frames.values(), axis=1)
    views = as_index(frames).repeat([each.shape[1] for each in frames.values()])
    names = as_index([name for each in frames.values() for name in each.columns])
    columns = pd.MultiIndex.from_arrays([views, names], names=VIEW_LEVELS)
    return InputTable(
        replace_labels(frame, index=index, columns=columns),
        pd.DataFrame(annotations, pd.RangeIndex(len(index))).set_axis(index),
        named_rows=all(table.named_rows for table in tables.values()),
        label_findings={
            name: finding
            for table in tables.values()
            for name, finding in table.label_findings.items()
        },
    )


def _merge_columns(earlier: pd.Series | None, column: pd.Series, index: pd.Index) -> pd.Series:
    """Combine a per-row argument that several views hold."""
    if earlier is None:
        return column
    earlier, column = earlier.astype(object), column.astype(object)
    is_conflict = earlier.notna() & column.notna() & (earlier != column)
    if is_conflict.any():
        raise ValueError(
            f"The views disagree on column {format_label(column.name)} in row "
            f"{format_label(index[is_conflict.argmax()])}. Correct it, or keep it in one view."
        )
    return pd.Series(np.where(earlier.notna(), earlier, column), name=column.name).infer_objects()


def _join_rows(tables: dict[Any, InputTable]) -> tuple[pd.Index, list[Ints]]:
    """The union of the row labels, in order of appearance, and each view's indices into it."""
    labels = {view: table.frame.index for view, table in tables.items()}
    index, *others = labels.values()
    unlabeled = [view for view, table in tables.items() if not has_row_labels(table)]
    is_positional = len(unlabeled) == len(tables)
    if all(len(x) == len(index) if is_positional else x.equals(index) for x in others):
        return index, [np.arange(len(index))] * len(tables)
    if unlabeled and not _are_row_subsets(labels, unlabeled):
        counts = ", ".join(f"{len(each):,}" for each in labels.values())
        raise ValueError(
            f"The rows of view {format_label(unlabeled[0])} have no labels, so they cannot be "
            f"matched to the other views (rows: {counts}). Give every view the sample names as "
            "its index or first column."
        )
    row_indices = []
    for view, each in labels.items():
        if not each.is_unique or each.to_frame().isna().any(axis=None):
            repeated = each[each.duplicated()]
            problem = f"the label {format_label(repeated[0])} twice" if len(repeated) else "a blank"
            raise ValueError(
                f"Views are joined by row label, but the labels of view {format_label(view)} "
                f"include {problem}. Give each row a unique label."
            )
        indices = find_indices(index, each)
        is_new = indices < 0
        indices[is_new] = len(index) + np.arange(is_new.sum())
        index = index.append(each[is_new]) if is_new.any() else index
        row_indices.append(indices)
    return index, row_indices


def _are_row_subsets(labels: dict[Any, pd.Index], unlabeled: list[Any]) -> bool:
    """Whether the other views are selections of rows from tables with one default index."""
    full = labels[unlabeled[0]]
    return all(
        each.equals(full) if view in unlabeled else each.name is None and each.isin(full).all()
        for view, each in labels.items()
    )


def _split_table(table: InputTable, views: Any, argument_names: Collection[Any]) -> InputTable:
    """Label the columns of one table by {view: columns}. Their order is kept."""
    if not isinstance(views, Mapping) or not views:
        raise ValueError(f"views must be {{view: column names}}, not {views!r:.60}.")
    frame = table.frame
    view_indices = np.full(frame.shape[1], -1)
    for index, (view, names) in enumerate(views.items()):
        names = names if pd.api.types.is_list_like(names) else [names]
        members = locate_labels(frame.columns, names, "column", f"view {format_label(view)}")
        if not len(members):
            raise ValueError(f"View {format_label(view)} has no columns.")
        if len(shared := members[view_indices[members] >= 0]):
            raise ValueError(
                f"Column {format_label(frame.columns[shared[0]])} is in more than one view."
            )
        view_indices[members] = index
    is_argument = frame.columns.isin(table.select_frame_columns(argument_names))
    view_indices[is_argument] = -1
    unassigned = frame.columns[(view_indices < 0) & ~is_argument]
    label_findings = find_label_columns(frame, {*frame.columns} - {*unassigned})
    findings = []
    if len(unused := unassigned[~unassigned.isin(list(label_findings))]):
        message = f"Columns that are in no view are not modelled: {format_labels(unused)}."
        findings.append(Finding("unassigned_column", message, "note"))
    if label_findings:
        frame = replace_labels(frame, index=pd.Index(frame[next(iter(label_findings))]))
    table = replace(table, frame=frame, label_findings=label_findings, findings=tuple(findings))
    return _label_columns(table, as_index(views), view_indices)


def _assign_views(schema: Schema, table: InputTable) -> InputTable:
    """Label the columns of one table of new rows by the view that each had in training."""
    if not table.named_columns and table.frame.shape[1] == len(schema.columns):
        return replace(table, frame=replace_labels(table.frame, columns=schema.columns))
    names = schema.names.get_level_values(1)
    if not names.is_unique:
        raise ValueError(
            f"More than one view has a column {format_label(names[names.duplicated()][0])}, so "
            "give the new rows as {view: table}."
        )
    indices = find_indices(names, table.frame.columns)
    if label_columns := [name for name in schema.index_columns if name in table.frame.columns]:
        index = pd.Index(table.frame[label_columns[0]])
        table = replace(table, frame=replace_labels(table.frame, index=index))
    return _label_columns(table, schema.views, np.append(schema.variable_view, -1)[indices])


def _label_columns(table: InputTable, views: pd.Index, view_indices: Ints) -> InputTable:
    """Columns whose view index is -1 become annotations."""
    frame, is_member = table.frame, view_indices >= 0
    annotations = frame.loc[:, ~is_member]
    if table.annotations is not None:
        annotations = annotations.loc[:, ~annotations.columns.isin(table.annotations.columns)]
        annotations = pd.concat([table.annotations.set_axis(frame.index), annotations], axis=1)
    levels = [views[view_indices[is_member]], frame.columns[is_member]]
    frame = replace_labels(
        frame if is_member.all() else frame.loc[:, is_member],
        columns=pd.MultiIndex.from_arrays(levels, names=VIEW_LEVELS),
    )
    return replace(table, frame=frame, annotations=annotations, named_columns=True)
