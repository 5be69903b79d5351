"""Parsing of edges and tiers from tables, matrices, graphs and tuples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from slimbayes.data.frames import is_foreign_frame
from slimbayes.data.labels import format_label, format_labels, format_row
from slimbayes.data.number_parsing import parse_numbers

# How each option reads an edge whose direction_known is false. Others take the row as it is.
_OPTIONS_NEEDING_DIRECTION = ("required", "structure")
_OPTIONS_USING_BOTH_DIRECTIONS = ("forbidden", "reference")
_MAX_LISTED_EDGES = 5


def parse_edge_list(given: Any, option: str, value: str | None = None) -> pd.DataFrame:
    """A table of ``source``, ``target`` and, if named, a numeric ``value`` column.

    ``given`` is such a table, a labelled [source, target] matrix, a NetworkX graph, or tuples.
    An edge whose ``direction_known`` is false is an error if ``option`` is "required" or
    "structure", and stands for both directions if it is "forbidden" or "reference".
    """
    expected = ["source", "target", *([value] if value else [])]
    given = given.to_pandas() if is_foreign_frame(given) else given
    if hasattr(given, "is_directed"):
        given = _from_graph(given, option, expected)
    elif not isinstance(given, pd.DataFrame):
        given = _from_tuples(given, option, expected)
    elif len(given) and set(given.index) == set(given.columns) and "source" not in given:
        given = _from_matrix(given, option, value)
    table = select_columns(given, expected, option)
    if value:
        return table.assign(**{value: convert_to_numbers(table[value], option)})
    if option in _OPTIONS_NEEDING_DIRECTION:
        _check_directions(table, _find_undirected_rows(given, option), option)
    if option in _OPTIONS_USING_BOTH_DIRECTIONS:
        undirected = table.iloc[_find_undirected_rows(given, option)]
        if len(undirected):
            return pd.concat([table, undirected.set_axis(["target", "source"], axis=1)])
    return table


def _find_undirected_rows(table: pd.DataFrame, option: str) -> list[int]:
    if "direction_known" not in map(normalize_header, table.columns):
        return []
    name = "direction_known"
    column = select_columns(table, [name], option, nullable=[name])[name]
    flags, invalid_rows = parse_numbers(column)
    if len(invalid_rows):
        raise ValueError(
            f"{option} needs True or False as direction_known in "
            f"{format_row(column.index, invalid_rows[0])}, not "
            f"{format_label(column.iloc[invalid_rows[0]])}."
        )
    return list(np.flatnonzero(flags == 0))


def _check_directions(table: pd.DataFrame, undirected_rows: list[int], option: str) -> None:
    if not undirected_rows:
        return
    edges = [
        f"{' -> '.join(map(format_label, table.iloc[row]))} in {format_row(table.index, row)}"
        for row in undirected_rows[:_MAX_LISTED_EDGES]
    ]
    raise ValueError(
        f"{option} has {len(undirected_rows):,} edge(s) whose direction_known is false: "
        f"{'; '.join(edges)}{'; ...' * (len(undirected_rows) > len(edges))}. The earlier fit did "
        "not determine these directions. Orient each edge and set its direction_known to true, or "
        "remove it. To accept all directions as listed, drop the direction_known column."
    )


def normalize_header(name: Any) -> str:
    return str(name).strip().casefold()


def select_columns(
    table: pd.DataFrame, expected: Sequence[str], option: str, nullable: Sequence[str] = ()
) -> pd.DataFrame:
    """The `expected` columns, matched in any letter case. Only `nullable` ones may have NaN."""
    headers = [normalize_header(name) for name in table.columns]
    if any(headers.count(name) != 1 for name in expected):
        raise ValueError(
            f"{option} needs one column each named {format_labels(expected)}, but its columns are "
            f"{format_labels(table.columns)}."
        )
    selected = table.iloc[:, [headers.index(name) for name in expected]].set_axis(
        list(expected), axis=1
    )
    for name in expected:
        empty_rows = np.flatnonzero(selected[name].isna())
        if len(empty_rows) and name not in nullable:
            raise ValueError(
                f"{option} has no {name} in {format_row(selected.index, empty_rows[0])}."
            )
    return selected


def convert_to_numbers(column: pd.Series, option: str) -> pd.Series:
    numbers, _ = parse_numbers(column)
    invalid_rows = np.flatnonzero(~np.isfinite(numbers))
    if len(invalid_rows):
        raise ValueError(
            f"{option} needs a number as the {column.name} in "
            f"{format_row(column.index, invalid_rows[0])}, not "
            f"{format_label(column.iloc[invalid_rows[0]])}."
        )
    return pd.Series(numbers, column.index)


def _from_graph(graph: Any, option: str, expected: list[str]) -> pd.DataFrame:
    """The edges between variables; `to_networkx` also exports group and hidden nodes."""
    if not graph.is_directed():
        raise ValueError(f"{option} needs a directed graph.")
    auxiliary = {n for n, data in graph.nodes(data=True) if data.get("group") or data.get("hidden")}
    attributes = [*expected[2:], "direction_known"]
    rows = [
        [source, target, *map(data.get, attributes)]
        for source, target, data in graph.edges(data=True)
        if source not in auxiliary and target not in auxiliary
    ]
    return pd.DataFrame(rows, columns=[*expected, "direction_known"], dtype=object)


def _from_tuples(given: Any, option: str, expected: list[str]) -> pd.DataFrame:
    items = list(given) if is_list_like(given) else [given]
    for item in items:
        if not is_list_like(item, allow_sets=False) or len(item) != len(expected):
            raise ValueError(
                f"{option} must be a list of ({', '.join(expected)}) or a table with those "
                f"columns, but it holds {format_label(item)}."
            )
    return pd.DataFrame([list(item) for item in items], columns=expected, dtype=object)


def _from_matrix(matrix: pd.DataFrame, option: str, value: str | None) -> pd.DataFrame:
    cells = matrix.to_numpy(float, na_value=np.nan)
    is_invalid = ~(np.isnan(cells) | (cells == 0) | (cells == 1))
    if value is None and is_invalid.any():
        row, column = np.argwhere(is_invalid)[0]
        raise ValueError(
            f"A matrix given as {option} must hold only 0 and 1 (or False and True), with sources "
            f"in rows and targets in columns, but it has {cells[row, column]:g} in row "
            f"{format_label(matrix.index[row])}, column {format_label(matrix.columns[column])}. "
            "Other tools use other codes, and some put targets in rows: convert the matrix, or "
            "give (source, target) pairs."
        )
    source, target = np.nonzero(~np.isnan(cells) if value else np.nan_to_num(cells))
    endpoints = {"source": matrix.index[source], "target": matrix.columns[target]}
    return pd.DataFrame({**endpoints, value or "weight": cells[source, target]})


def parse_tiers(tiers: Any) -> list[list[Any]]:
    """Lists of names, early to late, from such lists, a table ``name``, ``tier``, or a mapping."""
    tiers = tiers.to_pandas() if is_foreign_frame(tiers) else tiers
    if isinstance(tiers, Mapping):
        tiers = pd.DataFrame(list(tiers.items()), columns=["name", "tier"])
    if isinstance(tiers, pd.DataFrame):
        table = select_columns(tiers, ["name", "tier"], "tiers")
        ranks = convert_to_numbers(table["tier"], "tiers").to_numpy()
        return [list(table["name"][ranks == rank]) for rank in np.unique(ranks)]
    if not is_list_like(tiers, allow_sets=False):
        raise ValueError("tiers must be lists of names, from the earliest tier to the latest.")
    return [list(tier) if is_list_like(tier) else [tier] for tier in tiers]
