"""Type-preserving conversion of row and column labels to JSON values, and back."""

from __future__ import annotations

import datetime
import math
import re
from typing import Any

import numpy as np
import pandas as pd


def get_zone_name(zone: datetime.tzinfo) -> str:
    """A name from which pandas rebuilds the time zone, whichever library defined it."""
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    if match := re.search(r"zoneinfo/(.+)'", str(zone)):  # a dateutil zone prints its file
        return match[1]
    return str(datetime.timezone(zone.utcoffset(None) or datetime.timedelta()))


def serialize_labels(index: pd.Index) -> dict[str, Any]:
    """A JSON object from which `deserialize_labels` rebuilds the labels, with their types."""
    stored: dict[str, Any] = {"names": [_serialize_label(name) for name in index.names]}
    if isinstance(index, pd.RangeIndex):
        stored["range"] = [index.start, index.stop, index.step]
    else:
        stored["labels"] = [_serialize_label(label) for label in index]
        stored["dtype"] = _get_dtype_name(index)
    return stored


def deserialize_labels(stored: dict[str, Any]) -> pd.Index:
    """The inverse of `serialize_labels`."""
    names = [_deserialize_label(name) for name in stored["names"]]
    if "range" in stored:
        return pd.RangeIndex(*stored["range"], name=names[0])
    labels = [_deserialize_label(label) for label in stored["labels"]]
    if len(names) > 1:
        return pd.MultiIndex.from_tuples(labels, names=names)
    return pd.Index(labels, dtype=stored["dtype"], name=names[0], tupleize_cols=False)


def _get_dtype_name(index: pd.Index) -> str | None:
    if isinstance(index.dtype, pd.DatetimeTZDtype):
        return f"datetime64[{index.dtype.unit}, {get_zone_name(index.dtype.tz)}]"
    return str(index.dtype) if isinstance(index.dtype, np.dtype) else None


def _serialize_label(label: Any) -> Any:
    if isinstance(label, np.number | np.bool_):
        label = label.item()
    if isinstance(label, float) and not math.isfinite(label):
        return {"float": repr(label)}  # JSON has no NaN or Infinity
    if label is None or isinstance(label, str | int | float):
        return label
    if isinstance(label, tuple):
        return [_serialize_label(part) for part in label]
    if label is pd.NaT or label is pd.NA:
        return None
    if isinstance(label, datetime.datetime):
        return {"moment": label.isoformat()}
    if isinstance(label, datetime.date):
        return {"date": label.isoformat()}
    if isinstance(label, datetime.timedelta):
        return {"duration": pd.Timedelta(label).isoformat()}
    return str(label)  # `find_indices` matches it to the original by its text


def _deserialize_label(stored: Any) -> Any:
    if isinstance(stored, list):
        return tuple(_deserialize_label(part) for part in stored)
    if not isinstance(stored, dict):
        return stored
    [(kind, text)] = stored.items()
    if kind == "float":
        return float(text)
    if kind == "date":
        return datetime.date.fromisoformat(text)
    return pd.Timestamp(text) if kind == "moment" else pd.Timedelta(text)
