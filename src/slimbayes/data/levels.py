"""The levels of text, boolean and categorical columns, and their encoding as 0, ..., K - 1."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from slimbayes.data.labels import format_label, format_labels, format_row
from slimbayes.data.number_parsing import MISSING_MARKERS, is_quantity, parse_numbers
from slimbayes.numerics.arrays import Floats

NO_LEVELS = pd.Index([], dtype=object)

# Labels with a conventional order, lowest first.
_SCALES = [
    scale.split(",")
    for scale in (
        "no,yes", "n,y", "false,true", "nein,ja", "non,oui", "-,+", "control,case",
        "untreated,treated", "low,medium,high", "low,moderate,high", "small,medium,large",
        "none,mild,moderate,severe", "poor,fair,good,very good,excellent",
        "never,rarely,sometimes,often,always",
        "strongly disagree,disagree,neutral,agree,strongly agree",
    )
]  # fmt: skip


class Levels(NamedTuple):
    labels: pd.Index
    is_ordered: bool


def are_numeric(levels: pd.Index) -> bool:
    """Whether cells hold the levels themselves; otherwise they hold the codes 0, ..., K - 1."""
    return levels.dtype.kind in "iuf"


def find_levels(column: pd.Series, is_declared: bool) -> Levels | None:
    """The levels of a column that is not plain numbers; None if it is to be parsed as numbers.

    Unless the column `is_declared` discrete, text must repeat and must not be mostly quantities.
    """
    if column.dtype.kind in "iufcmM":
        return None
    observed = column.dropna()
    if isinstance(column.dtype, pd.CategoricalDtype):
        categories = column.cat.categories
        if column.cat.ordered:
            is_ascending = are_numeric(categories) and categories.is_monotonic_increasing
            return Levels(pd.Index(list(categories), None if is_ascending else object), True)
        if are_numeric(categories):
            labels = pd.Index(sorted(observed.unique()))
            return Levels(labels, False) if is_declared or _has_repeats(labels, observed) else None
    if pd.api.types.infer_dtype(observed) == "boolean":
        return Levels(pd.Index([False, True]), True)
    texts = _drop_missing_markers({cell.strip() for cell in observed.astype(str).unique()})
    if levels := _match_scale(texts):
        return levels
    if not len(parse_numbers(pd.Series(list(texts), dtype=object))[1]):
        return None
    if not is_declared and (
        not _has_repeats(texts, observed) or 2 * sum(map(is_quantity, texts)) >= len(texts)
    ):
        return None
    return Levels(pd.Index(sorted(texts, key=_get_sort_key), object), False)


def are_numbered(labels: pd.Index) -> bool:
    """Whether a number in each label gives their order, as in "stage 2" or "1 - poor"."""
    prefixes = {re.split(r"\d", str(label))[0] for label in labels}
    return len(prefixes) == 1 and all(re.search(r"\d", str(label)) for label in labels)


def _has_repeats(labels: Any, observed: pd.Series) -> bool:
    return len(labels) <= max(2, len(observed) // 2)


def _drop_missing_markers(texts: set[str]) -> set[str]:
    """Keep "none" (as in none, mild, severe) except beside yes and no, and "-" beside "+"."""
    labels = texts - MISSING_MARKERS
    scale = _match_scale(labels)
    is_complete = scale is not None and _normalize_case(scale.labels) in _SCALES
    if not is_complete and not all(map(is_quantity, labels)):
        labels |= {text for text in texts if text.casefold() == "none"}
    return labels | (texts & {"-"} if "+" in labels else set())


def _normalize_case(labels: Any) -> list[str]:
    return [str(label).strip().casefold() for label in labels]


def _match_scale(texts: set[str]) -> Levels | None:
    """Order labels by a conventional scale, merging spellings that differ only in case."""
    spellings = {text.casefold(): text for text in sorted(texts)}
    for scale in _SCALES:
        if len(spellings) > 1 and set(spellings) <= set(scale):
            labels = [spellings[word] for word in scale if word in spellings]
            return Levels(pd.Index(labels, object), True)
    return None


def _get_sort_key(text: str) -> tuple[list[Any], str]:
    """Natural order, in which "dose 2" precedes "dose 10"."""
    parts = re.split(r"([0-9]+)", text.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], text


def encode_levels(column: pd.Series, levels: pd.Index) -> Floats:
    """Each cell's index in `levels`, or NaN if it is missing. An unknown label is an error.

    A label matches exactly, or else up to letter case, or as a number (True is 1).
    """
    codes, distinct = pd.factorize(column.astype(str).where(column.notna(), ""))
    texts = [str(label).strip() for label in (*levels, *distinct)]
    numbers, _ = parse_numbers(pd.Series(texts, dtype=object))
    encoded = np.full(len(distinct), np.nan)
    for keys in (numbers.tolist(), _normalize_case(texts), texts):
        lookup = {key: index for index, key in enumerate(keys[: len(levels)])}
        for index, key in enumerate(keys[len(levels) :]):
            encoded[index] = lookup.get(key, encoded[index])
    is_missing = np.array([text in MISSING_MARKERS for text in texts[len(levels) :]], bool)
    check_levels(column, (np.isnan(encoded) & ~is_missing)[codes], levels)
    return encoded[codes]


def check_levels(column: pd.Series, is_unknown: Any, levels: pd.Index) -> None:
    if is_unknown.any():
        row = is_unknown.argmax()
        remedy = (
            "If the column is a measurement, declare it continuous or count in column_types."
            if are_numeric(levels)
            else "Correct the cell, or empty it."
        )
        raise ValueError(
            f"Column {format_label(column.name)} has the new level "
            f"{format_label(column.iloc[row])} in {format_row(column.index, row)}; the model was "
            f"fitted with the levels {format_labels(levels, 12)}. {remedy}"
        )
