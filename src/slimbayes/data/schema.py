"""`Schema`, the names, types and units of a table, and `Dataset`, its standardised rows."""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from slimbayes.data.column_types import CENSORED, CONTINUOUS, COUNT, REAL_TYPES
from slimbayes.data.label_serialization import deserialize_labels, serialize_labels
from slimbayes.data.labels import (
    encode_views,
    find_indices,
    format_label,
    format_labels,
    locate_labels,
)
from slimbayes.data.levels import NO_LEVELS, are_numeric, encode_levels
from slimbayes.data.number_parsing import parse_numbers
from slimbayes.data.times import TimeAxis
from slimbayes.numerics.arrays import Floats, Ints, Mask

_no_labels = partial(pd.Index, [], dtype=object)
# Fields whose key in a saved fit differs from their name.
_STORED_KEYS = {"is_discrete": "stepped"}
_SNAP_TOLERANCE = 1e-6  # in standard deviations; covers single-precision storage


@dataclass(frozen=True)
class Schema:
    """The metadata of the training table, for encoding new rows and labelling results.

    A standardised value is ``(x - center) / scale``, where x is the cell, the code 0, ..., K - 1
    of a non-numeric level, or ``log(cell + log_offset)`` in the columns that `is_logged` marks.

    Attributes
    ----------
    names : (variables,)
        The user's labels of the modelled columns; with views, a MultiIndex of (view, name).
    groups : (groups,)
        Labels of the groups; empty without groups.
    tie_share : (variables,)
        The fraction of a column's observed cells that equal its mode.
    binary : (variables,)
        Columns with exactly two values.
    is_discrete : (variables,)
        Binary columns, and those with so many ties that their shape is no evidence of direction.
    series : (series,)
        Labels of the series, a MultiIndex if several columns name them; empty without series.
    time_axis
        How times were given; it encodes and decodes them. None without times.
    columns
        Every column of the training table, modelled or not, to read unlabelled rows by position.
    named_columns
        Whether the training table had column names.
    left_out
        Columns that were constant or nearly empty, or that labelled the rows.
    index_columns
        Those of them that labelled the rows.
    group_columns, time_columns, series_columns, intervention_columns, covariate_columns
        The columns that each per-row argument named, if it named any.
    target_groups, target_names
        The pairs of a group and a target variable, if interventions were given by group.
    layer
        The layer of an AnnData object that was modelled.
    required_arguments
        The per-row arguments of the fit, which new rows must have too.
    column_types : (variables,)
        One of `COLUMN_TYPES` for each variable; continuous by default.
    levels : (variables,)
        The labels of each binary, ordinal or categorical variable, in order; otherwise empty.
    limits : (variables, 2)
        Standardised lower and upper censoring limits; -inf and inf where there is none.
    missing_codes : (codes, 2)
        Pairs of a variable index and a number that means missing.
    """

    names: pd.Index
    center: Floats
    scale: Floats
    log_offset: float | None
    groups: pd.Index
    tie_share: Floats
    binary: Mask
    is_discrete: Mask
    series: pd.Index = field(default_factory=_no_labels)
    time_axis: TimeAxis | None = None
    columns: pd.Index = field(default_factory=_no_labels)
    named_columns: bool = True
    left_out: pd.Index = field(default_factory=_no_labels)
    index_columns: pd.Index = field(default_factory=_no_labels)
    group_columns: pd.Index = field(default_factory=_no_labels)
    time_columns: pd.Index = field(default_factory=_no_labels)
    series_columns: pd.Index = field(default_factory=_no_labels)
    intervention_columns: pd.Index = field(default_factory=_no_labels)
    covariate_columns: pd.Index = field(default_factory=_no_labels)
    target_groups: pd.Index = field(default_factory=_no_labels)
    target_names: pd.Index = field(default_factory=_no_labels)
    layer: str | None = None
    required_arguments: pd.Index = field(default_factory=_no_labels)
    column_types: NDArray[np.str_] = field(default_factory=lambda: np.empty(0, str))
    levels: tuple[pd.Index, ...] = ()
    limits: Floats = field(default_factory=partial(np.empty, (0, 2)))
    missing_codes: Floats = field(default_factory=partial(np.empty, (0, 2)))

    def __post_init__(self) -> None:
        defaults = {
            "column_types": np.full(len(self.names), CONTINUOUS),
            "levels": (NO_LEVELS,) * len(self.names),
            "limits": np.tile([-np.inf, np.inf], (len(self.names), 1)),
        }
        for name, default in defaults.items():
            if not len(getattr(self, name)):
                object.__setattr__(self, name, default)

    @cached_property
    def level_values(self) -> tuple[Floats, ...]:
        """For each variable, the ascending standardised values of its levels."""
        return tuple(
            ((labels.to_numpy(float) if are_numeric(labels) else np.arange(len(labels))) - center)
            / scale
            for labels, center, scale in zip(self.levels, self.center, self.scale, strict=True)
        )

    @cached_property
    def views(self) -> pd.Index:
        """The labels of the views that have a modelled variable; empty without views."""
        return encode_views(self.names)[1]

    @cached_property
    def variable_view(self) -> Ints:
        """For each variable, its index into `views`; all 0 without views."""
        return encode_views(self.names)[0]

    @property
    def is_logged(self) -> Mask:
        """The variables that are modelled as logarithms."""
        return np.isin(self.column_types, REAL_TYPES) & (self.log_offset is not None)

    @property
    def layouts(self) -> list[pd.Index]:
        """What an unlabelled table may hold: all columns, the measured ones, or the modelled."""
        measured = self.columns[self.columns.isin([*self.names, *self.left_out])]
        return [self.columns, measured, self.names]

    @property
    def argument_columns(self) -> dict[str, pd.Index]:
        """The columns that each per-row argument named in training."""
        return {
            "groups": self.group_columns,
            "times": self.time_columns,
            "series": self.series_columns,
            "covariates": self.covariate_columns,
            "interventions": self.intervention_columns,
        }

    def get_index(self, name: Any, where: str = "") -> int:
        """The index of a variable; an unknown name is an error that suggests the nearest."""
        return int(self.get_indices([name], where)[0])

    def get_indices(
        self, names: Iterable[Any], where: str = "", skip_left_out: bool = False
    ) -> Ints:
        """The indices of variables; ``where`` is the option that named them, for messages.

        A column that was left out of the model is an error, or -1 with ``skip_left_out``.
        """
        names = list(names)
        indices = find_indices(self.names, names)
        absent = [names[index] for index in np.flatnonzero(indices < 0)]
        left_out = find_indices(self.left_out, absent) >= 0
        if not left_out.all():
            unknown = [name for name, known in zip(absent, left_out, strict=True) if not known]
            locate_labels(self.names, unknown, "variable", where)
        if absent and not skip_left_out:
            raise ValueError(
                f"Column {format_label(absent[0])} is not in the model: it is constant or nearly "
                "empty, or it labels the rows."
            )
        return indices

    def standardize_assignments(self, do: Mapping[Hashable, Any]) -> dict[int, float]:
        """Return {variable index: standardised value} for the option `do`."""
        return {
            self.get_index(name, "do"): self.standardize_value(name, value)
            for name, value in do.items()
        }

    def standardize_value(self, name: Any, value: Any) -> float:
        """Convert one number, or the label of a level, from the data's units to the model's."""
        index = self.get_index(name)
        levels = self.levels[index]
        if len(levels) and not are_numeric(levels):
            try:
                [code] = encode_levels(pd.Series([value], dtype=object), levels)
                return float(self.level_values[index][int(code)])
            except ValueError:
                raise ValueError(
                    f"{format_label(name)} has the levels {format_labels(levels, 12)}, not "
                    f"{format_label(value)}."
                ) from None
        [number], _ = parse_numbers(pd.Series([value]))
        offset = self.log_offset if self.is_logged[index] else None
        if not np.isfinite(number) or (offset is not None and number <= -offset):
            condition = "" if offset is None else " that has a logarithm"
            raise ValueError(
                f"{format_label(name)} needs a finite value{condition}, not {format_label(value)}."
            )
        number = number if offset is None else np.log(number + offset)
        return float((number - self.center[index]) / self.scale[index])

    def decode(self, values: Floats, index: pd.Index | None = None) -> pd.DataFrame:
        """Convert standardised (rows, variables) values to a table in the data's units.

        Values on a level become its label, and counts become integers. A value between levels
        stays a number if the levels are numeric, and otherwise becomes the nearest level.
        """
        cells = values * self.scale
        cells += self.center
        if self.log_offset is not None:
            is_logged = self.is_logged
            np.exp(cells, out=cells, where=is_logged)
            np.subtract(cells, self.log_offset, out=cells, where=is_logged)
        typed = np.flatnonzero(self.column_types != CONTINUOUS).tolist()
        if not typed:
            return pd.DataFrame(cells, index=index, columns=self.names, copy=False)
        columns = dict(enumerate(cells.T))
        columns |= {j: self._decode_column(j, values[:, j], cells[:, j]) for j in typed}
        return pd.DataFrame(columns, index=index).set_axis(self.names, axis=1)

    def _decode_column(self, index: int, values: Floats, cells: Floats) -> Any:
        if self.column_types[index] == CENSORED:
            return self._round_limits(index, values, cells)
        levels = self.levels[index]
        if self.column_types[index] == COUNT:
            nearest = np.rint(cells)
        else:
            thresholds = (self.level_values[index][1:] + self.level_values[index][:-1]) / 2
            nearest = levels.to_numpy()[np.searchsorted(thresholds, values)]
            if not are_numeric(levels):
                is_missing = np.isnan(values)
                return np.where(is_missing, None, nearest) if is_missing.any() else nearest
        is_exact = abs(cells - nearest) <= _SNAP_TOLERANCE * self.scale[index]
        if is_exact.all():
            return nearest.astype(np.int64) if self.column_types[index] == COUNT else nearest
        return np.where(is_exact, nearest, cells)

    def _round_limits(self, index: int, values: Floats, cells: Floats) -> Floats:
        """Remove the rounding error of standardisation from cells at a censoring limit."""
        unit = (self.log_offset or 0.0) if self.log_offset is not None else self.scale[index]
        for limit in self.limits[index]:
            is_at_limit = values == limit
            if is_at_limit.any():
                cell = cells[is_at_limit][0]
                cells[is_at_limit] = 0 if abs(cell) < 1e-12 * unit else float(f"{cell:.13g}")
        return cells

    def to_json(self) -> str:
        stored = {
            _STORED_KEYS.get(each.name, each.name): _serialize_field(getattr(self, each.name))
            for each in fields(self)
        }
        stored["levels"] = [_serialize_field(each) if len(each) else None for each in self.levels]
        stored["limits"] = np.where(np.isfinite(self.limits), self.limits, None).tolist()  # type: ignore[call-overload]
        return json.dumps(stored, allow_nan=False)

    @classmethod
    def from_json(cls, text: str) -> Schema:
        """Fields that an older format lacks take their defaults."""
        stored = json.loads(text)
        levels = [_deserialize_field(x) if x else NO_LEVELS for x in stored.pop("levels", ())]
        limits = np.array(stored.pop("limits", ()), float).reshape(-1, 2)
        missing_codes = np.array(stored.pop("missing_codes", ()), float).reshape(-1, 2)
        names = {key: name for name, key in _STORED_KEYS.items()}
        return cls(
            **{names.get(key, key): _deserialize_field(value) for key, value in stored.items()},
            levels=tuple(levels),
            limits=np.where(np.isnan(limits), [-np.inf, np.inf], limits),
            missing_codes=missing_codes,
        )


