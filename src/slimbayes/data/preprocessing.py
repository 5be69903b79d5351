"""Conversion of a table and its per-row arguments to a `Schema` and a `Dataset`."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from slimbayes.data import limits
from slimbayes.data.chunks import iter_chunks
from slimbayes.data.collinearity import check_collinearity
from slimbayes.data.column_encoding import ColumnEncoder, ColumnEncoding, check_counts
from slimbayes.data.column_statistics import ColumnStatistics
from slimbayes.data.column_types import (
    CONTINUOUS,
    COUNT,
    REAL_TYPES,
    format_column_types,
    parse_column_types,
)
from slimbayes.data.conversion import (
    apply_log,
    convert_to_matrix,
    parse_log_offset,
    report_separated_zeros,
)
from slimbayes.data.frames import InputTable, as_table, is_anndata, replace_labels
from slimbayes.data.labels import as_index, find_indices, format_columns, format_labels, has_views
from slimbayes.data.levels import are_numeric, check_levels
from slimbayes.data.missing_codes import mask_missing_codes, report_missing_codes
from slimbayes.data.outliers import mask_outliers, report_outliers
from slimbayes.data.overlap import check_view_overlap, report_unobserved_pairs
from slimbayes.data.row_labels import find_label_columns
from slimbayes.data.row_order import RowOrder, find_series_constants, sort_rows
from slimbayes.data.schema import Dataset, Schema
from slimbayes.data.splitting import get_parent_frame
from slimbayes.data.study_design import RowArguments, StudyDesign
from slimbayes.data.table_layouts import check_annotations, check_long_format, check_symmetry
from slimbayes.data.views import (
    is_view_collection,
    list_argument_names,
    wrap_new_rows,
    wrap_table,
)
from slimbayes.exceptions import DataWarning, Finding
from slimbayes.numerics.arrays import Floats, Ints, Mask

_MIN_ROWS = 3
_SILENT_FINDING_KINDS = ("incomplete_views",)
# With fewer cells a column's parents can interpolate it, and the chains mix very slowly.
_MIN_OBSERVED_CELLS: dict[limits.Kind, int] = {"network": 10, "factors": 3}


def prepare_dataset(
    X: Any,
    *,
    kind: limits.Kind,
    log: bool | float | None = False,
    column_types: Any = None,
    allow_categorical: bool = False,
    groups: Any = None,
    interventions: Any = None,
    times: Any = None,
    series: Any = None,
    covariates: Any = None,
    layer: str | None = None,
    views: Any = None,
    row_order: RowOrder | None = None,
) -> tuple[Schema, Dataset, list[Finding]]:
    """Validate and standardise a training table.

    For a factor model, `X` may be {view: table} or MuData, or `views` may be {view: columns}.
    `column_types` is {name: type}, a Series or table of the same, or one type for all columns;
    other types are inferred. Unless `allow_categorical`, a categorical column of three or more
    levels is an error. Findings are also emitted as a `DataWarning`, except the notes on column
    types and incomplete views. Invalid input raises ValueError. With a `row_order`, the rows are
    sorted by series and time, and columns that vary within no series are left out.
    """
    given = {"groups": groups, "interventions": interventions, "times": times, "series": series}
    given["covariates"] = covariates
    table = _wrap_training_table(X, kind, layer, views, given, column_types)
    arguments = RowArguments.from_table(table, given)
    declared, default_type = parse_column_types(column_types, table.frame.columns)
    parent = get_parent_frame(table.frame)
    named = table.select_frame_columns(arguments.columns)
    label_findings = table.label_findings
    if parent is None and not has_views(table.frame.columns):
        label_findings = _check_layout(table.frame, named, declared)
    if row_order is not None:
        table, arguments = sort_rows(table, arguments, row_order)
        if parent is None:
            label_findings = label_findings | find_label_columns(table.frame, {*named, *declared})
    indices = table.find_other_columns([*named, *label_findings])
    limits.check_variables(len(indices), kind)
    schema = _create_schema(table, indices, as_index(label_findings), parse_log_offset(log), layer)
    frame = _set_row_labels(table.frame, schema)
    findings = [*label_findings.values(), *table.findings]

    types = [declared.get(name, default_type) for name in schema.names]
    is_logged = schema.log_offset is not None
    source = frame if parent is None else parent
    encoder = ColumnEncoder(source, indices, types, is_logged, allow_categorical)
    encoding, values = encoder.infer()
    if parent is not None:
        values = convert_to_matrix(frame, indices, encoding.levels)
        mask_missing_codes(values, encoding.missing_codes)
    _check_variable_count(schema.names, findings)
    check_symmetry(values)
    findings += report_missing_codes(encoding.missing_codes, schema.names)
    is_real = np.isin(encoding.types, REAL_TYPES)
    if schema.log_offset is not None:
        findings += report_separated_zeros(values, schema.log_offset, is_real, schema.names)
        apply_log(values, schema.log_offset, is_real, schema.names, frame.index)

    schema = arguments.update_schema(schema)
    design = arguments.encode(schema)
    outliers, statistics = mask_outliers(values, is_real, design.group, design.intervened)
    if outliers and parent is None and not is_logged:
        encoding = encoder.infer(np.isnan(values))[0]  # a rating may have had a typing error
    is_absorbed = np.zeros(len(schema.names), bool)
    if row_order is not None:
        is_absorbed = find_series_constants(values, design.series)
    is_kept, exclusions = _select_usable_columns(
        schema.names, statistics, len(values), kind, is_absorbed
    )
    check_collinearity(values, statistics, is_kept, schema.names, is_wide=kind == "factors")
    findings += [*exclusions, *report_outliers(outliers, schema.names, frame.index)]
    if kind == "network":
        findings += report_unobserved_pairs(values, statistics, is_kept, schema.names)
    _check_variable_count(schema.names[is_kept], findings)

    schema = _update_columns(schema, statistics, encoding, is_kept)
    if not is_kept.all():
        values = np.compress(is_kept, values, axis=1)
        design = design._replace(intervened=np.compress(is_kept, design.intervened, axis=1))
    if parent is None:
        findings += check_view_overlap(values, schema, frame.index)
    for finding in findings:
        if finding.kind not in _SILENT_FINDING_KINDS:
            warnings.warn(finding.message, DataWarning, stacklevel=4)
    if (schema.column_types != CONTINUOUS).any():
        note = format_column_types(
            schema.names, schema.column_types, encoding.is_ambiguous[is_kept]
        )
        findings.append(Finding("column_types", note, "note"))
    return schema, _create_dataset(schema, values, frame.index, design), findings


def encode_dataset(
    schema: Schema,
    X: Any,
    *,
    groups: Any = None,
    interventions: Any = None,
    times: Any = None,
    series: Any = None,
    covariates: Any = None,
    layer: str | None = None,
) -> Dataset:
    """Encode new rows as the training rows were encoded, without masking outliers.

    Columns are matched by name, and others are ignored; without names they are matched by
    position. Each per-row argument of the fit is required, unless `X` has the columns it named.
    """
    given = {"groups": groups, "interventions": interventions, "times": times, "series": series}
    given["covariates"] = covariates
    if len(schema.views):
        table = wrap_new_rows(schema, X, layer, list_argument_names(given.values()))
    elif is_view_collection(X):
        raise ValueError("The model was fitted to one table, so X cannot consist of views.")
    else:
        table = as_table(X, layer or (schema.layer if is_anndata(X) else None))
        table = _assign_training_names(schema, table)
    if not len(table.frame):
        raise ValueError("The table has no rows.")
    arguments = RowArguments.from_table(table, given, schema)
    indices = find_indices(table.frame.columns, schema.names)
    if (indices < 0).any():
        raise ValueError(
            f"The new rows lack {format_labels(schema.names[indices < 0])}, which the model was "
            "fitted with. Add an empty column for each variable that was not measured."
        )
    arguments.check_required(schema)
    frame = _set_row_labels(table.frame, schema)
    values = convert_to_matrix(frame, indices, schema.levels)
    mask_missing_codes(values, schema.missing_codes)
    _check_support(schema, values, frame, indices)
    if schema.log_offset is not None:
        apply_log(values, schema.log_offset, schema.is_logged, schema.names, frame.index)
    return _create_dataset(schema, values, frame.index, arguments.encode(schema))


def _wrap_training_table(
    X: Any, kind: limits.Kind, layer: str | None, views: Any, given: dict[str, Any], types: Any
) -> InputTable:
    if kind == "network" and is_view_collection(X):
        raise ValueError("Only Factors takes views. Join the tables into one for a network.")
    if len(getattr(X, "shape", ())) == 2:
        limits.check_column_count(X.shape[1], kind)  # before a sparse matrix is made dense
    table = wrap_table(X, layer, views, given.values(), types)
    # scikit-learn's estimator checks recognise these two errors by their wording.
    shape = table.frame.shape
    if shape[1] == 0:
        raise ValueError(
            f"The table has no variables: 0 feature(s) (shape={shape}) while a minimum of 2 is "
            "required."
        )
    if shape[0] < _MIN_ROWS:
        raise ValueError(
            f"The table has {shape[0]} sample(s), and a fit needs at least {_MIN_ROWS} rows."
        )
    return table


def _check_layout(
    frame: pd.DataFrame, named: list[Any], declared: dict[Any, str]
) -> dict[Any, Finding]:
    """Refuse a table that is not samples by variables, and return its label columns."""
    check_annotations(frame, {*named, *declared})
    check_long_format(frame, named, declared)
    return find_label_columns(frame, {*named, *declared})


def _create_schema(
    table: InputTable,
    indices: Ints,
    label_columns: pd.Index,
    log_offset: float | None,
    layer: str | None,
) -> Schema:
    """A schema with the names of the columns; `_update_columns` adds their statistics."""
    columns = table.frame.columns
    zeros, is_false = np.zeros(len(indices)), np.zeros(len(indices), dtype=bool)
    return Schema(
        names=columns if len(indices) == len(columns) else columns[indices],
        center=zeros,
        scale=zeros + 1,
        log_offset=log_offset,
        groups=as_index([]),
        tie_share=zeros,
        binary=is_false,
        is_discrete=is_false,
        columns=columns,
        named_columns=table.named_columns,
        left_out=label_columns,
        index_columns=label_columns,
        layer=layer,
    )


def _update_columns(
    schema: Schema, statistics: ColumnStatistics, encoding: ColumnEncoding, is_kept: Mask
) -> Schema:
    center, scale = statistics.center[is_kept], statistics.scale[is_kept]
    bounds = encoding.limits[is_kept]
    if schema.log_offset is not None:
        np.log(bounds + schema.log_offset, out=bounds, where=np.isfinite(bounds))
    codes = encoding.missing_codes[is_kept[encoding.missing_codes[:, 0].astype(int)]]
    codes[:, 0] = (np.cumsum(is_kept) - 1)[codes[:, 0].astype(int)]
    return replace(
        schema,
        names=schema.names if is_kept.all() else schema.names[is_kept],
        center=center,
        scale=scale,
        tie_share=statistics.tie_fraction[is_kept],
        binary=statistics.is_binary[is_kept],
        is_discrete=statistics.is_discrete[is_kept],
        left_out=as_index([*schema.left_out, *schema.names[~is_kept]]),
        column_types=encoding.types[is_kept].astype(str),
        levels=tuple(encoding.levels[index] for index in np.flatnonzero(is_kept)),
        limits=(bounds - center[:, None]) / scale[:, None],
        missing_codes=codes,
    )


def _set_row_labels(frame: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    present = [name for name in schema.index_columns if name in frame.columns.to_flat_index()]
    return replace_labels(frame, index=pd.Index(frame[present[0]])) if present else frame


def _check_variable_count(names: pd.Index, findings: list[Finding]) -> None:
    if len(names) < 2:
        reasons = "".join(f" {finding}" for finding in findings)
        raise ValueError(
            f"A fit needs at least 2 variables, and the table has {len(names)} feature(s) to "
            f"model{f' ({format_labels(names)})' if len(names) else ''}.{reasons}"
        )


def _select_usable_columns(
    names: pd.Index,
    statistics: ColumnStatistics,
    row_count: int,
    kind: limits.Kind,
    is_absorbed: Mask,
) -> tuple[Mask, list[Finding]]:
    """The mask of columns to model, and a finding for each reason to exclude some."""
    counts, minimum = statistics.observed_count, _MIN_OBSERVED_CELLS[kind]
    is_sparse = (counts < minimum) & (2 * counts < row_count) & ~statistics.is_constant
    reasons = [
        ("empty_column", "empty", counts == 0),
        ("constant_column", "constant", statistics.is_constant & (counts > 0)),
        ("sparse_column", f"observed in fewer than {minimum} rows", is_sparse),
        (
            "series_constant",
            "constant within each series, whose own level absorbs it",
            is_absorbed & ~statistics.is_constant & ~is_sparse,
        ),
    ]
    return ~(statistics.is_constant | is_sparse | is_absorbed), [
        Finding(
            finding_kind,
            f"{format_columns(names[mask])} {'is' if mask.sum() == 1 else 'are'} {reason}, "
            "and left out of the model.",
        )
        for finding_kind, reason, mask in reasons
        if mask.any()
    ]


def _assign_training_names(schema: Schema, table: InputTable) -> InputTable:
    frame = table.frame
    is_positional = isinstance(frame.columns, pd.RangeIndex) or not schema.named_columns
    if table.named_columns and (
        not is_positional or (find_indices(frame.columns, schema.names) >= 0).all()
    ):
        return table
    for layout in schema.layouts:
        if len(layout) == frame.shape[1]:
            return replace(table, frame=replace_labels(frame, columns=layout))
    raise ValueError(
        f"X has {frame.shape[1]} features, but slimbayes is expecting "
        f"{len(schema.columns) or len(schema.names)} features as input."
    )


def _check_support(schema: Schema, values: Floats, frame: pd.DataFrame, indices: Ints) -> None:
    """Refuse new cells that are not a level, or not a count, of their column."""
    for index, levels in enumerate(schema.levels):
        if are_numeric(levels):
            is_known = np.isnan(values[:, index]) | np.isin(values[:, index], levels)
            check_levels(frame.iloc[:, indices[index]], ~is_known, levels)
    is_count = schema.column_types == COUNT
    for rows in iter_chunks(*values.shape) if is_count.any() else ():
        check_counts(values[rows, is_count], schema.names[is_count], frame.index[rows])


def _create_dataset(
    schema: Schema, values: Floats, index: pd.Index, design: StudyDesign
) -> Dataset:
    """Standardise `values` in place, and combine them with the design."""
    log_jacobian = np.empty(len(values))
    log_scale, is_logged = np.log(schema.scale), schema.is_logged
    for rows in iter_chunks(*values.shape):
        block = values[rows]
        is_scored = ~(np.isnan(block) | design.intervened[rows])
        log_derivative = log_scale + (np.where(is_logged, block, 0) if is_logged.any() else 0)
        log_jacobian[rows] = -np.where(is_scored, log_derivative, 0.0).sum(axis=1)
        block -= schema.center
        block /= schema.scale
    return Dataset(
        values=values, log_jacobian=log_jacobian, index=index, schema=schema, **design._asdict()
    )
