"""Row and column labels: lookup, and formatting for messages."""

from __future__ import annotations

import difflib
import unicodedata
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from slimbayes.numerics.arrays import Ints

_MAX_QUOTE_LENGTH = 60
_ROW_NUMBER_NAME = "row"
#: The level names that mark a MultiIndex of columns as that of a table with views.
VIEW_LEVELS = ("view", "name")


def has_views(columns: pd.Index) -> bool:
    return tuple(columns.names) == VIEW_LEVELS


def encode_views(columns: pd.Index) -> tuple[Ints, pd.Index]:
    """Each column's view index, and the views in order of appearance; 0 and none without views."""
    if not has_views(columns):
        return np.zeros(len(columns), np.int64), pd.Index([], dtype=object)
    codes, views = columns.get_level_values(0).factorize()
    return codes.astype(np.int64), views.rename(VIEW_LEVELS[0])


def as_index(labels: Iterable[Any]) -> pd.Index:
    """A flat index of the labels, in which tuples stay tuples."""
    return labels if isinstance(labels, pd.Index) else pd.Index(list(labels), tupleize_cols=False)


def format_label(label: Any) -> str:
    """A label or a cell as a message shows it."""
    if isinstance(label, tuple):
        return f"({', '.join(map(format_label, label))})"
    if not isinstance(label, str):
        return str(label)
    return repr(
        str(label) if len(label) <= _MAX_QUOTE_LENGTH else label[:_MAX_QUOTE_LENGTH] + "..."
    )


def format_labels(labels: Iterable[Any], max_count: int = 8) -> str:
    """``'a', 'b' and 'c'``, with a count in place of the labels past ``max_count``."""
    labels = list(labels)
    shown = [format_label(label) for label in labels[:max_count]]
    if len(labels) > max_count:
        shown.append(f"{len(labels) - max_count:,} more")
    return " and ".join([", ".join(shown[:-1]), shown[-1]] if len(shown) > 1 else shown)


def format_columns(labels: Iterable[Any]) -> str:
    """``Column 'a'`` or ``Columns 'a' and 'b'``, to open a sentence."""
    labels = list(labels)
    return f"Column{'s' if len(labels) > 1 else ''} {format_labels(labels)}"


def create_row_numbers(row_count: int) -> pd.Index:
    """Labels for the rows of a file, numbered from 1."""
    return pd.RangeIndex(1, row_count + 1, name=_ROW_NUMBER_NAME)


def has_row_numbers(index: pd.Index) -> bool:
    return isinstance(index, pd.RangeIndex) and index.name == _ROW_NUMBER_NAME


def is_default_index(index: pd.Index) -> bool:
    """An index of 0, 1, 2, ... may have been reset, so it does not identify rows."""
    return bool(index.equals(pd.RangeIndex(len(index))))


def format_row(index: pd.Index, position: int | np.integer) -> str:
    """``row 7``, by its label."""
    if has_row_numbers(index):
        return f"data row {index[position]}"
    repeated = "" if index.is_unique else f" (number {position + 1} from the top)"
    return f"row {format_label(index[position])}{repeated}"


def suggest_nearest_label(label: Any, known: Iterable[Any]) -> str:
    """A sentence that suggests the known label closest to a misspelt one, or lists them."""
    known = list(known)
    by_text = {str(each).casefold(): each for each in known}
    close = difflib.get_close_matches(str(label).casefold(), by_text, n=1, cutoff=0.5)
    if close:
        return f"Did you mean {format_label(by_text[close[0]])}?"
    return f"The names are {format_labels(known)}." if known else ""


def find_indices(known: pd.Index, labels: Iterable[Any]) -> Ints:
    """The index of each label in `known`, whose labels are distinct; -1 if it is absent.

    Labels also match by their text, since a file does not distinguish 7 from "7". A variable
    (view, name) also matches by its name alone, if no other view has that name.
    """
    lookup: dict[Hashable, int] = {_to_text(label): index for index, label in enumerate(known)}
    if has_views(known):
        names = known.get_level_values(1).map(_to_text)
        unique_indices = np.flatnonzero(~names.duplicated(keep=False))
        lookup.update(zip(names[unique_indices], unique_indices.tolist(), strict=True))
    lookup.update({label: index for index, label in enumerate(known)})
    indices = [
        lookup[each] if each in lookup else lookup.get(_to_text(each), -1) for each in labels
    ]
    return np.array(indices, dtype=np.int64)


def _to_text(label: Any) -> Hashable:
    return tuple(map(str, label)) if isinstance(label, tuple) else str(label)


def normalize_names(known: Iterable[Any], names: Iterable[str]) -> list[Any]:
    """Replace each name by the known label that equals it up to case, if there is only one."""
    spellings: dict[str, set[Any]] = {}
    for label in known if (names := list(names)) else ():
        spellings.setdefault(str(label).casefold(), set()).add(label)
    matches = [
        spellings.get(unicodedata.normalize("NFC", str(name)).casefold(), ()) for name in names
    ]
    return [
        next(iter(match)) if len(match) == 1 else name
        for name, match in zip(names, matches, strict=True)
    ]


def locate_labels(known: pd.Index, labels: Iterable[Any], what: str, where: str = "") -> Ints:
    """Like `find_indices`, but an unknown label is an error that suggests the nearest known one."""
    labels = list(labels)
    indices = find_indices(known, labels)
    if (indices < 0).any():
        unknown = list(dict.fromkeys(labels[index] for index in np.flatnonzero(indices < 0)))
        raise ValueError(format_unknown_labels(unknown, known, what, where))
    return indices


def format_unknown_labels(unknown: list[Any], known: pd.Index, what: str, where: str = "") -> str:
    origin = f" (given in {where})" if where else ""
    others = f" Also unknown: {format_labels(unknown[1:])}." if len(unknown) > 1 else ""
    suggestion = suggest_nearest_label(unknown[0], known)
    return f"There is no {what} {format_label(unknown[0])}{origin}. {suggestion}{others}"