def _serialize_field(value: Any) -> Any:
    if isinstance(value, pd.Index):
        return {"index": serialize_labels(value)}
    if isinstance(value, TimeAxis):
        return asdict(value)
    return value.tolist() if isinstance(value, np.ndarray) else value


def _deserialize_field(stored: Any) -> Any:
    if isinstance(stored, dict) and "index" in stored:
        return deserialize_labels(stored["index"])
    if isinstance(stored, dict):
        return TimeAxis(tuple(stored["names"]), stored["unit"], stored["zone"])
    return np.array(stored) if isinstance(stored, list) else stored


@dataclass(frozen=True)
class Dataset:
    """Validated and standardised rows.

    Attributes
    ----------
    values : (rows, variables)
        C-ordered and writable; NaN marks a missing cell.
    group : (rows,)
        Indices into ``Schema.groups``; -1 without groups, or for one not seen in training.
    intervened : (rows, variables)
        Cells that an intervention set.
    log_jacobian : (rows,)
        Converts a row's log density to the data's units. It sums over the cells that are
        observed and not intervened on, discrete ones included.
    index : (rows,)
        The user's row labels.
    times : (rows, coordinates) or None
        In the user's units; dates are days since 1970.
    series : (rows,)
        Indices into ``Schema.series``; all 0 without series. Series not seen in training are
        numbered on from the last known one.
    series_labels
        The labels that `series` indexes.
    covariates : (rows, covariates) or None
        As the user gave them.
    schema
        The schema that encoded the rows; None for rows that were built directly.
    """

    values: Floats
    group: Ints
    intervened: Mask
    log_jacobian: Floats
    index: pd.Index
    times: Floats | None
    series: Ints
    series_labels: pd.Index = field(default_factory=_no_labels, kw_only=True, repr=False)
    covariates: pd.DataFrame | None = field(default=None, kw_only=True, repr=False)
    schema: Schema | None = field(default=None, kw_only=True, repr=False)
