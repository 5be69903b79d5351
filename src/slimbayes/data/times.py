"""Conversion of times (numbers, dates, durations, points) to floats, and back."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from slimbayes.data.label_serialization import get_zone_name
from slimbayes.data.labels import format_label, format_row
from slimbayes.data.number_parsing import parse_numbers
from slimbayes.numerics.arrays import Floats

Unit = Literal["number", "date", "duration"]

_DAY = pd.Timedelta(days=1)
_EPOCH = pd.Timestamp("1970-01-01", tz="UTC")


@dataclass(frozen=True)
class TimeAxis:
    """How the training times were given. Dates and durations are counted in days.

    Attributes
    ----------
    names
        One for each coordinate.
    zone
        The time zone of dates, if they had one.
    """

    names: tuple[str, ...]
    unit: Unit
    zone: str | None = None

    def encode(self, times: Any) -> Floats:
        """(points, coordinates) numbers for one time or many, given as in training."""
        frame = _as_points(times, self.names)
        axis, values = read_times(frame, self.zone)
        if (axis.unit, len(axis.names)) != (self.unit, len(self.names)) and len(frame):
            raise ValueError(
                f"The model was fitted with times that are {self._describe()}, "
                f"but these are {axis._describe()}."
            )
        return values

    def decode(self, values: Floats) -> pd.DataFrame:
        """Times of the training type, with one column for each coordinate."""
        values = np.reshape(values, (-1, len(self.names)))
        if self.unit == "number":
            return pd.DataFrame(values, columns=list(self.names))
        times = pd.to_timedelta(values[:, 0], unit="D").round("10us")  # float precision
        if self.unit == "date":
            times = (_EPOCH + times).tz_convert(self.zone)
        return pd.DataFrame({self.names[0]: times})

    def _describe(self) -> str:
        return f"{self.unit}s" if len(self.names) == 1 else f"{len(self.names)} coordinates each"


def read_times(frame: pd.DataFrame, zone: str | None = None) -> tuple[TimeAxis, Floats]:
    """The axis of these columns, and their values. Naive dates are localised to `zone`."""
    parsed = [_read_column(frame.iloc[:, index], zone) for index in range(frame.shape[1])]
    values = np.column_stack([column for column, _, _ in parsed])
    if len(parsed) > 1 and any(unit != "number" for _, unit, _ in parsed):
        raise ValueError("Times with several coordinates must all be numbers.")
    if not np.isfinite(values).all():
        row = np.flatnonzero(~np.isfinite(values).all(axis=1))[0]
        raise ValueError(
            f"The time of {format_row(frame.index, row)} is missing or infinite. "
            "Fill it in, or drop the row."
        )
    return TimeAxis(_get_coordinate_names(frame.columns), *parsed[0][1:]), values


def _get_coordinate_names(columns: pd.Index) -> tuple[str, ...]:
    if all(isinstance(name, str) for name in columns):
        return tuple(columns)
    return (
        ("time",) if len(columns) == 1 else tuple(f"time_{index}" for index in range(len(columns)))
    )


def _as_points(times: Any, names: tuple[str, ...]) -> pd.DataFrame:
    if isinstance(times, pd.DataFrame):
        return times[list(names)] if set(names) <= set(times.columns) else times
    if np.ndim(times) == 0 or (np.ndim(times) == 1 and len(times) == len(names) > 1):
        times = [times]
    return pd.DataFrame(np.asarray(times)) if np.ndim(times) > 1 else pd.Series(times).to_frame()


def _read_column(column: pd.Series, zone: str | None) -> tuple[Floats, Unit, str | None]:
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    column = column.infer_objects()
    if column.dtype.kind == "m":
        return (column / _DAY).to_numpy(float, na_value=np.nan), "duration", None
    if column.dtype.kind != "M":
        numbers, invalid_rows = parse_numbers(column)
        if not len(invalid_rows):
            return numbers, "number", None
        column = _parse_dates(column, example_row=int(invalid_rows[0]))
    zone = zone if column.dt.tz is None else get_zone_name(column.dt.tz)
    timestamps = column.dt.tz_localize(zone or "UTC") if column.dt.tz is None else column
    return ((timestamps - _EPOCH) / _DAY).to_numpy(float, na_value=np.nan), "date", zone


def _parse_dates(column: pd.Series, example_row: int) -> pd.Series:
    """Parse text dates; a column that is ambiguous between day-first and month-first is refused."""
    text = column.astype(str).where(column.notna(), "").str.strip()
    formats = _infer_date_formats(text.iloc[example_row])
    candidates = [
        pd.to_datetime(text, format=date_format, errors="coerce", utc=True)
        for date_format in formats
    ]
    failures = [(dates.isna() & (text != "")).to_numpy() for dates in candidates]
    complete = [
        dates
        for dates, is_invalid in zip(candidates, failures, strict=True)
        if not is_invalid.any()
    ]
    if len(complete) == 1 or (complete and complete[0].equals(complete[-1])):
        has_offset = text.str.contains(r":\d\d(?:\.\d+)? ?(?:Z|[+-]\d\d(?::?\d\d)?)$").any()
        return complete[0] if has_offset else complete[0].dt.tz_localize(None)
    is_invalid = (
        (complete[0] != complete[-1]).to_numpy()
        if complete
        else min(failures, key=np.count_nonzero)
    )
    row = example_row if is_invalid[example_row] else is_invalid.argmax()
    raise ValueError(
        f"The time of {format_row(column.index, row)} is {format_label(column.iloc[row])}"
        f"{', which can be read as two dates' if complete else ''}. Write times as plain "
        "numbers, or as dates with the year first, such as 2024-03-31 14:30."
    )


def _infer_date_formats(example: str) -> list[str]:
    with warnings.catch_warnings(action="ignore"):  # pandas warns if it ignores dayfirst
        guesses = {guess_datetime_format(example, dayfirst=first) or "" for first in (True, False)}
    year_last = sorted(
        date_format for date_format in guesses if "%d" in date_format and date_format.find("%Y") > 0
    )
    return year_last or ["ISO8601"]
