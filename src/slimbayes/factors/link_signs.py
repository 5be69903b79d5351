"""The weights and signs of a prior network's links, under the names that databases use."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pandas as pd

from slimbayes.data.edge_lists import convert_to_numbers
from slimbayes.data.labels import format_label, format_labels
from slimbayes.numerics.arrays import Floats, Mask

# Column names, in lower case and without separators. "mor" is DoRothEA's mode of regulation.
_WEIGHT_NAMES = ("weight", "weights", "mor")
_SIGN_NAME = re.compile(r"(edge|link|regulatory)?(signs?|direction|effect|polarity)|(tf)?mode\w*")
_OMNIPATH_FLAGS = {"isstimulation": 1.0, "isinhibition": -1.0}
# The pattern of each sign; 0 is a link whose sign is unknown.
_SIGN_PATTERNS = {
    1.0: re.compile(r"\+|up|up.?regulat\w*|pos|positive|(activat|stimulat|induc|increas)\w*"),
    -1.0: re.compile(r"[-\N{MINUS SIGN}]|down|down.?regulat\w*|neg|negative|"
                     r"(repress|inhibit|suppress|decreas)\w*"),
    0.0: re.compile(r"|\?|\+/?-|-/?\+|unknown|unsigned|undefined|ambiguous|dual|both"),
}  # fmt: skip


def read_link_weights(table: pd.DataFrame) -> tuple[Floats, Mask]:
    """Return the signed weight of each row of a long table, and whether its sign is known.

    Raises ValueError for a column that may hold signs but cannot be read as such.
    """
    weight, signs, unexplained = None, {}, []
    flags = np.zeros(len(table))
    for label, column in table.items():
        name = re.sub(r"[\W_]", "", str(label).casefold())
        if name in ("source", "target"):
            continue
        numbers = pd.to_numeric(column, errors="coerce").astype(float)
        words = column[numbers.isna()].dropna().unique()
        has_sign_word = any(_parse_sign(word) in (1, -1) for word in words)
        if name in _OMNIPATH_FLAGS:
            is_set = column.astype(str).str.casefold().isin(["true", "1", "1.0"])
            signs["is_stimulation, is_inhibition"] = flags = (
                flags + _OMNIPATH_FLAGS[name] * is_set.to_numpy()
            )
        elif name in _WEIGHT_NAMES and not has_sign_word:
            values = convert_to_numbers(column, "The network").to_numpy()
            weight = values if weight is None else weight
            if (values < 0).any():
                signs[str(label)] = np.sign(values)
        elif _SIGN_NAME.fullmatch(name) or (has_sign_word and _is_mostly_signs(words)):
            signs[str(label)] = _read_signs(column, numbers)
        elif (numbers < 0).any():
            unexplained.append(label)
    if unexplained and not signs and weight is None:
        raise ValueError(
            f"The network's column {format_labels(unexplained)} has negative values, so it may "
            "hold the signs of the links. Rename it to 'weight', or drop it."
        )
    magnitude = np.ones(len(table)) if weight is None else np.abs(weight)
    if not signs:
        return magnitude, np.full(len(table), weight is not None)
    is_positive, is_negative = (np.equal([*signs.values()], sign).any(axis=0) for sign in (1, -1))
    if (is_positive & is_negative).any():
        raise ValueError(
            f"The network's columns {format_labels(signs)} disagree on the sign of "
            f"{(is_positive & is_negative).sum()} link(s). Keep one of these columns."
        )
    return np.where(is_negative, -magnitude, magnitude), np.asarray(is_positive | is_negative)


def _parse_sign(value: Any) -> float | None:
    text = str(value).strip().casefold()
    return next((sign for sign, pattern in _SIGN_PATTERNS.items() if pattern.fullmatch(text)), None)


def _is_mostly_signs(words: Any) -> bool:
    """Return False for a free-text column in which a placeholder such as "-" occurs."""
    signs = [_parse_sign(word) for word in words if str(word).strip() != "-"]
    return 2 * signs.count(None) <= len(signs)


def _read_signs(column: pd.Series, numbers: pd.Series) -> Floats:
    if pd.api.types.is_bool_dtype(column) or set(numbers.dropna()) == {0, 1}:
        raise ValueError(
            f"The network's column {format_label(column.name)} holds only 0 and 1 (or booleans), "
            "where 0 may mean a negative or an unknown sign. Write 1 and -1."
        )
    signs = np.sign(numbers.fillna(0).to_numpy())
    for word in column[numbers.isna()].dropna().unique():
        if (sign := _parse_sign(word)) is None:
            raise ValueError(
                f"The network's column {format_label(column.name)} holds {format_label(word)}, "
                "which is not a sign. Write 1, -1, +, -, activation, repression or unknown, or "
                "drop the column."
            )
        signs[column.isin([word]).to_numpy()] = sign
    return signs
