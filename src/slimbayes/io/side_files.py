"""The small tables beside the data: targets, edges, tiers, priors and column types."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from slimbayes.data.column_types import collect_column_types
from slimbayes.data.edge_lists import (
    convert_to_numbers,
    normalize_header,
    parse_tiers,
    select_columns,
)
from slimbayes.data.interventions import split_targets
from slimbayes.data.labels import create_row_numbers, format_label, format_row
from slimbayes.data.number_parsing import parse_numbers
from slimbayes.io.column_conversion import convert_columns
from slimbayes.io.readers import Reader, wrap_read_errors

#: Text that a spreadsheet would evaluate. It is written after an apostrophe, which reading removes.
FORMULA = re.compile(r"\s*(?![-+][\d.]+$)[-+=@]|[\t\r]")
_SUBJECT = "The file"


def read_targets(path: Path, group_column: str, variables: pd.Index) -> dict[str, list[str]]:
    """{group: intervention targets}. The groups are in `group_column`, or in the first column."""
    table = _read_text_table(path, "target")
    with wrap_read_errors(path):
        others = [name for name in map(normalize_header, table.columns) if name != "target"]
        matches = [name for name in others if name in (normalize_header(group_column), "group")]
        group = [*matches, *others, normalize_header(group_column)][0]
        table = select_columns(table, [group, "target"], _SUBJECT, nullable=["target"])
    targets: dict[str, list[str]] = {}
    for label, cell in table.itertuples(index=False):
        targets.setdefault(label, []).extend(split_targets(cell, variables))
    return targets


def read_edges(path: Path) -> pd.DataFrame:
    """The columns source, target and, if the file has them, lag and direction_known."""
    table = _read_text_table(path, "source")
    optional = _list_present_columns(table, ("lag", "direction_known"))
    with wrap_read_errors(path):
        return select_columns(table, ["source", "target", *optional], _SUBJECT, nullable=optional)


def read_reference(path: Path) -> Any:
    """A table of edges, or the model in a saved fit."""
    if path.suffix.lower() != ".nc":
        return read_edges(path)
    from slimbayes.io.loading import load

    return load(path)


def read_edge_prior(path: Path) -> pd.DataFrame:
    table = _read_text_table(path, "source")
    with wrap_read_errors(path):
        columns = ["source", "target", *_list_present_columns(table, ("lag",)), "probability"]
        return _require_numbers(select_columns(table, columns, _SUBJECT), "probability")


def _list_present_columns(table: pd.DataFrame, names: tuple[str, ...]) -> list[str]:
    return [name for name in map(normalize_header, table.columns) if name in names]


def read_tiers(path: Path) -> list[list[str]]:
    table = _read_text_table(path, "tier")
    with wrap_read_errors(path):
        table = select_columns(table, ["name", "tier"], _SUBJECT)
        return parse_tiers(_require_numbers(table, "tier"))


def read_column_types(path: Path) -> dict[str, str]:
    """{column name: type}, from the columns name and type."""
    table = _read_text_table(path, "type")
    with wrap_read_errors(path):
        table = select_columns(table, ["name", "type"], _SUBJECT)
        return collect_column_types(table["name"], table["type"], _SUBJECT)


def read_network(path: Path) -> pd.DataFrame:
    """A table with source, target and all further columns, or a variables x regulators matrix."""
    table = _read_text_table(path, "source")
    names = [normalize_header(name) for name in table.columns]
    with wrap_read_errors(path):
        if "source" not in names and "target" not in names:
            return _convert_matrix(table)
        select_columns(table, ["source", "target"], _SUBJECT)
    for index, name in enumerate(names):
        if name not in ("source", "target"):
            # An ambiguous column stays text, and is an error only if it is used as the weight.
            with suppress(ValueError):
                table.isetitem(index, _convert_columns(table.iloc[:, [index]])[0])
    return table


def _read_text_table(path: Path, header_marker: str) -> pd.DataFrame:
    """All cells stay text, since a name such as 1.10 or 007 must not change."""
    table = Reader(path, header=True, header_marker=header_marker).read()
    table = table.replace(rf"(^|[;\t])'(?={FORMULA.pattern})", r"\1", regex=True)
    has_row_labels = not isinstance(table.index, pd.RangeIndex)
    return table if has_row_labels else table.set_axis(create_row_numbers(len(table)))


def _convert_columns(table: pd.DataFrame) -> list[Any]:
    columns = [pa.array(cells.astype("string"), pa.string()) for _, cells in table.items()]
    return convert_columns(columns, list(table.columns), None, ",")


def _require_numbers(table: pd.DataFrame, name: str) -> pd.DataFrame:
    column = pd.Series(_convert_columns(table[[name]])[0], table.index, name=name)
    return table.assign(**{name: convert_to_numbers(column, _SUBJECT)})


def _convert_matrix(table: pd.DataFrame) -> pd.DataFrame:
    if not table.columns.is_unique:
        repeated = table.columns[table.columns.duplicated()][0]
        raise ValueError(f"More than one column is named {format_label(repeated)}.")
    starts_with_text = 2 * len(parse_numbers(table.iloc[:, 0])[1]) > len(table)
    is_numbered = table.index.dtype.kind in "iu"
    if isinstance(table.index, pd.RangeIndex) or (is_numbered and starts_with_text):
        table = table.set_index(table.columns[0])
    if table.index.hasnans:
        raise ValueError(f"Data row {table.index.isna().argmax() + 1} names no variable.")
    table = pd.DataFrame(dict(zip(table, _convert_columns(table), strict=True)), table.index)
    for name, column in table.items():
        if column.dtype.kind not in "biuf":
            row = parse_numbers(column)[1][:1].sum()
            raise ValueError(
                f"Column {format_label(name)} has {format_label(column.iloc[row])} in "
                f"{format_row(table.index, row)}. A network is a matrix of numbers with the "
                "variables' names first, or a table with columns 'source' and 'target'."
            )
    return table.astype(float).fillna(0)
