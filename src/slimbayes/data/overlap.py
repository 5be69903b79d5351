"""Detection of columns and views that are seldom or never observed in the same rows."""

from __future__ import annotations

from itertools import combinations

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from slimbayes.data.chunks import iter_chunks
from slimbayes.data.column_statistics import ColumnStatistics
from slimbayes.data.labels import format_label, format_labels
from slimbayes.data.schema import Schema
from slimbayes.exceptions import Finding
from slimbayes.numerics.arrays import Floats, Mask

_MIN_JOINT_ROWS = 3
_MAX_LISTED_PAIRS = 4


def report_unobserved_pairs(
    values: Floats, statistics: ColumnStatistics, usable: Mask, names: pd.Index
) -> list[Finding]:
    """Report the pairs of columns that are observed together in under `_MIN_JOINT_ROWS` rows."""
    counts = statistics.observed_count
    incomplete = np.flatnonzero(usable & (counts < len(values)))
    if len(incomplete) < 2 or 2 * counts[incomplete].min() >= len(values) + _MIN_JOINT_ROWS:
        return []
    joint_counts = np.zeros((len(incomplete), len(incomplete)))
    for rows in iter_chunks(*values.shape):
        is_observed = (~np.isnan(values[rows].take(incomplete, axis=1))).astype(np.float32)
        joint_counts += is_observed.T @ is_observed
    pairs = incomplete[np.argwhere(np.triu(joint_counts < _MIN_JOINT_ROWS, 1))]
    if not len(pairs):
        return []
    listed = "; ".join(format_labels(names[pair]) for pair in pairs[:_MAX_LISTED_PAIRS])
    if len(pairs) > _MAX_LISTED_PAIRS:
        listed += f"; and {len(pairs) - _MAX_LISTED_PAIRS:,} more pairs"
    message = (
        f"Some columns are never observed together, or only once or twice: {listed}. "
        "The data hold no direct evidence about an edge between them."
    )
    return [Finding("unseen_pair", message)]


def check_view_overlap(values: Floats, schema: Schema, index: pd.Index) -> list[Finding]:
    """Report views that share few rows, and raise if no chain of shared rows connects them all."""
    views = schema.views
    if len(views) < 2:
        return []
    is_observed = ~np.isnan(values)
    has_view = np.array(
        [is_observed[:, schema.variable_view == each].any(axis=1) for each in range(len(views))]
    )
    shared_counts = has_view.astype(float) @ has_view.T
    component = connected_components(shared_counts > 0, directed=False)[1]
    if component.any():
        other = int(np.argmax(component != component[0]))
        raise ValueError(
            f"Views {format_labels(views[[0, other]])} share no row, so no factor can relate them. "
            f"{_format_example_rows(views, has_view, index, 0, other)} Label each sample alike in "
            "all views; if the samples are in the columns, transpose the tables (--transpose)."
        )
    findings, row_counts = [], np.diag(shared_counts)
    for first, second in combinations(range(len(views)), 2):
        shared_count = shared_counts[first, second]
        if 2 * shared_count < row_counts[[first, second]].min():
            amount = f"only {shared_count:,.0f} of their rows" if shared_count else "no row"
            message = (
                f"Views {format_labels(views[[first, second]])} share {amount}. "
                f"{_format_example_rows(views, has_view, index, first, second)} If these are the "
                "same samples, label them alike."
            )
            findings.append(Finding("unmatched_views", message))
    if not has_view.all():
        listed = ", ".join(
            f"{format_label(view)} has {count:,.0f}"
            for view, count in zip(views, row_counts, strict=True)
            if count < len(index)
        )
        message = f"Of the {len(index):,} rows, view {listed}; the other rows count as missing."
        findings.append(Finding("incomplete_views", message, "note"))
    return findings


def _format_example_rows(views: pd.Index, has_view: Mask, index: pd.Index, a: int, b: int) -> str:
    first, second = (
        format_labels(index[has_view[own] & ~has_view[other]], 2) for own, other in ((a, b), (b, a))
    )
    return f"Only {format_label(views[a])} has {first}; only {format_label(views[b])} has {second}."
