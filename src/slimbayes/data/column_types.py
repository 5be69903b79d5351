"""Column types: parsing of the `column_types` option, and inference from the values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from slimbayes.data.chunks import iter_chunks
from slimbayes.data.edge_lists import select_columns
from slimbayes.data.frames import is_foreign_frame
from slimbayes.data.labels import (
    encode_views,
    find_indices,
    format_label,
    format_labels,
    has_views,
    locate_labels,
)
from slimbayes.numerics.arrays import Floats, Ints, Mask

CONTINUOUS = "continuous"
BINARY = "binary"
ORDINAL = "ordinal"
CATEGORICAL = "categorical"
COUNT = "count"
CENSORED = "censored"
COLUMN_TYPES = (CONTINUOUS, BINARY, ORDINAL, CATEGORICAL, COUNT, CENSORED)
#: The types that have levels, and those whose values are real numbers.
LEVEL_TYPES = (BINARY, ORDINAL, CATEGORICAL)
REAL_TYPES = (CONTINUOUS, CENSORED)

_MAX_LISTED_COLUMNS = 12
_MAX_ORDINAL_LEVELS = 11  # a scale from 0 to 10
_MIN_CELLS_PER_LEVEL = 4
_MIN_COUNT_SKEWNESS = 0.5
_MIN_ZERO_FRACTION = 0.03
_MIN_CENSORED_FRACTION = 0.02
_NEIGHBOR_COUNT = 5
_MIN_COUNT_TABLE_COLUMNS = 20
_MAX_TYPICAL_COUNT = 1e5  # larger integers are intensities


def normalize_column_type(given: Any, name: Any = None) -> str:
    column_type = str(given).strip().casefold()
    if column_type not in COLUMN_TYPES:
        subject = "column_types" if name is None else f"The type of {format_label(name)}"
        raise ValueError(
            f"{subject} must be one of {', '.join(map(repr, COLUMN_TYPES))}, not "
            f"{format_label(given)}."
        )
    return column_type


def parse_column_types(given: Any, columns: pd.Index) -> tuple[dict[Any, str], str | None]:
    """{column: type} for the columns that `given` names, and the type for all, if it is one."""
    if given is None or isinstance(given, str):
        return {}, None if given is None else normalize_column_type(given)
    pairs = list_type_pairs(given)
    view_types: dict[Any, str] = {}
    if has_views(columns):
        view_types, pairs = _expand_view_types(pairs, columns)
    indices = locate_labels(columns, [name for name, _ in pairs], "column", "column_types")
    cells = [cell for _, cell in pairs]
    return view_types | collect_column_types(columns[indices], cells, "column_types"), None


def collect_column_types(names: Iterable[Any], cells: Iterable[Any], option: str) -> dict[Any, str]:
    """{name: normalised type}. A name that `option` gives two types is an error."""
    column_types: dict[Any, str] = {}
    for name, cell in zip(names, cells, strict=True):
        column_type = normalize_column_type(cell, name)
        if column_types.setdefault(name, column_type) != column_type:
            raise ValueError(f"{option} gives {format_label(name)} two different types.")
    return column_types


def list_type_pairs(given: Any) -> list[Any]:
    """The (name, type) pairs of a `column_types` option; none if it is one type or None."""
    if given is None or isinstance(given, str):
        return []
    given = given.to_pandas() if is_foreign_frame(given) else given
    if isinstance(given, pd.DataFrame) and given.shape[1] == 1:
        return list(given.iloc[:, 0].items())
    if isinstance(given, pd.DataFrame):
        return list(select_columns(given, ["name", "type"], "column_types").to_numpy())
    if isinstance(given, Mapping | pd.Series):
        return list(given.items())
    raise ValueError(
        "column_types must be {name: type}, a table with the columns name and type, or one "
        f"type for all columns, not a {type(given).__name__}."
    )


def _expand_view_types(pairs: list[Any], columns: pd.Index) -> tuple[dict[Any, str], list[Any]]:
    """{column: type} from the pairs that name a whole view, and the other pairs."""
    view_index, views = encode_views(columns)
    view_types: dict[Any, str] = {}
    others = []
    for (name, cell), view in zip(pairs, find_indices(views, [p[0] for p in pairs]), strict=True):
        if view < 0:
            others.append((name, cell))
        else:
            column_type = normalize_column_type(cell, name)
            view_types |= dict.fromkeys(columns[view_index == view], column_type)
    return view_types, others


class ValueSummary(NamedTuple):
    """What type inference needs to know about one numeric column.

    Attributes
    ----------
    column_type
        The type that the column suggests on its own.
    alternative_type
        Its type if counts are ruled out.
    limits
        The minimum and maximum where they are point masses, and otherwise -inf and inf.
    """

    column_type: str
    alternative_type: str
    limits: tuple[float, float]
    is_natural: bool
    distinct_count: int
    minimum: float
    maximum: float
    mean: float
    skewness: float


def infer_numeric_types(
    values: Floats, is_numeric: Mask, view_index: Ints
) -> tuple[list[str], Floats]:
    """The types of the `is_numeric` columns (others get continuous), and their censoring limits.

    Whether the columns form a count table is decided for each view.
    """
    summaries: dict[int, ValueSummary] = {}
    for chunk in iter_chunks(*values.shape[::-1]):
        block = np.ascontiguousarray(values[:, chunk].T)
        for offset in np.flatnonzero(is_numeric[chunk] & _has_ties_or_integers(block)):
            summaries[chunk.start + offset] = _summarize_column(block[offset])
    is_empty = np.isnan(np.fmax.reduce(values, axis=0))
    is_count_table = {}
    for view in np.unique(view_index):
        members = [summary for index, summary in summaries.items() if view_index[index] == view]
        numeric_count = (is_numeric & ~is_empty & (view_index == view)).sum()
        is_all_natural = sum(summary.is_natural for summary in members) == numeric_count
        is_count_table[view] = _is_count_table(members) if is_all_natural else None
    types, limits = [CONTINUOUS] * values.shape[1], np.tile([-np.inf, np.inf], (values.shape[1], 1))
    for index, summary in summaries.items():
        choices = {None: summary.column_type, True: COUNT, False: summary.alternative_type}
        types[index], limits[index] = choices[is_count_table[view_index[index]]], summary.limits
    return types, limits


def _has_ties_or_integers(block: Floats) -> Mask:
    """A fast screen of (columns, rows): any other column is continuous."""
    low, high = (reducer.reduce(block, axis=1)[:, None] for reducer in (np.fmin, np.fmax))
    is_tied = ((block == low).sum(axis=1) > 1) | ((block == high).sum(axis=1) > 1)
    has_candidates: Mask = is_tied | ((low == np.floor(low)) & (high == np.floor(high)))[:, 0]
    return has_candidates


def _summarize_column(column: Floats) -> ValueSummary:
    distinct, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    is_natural = bool(distinct[0] >= 0 and (distinct == np.floor(distinct)).all())
    limits = (
        distinct[0] if _has_point_mass(counts) else -np.inf,
        distinct[-1] if _has_point_mass(counts[::-1]) else np.inf,
    )
    is_populated = counts.sum() >= _MIN_CELLS_PER_LEVEL * len(distinct)
    has_few_levels = 2 < len(distinct) <= _MAX_ORDINAL_LEVELS and is_populated
    # Values seen once predict unseen ones (Good-Turing), so the levels are not a closed set.
    is_closed = (counts == 1).sum() <= (1 if (distinct == np.floor(distinct)).all() else 0)
    if len(distinct) == 2 and (is_populated or distinct.tolist() == [0, 1]):
        alternative = BINARY
    elif has_few_levels and _has_isolated_extreme(distinct, counts):
        alternative = CONTINUOUS
    elif has_few_levels and is_closed:
        alternative = ORDINAL
    else:
        alternative = CENSORED if np.isfinite(limits).any() else CONTINUOUS
    mean, variance, skewness = _compute_moments(distinct, counts) if is_natural else (0, 0, 0)
    is_poisson_like = skewness > 0.2 and variance < 2 * mean
    is_overdispersed = (
        skewness > _MIN_COUNT_SKEWNESS and counts[0] >= _MIN_ZERO_FRACTION * counts.sum()
    )
    # Counts start at 0, 1, 2, and their upper tail thins out, whereas a rating's top level is used.
    is_count = (
        is_natural
        and len(distinct) > 2
        and distinct[0] == 0
        and distinct[1] <= 2
        and (is_poisson_like or is_overdispersed)
        and (alternative != ORDINAL or (len(distinct) > 4 and counts[-1] <= 0.01 * counts.sum()))
    )
    return ValueSummary(
        COUNT if is_count else alternative,
        alternative,
        limits,
        is_natural,
        len(distinct),
        distinct[0],
        distinct[-1],
        mean,
        skewness,
    )


def _compute_moments(distinct: Floats, counts: Any) -> tuple[float, float, float]:
    """Mean, variance and skewness, without a maximum that is an isolated extreme."""
    if len(distinct) > 3 and counts[-1] == 1 and distinct[-1] > 5 * distinct[-2]:
        distinct, counts = distinct[:-1], counts[:-1]
    weights = counts / counts.sum()
    mean = weights @ distinct
    unit = max(distinct[-1], 1.0)  # prevents overflow
    deviations = (distinct - mean) / unit
    variance = weights @ deviations**2
    skewness = weights @ deviations**3 / variance**1.5 if variance > 1e-100 else 0.0
    return float(mean), float(variance * unit) * float(unit), float(skewness)


def _has_point_mass(counts: Any) -> bool:
    """Whether the first of the distinct values is far more frequent than the next ones."""
    if len(counts) < 3 or counts[0] < _MIN_CENSORED_FRACTION * counts.sum():
        return False
    expected = counts[1 : _NEIGHBOR_COUNT + 1].mean()
    return bool(counts[0] >= 3 * expected + np.sqrt(expected))


def _has_isolated_extreme(distinct: Floats, counts: Any) -> bool:
    """A typing error such as 55 for 5 is no level: the column is left to outlier detection."""
    gaps, span = np.diff(distinct)[[0, -1]], distinct[-1] - distinct[0]
    return bool(((counts[[0, -1]] <= 3) & (gaps > 2 * (span - gaps))).any())


def _is_count_table(summaries: list[ValueSummary]) -> bool | None:
    """Whether a table of non-negative integers holds counts; None if it is too narrow to tell."""
    varied = [summary for summary in summaries if summary.distinct_count > 2]
    if len(varied) < _MIN_COUNT_TABLE_COLUMNS:
        return None
    minimum, maximum, mean, skewness = np.array([summary[-4:] for summary in varied]).T
    modal_maximum = pd.Series(maximum).mode()[0]
    if modal_maximum < _MAX_ORDINAL_LEVELS and (maximum == modal_maximum).mean() >= 0.8:
        return False  # items on a common scale, or genotypes
    low, typical, high = np.quantile(mean, [0.1, 0.5, 0.9])
    has_count_range = (minimum == 0).mean() >= 0.25 or high > 5 * low
    return bool((skewness > 0).mean() >= 0.7 and has_count_range and typical < _MAX_TYPICAL_COUNT)


def format_column_types(names: pd.Index, types: Any, is_ambiguous: Mask) -> str:
    """A message that lists the non-continuous columns, and the `is_ambiguous` integer codes."""
    listed = "; ".join(
        f"{column_type}: {_format_members(names, types == column_type)}"
        for column_type in COLUMN_TYPES[1:]
        if (types == column_type).any()
    )
    message = f"Column types other than continuous are {listed}."
    if is_ambiguous.any():
        message += (
            f" The numbers in {_format_members(names, is_ambiguous)} are read as ordered levels; "
            "if they are codes for unordered categories, declare them categorical."
        )
    return f"{message} Set column_types (--column-types) to change a type."


def _format_members(names: pd.Index, is_member: Mask) -> str:
    """List the columns, or count them if they are many."""
    if is_member.sum() <= _MAX_LISTED_COLUMNS:
        return format_labels(names[is_member], _MAX_LISTED_COLUMNS)
    if not has_views(names):
        return f"{is_member.sum():,} columns ({format_labels(names[is_member], 3)})"
    counts = names[is_member].get_level_values(0).value_counts(sort=False)
    return ", ".join(f"{count:,} in view {format_label(view)}" for view, count in counts.items())
